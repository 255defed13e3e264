#include "device.h"

#include <algorithm>
#include <bit>
#include <map>
#include <mutex>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "compiler.h"
#include "context.h"
#include "crossfuse/codegen/simt/plugin.h"
#include "matrix_units.h"

namespace crossfuse::level_zero {
namespace {

using absl::StrCat;

// A group is at most this many of the hardware's threads, each of which runs one sub-group.
constexpr uint32_t kMaxSubgroups = 64;

class Executable final : public simt::Executable {
 public:
  Executable(const Driver& ze, Context& context, plugin::LaunchGeometry geometry,
             absl::string_view variant, std::vector<ze_kernel_handle_t> handles)
      : simt::Executable(std::move(geometry), variant),
        ze_(ze),
        context_(context),
        handles_(std::move(handles)) {}

  absl::Status Launch(const xf_launch_args& given) const override {
    // A pointer must be in some allocation even if the kernel never uses it.
    xf_launch_args args = given;
    if (args.workspace.base == nullptr) args.workspace = {context_.faults()};
    const Values values = Arguments(args, reinterpret_cast<uint64_t>(context_.faults()));
    for (size_t i = 0; i < handles_.size(); ++i) {
      const Grid& grid = Grids(args)[i];
      if (grid.blocks == 0) continue;
      const ze_result_t result = context_.Append(
          args.stream, [&](ze_command_list_handle_t list) { return Start(i, grid, values, list); });
      if (result != ZE_RESULT_SUCCESS) return Error(result, Launching(i));
    }
    return simt::TakeFault(context_.faults());
  }

 private:
  ze_result_t Start(size_t kernel, const Grid& grid, const Values& values,
                    ze_command_list_handle_t list) const {
    ze_result_t result = ZE_RESULT_SUCCESS;
    for (uint32_t i = 0; result == ZE_RESULT_SUCCESS && i < values.size(); ++i) {
      result = ze_.zeKernelSetArgumentValue(handles_[kernel], i, parameters()[i].bytes, &values[i]);
    }
    if (result == ZE_RESULT_SUCCESS && kernels()[kernel].dynamic_shared_bytes != 0) {
      result = ze_.zeKernelSetArgumentValue(handles_[kernel], values.size(),
                                            std::max(grid.dynamic_shared_bytes, 16u), nullptr);
    }
    if (result != ZE_RESULT_SUCCESS) return result;
    const ze_group_count_t groups = {grid.blocks, 1, 1};
    return ze_.zeCommandListAppendLaunchKernel(list, handles_[kernel], &groups, nullptr, 0,
                                               nullptr);
  }

  const Driver& ze_;
  Context& context_;
  std::vector<ze_kernel_handle_t> handles_;
};

class LevelZeroDevice final : public plugin::Device {
 public:
  LevelZeroDevice(const Driver& ze, const Gpu& gpu, Target target)
      : ze_(ze), gpu_(gpu), target_(std::move(target)) {}

  ~LevelZeroDevice() override {
    if (context_ != nullptr) context_->Wait(nullptr).IgnoreError();
    for (const auto& [key, module] : modules_) {
      for (const auto& [name, kernel] : module.kernels) ze_.zeKernelDestroy(kernel);
      ze_.zeModuleDestroy(module.handle);
    }
  }

  absl::StatusOr<std::string> Query(absl::string_view key) override {
    const simt::DeviceProperties& p = target_.properties;
    if (key == XF_QUERY_NAME) return gpu_.properties.name;
    if (key == XF_QUERY_TARGET) {
      return StrCat(kPortable, ",units=", p.compute_units, ",shared=", p.shared_bytes,
                    ",subgroup=", p.subgroup_width, ",threads=", p.max_threads,
                    ",floats=", target_.float_bits, ",parameters=", target_.parameter_bytes,
                    p.matrix_units.empty() ? "" : ",xmx=1");
    }
    if (auto rows = simt::QueryContractions(key, target_.properties); rows.ok()) return rows;
    if (key == XF_QUERY_HOST_MEMORY) return "0";
    // Leaves half of the parameters' room to sizes and divisors.
    if (key == XF_QUERY_MAX_ARGUMENTS) return StrCat(target_.parameter_bytes / 16);
    if (uint64_t address = 0;
        absl::ConsumePrefix(&key, "reaches:") && absl::SimpleAtoi(key, &address)) {
      return Reaches(reinterpret_cast<const void*>(address));
    }
    return absl::NotFoundError(StrCat("the Level Zero plugin knows no key \"", key, "\""));
  }

  absl::StatusOr<void*> Alloc(int64_t size) override {
    XF_ASSIGN_OR_RETURN(Context* const context, GetContext());
    const size_t bytes = simt::AllocationBytes(size);
    // The usual limit is 4 GiB or less, whatever the GPU has.
    const ze_relaxed_allocation_limits_exp_desc_t relaxed = {
        .stype = ZE_STRUCTURE_TYPE_RELAXED_ALLOCATION_LIMITS_EXP_DESC,
        .flags = ZE_RELAXED_ALLOCATION_LIMITS_EXP_FLAG_MAX_SIZE};
    const ze_device_mem_alloc_desc_t description = {
        .stype = ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC,
        .pNext = bytes < gpu_.properties.maxMemAllocSize ? nullptr : &relaxed};
    void* base = nullptr;
    XF_RETURN_IF_ERROR(
        Check(ze_.zeMemAllocDevice(context->handle(), &description, bytes, 64, gpu_.device, &base),
              StrCat("allocating ", size, " bytes")));
    return base;
  }

