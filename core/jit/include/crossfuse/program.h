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
#include "crossfuse/host.h"
#include "crossfuse/tensor.h"

namespace crossfuse {

struct Precompiled;

struct Arguments {
  absl::Span<const Tensor> inputs;
  absl::Span<const Literal> scalars;
  // Empty, or an entry for each of the graph's symbols. Those that are an input's size may be left
  // out.
  absl::Span<const std::optional<int64_t>> symbols;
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
  // Consecutive launches are replayed as the device's own kind of graph, if it has one.
  // CROSSFUSE_REPLAY=1 sets this for every program.
  bool replay = false;
  // Large matrix products may go to the vendor's library, if the device has one.
  bool library = true;
  // A saved model's account of the kernels that it holds.
  std::shared_ptr<const Precompiled> precompiled;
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
