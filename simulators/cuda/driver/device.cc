#include "driver/device.h"

#include <algorithm>
#include <charconv>
#include <string>

#include "driver/settings.h"

namespace crossfuse::cudasim {
namespace {

constexpr int kRegisters = 65536;

constexpr DeviceModel kModels[] = {
    {75, "T4", 40, 1024, 16, 64, 16, 4, 5001, 256},
    {80, "A100", 108, 2048, 32, 164, 80, 40, 1593, 5120},
    {86, "A10", 72, 1536, 16, 100, 24, 6, 6251, 384},
    {87, "Orin", 16, 1536, 16, 164, 32, 4, 3200, 256},
    {88, "sm_88", 12, 1536, 16, 100, 12, 4, 3200, 128},
    {89, "L40S", 142, 1536, 24, 100, 48, 96, 9001, 384},
    {90, "H100", 132, 2048, 32, 228, 80, 50, 2619, 5120},
    {100, "B200", 148, 2048, 32, 228, 180, 126, 3996, 7680},
    {103, "B300", 148, 2048, 32, 228, 270, 126, 3996, 7680},
    {110, "Thor", 20, 1536, 24, 228, 128, 32, 4266, 256},
    {120, "RTX 5090", 170, 1536, 24, 100, 32, 96, 14001, 512},
    {121, "GB10", 48, 1536, 24, 100, 128, 24, 4266, 256},
};

// Each quarter of a multiprocessor gives out its registers to whole warps, in units of 256.
int WarpsByRegisters(int registers) {
  return kRegisters / 4 / ((std::max(registers, 1) + 7) / 8 * 256) * 4;
}

}  // namespace

DeviceModel ChosenModel() {
  const int architecture = IntegerSetting("CROSSFUSE_SIMULATE_CUDA_ARCH", 90, 75, 121, "sm_");
  std::string known;
  for (DeviceModel model : kModels) {
    known += StrFormat(" sm_%d", model.architecture);
    if (model.architecture != architecture) continue;
    model.multiprocessors =
        IntegerSetting("CROSSFUSE_SIMULATE_CUDA_SMS", model.multiprocessors, 1, 1024);
    return model;
  }
  Fail(CUDA_ERROR_INVALID_VALUE, "CROSSFUSE_SIMULATE_CUDA_ARCH must be one of%s", known);
}

int ChosenDeviceCount() { return IntegerSetting("CROSSFUSE_SIMULATE_CUDA_DEVICES", 1, 0, 16); }

int ChosenDriverVersion() {
  return IntegerSetting("CROSSFUSE_SIMULATE_CUDA_DRIVER", CUDA_VERSION, 12000, CUDA_VERSION);
}

bool DeviceModel::Runs(std::string_view target) const {
  if (!target.starts_with("sm_")) return false;
  int built = 0;
  std::from_chars(target.begin() + 3, target.end(), built);
  const auto is_tegra = [](int a) { return a == 87 || a == 88 || a == 101 || a == 110; };
  if (target.ends_with('a') || is_tegra(built)) return built == architecture;
  return built / 10 == architecture / 10 && built <= architecture;
}

int DeviceModel::MaxThreads(int registers) {
  return std::min(kMaxThreadsPerBlock, WarpsByRegisters(registers) * 32);
}

int DeviceModel::BlocksPerMultiprocessor(int threads, int registers, uint64_t shared_bytes) const {
  if (threads > kMaxThreadsPerBlock || shared_bytes > max_shared_bytes()) return 0;
  const int warps = (threads + 31) / 32, unit = architecture >= 80 ? 128 : 256;
  const int shared = (shared_bytes + reserved_shared_bytes() + unit - 1) / unit * unit;
  return std::min({blocks_per_multiprocessor, threads_per_multiprocessor / 32 / warps,
                   WarpsByRegisters(registers) / warps,
                   shared_kib_per_multiprocessor * 1024 / std::max(shared, 1)});
}

int DeviceModel::Attribute(CUdevice_attribute attribute, int ordinal) const {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return architecture / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return architecture % 10;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return multiprocessors;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return kMaxThreadsPerBlock;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z:
      return kMaxBlock[attribute - CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X];
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z:
      return kMaxGrid[attribute - CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X];
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return threads_per_multiprocessor;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR: return blocks_per_multiprocessor;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: return kRegisters;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return kDefaultSharedBytes;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return max_shared_bytes();
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
      return shared_kib_per_multiprocessor * 1024;
    case CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK: return reserved_shared_bytes();
    case CU_DEVICE_ATTRIBUTE_TOTAL_CONSTANT_MEMORY: return 64 * 1024;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return l2_mib << 20;
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE: return 1980 * 1000;
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return memory_clock_mhz * 1000;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return memory_bus_bits;
    case CU_DEVICE_ATTRIBUTE_MAX_PITCH: return INT32_MAX;
    case CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT: return 512;
    case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID: return ordinal + 1;
    case CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT: return 3;
    case CU_DEVICE_ATTRIBUTE_SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO:
      return architecture == 80 || architecture == 90 || architecture == 100 ? 2 : 64;
    case CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH: return architecture >= 90;
    case CU_DEVICE_ATTRIBUTE_GPU_OVERLAP:
    case CU_DEVICE_ATTRIBUTE_CONCURRENT_KERNELS:
    case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY:
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH:
    case CU_DEVICE_ATTRIBUTE_STREAM_PRIORITIES_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GLOBAL_L1_CACHE_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_LOCAL_L1_CACHE_SUPPORTED: return 1;
    default:
      // The rest describe features that are not simulated, such as textures and managed memory.
      if (attribute > 0 && attribute < CU_DEVICE_ATTRIBUTE_MAX) return 0;
      Fail(CUDA_ERROR_INVALID_VALUE, "there is no device attribute %d", attribute);
  }
}

}  // namespace crossfuse::cudasim
