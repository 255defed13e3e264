if(NOT TARGET crossfuse_cuda_simulator)
  return()
endif()

cmake_path(GET CudaHeaders_INCLUDE_DIR PARENT_PATH cuda_root)
file(GLOB nvrtc "${cuda_root}/lib*/libnvrtc.so.[0-9][0-9]")
file(GLOB nvrtc_builtins "${cuda_root}/lib*/libnvrtc-builtins.so.[0-9][0-9].[0-9]")
if(NOT nvrtc OR NOT nvrtc_builtins)
  crossfuse_leave_out(tests/simulators/cuda "NVRTC was not found in ${cuda_root}")
  return()
endif()
list(GET nvrtc 0 nvrtc)
list(GET nvrtc_builtins 0 nvrtc_builtins)

crossfuse_test(cuda_simulator_test SIMULATE cuda
  SOURCES harness.cc capture_test.cc driver_test.cc fault_test.cc graph_test.cc numeric_test.cc
          profile_test.cc sanitizer_test.cc tensor_core_test.cc thread_test.cc
  PRIVATE crossfuse_cuda_simulator CudaHeaders::headers "${nvrtc}" ${CMAKE_DL_LIBS})
target_compile_definitions(cuda_simulator_test PRIVATE
  CUDA_INCLUDE_DIR="${CudaHeaders_INCLUDE_DIR}" NVRTC_BUILTINS="${nvrtc_builtins}"
  TENSOR_CORES_DIR="${CMAKE_CURRENT_SOURCE_DIR}/tensor_cores")

# The oldest and the newest targets, whose PTX differs most from the default one's.
foreach(architecture IN ITEMS 75 121)
  add_test(NAME cuda_simulator_test_sm_${architecture}
    COMMAND cuda_simulator_test "--gtest_filter=Numeric.*:Threads.*")
  set_tests_properties(cuda_simulator_test_sm_${architecture} PROPERTIES
    ENVIRONMENT CROSSFUSE_SIMULATE_CUDA_ARCH=${architecture})
endforeach()

if(TARGET crossfuse_cuda)
  crossfuse_test(cuda_every_schedule_test SIMULATE cuda
    SOURCES every_schedule_test.cc PRIVATE crossfuse_conformance crossfuse_codegen SEES codegen)
  target_compile_definitions(cuda_every_schedule_test PRIVATE
    SCHEDULES_FILE="${CMAKE_CURRENT_SOURCE_DIR}/schedules.xf")
  add_dependencies(cuda_every_schedule_test crossfuse_cuda crossfuse_cuda_simulator)

  # It finds the driver and NVRTC as the plugin does.
  set(plugin "${PROJECT_SOURCE_DIR}/backends/cuda")
  add_executable(record_tensor_cores
    tensor_cores/record.cc "${plugin}/compiler.cc" "${plugin}/context.cc" "${plugin}/dialect.cc"
    "${plugin}/driver.cc" "${plugin}/matrix_units.cc" "${plugin}/target.cc")
  target_include_directories(record_tensor_cores PRIVATE "${plugin}")
  target_compile_definitions(record_tensor_cores PRIVATE CROSSFUSE_CUDA_ROOT="${cuda_root}")
  target_link_libraries(record_tensor_cores PRIVATE crossfuse_codegen CudaHeaders::headers)
  set_target_properties(record_tensor_cores PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
  file(GLOB recordings CONFIGURE_DEPENDS tensor_cores/*.txt)
  foreach(recording IN LISTS recordings)
    cmake_path(GET recording STEM name)
    add_test(NAME cuda_simulator_gives_the_bits_of_${name}
      COMMAND "${PROJECT_SOURCE_DIR}/scripts/simulate" cuda $<TARGET_FILE:record_tensor_cores>
              "${CMAKE_CURRENT_SOURCE_DIR}/tensor_cores/kernels.cu" check "${recording}")
    set_tests_properties(cuda_simulator_gives_the_bits_of_${name} PROPERTIES
      ENVIRONMENT "CROSSFUSE_BUILD_DIR=${PROJECT_BINARY_DIR}")
  endforeach()
endif()

# Python cannot load a library that was built with sanitizers.
if(EXISTS "${Python_EXECUTABLE}" AND NOT CROSSFUSE_SANITIZE)
  add_test(NAME cuda_simulator_beside_pytorch
    COMMAND "${PROJECT_SOURCE_DIR}/scripts/simulate" cuda
            "${Python_EXECUTABLE}" "${CMAKE_CURRENT_SOURCE_DIR}/beside_pytorch.py")
  set_tests_properties(cuda_simulator_beside_pytorch PROPERTIES
    ENVIRONMENT "CROSSFUSE_BUILD_DIR=${PROJECT_BINARY_DIR}"
    FAIL_REGULAR_EXPRESSION "CUDA simulator|CUDA initialization|CUPTI")
  add_test(NAME cuda_simulator_runs_tritons_products
    COMMAND "${PROJECT_SOURCE_DIR}/scripts/simulate" cuda
            "${Python_EXECUTABLE}" "${CMAKE_CURRENT_SOURCE_DIR}/triton_products.py")
  set_tests_properties(cuda_simulator_runs_tritons_products PROPERTIES
    ENVIRONMENT "CROSSFUSE_BUILD_DIR=${PROJECT_BINARY_DIR}"
    SKIP_REGULAR_EXPRESSION "No module named 'triton'")
endif()

add_test(NAME cuda_simulator_script_names_unknown_plugins
  COMMAND "${PROJECT_SOURCE_DIR}/scripts/simulate" abacus true)
set_tests_properties(cuda_simulator_script_names_unknown_plugins PROPERTIES
  PASS_REGULAR_EXPRESSION "no simulator for the plugin 'abacus'")