  void Free(void* base) override { ze_.zeMemFree(context_->handle(), base); }

  absl::Status Copy(xf_copy_kind kind, xf_pointer to, xf_pointer from, int64_t size,
                    xf_stream stream) override {
    if (kind < XF_COPY_TO_DEVICE || kind > XF_COPY_ON_DEVICE) {
      return Invalid(kind, " is not a kind of copy");
    }
    if (size == 0) return absl::OkStatus();
    XF_ASSIGN_OR_RETURN(Context* const context, GetContext());
    const auto copy = [&](ze_command_list_handle_t list) {
      return ze_.zeCommandListAppendMemoryCopy(list, static_cast<char*>(to.base) + to.offset,
                                               static_cast<char*>(from.base) + from.offset, size,
                                               nullptr, 0, nullptr);
    };
    return Check(context->Append(stream, copy), "copying");
  }

  absl::StatusOr<std::unique_ptr<plugin::Executable>> Load(Kernel kernel, absl::string_view variant,
                                                           absl::string_view artifact) override {
    XF_ASSIGN_OR_RETURN(plugin::Artifact read, plugin::ReadArtifact(artifact, kernel));
    XF_ASSIGN_OR_RETURN(Context* const context, GetContext());
    std::vector<ze_kernel_handle_t> handles;
    const std::lock_guard lock(modules_mutex_);
    for (const plugin::DeviceKernel& device_kernel : read.geometry.kernels) {
      XF_ASSIGN_OR_RETURN(Module* const module,
                          LoadModule(read.binary, BuildFlags(kernel.numerics, read.binary)));
      XF_ASSIGN_OR_RETURN(handles.emplace_back(), LoadKernel(*module, device_kernel));
    }
    return std::make_unique<Executable>(ze_, *context, std::move(read.geometry), variant,
                                        std::move(handles));
  }

  absl::Status Synchronize(xf_stream stream) override {
    if (const std::lock_guard lock(context_mutex_); context_ == nullptr) return absl::OkStatus();
    XF_RETURN_IF_ERROR(context_->Wait(stream));
    return simt::TakeFault(context_->faults());
  }

  plugin::Streams* streams() override { return GetContext().value_or(nullptr); }

 private:
  struct Module {
    ze_module_handle_t handle = nullptr;
    std::map<std::string, ze_kernel_handle_t> kernels;
  };

  absl::StatusOr<Context*> GetContext() {
    const std::lock_guard lock(context_mutex_);
    if (context_ == nullptr) {
      XF_ASSIGN_OR_RETURN(context_, Context::Create(ze_, gpu_));
    }
    return context_.get();
  }

  // Whether memory that someone else allocated is this GPU's, as "1" or "0". The answer says
  // nothing of contexts: Intel's driver keeps one table for all, and lets a kernel use whatever is
  // in it.
  absl::StatusOr<std::string> Reaches(const void* address) {
    XF_ASSIGN_OR_RETURN(Context* const context, GetContext());
    ze_memory_allocation_properties_t memory = {ZE_STRUCTURE_TYPE_MEMORY_ALLOCATION_PROPERTIES};
    ze_device_handle_t owner = nullptr;
    XF_RETURN_IF_ERROR(
        Check(ze_.zeMemGetAllocProperties(context->handle(), address, &memory, &owner),
              "asking about an allocation"));
    return memory.type == ZE_MEMORY_TYPE_DEVICE && owner == gpu_.device ? "1" : "0";
  }

  // This is where the driver compiles SPIR-V to machine code.
  absl::StatusOr<Module*> LoadModule(absl::string_view spirv, const std::string& flags) {
    const std::string key = StrCat(flags, spirv);
    if (const auto known = modules_.find(key); known != modules_.end()) return &known->second;
    const ze_module_desc_t description = {
        .stype = ZE_STRUCTURE_TYPE_MODULE_DESC,
        .format = ZE_MODULE_FORMAT_IL_SPIRV,
        .inputSize = spirv.size(),
        .pInputModule = reinterpret_cast<const uint8_t*>(spirv.data()),
        .pBuildFlags = flags.c_str()};
    ze_module_handle_t module = nullptr;
    ze_module_build_log_handle_t log = nullptr;
    const ze_result_t result =
        ze_.zeModuleCreate(context_->handle(), gpu_.device, &description, &module, &log);
    std::string text;
    if (log != nullptr) {
      size_t size = 0;
      if (ze_.zeModuleBuildLogGetString(log, &size, nullptr) == ZE_RESULT_SUCCESS)
        text.resize(size);
      if (!text.empty()) ze_.zeModuleBuildLogGetString(log, &size, text.data());
      ze_.zeModuleBuildLogDestroy(log);
    }
    if (result == ZE_RESULT_SUCCESS) return &(modules_[key] = {module});
    const absl::Status error = Error(result, "building a kernel");
    return absl::Status(error.code(), StrCat(error.message(), "\n", text.c_str()));
  }

