crossfuse_test(device_api_test
  SOURCES abi_header.c artifact_test.cc dtype_test.cc expr_test.cc kernel_test.cc
  PRIVATE crossfuse_device_api)
set_target_properties(device_api_test PROPERTIES C_STANDARD 11 C_EXTENSIONS OFF)
target_compile_definitions(device_api_test PRIVATE FROZEN_KERNELS="${PROJECT_SOURCE_DIR}/tests/abi")
