if(NOT TARGET crossfuse_cpu)
  return()
endif()

crossfuse_test(cpu_test
  SEES backends/cpu
  SOURCES artifact_test.cc attention_test.cc buffers.cc check.cc contraction_test.cc
          harness.cc linker_test.cc math_test.cc
          schedule_test.cc team_test.cc
  PRIVATE crossfuse_cpu_runtime example_machine ${CMAKE_DL_LIBS})
target_compile_definitions(cpu_test PRIVATE CPU_PLUGIN_PATH="$<TARGET_FILE:crossfuse_cpu>")
# It loops over every element.
set_source_files_properties(buffers.cc PROPERTIES COMPILE_OPTIONS -O2)
add_dependencies(cpu_test crossfuse_cpu)
