#include "runtime/prepared_launch.h"

#include <algorithm>
#include <cstring>

#include "crossfuse/device_api/status.h"
#include "runtime/abi_call.h"
#include "runtime/fault_monitor.h"
#include "runtime/memory_pool.h"

namespace crossfuse {
namespace {

absl::Status CallPlugin(const PreparedLaunch& launch, const LaunchOperands& operands) {
  const xf_launch_args args = launch.Args(operands);
  const Device& device = *launch.info.device;
  return CallAbi(device.id(), device.plugin().table().launch, device.handle(),
                 launch.executable.get(), &args);
}

absl::StatusOr<Executable> LoadMatmul(Device& device, const LaunchRequest& request) {
  const auto* library =
      FindExtension<xf_library_extension>(device.plugin().table(), XF_EXTENSION_LIBRARY);
  if (!library) return absl::UnimplementedError(absl::StrCat(device.id(), " has no library"));
  const std::vector<Tensor>& matrices = request.launch->matrices;
  const auto describe = [&](int i) {
    const Tensor& matrix = matrices[i];
    const int64_t bits = matrix.offset * ByteSize(matrix.dtype) | request.alignments[i];
    return xf_matrix{static_cast<int32_t>(matrix.dtype), static_cast<int32_t>(bits & -bits),
                     matrix.strides[0], matrix.strides[1], matrix.strides[2]};
  };
  const xf_matmul_args args = {.struct_size = sizeof(args),
                               .fast = std::get<LibraryMatmul>(request.launch->launch->work).fast,
                               .batch = matrices[0].sizes[0],
                               .m = matrices[0].sizes[1],
                               .n = matrices[1].sizes[2],
                               .k = matrices[0].sizes[2],
                               .a = describe(0),
                               .b = describe(1),
                               .c = describe(2)};
  xf_executable* loaded = nullptr;
  XF_RETURN_IF_ERROR(CallAbi(device.id(), library->load_matmul, device.handle(), &args, &loaded));
  return Own(device, loaded);
}

absl::StatusOr<std::string> SelectVariant(const Device& device, const LaunchRequest& request) {
  const GeneratedKernel* kernel = request.launch->launch->kernel();
  if (!kernel) return "";
  const uint32_t needed = RequiredVersion(kernel->description);
  if (const uint32_t known = device.capabilities().kernel_version; needed > known) {
    return absl::UnimplementedError(absl::StrCat(device.id(), " reads version ", known,
                                                 " of the kernel format, and not ", needed));
  }
  if (request.variant) return *request.variant;
  return device.plugin().Select(device.target(), kernel->bytes, request.launch->symbols,
                                request.alignments);
}

// The key to compile for that variant.
absl::StatusOr<std::string> FormOf(const Device& device, const LaunchRequest& request,
                                   const std::string& variant) {
  if (!request.launch->in_graph_form) return variant;
  const auto* replay =
      FindExtension<xf_replay_extension>(device.plugin().table(), XF_EXTENSION_REPLAY);
  std::string form;
  const StringSink sink(form);
  XF_RETURN_IF_ERROR(CallAbi(device.id(), replay->variant, device.handle(), Bytes(variant), &sink));
  return form;
}

absl::StatusOr<PreparedLaunch> Prepare(Device& device, const LaunchRequest& request,
                                       std::string variant, absl::StatusOr<Executable> executable) {
  PreparedLaunch made{.alignments = request.alignments,
                      .variant = std::move(variant),
                      .info = request.launch->info};
  XF_ASSIGN_OR_RETURN(made.executable, std::move(executable));
  std::string record;
  const StringSink sink(record);
  xf_prepare_args args{sizeof(args), request.launch->symbols.data(), &sink, 0, 1};
  XF_RETURN_IF_ERROR(CallAbi(device.id(), device.plugin().table().prepare, device.handle(),
                             made.executable.get(), &args));
  made.record.resize(record.size() / sizeof(PreparedLaunch::Block) + 1);
  std::memcpy(made.record.data(), record.data(), record.size());
  made.record_size = record.size();
  made.workspace_size = args.workspace_size;
  made.info.device = &device;
  made.info.device_kernels = args.device_kernels;
  return made;
}

}  // namespace

int32_t SkewOf(xf_pointer address, const Device* device) {
  uintptr_t start = reinterpret_cast<uintptr_t>(address.base) % kFullAlignment;
  if (start != 0 && device && device->pool().IsHandle(address.base)) start = 0;
  return static_cast<int32_t>((start + address.offset) % kFullAlignment);
}

int32_t AlignmentOf(xf_pointer address, DType dtype, const Device* device) {
  const int32_t bits = SkewOf(address, device) | kFullAlignment;
  const int32_t alignment = bits & -bits;
  return alignment >= 16 ? alignment : std::min(alignment, ByteSize(dtype));
}

int32_t AlignmentOf(const Tensor& tensor) {
  return AlignmentOf({tensor.base, tensor.offset}, tensor.dtype, tensor.device);
}

absl::Status InKernel(const absl::Status& status, absl::string_view name) {
  if (status.ok()) return status;
  return absl::Status(status.code(), absl::StrCat(status.message(), " (in kernel ", name, ")"));
}

xf_launch_args PreparedLaunch::Args(const LaunchOperands& operands) const {
  return {sizeof(xf_launch_args),  {record.data(), record_size}, operands.buffers.data(),
          operands.scalars.data(), operands.workspace,           operands.stream,
          operands.checks,         operands.run_input_bytes};
}

absl::Status PreparedLaunch::Run(const LaunchOperands& operands) const {
  if (!info.device->faults().has_one_flag()) return CallPlugin(*this, operands);
  return info.device->faults().Launch([&] { return CallPlugin(*this, operands); });
}

absl::Status PreparedLaunch::RunAlone(const LaunchOperands& operands) const {
  return info.device->faults().LaunchAlone([&] { return CallPlugin(*this, operands); },
                                           operands.stream);
}

std::vector<absl::StatusOr<PreparedLaunch>> PrepareLaunches(
    Device& device, absl::Span<const LaunchRequest> requests) {
  std::vector<absl::StatusOr<std::string>> variants;
  std::vector<KernelVariant> wanted;
  for (const LaunchRequest& request : requests) {
    variants.push_back(SelectVariant(device, request));
    const GeneratedKernel* kernel = request.launch->launch->kernel();
    if (!kernel || !variants.back().ok()) continue;
    if (absl::StatusOr<std::string> form = FormOf(device, request, *variants.back()); form.ok()) {
      wanted.push_back({kernel->bytes, *std::move(form)});
    } else {
      variants.back() = form.status();
    }
  }
  std::vector<absl::StatusOr<Executable>> executables = GetExecutables(device, wanted);
  std::vector<absl::StatusOr<PreparedLaunch>> prepared;
  for (size_t i = 0, next = 0; i < requests.size(); ++i) {
    const bool generated = requests[i].launch->launch->kernel();
    prepared.push_back(!variants[i].ok() ? variants[i].status()
                                         : Prepare(device, requests[i], *std::move(variants[i]),
                                                   generated ? std::move(executables[next++])
                                                             : LoadMatmul(device, requests[i])));
  }
  return prepared;
}

}  // namespace crossfuse
