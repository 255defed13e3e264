// A GPU's primary context, which PyTorch and the CUDA runtime share.
#pragma once

#include <atomic>
#include <mutex>

#include "crossfuse/device_api/status.h"
#include "driver.h"

namespace crossfuse::cuda {

// It is retained at its first use. A context takes hundreds of megabytes of its GPU, and a process
// usually works on one GPU of the many that it lists.
class PrimaryContext {
 public:
  PrimaryContext(const Driver& driver, CUdevice device) : driver_(driver), device_(device) {}
  ~PrimaryContext();

  const Driver& driver() const { return driver_; }
  // Calls the driver within a ScopedContext or a RelaxedContext.
  template <typename Scope, typename Function, typename... Arguments>
  absl::Status Call(absl::string_view action, Function function, Arguments... arguments) {
    const Scope scope(*this);
    XF_RETURN_IF_ERROR(scope.status());
    return driver_.Check(function(arguments...), action);
  }
  bool retained() const { return context_.load(std::memory_order_acquire) != nullptr; }

 private:
  friend class ScopedContext;
  CUresult Get(CUcontext* context);

  const Driver& driver_;
  const CUdevice device_;
  std::mutex mutex_;
  std::atomic<CUcontext> context_ = nullptr;
};

// Makes a context current until the end of a scope. A thread may have another one, or none at all:
// PyTorch's autograd threads start so.
class ScopedContext {
 public:
  explicit ScopedContext(PrimaryContext& context);
  ~ScopedContext();
  ScopedContext(const ScopedContext&) = delete;
  ScopedContext& operator=(const ScopedContext&) = delete;

  absl::Status status() const { return driver_.Check(result_, "entering the device's context"); }

 private:
  const Driver& driver_;
  CUresult result_;
  bool pushed_ = false;
};

// The same, for work other than launches and copies. While any thread captures a graph in CUDA's
// global mode, as PyTorch does, such work would end that capture unless its own mode is relaxed.
class RelaxedContext {
 public:
  explicit RelaxedContext(PrimaryContext& context) : mode_(context.driver()), scope_(context) {}

  absl::Status status() const { return scope_.status(); }

 private:
  class Mode {
   public:
    explicit Mode(const Driver& driver)
        : driver_(driver), exchanged_(driver.exchange_capture_mode(&other_) == CUDA_SUCCESS) {}
    ~Mode() {
      if (exchanged_) driver_.exchange_capture_mode(&other_);
    }

   private:
    const Driver& driver_;
    CUstreamCaptureMode other_ = CU_STREAM_CAPTURE_MODE_RELAXED;
    bool exchanged_;
  };

  Mode mode_;
  ScopedContext scope_;
};

}  // namespace crossfuse::cuda
