add_library(crossfuse_runtime STATIC ../../../runtime_test.cc)
target_link_libraries(crossfuse_runtime PRIVATE crossfuse_compiler)
