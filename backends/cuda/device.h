// One GPU.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "context.h"
#include "crossfuse/device_api/plugin.h"
#include "matmul.h"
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
  absl::StatusOr<std::unique_ptr<plugin::Executable>> LoadMatmul(
      const xf_matmul_args& args) override {
    return library_.Load(args, target_.architecture);
  }
  absl::StatusOr<plugin::MappedMemory> AllocMapped(int64_t size) override;

  const Driver& driver() const { return driver_; }
  PrimaryContext& context() { return context_; }
  const Target& target() const { return target_; }

  // Where kernels that are given no records flag faults. It is mapped memory, so that looking costs
  // no copy and no wait.
  CUdeviceptr fault_address() const { return fault_address_; }
  // Reports and clears what has been flagged so far.
  absl::Status TakeFault();

 private:
  CudaDevice(const Driver& driver, CUdevice device)
      : driver_(driver), context_(driver, device), streams_(context_), library_(context_) {}
  absl::Status ReadProperties(CUdevice device);
  absl::Status AllocateFaultFlag();
  absl::StatusOr<CUmodule> LoadModule(absl::string_view cubin);

  const Driver& driver_;
  PrimaryContext context_;
  CudaStreams streams_;
  MatmulLibrary library_;
  std::string name_;
  Target target_;
  std::atomic<uint32_t*> faults_ = nullptr;  // Null until a kernel is loaded.
  CUdeviceptr fault_address_ = 0;
  std::mutex mapped_mutex_;
  std::vector<void*> mapped_;

  // Modules stay until the device closes, as a captured graph may outlive its executable. They are
  // keyed by their cubins, so that loading one again costs nothing.
  std::mutex modules_mutex_;
  std::map<std::string, CUmodule> modules_;
};

}  // namespace crossfuse::cuda
