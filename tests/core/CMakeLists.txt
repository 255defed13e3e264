crossfuse_test(reference_test SOURCES reference_test.cc text_test.cc PRIVATE crossfuse_core)
crossfuse_test(ops_test SOURCES ops_test.cc PRIVATE crossfuse_core)
