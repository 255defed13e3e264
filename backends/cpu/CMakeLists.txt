find_package(LLVM 19.1 CONFIG QUIET HINTS /usr/lib/llvm-19)
find_library(SLEEF_LIBRARY sleef)
if(NOT LLVM_FOUND)
  crossfuse_leave_out(cpu "LLVM 19 was not found (Debian: llvm-19-dev)")
  return()
endif()
if(NOT SLEEF_LIBRARY)
  crossfuse_leave_out(cpu "SLEEF was not found (Debian: libsleef-dev)")
  return()
endif()
if(NOT LLVM_NATIVE_ARCH MATCHES "^(X86|AArch64)$")
  crossfuse_leave_out(cpu "it generates code only for x86-64 and AArch64")
  return()
endif()

llvm_map_components_to_libnames(llvm_libraries
  orcjit jitlink scalaropts transformutils ${LLVM_NATIVE_ARCH}CodeGen)

crossfuse_plugin(cpu
  SOURCES
    access.cc
    compiler.cc
    emit.cc
    executable.cc
    facts.cc
    frame.cc
    ir.cc
    jit.cc
    math_functions.cc
    loops.cc
    normalize.cc
    ops.cc
    plan.cc
    plugin.cc
    point.cc
    reduction.cc
    routines.cc
    schedule.cc
    target.cc
    tiling.cc
    variant.cc
  PRIVATE ${llvm_libraries} ${CMAKE_DL_LIBS})
# Only generated code calls SLEEF, while most of the libraries that LLVM asks for go unused.
target_link_options(crossfuse_cpu PRIVATE "LINKER:--no-as-needed,${SLEEF_LIBRARY},--as-needed")
target_include_directories(crossfuse_cpu SYSTEM PRIVATE ${LLVM_INCLUDE_DIRS})
