#include "device.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "ascend/acl.h"
#include "crossfuse/codegen/tile/program.h"
#include "crossfuse/device_api/analysis.h"
#include "crossfuse/device_api/status.h"

namespace crossfuse::ascend {
namespace {

using absl::StrCat;

constexpr size_t kFaultBytes = tile::kFaultWords * sizeof(uint64_t);

struct Runtime : acl::Runtime {
  absl::Status Check(acl::Error error, absl::string_view action) const {
    if (error == 0) return absl::OkStatus();
    std::string message = StrCat(action, " failed with AscendCL error ", error);
    if (const char* detail = aclGetRecentErrMsg()) absl::StrAppend(&message, ": ", detail);
    return error == acl::kOutOfMemory ? absl::ResourceExhaustedError(message)
                                      : absl::InternalError(message);
  }

  // Kernels need integers to wrap and floats to reach infinity. A framework may choose otherwise at
  // any time.
  absl::Status CheckOverflowMode() const {
    acl::OverflowMode mode = {};
    XF_RETURN_IF_ERROR(Check(aclrtGetDeviceSatMode(&mode), "asking how arithmetic overflows"));
    if (mode == acl::OverflowMode::kInfinity) return absl::OkStatus();
    return absl::UnimplementedError("the NPU is in saturation mode, and kernels need INF/NAN mode");
  }
};

const absl::StatusOr<Runtime>& GetRuntime() {
  static const auto* const runtime = new absl::StatusOr<Runtime>([]() -> absl::StatusOr<Runtime> {
    XF_ASSIGN_OR_RETURN(VendorLibrary library, OpenCannLibrary("libascendcl.so"));
    Runtime acl;
#define XF_BIND(name, ...) library.Bind(acl.name, #name);
    XF_ACL_FUNCTIONS(XF_BIND)
#undef XF_BIND
    XF_RETURN_IF_ERROR(library.status());
    // A framework may have started it first.
    if (const acl::Error error = acl.aclInit(nullptr); error != acl::kAlreadyInitialized) {
      XF_RETURN_IF_ERROR(acl.Check(error, "starting AscendCL"));
    }
    return acl;
  }());
  return *runtime;
}

// "Ascend910B" with no digit is a 910 of the first generation.
bool HasOurArchitecture(absl::string_view chip) {
  if (!absl::ConsumePrefix(&chip, "Ascend910B")) return absl::StartsWith(chip, "Ascend910_93");
  return !chip.empty() && absl::ascii_isdigit(chip[0]);
}

char* Address(xf_pointer pointer) { return static_cast<char*>(pointer.base) + pointer.offset; }

class Npu final : public plugin::Device {
 public:
  Npu(const Runtime& runtime, int index, std::string name, std::string target)
      : acl(runtime), index_(index), name_(std::move(name)), target_(std::move(target)) {}

  ~Npu() override {
    if (context_ == nullptr) return;
    Enter([&] {
      acl.aclrtSynchronizeDevice();
      if (faults_ != nullptr) acl.aclrtFree(faults_);
      if (seen_faults_ != nullptr) acl.aclrtFreeHost(seen_faults_);
      return absl::OkStatus();
    }).IgnoreError();
  }

  // Runs `body` in the device's default context, which frameworks use too. AscendCL cannot leave a
  // thread with no context, so one that had none keeps this one.
  absl::Status Enter(absl::FunctionRef<absl::Status()> body) {
    acl::Handle previous = nullptr;
    if (acl.aclrtGetCurrentContext(&previous) != 0) previous = nullptr;
    std::call_once(started_, [&] { start_status_ = Start(); });
    absl::Status status = start_status_;
    if (status.ok() && previous != context_) {
      status = acl.Check(acl.aclrtSetCurrentContext(context_), "making the context current");
    }
    if (status.ok()) status = body();
    if (previous != nullptr && previous != context_) acl.aclrtSetCurrentContext(previous);
    return status;
  }

