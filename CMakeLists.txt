cmake_minimum_required(VERSION 3.25)
project(Crossfuse VERSION 0.1.0 LANGUAGES C CXX)

option(CROSSFUSE_BUILD_TESTS "Build the C++ tests" OFF)
option(CROSSFUSE_BUILD_PYTHON "Build the Python extension" OFF)
option(CROSSFUSE_BUILD_SIMULATORS "Build the stand-ins for vendors' drivers" OFF)

list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/cmake")
include(Targets)

find_package(absl REQUIRED)
find_package(Threads REQUIRED)
if(CROSSFUSE_BUILD_TESTS)
  enable_testing()
  find_package(GTest REQUIRED)
endif()

foreach(part IN ITEMS
    device_api
    core
    codegen
    backends/cpu
    backends/cuda
    simulators/cuda
    conformance
    cli
    examples
    python)
  if(EXISTS "${PROJECT_SOURCE_DIR}/${part}/CMakeLists.txt")
    add_subdirectory(${part})
  endif()
endforeach()
foreach(part IN ITEMS device_api core codegen backends backends/cpu backends/cuda simulators/cuda
                      conformance cli)
  if(CROSSFUSE_BUILD_TESTS AND EXISTS "${PROJECT_SOURCE_DIR}/tests/${part}/CMakeLists.txt")
    add_subdirectory(tests/${part})
  endif()
endforeach()
