crossfuse_test(codegen_test SOURCES simt_test.cc PRIVATE crossfuse_codegen SEES codegen)
