// The HIP runtime's entry points: devices, memory, modules, graphs, streams and events.
#include <dlfcn.h>
#include <hip/hip_runtime_api.h>

#include <chrono>
#include <cstring>
#include <mutex>
#include <optional>
#include <utility>

#include "crossfuse/simulator/handles.h"
#include "crossfuse/simulator/host_code.h"
#include "crossfuse/simulator/stream.h"
#include "machine.h"

namespace crossfuse::hipsim {
namespace {

using simulator::Allocation;
using simulator::Fail;
using simulator::Fault;
using simulator::Handles;
using simulator::Stream;
using Clock = std::chrono::steady_clock;

constexpr size_t kMaxParameterBytes = 4096;
constexpr size_t kMostUpdates = 256;  // For each node of an instance, where ROCm would only leak.

struct Model {
  const char *architecture, *features, *name;
  int units, wave_width;
};
constexpr Model kModels[] = {{"gfx942", ":sramecc+:xnack-", "Instinct MI300X", 304, 64},
                             {"gfx90a", ":sramecc+:xnack-", "Instinct MI210", 104, 64},
                             {"gfx1100", "", "Radeon RX 7900 XTX", 48, 32},
                             {"gfx1201", "", "Radeon RX 9070 XT", 32, 32}};

struct Event {
  int device;
  std::shared_ptr<Stream> stream;                          // Where it was last recorded,
  std::shared_ptr<std::optional<Clock::time_point>> time;  // and when that mark was reached.
};

struct Module {
  int device;
  void* library;
};

struct Function {
  hipModule_t module;
  std::string name;
  Kernel kernel;
};

// A launch holds on to its module.
struct Work {
  Launch launch;
  std::shared_ptr<Module> module;
};

struct Node {
  hipGraph_t graph;
  size_t number;
};

struct Graph {
  std::vector<Work> nodes;
  std::vector<std::vector<size_t>> dependencies;  // By node.
};

struct Instance {
  hipGraph_t origin;
  Graph graph;
  size_t updates = 0;
};

struct State {
  const Model& model =
      simulator::ChooseModel(hipErrorInvalidValue, "CROSSFUSE_SIMULATE_HIP_ARCH", kModels);
  const int version =
      simulator::Setting(hipErrorInvalidValue, "CROSSFUSE_SIMULATE_HIP_ROCM", 6, 5, 7);
  const int devices =
      simulator::Setting(hipErrorInvalidValue, "CROSSFUSE_SIMULATE_HIP_DEVICES", 1, 0, 16);

