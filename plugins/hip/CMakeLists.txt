find_package(HipHeaders QUIET)
if(NOT HipHeaders_FOUND)
  crossfuse_leave_out("the HIP plugin"
    "hiprtc.h and amd_comgr.h were not found; install ROCm, or run scripts/setup --with hip")
  return()
endif()

crossfuse_plugin(hip
  SOURCES compiler.cc device.cc dialect.cc driver.cc executable.cc hipblas_lt.cc matrix_units.cc
          plugin.cc replay.cc
  PRIVATE crossfuse_codegen HipHeaders::headers absl::strings)
