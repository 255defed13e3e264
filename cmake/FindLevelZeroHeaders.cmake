# Finds ze_api.h and ocloc_api.h, which is all that the Level Zero plugin needs at build time. Defines
# the target LevelZeroHeaders::headers.

find_path(LevelZeroHeaders_INCLUDE_DIR level_zero/ze_api.h)
find_path(LevelZeroHeaders_OCLOC_DIR ocloc_api.h)

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(LevelZeroHeaders
  REQUIRED_VARS LevelZeroHeaders_INCLUDE_DIR LevelZeroHeaders_OCLOC_DIR)
if(LevelZeroHeaders_FOUND AND NOT TARGET LevelZeroHeaders::headers)
  add_library(LevelZeroHeaders::headers INTERFACE IMPORTED GLOBAL)
  target_include_directories(LevelZeroHeaders::headers
    INTERFACE "${LevelZeroHeaders_INCLUDE_DIR}" "${LevelZeroHeaders_OCLOC_DIR}")
endif()
