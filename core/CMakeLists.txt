crossfuse_library(crossfuse_core
  SOURCES
    graph/graph.cc
    graph/operations.cc

    runtime/bind_symbols.cc
    runtime/device.cc
    runtime/host.cc
    runtime/log.cc
    runtime/plugin.cc
    runtime/plugin_loader.cc
    runtime/tensor.cc
    runtime/thread_pool.cc
  PUBLIC crossfuse_device_api
  PRIVATE ${CMAKE_DL_LIBS})
