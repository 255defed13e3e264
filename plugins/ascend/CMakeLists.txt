crossfuse_plugin(ascend
  SOURCES device.cc plugin.cc
  PRIVATE crossfuse_tile absl::cleanup absl::inlined_vector absl::strings)
