crossfuse_core_part(runtime
  SOURCES
    arena.cc
    bound_plan.cc
    capabilities.cc
    device.cc
    disk_cache.cc
    executables.cc
    executor.cc
    fault_monitor.cc
    fork_guard.cc
    host.cc
    log.cc
    memory_plan.cc
    memory_pool.cc
    overlap.cc
    plugin.cc
    plugin_loader.cc
    prepared_launch.cc
    progress.cc
    replay.cc
    run_memory.cc
    run_stream.cc
    tensor.cc
    thread_pool.cc
  PUBLIC crossfuse_plan
  PRIVATE ${CMAKE_DL_LIBS})
