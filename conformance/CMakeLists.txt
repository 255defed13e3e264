# The cases are compiled in, so that the runner is one file wherever it is installed.
file(GLOB_RECURSE case_files CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}/cases"
     "${CMAKE_CURRENT_SOURCE_DIR}/cases/*.xf")
set(case_entries "")
foreach(path IN LISTS case_files)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "cases/${path}")
  file(READ "cases/${path}" text)
  string(REGEX REPLACE "\\.xf$" "" name "${path}")
  string(APPEND case_entries "{\"${name}\", R\"case(${text})case\"},\n")
endforeach()
configure_file(case_files.cc.in case_files.cc @ONLY)

crossfuse_library(crossfuse_conformance
  SOURCES
    abi.cc
    arguments.cc
    bounds.cc
    case.cc
    case_template.cc
    check.cc
    generator.cc
    generator_steps.cc
    hosts.cc
    judge.cc
    range_fold.cc
    range_pointwise.cc
    runner.cc
    shrink.cc
    suite.cc
    "${CMAKE_CURRENT_BINARY_DIR}/case_files.cc"
  PUBLIC crossfuse_core)
