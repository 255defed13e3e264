// Compiling and running a graph.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "crossfuse/device.h"
#include "crossfuse/device_api/kernel.h"
#include "crossfuse/graph.h"
#include "crossfuse/tensor.h"

namespace crossfuse {

struct Arguments {
  absl::Span<const Tensor> inputs;
  absl::Span<const Literal> scalars;
  // Empty, or an entry for each of the graph's symbols. Those that are an input's size may be left
  // out.
  absl::Span<const std::optional<int64_t>> symbols;
};

// One call of the ABI's launch.
struct LaunchInfo {
  Device* device = nullptr;
  std::string name;  // After what the kernel does, such as "max_sum_exp".
  int device_kernels = 1;
  int64_t bytes_read = 0;  // Counting each element once.
  int64_t bytes_written = 0;
};

// The surroundings of a run. A framework overrides what it wants to own.
class Host {
 public:
  virtual ~Host() = default;

  // Uninitialized memory where the caller's tensors live: on `device`, or on the host if that is
  // null. It must be aligned to 64 bytes.
  virtual absl::StatusOr<Tensor> Allocate(DType dtype, const Sizes& sizes, const Sizes& strides,
                                          Device* device);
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
  virtual void OnLaunch(const LaunchInfo&) {}
  // Brackets work that touches nothing of the host's and may take long: compiling, and large
  // launches on a device that runs them at once. A Python host releases the interpreter's lock.
  virtual void BeginBlocking() {}
  virtual void EndBlocking() {}
};

struct CompileOptions {
  Numerics numerics;
  // The caller's tensors are in host memory whatever the device, and are copied there and back.
  bool offload = false;
  // A kernel's first launch times the plugin's variants of it, and the fastest is kept, on disk
  // too. CROSSFUSE_AUTOTUNE=1 sets this for every program.
  bool autotune = false;
  // The positions of inputs that the caller seldom has a further use for. A large result may be
  // written over one of them: see Host::IsUnshared.
  std::vector<int> donated;
};

// A graph, ready to run on one device. Plans and kernels are made when a call first needs them: a
// plan for each pattern of input strides, and kernel variants as the plugin asks. A call whose
// sizes, strides and alignments were seen before only looks up its steps and runs them.
// Thread-safe.
class Program {
 public:
  static absl::StatusOr<std::unique_ptr<Program>> Create(Graph graph, Device* device,
                                                         const CompileOptions& options = {});
  ~Program();

  const Graph& graph() const;
  Device* device() const;

  // An index out of range or an integer division by zero is an OutOfRange error, which names the
  // node's Label. On a borrowed stream, a device that can do so prints that error and fails the
  // stream's next wait and all later work, and Run does not wait. If an updated input shares memory
  // with another input, the run is refused with FailedPrecondition and nothing is changed.
  absl::StatusOr<std::vector<Tensor>> Run(const Arguments& arguments, Host* host = nullptr) const;

 private:
  class Impl;
  explicit Program(std::unique_ptr<Impl> impl);
  std::unique_ptr<Impl> impl_;
};

}  // namespace crossfuse
