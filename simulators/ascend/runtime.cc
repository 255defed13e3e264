// The entry points of AscendCL.
#include <dlfcn.h>

#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <type_traits>
#include <utility>

#include "ascend/acl.h"
#include "core.h"
#include "crossfuse/simulator/handles.h"
#include "crossfuse/simulator/host_code.h"
#include "crossfuse/simulator/stream.h"

namespace crossfuse::ascendsim {
namespace {

using namespace ascend::acl;
using simulator::Allocation;
using simulator::Fail;
using simulator::Fault;
using simulator::Handles;
using simulator::Stream;

constexpr size_t kMaxArguments = 512;
constexpr char kDefaultChip[] = "Ascend910B2";

struct Binary {
  int device;
  void* library;
};
struct Function {
  Handle binary;
  std::string name;
  void* code;
  bool is_for_cube;
};

int Setting(const char* variable, int fallback, int low, int high) {
  return simulator::Setting(kInvalidParameter, variable, fallback, low, high);
}

struct State {
  const int devices = Setting("CROSSFUSE_SIMULATE_ASCEND_DEVICES", 1, 0, 16);
  const int cores = Setting("CROSSFUSE_SIMULATE_ASCEND_CORES", 48, 1, 1024);
  const bool trace = Setting("CROSSFUSE_SIMULATE_ASCEND_TRACE", 0, 0, 1);

