crossfuse_core_part(jit
  SOURCES
    bind_symbols.cc
    products.cc
    program.cc
    signature.cc
    tuner.cc
  PUBLIC crossfuse_graph crossfuse_runtime
  PRIVATE crossfuse_compiler)
