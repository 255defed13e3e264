crossfuse_core_part(jit
  SOURCES
    bind_symbols.cc
    make_plan.cc
    plan_ahead.cc
    plan_tuner.cc
    precompiled_plans.cc
    products.cc
    program.cc
    race.cc
    signature.cc
    timing.cc
    tuner.cc
  PUBLIC crossfuse_graph crossfuse_runtime
  PRIVATE crossfuse_compiler)
