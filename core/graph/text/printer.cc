#include <algorithm>
#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "crossfuse/text.h"
#include "graph/text/lexer.h"

namespace crossfuse {
namespace {

using absl::StrAppend;
using absl::StrCat;

std::string Quote(absl::string_view text) { return StrCat("\"", absl::CEscape(text), "\""); }

template <typename T>
std::string Integers(const std::vector<T>& values) {
  return StrCat("[", absl::StrJoin(values, ", "), "]");
}

class Printer {
 public:
  explicit Printer(const Graph& graph) : graph_(graph) {
    absl::flat_hash_set<std::string> taken;
    for (int id = 0; id < graph.size(); ++id) {
      const Node& node = graph.node(id);
      const bool named = (node.kind == NodeKind::kInput || node.kind == NodeKind::kScalar) &&
                         text::IsWord(node.name) && !text::IsLiteralWord(node.name) &&
                         taken.insert(node.name).second;
      names_.push_back(named ? node.name : StrCat("%", id));
    }
  }

  std::string Print() const {
    std::string out = StrCat("crossfuse ", text::kVersion, "\n");
    for (const SymbolInfo& symbol : graph_.symbols()) {
      StrAppend(&out, "symbol ", symbol.name);
      if (symbol.expr.min() != 0) StrAppend(&out, " >= ", symbol.expr.min());
      if (symbol.expr.max() != kNoUpperBound) StrAppend(&out, " <= ", symbol.expr.max());
      out += '\n';
    }
    for (int id = 0; id < graph_.size(); ++id) {
      const Node& node = graph_.node(id);
      std::string line = StrCat(names_[id], " = ", Definition(node, names_[id]));
      if (!node.operands.empty() && node.kind != NodeKind::kCall) {
        line.resize(std::max<size_t>(line.size(), kTypeColumn), ' ');
        StrAppend(&line, "  # ", Type(node));
      }
      StrAppend(&out, line, "\n");
    }
    const absl::flat_hash_set<Expr> implied = ImpliedRequirements();
    for (const Requirement& requirement : graph_.requirements()) {
      if (implied.contains(requirement.expr)) continue;
      StrAppend(&out, "require ", graph_.Describe(requirement.expr), " >= 0 ",
                Quote(requirement.message), "\n");
    }
    for (const InputUpdate& update : graph_.updates()) {
      StrAppend(&out, "update ", names_[update.input.id], " = ", names_[update.value.id], "\n");
    }
    if (!graph_.outputs().empty()) StrAppend(&out, "output ", Names(graph_.outputs()), "\n");
    return out;
  }

 private:
  static constexpr size_t kTypeColumn = 48;

  // Those that adding the nodes again would bring back.
  absl::flat_hash_set<Expr> ImpliedRequirements() const {
    if (graph_.requirements().empty()) return {};
    Graph copy;
    for (const SymbolInfo& symbol : graph_.symbols()) {
      copy.Symbol(symbol.name, symbol.expr.min(), symbol.expr.max());
    }
    for (int id = 0; id < graph_.size(); ++id) copy.Add(graph_.node(id));
    for (const InputUpdate& update : graph_.updates()) copy.Update(update.input, update.value);
    absl::flat_hash_set<Expr> implied;
    for (const Requirement& requirement : copy.requirements()) implied.insert(requirement.expr);
    return implied;
  }

  std::string Names(absl::Span<const Value> values) const {
    return absl::StrJoin(values, ", ", [&](std::string* out, Value x) { *out += names_[x.id]; });
  }

  std::string Exprs(const std::vector<Expr>& exprs) const {
    const auto append = [&](std::string* out, const Expr& e) { *out += graph_.Describe(e); };
    return StrCat("[", absl::StrJoin(exprs, ", ", append), "]");
  }

  std::string Type(const Node& node) const { return StrCat(Name(node.dtype), Exprs(node.shape)); }

  std::string Contraction(const Node& node) const {
    const ContractDims& dims = node.contraction;
    const bool is_matmul = std::ranges::all_of(node.operands, [&](Value x) {
      return graph_.dtype(x) == node.dtype && graph_.rank(x) == node.rank();
    });
    if (is_matmul && dims == ContractDims::OfMatmul(node.rank())) {
      return StrCat("matmul(", Names(node.operands), ")");
    }
    const auto pair = [](absl::string_view label, const Dims& a, const Dims& b) {
      return StrCat(", ", label, "=[", Integers(a), ", ", Integers(b), "]");
    };
    return StrCat("contract(", Names(node.operands), ", ", Name(node.dtype),
                  pair("summed", dims.a_summed, dims.b_summed),
                  dims.a_batch.empty() ? "" : pair("batch", dims.a_batch, dims.b_batch), ")");
  }

