find_path(OpenCLHeaders_INCLUDE_DIR CL/cl_ext.h)
if(NOT OpenCLHeaders_INCLUDE_DIR)
  crossfuse_leave_out("the OpenCL plugin"
    "CL/cl_ext.h was not found; run scripts/setup --with opencl")
  return()
endif()

crossfuse_plugin(opencl
  SOURCES device.cc driver.cc plugin.cc target.cc
  PRIVATE crossfuse_codegen absl::strings ${CMAKE_DL_LIBS})
target_include_directories(crossfuse_opencl SYSTEM PRIVATE "${OpenCLHeaders_INCLUDE_DIR}")
