if(NOT TARGET crossfuse_ascend_simulator)
  return()
endif()

crossfuse_test(ascend_simulator_test
  SOURCES cube_test.cc plugin_test.cc rules_test.cc
  PRIVATE crossfuse_ascend_simulator crossfuse_core crossfuse_tile
  SEES plugins third_party
  SIMULATE ascend)
add_dependencies(ascend_simulator_test crossfuse_ascend)
set_property(TEST ascend_simulator_test APPEND PROPERTY ENVIRONMENT CROSSFUSE_SIMULATE_ASCEND_DEVICES=2)

if(TARGET crossfuse_cli)
  # Each kernel takes a run of the host's compiler, so the whole suite is left to `test --full`.
  set(judge "${PROJECT_SOURCE_DIR}/scripts/simulate" ascend $<TARGET_FILE:crossfuse_cli>
            conformance --device ascend:0)
  add_test(NAME conformance_ascend COMMAND ${judge} --quick -k abi -k repros/founding)
  add_test(NAME tile_paths_ascend COMMAND ${judge} "${PROJECT_SOURCE_DIR}/tests/codegen/tile.xf")
  add_test(NAME cube_paths_ascend COMMAND ${judge} "${PROJECT_SOURCE_DIR}/tests/codegen/cube.xf")
  set(environment
      "CROSSFUSE_BUILD_DIR=${PROJECT_BINARY_DIR};CROSSFUSE_CACHE_DIR=${PROJECT_BINARY_DIR}/cache")
  set_tests_properties(conformance_ascend PROPERTIES ENVIRONMENT "${environment}")
  set_tests_properties(tile_paths_ascend PROPERTIES ENVIRONMENT
    "${environment};CROSSFUSE_SIMULATE_ASCEND_CORES=3")
  set_tests_properties(cube_paths_ascend PROPERTIES ENVIRONMENT
    "${environment};CROSSFUSE_SIMULATE_ASCEND_CORES=4")
endif()
