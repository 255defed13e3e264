#include "runtime/library.h"

#include "crossfuse/device_api/status.h"

namespace crossfuse {

absl::StatusOr<Executable> LoadMatmul(Device& device, absl::Span<const Tensor> matrices,
                                      const Alignments& alignments, const Numerics& numerics) {
  const auto* library =
      FindExtension<xf_library_extension>(device.plugin().table(), XF_EXTENSION_LIBRARY);
  if (!library) return absl::UnimplementedError(absl::StrCat(device.id(), " has no library"));
  const Sizes& sizes = matrices[0].sizes;
  const int64_t m = sizes[1], n = matrices[1].sizes[2];
  const auto describe = [&](int i, const Sizes& strides) {
    const int64_t bits = matrices[i].offset * ByteSize(matrices[i].dtype) | alignments[i];
    return xf_matrix{static_cast<int32_t>(matrices[i].dtype), static_cast<int32_t>(bits & -bits),
                     strides[0], strides[1], strides[2]};
  };
  const xf_matmul_args args = {.struct_size = sizeof(args),
                               .fast = numerics.fast,
                               .batch = sizes[0],
                               .m = m,
                               .n = n,
                               .k = sizes[2],
                               .a = describe(0, matrices[0].strides),
                               .b = describe(1, matrices[1].strides),
                               .c = describe(2, {m * n, n, 1})};
  xf_executable* loaded = nullptr;
  XF_RETURN_IF_ERROR(CallAbi(device.id(), library->load_matmul, device.handle(), &args, &loaded));
  return Own(device, loaded);
}

}  // namespace crossfuse
