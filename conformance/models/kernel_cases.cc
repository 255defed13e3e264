// Cuts a graph where the compiler does:
//
//   h = exp(x)             launch 0        case 0: x = input, output exp(x)
//   y = matmul(h, w)       launch 1   =>   case 1: h, w = inputs, output matmul(h, w)
#include <algorithm>
#include <set>

#include "crossfuse/conformance/arguments.h"
#include "crossfuse/conformance/models.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/planning.h"
#include "crossfuse/reference.h"

namespace crossfuse::conformance {
namespace {

using Ids = std::set<int>;

struct Piece {
  Ids own;    // The nodes that the launch computes.
  Ids roots;  // Those that someone else needs.
};

// Which nodes go where. One that no launch names, as the compiler has folded it away, goes with
// each of its users.
class Cut {
 public:
  Cut(const Graph& graph, absl::Span<const PlannedLaunch> launches) : graph_(graph) {
    for (const PlannedLaunch& launch : launches) {
      Ids& own = pieces_.emplace_back().own;
      for (Value x : launch.nodes) {
        if (!graph.node(x).operands.empty()) own.insert(x.id);
      }
      computed_.insert(own.begin(), own.end());
    }
    for (size_t i = 0; i < pieces_.size(); ++i) Demand(pieces_[i].own, pieces_[i].own, i);
    Ids results;
    for (Value x : graph.outputs()) results.insert(x.id);
    for (const InputUpdate& update : graph.updates()) results.insert(update.value.id);
    Demand(results, {}, pieces_.size());
  }

  const std::vector<Piece>& pieces() const { return pieces_; }

  bool IsGiven(int id, const Ids& own) const {
    return graph_.node(id).kind == NodeKind::kInput ||
           (computed_.contains(id) && !own.contains(id));
  }

  // The roots and all that they need, back to what is given.
  Ids Needed(Ids roots, const Ids& own) const {
    for (auto id = roots.rbegin(); id != roots.rend(); ++id) {
      if (IsGiven(*id, own)) continue;
      for (Value operand : graph_.node(*id).operands) roots.insert(operand.id);
    }
    return roots;
  }

 private:
  // What they are given comes from the last launch before `end` that computes it.
  void Demand(const Ids& roots, const Ids& own, size_t end) {
    for (int id : Needed(roots, own)) {
      if (!IsGiven(id, own)) continue;
      const auto earlier = absl::MakeSpan(pieces_).first(end);
      const auto source = std::find_if(earlier.rbegin(), earlier.rend(),
                                       [&](const Piece& piece) { return piece.own.contains(id); });
      if (source != earlier.rend()) source->roots.insert(id);
    }
  }

  const Graph& graph_;
  std::vector<Piece> pieces_;
  Ids computed_;
};

Graph WithSymbolsOf(const Graph& graph) {
  Graph empty;
  for (const auto& [name, expr] : graph.symbols()) empty.Symbol(name, expr.min(), expr.max());
  return empty;
}

Value Copy(Node node, absl::Span<const Value> copies, Graph& to) {
  for (Value& operand : node.operands) operand = copies[operand.id];
  return to.Add(node);
}

// The reference's value of each of these nodes.
absl::StatusOr<std::map<int, Tensor>> Evaluate(const Graph& graph, const CaseArguments& arguments,
                                               const Ids& wanted) {
  Graph probe = WithSymbolsOf(graph);
  std::vector<Value> copies;
  for (int id = 0; id < graph.size(); ++id) copies.push_back(Copy(graph.node(id), copies, probe));
  for (int id : wanted) probe.Output(copies[id]);
  XF_ASSIGN_OR_RETURN(const std::vector<Tensor> outputs, RunReference(probe, arguments.View()));
  std::map<int, Tensor> values;
  for (int id : wanted) values.emplace(id, outputs[values.size()]);
  return values;
}

absl::StatusOr<Case> MakeCase(const Case& model, const Cut& cut, const Piece& piece,
                              const std::map<int, Tensor>& values, const CaseArguments& arguments) {
  const Graph& graph = model.graph;
  Case c = {.graph = WithSymbolsOf(graph), .deterministic = model.deterministic};
  for (size_t i = 0; i < graph.symbols().size(); ++i) {
    c.rounds[0][graph.symbols()[i].name] = arguments.symbols[i];
  }
  Ids outputs = piece.roots, wanted = piece.roots;
  for (const auto& [input, value] : graph.updates()) {
    if (outputs.erase(value.id) != 0) wanted.insert(input.id);
  }
  std::vector<Value> copies(graph.size());
  for (int id : cut.Needed(wanted, piece.own)) {
    const Node& node = graph.node(id);
    const bool is_argument = node.kind == NodeKind::kInput || node.kind == NodeKind::kScalar;
    if (!is_argument && !cut.IsGiven(id, piece.own)) {
      copies[id] = Copy(node, copies, c.graph);
      continue;
    }
    const std::string name = is_argument ? node.name : absl::StrCat("node_", id);
    copies[id] = node.kind == NodeKind::kScalar ? c.graph.Scalar(node.dtype, name)
                                                : c.graph.Input(node.dtype, node.shape, name);
    InputSpec& spec = c.inputs[name];
    if (is_argument && model.inputs.contains(name)) spec = model.inputs.at(name);
    spec.fill.clear();
    XF_ASSIGN_OR_RETURN(spec.data, DataOf(values.at(id)));
  }
  for (int id : outputs) c.graph.Output(copies[id]);
  for (const auto& [input, value] : graph.updates()) {
    if (piece.roots.contains(value.id)) c.graph.Update(copies[input.id], copies[value.id]);
  }
  XF_RETURN_IF_ERROR(c.graph.status());
  return c;
}

}  // namespace

absl::StatusOr<std::vector<Case>> KernelCases(const Case& model, const Device& device) {
  const Graph& graph = model.graph;
  if (!graph.calls().empty() || model.expect_fault) {
    return Invalid("a model makes no call, and expects no fault");
  }
  XF_ASSIGN_OR_RETURN(const CaseArguments arguments, MakeArguments(model, model.rounds[0]));
  XF_ASSIGN_OR_RETURN(
      const std::vector<PlannedLaunch> launches,
      PlanLaunches(graph, arguments.View(), {.numerics = {.deterministic = model.deterministic}},
                   &device.plugin(), device.target()));
  const Cut cut(graph, launches);
  Ids given;
  for (Value x : graph.inputs()) given.insert(x.id);
  for (Value x : graph.scalars()) given.insert(x.id);
  for (const Piece& piece : cut.pieces()) {
    for (int id : cut.Needed(piece.roots, piece.own)) {
      if (cut.IsGiven(id, piece.own)) given.insert(id);
    }
  }
  XF_ASSIGN_OR_RETURN(const auto values, Evaluate(graph, arguments, given));
  std::vector<Case> cases;
  for (size_t i = 0; i < launches.size(); ++i) {
    // It does a part of some node, and the launch that does the last part has the case for both.
    if (cut.pieces()[i].roots.empty()) continue;
    XF_ASSIGN_OR_RETURN(cases.emplace_back(),
                        MakeCase(model, cut, cut.pieces()[i], values, arguments));
    cases.back().name = absl::StrCat(i, "_", launches[i].info.name);
  }
  return cases;
}

}  // namespace crossfuse::conformance
