// Runs a kernel that was compiled for the host, with a fiber for each thread.
#pragma once

#include <cstddef>
#include <string>

#include "crossfuse/simulator/memory.h"

namespace crossfuse::hipsim {

inline constexpr int kMaxThreads = 1024;
inline constexpr size_t kSharedBytes = 64 * 1024;

// What a module exports as __sim_kernel_NAME.
struct Kernel {
  void (*run)(const char* parameters);
  unsigned parameter_bytes, max_threads;
};

struct Index {
  unsigned x, y, z;
};

struct Launch {
  std::string name;
  Kernel kernel;
  std::string parameters;
  Index grid, block;
  size_t dynamic_shared_bytes;
  int device;
  int wave_width;
};

// Throws a Fault if the kernel breaks a rule. Only one launch may run at a time.
void Run(const Launch& launch, const simulator::Memory& memory);

}  // namespace crossfuse::hipsim
