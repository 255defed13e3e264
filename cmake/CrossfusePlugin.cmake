# crossfuse_add_plugin(NAME SOURCES file... [PRIVATE library...] [DESTINATION folder])
#
# Adds the target crossfuse_NAME, a plugin that exports the ABI's one symbol and nothing else. If the
# current folder has a crossfuse_NAME.expectations, that goes beside it. Both are installed in
# DESTINATION, by default lib/crossfuse/plugins.
function(crossfuse_add_plugin name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "DESTINATION" "SOURCES;PRIVATE")
  if(NOT DEFINED arg_DESTINATION)
    set(arg_DESTINATION lib/crossfuse/plugins)
  endif()
  set(target crossfuse_${name})
  set(exports "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/plugin.map")
  add_library(${target} MODULE ${arg_SOURCES})
  target_include_directories(${target} PRIVATE "${CMAKE_CURRENT_SOURCE_DIR}")
  target_link_libraries(${target} PRIVATE Crossfuse::device_api ${arg_PRIVATE})
  target_link_options(${target} PRIVATE "LINKER:--version-script=${exports},--gc-sections")
  set_target_properties(${target} PROPERTIES PREFIX "" LINK_DEPENDS "${exports}")
  install(TARGETS ${target} LIBRARY DESTINATION "${arg_DESTINATION}")
  if(Crossfuse_ABSEIL_LIBRARIES) # The kit's own go along, since a later Crossfuse may have others.
    install(FILES ${Crossfuse_ABSEIL_LIBRARIES} DESTINATION "${arg_DESTINATION}/${target}.libraries")
    set_property(TARGET ${target} APPEND PROPERTY INSTALL_RPATH "$ORIGIN/${target}.libraries")
  endif()

  set(expectations "${CMAKE_CURRENT_SOURCE_DIR}/${target}.expectations")
  if(EXISTS "${expectations}")
    file(GENERATE OUTPUT "$<TARGET_FILE_DIR:${target}>/${target}.expectations" INPUT "${expectations}")
    install(FILES "${expectations}" DESTINATION "${arg_DESTINATION}")
  endif()
endfunction()
