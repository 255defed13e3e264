// One GPU.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "context.h"
#include "crossfuse/codegen/simt/plugin.h"
#include "cublas_lt.h"
#include "replay.h"
#include "streams.h"
#include "target.h"

namespace crossfuse::cuda {

class CudaDevice final : public plugin::Device {
 public:
  static absl::StatusOr<std::unique_ptr<plugin::Device>> Open(const Driver& driver, int index);
  ~CudaDevice() override;

  absl::StatusOr<std::string> Query(absl::string_view key) override;
  absl::StatusOr<void*> Alloc(int64_t size) override;
  void Free(void* base) override;
  absl::Status Copy(xf_copy_kind kind, xf_pointer to, xf_pointer from, int64_t size,
                    xf_stream stream) override;
  absl::StatusOr<std::unique_ptr<plugin::Executable>> Load(Kernel kernel, absl::string_view variant,
                                                           absl::string_view artifact) override;
  absl::Status Synchronize(xf_stream stream) override;
  plugin::Streams* streams() override { return &streams_; }
  plugin::Recorder* recorder() override { return &recorder_; }
  absl::StatusOr<std::unique_ptr<plugin::Executable>> LoadMatmul(
      const xf_matmul_args& args) override {
    XF_ASSIGN_OR_RETURN(const BlasLt* blas, GetCublasLt(target_.architecture));
    return library_.Load(*blas, args);
  }
  absl::StatusOr<plugin::MappedMemory> AllocMapped(int64_t size) override;

 private:
  CudaDevice(const Driver& driver, CUdevice device)
      : driver_(driver), context_(driver, device), streams_(context_) {}
  absl::Status ReadProperties(CUdevice device);
  absl::StatusOr<CUmodule> LoadModule(absl::string_view cubin);
  absl::Status AllowAllSharedMemory(CUfunction function) const;

  const Driver& driver_;
  PrimaryContext context_;
  CudaStreams streams_;
  MatmulLibrary library_{[this](MatmulLibrary::Body body) {
    const RelaxedContext scope(context_);
    return scope.status().ok() ? body() : scope.status();
  }};
  std::string name_;
  Target target_;
  int cache_bytes_ = 0;
  simt::FaultWords faults_;
  CudaRecorder recorder_{context_, faults_, target_};
  std::mutex mapped_mutex_;
  std::vector<void*> mapped_;

  // Modules stay until the device closes, as a captured graph may outlive its executable. They are
  // keyed by their cubins, so that loading one again costs nothing.
  std::mutex modules_mutex_;
  std::map<std::string, CUmodule> modules_;
};

}  // namespace crossfuse::cuda
