# Only a build with coverage, such as the preset asan, can fuzz. The others check that the entries
# compile.

# The program NAME, from NAME.cc. It SEES the private headers of those folders, and has its own copy
# of the SOURCES, which are in no library that it could link.
function(crossfuse_fuzzer name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SEES;SOURCES;PRIVATE")
  list(TRANSFORM arg_SEES PREPEND "${PROJECT_SOURCE_DIR}/")
  list(TRANSFORM arg_SOURCES PREPEND "${PROJECT_SOURCE_DIR}/")
  add_library(${name}_entry OBJECT ${name}.cc)
  target_include_directories(${name}_entry PUBLIC ${arg_SEES})
  target_link_libraries(${name}_entry PUBLIC ${arg_PRIVATE})
  target_compile_options(${name}_entry PRIVATE -O0)
  if(CROSSFUSE_SANITIZE MATCHES "fuzzer")
    add_executable(${name} ${arg_SOURCES})
    target_link_libraries(${name} PRIVATE ${name}_entry)
    target_link_options(${name} PRIVATE -fsanitize=fuzzer -static-libsan)
    set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
  endif()
endfunction()

if(TARGET crossfuse_cli AND TARGET crossfuse_cpu_schedule)
  find_package(nlohmann_json REQUIRED)
  crossfuse_fuzzer(parser_fuzzer
    SEES backends/cpu cli codegen
    SOURCES cli/json_reader.cc cli/tensor_files.cc
    PRIVATE crossfuse_conformance crossfuse_cpu_schedule crossfuse_tile nlohmann_json::nlohmann_json)
endif()

crossfuse_fuzzer(model_fuzzer SEES core PRIVATE crossfuse_model)

if(TARGET crossfuse_cuda_simulator)
  find_package(CudaHeaders REQUIRED)
  crossfuse_fuzzer(cubin_fuzzer
    SEES simulators/cuda
    SOURCES simulators/cuda/ptx/cubin.cc simulators/cuda/ptx/parser.cc
    PRIVATE crossfuse_simulator CudaHeaders::headers)
endif()
