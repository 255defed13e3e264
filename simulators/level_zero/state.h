// The driver's objects, and the frame of each of its entry points.
#pragma once

#include <level_zero/ze_ddi.h>

#include <algorithm>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "crossfuse/simulator/handles.h"
#include "crossfuse/simulator/memory.h"
#include "opencl.h"

namespace crossfuse::zesim {

using simulator::Allocation;
using simulator::Fail;
using simulator::Fault;

inline constexpr int kInvalid = ZE_RESULT_ERROR_INVALID_ARGUMENT;
inline constexpr int kInUse = ZE_RESULT_ERROR_HANDLE_OBJECT_IN_USE;
inline constexpr uint32_t kComputeOrdinal = 1;  // The first engine only copies.
inline constexpr uint32_t kMaxGroupSize = 1024;
inline constexpr uint32_t kMaxParameterBytes = 2048;
inline constexpr uint64_t kMaxAllocationBytes = uint64_t{4} << 30;
inline constexpr uint64_t kTicksPerSecond = 12'500'000;
inline constexpr int kTimestampBits = 36;

inline constexpr int kMaxDevices = 16;

inline ze_device_handle_t DeviceHandle(uintptr_t number) {
  return reinterpret_cast<ze_device_handle_t>(number + 2);
}
inline int NumberOf(ze_device_handle_t device) {
  return static_cast<int>(reinterpret_cast<uintptr_t>(device) - 2);
}

struct Model {
  const char *architecture, *name;
  uint32_t cores, engines_in_core, shared_bytes, least_subgroup;
  bool doubles;
};

// As in Intel's driver, device memory serves its device in every context, though the specification
// promises only its own. That one must free it.
struct Context {
  int number;
  int Owner(ze_device_handle_t device) const { return number * kMaxDevices + NumberOf(device); }
};

struct EventPool {
  std::shared_ptr<Context> context;
  bool host_visible;
};

struct CommandList;

struct Event {
  std::shared_ptr<EventPool> pool;
  bool flushes_to_host;
  bool signalled = false;
  CommandList* pending = nullptr;  // The list that is to signal it.
};

struct Command {
  std::function<void()> run;  // Null for a barrier.
  std::shared_ptr<Event> signal;
  std::vector<const void*> touches;  // An address in each allocation that it uses.
};

struct CommandList {
  std::shared_ptr<Context> context;
  ze_device_handle_t device;
  uint32_t ordinal;
  std::deque<Command> commands;
};

struct Module {
  std::shared_ptr<Context> context;
  SpirvModule spirv;
  std::unique_ptr<HostProgram> program;
};

struct Kernel {
  std::shared_ptr<Module> module;
  std::string name;
  std::vector<std::optional<Argument>> arguments;
  std::array<size_t, 3> group_size = {};
};

struct State {
  State();

  const Model& model;
  const int devices;
  simulator::Memory memory{kInvalid, ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY};
  int contexts_made = 0;
  ze_context_handle_t default_context = nullptr;
  simulator::Handles<ze_context_handle_t, Context> contexts{kInvalid, "context"};
  simulator::Handles<ze_event_pool_handle_t, EventPool> pools{kInvalid, "event pool"};
  simulator::Handles<ze_event_handle_t, Event> events{kInvalid, "event"};
  simulator::Handles<ze_command_list_handle_t, CommandList> lists{kInvalid, "command list"};
  simulator::Handles<ze_module_handle_t, Module> modules{kInvalid, "module"};
  simulator::Handles<ze_module_build_log_handle_t, std::string> logs{kInvalid, "build log"};
  simulator::Handles<ze_kernel_handle_t, Kernel> kernels{kInvalid, "kernel"};
  bool lost = false;  // After a kernel's fault.
};

State& GetState();
inline std::mutex mutex;

// Entry<Function, "zeName"> is the entry point for `void Function(State&, ...)`, which may fail.
template <size_t N>
struct Name {
  constexpr Name(const char (&given)[N]) { std::copy_n(given, N, text); }  // NOLINT(*-explicit-*)
  char text[N];
};
template <auto kFunction, Name kName, typename... Arguments>
ze_result_t Entry(Arguments... arguments) {
  const std::lock_guard lock(mutex);
  return simulator::Guarded<ze_result_t>("Level Zero", kName.text, [&] {
    if (GetState().lost) throw Fault{ZE_RESULT_ERROR_DEVICE_LOST};
    kFunction(GetState(), arguments...);
  });
}
// Fills the entry of a table from the function that has the API's name without its "ze".
#define XF_ENTRY(group, name) table->pfn##name = Entry<group##name, "ze" #group #name>

// The validation layer of older loaders does not look at a struct's type.
template <typename Struct>
void CheckType(const Struct& given, ze_structure_type_t type) {
  if (given.stype != type) Fail(kInvalid, "stype is %#x, and must be %#x", given.stype, type);
}

// An object may be destroyed only when no other object, and no unfinished command, refers to it.
template <typename Table, typename Handle>
void Destroy(Table& table, Handle handle) {
  if (table.Share(handle).use_count() > 1) Fail(kInUse, "the object is still in use");
  table.Remove(handle);
}

}  // namespace crossfuse::zesim
