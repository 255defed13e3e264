# Only a build with coverage, such as the preset asan, can fuzz. The others check that it compiles.
if(NOT TARGET crossfuse_cli)
  return()
endif()

add_library(fuzz_entry OBJECT parser_fuzzer.cc)
target_include_directories(fuzz_entry PRIVATE "${PROJECT_SOURCE_DIR}/cli"
                                              "${PROJECT_SOURCE_DIR}/codegen")
target_link_libraries(fuzz_entry PUBLIC crossfuse_codegen crossfuse_conformance)
target_compile_options(fuzz_entry PRIVATE -O0)

if(CROSSFUSE_SANITIZE MATCHES "fuzzer")
  find_package(nlohmann_json REQUIRED)
  add_executable(parser_fuzzer "${PROJECT_SOURCE_DIR}/cli/tensor_files.cc")
  target_link_libraries(parser_fuzzer PRIVATE fuzz_entry nlohmann_json::nlohmann_json)
  target_link_options(parser_fuzzer PRIVATE -fsanitize=fuzzer -static-libsan)
  set_target_properties(parser_fuzzer PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
endif()
