// Entry points for modules, functions and launches.

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "driver/capture.h"
#include "driver/profile.h"
#include "driver/settings.h"
#include "driver/state.h"
#include "machine/decoder.h"
#include "machine/warp.h"
#include "ptx/cubin.h"

namespace crossfuse::cudasim {
namespace {

void AllocateGlobals(const Syntax& syntax, Module& module) {
  Memory& memory = TheDriver().memory;
  for (const Variable& v : syntax.variables) {
    if (v.space != Space::kGlobal && v.space != Space::kConst) continue;
    const auto kind = v.space == Space::kConst ? Allocation::kConstant : Allocation::kVariable;
    const Allocation& allocation =
        memory.Allocate(kind, module.context->device, v.bytes, Memory::Contents::kZeros);
    module.globals[v.name] = allocation.address;
    char* next = allocation.host;
    for (const Operand& value : v.initializer) {
      uint64_t bits = LiteralBits(value, v.type);
      if (value.kind == Operand::kName && module.globals.contains(value.name)) {
        bits += module.globals[value.name];
      } else if (!value.is_literal()) {
        Fail(CUDA_ERROR_INVALID_PTX, "unknown initializer of %s", v.name);
      }
      std::memcpy(next, &bits, v.type.bytes());
      next += v.type.bytes();
    }
  }
}

void Release(const Module& module) {
  for (const auto& [name, address] : module.globals) TheDriver().memory.Free(address);
  for (const auto& [name, handle] : module.functions) {
    TheDriver().functions[handle].unloaded = true;
    TheDriver().functions.Remove(handle);
  }
}

CUmodule Load(const void* image) {
  Driver& driver = TheDriver();
  auto module = std::make_shared<Module>(Module{&CurrentContext()});
  RequireSafeFromCapture();
  Cubin cubin = ReadCubin(&Required(static_cast<const char*>(image)));
  module->ptx = std::move(cubin.ptx);
  const Syntax syntax = ParsePtx(module->ptx);
  const std::string target(syntax.target);
  if (syntax.version.starts_with("9.") && ChosenDriverVersion() < 13000) {
    Fail(CUDA_ERROR_INVALID_IMAGE, "the cubin is of CUDA 13, and the driver of CUDA 12");
  }
  if (!driver.model.Runs(target)) {
    Fail(CUDA_ERROR_NO_BINARY_FOR_GPU, "the cubin is for %s, and the device is sm_%d", target,
         driver.model.architecture);
  }
  try {
    AllocateGlobals(syntax, *module);
    for (const Function& function : syntax.functions) {
      if (!function.is_kernel) continue;
      const std::string name(function.name);
      LoadedFunction loaded{.context = module->context,
                            .kernel = DecodeKernel(module->ptx, syntax, function, module->globals),
                            .architecture = std::atoi(target.c_str() + 3),
                            .registers = cubin.resources[name].registers,
                            .stack_bytes = cubin.resources[name].stack_bytes,
                            .max_threads = function.max_threads,
                            .required_threads = function.required_threads,
                            .required_cluster = function.required_cluster};
      loaded.max_dynamic_shared_bytes = kDefaultSharedBytes - loaded.kernel.static_shared_bytes;
      module->functions[name] = driver.functions.Add(std::move(loaded));
    }
  } catch (const Fault&) {
    Release(*module);
    throw;
  }
  return driver.modules.AddShared(std::move(module));
}

LoadedFunction& FindFunction(CUfunction handle) {
  LoadedFunction& function = TheDriver().functions[handle];
  Usable(*function.context);
  return function;
}

int MaxThreads(const LoadedFunction& function) {
  const std::optional<Extent>& bound =
      function.required_threads ? function.required_threads : function.max_threads;
  return std::min<uint64_t>(DeviceModel::MaxThreads(function.registers),
                            bound ? Volume(*bound) : kMaxThreadsPerBlock);
}

int Occupancy(const LoadedFunction& function, int threads, size_t dynamic_shared_bytes) {
  if (dynamic_shared_bytes > function.max_dynamic_shared_bytes) return 0;
  return TheDriver().model.BlocksPerMultiprocessor(
      threads, function.registers, function.kernel.static_shared_bytes + dynamic_shared_bytes);
}

std::string Show(const Extent& e) { return StrFormat("(%u,%u,%u)", e[0], e[1], e[2]); }

void CheckLimits(const LoadedFunction& function, const Launch& launch) {
  const DeviceModel& model = TheDriver().model;
  const auto require = [&](bool holds, CUresult code, auto explain) {
    if (holds) return;
    Fail(code, "kernel %s, grid %s, block %s: %s", function.kernel.name, Show(launch.grid),
         Show(launch.block), explain());
  };
  for (int i = 0; i < 3; ++i) {
    require(launch.grid[i] >= 1 && launch.grid[i] <= kMaxGrid[i], CUDA_ERROR_INVALID_VALUE,
            [&] { return StrFormat("the grid's %c must be from 1 to %u", 'x' + i, kMaxGrid[i]); });
    require(launch.block[i] >= 1 && launch.block[i] <= kMaxBlock[i], CUDA_ERROR_INVALID_VALUE, [&] {
      return StrFormat("the block's %c must be from 1 to %u", 'x' + i, kMaxBlock[i]);
    });
    require(launch.cluster[i] >= 1 && launch.grid[i] % launch.cluster[i] == 0,
            CUDA_ERROR_INVALID_CLUSTER_SIZE,
            [&] { return "the cluster " + Show(launch.cluster) + " does not divide the grid"; });
  }
  const int threads = static_cast<int>(Volume(launch.block));
  require(threads <= kMaxThreadsPerBlock, CUDA_ERROR_INVALID_VALUE,
          [] { return "a block has at most 1024 threads"; });
  require(!function.max_threads || threads <= Volume(*function.max_threads),
          CUDA_ERROR_INVALID_VALUE,
          [&] { return "the block exceeds .maxntid " + Show(*function.max_threads); });
  require(function.required_threads.value_or(launch.block) == launch.block,
          CUDA_ERROR_INVALID_VALUE,
          [&] { return "the block differs from .reqntid " + Show(*function.required_threads); });
  require(threads <= DeviceModel::MaxThreads(function.registers),
          CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES,
          [&] { return StrFormat("too many threads, at %d registers each", function.registers); });
  require(launch.dynamic_shared_bytes <= function.max_dynamic_shared_bytes,
          CUDA_ERROR_INVALID_VALUE, [&] {
            return StrFormat("%u bytes of dynamic shared memory exceed the function's limit of %d",
                             launch.dynamic_shared_bytes, function.max_dynamic_shared_bytes);
          });
  const int largest_cluster = model.architecture < 90 ? 1 : function.allows_large_clusters ? 16 : 8;
  require(Volume(launch.cluster) <= largest_cluster, CUDA_ERROR_INVALID_CLUSTER_SIZE,
          [&] { return StrFormat("a cluster has at most %d blocks", largest_cluster); });
  require(function.required_cluster.value_or(launch.cluster) == launch.cluster,
          CUDA_ERROR_INVALID_CLUSTER_SIZE,
          [&] { return "the cluster must be " + Show(*function.required_cluster); });
  const int resident =
      Occupancy(function, threads, launch.dynamic_shared_bytes) * model.multiprocessors;
  require(!launch.cooperative || Volume(launch.grid) <= resident,
          CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE,
          [&] { return StrFormat("only %d blocks can be resident together", resident); });
}

std::vector<char> CopyParameters(const Kernel& kernel, void** parameters, void** extra) {
  const std::string& name = kernel.name;
  if (parameters != nullptr && extra != nullptr) {
    Fail(CUDA_ERROR_INVALID_VALUE, "kernel %s was given both kernelParams and extra", name);
  }
  std::vector<char> bytes(kernel.parameter_bytes, static_cast<char>(kPoison));
  if (parameters != nullptr) {
    for (const auto [offset, size] : kernel.parameters) {
      std::memcpy(&bytes[offset], &Required(static_cast<const char*>(*parameters++)), size);
    }
    return bytes;
  }
  const char* buffer = nullptr;
  size_t size = 0;
  for (; extra != nullptr && extra[0] != CU_LAUNCH_PARAM_END; extra += 2) {
    if (extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER) {
      buffer = static_cast<const char*>(extra[1]);
    } else if (extra[0] == CU_LAUNCH_PARAM_BUFFER_SIZE) {
      size = Required(static_cast<const size_t*>(extra[1]));
    } else {
      Fail(CUDA_ERROR_INVALID_VALUE, "kernel %s was given an unknown key in extra", name);
    }
  }
  if (size != bytes.size()) {
    Fail(size > bytes.size() ? CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES : CUDA_ERROR_INVALID_VALUE,
         "kernel %s has %zu bytes of parameters, but was given %zu", name, bytes.size(), size);
  }
  if (size != 0) std::memcpy(bytes.data(), &Required(buffer), size);
  return bytes;
}

void Run(const LoadedFunction& function, Launch launch, const Settings& settings) {
  if (function.unloaded) {
    Fail(CUDA_ERROR_LAUNCH_FAILED, "a graph launched kernel %s after its module was unloaded",
         function.kernel.name);
  }
  Driver& driver = TheDriver();
  launch.number = ++driver.launches;
  launch.previous_number = std::exchange(function.context->last_launch, launch.number);
  launch.sanitize = settings.sanitize;
  launch.seed = settings.seed == 0 ? 0 : static_cast<uint64_t>(settings.seed) << 32 | launch.number;
  if (settings.profile.empty()) return Execute(launch);

  Profiler profiler((static_cast<uint64_t>(driver.model.l2_mib) << 20) / 8);
  launch.profiler = &profiler;
  launch.sample = settings.sample;
  if (launch.sample != 0) launch.seed = settings.seed + 1u;  // Spread out, and the same each time.
  Execute(launch);
  AppendProfile(settings.profile, function, launch,
                Occupancy(function, Volume(launch.block), launch.dynamic_shared_bytes),
                profiler.Total(Volume(launch.grid)));
}

Launch Configure(const CUlaunchConfig& config, const LoadedFunction& function) {
  const Driver& driver = TheDriver();
  Launch launch{.kernel = &function.kernel,
                .memory = &driver.memory,
                .device = function.context->device,
                .multiprocessors = driver.model.multiprocessors,
                .grid = {config.gridDimX, config.gridDimY, config.gridDimZ},
                .block = {config.blockDimX, config.blockDimY, config.blockDimZ},
                .cluster = function.required_cluster.value_or(Extent{1, 1, 1}),
                .dynamic_shared_bytes = config.sharedMemBytes};
  for (unsigned i = 0; i < config.numAttrs; ++i) {
    const CUlaunchAttribute& attribute = (&Required(config.attrs))[i];
    const CUlaunchAttributeValue& value = attribute.value;
    switch (attribute.id) {
      case CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION:
        launch.cluster = {value.clusterDim.x, value.clusterDim.y, value.clusterDim.z};
        break;
      case CU_LAUNCH_ATTRIBUTE_COOPERATIVE: launch.cooperative = value.cooperative != 0; break;
      case CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION:
        launch.starts_early = value.programmaticStreamSerializationAllowed != 0;
        if (launch.starts_early && driver.model.architecture < 90) {
          Fail(CUDA_ERROR_NOT_SUPPORTED, "programmatic dependent launch begins with sm_90");
        }
        break;
      // These affect only speed.
      case CU_LAUNCH_ATTRIBUTE_IGNORE:
      case CU_LAUNCH_ATTRIBUTE_PRIORITY:
      case CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW:
      case CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE: break;
      default: Fail(CUDA_ERROR_NOT_SUPPORTED, "launch attribute %d is not simulated", attribute.id);
    }
  }
  CheckLimits(function, launch);
  return launch;
}

void EnqueueLaunch(const CUlaunchConfig& config, CUfunction handle, void** parameters,
                   void** extra) {
  Driver& driver = TheDriver();
  const Context& context = CurrentContext();
  const std::shared_ptr<LoadedFunction>& function = driver.functions.Share(handle);
  const std::shared_ptr<Stream> stream = FindStream(config.hStream);
  if (function->context != &context || stream->context != &context) {
    Fail(CUDA_ERROR_INVALID_HANDLE,
         "kernel %s is of device %d and the stream of device %d, but the context is of device %d",
         function->kernel.name, function->context->device, stream->context->device, context.device);
  }
  Launch launch = Configure(config, *function);
  launch.parameters = CopyParameters(function->kernel, parameters, extra);
  Enqueue(stream, [function, launch = std::move(launch), settings = ReadSettings()] {
    Run(*function, launch, settings);
  });
}

int FunctionAttribute(const LoadedFunction& function, CUfunction_attribute attribute) {
  switch (attribute) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return MaxThreads(function);
    case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: return function.kernel.static_shared_bytes;
    case CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES: return function.stack_bytes;
    case CU_FUNC_ATTRIBUTE_NUM_REGS: return function.registers;
    case CU_FUNC_ATTRIBUTE_PTX_VERSION:
    case CU_FUNC_ATTRIBUTE_BINARY_VERSION: return function.architecture;
    case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: return function.max_dynamic_shared_bytes;
    case CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT: return function.preferred_carveout;
    case CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED: return function.allows_large_clusters;
    case CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH:
    case CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT:
    case CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH:
      return function.required_cluster.value_or(
          Extent{})[attribute - CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH];
    default: Fail(CUDA_ERROR_NOT_SUPPORTED, "function attribute %d is not simulated", attribute);
  }
}

}  // namespace