  absl::StatusOr<ze_kernel_handle_t> LoadKernel(Module& module,
                                                const plugin::DeviceKernel& kernel) {
    if (module.kernels.contains(kernel.name)) return module.kernels[kernel.name];
    const ze_kernel_desc_t description = {.stype = ZE_STRUCTURE_TYPE_KERNEL_DESC,
                                          .pKernelName = kernel.name.c_str()};
    ze_kernel_handle_t handle = nullptr;
    XF_RETURN_IF_ERROR(
        Check(ze_.zeKernelCreate(module.handle, &description, &handle), "finding " + kernel.name));
    const ze_result_t result = ze_.zeKernelSetGroupSize(handle, kernel.threads, 1, 1);
    if (result == ZE_RESULT_SUCCESS) return module.kernels[kernel.name] = handle;
    ze_.zeKernelDestroy(handle);
    return Error(result, StrCat("giving ", kernel.name, " groups of ", kernel.threads, " threads"));
  }

  const Driver& ze_;
  const Gpu& gpu_;
  const Target target_;
  std::mutex context_mutex_;
  std::unique_ptr<Context> context_;
  // Modules stay until the device closes, so that unloading need not wait for every stream.
  std::mutex modules_mutex_;
  std::map<std::string, Module> modules_;
};

// Of the extension ZE_intel_experimental_device_module_dp_properties, which only the headers of
// Intel's driver declare. A driver without it leaves the flags alone.
struct DotProductProperties {
  static constexpr uint32_t kHasXmx = 2;
  uint32_t stype = 0x00030013;
  void* next = nullptr;
  uint32_t flags = 0;
};

absl::StatusOr<Target> TargetOf(const Driver& ze, const Gpu& gpu) {
  ze_device_compute_properties_t compute = {ZE_STRUCTURE_TYPE_DEVICE_COMPUTE_PROPERTIES};
  DotProductProperties products;
  ze_device_module_properties_t module = {ZE_STRUCTURE_TYPE_DEVICE_MODULE_PROPERTIES, &products};
  XF_RETURN_IF_ERROR(
      Check(ze.zeDeviceGetComputeProperties(gpu.device, &compute), "reading limits"));
  XF_RETURN_IF_ERROR(
      Check(ze.zeDeviceGetModuleProperties(gpu.device, &module), "reading features"));
  const ze_device_properties_t& p = gpu.properties;
  if (module.spirvVersionSupported == 0) {
    return absl::UnavailableError(StrCat(p.name, " does not take SPIR-V"));
  }

  Target target = {.architecture = std::string(kPortable),
                   .float_bits = module.flags & ZE_DEVICE_MODULE_FLAG_FP64 ? 64 : 32,
                   .parameter_bytes = static_cast<int>(module.maxArgumentsSize)};
  target.properties.compute_units = std::max<int>(p.numSlices * p.numSubslicesPerSlice, 1);
  target.properties.shared_bytes = compute.maxSharedLocalMemory;
  // A sub-group's lanes share one thread's registers, so the narrowest gives each the most.
  const uint32_t subgroups = std::min(kMaxSubgroups, p.numEUsPerSubslice * p.numThreadsPerEU);
  for (const uint32_t width : {8, 16, 32}) {
    const uint32_t threads = std::bit_floor(
        std::min({width * subgroups, compute.maxTotalGroupSize, compute.maxGroupSizeX}));
    if (threads < simt::kBlockThreads ||
        std::count(compute.subGroupSizes, compute.subGroupSizes + compute.numSubGroupSizes,
                   width) == 0) {
      continue;
    }
    target.properties.subgroup_width = static_cast<int>(width);
    target.properties.max_threads = static_cast<int>(threads);
    const uint32_t narrowest =
        *std::min_element(compute.subGroupSizes, compute.subGroupSizes + compute.numSubGroupSizes);
    if ((products.flags & products.kHasXmx) && width == narrowest) {
      target.properties.matrix_units = MatrixUnits(target.properties.subgroup_width);
    }
    return target;
  }
  return absl::UnavailableError(StrCat(p.name, " has no size of sub-group that allows groups of ",
                                       simt::kBlockThreads, " threads"));
}

}  // namespace

absl::StatusOr<std::unique_ptr<plugin::Device>> OpenDevice(const Driver& ze, int index) {
  if (index < 0 || index >= ze.gpus.size()) return Invalid("there is no GPU ", index);
  XF_ASSIGN_OR_RETURN(Target target, TargetOf(ze, ze.gpus[index]));
  return std::make_unique<LevelZeroDevice>(ze, ze.gpus[index], std::move(target));
}

}  // namespace crossfuse::level_zero
