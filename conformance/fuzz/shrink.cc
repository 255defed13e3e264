// Tries one small edit after another, and keeps each under which the case still fails.
#include <algorithm>
#include <functional>
#include <optional>
#include <set>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_set.h"
#include "absl/hash/hash.h"
#include "absl/strings/str_cat.h"
#include "crossfuse/conformance/fuzz.h"

namespace crossfuse::conformance {
namespace {

// The changes to make while copying a case. What no output or update needs is left out.
struct Edit {
  explicit Edit(const Case& c) : outputs(c.graph.outputs()), updates(c.graph.updates()) {}

  std::vector<Value> outputs;
  std::vector<InputUpdate> updates;
  Value target;                     // A node to replace,
  Value replacement;                // by this earlier one, or else by a new input
  std::string fill;                 // that is filled so.
  std::optional<int> fixed_symbol;  // Becomes its value in the first round.
  int64_t old_size = -1, new_size = -1;
};

std::vector<bool> LiveNodes(const Graph& graph, const Edit& edit) {
  std::vector<bool> live(graph.size(), false);
  for (const Value x : edit.outputs) live[x.id] = true;
  for (const auto& [input, value] : edit.updates) live[input.id] = live[value.id] = true;
  for (int id = graph.size() - 1; id >= 0; --id) {
    if (!live[id]) continue;
    if (id != edit.target.id) {
      for (const Value operand : graph.node(id).operands) live[operand.id] = true;
    } else if (edit.replacement.valid()) {
      live[edit.replacement.id] = true;
    }
  }
  return live;
}

std::string UnusedName(const Graph& graph) {
  absl::flat_hash_set<std::string> names;
  for (int id = 0; id < graph.size(); ++id) names.insert(graph.node(id).name);
  for (int i = 0;; ++i) {
    if (std::string name = absl::StrCat("x", i); !names.contains(name)) return name;
  }
}

std::optional<Case> Rebuild(const Case& old, const Edit& edit) {
  Case c = old;
  c.graph = Graph();
  c.inputs.clear();
  std::vector<Expr> symbols;
  for (const auto& [name, expr] : old.graph.symbols()) {
    if (edit.fixed_symbol != symbols.size()) {
      symbols.push_back(c.graph.Symbol(name, expr.min(), expr.max()));
    } else if (old.rounds[0].contains(name)) {
      symbols.emplace_back(old.rounds[0].at(name));
      for (Round& round : c.rounds) round.erase(name);
    } else {
      return std::nullopt;
    }
  }
  const auto rewrite = [&](const Expr& e) {
    return Substitute(e, [&](const Expr& symbol) { return symbols[symbol.var().index]; });
  };
  const std::vector<bool> live = LiveNodes(old.graph, edit);
  std::vector<Value> values(old.graph.size());
  for (int id = 0; id < old.graph.size(); ++id) {
    if (!live[id]) continue;
    Node node = old.graph.node(id);
    for (Expr& size : node.shape) size = size == edit.old_size ? edit.new_size : rewrite(size);
    for (Expr& size : node.sizes) size = rewrite(size);
    node.offset = rewrite(node.offset);
    for (Value& operand : node.operands) operand = values[operand.id];
    if (id != edit.target.id) {
      values[id] = c.graph.Add(node);
      if (node.operands.empty() && old.inputs.contains(node.name)) {
        c.inputs[node.name] = old.inputs.at(node.name);
      }
    } else if (edit.replacement.valid()) {
      values[id] = values[edit.replacement.id];
    } else {
      const std::string name = UnusedName(old.graph);
      values[id] = c.graph.Input(node.dtype, node.shape, name);
      c.inputs[name].fill = edit.fill;
    }
  }
  for (const auto& [input, value] : edit.updates) {
    c.graph.Update(values[input.id], values[value.id]);
  }
  for (const Value x : edit.outputs) c.graph.Output(values[x.id]);
  if (!c.graph.status().ok()) return std::nullopt;
  return c;
}

// Sizes below this one, the boldest first.
std::vector<int64_t> Smaller(int64_t size) {
  std::set<int64_t> sizes = {1, 2, 3, size / 16, size / 2, size - size / 4};
  if (size <= 32) sizes.insert(size - 1);
  std::erase_if(sizes, [&](int64_t s) { return s < 1 || s >= size; });
  return {sizes.begin(), sizes.end()};
}

class Shrinker {
 public:
  Shrinker(Case c, absl::FunctionRef<bool(const Case&)> fails)
      : best_(std::move(c)), fails_(fails) {
    tried_.insert(absl::HashOf(PrintCase(best_)));
  }

