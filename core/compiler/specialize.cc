#include "compiler/specialize.h"

#include <algorithm>
#include <numeric>

namespace crossfuse {
namespace {

Expr NewSymbol(Specialization& made, int64_t value, int64_t min, int64_t max) {
  made.values.push_back(value);
  return Expr::Symbol(std::ssize(made.values) - 1, min, max);
}

Expr Translate(const Expr& e, const Signature& signature) {
  return Substitute(e, [&](const Expr& symbol) { return signature.symbols[symbol.var().index]; });
}

// A tensor of static shape gets static strides. Otherwise a stride that continues a denser dim is
// written as that product, and only a stride that leaves a gap becomes a symbol.
std::vector<Expr> ClassifyStrides(const Shape& shape, const Tensor& tensor, Specialization& made) {
  std::vector<Expr> strides(shape.size(), 0);
  if (tensor.numel() == 0) return strides;
  const bool is_static = std::ranges::all_of(shape, &Expr::is_constant);
  Dims order(shape.size());
  std::iota(order.rbegin(), order.rend(), 0);
  std::ranges::stable_sort(order, {}, [&](int d) { return tensor.strides[d]; });
  Dims done;
  for (int d : order) {
    const int64_t stride = tensor.strides[d];
    if (tensor.sizes[d] == 1 || stride == 0) continue;
    const auto inner = std::ranges::find(
        done, stride, [&](int other) { return tensor.strides[other] * tensor.sizes[other]; });
    strides[d] = is_static || stride == 1 ? Expr(stride)
                 : inner != done.end()    ? strides[*inner] * shape[*inner]
                                          : NewSymbol(made, stride, 2, kNoUpperBound);
    done.push_back(d);
  }
  return strides;
}

}  // namespace

Specializer::Specializer(const Graph& graph) : graph_(graph), divisors_(graph.symbols().size()) {
  auto note = [&](const Expr& symbol, int64_t divisor) {
    std::vector<int64_t>& known = divisors_[symbol.var().index];
    if (std::ranges::find(known, divisor) == known.end()) known.push_back(divisor);
  };
  for (int id = 0; id < graph.size(); ++id) {
    for (const Expr& size : graph.node(id).shape) {
      Walk(size, [&](const Expr& part) {
        if (part.kind() == Expr::Kind::kVar) note(part, 1);
        const bool divides =
            part.kind() == Expr::Kind::kFloorDiv || part.kind() == Expr::Kind::kMod;
        if (divides && part.lhs().kind() == Expr::Kind::kVar && part.rhs().is_constant() &&
            part.rhs().constant() > 1) {
          note(part.lhs(), part.rhs().constant());
        }
      });
    }
  }
}

Specialization Specializer::Classify(absl::Span<const int64_t> symbols,
                                     absl::Span<const Tensor> inputs) const {
  Specialization made;
  for (size_t i = 0; i < symbols.size(); ++i) {
    const Expr& declared = graph_.symbols()[i].expr;
    const int64_t value = symbols[i];
    Expr meaning = value;
    if (declared.min() == declared.max()) {
      // It is a constant under another name.
    } else if (divisors_[i].empty() || value < 0) {
      meaning = NewSymbol(made, value, declared.min(), declared.max());
    } else if (value > 1) {
      int64_t factor = 1;
      for (int64_t divisor : divisors_[i]) {
        if (value % divisor == 0) factor = std::lcm(factor, divisor);
      }
      const int64_t min = (std::max<int64_t>(declared.min(), 2) - 1) / factor + 1;
      const int64_t max = declared.max() / (declared.max() == kNoUpperBound ? 1 : factor);
      meaning = NewSymbol(made, value / factor, min, max) * factor;
    }
    made.signature.symbols.push_back(meaning);
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    Shape shape = graph_.shape(graph_.inputs()[i]);
    for (Expr& size : shape) size = Translate(size, made.signature);
    made.signature.strides.push_back(ClassifyStrides(shape, inputs[i], made));
  }
  return made;
}

Dag Specializer::Apply(const Specialization& specialization) const {
  const Signature& signature = specialization.signature;
  Dag dag{.inputs = graph_.inputs(),
          .outputs = graph_.outputs(),
          .updates = graph_.updates(),
          .hints = specialization.values};
  for (int id = 0; id < graph_.size(); ++id) {
    DagNode node{graph_.node(id), id};
    for (Expr& size : node.shape) size = Translate(size, signature);
    for (Expr& size : node.sizes) size = Translate(size, signature);
    node.offset = Translate(node.offset, signature);
    if (node.kind == NodeKind::kInput) node.sizes = signature.strides[node.ref];
    if (node.is_buffer()) node.strides.swap(node.sizes);
    if (node.kind == NodeKind::kAlias && dag[node.operands[0]].kind == NodeKind::kAlias) {
      node.offset = node.offset + dag[node.operands[0]].offset;
      node.operands = dag[node.operands[0]].operands;
    }
    dag.Append(std::move(node));
  }
  return dag;
}

}  // namespace crossfuse
