if(NOT TARGET crossfuse_cuda)
  return()
endif()

crossfuse_test(cuda_compile_test SOURCES compile_test.cc PRIVATE crossfuse_core ${CMAKE_DL_LIBS})
target_compile_definitions(cuda_compile_test PRIVATE CUDA_PLUGIN="$<TARGET_FILE:crossfuse_cuda>")
add_dependencies(cuda_compile_test crossfuse_cuda)

crossfuse_test(cuda_attention_test SOURCES attention_test.cc PRIVATE crossfuse_conformance)
target_compile_definitions(cuda_attention_test PRIVATE CUDA_PLUGIN="$<TARGET_FILE:crossfuse_cuda>")
add_dependencies(cuda_attention_test crossfuse_cuda)

if(TARGET crossfuse_cuda_simulator)
  crossfuse_test(cuda_simulated_test SIMULATE cuda
    SOURCES harness.cc random_test.cc runtime_test.cc schedule_test.cc
    PRIVATE example_machine CudaHeaders::headers ${CMAKE_DL_LIBS})
  target_compile_definitions(cuda_simulated_test PRIVATE
    CUDA_PLUGIN="$<TARGET_FILE:crossfuse_cuda>")
  add_dependencies(cuda_simulated_test crossfuse_cuda crossfuse_cuda_simulator)

  crossfuse_test(cuda_tiles_test SIMULATE cuda SEES backends/cuda
    SOURCES harness.cc tiles_test.cc "${PROJECT_SOURCE_DIR}/backends/cuda/matrix_units.cc"
    PRIVATE crossfuse_conformance crossfuse_codegen example_machine ${CMAKE_DL_LIBS})
  target_compile_definitions(cuda_tiles_test PRIVATE CUDA_PLUGIN="$<TARGET_FILE:crossfuse_cuda>")
  add_dependencies(cuda_tiles_test crossfuse_cuda crossfuse_cuda_simulator)
  add_test(NAME cuda_tiles_test_sm_75 COMMAND "${PROJECT_SOURCE_DIR}/scripts/simulate" cuda
    $<TARGET_FILE:cuda_tiles_test> "--gtest_filter=Tiles.Take*:Counters.ShowNoBankConflicts")
  set_tests_properties(cuda_tiles_test_sm_75 PROPERTIES
    ENVIRONMENT "CROSSFUSE_SIMULATE_CUDA_ARCH=75;CROSSFUSE_BUILD_DIR=${PROJECT_BINARY_DIR}")

  crossfuse_test(cuda_program_test SIMULATE cuda
    SOURCES program_test.cc replay_test.cc ../../simt_devices/replay_test.cc tuning_test.cc
    SEES core
    PRIVATE crossfuse_codegen crossfuse_core crossfuse_cuda_simulator CudaHeaders::headers)
  target_compile_definitions(cuda_program_test PRIVATE GPU="cuda:0")
  set_property(TEST cuda_program_test APPEND PROPERTY ENVIRONMENT CROSSFUSE_SIMULATE_CUDA_DEVICES=2)
  add_dependencies(cuda_program_test crossfuse_cuda crossfuse_cublas_simulator)

  # The test needs the only real NVRTC to be 13.
  file(GLOB nvrtc_12 "${CudaHeaders_INCLUDE_DIR}/../../cuda_nvrtc/lib/libnvrtc.so.12")
  if(EXISTS "${CudaHeaders_INCLUDE_DIR}/../lib/libnvrtc.so.13" AND NOT nvrtc_12)
    set(home "${CMAKE_CURRENT_BINARY_DIR}/cuda-12.8")
    add_library(nvrtc_12 MODULE nvrtc_12.c)
    target_link_libraries(nvrtc_12 PRIVATE CudaHeaders::headers)
    target_compile_options(nvrtc_12 PRIVATE -Wno-unused-parameter)
    set_target_properties(nvrtc_12 PROPERTIES
      OUTPUT_NAME nvrtc SUFFIX .so.12 LIBRARY_OUTPUT_DIRECTORY "${home}/lib")
    crossfuse_test(cuda_toolkit_test SIMULATE cuda SOURCES toolkit_test.cc PRIVATE crossfuse_core)
    add_dependencies(cuda_toolkit_test crossfuse_cuda crossfuse_cuda_simulator nvrtc_12)
    add_test(NAME cuda_toolkit_test_on_driver_12
      COMMAND "${PROJECT_SOURCE_DIR}/scripts/simulate" cuda $<TARGET_FILE:cuda_toolkit_test>)
    set_property(TEST cuda_toolkit_test APPEND PROPERTY ENVIRONMENT
      "CUDA_HOME=${home}" GTEST_FILTER=Driver13.*)
    set_property(TEST cuda_toolkit_test_on_driver_12 PROPERTY ENVIRONMENT
      "CUDA_HOME=${home}" GTEST_FILTER=Driver12.* CROSSFUSE_SIMULATE_CUDA_DRIVER=12000
      "CROSSFUSE_BUILD_DIR=${PROJECT_BINARY_DIR}")
  endif()
endif()
