add_subdirectory(section)

crossfuse_library(crossfuse_codegen
  SOURCES
    c/code.cc
    c/ir.cc
    c/library.cc
    c/portable.cc
    c/printer.cc
    c/scalar_ops.cc
    simt/emit/accumulator.cc
    simt/emit/body.cc
    simt/emit/loads.cc
    simt/emit/part.cc
    simt/emit/section.cc
    simt/emit/states.cc
    simt/emit/stores.cc
    simt/emit/sweep.cc
    simt/emit/team.cc
    simt/emit/vectors.cc
    simt/kinds/looped_rows.cc
    simt/kinds/map.cc
    simt/kinds/registers.cc
    simt/kinds/tiles.cc
    simt/kinds/transpose.cc
    simt/matrix/block_product.cc
    simt/matrix/distribution.cc
    simt/matrix/shared_tile.cc
    simt/plugin.cc
    simt/product/choose.cc
    simt/product/main_loop.cc
    simt/product/operand.cc
    simt/product/pairs.cc
    simt/product/product.cc
    simt/product/thin_dots.cc
    simt/product/tiling.cc
    simt/program.cc
    simt/schedule/chooser.cc
    simt/schedule/facts.cc
    simt/schedule/key.cc
    simt/schedule/vectorize.cc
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
