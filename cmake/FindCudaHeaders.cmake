# Finds cuda.h and nvrtc.h, which is all that the CUDA plugin and its simulator need at build time.
# Looks in NVIDIA's Python wheels first, then in a toolkit. Defines the target CudaHeaders::headers.

file(GLOB wheel_folders
  "${PROJECT_SOURCE_DIR}/.venv/lib/python3*/site-packages/nvidia/cu13/include")
find_path(CudaHeaders_INCLUDE_DIR nvrtc.h
  HINTS ${wheel_folders} "$ENV{CUDA_HOME}/include" "$ENV{CUDA_PATH}/include"
  PATHS /usr/local/cuda/include /opt/cuda/include
  PATH_SUFFIXES nvidia/cu13/include) # Under the site-packages that a wheel's build names as a prefix.

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(CudaHeaders REQUIRED_VARS CudaHeaders_INCLUDE_DIR)
if(CudaHeaders_FOUND AND NOT TARGET CudaHeaders::headers)
  add_library(CudaHeaders::headers INTERFACE IMPORTED GLOBAL)
  target_include_directories(CudaHeaders::headers INTERFACE "${CudaHeaders_INCLUDE_DIR}")
endif()
