#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "fault.h"

namespace crossfuse::cudasim {

// The properties of a kind of GPU.
struct DeviceModel {
  int architecture;  // 90 for sm_90.
  const char* name;
  int multiprocessors;
  int threads_per_multiprocessor;
  int blocks_per_multiprocessor;
  int shared_kib_per_multiprocessor;
  int memory_gib;
  int l2_mib;
  int memory_clock_mhz;
  int memory_bus_bits;

  int reserved_shared_bytes() const { return architecture >= 80 ? 1024 : 0; }
  int max_shared_bytes() const {
    return shared_kib_per_multiprocessor * 1024 - reserved_shared_bytes();
  }
  uint64_t memory_bytes() const { return static_cast<uint64_t>(memory_gib) << 30; }

  int Attribute(CUdevice_attribute attribute, int ordinal) const;

  // Whether a cubin for this target, such as "sm_90a", loads.
  bool Runs(std::string_view target) const;

  // The most threads that a block can have when each needs this many registers.
  static int MaxThreads(int registers);
  int BlocksPerMultiprocessor(int threads, int registers, uint64_t shared_bytes) const;
};

inline constexpr int kMaxThreadsPerBlock = 1024;
inline constexpr int kDefaultSharedBytes = 48 * 1024;
inline constexpr uint32_t kMaxBlock[3] = {1024, 1024, 64};
inline constexpr uint32_t kMaxGrid[3] = {INT32_MAX, 65535, 65535};

// These read CROSSFUSE_SIMULATE_CUDA_ARCH, _SMS, _DEVICES and _DRIVER.
DeviceModel ChosenModel();
int ChosenDeviceCount();
int ChosenDriverVersion();

}  // namespace crossfuse::cudasim
