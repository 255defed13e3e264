crossfuse_test(reference_test SOURCES reference_test.cc text_test.cc PRIVATE crossfuse_core)
crossfuse_test(ops_test SOURCES ops_test.cc PRIVATE crossfuse_core)

crossfuse_test(compiler_test SOURCES compiler_test.cc PRIVATE crossfuse_compiler SEES core)
add_test(NAME layers_refuse_a_wrong_link
  COMMAND "${CMAKE_COMMAND}" -S "${CMAKE_CURRENT_SOURCE_DIR}/wrong_layers" -B wrong_layers --fresh
          "-DCMAKE_MODULE_PATH=${PROJECT_SOURCE_DIR}/cmake")
set_tests_properties(layers_refuse_a_wrong_link PROPERTIES
  PASS_REGULAR_EXPRESSION "core/runtime/ may not[ \n]+depend[ \n]+on[ \n]+core/compiler/")

if(TARGET crossfuse_cpu)
  # It links neither the graph nor the compiler, and cannot include their headers.
  crossfuse_test(runtime_test SOURCES arena_test.cc runtime_test.cc PRIVATE crossfuse_runtime SEES core)
  add_dependencies(runtime_test crossfuse_cpu)
  crossfuse_test(core_test
    SOURCES checks_test.cc device_test.cc disk_cache_test.cc fusion_test.cc graph_test.cc
            handles_test.cc model_test.cc plugin_loader_test.cc program_test.cc stretch_test.cc
    PRIVATE crossfuse_c crossfuse_core
    SEES core)
  set_source_files_properties(model_test.cc PROPERTIES
    COMPILE_DEFINITIONS FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}")
  add_dependencies(core_test crossfuse_cpu)
  foreach(fault RANGE 1 4)
    add_library(broken_${fault} MODULE broken_plugin.c)
    target_include_directories(broken_${fault} PRIVATE "${PROJECT_SOURCE_DIR}/device_api/include")
    target_compile_definitions(broken_${fault} PRIVATE FAULT=${fault})
    set_target_properties(broken_${fault} PROPERTIES
      PREFIX "" LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
    add_dependencies(core_test broken_${fault})
  endforeach()
endif()
