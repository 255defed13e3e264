# Sourced by scripts/simulate. The real ICD loader opens Oclgrind in place of the system's drivers.
# It prints what it finds on stderr, and fails no call: see scripts/test-opencl.
export OCL_ICD_VENDORS=${CROSSFUSE_SIMULATE_OPENCL_ICD:-/usr/lib/oclgrind/liboclgrind-rt-icd.so}
needs=("$OCL_ICD_VENDORS")
export OCLGRIND_DATA_RACES=${OCLGRIND_DATA_RACES:-1} OCLGRIND_CHECK_API=${OCLGRIND_CHECK_API:-1}