GraphWork KernelWork(const CUDA_KERNEL_NODE_PARAMS& node, Context*& context) {
  if (node.func == nullptr) Fail(CUDA_ERROR_NOT_SUPPORTED, "a node's CUkernel is not simulated");
  const std::shared_ptr<LoadedFunction>& function = TheDriver().functions.Share(node.func);
  context = &Usable(*function->context);
  Launch launch = Configure({node.gridDimX, node.gridDimY, node.gridDimZ, node.blockDimX,
                             node.blockDimY, node.blockDimZ, node.sharedMemBytes},
                            *function);
  launch.parameters = CopyParameters(function->kernel, node.kernelParams, node.extra);
  return [function, launch = std::move(launch), settings = ReadSettings()](bool starts_early) {
    Launch own = launch;
    own.starts_early = starts_early;
    Run(*function, std::move(own), settings);
  };
}

extern "C" {

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return Call(__func__, [&] {
    CUmodule& result = Required(module);
    result = Load(image);
  });
}

// The options are for compiling PTX, and mean nothing for a cubin.
CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned, CUjit_option*, void**) {
  return cuModuleLoadData(module, image);
}

CUresult cuModuleUnload(CUmodule handle) {
  return Call(__func__, [&] {
    const Module& module = TheDriver().modules[handle];
    CurrentContext();
    RequireSafeFromCapture();
    WaitFor(*module.context);
    Release(module);
    TheDriver().modules.Remove(handle);
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule handle, const char* name) {
  return Call(__func__, [&] {
    const Module& module = TheDriver().modules[handle];
    Usable(*module.context);
    const auto found = module.functions.find(&Required(name));
    if (found == module.functions.end()) Fail(CUDA_ERROR_NOT_FOUND, "there is no kernel %s", name);
    Required(function) = found->second;
  });
}

CUresult cuModuleGetGlobal(CUdeviceptr* address, size_t* bytes, CUmodule handle, const char* name) {
  return Call(__func__, [&] {
    const Module& module = TheDriver().modules[handle];
    const auto found = module.globals.find(&Required(name));
    if (found == module.globals.end()) Fail(CUDA_ERROR_NOT_FOUND, "there is no variable %s", name);
    const Allocation& allocation = Required(TheDriver().memory.Find(found->second));
    if (address != nullptr) *address = allocation.address;
    if (bytes != nullptr) *bytes = allocation.size;
  });
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction handle) {
  return Call(__func__,
              [&] { Required(value) = FunctionAttribute(FindFunction(handle), attribute); });
}

CUresult cuFuncSetAttribute(CUfunction handle, CUfunction_attribute attribute, int value) {
  return Call(__func__, [&] {
    LoadedFunction& function = FindFunction(handle);
    const auto within = [&](int low, int high) {
      if (value >= low && value <= high) return value;
      Fail(CUDA_ERROR_INVALID_VALUE, "attribute %d of kernel %s must be from %d to %d, not %d",
           attribute, function.kernel.name, low, high, value);
    };
    if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
      function.max_dynamic_shared_bytes =
          within(0, TheDriver().model.max_shared_bytes() - function.kernel.static_shared_bytes);
    } else if (attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) {
      function.preferred_carveout = within(-1, 100);
    } else if (attribute == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED) {
      function.allows_large_clusters = within(0, 1);
    } else {
      Fail(CUDA_ERROR_INVALID_VALUE, "function attribute %d cannot be set", attribute);
    }
  });
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction handle, int threads,
                                                     size_t dynamic_shared_bytes) {
  return Call(__func__, [&] {
    if (threads <= 0) Fail(CUDA_ERROR_INVALID_VALUE, "the block size is %d", threads);
    Required(blocks) = Occupancy(FindFunction(handle), threads, dynamic_shared_bytes);
  });
}

// A cluster lies within one group of multiprocessors, and a group has about 16.
CUresult cuOccupancyMaxActiveClusters(int* clusters, CUfunction handle,
                                      const CUlaunchConfig* config) {
  return Call(__func__, [&] {
    const LoadedFunction& function = FindFunction(handle);
    const Launch launch = Configure(Required(config), function);
    const int group = std::min(launch.multiprocessors, 16);
    const int blocks = Occupancy(function, Volume(launch.block), launch.dynamic_shared_bytes);
    Required(clusters) = launch.multiprocessors / group * (group * blocks / Volume(launch.cluster));
  });
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters,
                          void** extra) {
  if (IsIdle()) return CUDA_SUCCESS;
  return Call(__func__, [&] { EnqueueLaunch(Required(config), function, parameters, extra); });
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** parameters, void** extra) {
  if (IsIdle()) return CUDA_SUCCESS;
  return Call(__func__, [&] {
    EnqueueLaunch({grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, stream},
                  function, parameters, extra);
  });
}

CUresult cuLaunchCooperativeKernel(CUfunction function, unsigned grid_x, unsigned grid_y,
                                   unsigned grid_z, unsigned block_x, unsigned block_y,
                                   unsigned block_z, unsigned shared_bytes, CUstream stream,
                                   void** parameters) {
  return Call(__func__, [&] {
    CUlaunchAttribute cooperative{.id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE};
    cooperative.value.cooperative = 1;
    EnqueueLaunch(
        {grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, stream, &cooperative, 1},
        function, parameters, nullptr);
  });
}

}  // extern "C"
}  // namespace crossfuse::cudasim
