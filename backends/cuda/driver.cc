#include "driver.h"

#include <memory>

#include "crossfuse/codegen/vendor_library.h"
#include "crossfuse/device_api/status.h"

namespace crossfuse::cuda {
namespace {

absl::StatusOr<const Driver*> Open() {
  absl::StatusOr<VendorLibrary> library = VendorLibrary::Open("libcuda.so.1");
  XF_RETURN_IF_ERROR(WithContext(library.status(), "no NVIDIA driver was found"));
  auto driver = std::make_unique<Driver>();
#define XF_BIND(member, symbol, Type) library->Bind(driver->member, symbol);
  XF_CUDA_FUNCTIONS(XF_BIND)
#undef XF_BIND
  library->TryBind(driver->add_edges, "cuGraphAddDependencies_v2");
  XF_RETURN_IF_ERROR(WithContext(library->status(), "the NVIDIA driver is too old"));
  if (const CUresult result = driver->init(0); result != CUDA_SUCCESS) {
    return absl::UnavailableError(driver->Error(result, "starting the NVIDIA driver").message());
  }
  return driver.release();
}

}  // namespace

absl::StatusOr<const Driver*> Driver::Get() {
  static const auto* const driver = new absl::StatusOr<const Driver*>(Open());
  return *driver;
}

absl::Status Driver::Error(CUresult result, absl::string_view action) const {
  std::string message = absl::StrCat(action, " failed with CUDA error ", result);
  const char* text = nullptr;
  if (error_name(result, &text) == CUDA_SUCCESS) absl::StrAppend(&message, ", ", text);
  if (error_string(result, &text) == CUDA_SUCCESS) absl::StrAppend(&message, ": ", text);
  return result == CUDA_ERROR_OUT_OF_MEMORY ? absl::ResourceExhaustedError(message)
                                            : absl::InternalError(message);
}

}  // namespace crossfuse::cuda
