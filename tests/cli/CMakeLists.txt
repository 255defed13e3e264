if(TARGET crossfuse_cli AND TARGET faulty_plugin)
  find_package(nlohmann_json REQUIRED)
  crossfuse_test(command_test SOURCES command_test.cc files_test.cc limits_test.cc vendor_test.cc
    PRIVATE absl::strings nlohmann_json::nlohmann_json)
  target_compile_definitions(command_test PRIVATE
    COMMAND="$<TARGET_FILE:crossfuse_cli>"
    FAULTY_PLUGIN="$<TARGET_FILE:faulty_plugin>"
    EXAMPLES="${PROJECT_SOURCE_DIR}/examples"
    STORED="${CMAKE_CURRENT_SOURCE_DIR}/v1")
  add_dependencies(command_test crossfuse_cli faulty_plugin)
endif()
