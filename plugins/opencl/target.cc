#include "target.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <climits>
#include <functional>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "crossfuse/codegen/simt/plugin.h"
#include "crossfuse/codegen/vendor_library.h"

namespace crossfuse::opencl {
namespace {

using Feature = std::pair<absl::string_view, bool Target::*>;

constexpr absl::string_view kArchitecture = "opencl";
constexpr Feature kFeatures[] = {{"f16", &Target::f16},
                                 {"f64", &Target::f64},
                                 {"atomics64", &Target::atomics64},
                                 {"rounded_division", &Target::rounded_division},
                                 {"intel_shuffles", &Target::intel_shuffles},
                                 {"khr_shuffles", &Target::khr_shuffles},
                                 {"svm", &Target::svm},
                                 {"separate_barriers", &Target::separate_barriers},
                                 {"one_caller", &Target::one_caller},
                                 {"unoptimized", &Target::unoptimized}};

// What drivers were seen to get wrong on processors, and the changes that avoid it.
constexpr struct {
  absl::string_view platform, changes;
  int before_llvm = INT_MAX;  // It is only for platforms whose version names an earlier one.
} kWorkarounds[] = {
    // 3.1 and 7.1 miscompile barriers under a condition that a whole group shares.
    {"Portable Computing Language", "+separate_barriers"},
    // LLVM 15 gathers neighbouring comparisons in a vector of bools, and after a barrier loads
    // the wrong one of them. 19 does not.
    {"Portable Computing Language", "+unoptimized", 19},
    // Between two branches on one condition it copies a shuffle into both arms, where that loses
    // the other arm's lanes. Its optimizer also gets a scan with emulated shuffles wrong.
    {"Intel(R) OpenCL", "-intel_shuffles-khr_shuffles+unoptimized"},
    // 21.10 crashes if two threads build at once, and cannot interpret all that its optimizer
    // makes: it lacks llvm.abs and llvm.bitreverse, and widens a vector of bools to 255.
    {"Oclgrind", "+one_caller+unoptimized"},
};

// The 15 of "OpenCL 3.0 PoCL 3.1, LLVM 15.0.6, SLEEF", or else 0.
int LlvmVersion(absl::string_view platform_version) {
  const std::pair<absl::string_view, absl::string_view> parts =
      absl::StrSplit(platform_version, "LLVM ");
  int major = 0;
  std::from_chars(parts.second.begin(), parts.second.end(), major);
  return major;
}

// `changes` is such as "+f64-svm", perhaps with commas between them.
absl::Status Change(absl::string_view changes, Target& target) {
  while (!changes.empty()) {
    const absl::string_view change = changes.substr(0, changes.find_first_of("+-,", 1));
    changes.remove_prefix(change.size());
    if (change == ",") continue;
    const Feature* feature = std::ranges::find(kFeatures, change.substr(1), &Feature::first);
    if (feature == std::end(kFeatures) || (change[0] != '+' && change[0] != '-')) {
      const auto name = [](std::string* out, const Feature& f) { absl::StrAppend(out, f.first); };
      return Invalid("\"", change, "\" is not + or - and then one of ",
                     absl::StrJoin(kFeatures, ", ", name));
    }
    target.*feature->second = change[0] == '+';
  }
  return absl::OkStatus();
}

// Asks a device only what its version lets it know.
class Inquiry {
 public:
  Inquiry(const Driver& cl, cl_device_id device)
      : cl_(cl),
        device_(device),
        version_(cl.TextInfo(device, CL_DEVICE_VERSION)),
        extensions_(absl::StrSplit(cl.TextInfo(device, CL_DEVICE_EXTENSIONS), ' ')) {}

  template <typename T>
  T Get(cl_device_info key) const {
    return cl_.Info<T>(device_, key);
  }
  bool Has(absl::string_view extension) const {
    return std::ranges::count(extensions_, extension) != 0;
  }
  // The text is "OpenCL MAJOR.MINOR ...".
  bool IsAtLeast(absl::string_view version) const {
    return version_ >= absl::StrCat("OpenCL ", version);
  }
  bool HasLaterCalls(absl::string_view version) const {
    return cl_.has_later_functions && IsAtLeast(version);
  }

  // Each of these two is 0 if there is none that will do. The narrowest sub-group leaves each lane
  // the most registers.
  int IntelWidth() const {
    if (!Has("cl_intel_subgroups") || !Has("cl_intel_required_subgroup_size")) return 0;
    const auto sizes = List<size_t>(
        std::bind_front(cl_.clGetDeviceInfo, device_, CL_DEVICE_SUB_GROUP_SIZES_INTEL));
    for (const int width : {8, 16, 32}) {
      if (std::ranges::count(sizes, width) != 0) return width;
    }
    return 0;
  }
  // The compiler chooses each kernel's size, so this is the least that it can choose.
  int KhronosWidth() const {
    if (!Has("cl_khr_subgroup_shuffle") || !HasLaterCalls("2.1")) return 0;
    const size_t most = Get<cl_uint>(CL_DEVICE_MAX_NUM_SUB_GROUPS);
    const size_t least = most == 0 ? 0 : Get<size_t>(CL_DEVICE_MAX_WORK_GROUP_SIZE) / most;
    return least < 8 || !std::has_single_bit(least) ? 0 : std::min<int>(least, 32);
  }

