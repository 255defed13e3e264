// Running a saved model.
//
//   std::shared_ptr<const Model> model = Model::Load("model.xfm",
//   FindDevice("cpu").value()).value(); std::unique_ptr<ModelState> state =
//   ModelState::Create(model).value(); std::vector<Tensor> results = state->Run("forward", {ids,
//   mask}).value();
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "crossfuse/device.h"
#include "crossfuse/host.h"
#include "crossfuse/tensor.h"

namespace crossfuse {

struct LoadOptions {
  // Kernels in a file are machine code. Without them, the plugin compiles from the graphs.
  bool use_kernels = true;
  // Reads all weights once, to find damage. Without it, each page is read when it is first used.
  bool check_weights = true;
};

struct EntryPoint {
  struct Port {
    std::string name;  // Empty for a result.
    std::string type;  // Such as "f32[s0, 384]".
  };
  std::string name;
  std::vector<Port> inputs, outputs;
};

// Graphs and weights, on one device. It never changes, and any number of threads may share it.
class Model {
 public:
  // The file is mapped. It may be replaced or removed while the model lives, but not written to.
  static absl::StatusOr<std::shared_ptr<const Model>> Load(const std::string& path, Device* device,
                                                           const LoadOptions& options = {});
  ~Model();

  Device* device() const;
  const std::vector<EntryPoint>& entries() const;

 private:
  friend class ModelState;
  struct Impl;
  explicit Model(std::unique_ptr<Impl> impl);
  std::unique_ptr<Impl> impl_;
};

// What one caller owns: the buffers that entries update, such as a cache of keys and values, and
// the memory of temporaries. One thread uses it at a time.
class ModelState {
 public:
  // It starts with the values that were saved.
  static absl::StatusOr<std::unique_ptr<ModelState>> Create(std::shared_ptr<const Model> model);
  ~ModelState();

  absl::Status Reset();
  absl::StatusOr<std::unique_ptr<ModelState>> Copy() const;

  // An empty name stands for the first entry. Inputs may be on the host or on the model's device.
  // The results are fresh and row-major, and are on the device only if some input is. The run has
  // ended on return. If the error ends in "may have been updated", so may the state.
  absl::StatusOr<std::vector<Tensor>> Run(absl::string_view entry, absl::Span<const Tensor> inputs,
                                          std::vector<LaunchInfo>* launches = nullptr);

 private:
  explicit ModelState(std::shared_ptr<const Model> model);
  absl::Status Take(absl::Span<const Tensor> values);

  std::shared_ptr<const Model> model_;
  std::vector<Tensor> tensors_;              // All of the model's, with its own copy of the state.
  std::vector<std::vector<Tensor>> inputs_;  // For each entry. The caller's come first.
  std::vector<Tensor> arenas_;
};

}  // namespace crossfuse
