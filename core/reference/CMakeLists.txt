crossfuse_core_part(reference
  SOURCES
    interpreter.cc
    movement.cc
    reduce.cc
    scalar.cc
  PUBLIC crossfuse_jit)
