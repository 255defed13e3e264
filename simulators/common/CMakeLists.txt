# What the simulators share. See docs/internals/simulators.md.

if(NOT CROSSFUSE_BUILD_SIMULATORS)
  return()
endif()

crossfuse_library(crossfuse_simulator
  SOURCES fault.cc host_code.cc memory.cc
  PUBLIC absl::str_format
  PRIVATE ${CMAKE_DL_LIBS})

# GNU ld starts in a fraction of the time that lld takes to load LLVM.
find_program(CROSSFUSE_HOST_LINKER NAMES ld.bfd ld REQUIRED)
set_source_files_properties(host_code.cc PROPERTIES COMPILE_DEFINITIONS
  "CROSSFUSE_HOST_COMPILER=\"${CMAKE_CXX_COMPILER}\";CROSSFUSE_HOST_LINKER=\"${CROSSFUSE_HOST_LINKER}\"")

# The library crossfuse_<name>_simulator, in the folder of simulators for the calling folder's
# plugin. It has the first of the vendor's FILES as its name and the rest as links, and exports what
# matches EXPORTS.
function(crossfuse_simulator name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "FILES;EXPORTS;SOURCES;PRIVATE")
  cmake_path(GET CMAKE_CURRENT_SOURCE_DIR FILENAME plugin)
  set(target crossfuse_${name}_simulator)
  set(folder "${CROSSFUSE_SIMULATOR_DIR}/${plugin}")
  set(exports "${CMAKE_CURRENT_BINARY_DIR}/${name}.map")
  file(CONFIGURE OUTPUT "${exports}" CONTENT "{ global: ${arg_EXPORTS}; local: *; };\n")
  list(POP_FRONT arg_FILES file)

  add_library(${target} SHARED ${arg_SOURCES})
  target_include_directories(${target} PRIVATE "${CMAKE_CURRENT_SOURCE_DIR}")
  target_link_libraries(${target} PRIVATE crossfuse_simulator Threads::Threads ${arg_PRIVATE})
  target_link_options(${target} PRIVATE
    "LINKER:--version-script=${exports},-Bsymbolic,-z,nodelete,-z,defs")
  set_target_properties(${target} PROPERTIES
    PREFIX "" OUTPUT_NAME ${file} SUFFIX ""
    CXX_VISIBILITY_PRESET default
    LINK_DEPENDS "${exports}"
    LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/${folder}")
  install(TARGETS ${target} LIBRARY DESTINATION ${folder})
  file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/${folder}")
  foreach(link IN LISTS arg_FILES)
    file(CREATE_LINK ${file} "${PROJECT_BINARY_DIR}/${folder}/${link}" SYMBOLIC)
    install(FILES "${PROJECT_BINARY_DIR}/${folder}/${link}" DESTINATION ${folder})
  endforeach()
endfunction()
