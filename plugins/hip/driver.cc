#include "driver.h"

#include <hip/hip_version.h>

#include <cstddef>
#include <cstring>
#include <memory>

#include "crossfuse/codegen/vendor_library.h"
#include "crossfuse/device_api/status.h"

namespace crossfuse::hip {
namespace {

using absl::StrCat;

// PyTorch's wheels leave the version out of the file's name.
constexpr const char* kLibraryNames[] = {"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5",
                                         "libamdhip64.so"};

// hipDeviceProp_t changed in ROCm 6, and nothing else gives the architecture. A header describes
// only its own layout, so both are written here.
struct PropertiesLayout {
  const char* function;
  size_t size, architecture;
};
constexpr PropertiesLayout LayoutOf(int major_version) {
  return major_version < 6 ? PropertiesLayout{"hipGetDeviceProperties", 792, 396}
                           : PropertiesLayout{"hipGetDevicePropertiesR0600", 1472, 1160};
}
constexpr size_t kNameBytes = 256;
static_assert(sizeof(hipDeviceProp_t) == LayoutOf(HIP_VERSION_MAJOR).size &&
              offsetof(hipDeviceProp_t, gcnArchName) == LayoutOf(HIP_VERSION_MAJOR).architecture &&
              offsetof(hipDeviceProp_t, name) == 0 && sizeof(hipDeviceProp_t::name) == kNameBytes);

}  // namespace

std::vector<std::string> RocmFolders() {
  if (std::string chosen = Environment("CROSSFUSE_HIP_DIR"); !chosen.empty()) return {chosen};
  // Memory and streams can only be borrowed from the runtime that PyTorch uses.
  std::vector<std::string> folders;
  if (const std::string loaded = LoadedLibrary("libamdhip64.so"); !loaded.empty()) {
    folders.push_back(loaded.substr(0, loaded.rfind('/')));
  }
  for (std::string& folder : WheelFolders({"torch/lib", "_rocm_sdk_core/lib"})) {
    folders.push_back(std::move(folder));
  }
  AddToolkitFolders({Environment("ROCM_PATH"), Environment("HIP_PATH"), "/opt/rocm"}, folders);
  return folders;
}

absl::StatusOr<const Driver*> Driver::Get() {
  static const auto* const driver = new absl::StatusOr<const Driver*>(Open());
  return *driver;
}

absl::StatusOr<const Driver*> Driver::Open() {
  absl::StatusOr<VendorLibrary> library = VendorLibrary::Find(RocmFolders(), kLibraryNames);
  XF_RETURN_IF_ERROR(WithContext(library.status(), "no HIP runtime was loaded"));
  auto driver = std::make_unique<Driver>();
  driver->folder_ = library->folder();
#define XF_BIND(name) library->Bind(driver->name, #name);
  XF_HIP_FUNCTIONS(XF_BIND)
#undef XF_BIND
  XF_RETURN_IF_ERROR(WithContext(library->status(), "the HIP runtime is older than ROCm 5.2"));

  int count = 0;
  const hipError_t started = driver->hipInit(0);
  if (driver->hipGetDeviceCount(&count) == hipErrorNoDevice) {
    driver->Try(hipErrorNoDevice);
    return absl::UnavailableError(StrCat("the HIP runtime ", library->path(), " sees no device"));
  }
  XF_RETURN_IF_ERROR(driver->Check(started, "starting the HIP runtime"));
  XF_RETURN_IF_ERROR(
      driver->Check(driver->hipRuntimeGetVersion(&driver->version_), "reading the version"));
  library->Bind(driver->get_properties_, LayoutOf(driver->IsAtLeast(6, 0) ? 6 : 5).function);
  XF_RETURN_IF_ERROR(library->status());
  return driver.release();
}

absl::Status Driver::Error(hipError_t result, absl::string_view action) const {
  // The thread keeps its last error, where PyTorch would take it for one of its own.
  static_cast<void>(hipGetLastError());
  const std::string message =
      StrCat(action, " failed with HIP error ", result, ", ", hipGetErrorName(result));
  return result == hipErrorOutOfMemory ? absl::ResourceExhaustedError(message)
                                       : absl::InternalError(message);
}

absl::StatusOr<Driver::Identity> Driver::Identify(int device) const {
  const PropertiesLayout layout = LayoutOf(IsAtLeast(6, 0) ? 6 : 5);
  alignas(hipDeviceProp_t) char properties[4096] = {};
  XF_RETURN_IF_ERROR(Check(get_properties_(properties, device), "reading the device's properties"));
  const auto text = [&](size_t offset) {
    return std::string(properties + offset, strnlen(properties + offset, kNameBytes));
  };
  // Code that is compiled without features such as ":xnack-" runs with either setting.
  const std::string architecture = text(layout.architecture);
  Identity identity = {text(0), architecture.substr(0, architecture.find(':'))};
  if (identity.name.empty()) identity.name = "AMD " + identity.architecture;
  return identity;
}

ScopedDevice::ScopedDevice(const Driver& driver, int device, bool relax_capture) : driver_(driver) {
  hipError_t result = driver.hipGetDevice(&previous_);
  if (result == hipSuccess && previous_ != device) {
    result = driver.hipSetDevice(device);
    switched_ = result == hipSuccess;
  }
  if (result == hipSuccess && relax_capture) {
    result = driver.hipThreadExchangeStreamCaptureMode(&mode_);
    relaxed_ = result == hipSuccess;
  }
  status_ = driver.Check(result, "making the device current");
}

ScopedDevice::~ScopedDevice() {
  if (relaxed_) driver_.Try(driver_.hipThreadExchangeStreamCaptureMode(&mode_));
  if (switched_) driver_.Try(driver_.hipSetDevice(previous_));
}

}  // namespace crossfuse::hip
