# The kinds of target that Crossfuse builds, and the settings that they share.
#
# The build tree has the layout of an installation: bin/, lib/crossfuse/plugins/ and
# lib/crossfuse/simulators/.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

# Contraction would make the reference interpreter round differently from host to host.
add_compile_options(-ffunction-sections -fdata-sections) # So that the linker drops what is unused.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -Wno-sign-compare
                    -ffp-contract=off)

if(CMAKE_CROSSCOMPILING)
  find_program(CROSSFUSE_FLATC flatc REQUIRED) # That of the package would not run here.
else()
  set(CROSSFUSE_FLATC flatbuffers::flatc)
endif()

set(CROSSFUSE_PLUGIN_DIR lib/crossfuse/plugins)
set(CROSSFUSE_SIMULATOR_DIR lib/crossfuse/simulators)

# A static library. Its folder's include/ holds the headers that other folders may use, so a
# folder can only include what it links against. Headers beside the sources are private.
function(crossfuse_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;PUBLIC;PRIVATE")
  add_library(${name} STATIC ${arg_SOURCES})
  target_include_directories(${name}
    PUBLIC "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>"
    PRIVATE "${CMAKE_CURRENT_SOURCE_DIR}")
  target_link_libraries(${name} PUBLIC ${arg_PUBLIC} PRIVATE ${arg_PRIVATE})
endfunction()

# A device plugin that is part of Crossfuse.
include(BuildId)
include(Bundle)
include(CrossfusePlugin)
function(crossfuse_plugin name)
  crossfuse_add_plugin(${name} DESTINATION ${CROSSFUSE_PLUGIN_DIR} ${ARGN})
  set_target_properties(crossfuse_${name} PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/${CROSSFUSE_PLUGIN_DIR}")
endfunction()

# Every target that is built in this folder or below it.
function(crossfuse_targets folder result)
  get_directory_property(targets DIRECTORY "${folder}" BUILDSYSTEM_TARGETS)
  get_directory_property(children DIRECTORY "${folder}" SUBDIRECTORIES)
  foreach(child IN LISTS children)
    crossfuse_targets("${child}" below)
    list(APPEND targets ${below})
  endforeach()
  set(${result} ${targets} PARENT_SCOPE)
endfunction()

# Says why an optional part is not built.
function(crossfuse_leave_out part reason)
  message(STATUS "Crossfuse: leaving out ${part}: ${reason}")
endfunction()

# A GoogleTest program. SIMULATE names a plugin whose simulator it runs under, and SEES lists
# folders whose private headers it may include.
function(crossfuse_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "SIMULATE" "SOURCES;PRIVATE;SEES")
  add_executable(${name} ${arg_SOURCES})
  list(TRANSFORM arg_SEES PREPEND "${PROJECT_SOURCE_DIR}/")
  target_include_directories(${name} PRIVATE "${PROJECT_SOURCE_DIR}/tests" ${arg_SEES})
  target_link_libraries(${name} PRIVATE GTest::gmock GTest::gtest_main ${arg_PRIVATE})
  target_compile_options(${name} PRIVATE -O0) # Tests spend their time in the libraries.
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
  set(launcher "")
  if(arg_SIMULATE)
    set(launcher "${PROJECT_SOURCE_DIR}/scripts/simulate" ${arg_SIMULATE})
  endif()
  add_test(NAME ${name} COMMAND ${launcher} $<TARGET_FILE:${name}>)
  set_tests_properties(${name} PROPERTIES ENVIRONMENT
    "CROSSFUSE_BUILD_DIR=${PROJECT_BINARY_DIR};CROSSFUSE_CACHE_DIR=${PROJECT_BINARY_DIR}/cache;CROSSFUSE_VERIFY=1")
endfunction()
