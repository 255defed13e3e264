# A stand-in for NVIDIA's libcuda.so.1 that runs kernels on the CPU.
# See docs/internals/simulators.md.

if(NOT CROSSFUSE_BUILD_SIMULATORS)
  return()
endif()
find_package(CudaHeaders QUIET)
if(NOT CudaHeaders_FOUND)
  crossfuse_leave_out(simulators/cuda "cuda.h was not found")
  return()
endif()

add_library(crossfuse_cuda_simulator SHARED
  ptx/cubin.cc
  ptx/parser.cc
  machine/access.cc
  machine/causality.cc
  machine/decoder.cc
  machine/executor.cc
  machine/memory.cc
  machine/ops_control.cc
  machine/ops_convert.cc
  machine/ops_float.cc
  machine/ops_integer.cc
  machine/ops_memory.cc
  machine/ops_sync.cc
  machine/profiler.cc
  machine/races.cc
  machine/special_registers.cc
  driver/api_context.cc
  driver/api_launch.cc
  driver/api_memory.cc
  driver/api_stream.cc
  driver/capture.cc
  driver/device.cc
  driver/entry_points.cc
  driver/profile.cc
  driver/settings.cc
  driver/state.cc)
target_include_directories(crossfuse_cuda_simulator PRIVATE "${CMAKE_CURRENT_SOURCE_DIR}")
target_link_libraries(crossfuse_cuda_simulator
  PRIVATE crossfuse_simulator CudaHeaders::headers Threads::Threads)

# PTX's integers wrap, and registers are read under several types.
target_compile_options(crossfuse_cuda_simulator PRIVATE -fwrapv -fno-strict-aliasing -fno-math-errno)

# Without these instructions every fused multiply-add is a library call.
if(NOT CMAKE_CROSSCOMPILING AND CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  include(CheckSourceRuns)
  check_source_runs(C [[
    int main(void) {
      return !(__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
               __builtin_cpu_supports("bmi2"));
    }]] CROSSFUSE_HOST_HAS_AVX2)
  if(CROSSFUSE_HOST_HAS_AVX2)
    target_compile_options(crossfuse_cuda_simulator PRIVATE -mavx2 -mfma -mbmi -mbmi2)
  endif()
endif()

set(exports "${CMAKE_CURRENT_SOURCE_DIR}/driver/exports.map")
target_link_options(crossfuse_cuda_simulator PRIVATE
  "LINKER:--version-script=${exports},-Bsymbolic,-z,nodelete,-z,defs")
set_target_properties(crossfuse_cuda_simulator PROPERTIES
  OUTPUT_NAME cuda
  SUFFIX .so.1
  LINK_DEPENDS "${exports}"
  LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/${CROSSFUSE_SIMULATOR_DIR}/cuda")
install(TARGETS crossfuse_cuda_simulator LIBRARY DESTINATION ${CROSSFUSE_SIMULATOR_DIR}/cuda)

add_library(crossfuse_cublas_simulator SHARED blas/cublas_lt.cc)
target_include_directories(crossfuse_cublas_simulator PRIVATE "${CMAKE_CURRENT_SOURCE_DIR}")
target_link_libraries(crossfuse_cublas_simulator
  PRIVATE crossfuse_cuda_simulator CudaHeaders::headers)
set_target_properties(crossfuse_cublas_simulator PROPERTIES
  OUTPUT_NAME cublasLt
  SUFFIX .so.13
  LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/${CROSSFUSE_SIMULATOR_DIR}/cuda")
install(TARGETS crossfuse_cublas_simulator LIBRARY DESTINATION ${CROSSFUSE_SIMULATOR_DIR}/cuda)

# What lets PyTorch put tensors on the simulated devices.
if(EXISTS "${CudaHeaders_INCLUDE_DIR}/driver_types.h")
  add_library(crossfuse_cuda_runtime_simulator MODULE runtime/runtime.cc)
  target_include_directories(crossfuse_cuda_runtime_simulator PRIVATE runtime)
  target_link_libraries(crossfuse_cuda_runtime_simulator
    PRIVATE crossfuse_cuda_simulator CudaHeaders::headers)
  set_target_properties(crossfuse_cuda_runtime_simulator PROPERTIES
    OUTPUT_NAME cudart_simulated
    CXX_VISIBILITY_PRESET default
    LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/${CROSSFUSE_SIMULATOR_DIR}/cuda")
endif()
