# A Level Zero driver that runs SPIR-V on the CPU, behind the real loader.
# See docs/internals/simulators.md.

if(NOT CROSSFUSE_BUILD_SIMULATORS OR NOT TARGET crossfuse_level_zero)
  return()
endif()
find_path(OpenClHeaders_INCLUDE_DIR CL/cl.h)
if(NOT OpenClHeaders_INCLUDE_DIR)
  crossfuse_leave_out(simulators/level_zero "CL/cl.h was not found")
  return()
endif()

crossfuse_simulator(level_zero
  FILES libze_simulated_gpu.so
  EXPORTS ze*ProcAddrTable
  SOURCES commands.cc driver.cc opencl.cc spirv.cc
  PRIVATE LevelZeroHeaders::headers ${CMAKE_DL_LIBS})
target_include_directories(crossfuse_level_zero_simulator SYSTEM PRIVATE "${OpenClHeaders_INCLUDE_DIR}")
