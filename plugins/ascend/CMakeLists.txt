crossfuse_plugin(ascend
  SOURCES device.cc plugin.cc
  PRIVATE crossfuse_tile absl::cleanup absl::inlined_vector absl::strings)
target_include_directories(crossfuse_ascend PRIVATE "${PROJECT_SOURCE_DIR}/third_party")
