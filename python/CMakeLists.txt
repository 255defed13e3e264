if(NOT CROSSFUSE_BUILD_PYTHON)
  crossfuse_leave_out("the Python package" "CROSSFUSE_BUILD_PYTHON is off")
  return()
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)
# Distributions ship a DLPack from before its exchange API, so the header comes from the wheel
# apache-tvm-ffi. scripts/setup puts that in .venv, and a wheel's build names its own as a prefix.
file(GLOB site_packages "${PROJECT_SOURCE_DIR}/.venv/lib/python3*/site-packages")
find_path(TVM_FFI_SITE tvm_ffi/include/dlpack/dlpack.h HINTS ${site_packages} REQUIRED)

nanobind_add_module(crossfuse_python NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS
  native/gate.cc
  native/graph_bindings.cc
  native/model_bindings.cc
  native/module.cc
  native/operator.cc
  native/race_bindings.cc
  native/recipe.cc
  native/runner.cc
  native/spare_arenas.cc
  native/stable_api.cc
  native/torch_host.cc
  native/torch_tensors.cc
  native/tracing.cc)
target_link_libraries(crossfuse_python PRIVATE crossfuse_judge crossfuse_core ${CMAKE_DL_LIBS})
target_include_directories(crossfuse_python SYSTEM PRIVATE "${TVM_FFI_SITE}/tvm_ffi/include")
target_compile_definitions(crossfuse_python PRIVATE CROSSFUSE_VERSION="${PROJECT_VERSION}")
# Otherwise nanobind asks whether the GIL is held at every change of a reference count.
target_compile_definitions(crossfuse_python PRIVATE $<$<CONFIG:Release>:NDEBUG>)
set_target_properties(nanobind-static PROPERTIES
  COMPILE_WARNING_AS_ERROR OFF
  EXPORT_COMPILE_COMMANDS OFF)

# In a wheel, the package's folder is the installation prefix and holds bin/ and lib/. The build
# tree has the same layout in python/crossfuse, made of links, so that edits need no build.
set(package "${CMAKE_CURRENT_BINARY_DIR}/crossfuse")
set_target_properties(crossfuse_python PROPERTIES
  OUTPUT_NAME _native
  LIBRARY_OUTPUT_DIRECTORY "${package}")
file(MAKE_DIRECTORY "${package}")
file(GLOB entries CONFIGURE_DEPENDS crossfuse/*.py crossfuse/*.pyi crossfuse/py.typed)
file(GLOB subpackages CONFIGURE_DEPENDS crossfuse/*/__init__.py)
list(TRANSFORM subpackages REPLACE "/__init__\\.py$" "")
foreach(entry IN LISTS entries subpackages ITEMS "${PROJECT_BINARY_DIR}/bin"
                                                 "${PROJECT_BINARY_DIR}/lib")
  cmake_path(GET entry FILENAME name)
  file(REMOVE "${package}/${name}")
  file(CREATE_LINK "${entry}" "${package}/${name}" SYMBOLIC)
endforeach()

if(SKBUILD)
  include(Wheel.cmake)
endif()
