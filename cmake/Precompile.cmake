# Has Clang parse precompiled.h once for each set of flags, which halves the time of a build.
#
# CMake's own precompiled headers hold the build folder's path, so ccache could not serve one build
# folder from another. They would also be made once for each target.

# Sets `result` to the target that precompiles with these flags, and adds it if it is new.
function(_crossfuse_precompiled_header result flags)
  string(MD5 digest "${flags}")
  string(SUBSTRING ${digest} 0 8 digest)
  set(name precompiled_${digest})
  set(${result} ${name} PARENT_SCOPE)
  if(TARGET ${name})
    return()
  endif()
  string(TOUPPER "${CMAKE_BUILD_TYPE}" type)
  separate_arguments(common NATIVE_COMMAND "${CMAKE_CXX_FLAGS} ${CMAKE_CXX_FLAGS_${type}}")
  if(CMAKE_CROSSCOMPILING)
    list(APPEND common --target=${CMAKE_CXX_COMPILER_TARGET} "--sysroot=${CMAKE_SYSROOT}")
  endif()
  get_target_property(folders absl::base INTERFACE_INCLUDE_DIRECTORIES)
  list(TRANSFORM folders PREPEND -idirafter)
  add_custom_command(OUTPUT ${name}.pch DEPFILE ${name}.d VERBATIM
    COMMAND ${CMAKE_CXX_COMPILER} ${common} ${flags} ${folders} -std=c++${CMAKE_CXX_STANDARD} -fPIC
            -fpch-instantiate-templates -Xclang -fno-pch-timestamp -MD -MF ${name}.d
            -x c++-header "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/precompiled.h" -o ${name}.pch)
  add_custom_target(${name} DEPENDS ${name}.pch)
endfunction()

function(_crossfuse_precompile_for target folder)
  get_target_property(flags ${target} COMPILE_OPTIONS)
  list(FILTER flags INCLUDE REGEX "^-[fmO]")
  get_target_property(visibility ${target} CXX_VISIBILITY_PRESET)
  list(PREPEND flags -fvisibility=${visibility} -fvisibility-inlines-hidden)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "\\.cc$")
  foreach(source IN LISTS sources)
    get_filename_component(source "${source}" ABSOLUTE BASE_DIR "${folder}")
    get_source_file_property(own "${source}" DIRECTORY "${folder}" COMPILE_OPTIONS)
    if(own)
      continue()
    endif()
    _crossfuse_precompiled_header(header "${flags}")
    add_dependencies(${target} ${header})
    set(file "${PROJECT_BINARY_DIR}/${header}.pch")
    set_property(SOURCE "${source}" DIRECTORY "${folder}" APPEND PROPERTY OBJECT_DEPENDS "${file}")
    set_property(SOURCE "${source}" DIRECTORY "${folder}" PROPERTY
      COMPILE_OPTIONS -fPIC -include-pch "${file}")
  endforeach()
endfunction()

# For every target of this folder and those below it. A source with flags of its own is left alone.
function(crossfuse_precompile_headers folder)
  get_directory_property(targets DIRECTORY "${folder}" BUILDSYSTEM_TARGETS)
  foreach(target IN LISTS targets)
    get_target_property(type ${target} TYPE)
    if(NOT type MATCHES "UTILITY|INTERFACE")
      _crossfuse_precompile_for(${target} "${folder}")
    endif()
  endforeach()
  get_directory_property(children DIRECTORY "${folder}" SUBDIRECTORIES)
  foreach(child IN LISTS children)
    crossfuse_precompile_headers("${child}")
  endforeach()
endfunction()
