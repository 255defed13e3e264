# The small run time: one folder, which can be copied to a machine that has nothing of Crossfuse's.
# It is also the installation's component `runtime`.
if(NOT TARGET crossfuse_cpu_small)
  return()
endif()

set(runtime lib/crossfuse/runtime)
set(plugins ${runtime}/crossfuse/plugins)
set(libraries ${runtime}/crossfuse/libraries)
crossfuse_look_for_libraries(crossfuse_c ${runtime} ${libraries})
crossfuse_look_for_libraries(crossfuse_cpu_small ${plugins} ${libraries})

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME runtime)
install(TARGETS crossfuse_c LIBRARY DESTINATION ${runtime})
crossfuse_install_libraries(${libraries} crossfuse_c crossfuse_cpu_small)
install(FILES core/model/include/crossfuse/xf_model.h DESTINATION ${runtime}/include/crossfuse)
install(FILES "${DLPACK_INCLUDE_DIR}/dlpack/dlpack.h" DESTINATION ${runtime}/include/dlpack)
if(CMAKE_STRIP)
  set(root "\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}")
  install(CODE "execute_process(COMMAND_ERROR_IS_FATAL ANY COMMAND \"${CMAKE_STRIP}\"
    \"${root}/${runtime}/libcrossfuse_c.so\" \"${root}/${plugins}/crossfuse_cpu.so\")")
endif()
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME Unspecified)
