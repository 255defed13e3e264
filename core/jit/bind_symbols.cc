// Checking a call's arguments against the graph.
#include <algorithm>

#include "absl/strings/str_join.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/planning.h"
#include "crossfuse/program.h"

namespace crossfuse {
namespace {

using absl::StrCat;

std::string Label(const char* what, const Node& node) {
  return node.name.empty() ? StrCat(what, " ", node.ref)
                           : StrCat(what, " ", node.ref, " (", node.name, ")");
}

std::string Describe(const Tensor& tensor) {
  return StrCat(Name(tensor.dtype), "[", absl::StrJoin(tensor.sizes, ", "), "]");
}

class Binder {
 public:
  Binder(const Graph& graph, const Arguments& arguments)
      : graph_(graph),
        arguments_(arguments),
        values_(graph.symbols().size()),
        known_(graph.symbols().size()) {}

  absl::StatusOr<std::vector<int64_t>> Run() {
    XF_RETURN_IF_ERROR(CheckCounts());
    for (size_t i = 0; i < arguments_.symbols.size(); ++i) {
      known_[i] = arguments_.symbols[i].has_value();
      values_[i] = arguments_.symbols[i].value_or(0);
    }
    for (Value input : graph_.inputs()) XF_RETURN_IF_ERROR(CheckTensor(graph_.node(input)));
    // Sizes that are bare symbols come first, so that a mismatch is reported against them.
    for (bool bare_only = true; SolveSizes(bare_only) || bare_only;) bare_only = false;
    XF_RETURN_IF_ERROR(CheckSymbols());
    for (Value input : graph_.inputs()) {
      const Node& node = graph_.node(input);
      for (int d = 0; d < node.rank(); ++d) {
        if (Evaluate(node.shape[d], values_) != arguments_.inputs[node.ref].sizes[d]) {
          return Invalid(Mismatch(node), Bindings());
        }
      }
    }
    for (const Requirement& requirement : graph_.requirements()) {
      if (Evaluate(requirement.expr, values_) < 0) return Invalid(requirement.message, Bindings());
    }
    if (!values_.empty()) XF_RETURN_IF_ERROR(CheckElementCounts());
    return std::move(values_);
  }

 private:
  absl::Status CheckCounts() const {
    if (arguments_.inputs.size() != graph_.inputs().size()) {
      return Invalid("the graph takes ", graph_.inputs().size(), " inputs, not ",
                     arguments_.inputs.size());
    }
    if (arguments_.scalars.size() != graph_.scalars().size()) {
      return Invalid("the graph takes ", graph_.scalars().size(), " scalars, not ",
                     arguments_.scalars.size());
    }
    if (!arguments_.symbols.empty() && arguments_.symbols.size() != values_.size()) {
      return Invalid("the graph has ", values_.size(), " symbols, not ", arguments_.symbols.size());
    }
    for (Value scalar : graph_.scalars()) {
      const Node& node = graph_.node(scalar);
      if (const DType given = arguments_.scalars[node.ref].dtype; given != node.dtype) {
        return Invalid(Label("scalar", node), " must be ", Name(node.dtype), ", not ", Name(given));
      }
    }
    return absl::OkStatus();
  }

  std::string Mismatch(const Node& input) const {
    return StrCat(Label("input", input), " must be ", graph_.Describe(graph_.inputs()[input.ref]),
                  ", not ", Describe(arguments_.inputs[input.ref]));
  }

  absl::Status CheckTensor(const Node& input) const {
    const Tensor& tensor = arguments_.inputs[input.ref];
    if (tensor.dtype != input.dtype || tensor.rank() != input.rank()) {
      return Invalid(Mismatch(input));
    }
    return WithContext(tensor.CheckLayout(), Label("input", input));
  }

  // Binds each symbol that is the one unknown of some input's size, and on which it is linear.
  bool SolveSizes(bool bare_only) {
    bool progress = false;
    for (Value input : graph_.inputs()) {
      const Node& node = graph_.node(input);
      for (int d = 0; d < node.rank(); ++d) {
        const Expr& size = node.shape[d];
        if (size.is_constant() || (bare_only && size.kind() != Expr::Kind::kVar)) continue;
        const Expr rest = Substitute(size, [&](const Expr& symbol) {
          return known_[symbol.var().index] ? values_[symbol.var().index] : symbol;
        });
        const bool scaled = rest.terms().size() == 1 && rest.terms()[0].factors.size() == 1;
        const Expr unknown = scaled ? rest.terms()[0].factors[0] : rest;
        if (unknown.kind() != Expr::Kind::kVar) continue;
        const Expr given = arguments_.inputs[node.ref].sizes[d];
        values_[unknown.var().index] =
            FloorDiv(given - rest.constant(), scaled ? rest.terms()[0].coefficient : 1).constant();
        known_[unknown.var().index] = progress = true;
      }
    }
    return progress;
  }

  absl::Status CheckSymbols() const {
    for (size_t i = 0; i < values_.size(); ++i) {
      const auto& [name, symbol] = graph_.symbols()[i];
      if (!known_[i]) return Invalid("no input gives the symbol ", name, " a value; pass one");
      if (values_[i] < symbol.min()) {
        return Invalid(name, " is ", values_[i], ", but must be at least ", symbol.min());
      }
      if (values_[i] > symbol.max()) {
        return Invalid(name, " is ", values_[i], ", but must be at most ", symbol.max());
      }
    }
    return absl::OkStatus();
  }

  absl::Status CheckElementCounts() const {
    for (int id = 0; id < graph_.size(); ++id) {
      double elements = 1;
      for (const Expr& size : graph_.node(id).shape) {
        const bool overflows =
            !size.is_constant() && MagnitudeBound(size, values_) == kNoUpperBound;
        elements *= overflows ? 2 * kMaxElements : std::max<double>(Evaluate(size, values_), 1);
      }
      if (elements > kMaxElements) {
        return Invalid(graph_.Describe(Value{id}), " has too many elements", Bindings());
      }
    }
    return absl::OkStatus();
  }

  std::string Bindings() const {
    std::string text;
    for (size_t i = 0; i < values_.size(); ++i) {
      absl::StrAppend(&text, i ? ", " : ", where ", graph_.symbols()[i].name, " = ", values_[i]);
    }
    return text;
  }

  const Graph& graph_;
  const Arguments& arguments_;
  std::vector<int64_t> values_;
  std::vector<bool> known_;
};

}  // namespace

absl::StatusOr<std::vector<int64_t>> BindSymbols(const Graph& graph, const Arguments& arguments) {
  XF_RETURN_IF_ERROR(graph.status());
  return Binder(graph, arguments).Run();
}

}  // namespace crossfuse