  bool initialized = false;
  OverflowMode overflow = OverflowMode::kInfinity;
  simulator::Memory memory{kInvalidParameter, kOutOfMemory};
  Core vector_core{Core::Kind::kVector, memory}, cube_core{Core::Kind::kCube, memory};
  Traffic traffic;
  // A device's one context is the handle of its default stream.
  std::map<int, Handle> contexts;
  Handles<Handle, Stream> streams{kInvalidParameter, "stream or context"};
  Handles<Handle, Binary> binaries{kInvalidParameter, "binary"};
  Handles<Handle, Function> functions{kInvalidParameter, "function"};
};

std::mutex mutex;
thread_local Handle current = nullptr;
thread_local std::string recent_error;

State& GetState() {
  static State* const state = new State;
  return *state;
}

template <typename Body>
Error Entry(Body body, const char* function = __builtin_FUNCTION()) {
  const std::lock_guard lock(mutex);
  return simulator::Guarded<Error>("Ascend", function, [&] {
    try {
      body(GetState());
    } catch (const Fault& fault) {
      recent_error = fault.message;
      throw;
    }
  });
}

int CurrentDevice(const State& s) {
  if (current == nullptr) Fail(kNoContext, "this thread has no context");
  return s.streams[current].device;
}

void CheckDevice(const State& s, int64_t device) {
  if (!s.initialized) Fail(kInvalidParameter, "aclInit has not been called");
  if (device < 0 || device >= s.devices) Fail(kInvalidParameter, "there is no device %ld", device);
}

Stream& StreamOf(State& s, Handle handle) {
  const int device = CurrentDevice(s);
  Stream& stream = s.streams[handle == nullptr ? current : handle];
  if (stream.device != device) Fail(kInvalidParameter, "the stream is of another device");
  return stream;
}

void Allocate(State& s, int owner, void** result, size_t size) {
  if (size == 0) Fail(kInvalidParameter, "the size is 0");
  *result = s.memory.Allocate(owner, size, 64);
}

void CheckCopy(const State& s, void* to, size_t capacity, const void* from, size_t size,
               CopyKind kind) {
  if (size > capacity) Fail(kInvalidParameter, "%zu bytes do not fit in %zu", size, capacity);
  s.memory.CheckCopy(to, size, kind != CopyKind::kToHost);
  s.memory.CheckCopy(from, size, kind != CopyKind::kToDevice);
}

// Every parameter is an 8-byte integer or pointer, and a function ignores arguments past its own.
template <size_t... I>
void Call(void* code, const uint64_t* arguments, std::index_sequence<I...>) {
  reinterpret_cast<void (*)(decltype(I)...)>(code)(arguments[I]...);
}

// From the last block to the first, since nothing promises an order.
void Run(State& s, Handle handle, int blocks, const std::vector<uint64_t>& arguments) {
  const Function& function = s.functions[handle];
  const int device = s.binaries[function.binary].device;
  Core& core = function.is_for_cube ? s.cube_core : s.vector_core;
  core.traffic = {};
  for (int block = blocks - 1; block >= 0; --block) {
    try {
      core.Start(device, block, blocks);
      Call(function.code, arguments.data(), std::make_index_sequence<kMaxArguments>());
      core.Finish();
    } catch (const Fault& fault) {
      Fail(fault.code, "%s, block %d: %s", function.name, block, fault.message);
    }
  }
  const auto [loaded, stored, scalar] = core.traffic;
  s.traffic.loaded += loaded, s.traffic.stored += stored, s.traffic.scalar += scalar;
  if (!s.trace) return;
  std::fprintf(stderr, "Ascend simulator: %s: blocks=%d dma_in=%lu dma_out=%lu scalar_bytes=%lu\n",
               function.name.c_str(), blocks, loaded, stored, scalar);
}

}  // namespace

extern "C" {

Error aclInit(const char*) {
  return Entry([](State& s) {
    if (std::exchange(s.initialized, true)) throw Fault{kAlreadyInitialized};
  });
}

const char* aclGetRecentErrMsg() { return recent_error.empty() ? nullptr : recent_error.c_str(); }

const char* aclrtGetSocName() {
  return simulator::TextSetting("CROSSFUSE_SIMULATE_ASCEND_CHIP", kDefaultChip);
}

Error aclrtGetDeviceCount(uint32_t* count) {
  return Entry([&](State& s) { *count = s.devices; });
}

Error aclrtGetDeviceInfo(uint32_t device, Attribute attribute, int64_t* value) {
  return Entry([&](State& s) {
    CheckDevice(s, device);
    if (attribute != Attribute::kVectorCores && attribute != Attribute::kUnifiedBufferBytes) {
      Fail(kInvalidParameter, "that attribute is not modelled");
    }
    *value = attribute == Attribute::kVectorCores ? s.cores : 0;
  });
}

// The mode is the whole process's.
Error aclrtSetDeviceSatMode(OverflowMode mode) {
  return Entry([&](State& s) { s.overflow = mode; });
}
Error aclrtGetDeviceSatMode(OverflowMode* mode) {
  return Entry([&](State& s) { *mode = s.overflow; });
}

Error aclrtSetDevice(int32_t device) {
  return Entry([&](State& s) {
    CheckDevice(s, device);
    if (!s.contexts.contains(device)) s.contexts[device] = s.streams.Add({device});
    current = s.contexts[device];
  });
}

Error aclrtGetCurrentContext(Handle* context) {
  *context = current;
  return current == nullptr ? kNoContext : 0;
}

Error aclrtSetCurrentContext(Handle context) {
  return Entry([&](State& s) { current = s.contexts.at(s.streams[context].device); });
}

Error aclrtCreateStream(Handle* stream) {
  return Entry([&](State& s) { *stream = s.streams.Add({CurrentDevice(s)}); });
}

Error aclrtMalloc(void** address, size_t size, AllocationPolicy) {
  return Entry([&](State& s) { Allocate(s, CurrentDevice(s), address, size); });
}
Error aclrtMallocHost(void** address, size_t size) {
  return Entry([&](State& s) { Allocate(s, Allocation::kHost, address, size); });
}

// Freeing waits for nothing, so work that still needs the memory faults.
Error aclrtFree(void* address) {
  return Entry([&](State& s) { s.memory.Free(s.memory.StartingAt(address, /*on_device=*/true)); });
}
Error aclrtFreeHost(void* address) {
  return Entry([&](State& s) { s.memory.Free(s.memory.StartingAt(address, /*on_device=*/false)); });
}

// It does not wait for any stream.
Error aclrtMemcpy(void* to, size_t capacity, const void* from, size_t size, CopyKind kind) {
  return Entry([&](State& s) {
    CurrentDevice(s);
    CheckCopy(s, to, capacity, from, size, kind);
    std::memmove(to, from, size);
  });
}

Error aclrtMemcpyAsync(void* to, size_t capacity, const void* from, size_t size, CopyKind kind,
                       Handle stream) {
  return Entry([&](State& s) {
    if (kind == CopyKind::kOnDevice &&
        (reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from)) % 64 != 0) {
      Fail(kInvalidParameter, "a stream's copy within the device must be aligned to 64");
    }
    CheckCopy(s, to, capacity, from, size, kind);
    StreamOf(s, stream).Enqueue([=, &s] {
      CheckCopy(s, to, capacity, from, size, kind);
      std::memmove(to, from, size);
    });
  });
}

Error aclrtSynchronizeStream(Handle stream) {
  return Entry([&](State& s) { StreamOf(s, stream).Advance(); });
}

Error aclrtSynchronizeDevice() {
  return Entry([](State& s) {
    const int device = CurrentDevice(s);
    for (const auto& [handle, stream] : s.streams) {
      if (stream->device == device) stream->Advance();
    }
  });
}

Error aclrtBinaryLoadFromData(const void* image, size_t size, const LoadOptions* options,
                              Handle* binary) {
  return Entry([&](State& s) {
    if (options == nullptr || options->count != 1 || options->options[0].type != kMagicOption ||
        options->options[0].value[0] != kAiCoreElfMagic || size < 64) {
      Fail(kInvalidParameter, "aclrtc's binaries need the AI Core magic number");
    }
    *binary = s.binaries.Add({CurrentDevice(s), simulator::LoadHostCode(kInvalidParameter, image)});
  });
}

Error aclrtBinaryGetFunction(Handle binary, const char* name, Handle* function) {
  return Entry([&](State& s) {
    void* const code = dlsym(s.binaries[binary].library, name);
    if (code == nullptr) Fail(kInvalidParameter, "the binary has no kernel %s", name);
    const auto is_for_cube =
        reinterpret_cast<bool (*)(void*)>(dlsym(s.binaries[binary].library, "sim_is_for_cube"));
    *function = s.functions.Add({binary, name, code, is_for_cube(code)});
  });
}

Error aclrtBinaryUnLoad(Handle binary) {
  return Entry([&](State& s) {
    dlclose(s.binaries[binary].library);
    s.binaries.Remove(binary);
  });
}

Error aclrtLaunchKernelWithHostArgs(Handle function, uint32_t blocks, Handle stream,
                                    LaunchConfig* config, void* arguments, size_t size,
                                    Placeholder*, size_t placeholders) {
  return Entry([&](State& s) {
    if (s.binaries[s.functions[function].binary].device != CurrentDevice(s)) {
      Fail(kInvalidParameter, "the kernel was loaded on another device");
    }
    if (s.overflow != OverflowMode::kInfinity) {
      Fail(kInvalidParameter, "saturating arithmetic is not modelled");
    }
    if (blocks < 1 || blocks > 65535)
      Fail(kInvalidParameter, "a launch cannot have %u blocks", blocks);
    if (config != nullptr || placeholders != 0 || size > kMaxArguments * 8) {
      Fail(kInvalidParameter, "this form of launch is not modelled");
    }
    std::vector<uint64_t> words(kMaxArguments);
    std::memcpy(words.data(), arguments, size);
    StreamOf(s, stream).Enqueue([=, &s] { Run(s, function, static_cast<int>(blocks), words); });
  });
}

// The simulator's own: what all kernels that have run so far have moved.
Error aclsimGetTraffic(Traffic* traffic) {
  return Entry([&](State& s) { *traffic = s.traffic; });
}

}  // extern "C"

#define XF_CHECK(name, Result, ...) \
  static_assert(std::is_same_v<decltype(name), Result(__VA_ARGS__)>);
XF_ACL_FUNCTIONS(XF_CHECK)
#undef XF_CHECK

}  // namespace crossfuse::ascendsim
