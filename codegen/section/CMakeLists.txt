crossfuse_library(crossfuse_section
  SOURCES chain.cc masks.cc moments.cc product.cc softmax.cc variant_key.cc
  PUBLIC crossfuse_device_api)