  simulator::Memory memory{hipErrorInvalidValue, hipErrorOutOfMemory};
  std::map<int, hipStream_t> null_streams;
  Handles<hipStream_t, Stream> streams{hipErrorInvalidHandle, "stream"};
  Handles<hipEvent_t, Event> events{hipErrorInvalidHandle, "event"};
  Handles<hipModule_t, Module> modules{hipErrorInvalidHandle, "module"};
  Handles<hipFunction_t, Function> functions{hipErrorInvalidHandle, "function"};
  Handles<hipGraph_t, Graph> graphs{hipErrorInvalidValue, "graph"};
  Handles<hipGraphNode_t, Node> nodes{hipErrorInvalidValue, "node"};
  Handles<hipGraphExec_t, Instance> instances{hipErrorInvalidValue, "instance of a graph"};
  // A kernel's fault ends the process on a GPU. Here every later call fails.
  int fatal = hipSuccess;
};

thread_local int current_device = 0;
thread_local hipError_t last_error = hipSuccess;
thread_local hipStreamCaptureMode capture_mode = hipStreamCaptureModeGlobal;
std::mutex mutex;

State& GetState() {
  static State* const state = new State;
  return *state;
}

template <typename Body>
hipError_t Entry(Body body, const char* function = __builtin_FUNCTION()) {
  const std::lock_guard lock(mutex);
  const auto result = simulator::Guarded<hipError_t>("HIP", function, [&] {
    State& s = GetState();
    if (s.devices == 0) throw Fault{hipErrorNoDevice};
    if (s.fatal != hipSuccess) throw Fault{s.fatal};
    body(s);
  });
  if (result != hipSuccess) last_error = result;
  return result;
}

void CheckDevice(const State& s, int device) {
  if (device < 0 || device >= s.devices) throw Fault{hipErrorInvalidDevice};
}

void CheckCurrent(int device, const char* what) {
  if (device == current_device) return;
  Fail(hipErrorInvalidHandle, "the %s is of device %d, and device %d is current", what, device,
       current_device);
}

const std::shared_ptr<Stream>& StreamOf(State& s, hipStream_t handle) {
  if (handle == nullptr) {
    hipStream_t& null_stream = s.null_streams[current_device];
    if (null_stream == nullptr) null_stream = s.streams.Add({current_device});
    handle = null_stream;
  }
  CheckCurrent(s.streams[handle].device, "stream");
  return s.streams.Share(handle);
}

void WaitForDevice(State& s, int device) {
  for (const auto& [handle, stream] : s.streams) {
    if (stream->device == device) stream->Advance();
  }
}

void Allocate(State& s, int owner, void** base, size_t size) {
  *base = size == 0 ? nullptr : s.memory.Allocate(owner, size, 256);
}

// Both kinds of freeing wait for the device, as they do in ROCm.
void Free(State& s, void* base, bool on_device) {
  if (base == nullptr) return;
  const Allocation& allocation = s.memory.StartingAt(base, on_device);
  WaitForDevice(s, on_device ? allocation.owner : current_device);
  s.memory.Free(allocation);
}

// Only the name and the architecture are filled in. The rest of the struct is poison.
void WriteProperties(const State& s, void* out, int device, size_t size, size_t architecture) {
  CheckDevice(s, device);
  char* const bytes = static_cast<char*>(std::memset(out, simulator::kPoison, size));
  std::snprintf(bytes, 256, "Simulated AMD %s", s.model.name);
  std::snprintf(bytes + architecture, 256, "%s%s", s.model.architecture, s.model.features);
}

std::string ReadParameters(void** extra, const Function& function) {
  if (extra == nullptr || extra[0] != HIP_LAUNCH_PARAM_BUFFER_POINTER ||
      extra[2] != HIP_LAUNCH_PARAM_BUFFER_SIZE || extra[4] != HIP_LAUNCH_PARAM_END) {
    Fail(hipErrorInvalidValue, "`extra` must hold a buffer, its size and an end, in that order");
  }
  const size_t size = *static_cast<const size_t*>(extra[3]);
  if (size != function.kernel.parameter_bytes || size > kMaxParameterBytes) {
    Fail(hipErrorInvalidValue, "%s got %zu bytes of parameters; it takes %u, and the limit is %zu",
         function.name, size, function.kernel.parameter_bytes, kMaxParameterBytes);
  }
  return {static_cast<const char*>(extra[1]), size};
}

void CheckShape(const Launch& launch) {
  const auto& [grid, block] = std::pair(launch.grid, launch.block);
  for (const uint64_t threads :
       {uint64_t{grid.x} * block.x, uint64_t{grid.y} * block.y, uint64_t{grid.z} * block.z}) {
    if (threads == 0 || threads > UINT32_MAX) {
      Fail(hipErrorInvalidValue, "each dimension of a grid has from 1 to 2^32 - 1 threads");
    }
  }
  const uint64_t threads = uint64_t{block.x} * block.y * block.z;
  if (threads > std::min<unsigned>(launch.kernel.max_threads, kMaxThreads)) {
    Fail(hipErrorLaunchFailure, "a block of %s cannot have %lu threads", launch.name, threads);
  }
  if (launch.dynamic_shared_bytes > kSharedBytes) {
    Fail(hipErrorInvalidValue, "a block cannot have %zu bytes of shared memory",
         launch.dynamic_shared_bytes);
  }
}

Work ReadLaunch(State& s, const hipKernelNodeParams& given) {
  const Function& function = s.functions[static_cast<hipFunction_t>(given.func)];
  const std::shared_ptr<Module> module = s.modules.Share(function.module);
  CheckCurrent(module->device, "function");
  if (given.kernelParams != nullptr) {
    Fail(hipErrorNotSupported, "ROCm 5 takes parameters only in `extra`");
  }
  const Launch launch = {function.name,
                         function.kernel,
                         ReadParameters(given.extra, function),
                         {given.gridDim.x, given.gridDim.y, given.gridDim.z},
                         {given.blockDim.x, given.blockDim.y, given.blockDim.z},
                         given.sharedMemBytes,
                         current_device,
                         s.model.wave_width};
  CheckShape(launch);
  return {launch, module};
}

void Enqueue(State& s, hipStream_t stream, const Work& work) {
  CheckCurrent(work.module->device, "function");
  StreamOf(s, stream)->Enqueue([&s, work] {
    try {
      Run(work.launch, s.memory);
    } catch (const Fault& fault) {
      s.fatal = fault.code;
      throw;
    }
  });
}

// Of the nodes that wait for nothing more, the last runs first, so that a missing edge shows.
void Enqueue(State& s, hipStream_t stream, const Graph& graph) {
  std::vector<bool> done(graph.nodes.size());
  const auto visit = [&](const auto& self, size_t node) -> void {
    if (done[node]) return;
    done[node] = true;
    for (size_t earlier : graph.dependencies[node]) self(self, earlier);
    Enqueue(s, stream, graph.nodes[node]);
  };
  for (size_t node = done.size(); node-- > 0;) visit(visit, node);
}

size_t NumberOf(State& s, hipGraphNode_t node, hipGraph_t graph) {
  if (s.nodes[node].graph != graph) Fail(hipErrorInvalidValue, "the node is of another graph");
  s.graphs.Share(graph);
  return s.nodes[node].number;
}

}  // namespace

extern "C" {

hipError_t hipInit(unsigned flags) {
  return Entry([&](State&) {
    if (flags != 0) Fail(hipErrorInvalidValue, "the flags must be 0");
  });
}

hipError_t hipRuntimeGetVersion(int* version) {
  return Entry([&](State& s) { *version = s.version * 10'000'000 + 200'000; });
}

hipError_t hipGetLastError() { return std::exchange(last_error, hipSuccess); }

const char* hipGetErrorName(hipError_t error) {
  switch (error) {
#define XF_NAME(name) \
  case name: return #name
    XF_NAME(hipSuccess);
    XF_NAME(hipErrorInvalidValue);
    XF_NAME(hipErrorOutOfMemory);
    XF_NAME(hipErrorNoDevice);
    XF_NAME(hipErrorInvalidDevice);
    XF_NAME(hipErrorInvalidImage);
    XF_NAME(hipErrorNoBinaryForGpu);
    XF_NAME(hipErrorInvalidHandle);
    XF_NAME(hipErrorNotFound);
    XF_NAME(hipErrorNotReady);
    XF_NAME(hipErrorIllegalAddress);
    XF_NAME(hipErrorLaunchOutOfResources);
    XF_NAME(hipErrorLaunchFailure);
    XF_NAME(hipErrorNotSupported);
#undef XF_NAME
    default: return "hipErrorUnknown";
  }
}

hipError_t hipGetDeviceCount(int* count) {
  *count = 0;
  return Entry([&](State& s) { *count = s.devices; });
}

hipError_t hipGetDevice(int* device) {
  return Entry([&](State&) { *device = current_device; });
}

hipError_t hipSetDevice(int device) {
  return Entry([&](State& s) {
    CheckDevice(s, device);
    current_device = device;
  });
}

// The headers of ROCm 5 and 6 each declare one of these two, with their own hipDeviceProp_t.
hipError_t OldProperties(void*, int) asm("hipGetDeviceProperties");
hipError_t OldProperties(void* out, int device) {
  return Entry([&](State& s) { WriteProperties(s, out, device, 792, 396); });
}

hipError_t NewProperties(void*, int) asm("hipGetDevicePropertiesR0600");
hipError_t NewProperties(void* out, int device) {
  return Entry([&](State& s) {
    if (s.version < 6) Fail(hipErrorNotSupported, "ROCm 5 has no hipGetDevicePropertiesR0600");
    WriteProperties(s, out, device, 1472, 1160);
  });
}

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int device) {
  return Entry([&](State& s) {
    CheckDevice(s, device);
    switch (attribute) {
      case hipDeviceAttributeWarpSize: *value = s.model.wave_width; break;
      case hipDeviceAttributeMultiprocessorCount: *value = s.model.units; break;
      case hipDeviceAttributeMaxSharedMemoryPerBlock: *value = kSharedBytes; break;
      default: Fail(hipErrorNotSupported, "attribute %d is not simulated", attribute);
    }
  });
}

hipError_t hipDeviceSynchronize() {
  return Entry([&](State& s) { WaitForDevice(s, current_device); });
}

hipError_t hipMalloc(void** base, size_t size) {
  return Entry([&](State& s) { Allocate(s, current_device, base, size); });
}

hipError_t hipFree(void* base) {
  return Entry([&](State& s) { Free(s, base, /*on_device=*/true); });
}

hipError_t hipHostMalloc(void** base, size_t size, unsigned) {
  return Entry([&](State& s) { Allocate(s, Allocation::kHost, base, size); });
}

hipError_t hipHostFree(void* base) {
  return Entry([&](State& s) { Free(s, base, /*on_device=*/false); });
}

hipError_t hipHostGetDevicePointer(void** address, void* host, unsigned flags) {
  return Entry([&](State& s) {
    const Allocation* found = s.memory.Find(host);
    if (flags != 0 || found == nullptr || found->on_device()) {
      Fail(hipErrorInvalidValue, "it takes pinned memory and no flags");
    }
    *address = host;
  });
}

hipError_t hipMemcpyAsync(void* to, const void* from, size_t size, hipMemcpyKind kind,
                          hipStream_t stream) {
  return Entry([&](State& s) {
    if (kind != hipMemcpyHostToDevice && kind != hipMemcpyDeviceToHost &&
        kind != hipMemcpyDeviceToDevice) {
      Fail(hipErrorNotSupported, "copies of kind %d are not simulated", kind);
    }
    s.memory.CheckCopy(to, size, kind != hipMemcpyDeviceToHost);
    s.memory.CheckCopy(from, size, kind != hipMemcpyHostToDevice);
    StreamOf(s, stream)->Enqueue([=] { std::memmove(to, from, size); });
  });
}

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  return Entry([&](State& s) {
    void* const library = simulator::LoadHostCode(hipErrorInvalidImage, image);
    const auto* built_for = static_cast<const char*>(dlsym(library, "__sim_architecture"));
    if (built_for == nullptr || std::strcmp(built_for, s.model.architecture) != 0) {
      dlclose(library);
      Fail(hipErrorNoBinaryForGpu, "the code object is not for %s", s.model.architecture);
    }
    *module = s.modules.Add({current_device, library});
  });
}

hipError_t hipModuleUnload(hipModule_t module) {
  return Entry([&](State& s) {
    if (s.modules.Share(module).use_count() > 1) {
      Fail(hipErrorInvalidValue, "a kernel of the module has not ended");
    }
    dlclose(s.modules[module].library);
    s.modules.Remove(module);
  });
}

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  return Entry([&](State& s) {
    const void* kernel =
        dlsym(s.modules[module].library, absl::StrFormat("__sim_kernel_%s", name).c_str());
    if (kernel == nullptr) Fail(hipErrorNotFound, "the module has no kernel %s", name);
    *function = s.functions.Add({module, name, *static_cast<const Kernel*>(kernel)});
  });
}

hipError_t hipModuleLaunchKernel(hipFunction_t handle, unsigned grid_x, unsigned grid_y,
                                 unsigned grid_z, unsigned block_x, unsigned block_y,
                                 unsigned block_z, unsigned shared_bytes, hipStream_t stream,
                                 void** parameters, void** extra) {
  return Entry([&](State& s) {
    Enqueue(s, stream,
            ReadLaunch(s, {dim3(block_x, block_y, block_z), extra, handle,
                           dim3(grid_x, grid_y, grid_z), parameters, shared_bytes}));
  });
}

hipError_t hipGraphCreate(hipGraph_t* graph, unsigned flags) {
  return Entry([&](State& s) {
    if (flags != 0) Fail(hipErrorInvalidValue, "the flags must be 0");
    *graph = s.graphs.Add({});
  });
}

hipError_t hipGraphDestroy(hipGraph_t graph) {
  return Entry([&](State& s) { s.graphs.Remove(graph); });
}

hipError_t hipGraphAddKernelNode(hipGraphNode_t* node, hipGraph_t handle,
                                 const hipGraphNode_t* dependencies, size_t count,
                                 const hipKernelNodeParams* kernel) {
  return Entry([&](State& s) {
    if (s.version < 6) Fail(hipErrorInvalidValue, "ROCm 5.2 takes no module's function in a graph");
    std::vector<size_t> earlier(count);
    for (size_t i = 0; i < count; ++i) earlier[i] = NumberOf(s, dependencies[i], handle);
    Graph& graph = s.graphs[handle];
    graph.nodes.push_back(ReadLaunch(s, *kernel));
    graph.dependencies.push_back(std::move(earlier));
    *node = s.nodes.Add({handle, graph.nodes.size() - 1});
  });
}

hipError_t hipGraphInstantiate(hipGraphExec_t* instance, hipGraph_t graph, hipGraphNode_t*, char*,
                               size_t) {
  return Entry([&](State& s) { *instance = s.instances.Add({graph, s.graphs[graph]}); });
}

hipError_t hipGraphExecKernelNodeSetParams(hipGraphExec_t handle, hipGraphNode_t node,
                                           const hipKernelNodeParams* kernel) {
  return Entry([&](State& s) {
    Instance& instance = s.instances[handle];
    if (++instance.updates > kMostUpdates * instance.graph.nodes.size()) {
      Fail(hipErrorOutOfMemory, "ROCm keeps every update's arguments until the instance's end");
    }
    instance.graph.nodes.at(NumberOf(s, node, instance.origin)) = ReadLaunch(s, *kernel);
  });
}

hipError_t hipGraphExecDestroy(hipGraphExec_t instance) {
  return Entry([&](State& s) { s.instances.Remove(instance); });
}

hipError_t hipGraphLaunch(hipGraphExec_t instance, hipStream_t stream) {
  return Entry([&](State& s) { Enqueue(s, stream, s.instances[instance].graph); });
}

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned flags) {
  return Entry([&](State& s) {
    if (flags != hipStreamNonBlocking)
      Fail(hipErrorNotSupported, "blocking streams are not simulated");
    *stream = s.streams.Add({current_device});
  });
}

