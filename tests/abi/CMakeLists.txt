# v1/ holds ABI 1.0 as it was released: the header, the schema, and kernels that its host
# serialized. Nothing there ever changes. These tests hold today's code to it, in both directions.

function(frozen_target name)
  target_include_directories(${name} PRIVATE v1)
  target_link_libraries(${name} PRIVATE ${CMAKE_DL_LIBS} m)
  set_target_properties(${name} PROPERTIES C_STANDARD 11 C_EXTENSIONS OFF)
  target_compile_options(${name} PRIVATE -O0)
endfunction()

add_test(NAME abi_header_only_grows
  COMMAND "${CMAKE_COMMAND}" "-DOLD=${CMAKE_CURRENT_SOURCE_DIR}/v1/crossfuse/xf_plugin.h"
          "-DNEW=${PROJECT_SOURCE_DIR}/device_api/include/crossfuse/xf_plugin.h"
          -P "${CMAKE_CURRENT_SOURCE_DIR}/only_grows.cmake")
find_package(FlatBuffers CONFIG REQUIRED NAMES flatbuffers FlatBuffers)
add_test(NAME abi_schema_conforms
  COMMAND flatbuffers::flatc --conform "${CMAKE_CURRENT_SOURCE_DIR}/v1/kernel.fbs" --cpp
          "${PROJECT_SOURCE_DIR}/device_api/kernel.fbs")

if(NOT TARGET crossfuse_cpu OR NOT TARGET crossfuse_cli)
  return()
endif()

add_executable(abi_old_host old_host.c)
frozen_target(abi_old_host)
set(fixtures "${CMAKE_CURRENT_SOURCE_DIR}/v1")
add_test(NAME abi_old_host_cpu COMMAND abi_old_host $<TARGET_FILE:crossfuse_cpu> "${fixtures}")
if(TARGET crossfuse_ascend_simulator)
  add_test(NAME abi_old_host_ascend
    COMMAND "${PROJECT_SOURCE_DIR}/scripts/simulate" ascend $<TARGET_FILE:abi_old_host>
            $<TARGET_FILE:crossfuse_ascend> "${fixtures}")
  set_tests_properties(abi_old_host_ascend PROPERTIES
    ENVIRONMENT "CROSSFUSE_BUILD_DIR=${PROJECT_BINARY_DIR}")
endif()

foreach(age IN ITEMS OLDER NEWER)
  string(TOLOWER "abi_${age}_plugin" name)
  add_library(${name} MODULE other_plugin.c)
  frozen_target(${name})
  target_compile_definitions(${name} PRIVATE ${age} CPU_PLUGIN="$<TARGET_FILE:crossfuse_cpu>")
  add_test(NAME ${name}
    COMMAND crossfuse_cli conformance --plugin $<TARGET_FILE:${name}> --quick -k abi -k repros/founding)
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "CROSSFUSE_CACHE_DIR=")
endforeach()
