#include "model/rewrite.h"

namespace crossfuse {

Graph RewriteGraph(const Graph& graph,
                   absl::FunctionRef<std::optional<Value>(Graph& copy, int id)> replace) {
  Graph copy;
  for (const auto& [name, symbol] : graph.symbols()) copy.Symbol(name, symbol.min(), symbol.max());
  for (const auto& [margin, message] : graph.requirements()) copy.Require(margin, message);
  std::vector<Value> renamed;
  for (int id = 0; id < graph.size(); ++id) {
    std::optional<Value> value = replace(copy, id);
    if (!value) {
      Node node = graph.node(id);
      for (Value& operand : node.operands) operand = renamed[operand.id];
      value = copy.Add(node);
    }
    renamed.push_back(*value);
  }
  for (Value output : graph.outputs()) copy.Output(renamed[output.id]);
  for (const auto& [input, value] : graph.updates()) {
    copy.Update(renamed[input.id], renamed[value.id]);
  }
  return copy;
}

}  // namespace crossfuse