  absl::StatusOr<std::string> Query(absl::string_view key) override {
    if (key == XF_QUERY_NAME) return name_;
    if (key == XF_QUERY_TARGET) return target_;
    return absl::NotFoundError(StrCat("the Ascend plugin knows no key \"", key, "\""));
  }

  absl::StatusOr<void*> Alloc(int64_t size) override {
    void* base = nullptr;
    XF_RETURN_IF_ERROR(Enter([&] {
      return acl.Check(acl.aclrtMalloc(&base, std::max<int64_t>(size, 1),
                                       acl::AllocationPolicy::kHugePagesFirst),
                       StrCat("allocating ", size, " bytes"));
    }));
    return base;
  }

  void Free(void* base) override {
    Enter([&] { return acl.Check(acl.aclrtFree(base), "freeing memory"); }).IgnoreError();
  }

  absl::Status Copy(xf_copy_kind kind, xf_pointer to, xf_pointer from, int64_t size,
                    xf_stream stream) override {
    if (kind < XF_COPY_TO_DEVICE || kind > XF_COPY_ON_DEVICE) {
      return Invalid(kind, " is not a kind of copy");
    }
    if (size == 0) return absl::OkStatus();
    const auto direction = static_cast<acl::CopyKind>(kind);  // They are numbered alike.
    const uintptr_t bits =
        reinterpret_cast<uintptr_t>(Address(to)) | reinterpret_cast<uintptr_t>(Address(from));
    return Enter([&] {
      if (kind != XF_COPY_ON_DEVICE || bits % 64 == 0) {
        return acl.Check(
            acl.aclrtMemcpyAsync(Address(to), size, Address(from), size, direction, stream),
            "copying");
      }
      // A stream copies within the device only between addresses that are aligned to 64.
      XF_RETURN_IF_ERROR(acl.Check(acl.aclrtSynchronizeStream(stream), "waiting for the stream"));
      return acl.Check(acl.aclrtMemcpy(Address(to), size, Address(from), size, direction),
                       "copying");
    });
  }

  absl::StatusOr<std::unique_ptr<plugin::Executable>> Load(Kernel kernel, absl::string_view variant,
                                                           absl::string_view artifact) override;

  absl::Status Synchronize(xf_stream stream) override {
    XF_RETURN_IF_ERROR(Enter(
        [&] { return acl.Check(acl.aclrtSynchronizeStream(stream), "waiting for the stream"); }));
    return TakeFault();
  }

  // A kernel flags a fault by writing its launch's ticket, and the stream then copies the words to
  // the host. A word that has changed is a new fault, so nothing has to be cleared or waited for.
  void* faults() const { return faults_; }
  uint64_t NewTicket() { return ++tickets_; }
  absl::Status PublishFaults(xf_stream stream) const {
    return acl.Check(acl.aclrtMemcpyAsync(seen_faults_, kFaultBytes, faults_, kFaultBytes,
                                          acl::CopyKind::kToHost, stream),
                     "reading the fault flag");
  }
  absl::Status TakeFault() {
    const auto changed = [&](int word) {
      const uint64_t now = std::atomic_ref(static_cast<uint64_t*>(seen_faults_)[word]).load();
      return now != reported_[word].load() && now != reported_[word].exchange(now);
    };
    return plugin::FaultStatus((changed(tile::kIndexFaultWord) ? plugin::kFaultIndex : 0) |
                               (changed(tile::kDivisionFaultWord) ? plugin::kFaultDivision : 0));
  }

  const Runtime& acl;

 private:
  absl::Status Start() {
    XF_RETURN_IF_ERROR(acl.Check(acl.aclrtSetDevice(index_), "opening the device"));
    XF_RETURN_IF_ERROR(acl.Check(acl.aclrtGetCurrentContext(&context_), "finding its context"));
    acl::Error error = acl.aclrtMallocHost(&seen_faults_, kFaultBytes);
    if (error == 0) {
      std::fill_n(static_cast<char*>(seen_faults_), kFaultBytes, 0);
      error = acl.aclrtMalloc(&faults_, kFaultBytes, acl::AllocationPolicy::kHugePagesFirst);
    }
    if (error == 0) {
      error = acl.aclrtMemcpy(faults_, kFaultBytes, seen_faults_, kFaultBytes,
                              acl::CopyKind::kToDevice);
    }
    return acl.Check(error, "making the fault flag");
  }

