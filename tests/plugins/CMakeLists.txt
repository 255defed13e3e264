# The HIP and Level Zero plugins. This is a sample; scripts/test-vendors has the long runs.
if(NOT TARGET crossfuse_cli OR NOT (TARGET crossfuse_hip OR TARGET crossfuse_level_zero))
  return()
endif()

add_executable(compile_cases compile_cases.cc)
target_link_libraries(compile_cases PRIVATE crossfuse_conformance)
target_compile_options(compile_cases PRIVATE -O0)
set_target_properties(compile_cases PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")

set(crossfuse $<TARGET_FILE:crossfuse_cli>)
set(simulate "${PROJECT_SOURCE_DIR}/scripts/simulate")
set(example "${PROJECT_SOURCE_DIR}/examples/causal_softmax.xf")

# A command that must succeed, or with PRINTS, whose output must match.
function(plugin_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "PRINTS" "WITH;RUN")
  add_test(NAME ${name} COMMAND ${arg_RUN})
  set(environment CROSSFUSE_BUILD_DIR=${PROJECT_BINARY_DIR}
                  CROSSFUSE_CACHE_DIR=${PROJECT_BINARY_DIR}/cache ${arg_WITH})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "${environment}")
  if(name MATCHES level_zero)
    # Intel's libraries free with the wrong size, and replace the signal stack.
    set_tests_properties(${name} PROPERTIES ENVIRONMENT_MODIFICATION
      "ASAN_OPTIONS=string_append::new_delete_type_mismatch=0:use_sigaltstack=0")
  endif()
  if(arg_PRINTS)
    set_tests_properties(${name} PROPERTIES PASS_REGULAR_EXPRESSION "${arg_PRINTS}")
  endif()
endfunction()

