// The entry points for devices, contexts and memory, and the tables that the loader asks for.
#include <cstdio>

#include "state.h"

namespace crossfuse::zesim {
namespace {

constexpr Model kModels[] = {{"pvc", "Data Center GPU Max 1550", 64, 8, 128 * 1024, 16, true},
                             {"acm-g10", "Arc A770", 32, 16, 64 * 1024, 8, false}};

// Answers a call that gives a count, and then that many items.
template <typename Item, typename Fill>
void Enumerate(uint32_t total, uint32_t* count, Item* items, Fill fill) {
  const uint32_t wanted = items == nullptr ? 0 : std::min(*count, total);
  if (*count == 0 || *count > total) *count = total;
  for (uint32_t i = 0; i < wanted; ++i) fill(i, items[i]);
}

void Init(State& s, ze_init_flags_t) {
  if (s.devices == 0) throw Fault{ZE_RESULT_ERROR_UNINITIALIZED};
}

void DriverGet(State&, uint32_t* count, ze_driver_handle_t* drivers) {
  Enumerate(1, count, drivers,
            [](uint32_t, auto& driver) { driver = reinterpret_cast<ze_driver_handle_t>(1); });
}

void DeviceGet(State& s, ze_driver_handle_t, uint32_t* count, ze_device_handle_t* devices) {
  Enumerate(s.devices, count, devices, [](uint32_t i, auto& device) { device = DeviceHandle(i); });
}

void DeviceGetProperties(State& s, ze_device_handle_t, ze_device_properties_t* p) {
  const bool in_hertz = p->stype == ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES_1_2;
  if (!in_hertz) CheckType(*p, ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES);
  *p = {.stype = p->stype,
        .pNext = p->pNext,
        .type = ZE_DEVICE_TYPE_GPU,
        .vendorId = 0x8086,
        .maxMemAllocSize = kMaxAllocationBytes,
        .numThreadsPerEU = 8,
        .physicalEUSimdWidth = s.model.least_subgroup,
        .numEUsPerSubslice = s.model.engines_in_core,
        .numSubslicesPerSlice = 4,
        .numSlices = s.model.cores / 4,
        .timerResolution = in_hertz ? kTicksPerSecond : 1'000'000'000 / kTicksPerSecond,
        .timestampValidBits = kTimestampBits};
  std::snprintf(p->name, sizeof(p->name), "Simulated Intel %s", s.model.name);
}

void DeviceGetComputeProperties(State& s, ze_device_handle_t, ze_device_compute_properties_t* p) {
  CheckType(*p, ZE_STRUCTURE_TYPE_DEVICE_COMPUTE_PROPERTIES);
  *p = {p->stype,      p->pNext,   kMaxGroupSize, kMaxGroupSize, kMaxGroupSize,
        kMaxGroupSize, UINT32_MAX, UINT32_MAX,    UINT32_MAX,    s.model.shared_bytes};
  for (uint32_t size = s.model.least_subgroup; size <= 32; size *= 2) {
    p->subGroupSizes[p->numSubGroupSizes++] = size;
  }
}

void DeviceGetModuleProperties(State& s, ze_device_handle_t, ze_device_module_properties_t* p) {
  CheckType(*p, ZE_STRUCTURE_TYPE_DEVICE_MODULE_PROPERTIES);
  *p = {.stype = p->stype,
        .pNext = p->pNext,
        .spirvVersionSupported = ZE_MAKE_VERSION(1, 2),
        .flags = ZE_DEVICE_MODULE_FLAG_FP16 | ZE_DEVICE_MODULE_FLAG_INT64_ATOMICS,
        .maxArgumentsSize = kMaxParameterBytes};
  if (s.model.doubles) p->flags |= ZE_DEVICE_MODULE_FLAG_FP64;
  // Intel's extension for dot products, whose flags stand for DP4A and XMX.
  struct Extension {
    uint32_t stype;
    void* next;
    uint32_t flags;
  };
  if (auto* products = static_cast<Extension*>(p->pNext)) {
    if (products->stype != 0x00030013) Fail(kInvalid, "that extension is not simulated");
    products->flags = 1 | 2;
  }
}

void DeviceGetCommandQueueGroupProperties(State&, ze_device_handle_t, uint32_t* count,
                                          ze_command_queue_group_properties_t* groups) {
  Enumerate(kComputeOrdinal + 1, count, groups, [](uint32_t ordinal, auto& group) {
    CheckType(group, ZE_STRUCTURE_TYPE_COMMAND_QUEUE_GROUP_PROPERTIES);
    group.flags = ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COPY;
    if (ordinal == kComputeOrdinal) group.flags |= ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE;
    group.numQueues = 1;
  });
}

void ContextCreate(State& s, ze_driver_handle_t, const ze_context_desc_t* description,
                   ze_context_handle_t* context) {
  CheckType(*description, ZE_STRUCTURE_TYPE_CONTEXT_DESC);
  *context = s.contexts.Add({s.contexts_made++});
}

void ContextDestroy(State& s, ze_context_handle_t context) {
  if (context == s.default_context) Fail(kInvalid, "the default context is the driver's");
  Destroy(s.contexts, context);
}

ze_context_handle_t DriverGetDefaultContext(ze_driver_handle_t) {
  const std::lock_guard lock(mutex);
  State& s = GetState();
  if (s.default_context == nullptr) s.default_context = s.contexts.Add({s.contexts_made++});
  return s.default_context;
}

void* Allocate(State& s, int owner, size_t size, size_t alignment) {
  return s.memory.Allocate(owner, size, std::max<size_t>(alignment, 8));
}

void MemAllocDevice(State& s, ze_context_handle_t context,
                    const ze_device_mem_alloc_desc_t* description, size_t size, size_t alignment,
                    ze_device_handle_t device, void** base) {
  CheckType(*description, ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC);
  if (const auto* relaxed =
          static_cast<const ze_relaxed_allocation_limits_exp_desc_t*>(description->pNext)) {
    CheckType(*relaxed, ZE_STRUCTURE_TYPE_RELAXED_ALLOCATION_LIMITS_EXP_DESC);
  } else if (size >= kMaxAllocationBytes) {
    Fail(ZE_RESULT_ERROR_UNSUPPORTED_SIZE, "%zu bytes are more than maxMemAllocSize", size);
  }
  *base = Allocate(s, s.contexts[context].Owner(device), size, alignment);
}

void MemAllocHost(State& s, ze_context_handle_t, const ze_host_mem_alloc_desc_t* description,
                  size_t size, size_t alignment, void** base) {
  CheckType(*description, ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC);
  *base = Allocate(s, Allocation::kHost, size, alignment);
}

void MemGetAllocProperties(State& s, ze_context_handle_t, const void* address,
                           ze_memory_allocation_properties_t* p, ze_device_handle_t* device) {
  CheckType(*p, ZE_STRUCTURE_TYPE_MEMORY_ALLOCATION_PROPERTIES);
  const Allocation* found = s.memory.Find(address);
  p->type = ZE_MEMORY_TYPE_UNKNOWN;
  if (found == nullptr) return;
  if (!found->on_device()) {
    p->type = ZE_MEMORY_TYPE_HOST;
  } else {
    p->type = ZE_MEMORY_TYPE_DEVICE;
    if (device != nullptr) *device = DeviceHandle(found->owner % kMaxDevices);
  }
}

// Unlike CUDA's and HIP's, it waits for nothing.
void MemFree(State& s, ze_context_handle_t context, void* base) {
  const Allocation* found = s.memory.Find(base);
  if (found == nullptr || found->begin != base ||
      (found->on_device() && found->owner / kMaxDevices != s.contexts[context].number)) {
    Fail(kInvalid, "%s is not the start of an allocation of this context", s.memory.Describe(base));
  }
  for (const auto& [handle, list] : s.lists) {
    for (const Command& command : list->commands) {
      if (std::ranges::any_of(command.touches, [&](const void* p) { return found->Holds(p, 1); })) {
        Fail(kInUse, "a command that has not ended uses the memory");
      }
    }
  }
  s.memory.Free(*found);
}

}  // namespace

State::State()
    : model(simulator::ChooseModel(kInvalid, "CROSSFUSE_SIMULATE_LEVEL_ZERO_ARCH", kModels)),
      devices(simulator::Setting(kInvalid, "CROSSFUSE_SIMULATE_LEVEL_ZERO_DEVICES", 1, 0,
                                 kMaxDevices)) {}

State& GetState() {
  static State* const state = new State;
  return *state;
}

extern "C" {

ze_result_t zeGetGlobalProcAddrTable(ze_api_version_t, ze_global_dditable_t* table) {
  XF_ENTRY(, Init);
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeGetDriverProcAddrTable(ze_api_version_t version, ze_driver_dditable_t* table) {
  XF_ENTRY(Driver, Get);
  // The loader's table may be longer than the one in these headers.
  if (version >= ZE_MAKE_VERSION(1, 14)) {
    constexpr int kGetDefaultContext = 8;
    reinterpret_cast<decltype(&DriverGetDefaultContext)*>(table)[kGetDefaultContext] =
        DriverGetDefaultContext;
  }
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeGetDeviceProcAddrTable(ze_api_version_t, ze_device_dditable_t* table) {
  XF_ENTRY(Device, Get);
  XF_ENTRY(Device, GetProperties);
  XF_ENTRY(Device, GetComputeProperties);
  XF_ENTRY(Device, GetModuleProperties);
  XF_ENTRY(Device, GetCommandQueueGroupProperties);
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeGetContextProcAddrTable(ze_api_version_t, ze_context_dditable_t* table) {
  XF_ENTRY(Context, Create);
  XF_ENTRY(Context, Destroy);
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeGetMemProcAddrTable(ze_api_version_t, ze_mem_dditable_t* table) {
  XF_ENTRY(Mem, AllocDevice);
  XF_ENTRY(Mem, AllocHost);
  XF_ENTRY(Mem, GetAllocProperties);
  XF_ENTRY(Mem, Free);
  return ZE_RESULT_SUCCESS;
}

// Older loaders refuse a driver that lacks any table, though it may leave each one empty.
#define XF_EMPTY(name)                                                  \
  ze_result_t name(ze_api_version_t, void*) asm(#name "ProcAddrTable"); \
  ze_result_t name(ze_api_version_t, void*) { return ZE_RESULT_SUCCESS; }
// clang-format off
XF_EMPTY(zeGetDeviceExp) XF_EMPTY(zeGetCommandQueue) XF_EMPTY(zeGetImage) XF_EMPTY(zeGetImageExp)
XF_EMPTY(zeGetFence) XF_EMPTY(zeGetEventExp) XF_EMPTY(zeGetKernelExp) XF_EMPTY(zeGetSampler)
XF_EMPTY(zeGetPhysicalMem) XF_EMPTY(zeGetVirtualMem) XF_EMPTY(zeGetFabricVertexExp)
XF_EMPTY(zeGetFabricEdgeExp) XF_EMPTY(zesGetDriver) XF_EMPTY(zesGetDevice) XF_EMPTY(zesGetScheduler)
XF_EMPTY(zesGetPerformanceFactor) XF_EMPTY(zesGetPower) XF_EMPTY(zesGetFrequency)
XF_EMPTY(zesGetEngine) XF_EMPTY(zesGetStandby) XF_EMPTY(zesGetFirmware) XF_EMPTY(zesGetMemory)
XF_EMPTY(zesGetFabricPort) XF_EMPTY(zesGetTemperature) XF_EMPTY(zesGetPsu) XF_EMPTY(zesGetFan)
XF_EMPTY(zesGetLed) XF_EMPTY(zesGetRas) XF_EMPTY(zesGetDiagnostics) XF_EMPTY(zetGetDevice)
XF_EMPTY(zetGetContext) XF_EMPTY(zetGetCommandList) XF_EMPTY(zetGetModule) XF_EMPTY(zetGetKernel)
XF_EMPTY(zetGetMetricGroup) XF_EMPTY(zetGetMetricGroupExp) XF_EMPTY(zetGetMetric)
XF_EMPTY(zetGetMetricStreamer) XF_EMPTY(zetGetMetricQueryPool) XF_EMPTY(zetGetMetricQuery)
XF_EMPTY(zetGetTracerExp) XF_EMPTY(zetGetDebug)
// clang-format on

}  // extern "C"

}  // namespace crossfuse::zesim
