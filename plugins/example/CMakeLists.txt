# A project of its own, as a vendor's would be. See docs/guide/plugins.md.
cmake_minimum_required(VERSION 3.25)
project(CrossfuseExample LANGUAGES C CXX)

find_package(Crossfuse 0.1 REQUIRED)

set(destination lib/crossfuse/plugins)
if(SKBUILD)
  set(destination crossfuse_example) # In a wheel, the plugin lies in its Python package.
endif()
crossfuse_add_plugin(example SOURCES machine.cc plugin.cc DESTINATION ${destination})
# Each op rounds by itself.
target_compile_options(crossfuse_example PRIVATE -ffp-contract=off)
