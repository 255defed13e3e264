// The entry points for modules, kernels, events and immediate command lists.
#include <chrono>
#include <cstring>
#include <ranges>
#include <string_view>

#include "crossfuse/simulator/stream.h"
#include "state.h"

namespace crossfuse::zesim {
namespace {

constexpr int kUnsupported = ZE_RESULT_ERROR_UNSUPPORTED_FEATURE;

void Build(const State& s, const ze_module_desc_t& description, Module& module) {
  constexpr int kFailure = ZE_RESULT_ERROR_MODULE_BUILD_FAILURE;
  if (description.format != ZE_MODULE_FORMAT_IL_SPIRV)
    Fail(kUnsupported, "only SPIR-V is simulated");
  std::vector<uint32_t> words(description.inputSize / 4);
  std::memcpy(words.data(), description.pInputModule, words.size() * 4);
  module.spirv = ReadSpirv(words);
  if (module.spirv.uses_doubles && !s.model.doubles) Fail(kFailure, "the device has no doubles");
  for (const auto& [name, kernel] : module.spirv.kernels) {
    const uint32_t size = kernel.subgroup_size;
    if (size != 0 && (size < s.model.least_subgroup || size > 32)) {
      Fail(kFailure, "%s needs sub-groups of %u", name, size);
    }
    if (module.spirv.uses_xmx && size != s.model.least_subgroup) {
      Fail(kFailure, "XMX needs sub-groups of %u, and %s has %u", s.model.least_subgroup, name,
           size);
    }
    size_t bytes = 0;
    for (const Parameter& parameter : kernel.parameters) bytes += parameter.size;
    if (bytes > kMaxParameterBytes) Fail(kFailure, "%s has too many parameters", name);
  }
  const std::string_view flags = description.pBuildFlags != nullptr ? description.pBuildFlags : "";
  const bool rounds = flags.find("-ze-fp32-correctly-rounded-divide-sqrt") != flags.npos;
  module.program =
      std::make_unique<HostProgram>(words, rounds ? "-cl-fp32-correctly-rounded-divide-sqrt" : "",
                                    module.spirv.uses_xmx ? s.model.least_subgroup : 0);
}

void ModuleCreate(State& s, ze_context_handle_t context, ze_device_handle_t,
                  const ze_module_desc_t* description, ze_module_handle_t* handle,
                  ze_module_build_log_handle_t* log) {
  CheckType(*description, ZE_STRUCTURE_TYPE_MODULE_DESC);
  Module module = {s.contexts.Share(context)};
  if (log != nullptr) *log = s.logs.Add("");
  try {
    Build(s, *description, module);
  } catch (const Fault& fault) {
    if (log != nullptr) s.logs[*log] = fault.message;
    throw;
  }
  *handle = s.modules.Add(std::move(module));
}

void ModuleDestroy(State& s, ze_module_handle_t module) { Destroy(s.modules, module); }

void ModuleBuildLogGetString(State& s, ze_module_build_log_handle_t log, size_t* size, char* text) {
  if (text != nullptr) std::snprintf(text, *size, "%s", s.logs[log].c_str());
  *size = s.logs[log].size() + 1;
}

void ModuleBuildLogDestroy(State& s, ze_module_build_log_handle_t log) { Destroy(s.logs, log); }

const EntryPoint& EntryOf(const Kernel& kernel) {
  return kernel.module->spirv.kernels.at(kernel.name);
}

void KernelCreate(State& s, ze_module_handle_t module, const ze_kernel_desc_t* description,
                  ze_kernel_handle_t* handle) {
  CheckType(*description, ZE_STRUCTURE_TYPE_KERNEL_DESC);
  Kernel kernel = {s.modules.Share(module), description->pKernelName};
  if (!kernel.module->spirv.kernels.contains(kernel.name)) {
    Fail(ZE_RESULT_ERROR_INVALID_KERNEL_NAME, "the module has no kernel %s", kernel.name);
  }
  kernel.arguments.resize(EntryOf(kernel).parameters.size());
  *handle = s.kernels.Add(std::move(kernel));
}

void KernelDestroy(State& s, ze_kernel_handle_t kernel) { Destroy(s.kernels, kernel); }

void KernelSetGroupSize(State& s, ze_kernel_handle_t handle, uint32_t x, uint32_t y, uint32_t z) {
  const EntryPoint& entry = EntryOf(s.kernels[handle]);
  const uint64_t threads = uint64_t{x} * y * z;
  const uint32_t most =
      std::min(kMaxGroupSize, 64 * (entry.subgroup_size ? entry.subgroup_size : 32));
  if (threads == 0 || threads > most ||
      (!entry.group_size.empty() && entry.group_size != std::vector{x, y, z})) {
    Fail(ZE_RESULT_ERROR_INVALID_GROUP_SIZE_DIMENSION, "%s cannot have groups of (%u,%u,%u)",
         s.kernels[handle].name, x, y, z);
  }
  s.kernels[handle].group_size = {x, y, z};
}

void KernelSetArgumentValue(State& s, ze_kernel_handle_t handle, uint32_t index, size_t size,
                            const void* value) {
  Kernel& kernel = s.kernels[handle];
  if (index >= kernel.arguments.size()) {
    Fail(ZE_RESULT_ERROR_INVALID_KERNEL_ARGUMENT_INDEX, "%s has no argument %u", kernel.name,
         index);
  }
  const Parameter& parameter = EntryOf(kernel).parameters[index];
  if (parameter.kind == Parameter::kLocalPointer
          ? value != nullptr || size == 0 || size > s.model.shared_bytes
          : size != parameter.size) {
    Fail(ZE_RESULT_ERROR_INVALID_KERNEL_ARGUMENT_SIZE,
         "argument %u of %s cannot be these %zu bytes", index, kernel.name, size);
  }
  kernel.arguments[index] = {parameter.kind, size, 0};
  if (value != nullptr) std::memcpy(&kernel.arguments[index]->bits, value, size);
}

// Runs the commands up to the next barrier. They may overlap, so the last is run first.
void Advance(State& s, CommandList& list) {
  const auto barrier = std::ranges::find_if(list.commands, [](const Command& c) { return !c.run; });
  const auto end = barrier == list.commands.begin() ? barrier + 1 : barrier;
  s.lost = true;  // Unless no command throws.
  for (const Command& command :
       std::ranges::subrange(list.commands.begin(), end) | std::views::reverse) {
    if (command.run) command.run();
    if (!command.signal) continue;
    command.signal->signalled = true;
    command.signal->pending = nullptr;
  }
  s.lost = false;
  list.commands.erase(list.commands.begin(), end);
}

void EventPoolCreate(State& s, ze_context_handle_t context, const ze_event_pool_desc_t* description,
                     uint32_t, ze_device_handle_t*, ze_event_pool_handle_t* pool) {
  CheckType(*description, ZE_STRUCTURE_TYPE_EVENT_POOL_DESC);
  *pool = s.pools.Add(
      {s.contexts.Share(context), (description->flags & ZE_EVENT_POOL_FLAG_HOST_VISIBLE) != 0});
}

void EventPoolDestroy(State& s, ze_event_pool_handle_t pool) { Destroy(s.pools, pool); }

void EventCreate(State& s, ze_event_pool_handle_t pool, const ze_event_desc_t* description,
                 ze_event_handle_t* event) {
  CheckType(*description, ZE_STRUCTURE_TYPE_EVENT_DESC);
  *event =
      s.events.Add({s.pools.Share(pool), (description->signal & ZE_EVENT_SCOPE_FLAG_HOST) != 0});
}

void EventDestroy(State& s, ze_event_handle_t event) { Destroy(s.events, event); }

// This is the only call that runs work, and it runs no more than it must.
void EventHostSynchronize(State& s, ze_event_handle_t handle, uint64_t timeout) {
  const Event& event = s.events[handle];
  if (!event.pool->host_visible || !event.flushes_to_host) {
    Fail(kInvalid, "the event, or what was written before it, is not visible to the host");
  }
  if (event.signalled) return;
  if (timeout != UINT64_MAX && (timeout == 0 || !event.pending)) throw Fault{ZE_RESULT_NOT_READY};
  if (!event.pending) Fail(kInvalid, "nothing is to signal the event, so the wait would never end");
  while (event.pending) Advance(s, *event.pending);
}

void EventHostReset(State& s, ze_event_handle_t event) {
  if (s.events[event].pending) Fail(kInUse, "a command that has not ended signals the event");
  s.events[event].signalled = false;
}

void CommandListCreateImmediate(State& s, ze_context_handle_t context, ze_device_handle_t device,
                                const ze_command_queue_desc_t* description,
                                ze_command_list_handle_t* list) {
  CheckType(*description, ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC);
  if (description->mode != ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS) {
    Fail(kUnsupported, "only asynchronous lists are simulated");
  }
  *list = s.lists.Add({s.contexts.Share(context), device, description->ordinal});
}

void CommandListDestroy(State& s, ze_command_list_handle_t list) {
  if (!s.lists[list].commands.empty()) Fail(kInUse, "the list has commands that have not ended");
  Destroy(s.lists, list);
}

void Append(State& s, CommandList& list, Command command, ze_event_handle_t signal,
            uint32_t waits) {
  if (waits != 0) Fail(kUnsupported, "commands that wait for events are not simulated");
  if (signal != nullptr) {
    command.signal = s.events.Share(signal);
    Event& event = *command.signal;
    if (event.pool->context != list.context) Fail(kInvalid, "the event is of another context");
    if (event.signalled || event.pending) Fail(kInvalid, "the event is used again without a reset");
    event.pending = &list;
  }
  list.commands.push_back(std::move(command));
  while (list.commands.size() > simulator::kMaxQueued) Advance(s, list);
}

// Only a copy may use ordinary host memory.
void CheckMemory(const State& s, const CommandList& list, const void* address, size_t size,
                 bool may_be_ordinary) {
  const Allocation* found = s.memory.Find(address);
  if (found == nullptr
          ? may_be_ordinary
          : found->Holds(address, size) &&
                (!found->on_device() || found->owner % kMaxDevices == NumberOf(list.device))) {
    return;
  }
  Fail(kInvalid, "the %zu bytes at %s are not in an allocation of this device", size,
       s.memory.Describe(address));
}

void CommandListAppendBarrier(State& s, ze_command_list_handle_t list, ze_event_handle_t signal,
                              uint32_t waits, ze_event_handle_t*) {
  Append(s, s.lists[list], {}, signal, waits);
}

void CommandListAppendMemoryCopy(State& s, ze_command_list_handle_t list, void* to,
                                 const void* from, size_t size, ze_event_handle_t signal,
                                 uint32_t waits, ze_event_handle_t*) {
  CheckMemory(s, s.lists[list], to, size, /*may_be_ordinary=*/true);
  CheckMemory(s, s.lists[list], from, size, /*may_be_ordinary=*/true);
  Append(s, s.lists[list], {.run = [=] { std::memmove(to, from, size); }, .touches = {to, from}},
         signal, waits);
}

void CommandListAppendWriteGlobalTimestamp(State& s, ze_command_list_handle_t list, uint64_t* to,
                                           ze_event_handle_t signal, uint32_t waits,
                                           ze_event_handle_t*) {
  CheckMemory(s, s.lists[list], to, sizeof(*to), /*may_be_ordinary=*/false);
  const auto write = [to] {
    using Ticks = std::chrono::duration<uint64_t, std::ratio<1, kTicksPerSecond>>;
    const auto now = std::chrono::steady_clock::now().time_since_epoch();
    *to = std::chrono::duration_cast<Ticks>(now).count() % (uint64_t{1} << kTimestampBits);
  };
  Append(s, s.lists[list], {.run = write, .touches = {to}}, signal, waits);
}

void CommandListAppendLaunchKernel(State& s, ze_command_list_handle_t list_handle,
                                   ze_kernel_handle_t handle, const ze_group_count_t* count,
                                   ze_event_handle_t signal, uint32_t waits, ze_event_handle_t*) {
  CommandList& list = s.lists[list_handle];
  const std::shared_ptr<Kernel> kernel = s.kernels.Share(handle);
  const std::string& name = kernel->name;
  const std::array<size_t, 3> groups = {count->groupCountX, count->groupCountY, count->groupCountZ};
  if (list.ordinal != kComputeOrdinal) Fail(kInvalid, "the list's engine cannot run kernels");
  if (kernel->module->context != list.context) Fail(kInvalid, "%s is of another context", name);
  if (kernel->group_size[0] == 0) Fail(kInvalid, "%s has no group size", name);
  if (std::ranges::count(groups, 0) != 0) Fail(kInvalid, "%s has no groups", name);

  Command command;
  std::vector<Argument> arguments;
  for (const std::optional<Argument>& argument : kernel->arguments) {
    if (!argument) Fail(kInvalid, "argument %zu of %s is not set", arguments.size(), name);
    arguments.push_back(*argument);
    if (argument->kind != Parameter::kGlobalPointer || argument->bits == 0) continue;
    command.touches.push_back(reinterpret_cast<const void*>(argument->bits));
    CheckMemory(s, list, command.touches.back(), 1, /*may_be_ordinary=*/false);
  }
  command.run = [&s, kernel, arguments, groups, size = kernel->group_size] {
    kernel->module->program->Run(kernel->name, arguments, groups, size);
    if (const Allocation* overrun = s.memory.FindOverrun()) {
      Fail(ZE_RESULT_ERROR_DEVICE_LOST, "%s wrote outside an allocation of %zu bytes", kernel->name,
           overrun->size);
    }
  };
  Append(s, list, std::move(command), signal, waits);
}

}  // namespace

extern "C" {

ze_result_t zeGetModuleProcAddrTable(ze_api_version_t, ze_module_dditable_t* table) {
  XF_ENTRY(Module, Create);
  XF_ENTRY(Module, Destroy);
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeGetModuleBuildLogProcAddrTable(ze_api_version_t,
                                             ze_module_build_log_dditable_t* table) {
  XF_ENTRY(ModuleBuildLog, GetString);
  XF_ENTRY(ModuleBuildLog, Destroy);
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeGetKernelProcAddrTable(ze_api_version_t, ze_kernel_dditable_t* table) {
  XF_ENTRY(Kernel, Create);
  XF_ENTRY(Kernel, Destroy);
  XF_ENTRY(Kernel, SetGroupSize);
  XF_ENTRY(Kernel, SetArgumentValue);
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeGetEventPoolProcAddrTable(ze_api_version_t, ze_event_pool_dditable_t* table) {
  XF_ENTRY(EventPool, Create);
  XF_ENTRY(EventPool, Destroy);
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeGetEventProcAddrTable(ze_api_version_t, ze_event_dditable_t* table) {
  XF_ENTRY(Event, Create);
  XF_ENTRY(Event, Destroy);
  XF_ENTRY(Event, HostSynchronize);
  XF_ENTRY(Event, HostReset);
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeGetCommandListProcAddrTable(ze_api_version_t, ze_command_list_dditable_t* table) {
  XF_ENTRY(CommandList, CreateImmediate);
  XF_ENTRY(CommandList, Destroy);
  XF_ENTRY(CommandList, AppendBarrier);
  XF_ENTRY(CommandList, AppendMemoryCopy);
  XF_ENTRY(CommandList, AppendWriteGlobalTimestamp);
  XF_ENTRY(CommandList, AppendLaunchKernel);
  return ZE_RESULT_SUCCESS;
}

}  // extern "C"

}  // namespace crossfuse::zesim
