crossfuse_library(crossfuse_section
  SOURCES moments.cc softmax.cc variant_key.cc
  PUBLIC crossfuse_device_api)
