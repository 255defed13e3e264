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
configure_file(run/case_files.cc.in case_files.cc @ONLY)

# Reading cases, and deciding whether results are right. The Python extension needs only this.
crossfuse_library(crossfuse_judge
  SOURCES
    format/arguments.cc
    format/case.cc
    format/case_template.cc
    judge/bounds.cc
    judge/check.cc
    judge/compare.cc
    judge/range_contract.cc
    judge/range_fold.cc
    judge/range_pointwise.cc
    judge/range_softmax.cc judge/range_sort.cc
  PUBLIC crossfuse_core)

# Running the built-in and random cases on a device.
crossfuse_library(crossfuse_conformance
  SOURCES
    fuzz/generator.cc
    fuzz/generator_attention.cc
    fuzz/generator_contractions.cc
    fuzz/generator_convolutions.cc
    fuzz/generator_steps.cc
    fuzz/shrink.cc
    models/composites.cc
    models/kernel_cases.cc
    models/models.cc
    run/abi.cc
    run/general.cc
    run/hosts.cc
    run/runner.cc
    run/suite.cc
    run/trial.cc
    "${CMAKE_CURRENT_BINARY_DIR}/case_files.cc"
  PUBLIC crossfuse_judge)