hipError_t hipStreamDestroy(hipStream_t stream) {
  return Entry([&](State& s) {
    s.streams[stream].Advance();
    s.streams.Remove(stream);
  });
}

hipError_t hipStreamSynchronize(hipStream_t stream) {
  return Entry([&](State& s) { StreamOf(s, stream)->Advance(); });
}

hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus* status) {
  return Entry([&](State& s) {
    StreamOf(s, stream);
    *status = hipStreamCaptureStatusNone;
  });
}

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* mode) {
  return Entry([&](State&) { std::swap(*mode, capture_mode); });
}

hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned flags) {
  return Entry([&](State& s) {
    if (flags != hipEventDefault) Fail(hipErrorNotSupported, "an event's flags are not simulated");
    *event = s.events.Add({current_device});
  });
}

hipError_t hipEventDestroy(hipEvent_t event) {
  return Entry([&](State& s) { s.events.Remove(event); });
}

hipError_t hipEventRecord(hipEvent_t handle, hipStream_t stream) {
  return Entry([&](State& s) {
    Event& event = s.events[handle];
    CheckCurrent(event.device, "event");
    event.stream = StreamOf(s, stream);
    event.time = std::make_shared<std::optional<Clock::time_point>>();
    event.stream->Enqueue([time = event.time] { *time = Clock::now(); });
  });
}

hipError_t hipEventSynchronize(hipEvent_t handle) {
  return Entry([&](State& s) {
    const Event& event = s.events[handle];
    if (event.stream) event.stream->Advance([&] { return event.time->has_value(); });
  });
}

hipError_t hipEventElapsedTime(float* milliseconds, hipEvent_t start, hipEvent_t end) {
  return Entry([&](State& s) {
    const auto time = [&](hipEvent_t handle) {
      const Event& event = s.events[handle];
      if (!event.time) Fail(hipErrorInvalidHandle, "an event was never recorded");
      if (!*event.time) throw Fault{hipErrorNotReady};
      return **event.time;
    };
    *milliseconds = std::chrono::duration<float, std::milli>(time(end) - time(start)).count();
  });
}

}  // extern "C"

}  // namespace crossfuse::hipsim
