#include "jit/signature.h"

#include <algorithm>
#include <numeric>

namespace crossfuse {
namespace {

// A size that is up to this many times another is planned as that multiple, so that a window such
// as the 2 of a reshape to [h, 2] is a constant. Larger ratios would make too many plans.
constexpr int64_t kMostFixedRatio = 4;

template <typename T>
void AddOnce(std::vector<T>& known, const T& item) {
  if (std::ranges::find(known, item) == known.end()) known.push_back(item);
}

Expr NewSymbol(Specialization& made, int64_t value, int64_t min, int64_t max) {
  made.values.push_back(value);
  return Expr::Symbol(std::ssize(made.values) - 1, min, max);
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

SignatureClassifier::SignatureClassifier(const Graph& graph)
    : graph_(graph), divisors_(graph.symbols().size()), ratios_(graph.symbols().size()) {
  for (int id = 0; id < graph.size(); ++id) {
    for (const Expr& size : graph.node(id).shape) {
      Walk(size, [&](const Expr& part) {
        if (part.kind() == Expr::Kind::kVar) AddOnce(divisors_[part.var().index], int64_t{1});
        if (part.is_division()) NoteDivision(part.lhs(), part.rhs());
      });
    }
  }
  for (const std::vector<Ratio>& ratios : std::vector(ratios_)) {
    for (const Ratio& ratio : ratios) {
      Walk(ratio.divisor, [&](const Expr& part) {
        if (part.kind() == Expr::Kind::kVar) ratios_[part.var().index].clear();
      });
    }
  }
}

void SignatureClassifier::NoteDivision(const Expr& dividend, const Expr& divisor) {
  const int64_t offset = dividend.kind() == Expr::Kind::kSum ? dividend.constant() : 0;
  const Expr symbol = dividend - offset;
  if (symbol.kind() != Expr::Kind::kVar) return;
  if (!divisor.is_constant()) {
    AddOnce(ratios_[symbol.var().index], {offset, divisor});
  } else if (offset == 0 && divisor.constant() > 1) {
    AddOnce(divisors_[symbol.var().index], divisor.constant());
  }
}

Expr SignatureClassifier::ClassifySymbol(size_t symbol, absl::Span<const int64_t> symbols,
                                         Specialization& made) const {
  const Expr& declared = graph_.symbols()[symbol].expr;
  const int64_t value = symbols[symbol];
  if (declared.min() == declared.max()) return value;
  if (divisors_[symbol].empty() || value < 0) {
    return NewSymbol(made, value, declared.min(), declared.max());
  }
  if (value <= 1) return value;
  for (const auto& [offset, divisor] : ratios_[symbol]) {
    const int64_t unit = Evaluate(divisor, symbols), whole = value + offset;
    if (unit > 1 && whole > 0 && whole % unit == 0 && whole / unit <= kMostFixedRatio) {
      return made.signature.Translate(divisor) * (whole / unit) - offset;
    }
  }
  int64_t factor = 1;
  for (int64_t divisor : divisors_[symbol]) {
    if (value % divisor == 0) factor = std::lcm(factor, divisor);
  }
  const int64_t min = (std::max<int64_t>(declared.min(), 2) - 1) / factor + 1;
  const int64_t max = declared.max() / (declared.max() == kNoUpperBound ? 1 : factor);
  return NewSymbol(made, value / factor, min, max) * factor;
}

Specialization SignatureClassifier::Classify(absl::Span<const int64_t> symbols,
                                             absl::Span<const Tensor> inputs) const {
  Specialization made;
  made.signature.symbols.resize(symbols.size());
  for (bool in_terms_of_others : {false, true}) {
    for (size_t i = 0; i < symbols.size(); ++i) {
      if (ratios_[i].empty() == in_terms_of_others) continue;
      made.signature.symbols[i] = ClassifySymbol(i, symbols, made);
    }
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    Shape shape = graph_.shape(graph_.inputs()[i]);
    for (Expr& size : shape) size = made.signature.Translate(size);
    made.signature.strides.push_back(ClassifyStrides(shape, inputs[i], made));
  }
  return made;
}

std::optional<Specialization> SignatureClassifier::Generalize(
    absl::Span<const int64_t> symbols, absl::Span<const Tensor> inputs) const {
  Specialization made;
  for (size_t i = 0; i < symbols.size(); ++i) {
    const Expr& declared = graph_.symbols()[i].expr;
    const int64_t min =
        divisors_[i].empty() ? declared.min() : std::max<int64_t>(declared.min(), 1);
    if (symbols[i] < min) return std::nullopt;
    made.signature.symbols.push_back(
        min == declared.max() ? min : NewSymbol(made, symbols[i], min, declared.max()));
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    Shape shape = graph_.shape(graph_.inputs()[i]);
    for (Expr& size : shape) size = made.signature.Translate(size);
    const bool is_static = std::ranges::all_of(shape, &Expr::is_constant);
    if (!is_static && !IsRowMajor(inputs[i])) return std::nullopt;
    made.signature.strides.push_back(is_static ? ClassifyStrides(shape, inputs[i], made)
                                               : RowMajorStrides(shape));
  }
  return made;
}

std::optional<size_t> SignatureClassifier::CountSignatures() const {
  size_t count = 1;
  for (size_t i = 0; i < divisors_.size(); ++i) {
    const Expr& declared = graph_.symbols()[i].expr;
    if (divisors_[i].size() > 1 || !ratios_[i].empty() || count > UINT32_MAX) return std::nullopt;
    if (!divisors_[i].empty() && declared.min() <= 1 && declared.max() > 1) count *= 2;
  }
  // Strides are classified too, and a size such as s - 1 may be 1 for other values.
  for (Value input : graph_.inputs()) {
    for (const Expr& size : graph_.node(input).shape) {
      if (!size.is_constant() && size.kind() != Expr::Kind::kVar) return std::nullopt;
    }
  }
  return count;
}

}  // namespace crossfuse