# Finishes the program PLUGIN_fragments_test, and runs it on each of these simulated GPUs.
function(fragments_test plugin)
  set(program ${plugin}_fragments_test)
  target_include_directories(${program} PRIVATE .. "${PROJECT_SOURCE_DIR}/plugins/${plugin}")
  target_link_libraries(${program} PRIVATE crossfuse_codegen GTest::gtest_main)
  target_compile_options(${program} PRIVATE -O0)
  set_target_properties(${program} PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
  string(TOUPPER ${plugin} upper)
  foreach(gpu IN LISTS ARGN)
    plugin_test(${program}_${gpu} WITH CROSSFUSE_SIMULATE_${upper}_ARCH=${gpu}
      RUN ${simulate} ${plugin} $<TARGET_FILE:${program}>)
  endforeach()
endfunction()

# Cases that between them use every part of a dialect.
set(compiled scatter_deterministic f16_epsilon_underflows)
set(sample ${compiled} OP=sqrt:T=f32 scatter_contended running_share row_wider_than_on_chip_memory)
list(APPEND sample attention/masks:T=f32:Q=9:J=5:FORM=converted
     decoding/norm_and_gate:T=bf16:M=4:K=200:ORDER=0,1 attention/causal:T=bf16:Q=70:J=70)
list(TRANSFORM sample PREPEND --filter=)

if(TARGET crossfuse_hip)
  plugin_test(hip_compiles RUN compile_cases hip gfx90a 1/1 ${compiled})
  plugin_test(hip_reports_registers PRINTS "registers=[1-9].*spill_bytes=0.*wave_width=32"
    RUN ${crossfuse} compile ${example} --device hip --target gfx1030)
  plugin_test(hip_stencil_needs_few_registers PRINTS "registers=(1?[0-9])?[0-9]\n *spill_bytes=0"
    RUN ${crossfuse} compile "${CMAKE_CURRENT_SOURCE_DIR}/stencil.xf" --device hip --target gfx1030)
  plugin_test(hip_output_is_a_plain_code_object PRINTS "starts with .ELF" RUN sh -c
    "${crossfuse} compile ${example} --device hip --target gfx90a -o hip_output &&
     printf 'starts with ' && head -c 4 hip_output/launch_0.bin")
  plugin_test(hip_unknown_architecture PRINTS "cannot compile for gfx999. it knows .*gfx90a"
    RUN ${crossfuse} compile ${example} --device hip --target gfx999)
  plugin_test(hip_bad_target PRINTS "\"sm_90\" is not a HIP target"
    RUN ${crossfuse} compile ${example} --device hip --target sm_90)
endif()

if(TARGET crossfuse_level_zero)
  plugin_test(level_zero_compiles RUN compile_cases level_zero acm-g10 1/1 ${compiled})
  plugin_test(level_zero_reports_registers PRINTS "registers=[1-9].*spill_bytes=0"
    RUN ${crossfuse} compile ${example} --device level_zero --target pvc)
  plugin_test(level_zero_unknown_architecture PRINTS "ocloc failed.*nonesuch"
    RUN ${crossfuse} compile ${example} --device level_zero --target nonesuch)
  plugin_test(level_zero_missing_compiler PRINTS "ocloc was not loaded: .*absent.so.*intel-ocloc"
    WITH CROSSFUSE_OCLOC=${CMAKE_CURRENT_BINARY_DIR}/absent.so
    RUN ${crossfuse} compile ${example} --device level_zero --target pvc)
  add_library(ocloc_without_pvc MODULE ocloc_without_pvc.c)
  target_link_libraries(ocloc_without_pvc PRIVATE ${CMAKE_DL_LIBS})
  plugin_test(level_zero_compiler_without_pvc WITH CROSSFUSE_OCLOC=$<TARGET_FILE:ocloc_without_pvc>
    RUN ${crossfuse} compile ${example} --device level_zero --target spirv)
endif()

if(TARGET crossfuse_hip_simulator)
  set(judge ${simulate} hip ${crossfuse} conformance --jobs 1)
  plugin_test(conformance_hip_wave64 RUN ${judge} --device hip:0 --quick --shard 1/8)
  plugin_test(conformance_hip_wave32 WITH CROSSFUSE_SIMULATE_HIP_ARCH=gfx1100
    RUN ${judge} --device hip:0 ${sample})
  add_executable(hip_fragments_test hip_fragments_test.cc
    "${PROJECT_SOURCE_DIR}/plugins/hip/matrix_units.cc")
  target_link_libraries(hip_fragments_test PRIVATE crossfuse_hip_simulator HipHeaders::headers)
  fragments_test(hip gfx90a gfx942 gfx1100 gfx1201)
  plugin_test(conformance_hip_second_device_of_rocm_5
    WITH CROSSFUSE_SIMULATE_HIP_DEVICES=2 CROSSFUSE_SIMULATE_HIP_ROCM=5
    RUN ${judge} --device hip:1 --filter abi)
  plugin_test(hip_no_device PRINTS "cpu:0 .*hip +no devices: the HIP runtime .* sees no device"
    WITH CROSSFUSE_SIMULATE_HIP_DEVICES=0 RUN ${simulate} hip ${crossfuse} devices)
endif()

if(TARGET crossfuse_level_zero_simulator)
  set(judge ${simulate} level_zero ${crossfuse} conformance --jobs 1)
  plugin_test(conformance_level_zero RUN ${judge} --device level_zero:0 --filter abi ${sample}
    --filter float_unary:OP=tanh:T=f32 --filter float_unary:OP=erf:T=f32
    --filter float_unary:OP=cos:T=f64)
  find_library(ze_loader ze_loader)
  if(ze_loader)
    add_executable(level_zero_fragments_test level_zero_fragments_test.cc
      "${PROJECT_SOURCE_DIR}/plugins/level_zero/compiler.cc"
      "${PROJECT_SOURCE_DIR}/plugins/level_zero/matrix_units.cc")
    target_link_libraries(level_zero_fragments_test PRIVATE LevelZeroHeaders::headers "${ze_loader}")
    fragments_test(level_zero pvc acm-g10)
  endif()
  plugin_test(level_zero_arc_has_no_doubles PRINTS "the device has no f64"
    WITH CROSSFUSE_SIMULATE_LEVEL_ZERO_ARCH=acm-g10
    RUN ${judge} --device level_zero:0 --case ops/pointwise/float_unary:OP=cos:T=f64)
  plugin_test(level_zero_no_device PRINTS "cpu:0 .*level_zero +no devices: .* no driver that has a GPU"
    WITH CROSSFUSE_SIMULATE_LEVEL_ZERO_DEVICES=0 RUN ${simulate} level_zero ${crossfuse} devices)
endif()

# One program, run on each simulator's second device.
add_executable(plugin_device_test device_test.cc)
target_link_libraries(plugin_device_test PRIVATE crossfuse_core GTest::gmock GTest::gtest_main)
target_compile_options(plugin_device_test PRIVATE -O0)
set_target_properties(plugin_device_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
foreach(plugin IN ITEMS hip level_zero)
  string(TOUPPER ${plugin} upper)
  if(TARGET crossfuse_${plugin}_simulator)
    plugin_test(${plugin}_device_test WITH CROSSFUSE_SIMULATE_${upper}_DEVICES=2
      RUN ${simulate} ${plugin} $<TARGET_FILE:plugin_device_test>)
  endif()
endforeach()
