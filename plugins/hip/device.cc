#include "device.h"

#include <map>
#include <mutex>
#include <utility>

#include "absl/strings/match.h"
#include "crossfuse/codegen/simt/plugin.h"
#include "dialect.h"
#include "hipblas_lt.h"
#include "replay.h"
#include "target.h"

namespace crossfuse::hip {
namespace {

// Leaves half of the parameters' room to sizes and divisors.
constexpr int kMaxArguments = kMaxParameterBytes / 16;

hipStream_t Stream(xf_stream stream) { return static_cast<hipStream_t>(stream); }
hipEvent_t Event(xf_event event) { return static_cast<hipEvent_t>(event); }

class HipDevice final : public plugin::Device, plugin::Streams {
 public:
  HipDevice(const Driver& driver, int index, std::string name, std::string target)
      : hip_(driver), index_(index), name_(std::move(name)), target_(std::move(target)) {}

  ~HipDevice() override {
    if (mapped_.empty()) return;
    const ScopedDevice scope(hip_, index_);
    hip_.Try(hip_.hipDeviceSynchronize());
    for (const auto& [code, module] : modules_) hip_.Try(hip_.hipModuleUnload(module));
    for (void* host : mapped_) hip_.Try(hip_.hipHostFree(host));
  }

  absl::StatusOr<std::string> Query(absl::string_view key) override {
    if (key == XF_QUERY_NAME) return name_;
    if (key == XF_QUERY_TARGET) return target_;
    const simt::DeviceProperties units = {.matrix_units = MatrixUnits(target_)};
    if (auto rows = simt::QueryContractions(key, units); rows.ok()) return rows;
    if (key == XF_QUERY_HOST_MEMORY) return "0";
    if (key == XF_QUERY_DLPACK_TYPE) return "10";
    if (key == XF_QUERY_MAX_ARGUMENTS) return absl::StrCat(kMaxArguments);
    return absl::NotFoundError(absl::StrCat("the HIP plugin knows no key \"", key, "\""));
  }

  absl::StatusOr<void*> Alloc(int64_t size) override {
    const ScopedDevice scope(hip_, index_, /*relax_capture=*/true);
    XF_RETURN_IF_ERROR(scope.status());
    void* base = nullptr;
    XF_RETURN_IF_ERROR(hip_.Check(hip_.hipMalloc(&base, simt::AllocationBytes(size)),
                                  absl::StrCat("allocating ", size, " bytes")));
    return base;
  }

  void Free(void* base) override {
    const ScopedDevice scope(hip_, index_, /*relax_capture=*/true);
    hip_.Try(hip_.hipFree(base));
  }

  absl::Status Copy(xf_copy_kind kind, xf_pointer to, xf_pointer from, int64_t size,
                    xf_stream stream) override {
    if (kind < XF_COPY_TO_DEVICE || kind > XF_COPY_ON_DEVICE) {
      return Invalid(kind, " is not a kind of copy");
    }
    constexpr hipMemcpyKind kKinds[] = {hipMemcpyHostToDevice, hipMemcpyDeviceToHost,
                                        hipMemcpyDeviceToDevice};
    if (size == 0) return absl::OkStatus();
    return Call("copying", hip_.hipMemcpyAsync, static_cast<char*>(to.base) + to.offset,
                static_cast<char*>(from.base) + from.offset, size, kKinds[kind - XF_COPY_TO_DEVICE],
                Stream(stream));
  }

  absl::StatusOr<std::unique_ptr<plugin::Executable>> Load(Kernel kernel, absl::string_view variant,
                                                           absl::string_view artifact) override {
    XF_ASSIGN_OR_RETURN(plugin::Artifact read, plugin::ReadArtifact(artifact, kernel));
    const ScopedDevice scope(hip_, index_, /*relax_capture=*/true);
    XF_RETURN_IF_ERROR(scope.status());
    XF_RETURN_IF_ERROR(context_.faults.Map(*this));
    const std::lock_guard lock(mutex_);
    std::vector<hipFunction_t> functions;
    for (const plugin::DeviceKernel& device_kernel : read.geometry.kernels) {
      XF_ASSIGN_OR_RETURN(hipModule_t module, LoadModule(read.binary));
      XF_RETURN_IF_ERROR(hip_.Check(
          hip_.hipModuleGetFunction(&functions.emplace_back(), module, device_kernel.name.c_str()),
          "finding " + device_kernel.name));
    }
    return std::make_unique<HipExecutable>(context_, std::move(read.geometry), variant,
                                           std::move(functions));
  }

  absl::Status Synchronize(xf_stream stream) override {
    XF_RETURN_IF_ERROR(Call("waiting for the stream", hip_.hipStreamSynchronize, Stream(stream)));
    return context_.faults.Take();
  }

  plugin::Streams* streams() override { return this; }
  plugin::Recorder* recorder() override { return &recorder_; }

  absl::StatusOr<std::unique_ptr<plugin::Executable>> LoadMatmul(
      const xf_matmul_args& args) override {
    if (absl::StartsWith(target_, "gfx90a") && static_cast<DType>(args.a.dtype) == DType::kF16) {
      return absl::UnimplementedError("the library would flush subnormal f16 on this GPU");
    }
    XF_ASSIGN_OR_RETURN(const BlasLt* blas, GetHipblasLt(hip_));
    return library_.Load(*blas, args);
  }