  const int index_;
  const std::string name_, target_;
  std::once_flag started_;
  absl::Status start_status_;
  acl::Handle context_ = nullptr;
  void *faults_ = nullptr, *seen_faults_ = nullptr;
  std::atomic<uint64_t> tickets_ = 0, reported_[tile::kFaultWords] = {};
};

class NpuExecutable final : public plugin::Executable {
 public:
  NpuExecutable(Npu& npu, plugin::Artifact artifact, bool can_fault)
      : npu_(npu),
        geometry_(std::move(artifact.geometry)),
        image_(std::move(artifact.binary)),
        can_fault_(can_fault) {}

  ~NpuExecutable() override {
    if (binary_ == nullptr) return;
    npu_.Enter([&] {
          npu_.acl.aclrtSynchronizeDevice();
          return npu_.acl.Check(npu_.acl.aclrtBinaryUnLoad(binary_), "unloading a kernel");
        })
        .IgnoreError();
  }

  absl::Status LoadBinary() {
    if (geometry_.kernels.empty()) return absl::OkStatus();
    const Runtime& acl = npu_.acl;
    XF_RETURN_IF_ERROR(acl.CheckOverflowMode());
    acl::LoadOption magic{acl::kMagicOption, {acl::kAiCoreElfMagic}};
    const acl::LoadOptions options{&magic, 1};
    XF_RETURN_IF_ERROR(
        acl.Check(acl.aclrtBinaryLoadFromData(image_.data(), image_.size(), &options, &binary_),
                  "loading a kernel"));
    for (const plugin::DeviceKernel& kernel : geometry_.kernels) {
      XF_RETURN_IF_ERROR(acl.Check(
          acl.aclrtBinaryGetFunction(binary_, kernel.name.c_str(), &functions_.emplace_back()),
          "finding " + kernel.name));
    }
    return absl::OkStatus();
  }

  // The record is an i64 for the blocks of each device kernel, and then one for each parameter.
  absl::StatusOr<plugin::Prepared> Prepare(absl::Span<const int64_t> symbols) const override {
    std::vector<int64_t> record;
    for (const plugin::DeviceKernel& kernel : geometry_.kernels) {
      record.push_back(Evaluate(kernel.blocks, symbols));
    }
    for (const plugin::Parameter& parameter : geometry_.parameters) {
      record.push_back(Evaluate(parameter, symbols));
    }
    return plugin::Prepared{
        .record = {reinterpret_cast<const char*>(record.data()), record.size() * sizeof(int64_t)},
        .workspace_size = Evaluate(geometry_.workspace_bytes, symbols),
        .device_kernels = static_cast<int32_t>(functions_.size())};
  }

  absl::Status Launch(const xf_launch_args& args) const override {
    const absl::Span<const uint64_t> record(static_cast<const uint64_t*>(args.record.data),
                                            args.record.size / sizeof(uint64_t));
    XF_RETURN_IF_ERROR(npu_.Enter([&] {
      XF_RETURN_IF_ERROR(npu_.acl.CheckOverflowMode());
      absl::InlinedVector<uint64_t, kMaxArguments + 3> values;
      for (const plugin::Parameter& parameter : geometry_.parameters) {
        values.push_back(Pass(parameter, args, record[functions_.size() + values.size()]));
      }
      for (size_t i = 0; i < functions_.size(); ++i) {
        XF_RETURN_IF_ERROR(npu_.acl.Check(
            npu_.acl.aclrtLaunchKernelWithHostArgs(functions_[i], record[i], args.stream, nullptr,
                                                   values.data(), values.size() * 8, nullptr, 0),
            "launching a kernel"));
      }
      return can_fault_ ? npu_.PublishFaults(args.stream) : absl::OkStatus();
    }));
    return npu_.TakeFault();
  }

