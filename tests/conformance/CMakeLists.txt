crossfuse_test(conformance_cases_test
  SOURCES cases_test.cc
  PRIVATE crossfuse_conformance
  SEES conformance)

if(TARGET crossfuse_cpu)
  # Not in the plugins' folder, where a search would find it.
  add_library(faulty_plugin MODULE faulty_plugin.cc)
  target_compile_definitions(faulty_plugin PRIVATE CPU_PLUGIN="$<TARGET_FILE:crossfuse_cpu>")
  target_link_libraries(faulty_plugin PRIVATE crossfuse_device_api ${CMAKE_DL_LIBS})
  add_dependencies(faulty_plugin crossfuse_cpu)

  crossfuse_test(faulty_plugins_test SOURCES faulty_plugins_test.cc PRIVATE crossfuse_conformance)
  target_compile_definitions(faulty_plugins_test
    PRIVATE FAULTY_PLUGIN="$<TARGET_FILE:faulty_plugin>")
  add_dependencies(faulty_plugins_test faulty_plugin)
  # The planted crashes are for the runner to report.
  set_tests_properties(faulty_plugins_test PROPERTIES
    ENVIRONMENT_MODIFICATION "ASAN_OPTIONS=string_append::handle_segv=0")
endif()

# The quick tier and a short seeded run of random graphs, with the launcher that follows, if any.
function(crossfuse_judge_device plugin graphs)
  if(NOT TARGET crossfuse_cli OR NOT TARGET crossfuse_${plugin})
    return()
  endif()
  set(command ${ARGN} $<TARGET_FILE:crossfuse_cli>)
  add_test(NAME conformance_${plugin} COMMAND ${command} conformance --quick --device ${plugin}:0)
  add_test(NAME fuzz_${plugin}
           COMMAND ${command} fuzz --seed 1000000 --count ${graphs} --device ${plugin}:0)
  math(EXPR few "${graphs} / 5")
  add_test(NAME general_${plugin}
           COMMAND ${command} fuzz --general --seed 2000000 --count ${few} --device ${plugin}:0)
  set_tests_properties(conformance_${plugin} fuzz_${plugin} general_${plugin} PROPERTIES ENVIRONMENT
    "CROSSFUSE_BUILD_DIR=${PROJECT_BINARY_DIR};CROSSFUSE_CACHE_DIR=${PROJECT_BINARY_DIR}/cache")
endfunction()

crossfuse_judge_device(cpu 150)
if(TARGET crossfuse_cli AND TARGET crossfuse_cpu)
  add_test(NAME models_cpu COMMAND crossfuse_cli conformance --models)
  set_tests_properties(models_cpu PROPERTIES
    ENVIRONMENT "CROSSFUSE_CACHE_DIR=${PROJECT_BINARY_DIR}/cache")
endif()
if(CROSSFUSE_BUILD_SIMULATORS)
  crossfuse_judge_device(cuda 30 "${PROJECT_SOURCE_DIR}/scripts/simulate" cuda)
endif()

# Without tensor cores, and with one multiprocessor, on which small cases skip their masked tiles.
if(CROSSFUSE_BUILD_SIMULATORS AND TARGET crossfuse_cli AND TARGET crossfuse_cuda)
  foreach(architecture IN ITEMS 75 80)
    add_test(NAME attention_cuda_sm_${architecture}
      COMMAND "${PROJECT_SOURCE_DIR}/scripts/simulate" cuda $<TARGET_FILE:crossfuse_cli> conformance
              --device cuda:0 --quick --filter fusion/attention --filter fusion/decoding)
    set_tests_properties(attention_cuda_sm_${architecture} PROPERTIES ENVIRONMENT
      "CROSSFUSE_BUILD_DIR=${PROJECT_BINARY_DIR};CROSSFUSE_CACHE_DIR=${PROJECT_BINARY_DIR}/cache;CROSSFUSE_SIMULATE_CUDA_ARCH=${architecture};CROSSFUSE_SIMULATE_CUDA_SMS=1")
  endforeach()
endif()
