// What a run asks of the program or framework around it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "crossfuse/device.h"
#include "crossfuse/tensor.h"

namespace crossfuse {

class Tracer;

// One call of the ABI's launch.
struct LaunchInfo {
  Device* device = nullptr;
  std::string name;  // After what the kernel does, such as "max_sum_exp".
  int device_kernels = 1;
  int64_t bytes_read = 0;  // Counting each element once.
  int64_t bytes_written = 0;
};

// One copy between the host and a device, which offloading makes.
struct CopyInfo {
  bool to_device = true;
  int64_t bytes = 0;
};

// The surroundings of a run. A framework overrides what it wants to own.
class Host {
 public:
  virtual ~Host() = default;

  // Uninitialized memory where the caller's tensors live: on `device`, or on the host if that is
  // null. It must be aligned to 64 bytes.
  virtual absl::StatusOr<Tensor> Allocate(DType dtype, const Sizes& sizes, const Sizes& strides,
                                          Device* device);
  // The same, for bytes that only this run's kernels touch. They hold all of its temporaries, so a
  // run usually asks once.
  virtual absl::StatusOr<Tensor> AllocateArena(int64_t bytes, Device* device);
  // A view of base's memory that starts `offset` elements after base's first.
  virtual absl::StatusOr<Tensor> View(const Tensor& base, const Sizes& sizes, const Sizes& strides,
                                      int64_t offset);
  // Runs the graph's call number `index`. `results` has an entry for each position up to the last
  // that a Result node names. Those that are named arrive with the type, sizes and strides that
  // they must have, and the host gives them memory.
  virtual absl::Status Call(int index, absl::string_view name, absl::Span<const Tensor> operands,
                            absl::Span<const int64_t> symbols, absl::Span<Tensor> results);

  // A borrowed stream on which to launch without waiting. With none, the run uses the default
  // stream and has ended when Run returns. A failed check on a borrowed stream stops the device,
  // as an assertion does: see Program::Run.
  virtual std::optional<xf_stream> Stream() { return std::nullopt; }
  // The run will not look at this input again, and what it has launched is ordered before any reuse
  // of the memory. A host that holds the last reference can free it now. Not every input is named.
  virtual void Release(int /*input*/) {}
  // Whether nothing but this run can still see the memory of this donated input. If not, it is
  // copied before it is written over.
  virtual bool IsUnshared(int /*input*/) { return false; }
  // When offloading, an input that does not change can stay on the device. A run that only reads an
  // input asks for an earlier copy of it, and if there is none, makes one and offers it.
  virtual std::optional<Tensor> FindCopy(int /*input*/) { return std::nullopt; }
  virtual void OfferCopy(int /*input*/, const Tensor& /*copy*/) {}
  // Called for each launch in order, though perhaps only when several have run.
  virtual void OnLaunch(const LaunchInfo&) {}
  virtual void OnCopy(const CopyInfo&) {}
  // What a profiler wants to see of this run, if anything.
  virtual Tracer* tracer() { return nullptr; }
  // Brackets work that touches nothing of the host's and may take long: compiling, and large
  // launches on a device that runs them at once. A Python host releases the interpreter's lock.
  virtual void BeginBlocking() {}
  virtual void EndBlocking() {}
};

}  // namespace crossfuse
