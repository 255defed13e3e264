# Sourced by scripts/simulate. The real loader opens the simulator in place of the system's drivers,
# with its validation layer in between.
export ZE_ENABLE_ALT_DRIVERS=$folder/libze_simulated_gpu.so
export ZE_ENABLE_VALIDATION_LAYER=1 ZE_ENABLE_PARAMETER_VALIDATION=1

export CROSSFUSE_SIMULATE_LEVEL_ZERO_OPENCL=${CROSSFUSE_SIMULATE_LEVEL_ZERO_OPENCL:-$root/.venv/lib/libintelocl.so}
needs+=("$CROSSFUSE_SIMULATE_LEVEL_ZERO_OPENCL")

# That runtime does not know that a sub-group shuffle is convergent. Between two branches on one
# condition it would copy the shuffle into both arms, where it loses the other arm's lanes.
export CL_CONFIG_LLVM_OPTIONS="-simplifycfg-max-small-block-size=0 -jump-threading-threshold=0"