  Case Run() && {
    Try(Edit(best_));
    while (DropRounds() || DropResults() || StopEarlier() || LowerSymbols() || CutNodes() ||
           FixSymbols() || LowerSizes() || SimplifyInputs()) {
    }
    return std::move(best_);
  }

 private:
  // No case is tried twice, which also makes the search end.
  bool Try(Case candidate) {
    if (!tried_.insert(absl::HashOf(PrintCase(candidate))).second || !fails_(candidate))
      return false;
    best_ = std::move(candidate);
    return true;
  }
  bool Try(const Edit& edit) {
    std::optional<Case> candidate = Rebuild(best_, edit);
    return candidate && Try(*std::move(candidate));
  }
  bool TryChanging(absl::FunctionRef<void(Case&)> change) {
    Case candidate = best_;
    change(candidate);
    return Try(std::move(candidate));
  }

  bool DropRounds() {
    for (size_t i = 0; best_.rounds.size() > 1 && i < best_.rounds.size(); ++i) {
      if (TryChanging([&](Case& c) { c.rounds.erase(c.rounds.begin() + i); })) return true;
    }
    return false;
  }

  bool DropResults() {
    const size_t outputs = best_.graph.outputs().size();
    const size_t count = outputs + best_.graph.updates().size();
    for (size_t i = 0; count > 1 && i < count; ++i) {
      Edit edit(best_);
      if (i < outputs) {
        edit.outputs.erase(edit.outputs.begin() + i);
      } else {
        edit.updates.erase(edit.updates.begin() + (i - outputs));
      }
      if (Try(edit)) return true;
    }
    return false;
  }

  bool StopEarlier() {
    for (int id = 0; id + 1 < best_.graph.size(); ++id) {
      const Node& node = best_.graph.node(id);
      if (node.operands.empty() || node.kind == NodeKind::kCall) continue;
      Edit edit(best_);
      edit.outputs = {Value{id}};
      edit.updates.clear();
      if (Try(edit)) return true;
    }
    return false;
  }

  bool CutNodes() {
    const Graph graph = best_.graph;
    for (int id = graph.size() - 1; id >= 0; --id) {
      const Node& node = graph.node(id);
      if (node.operands.empty() || node.kind == NodeKind::kCall) continue;
      Edit edit(best_);
      edit.target = Value{id};
      // Zeros are safe as indices, and the default is not.
      for (const char* fill : {"", IsFloat(node.dtype) ? "special" : "integers:0:1"}) {
        edit.fill = fill;
        if (Try(edit)) return true;
      }
      for (const Value operand : node.operands) {
        edit.replacement = operand;
        if (graph.shape(operand) == node.shape && Try(edit)) return true;
      }
    }
    return false;
  }

  bool LowerSymbols() {
    const std::vector<Round> rounds = best_.rounds;
    for (size_t i = 0; i < rounds.size(); ++i) {
      for (const auto& [name, value] : rounds[i]) {
        for (const int64_t smaller : Smaller(value)) {
          if (TryChanging([&](Case& c) { c.rounds[i][name] = smaller; })) return true;
        }
      }
    }
    return false;
  }

  bool FixSymbols() {
    for (int i = 0; i < best_.graph.symbols().size(); ++i) {
      Edit edit(best_);
      edit.fixed_symbol = i;
      if (Try(edit)) return true;
    }
    return false;
  }

  bool LowerSizes() {
    std::set<int64_t, std::greater<>> sizes;
    for (const Value input : best_.graph.inputs()) {
      for (const Expr& size : best_.graph.shape(input)) {
        if (size.is_constant()) sizes.insert(size.constant());
      }
    }
    for (const int64_t size : sizes) {
      for (const int64_t smaller : Smaller(size)) {
        Edit edit(best_);
        edit.old_size = size;
        edit.new_size = smaller;
        if (Try(edit)) return true;
      }
    }
    return false;
  }

  bool SimplifyInputs() {
    const std::map<std::string, InputSpec> inputs = best_.inputs;
    for (const auto& [name, spec] : inputs) {
      for (const auto list :
           {&InputSpec::order, &InputSpec::steps, &InputSpec::gaps, &InputSpec::strides}) {
        if (TryChanging([&](Case& c) { (c.inputs[name].*list).clear(); })) return true;
      }
      if (TryChanging([&](Case& c) { c.inputs[name].offset = 0; })) return true;
      if (TryChanging([&](Case& c) { c.inputs[name].data.clear(); })) return true;
    }
    return false;
  }

  Case best_;
  absl::FunctionRef<bool(const Case&)> fails_;
  absl::flat_hash_set<size_t> tried_;
};

}  // namespace

Case Shrink(Case c, absl::FunctionRef<bool(const Case&)> fails) {
  return Shrinker(std::move(c), fails).Run();
}

}  // namespace crossfuse::conformance
