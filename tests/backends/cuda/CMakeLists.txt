if(NOT TARGET crossfuse_cuda)
  return()
endif()

crossfuse_test(cuda_compile_test SOURCES compile_test.cc PRIVATE crossfuse_core ${CMAKE_DL_LIBS})
target_compile_definitions(cuda_compile_test PRIVATE CUDA_PLUGIN="$<TARGET_FILE:crossfuse_cuda>")
add_dependencies(cuda_compile_test crossfuse_cuda)

if(TARGET crossfuse_cuda_simulator)
  crossfuse_test(cuda_simulated_test SIMULATE cuda
    SOURCES harness.cc oracle.cc random_test.cc runtime_test.cc schedule_test.cc
    PRIVATE crossfuse_device_api CudaHeaders::headers ${CMAKE_DL_LIBS})
  target_compile_definitions(cuda_simulated_test PRIVATE
    CUDA_PLUGIN="$<TARGET_FILE:crossfuse_cuda>")
  set_source_files_properties(oracle.cc PROPERTIES COMPILE_OPTIONS -O1)
  add_dependencies(cuda_simulated_test crossfuse_cuda crossfuse_cuda_simulator)

  crossfuse_test(cuda_program_test SIMULATE cuda
    SOURCES program_test.cc PRIVATE crossfuse_core crossfuse_cuda_simulator CudaHeaders::headers)
  set_property(TEST cuda_program_test APPEND PROPERTY ENVIRONMENT CROSSFUSE_SIMULATE_CUDA_DEVICES=2)
  add_dependencies(cuda_program_test crossfuse_cuda crossfuse_cublas_simulator)
endif()
