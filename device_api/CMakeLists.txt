find_package(FlatBuffers CONFIG REQUIRED NAMES flatbuffers FlatBuffers)

foreach(schema IN ITEMS artifact kernel)
  add_custom_command(
    OUTPUT "${CMAKE_CURRENT_BINARY_DIR}/${schema}_generated.h"
    COMMAND ${CROSSFUSE_FLATC} --cpp --scoped-enums -o "${CMAKE_CURRENT_BINARY_DIR}"
            "${CMAKE_CURRENT_SOURCE_DIR}/${schema}.fbs"
    DEPENDS ${schema}.fbs)
endforeach()

crossfuse_library(crossfuse_device_api
  SOURCES
    accesses.cc
    analysis.cc
    artifact.cc
    dtype.cc
    expr_algebra.cc
    expr_division.cc
    expr_node.cc
    expr_traversal.cc
    kernel_printer.cc
    kernel_serializer.cc
    kernel_verifier.cc
    kernel_version.cc
    op.cc
    plugin.cc
    section_builder.cc
    section_rewriter.cc
    sweeps.cc
    "${CMAKE_CURRENT_BINARY_DIR}/artifact_generated.h"
    "${CMAKE_CURRENT_BINARY_DIR}/kernel_generated.h"
  PUBLIC
    absl::flat_hash_map absl::flat_hash_set absl::function_ref absl::inlined_vector absl::span
    absl::status absl::statusor absl::str_format absl::strings Threads::Threads
  PRIVATE $<BUILD_INTERFACE:flatbuffers::flatbuffers>)
target_include_directories(crossfuse_device_api SYSTEM PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
