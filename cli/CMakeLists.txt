find_package(CLI11 QUIET)
find_package(nlohmann_json QUIET)
if(NOT CLI11_FOUND OR NOT nlohmann_json_FOUND)
  crossfuse_leave_out("the crossfuse command" "it needs CLI11 and nlohmann/json")
  return()
endif()

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS report.html roofline.html)
file(READ report.html report_page)
file(READ roofline.html roofline_page)
configure_file(report_page.h.in report_page.h @ONLY)

add_executable(crossfuse_cli
  cache.cc
  conformance.cc
  console.cc
  counters.cc
  devices.cc
  explain.cc
  files.cc
  fuzz.cc
  graph_picture.cc
  input_files.cc
  json_reader.cc
  kit.cc
  least_bytes.cc
  main.cc
  models.cc
  outputs.cc
  reports.cc
  results.cc
  roofline.cc
  run.cc
  tensor_files.cc)
target_include_directories(crossfuse_cli PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
target_compile_definitions(crossfuse_cli PRIVATE CROSSFUSE_VERSION="${PROJECT_VERSION}")
# Optimizing two large header-only libraries would triple the build time of code that runs once.
set_source_files_properties(counters.cc main.cc reports.cc tensor_files.cc
  PROPERTIES COMPILE_OPTIONS -O0)
target_link_libraries(crossfuse_cli
  PRIVATE crossfuse_conformance absl::cleanup absl::str_format CLI11::CLI11
          nlohmann_json::nlohmann_json)
set_target_properties(crossfuse_cli PROPERTIES
  OUTPUT_NAME crossfuse
  RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
install(TARGETS crossfuse_cli RUNTIME DESTINATION bin)
