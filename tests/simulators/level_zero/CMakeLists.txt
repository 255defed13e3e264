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
