# Each part is a library, and sees the public headers of only those that it links. cmake/Layers.cmake
# says which may link which.
function(crossfuse_core_part name)
  crossfuse_library(crossfuse_${name} ${ARGN})
  target_include_directories(crossfuse_${name} PRIVATE "${PROJECT_SOURCE_DIR}/core")
  # Clang reports a deprecated call within libstdc++ 12's own std::stable_sort.
  target_compile_options(crossfuse_${name} PRIVATE $<$<CXX_COMPILER_ID:Clang>:-Wno-deprecated-declarations>)
endfunction()

foreach(part IN ITEMS graph plan compiler runtime jit model reference)
  add_subdirectory(${part})
endforeach()

add_library(crossfuse_core INTERFACE)
target_link_libraries(crossfuse_core INTERFACE crossfuse_jit crossfuse_model crossfuse_reference)
