add_subdirectory(section)

crossfuse_library(crossfuse_codegen
  SOURCES
    c/code.cc
    c/ir.cc
    c/library.cc
    c/portable.cc
    c/printer.cc
    c/scalar_ops.cc
    simt/accumulator.cc
    simt/body_emitter.cc
    simt/checks.cc
    simt/code.cc
    simt/helpers.cc
    simt/index_emitter.cc
    simt/packing.cc
    simt/plugin.cc
    simt/program.cc
    simt/scalar_ops.cc
    simt/schedule.cc
    simt/schedule_key.cc
    simt/section_emitter.cc
    simt/section_facts.cc
    simt/stage_states.cc
    simt/store_emitter.cc
    simt/sweep_emitter.cc
    simt/team.cc
    simt/vector_ops.cc
    simt/vectorize.cc
    simt/window_loads.cc
    simt/workspace_arrays.cc
    vendor_library.cc
  PUBLIC crossfuse_section absl::inlined_vector
  PRIVATE absl::str_format absl::strings ${CMAKE_DL_LIBS})

crossfuse_library(crossfuse_tile
  SOURCES
    tile/builder.cc
    tile/compute.cc
    tile/legalize.cc
    tile/library.cc
    tile/loops.cc
    tile/program.cc
    tile/schedule.cc
    tile/tiling.cc
    tile/transfer.cc
  PUBLIC crossfuse_codegen)
