# What the CUDA and HIP plugins must both do, on their simulators.
foreach(plugin IN ITEMS cuda hip)
  if(TARGET crossfuse_${plugin} AND TARGET crossfuse_${plugin}_simulator)
    crossfuse_test(${plugin}_borrowing_test SIMULATE ${plugin}
      SOURCES borrowing_test.cc PRIVATE crossfuse_core)
    add_dependencies(${plugin}_borrowing_test crossfuse_${plugin} crossfuse_${plugin}_simulator)
  endif()
endforeach()
