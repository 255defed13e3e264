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

crossfuse_simulator(cuda
  FILES libcuda.so.1
  EXPORTS cu[A-Z]*
  SOURCES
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
    machine/ops_matrix.cc
    machine/ops_memory.cc
    machine/ops_sync.cc
    machine/profiler.cc
    machine/races.cc
    machine/special_registers.cc
    machine/tensor_core.cc
    driver/api_context.cc
    driver/api_graph.cc
    driver/api_launch.cc
    driver/api_memory.cc
    driver/api_stream.cc
    driver/capture.cc
    driver/device.cc
    driver/entry_points.cc
    driver/profile.cc
    driver/settings.cc
    driver/state.cc
  PRIVATE CudaHeaders::headers)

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

crossfuse_simulator(cublas
  FILES libcublasLt.so.13
  EXPORTS cublasLt*
  SOURCES ../common/blas_lt.cc
  PRIVATE crossfuse_cuda_simulator CudaHeaders::headers)

# What lets PyTorch put tensors on the simulated devices.
if(EXISTS "${CudaHeaders_INCLUDE_DIR}/driver_types.h")
  crossfuse_simulator(cuda_runtime
    FILES libcudart_simulated.so
    EXPORTS cuda*
    SOURCES runtime/runtime.cc
    PRIVATE crossfuse_cuda_simulator CudaHeaders::headers)
  target_include_directories(crossfuse_cuda_runtime_simulator PRIVATE runtime)
endif()
