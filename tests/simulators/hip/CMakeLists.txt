if(TARGET crossfuse_hip_simulator)
  crossfuse_test(hip_simulator_test SOURCES fault_test.cc
    PRIVATE crossfuse_hip_simulator HipHeaders::headers)
endif()
