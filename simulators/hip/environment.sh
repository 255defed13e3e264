# Sourced by scripts/simulate. The plugin would otherwise prefer PyTorch's ROCm, or the system's.
export CROSSFUSE_HIP_DIR=$folder
