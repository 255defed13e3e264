crossfuse_library(crossfuse_core
  SOURCES
    compiler/assign_memory.cc
    compiler/body_builder.cc
    compiler/cost.cc
    compiler/dag.cc
    compiler/domain.cc
    compiler/fuse.cc
    compiler/indexing.cc
    compiler/launches.cc
    compiler/lower.cc
    compiler/matmul.cc
    compiler/one_hot_sums.cc
    compiler/overwrite.cc
    compiler/plan.cc
    compiler/roots.cc
    compiler/section_passes.cc
    compiler/simplify.cc
    compiler/specialize.cc
    compiler/split_reductions.cc
    compiler/value_range.cc

    graph/coverage.cc
    graph/graph.cc
    graph/operations.cc

    ops/elementwise.cc
    ops/movement.cc
    ops/random.cc
    ops/reductions.cc

    reference/interpreter.cc
    reference/movement.cc
    reference/reduce.cc
    reference/scalar.cc

    runtime/bind_symbols.cc
    runtime/bound_plan.cc
    runtime/checks.cc
    runtime/device.cc
    runtime/disk_cache.cc
    runtime/executables.cc
    runtime/executor.cc
    runtime/fault_monitor.cc
    runtime/fork_guard.cc
    runtime/host.cc
    runtime/library.cc
    runtime/log.cc
    runtime/memory_pool.cc
    runtime/offload.cc
    runtime/overlap.cc
    runtime/plugin.cc
    runtime/plugin_loader.cc
    runtime/program.cc
    runtime/tensor.cc
    runtime/thread_pool.cc
    runtime/tuner.cc

    text/lexer.cc
    text/literal.cc
    text/parser.cc
    text/printer.cc
    text/reader.cc
  PUBLIC crossfuse_device_api
  PRIVATE ${CMAKE_DL_LIBS})

# Clang reports a deprecated call within libstdc++ 12's own std::stable_sort.
target_compile_options(crossfuse_core PRIVATE $<$<CXX_COMPILER_ID:Clang>:-Wno-deprecated-declarations>)
