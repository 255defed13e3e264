find_package(LLVM 19.1 CONFIG QUIET HINTS /usr/lib/llvm-19)
find_library(SLEEF_GNUABI_LIBRARY sleefgnuabi)
if(NOT LLVM_FOUND)
  crossfuse_leave_out(cpu "LLVM 19 was not found (Debian: llvm-19-dev)")
  return()
endif()
if(NOT SLEEF_GNUABI_LIBRARY)
  crossfuse_leave_out(cpu "SLEEF was not found (Debian: libsleef-dev)")
  return()
endif()
if(NOT LLVM_NATIVE_ARCH MATCHES "^(X86|AArch64)$")
  crossfuse_leave_out(cpu "it generates code only for x86-64 and AArch64")
  return()
endif()

find_package(FlatBuffers CONFIG REQUIRED NAMES flatbuffers FlatBuffers)
add_custom_command(
  OUTPUT "${CMAKE_CURRENT_BINARY_DIR}/launch_table_generated.h"
  COMMAND ${CROSSFUSE_FLATC} --cpp --gen-object-api -o "${CMAKE_CURRENT_BINARY_DIR}"
          "${CMAKE_CURRENT_SOURCE_DIR}/runtime/launch_table.fbs"
  DEPENDS runtime/launch_table.fbs)

# These two do not see LLVM's headers, and the runtime does not link the scheduler.
crossfuse_library(crossfuse_cpu_runtime
  SOURCES runtime/attention.cc runtime/attention_task.cc runtime/shares.cc
          runtime/contraction.cc runtime/executable.cc runtime/launch_table.cc runtime/pieces.cc
          runtime/linker.cc runtime/product_task.cc runtime/relocations.cc runtime/run.cc
          runtime/recording.cc runtime/sort.cc runtime/sort_row.cc runtime/team.cc
          "${CMAKE_CURRENT_BINARY_DIR}/launch_table_generated.h"
  PUBLIC crossfuse_device_api flatbuffers::flatbuffers ${CMAKE_DL_LIBS})
target_include_directories(crossfuse_cpu_runtime SYSTEM PUBLIC "${CMAKE_CURRENT_BINARY_DIR}")
crossfuse_library(crossfuse_cpu_schedule
  SOURCES schedule/choose.cc schedule/loop_nest.cc schedule/normalize.cc schedule/schedule.cc
          schedule/sort.cc schedule/target.cc schedule/tiling.cc schedule/variant.cc
          schedule/contraction/choose.cc schedule/contraction/decompose.cc
          schedule/attention/decompose.cc
          schedule/attention/key_range.cc schedule/attention/links.cc
          schedule/attention/schedule.cc schedule/attention/sweeps.cc schedule/attention/tiles.cc
          schedule/contraction/dots.cc
          schedule/contraction/multiply.cc schedule/contraction/roles.cc
          schedule/contraction/schedule.cc schedule/contraction/stencil.cc
  PUBLIC crossfuse_cpu_runtime crossfuse_section)

# All of the plugin but its compiler.
add_library(crossfuse_cpu_device OBJECT host.cc plugin.cc)
target_include_directories(crossfuse_cpu_device PRIVATE "${CMAKE_CURRENT_SOURCE_DIR}")
target_link_libraries(crossfuse_cpu_device PUBLIC crossfuse_cpu_schedule)
crossfuse_identify_build(crossfuse_cpu_device device_api codegen/section)
# Only generated code calls SLEEF, while most of the libraries that LLVM asks for go unused.
target_link_options(crossfuse_cpu_device
  INTERFACE "LINKER:--no-as-needed,${SLEEF_GNUABI_LIBRARY},--as-needed")

set(back_ends ${LLVM_TARGETS_TO_BUILD})
list(FILTER back_ends INCLUDE REGEX "^(X86|AArch64)$")
list(TRANSFORM back_ends APPEND CodeGen)
llvm_map_components_to_libnames(llvm_libraries scalaropts transformutils ${back_ends})
crossfuse_plugin(cpu
  SOURCES emit/access.cc emit/facts.cc emit/frame.cc emit/ir.cc emit/loops.cc emit/math_functions.cc
          emit/ops.cc emit/phases.cc emit/point.cc emit/prefetch.cc emit/reduction.cc
          emit/dot_across.cc emit/dot_operands.cc emit/dot_rows.cc emit/nibble_table.cc
          emit/microkernel.cc emit/multiply.cc
          jit/compiler.cc jit/old_glibc.cc
  PRIVATE crossfuse_cpu_device ${llvm_libraries})
target_include_directories(crossfuse_cpu SYSTEM PRIVATE ${LLVM_INCLUDE_DIRS})
target_link_options(crossfuse_cpu PRIVATE "LINKER:--wrap=arc4random")

# The small run time's plugin. cmake/SmallRuntime.cmake has the rest of that.
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME runtime)
crossfuse_add_plugin(cpu_small DESTINATION lib/crossfuse/runtime/crossfuse/plugins
  SOURCES no_compiler.cc PRIVATE crossfuse_cpu_device)
set_target_properties(crossfuse_cpu_small PROPERTIES OUTPUT_NAME crossfuse_cpu)
