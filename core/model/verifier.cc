#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/model_file.h"
#include "model/packing.h"
#include "model/routines.h"

namespace crossfuse {
namespace {

absl::Status VerifyEntry(const ModelContents& model, const SavedEntry& entry) {
  const Graph& graph = entry.graph;
  XF_RETURN_IF_ERROR(graph.status());
  if (!graph.calls().empty() || !graph.scalars().empty()) {
    return Invalid("its graph has calls or scalars, which need a host");
  }
  if (entry.tensors.size() > graph.inputs().size() || entry.results > graph.outputs().size()) {
    return Invalid("its tensors or results do not fit its graph");
  }
  XF_RETURN_IF_ERROR(VerifySizes(graph, entry.example));
  for (size_t i = 0; i < entry.tensors.size(); ++i) {
    if (entry.tensors[i] >= model.tensors.size()) return Invalid("it names a missing tensor");
    const auto& [name, value, is_state, packing] = model.tensors[entry.tensors[i]];
    const Node& input = graph.node(graph.inputs()[entry.arguments() + i]);
    if (input.dtype != value.dtype ||
        input.shape != Shape(value.sizes.begin(), value.sizes.end())) {
      return Invalid("it takes ", name, " with another type or shape");
    }
  }
  for (const InputUpdate& update : graph.updates()) {
    const Node& input = graph.node(update.input);
    const int place = input.ref - entry.arguments();
    if (place < 0 || !model.tensors[entry.tensors[place]].is_state) {
      return Invalid("it updates ", input.name, ", which is not state");
    }
    if (std::ranges::count(entry.tensors, entry.tensors[place]) > 1) {
      return Invalid("it updates ", input.name, ", which it takes twice");
    }
  }
  for (Value output : graph.outputs()) {
    while (graph.node(output).kind == NodeKind::kAlias) output = graph.node(output).operands[0];
    if (graph.node(output).kind == NodeKind::kInput) {
      return Invalid("a result shares memory with ", graph.node(output).name);
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status VerifySizes(const Graph& graph, absl::Span<const int64_t> sizes) {
  if (sizes.size() != graph.symbols().size()) return Invalid("its sizes do not fit its symbols");
  for (size_t i = 0; i < sizes.size(); ++i) {
    const auto& [name, symbol] = graph.symbols()[i];
    if (sizes[i] < symbol.min()) return Invalid(name, " is ", sizes[i], ", below ", symbol.min());
    if (sizes[i] > symbol.max()) return Invalid(name, " is ", sizes[i], ", above ", symbol.max());
  }
  for (Value input : graph.inputs()) {
    double elements = 1;
    for (const Expr& size : graph.shape(input)) {
      elements *= std::max(1.0, static_cast<double>(MagnitudeBound(size, sizes)));
    }
    if (elements > kMaxElements) return Invalid("its sizes are too large");
  }
  return absl::OkStatus();
}

absl::Status Verify(const ModelContents& model) {
  if (model.entries.empty() || model.entries[0].name.empty())
    return Invalid("it has no entry point");
  for (const SavedTensor& tensor : model.tensors) {
    const auto& [name, value, is_state, packing] = tensor;
    if (value.rank() > kMaxRank) return Invalid(name, " has more than ", kMaxRank, " dims");
    XF_RETURN_IF_ERROR(WithContext(value.CheckLayout(), name));
    if (!value.base && !is_state && value.numel() > 0) return Invalid(name, " has no data");
    XF_RETURN_IF_ERROR(VerifyPacking(tensor));
  }
  absl::flat_hash_set<absl::string_view> names;
  for (const SavedEntry& entry : model.entries) {
    // Those that only routines run come last.
    const bool is_late = names.contains("");
    if ((!names.insert(entry.name).second || is_late) && !entry.name.empty()) {
      return Invalid("each entry point needs a name of its own");
    }
    XF_RETURN_IF_ERROR(WithContext(VerifyEntry(model, entry), "the entry point " + entry.name));
  }
  XF_RETURN_IF_ERROR(VerifyRoutines(model));
  if (model.routines.empty() && names.contains("")) return Invalid("an entry point has no name");
  for (const SavedTarget& target : model.targets) {
    for (const auto& [entry, plan] : target.plans) {
      if (entry >= model.entries.size()) return Invalid("a plan is for a missing entry point");
      XF_RETURN_IF_ERROR(
          WithContext(VerifySizes(model.entries[entry].graph, plan.sizes), "a plan"));
    }
  }
  return absl::OkStatus();
}

}  // namespace crossfuse
