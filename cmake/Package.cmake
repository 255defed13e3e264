# The installed package: the headers, the schema and the static libraries, for find_package.

include(CMakePackageConfigHelpers)

# Each library is Crossfuse::NAME, in this build and in the package.
foreach(name IN ITEMS device_api section codegen tile graph plan compiler runtime jit model reference
                      core)
  add_library(Crossfuse::${name} ALIAS crossfuse_${name})
  set_target_properties(crossfuse_${name} PROPERTIES EXPORT_NAME ${name})
  target_compile_features(crossfuse_${name} INTERFACE cxx_std_20)
  # The package says which Abseil it means, so it names none of Abseil's own targets.
  get_target_property(libraries crossfuse_${name} INTERFACE_LINK_LIBRARIES)
  string(REGEX MATCHALL "absl::[a-z_]+" own "${libraries}")
  list(APPEND abseil_targets ${own})
  list(TRANSFORM libraries REPLACE "absl::[a-z_]+" "$<BUILD_INTERFACE:\\0>")
  list(APPEND libraries "$<INSTALL_INTERFACE:Crossfuse::abseil>")
  set_target_properties(crossfuse_${name} PROPERTIES INTERFACE_LINK_LIBRARIES "${libraries}")
  install(TARGETS crossfuse_${name} EXPORT Crossfuse
          ARCHIVE DESTINATION lib INCLUDES DESTINATION include)
endforeach()
add_library(Crossfuse::c ALIAS crossfuse_c)
set_target_properties(crossfuse_c PROPERTIES EXPORT_NAME c)
install(TARGETS crossfuse_c EXPORT Crossfuse LIBRARY DESTINATION lib INCLUDES DESTINATION include)
# What is installed is promised. internal/ serves only the command, the judge and the tests.
install(DIRECTORY device_api/include/ codegen/include/ core/graph/include/ core/runtime/include/
        core/jit/include/ core/model/include/ core/reference/include/
        DESTINATION include PATTERN internal EXCLUDE)
install(FILES device_api/artifact.fbs device_api/kernel.fbs core/model/model.fbs
        DESTINATION share/crossfuse)
install(DIRECTORY plugins/example DESTINATION share/crossfuse)

list(REMOVE_DUPLICATES abseil_targets)
set(folder lib/cmake/Crossfuse)
install(EXPORT Crossfuse NAMESPACE Crossfuse:: FILE CrossfuseTargets.cmake DESTINATION ${folder})
configure_package_config_file(cmake/CrossfuseConfig.cmake.in package/CrossfuseConfig.cmake
  INSTALL_DESTINATION ${folder} PATH_VARS CROSSFUSE_PLUGIN_DIR NO_CHECK_REQUIRED_COMPONENTS_MACRO)
write_basic_package_version_file(package/CrossfuseConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES "${PROJECT_BINARY_DIR}/package/CrossfuseConfig.cmake"
              "${PROJECT_BINARY_DIR}/package/CrossfuseConfigVersion.cmake"
              cmake/CrossfusePlugin.cmake cmake/plugin.map
        DESTINATION ${folder})
