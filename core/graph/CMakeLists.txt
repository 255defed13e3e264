crossfuse_core_part(graph
  SOURCES
    contraction.cc
    coverage.cc
    graph.cc
    operations.cc
    ops/attention.cc
    ops/elementwise.cc
    ops/movement.cc
    ops/random.cc
    ops/reductions.cc
    text/lexer.cc
    text/literal.cc
    text/parser.cc
    text/printer.cc
    text/reader.cc
  PUBLIC crossfuse_device_api)
