# Finds the headers of HIP, hiprtc and comgr, which is all that the HIP plugin and its simulator need
# at build time. Defines the target HipHeaders::headers.

find_path(HipHeaders_INCLUDE_DIR hip/hiprtc.h
  HINTS "$ENV{ROCM_PATH}/include" "$ENV{HIP_PATH}/include" PATHS /opt/rocm/include)
find_path(HipHeaders_COMGR_DIR amd_comgr.h
  HINTS "${HipHeaders_INCLUDE_DIR}" PATH_SUFFIXES amd_comgr)

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(HipHeaders
  REQUIRED_VARS HipHeaders_INCLUDE_DIR HipHeaders_COMGR_DIR)
if(HipHeaders_FOUND AND NOT TARGET HipHeaders::headers)
  add_library(HipHeaders::headers INTERFACE IMPORTED GLOBAL)
  target_include_directories(HipHeaders::headers
    INTERFACE "${HipHeaders_INCLUDE_DIR}" "${HipHeaders_COMGR_DIR}")
  target_compile_definitions(HipHeaders::headers
    INTERFACE __HIP_PLATFORM_AMD__ __HIP_DISABLE_CPP_FUNCTIONS__)
endif()
