// Prints what a real GPU's tensor cores make of the trials, for the simulator to be held to.
//
//     nvcc -std=c++20 -arch=sm_90 record.cu -o record && ./record > sm_90.txt
//
// Given a file's name, it also writes every result there as raw words, trial after trial.

#include <cstdlib>
#include <fstream>
#include <map>

#include "trials.h"

#define KERNEL extern "C" __global__ void
#include "kernels.cu"

using namespace crossfuse::cudasim::tensor_cores;

static void Check(cudaError_t error) {
  if (error == cudaSuccess) return;
  std::fprintf(stderr, "record: %s\n", cudaGetErrorString(error));
  std::exit(1);
}

int main(int argc, char** argv) {
#define NAMED(kernel) {#kernel, kernel}
  const std::map<std::string, void (*)(const unsigned*, unsigned*)> kernels = {
      NAMED(mma_f16),           NAMED(mma_bf16),
      NAMED(mma_tf32),          NAMED(mma_s8_s8),
      NAMED(mma_s8_u8),         NAMED(mma_u8_s8),
      NAMED(mma_u8_u8),         NAMED(mma_s8_s8_satfinite),
      NAMED(ldmatrix_x1),       NAMED(ldmatrix_x2),
      NAMED(ldmatrix_x4),       NAMED(ldmatrix_x1_trans),
      NAMED(ldmatrix_x2_trans), NAMED(ldmatrix_x4_trans),
      NAMED(cvt_tf32)};
  cudaDeviceProp device;
  Check(cudaGetDeviceProperties(&device, 0));
  std::printf("# Version 1, from an %s, by CUDA %d\n", device.name, CUDART_VERSION);

  std::vector<uint32_t> outputs(kWarps * 32 * kOutputs);
  unsigned *in, *out;
  Check(cudaMalloc(&in, kWarps * 32 * kInputs * 4));
  Check(cudaMalloc(&out, outputs.size() * 4));
  std::ofstream raw;
  if (argc > 1) raw.open(argv[1], std::ios::binary);
  for (const Trial& trial : Trials()) {
    Check(cudaMemcpy(in, trial.inputs.data(), trial.inputs.size() * 4, cudaMemcpyHostToDevice));
    kernels.at(trial.kernel)<<<kWarps, 32>>>(in, out);
    Check(cudaGetLastError());
    Check(cudaMemcpy(outputs.data(), out, outputs.size() * 4, cudaMemcpyDeviceToHost));
    std::puts(Summary(trial, outputs).c_str());
    raw.write(reinterpret_cast<const char*>(outputs.data()), outputs.size() * 4);
  }
}
