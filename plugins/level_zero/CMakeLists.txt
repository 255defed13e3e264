find_package(LevelZeroHeaders QUIET)
if(NOT LevelZeroHeaders_FOUND)
  crossfuse_leave_out("the Level Zero plugin"
    "ze_api.h and ocloc_api.h were not found; run scripts/setup --with level_zero")
  return()
endif()

crossfuse_plugin(level_zero
  SOURCES compiler.cc context.cc device.cc dialect.cc driver.cc matrix_units.cc plugin.cc
  PRIVATE crossfuse_codegen LevelZeroHeaders::headers absl::strings)
