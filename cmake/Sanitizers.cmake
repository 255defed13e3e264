# CROSSFUSE_SANITIZE builds everything with Clang's sanitizers. The presets asan and tsan set it.
set(CROSSFUSE_SANITIZE "" CACHE STRING "What to give to -fsanitize=")
if(NOT CROSSFUSE_SANITIZE)
  return()
endif()

# Generated functions and LLVM's classes lack what the checks `function` and `vptr` look for.
set(sanitize -fsanitize=${CROSSFUSE_SANITIZE} -fno-sanitize=function,vptr)
add_compile_options(${sanitize} -fno-sanitize-recover=all -fno-omit-frame-pointer -gline-tables-only)

# Plugins and simulators share the program's one copy of the sanitizer's runtime.
execute_process(
  COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libclang_rt.asan-${CMAKE_SYSTEM_PROCESSOR}.so
  OUTPUT_VARIABLE runtime OUTPUT_STRIP_TRAILING_WHITESPACE)
if(NOT EXISTS "${runtime}")
  message(FATAL_ERROR "Clang's sanitizer runtimes are missing (Debian: libclang-rt-19-dev)")
endif()
get_filename_component(runtime_folder "${runtime}" DIRECTORY)
add_link_options(${sanitize} -shared-libsan "LINKER:-rpath,${runtime_folder}")
