if(NOT CROSSFUSE_BUILD_TESTS OR NOT TARGET crossfuse_cpu)
  return()
endif()

add_executable(rms_norm_example rms_norm.cc)
target_link_libraries(rms_norm_example PRIVATE crossfuse_core)
# From bin/ it finds the plugins by itself.
set_target_properties(rms_norm_example PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
add_dependencies(rms_norm_example crossfuse_cpu)

add_executable(run_model_example run_model.c)
target_link_libraries(run_model_example PRIVATE crossfuse_c)
set_target_properties(run_model_example PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")

add_test(NAME rms_norm_example COMMAND rms_norm_example cpu:0)
set_tests_properties(rms_norm_example PROPERTIES
  ENVIRONMENT "CROSSFUSE_CACHE_DIR=${PROJECT_BINARY_DIR}/cache")
