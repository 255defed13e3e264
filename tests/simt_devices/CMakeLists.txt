# What the CUDA and HIP plugins must both do, on their simulators.
foreach(plugin IN ITEMS cuda hip)
  if(TARGET crossfuse_${plugin} AND TARGET crossfuse_${plugin}_simulator)
    crossfuse_test(${plugin}_borrowing_test SIMULATE ${plugin}
      SOURCES borrowing_test.cc PRIVATE crossfuse_core)
    add_dependencies(${plugin}_borrowing_test crossfuse_${plugin} crossfuse_${plugin}_simulator)
    string(REPLACE cuda cu prefix ${plugin})
    add_dependencies(${plugin}_borrowing_test crossfuse_${prefix}blas_simulator)
  endif()
endforeach()

# CUDA's run is part of cuda_program_test.
if(TARGET crossfuse_hip_simulator)
  crossfuse_test(hip_replay_test SIMULATE hip SOURCES replay_test.cc PRIVATE crossfuse_core)
  target_compile_definitions(hip_replay_test PRIVATE GPU="hip:0")
  add_dependencies(hip_replay_test crossfuse_hip crossfuse_hip_simulator)
endif()