  absl::StatusOr<plugin::MappedMemory> AllocMapped(int64_t size) override {
    const ScopedDevice scope(hip_, index_, /*relax_capture=*/true);
    XF_RETURN_IF_ERROR(scope.status());
    plugin::MappedMemory memory;
    XF_RETURN_IF_ERROR(hip_.Check(
        hip_.hipHostMalloc(&memory.host, size, hipHostMallocMapped | hipHostMallocCoherent),
        "allocating pinned memory"));
    const std::lock_guard lock(mutex_);
    mapped_.push_back(memory.host);
    XF_RETURN_IF_ERROR(hip_.Check(hip_.hipHostGetDevicePointer(&memory.base, memory.host, 0),
                                  "mapping pinned memory"));
    return memory;
  }

 private:
  // Calls the runtime with this device current, which is also what gives the null stream its
  // device.
  template <typename Function, typename... Arguments>
  absl::Status Call(absl::string_view action, Function function, Arguments... arguments) const {
    const ScopedDevice scope(hip_, index_);
    XF_RETURN_IF_ERROR(scope.status());
    return hip_.Check(function(arguments...), action);
  }

  // The runtime may go on reading the code object, which is why the table holds a copy.
  absl::StatusOr<hipModule_t> LoadModule(absl::string_view code) {
    const auto [entry, is_new] = modules_.try_emplace(std::string(code), nullptr);
    if (!is_new) return entry->second;
    const hipError_t result = hip_.hipModuleLoadData(&entry->second, entry->first.data());
    if (result == hipSuccess) return entry->second;
    modules_.erase(entry);
    return hip_.Error(result, "loading a kernel");
  }

  absl::StatusOr<xf_stream> CreateStream() override {
    hipStream_t stream = nullptr;
    XF_RETURN_IF_ERROR(
        Call("creating a stream", hip_.hipStreamCreateWithFlags, &stream, hipStreamNonBlocking));
    return stream;
  }
  void DestroyStream(xf_stream stream) override {
    Call("", hip_.hipStreamDestroy, Stream(stream)).IgnoreError();
  }
  absl::StatusOr<bool> IsCapturing(xf_stream stream) override {
    // The null stream cannot be captured, and asking would fail while another one is.
    if (stream == nullptr) return false;
    hipStreamCaptureStatus status = hipStreamCaptureStatusNone;
    XF_RETURN_IF_ERROR(
        Call("asking for a capture", hip_.hipStreamIsCapturing, Stream(stream), &status));
    return status != hipStreamCaptureStatusNone;
  }
  absl::StatusOr<xf_event> CreateEvent() override {
    hipEvent_t event = nullptr;
    XF_RETURN_IF_ERROR(
        Call("creating an event", hip_.hipEventCreateWithFlags, &event, hipEventDefault));
    return event;
  }
  void DestroyEvent(xf_event event) override {
    Call("", hip_.hipEventDestroy, Event(event)).IgnoreError();
  }
  absl::Status Record(xf_event event, xf_stream stream) override {
    return Call("recording an event", hip_.hipEventRecord, Event(event), Stream(stream));
  }
  absl::StatusOr<double> ElapsedSeconds(xf_event start, xf_event end) override {
    XF_RETURN_IF_ERROR(Call("waiting for an event", hip_.hipEventSynchronize, Event(end)));
    float milliseconds = 0;
    XF_RETURN_IF_ERROR(
        Call("timing events", hip_.hipEventElapsedTime, &milliseconds, Event(start), Event(end)));
    return milliseconds * 1e-3;
  }

  const Driver& hip_;
  const int index_;
  const std::string name_, target_;

  Context context_ = {hip_, index_};
  HipRecorder recorder_{context_};
  MatmulLibrary library_{[this](MatmulLibrary::Body body) {
    const ScopedDevice scope(hip_, index_, /*relax_capture=*/true);
    return scope.status().ok() ? body() : scope.status();
  }};
  std::mutex mutex_;  // Guards the rest.
  std::vector<void*> mapped_;
  // Modules stay until the device closes, as a captured graph may outlive its executable.
  std::map<std::string, hipModule_t> modules_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<plugin::Device>> OpenDevice(const Driver& driver, int index) {
  XF_ASSIGN_OR_RETURN(const Driver::Identity identity, driver.Identify(index));
  int width = 0, units = 0, shared_bytes = 0;
  for (const auto& [value, attribute] :
       {std::pair(&width, hipDeviceAttributeWarpSize),
        std::pair(&units, hipDeviceAttributeMultiprocessorCount),
        std::pair(&shared_bytes, hipDeviceAttributeMaxSharedMemoryPerBlock)}) {
    XF_RETURN_IF_ERROR(driver.Check(driver.hipDeviceGetAttribute(value, attribute, index),
                                    "reading the device's attributes"));
  }
  if (width != WaveWidth(identity.architecture)) {
    return absl::UnavailableError(absl::StrCat(identity.name, " has waves of ", width,
                                               " lanes, and code for ", identity.architecture,
                                               " has ", WaveWidth(identity.architecture)));
  }
  return std::make_unique<HipDevice>(
      driver, index, identity.name,
      absl::StrCat(identity.architecture, ",units=", units, ",shared=", shared_bytes));
}

}  // namespace crossfuse::hip
