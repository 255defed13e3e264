crossfuse_test(section_test SOURCES section_test.cc PRIVATE crossfuse_section)
crossfuse_test(codegen_test SOURCES c_test.cc simt_test.cc PRIVATE crossfuse_codegen SEES codegen)
crossfuse_test(tile_test SOURCES tile_test.cc PRIVATE crossfuse_tile SEES plugins)
