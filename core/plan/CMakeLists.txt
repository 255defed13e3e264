crossfuse_core_part(plan
  SOURCES
    plan.cc
    printer.cc
    verifier.cc
  PUBLIC crossfuse_device_api)
