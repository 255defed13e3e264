find_library(ze_loader ze_loader)
find_program(ocloc ocloc)
if(NOT TARGET crossfuse_level_zero_simulator OR NOT ze_loader OR NOT ocloc)
  return()
endif()

set(source "${CMAKE_CURRENT_SOURCE_DIR}/fill.cl")
add_custom_command(OUTPUT fill.spv DEPENDS "${source}"
  COMMAND "${ocloc}" compile -q -file "${source}" -device pvc -spv_only -output_no_suffix)
crossfuse_test(level_zero_simulator_test SIMULATE level_zero SOURCES fault_test.cc fill.spv
  PRIVATE LevelZeroHeaders::headers "${ze_loader}")
target_compile_definitions(level_zero_simulator_test PRIVATE
  FILL_SPIRV="${CMAKE_CURRENT_BINARY_DIR}/fill.spv")
add_dependencies(level_zero_simulator_test crossfuse_level_zero_simulator)

crossfuse_test(level_zero_sharing_test SIMULATE level_zero SOURCES sharing_test.cc
  PRIVATE crossfuse_core LevelZeroHeaders::headers "${ze_loader}" ${CMAKE_DL_LIBS})
add_dependencies(level_zero_sharing_test crossfuse_level_zero crossfuse_level_zero_simulator)
# Intel's libraries free with the wrong size, and replace the signal stack.
set_tests_properties(level_zero_sharing_test PROPERTIES ENVIRONMENT_MODIFICATION
  "ASAN_OPTIONS=string_append::new_delete_type_mismatch=0:use_sigaltstack=0")
