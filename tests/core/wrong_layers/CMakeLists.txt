# A project whose runtime links its compiler, which the layer check must refuse.
cmake_minimum_required(VERSION 3.25)
project(WrongLayers LANGUAGES CXX)
include(Targets)
include(Layers)
add_subdirectory(core/compiler)
add_subdirectory(core/runtime)
crossfuse_check_layers("${PROJECT_SOURCE_DIR}")
