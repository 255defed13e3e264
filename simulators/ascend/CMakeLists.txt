# Stand-ins for AscendCL and aclrtc that run kernels on a model of the core.
# See docs/internals/simulators.md.

if(NOT CROSSFUSE_BUILD_SIMULATORS)
  return()
endif()
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  crossfuse_leave_out(simulators/ascend "it needs Clang")
  return()
endif()

crossfuse_simulator(ascend
  FILES libascendcl.so libacl_rtc.so
  EXPORTS acl* __sim_*
  SOURCES compiler.cc core.cc cube_unit.cc runtime.cc vector_unit.cc
  PRIVATE ${CMAKE_DL_LIBS})
target_include_directories(crossfuse_ascend_simulator PRIVATE "${PROJECT_SOURCE_DIR}/third_party")
