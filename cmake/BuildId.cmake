# A plugin's answer to XF_QUERY_BUILD: a checksum of its sources. Unlike one of its file, that holds
# for a stripped copy, for the wheel's, and for the plugin of the small run time.

# Run as a script, it writes the definition to OUTPUT.
if(CMAKE_SCRIPT_MODE_FILE)
  file(STRINGS "${OUTPUT}.inputs" sources ENCODING UTF-8)
  foreach(source IN LISTS sources)
    file(SHA256 "${source}" sum)
    string(APPEND sums ${sum})
  endforeach()
  string(SHA256 sum "${sums}")
  string(SUBSTRING ${sum} 0 32 sum)
  file(WRITE "${OUTPUT}" "const char* PluginBuild() { return \"${sum}\"; }\n")
  return()
endif()

# Defines `extern "C" const char* PluginBuild()` in the target, from this folder and the named ones.
function(crossfuse_identify_build target)
  list(TRANSFORM ARGN PREPEND "${PROJECT_SOURCE_DIR}/" OUTPUT_VARIABLE folders)
  set(sources "")
  foreach(folder IN ITEMS "${CMAKE_CURRENT_SOURCE_DIR}" ${folders})
    file(GLOB_RECURSE found CONFIGURE_DEPENDS
         "${folder}/*.cc" "${folder}/*.h" "${folder}/*.inc" "${folder}/*.fbs")
    list(APPEND sources ${found})
  endforeach()
  set(output "${CMAKE_CURRENT_BINARY_DIR}/build_id.c")
  list(JOIN sources "\n" lines)
  file(GENERATE OUTPUT "${output}.inputs" CONTENT "${lines}\n")
  add_custom_command(OUTPUT "${output}" VERBATIM
    COMMAND ${CMAKE_COMMAND} "-DOUTPUT=${output}" -P "${CMAKE_CURRENT_FUNCTION_LIST_FILE}"
    DEPENDS ${sources} "${output}.inputs")
  target_sources(${target} PRIVATE "${output}")
endfunction()
