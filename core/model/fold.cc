// Computes once, at save time, what depends on weights alone. The same kernels' rules apply as in a
// run, so no result changes.
//
//   scale = weight * rsqrt(variance + 1e-5);  y = x * scale     =>     y = x * folded
#include <algorithm>

#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/model_file.h"
#include "crossfuse/program.h"
#include "model/rewrite.h"

namespace crossfuse {
namespace {

// A larger value is folded only if it frees as many bytes of weights, so that a quantized weight
// stays quantized.
constexpr double kSmallBytes = 16 << 10;

struct Facts {
  bool constant = false;
  int weight = -1;        // One of the tensors that it depends on.
  bool computes = false;  // It is more than a view or a wider copy of weights.
  int uses = 0;
  double freed = 0;  // Its share of the bytes of those tensors.
  bool folded = false, needed = false;
};

bool IsStatic(const Node& node) {
  return std::ranges::all_of(node.shape, &Expr::is_constant) &&
         std::ranges::all_of(node.sizes, &Expr::is_constant);
}

double Bytes(const Node& node) {
  double bytes = ByteSize(node.dtype);
  for (const Expr& size : node.shape) bytes *= static_cast<double>(size.constant());
  return bytes;
}

bool OnlyMoves(const Graph& graph, const Node& node) {
  using enum NodeKind;
  if (node.kind == kPointwise && node.op == Op::kCast) {
    return ByteSize(node.dtype) >= ByteSize(graph.dtype(node.operands[0]));
  }
  return node.kind == kInput || node.kind == kReshape || node.kind == kPermute ||
         node.kind == kBroadcast || node.kind == kSlice || node.kind == kWindow;
}

std::vector<Facts> Analyze(const ModelContents& model, const SavedEntry& entry) {
  const Graph& graph = entry.graph;
  std::vector<Facts> all(graph.size());
  for (int id = 0; id < graph.size(); ++id) {
    for (Value operand : graph.node(id).operands) ++all[operand.id].uses;
  }
  for (int id = 0; id < graph.size(); ++id) {
    const Node& node = graph.node(id);
    Facts& facts = all[id];
    // Whoever reads a buffer may depend on its strides.
    facts.constant = IsStatic(node) && !node.is_buffer();
    if (node.kind == NodeKind::kInput && node.ref >= entry.arguments()) {
      facts.weight = static_cast<int>(entry.tensors[node.ref - entry.arguments()]);
      facts.constant = !model.tensors[facts.weight].is_state;
      facts.freed = Bytes(node);
    }
    for (Value operand : node.operands) {
      const Facts& from = all[operand.id];
      facts.constant &= from.constant;
      facts.weight = facts.weight < 0 ? from.weight : facts.weight;
      facts.freed += from.freed / from.uses;
    }
    facts.computes = !OnlyMoves(graph, node);
  }
  for (Value output : graph.outputs()) all[output.id].needed = true;
  for (const auto& [input, value] : graph.updates())
    all[input.id].needed = all[value.id].needed = true;
  for (int id = graph.size() - 1; id >= 0; --id) {
    const Node& node = graph.node(id);
    Facts& facts = all[id];
    facts.needed |= !facts.constant;
    facts.folded = facts.needed && facts.constant && facts.computes && facts.weight >= 0 &&
                   Bytes(node) <= std::max(facts.freed, kSmallBytes) &&
                   std::ranges::count(graph.outputs(), Value{id}) == 0;
    if (!facts.needed || facts.folded) continue;
    for (Value operand : node.operands) all[operand.id].needed = true;
  }
  return all;
}

// The folded nodes' values, in order.
absl::StatusOr<std::vector<Tensor>> Compute(const ModelContents& model, const SavedEntry& entry,
                                            absl::Span<const Facts> facts, Device* device) {
  Graph constants;
  std::vector<Tensor> weights;
  std::vector<Value> renamed(facts.size());
  for (int id = 0; id < entry.graph.size(); ++id) {
    if (!facts[id].constant) continue;
    Node node = entry.graph.node(id);
    for (Value& operand : node.operands) operand = renamed[operand.id];
    if (node.kind == NodeKind::kInput) weights.push_back(model.tensors[facts[id].weight].value);
    renamed[id] = constants.Add(node);
    if (facts[id].folded) constants.Output(renamed[id]);
  }
  XF_ASSIGN_OR_RETURN(const auto program, Program::Create(std::move(constants), device));
  return program->Run({weights});
}

absl::Status Fold(ModelContents& model, SavedEntry& entry, Device* device) {
  const std::vector<Facts> facts = Analyze(model, entry);
  if (std::ranges::none_of(facts, &Facts::folded)) return absl::OkStatus();
  absl::StatusOr<std::vector<Tensor>> values = Compute(model, entry, facts, device);
  if (absl::IsOutOfRange(values.status())) return absl::OkStatus();  // It is a run's to report.
  XF_RETURN_IF_ERROR(values.status());
  std::vector<uint32_t> tensors;
  auto value = values->begin();
  Graph graph = RewriteGraph(entry.graph, [&](Graph& copy, int id) -> std::optional<Value> {
    const Node& node = entry.graph.node(id);
    if (!facts[id].needed) return Value();
    if (node.kind == NodeKind::kInput && facts[id].weight >= 0) tensors.push_back(facts[id].weight);
    if (!facts[id].folded) return std::nullopt;
    tensors.push_back(model.tensors.size());
    model.tensors.push_back({model.tensors[facts[id].weight].name + " (folded)", *value++});
    return copy.Input(node.dtype, node.shape);
  });
  XF_RETURN_IF_ERROR(graph.status());
  entry.graph = std::move(graph);
  entry.tensors = std::move(tensors);
  return absl::OkStatus();
}

void DropUnusedTensors(ModelContents& model) {
  std::vector<SavedTensor> used;
  std::vector<std::optional<uint32_t>> numbers(model.tensors.size());
  for (SavedEntry& entry : model.entries) {
    for (uint32_t& number : entry.tensors) {
      std::optional<uint32_t>& own = numbers[number];
      if (!own) {
        own = used.size();
        used.push_back(std::move(model.tensors[number]));
      }
      number = *own;
    }
  }
  model.tensors = std::move(used);
}

}  // namespace

absl::Status FoldWeights(ModelContents& model, Device* device) {
  XF_RETURN_IF_ERROR(Verify(model));
  if (!model.targets.empty() || !device->host_memory()) {
    return Invalid("weights are folded in host memory, and before any target is added");
  }
  for (SavedEntry& entry : model.entries) {
    XF_RETURN_IF_ERROR(WithContext(Fold(model, entry, device), entry.name));
  }
  DropUnusedTensors(model);
  return absl::OkStatus();
}

}  // namespace crossfuse
