// What a saved model holds, and the file that holds it.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "crossfuse/device.h"
#include "crossfuse/graph.h"
#include "crossfuse/internal/precompiled.h"
#include "crossfuse/tensor.h"

namespace crossfuse {

// A file has version 2 only if it has routines.
inline constexpr uint32_t kModelFormatVersion = 2;
inline constexpr absl::string_view kModelMagic = "\x89XFM";

// A weight [n, k] with the order {0, 1} lies as [n / panel, k, panel], in row-major order.
struct Packing {
  int64_t panel = 0;  // 0 if it lies as its strides say.
  Dims order;
};

struct SavedTensor {
  std::string name;
  Tensor value;  // In host memory. State whose `base` is null starts as zeros.
  bool is_state = false;
  Packing packing;  // Of the bytes of `value`, whose strides are then only those to unpack it to.
};

struct SavedEntry {
  std::string name;  // Empty for a graph that only routines run.
  Graph graph;
  std::vector<uint32_t> tensors;  // The graph's last inputs. The caller gives those before them.
  std::vector<int64_t> example;   // A typical value for each symbol.
  uint32_t results = 0;  // The caller gets so many outputs. The rest exist only for their checks.
  // If it is not negative, the entry point runs this routine, whose first step is the graph.
  int32_t routine = -1;

  int arguments() const { return static_cast<int>(graph.inputs().size() - tensors.size()); }
};

// A routine's values are tensors, numbered in order: its arguments, and then each step's results. A
// number is a tensor of one element.
struct SavedStep {
  enum class Kind : uint8_t {
    // Runs the entry callees[0]. Its last operands are the values of `symbols`.
    kGraph,
    // Runs the routine callees[0] on the other operands if the first holds, and else callees[1].
    kCond,
    // While the routine callees[0] says so, callees[1] replaces the `carried` first operands.
    kWhile,
    // Runs callees[0] on the other operands, as often as the first says. Its `carried` first
    // results
    // replace as many operands, and the rest are stacked.
    kRepeat,
  };

  Kind kind = Kind::kGraph;
  std::vector<uint32_t> callees, operands, symbols;
  uint32_t carried = 0;
};

// It calls only the routines before it.
struct SavedRoutine {
  uint32_t arguments = 0;
  std::vector<SavedStep> steps;
  std::vector<uint32_t> results;
};

struct SavedKernel {
  std::string description, variant;
  absl::string_view artifact;
  uint64_t checksum = 0;  // Of the artifact, which is checked only when it is used.
};

struct SavedPlan {
  uint32_t entry = 0;
  PrecompiledPlan plan;
};

struct SavedTarget {
  std::string plugin, target, compiler;
  std::vector<SavedKernel> kernels;
  std::shared_ptr<const void> owner;  // Of the artifacts.
  std::vector<SavedPlan> plans;
};

struct ModelContents {
  std::vector<SavedTensor> tensors;
  std::vector<SavedEntry> entries;
  std::vector<SavedTarget> targets;
  std::vector<SavedRoutine> routines;
};

// The graph that gives an entry point's results, in a verified model.
const SavedEntry& LastGraph(const ModelContents& model, const SavedEntry& entry);

uint64_t Checksum(absl::string_view bytes);
absl::StatusOr<uint64_t> ChecksumOfFile(const std::string& path);

// Whether each symbol is in its range, and the inputs' layouts can be computed from them.
absl::Status VerifySizes(const Graph& graph, absl::Span<const int64_t> sizes);
// Whether each graph takes the tensors that it names, updates only state and needs no host.
absl::Status Verify(const ModelContents& model);

// The results point into the bytes, which must be aligned to 64, and share their owner.
absl::StatusOr<ModelContents> ParseModel(absl::string_view bytes,
                                         const std::shared_ptr<const void>& owner,
                                         bool check_weights);
// Maps the file.
absl::StatusOr<ModelContents> ReadModel(const std::string& path, bool check_weights);
// The file appears whole or not at all. Tensors with equal bytes share them.
absl::Status WriteModel(const ModelContents& model, const std::string& path);

// The same for every plugin that loads this one's artifacts.
absl::StatusOr<std::string> IdentifyCompiler(const Plugin& plugin);
// The one whose kernels the device should use, or null if it should compile its own. If it can do
// neither, the error names the command that adds them to the file at `path`.
absl::StatusOr<SavedTarget*> ChooseTarget(std::vector<SavedTarget>& targets, const Device& device,
                                          const std::string& path);
// Replaces what depends on weights alone by its value, which the device computes.
absl::Status FoldWeights(ModelContents& model, Device* device);
// Compiles kernels that serve each entry at all of its sizes. They replace any that the model had
// for this target. Weights are packed if the plugin wants that.
absl::Status AddTarget(ModelContents& model, const Plugin& plugin, const std::string& target);

}  // namespace crossfuse