 private:
  uint64_t Pass(const plugin::Parameter& parameter, const xf_launch_args& args,
                uint64_t prepared) const {
    using enum plugin::Parameter::Kind;
    switch (parameter.kind) {
      case kBuffer: return reinterpret_cast<uintptr_t>(Address(args.buffers[parameter.index]));
      case kScalar: return args.scalars[parameter.index];
      case kWorkspace: return reinterpret_cast<uintptr_t>(Address(args.workspace));
      case kFaults: return reinterpret_cast<uintptr_t>(npu_.faults());
      case kTicket: return npu_.NewTicket();
      default: return prepared;
    }
  }

  Npu& npu_;
  const plugin::LaunchGeometry geometry_;
  const std::string image_;  // AscendCL may load lazily, so the bytes outlive the call.
  const bool can_fault_;
  acl::Handle binary_ = nullptr;
  std::vector<acl::Handle> functions_;
};

absl::StatusOr<std::unique_ptr<plugin::Executable>> Npu::Load(Kernel kernel, absl::string_view,
                                                              absl::string_view artifact) {
  XF_ASSIGN_OR_RETURN(plugin::Artifact read, plugin::ReadArtifact(artifact, kernel));
  const bool can_fault =
      std::ranges::any_of(kernel.sections, [](const Section& s) { return CanFault(s); });
  auto executable = std::make_unique<NpuExecutable>(*this, std::move(read), can_fault);
  XF_RETURN_IF_ERROR(Enter([&] { return executable->LoadBinary(); }));
  return executable;
}

}  // namespace

std::string TargetText(int64_t cores) {
  return StrCat(kArchitecture, ",cores=", cores, ",buffer=", kBufferBytes);
}

absl::StatusOr<VendorLibrary> OpenCannLibrary(const char* name) {
  if (const std::string loaded = LoadedLibrary(name); !loaded.empty()) {
    return VendorLibrary::Open(loaded);
  }
  // CANN's set_env.sh puts its libraries on the loader's path.
  if (absl::StatusOr<VendorLibrary> library = VendorLibrary::Open(name); library.ok())
    return library;
  std::vector<std::string> folders;
  AddToolkitFolders({Environment("ASCEND_HOME_PATH"), "/usr/local/Ascend/cann",
                     "/usr/local/Ascend/ascend-toolkit/latest"},
                    folders);
  absl::StatusOr<VendorLibrary> library = VendorLibrary::Find(folders, {name});
  if (!library.ok()) return WithContext(library.status(), "no CANN toolkit was found");
  return library;
}

absl::StatusOr<int> CountDevices() {
  XF_RETURN_IF_ERROR(GetRuntime().status());
  const Runtime& acl = *GetRuntime();
  uint32_t count = 0;
  XF_RETURN_IF_ERROR(acl.Check(acl.aclrtGetDeviceCount(&count), "counting devices"));
  if (count == 0) return absl::UnavailableError("AscendCL sees no device");
  return static_cast<int>(count);
}

absl::StatusOr<std::unique_ptr<plugin::Device>> OpenDevice(int index) {
  XF_ASSIGN_OR_RETURN(const int count, CountDevices());
  if (index < 0 || index >= count) return absl::NotFoundError(StrCat("there is no NPU ", index));
  const Runtime& acl = *GetRuntime();
  const char* soc = acl.aclrtGetSocName();
  const std::string name = soc != nullptr ? soc : "an unknown chip";
  if (!HasOurArchitecture(name)) {
    return absl::UnavailableError(
        StrCat("the plugin is for the 910B and 910C (Ascend910B1 and later), and this is ", name));
  }
  int64_t cores = 0;
  XF_RETURN_IF_ERROR(acl.Check(acl.aclrtGetDeviceInfo(index, acl::Attribute::kVectorCores, &cores),
                               "counting the vector cores"));
  return std::make_unique<Npu>(acl, index, name, TargetText(cores));
}

}  // namespace crossfuse::ascend