  // The first thing that the plugin needs and the device lacks, or null.
  const char* Lack() const {
    if (!IsAtLeast("1.2")) return "OpenCL 1.2";
    if (!Get<cl_bool>(CL_DEVICE_COMPILER_AVAILABLE)) return "compiler";
    if (!Get<cl_bool>(CL_DEVICE_ENDIAN_LITTLE)) return "little-endian memory";
    if (cl_.TextInfo(device_, CL_DEVICE_PROFILE) != "FULL_PROFILE" && !Has("cles_khr_int64")) {
      return "64-bit integers";
    }
    if (Get<size_t>(CL_DEVICE_MAX_WORK_GROUP_SIZE) < simt::kBlockThreads) {
      return "groups of 256 threads";
    }
    return Get<cl_ulong>(CL_DEVICE_LOCAL_MEM_SIZE) < 24 * 1024 ? "24 KiB of local memory" : nullptr;
  }

 private:
  const Driver& cl_;
  cl_device_id device_;
  std::string version_;
  std::vector<std::string> extensions_;
};

}  // namespace

absl::StatusOr<Target> Target::Parse(absl::string_view text) {
  Target target;
  simt::DeviceProperties& p = target.properties;
  const absl::string_view head = simt::TargetArchitecture(text);
  if (!absl::StartsWith(head, kArchitecture) ||
      !Change(head.substr(kArchitecture.size()), target).ok() ||
      !simt::ReadTargetFields(text, p,
                              {{"subgroup", &p.subgroup_width},
                               {"threads", &p.max_threads},
                               {"parameters", &target.parameter_bytes}}) ||
      (p.subgroup_width != 8 && p.subgroup_width != 16 && p.subgroup_width != 32) ||
      p.max_threads < simt::kBlockThreads) {
    return Invalid("\"", text,
                   "\" is not an OpenCL target, such as opencl or "
                   "opencl+f64+svm,units=2,shared=32768,subgroup=8,threads=256,parameters=1024");
  }
  return target;
}

absl::StatusOr<Target> Target::Of(const Driver& cl, cl_device_id id) {
  const Inquiry device(cl, id);
  if (const char* lack = device.Lack()) {
    return absl::UnavailableError(absl::StrCat(cl.TextInfo(id, CL_DEVICE_NAME), " has no ", lack));
  }
  const Target possible = {
      .f16 = device.Has("cl_khr_fp16"),
      .f64 = device.Has("cl_khr_fp64"),
      .atomics64 =
          device.Has("cl_khr_int64_base_atomics") && device.Has("cl_khr_int64_extended_atomics"),
      .rounded_division = (device.Get<cl_device_fp_config>(CL_DEVICE_SINGLE_FP_CONFIG) &
                           CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT) != 0,
      .intel_shuffles = device.IntelWidth() != 0,
      .khr_shuffles = device.KhronosWidth() != 0,
      .svm = device.HasLaterCalls("2.0") &&
             (device.Get<cl_device_svm_capabilities>(CL_DEVICE_SVM_CAPABILITIES) &
              CL_DEVICE_SVM_COARSE_GRAIN_BUFFER) != 0,
      .separate_barriers = true,
      .one_caller = true,
      .unoptimized = true};
  Target target = possible;
  target.separate_barriers = target.one_caller = target.unoptimized = false;
  const bool is_processor = device.Get<cl_device_type>(CL_DEVICE_TYPE) & CL_DEVICE_TYPE_CPU;
  const int llvm = LlvmVersion(cl.PlatformInfo(id, CL_PLATFORM_VERSION));
  for (const auto& [platform, changes, before_llvm] : kWorkarounds) {
    if (is_processor && cl.PlatformInfo(id, CL_PLATFORM_NAME) == platform && llvm < before_llvm) {
      XF_RETURN_IF_ERROR(Change(changes, target));
    }
  }
  XF_RETURN_IF_ERROR(WithContext(Change(Environment("CROSSFUSE_OPENCL_FEATURES"), target),
                                 "CROSSFUSE_OPENCL_FEATURES"));
  for (const auto& [name, member] : kFeatures) {
    if (!(target.*member) || possible.*member) continue;
    return Invalid("CROSSFUSE_OPENCL_FEATURES asks for ", name, ", which the device lacks");
  }
  target.khr_shuffles &= !target.intel_shuffles;

  // A kernel's registers may keep it from the device's largest group, so groups stay at 256.
  simt::DeviceProperties& p = target.properties;
  if (target.intel_shuffles) p.subgroup_width = device.IntelWidth();
  if (target.khr_shuffles) p.subgroup_width = device.KhronosWidth();
  p.compute_units =
      static_cast<int>(std::max(device.Get<cl_uint>(CL_DEVICE_MAX_COMPUTE_UNITS), 1u));
  p.shared_bytes = static_cast<int64_t>(device.Get<cl_ulong>(CL_DEVICE_LOCAL_MEM_SIZE)) -
                   (target.emulates_subgroups() ? simt::kExchangeBytes : 0);
  target.parameter_bytes = static_cast<int>(
      std::min<size_t>(device.Get<size_t>(CL_DEVICE_MAX_PARAMETER_SIZE), 32 * 1024));
  return target;
}

std::string Target::ToString() const {
  std::string text(kArchitecture);
  for (const auto& [name, member] : kFeatures) {
    if (this->*member) absl::StrAppend(&text, "+", name);
  }
  return absl::StrCat(text, ",units=", properties.compute_units,
                      ",shared=", properties.shared_bytes, ",subgroup=", properties.subgroup_width,
                      ",threads=", properties.max_threads, ",parameters=", parameter_bytes);
}

}  // namespace crossfuse::opencl
