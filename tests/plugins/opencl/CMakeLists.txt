# The OpenCL plugin on PoCL, and under Oclgrind. This is a sample; scripts/test-opencl has the rest.
if(NOT TARGET crossfuse_cli OR NOT TARGET crossfuse_opencl)
  return()
endif()
find_file(POCL_ICD pocl.icd PATHS /etc/OpenCL/vendors)
find_file(OCLGRIND_ICD liboclgrind-rt-icd.so PATHS /usr/lib/oclgrind)

set(crossfuse $<TARGET_FILE:crossfuse_cli>)
set(example "${PROJECT_SOURCE_DIR}/examples/causal_softmax.xf")
set(judge ${crossfuse} conformance --device opencl:0 --jobs 1)

# A command that must succeed, or with PRINTS, whose output must match.
function(opencl_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "PRINTS" "WITH;RUN")
  add_test(NAME opencl_${name} COMMAND ${arg_RUN})
  set(environment CROSSFUSE_CACHE_DIR=${PROJECT_BINARY_DIR}/cache OCL_ICD_VENDORS=${POCL_ICD}
                  POCL_CACHE_DIR=${PROJECT_BINARY_DIR}/pocl ${arg_WITH})
  set_tests_properties(opencl_${name} PROPERTIES
    ENVIRONMENT "${environment}"
    ENVIRONMENT_MODIFICATION "ASAN_OPTIONS=string_append::detect_leaks=0:use_sigaltstack=0")
  if(arg_PRINTS)
    set_tests_properties(opencl_${name} PROPERTIES PASS_REGULAR_EXPRESSION "${arg_PRINTS}")
  endif()
endfunction()

opencl_test(compiles_without_a_device PRINTS "b0_base.*b0_offset.*exchange"
  RUN ${crossfuse} compile ${example} --device opencl --target opencl --source)
opencl_test(bad_target PRINTS "\"opencl\\+fast\" is not an OpenCL target"
  RUN ${crossfuse} compile ${example} --device opencl --target opencl+fast)
opencl_test(no_driver PRINTS "cpu:0 .*opencl +no devices: the OpenCL loader"
  WITH OCL_ICD_VENDORS=${CMAKE_CURRENT_BINARY_DIR} RUN ${crossfuse} devices)

if(POCL_ICD)
  opencl_test(conformance RUN ${judge} --filter abi --filter ops/faults/gather:BAD=50
    --filter scatter_deterministic --filter scatter_contended --filter running_share
    --filter barriers_in_sections_that_share_a_kernel
    --filter attention/masks:T=f32:Q=9:J=5:FORM=converted
    --filter decoding/norm_and_gate:T=bf16:M=4:K=200:ORDER=0,1)
  opencl_test(conformance_with_only_the_core
    WITH CROSSFUSE_OPENCL_FEATURES=-svm,-f64,-atomics64,-rounded_division
    RUN ${judge} --filter abi --filter optimizer_step --filter OP=sqrt:T=f32 --filter OP=div:T=f32
        --filter f16_epsilon_underflows)
  opencl_test(without_doubles PRINTS "the device has no f64" WITH CROSSFUSE_OPENCL_FEATURES=-f64
    RUN ${judge} --case ops/pointwise/float_unary:OP=cos:T=f64)
  opencl_test(unknown_feature PRINTS "FEATURES: \"svm\" is not \\+ or - and then one of f16"
    WITH CROSSFUSE_OPENCL_FEATURES=svm RUN ${crossfuse} devices)
endif()

if(OCLGRIND_ICD)
  set(simulate "${PROJECT_SOURCE_DIR}/scripts/simulate" opencl)
  opencl_test(has_no_races RUN ${simulate} ${judge} --case fuzz/8 --filter running_share
    --filter repros/fuser/instance_norm_in_half)
  set_tests_properties(opencl_has_no_races PROPERTIES
    FAIL_REGULAR_EXPRESSION "data race;Invalid;divergence;error detected")
  opencl_test(missing_feature PRINTS "asks for svm, which the device lacks"
    WITH CROSSFUSE_OPENCL_FEATURES=+svm RUN ${simulate} ${crossfuse} devices)
endif()
