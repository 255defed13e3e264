# A project of its own, as a vendor's would be. See docs/guide/plugins.md.
cmake_minimum_required(VERSION 3.25)
project(crossfuse_example LANGUAGES C CXX)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

# The kit is that of the command on the PATH, unless CMAKE_PREFIX_PATH names another.
execute_process(COMMAND crossfuse kit OUTPUT_VARIABLE kit OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(Crossfuse 0.1 REQUIRED HINTS "${kit}")

set(destination lib/crossfuse/plugins)
if(SKBUILD)
  set(destination crossfuse_example) # In a wheel, the plugin lies in its Python package.
endif()
crossfuse_add_plugin(example SOURCES machine.cc plugin.cc DESTINATION ${destination})
# Each op rounds by itself.
target_compile_options(crossfuse_example PRIVATE -ffp-contract=off)
