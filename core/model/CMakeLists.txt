find_package(FlatBuffers CONFIG REQUIRED NAMES flatbuffers FlatBuffers)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
find_path(DLPACK_INCLUDE_DIR dlpack/dlpack.h REQUIRED)

add_custom_command(
  OUTPUT "${CMAKE_CURRENT_BINARY_DIR}/model_generated.h"
  COMMAND ${CROSSFUSE_FLATC} --cpp -o "${CMAKE_CURRENT_BINARY_DIR}"
          "${CMAKE_CURRENT_SOURCE_DIR}/model.fbs"
  DEPENDS model.fbs)

crossfuse_core_part(model
  SOURCES
    checksum.cc
    choose_target.cc
    dlpack_types.cc
    fold.cc
    host_copy.cc
    mapped_file.cc
    model.cc
    packing.cc
    reader.cc
    rewrite.cc
    routines.cc state_memory.cc
    targets.cc
    verifier.cc
    writer.cc
    "${CMAKE_CURRENT_BINARY_DIR}/model_generated.h"
  PUBLIC crossfuse_jit
  PRIVATE absl::cleanup $<BUILD_INTERFACE:flatbuffers::flatbuffers>)
target_include_directories(crossfuse_model SYSTEM
  PRIVATE "${CMAKE_CURRENT_BINARY_DIR}" "${XXHASH_INCLUDE_DIR}")

# The C API, which exports nothing of C++ or Abseil.
add_library(crossfuse_c SHARED c_api.cc)
target_include_directories(crossfuse_c
  PUBLIC "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>")
target_include_directories(crossfuse_c SYSTEM PUBLIC "$<BUILD_INTERFACE:${DLPACK_INCLUDE_DIR}>")
target_link_libraries(crossfuse_c PRIVATE crossfuse_model ${CMAKE_DL_LIBS})
set(exports "${CMAKE_CURRENT_SOURCE_DIR}/c_api.map")
target_link_options(crossfuse_c PRIVATE "LINKER:--version-script=${exports},--gc-sections")
set_target_properties(crossfuse_c PROPERTIES
  LINK_DEPENDS "${exports}"
  LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")
