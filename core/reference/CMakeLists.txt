crossfuse_core_part(reference
  SOURCES
    contract.cc
    interpreter.cc
    movement.cc
    reduce.cc
    scalar.cc
  PUBLIC crossfuse_jit)
