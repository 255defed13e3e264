# A stand-in for the HIP runtime and hiprtc that runs kernels on the CPU.
# See docs/internals/simulators.md.

if(NOT CROSSFUSE_BUILD_SIMULATORS OR NOT TARGET crossfuse_hip)
  return()
endif()
if(NOT CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64" OR NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  crossfuse_leave_out(simulators/hip "it needs x86-64 and Clang")
  return()
endif()

crossfuse_simulator(hip
  FILES libamdhip64.so.6 libhiprtc.so.6 libamd_comgr.so.2
  EXPORTS hip* amd_comgr_* __sim_* __tsan_*
  SOURCES compiler.cc machine.cc matrix.cc runtime.cc
  PRIVATE HipHeaders::headers ${CMAKE_DL_LIBS})

crossfuse_simulator(hipblas
  FILES libhipblaslt.so.0
  EXPORTS hipblasLt*
  SOURCES ../common/blas_lt.cc
  PRIVATE crossfuse_hip_simulator HipHeaders::headers)