  std::string Definition(const Node& node, const std::string& name) const {
    const absl::Span<const Value> operands = node.operands;
    const std::string x = operands.empty() ? "" : names_[operands[0].id];
    const std::string label =
        node.name.empty() || node.name == name ? "" : StrCat(" ", Quote(node.name));
    const std::string dims = Integers(node.dims);
    switch (node.kind) {
      case NodeKind::kInput: return StrCat("input ", Type(node), label);
      case NodeKind::kScalar: return StrCat("scalar ", Name(node.dtype), label);
      case NodeKind::kConstant:
        return StrCat(Name(node.dtype), "(", PrintLiteral(node.literal), ")");
      case NodeKind::kSize: return StrCat("size(", graph_.Describe(node.sizes[0]), ")");
      case NodeKind::kIota: return StrCat("iota(", Exprs(node.shape), ", dim=", node.dims[0], ")");
      case NodeKind::kPointwise:
        if (node.op == Op::kCast || node.op == Op::kBitcast) {
          return StrCat(Info(node.op).name, "(", x, ", ", Name(node.dtype), ")");
        }
        return StrCat(Info(node.op).name, "(", Names(operands), ")");
      case NodeKind::kReduce:
        return StrCat("reduce(", Name(node.reduction), ", ", x, ", dims=", dims, ")");
      case NodeKind::kScan:
        return StrCat("scan(", Name(node.reduction), ", ", x, ", dim=", node.dims[0], ")");
      case NodeKind::kArgSort:
        return StrCat("argsort(", node.ref != 0 ? "descending, " : "ascending, ", x,
                      ", dim=", node.dims[0], ", first=", graph_.Describe(node.sizes[0]),
                      ", count=", graph_.Describe(node.shape[node.dims[0]]), ")");
      case NodeKind::kContract: return Contraction(node);
      case NodeKind::kSoftmaxContract:
        return StrCat(node.ref == 0 ? "softmax_contract(" : "softmax_log_sum_exp(", Names(operands),
                      node.sizes.empty() ? "" : ", diagonal=" + graph_.Describe(node.sizes[0]),
                      ")");
      case NodeKind::kReshape: return StrCat("reshape(", x, ", ", Exprs(node.shape), ")");
      case NodeKind::kPermute: return StrCat("permute(", x, ", ", dims, ")");
      case NodeKind::kBroadcast:
        return StrCat("broadcast(", x, ", ", Exprs(node.shape),
                      node.dims.empty() ? "" : StrCat(", dims=", dims), ")");
      case NodeKind::kSlice:
        return StrCat("slice(", x, ", starts=", Exprs(node.sizes), ", steps=", Integers(node.steps),
                      ", shape=", Exprs(node.shape), ")");
      case NodeKind::kWindow:
        return StrCat("window(", x, ", dim=", node.dims[0],
                      ", count=", graph_.Describe(node.shape[node.dims[0]]),
                      ", size=", graph_.Describe(node.shape.back()), ", step=", node.steps[0],
                      ", dilation=", node.steps[1], ")");
      case NodeKind::kPad: {
        std::vector<Expr> high = graph_.shape(operands[0]);
        for (int d = 0; d < node.rank(); ++d) high[d] = node.shape[d] - high[d] - node.sizes[d];
        return StrCat("pad(", Names(operands), ", low=", Exprs(node.sizes), ", high=", Exprs(high),
                      ")");
      }
      case NodeKind::kCat: return StrCat("cat([", Names(operands), "], dim=", node.dims[0], ")");
      case NodeKind::kGather:
        return StrCat("gather(", x, ", [", Names(operands.subspan(1)), "], dims=", dims, ")");
      case NodeKind::kScatter:
        return StrCat("scatter(", Names(operands.first(2)), ", [", Names(operands.subspan(2)),
                      "], dims=", dims,
                      node.combines ? StrCat(", combine=", Name(node.reduction)) : "", ")");
      case NodeKind::kMaterialize:
        return StrCat("materialize(", x, ", strides=", Exprs(node.sizes), ")");
      case NodeKind::kAlias:
        return StrCat("alias(", x, ", ", Exprs(node.shape), ", strides=", Exprs(node.sizes),
                      ", offset=", graph_.Describe(node.offset), ")");
      case NodeKind::kCall:
        return StrCat("call(", Quote(node.name), ", [", Names(operands), "]",
                      node.traits.pure ? ", pure" : "", ")");
      case NodeKind::kResult:
        return StrCat("result(", x, ", index=", node.ref, ", ", Type(node),
                      ", strides=", Exprs(node.sizes), ")");
    }
    return "";
  }

  const Graph& graph_;
  std::vector<std::string> names_;
};

}  // namespace

std::string PrintGraph(const Graph& graph) { return Printer(graph).Print(); }

}  // namespace crossfuse
