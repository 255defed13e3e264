if(NOT TARGET crossfuse_cpu)
  return()
endif()

crossfuse_test(cpu_test
  SOURCES harness.cc math_test.cc oracle.cc schedule_test.cc
  PRIVATE crossfuse_device_api ${CMAKE_DL_LIBS})
target_compile_definitions(cpu_test PRIVATE CPU_PLUGIN_PATH="$<TARGET_FILE:crossfuse_cpu>")
# The oracle does the tests' heavy work.
set_source_files_properties(oracle.cc PROPERTIES COMPILE_OPTIONS -O2)
add_dependencies(cpu_test crossfuse_cpu)
