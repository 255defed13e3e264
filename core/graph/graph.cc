// What a graph is made of, apart from its operations: symbols, arguments, results and checks.
#include "crossfuse/graph.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "crossfuse/device_api/status.h"

namespace crossfuse {
namespace {

using absl::StrCat;

bool IsIdentifier(absl::string_view name) {
  return !name.empty() && !absl::ascii_isdigit(name[0]) &&
         std::ranges::all_of(name, [](char c) { return absl::ascii_isalnum(c) || c == '_'; });
}

std::pair<absl::string_view, Combiner> Describe(Reduction reduction) {
  switch (reduction) {
    case Reduction::kSum: return {"sum", Combiner::kSum};
    case Reduction::kProd: return {"prod", Combiner::kProd};
    case Reduction::kMin: return {"min", Combiner::kMin};
    case Reduction::kMax: return {"max", Combiner::kMax};
    case Reduction::kArgMin: return {"argmin", Combiner::kArgMin};
    case Reduction::kArgMax: return {"argmax", Combiner::kArgMax};
    case Reduction::kMean: return {"mean", Combiner::kMoments};
    case Reduction::kM2: return {"m2", Combiner::kMoments};
  }
  return {"?", Combiner::kSum};
}

}  // namespace

absl::string_view Name(Reduction reduction) { return Describe(reduction).first; }
Combiner CombinerOf(Reduction reduction) { return Describe(reduction).second; }

absl::string_view Name(NodeKind kind) {
  constexpr absl::string_view kNames[] = {"input",       "scalar",
                                          "constant",    "size",
                                          "iota",        "pointwise",
                                          "reduce",      "scan",
                                          "reshape",     "permute",
                                          "broadcast",   "slice",
                                          "pad",         "cat",
                                          "gather",      "scatter",
                                          "materialize", "alias",
                                          "call",        "result",
                                          "contract",    "softmax_contract",
                                          "window",      "argsort"};
  return kNames[static_cast<int>(kind)];
}

std::vector<Expr> RowMajorStrides(const Shape& shape) {
  std::vector<Expr> strides(shape.size(), 1);
  for (int d = std::ssize(shape) - 2; d >= 0; --d) strides[d] = strides[d + 1] * shape[d + 1];
  return strides;
}

void Graph::SetLabel(Label label) {
  // Control characters have a meaning in the messages that kernels print.
  for (std::string* text : {&label.op, &label.location, &label.message}) {
    std::ranges::replace_if(*text, absl::ascii_iscntrl, ' ');
  }
  if (!labels_.empty() && labels_.back().first == size()) labels_.pop_back();
  labels_.emplace_back(size(), std::move(label));
}

std::string Graph::DescribeFault(Value x, absl::string_view problem) const {
  const auto after = std::ranges::upper_bound(labels_, x.id, {}, &std::pair<int, Label>::first);
  Label label = after == labels_.begin() ? Label() : std::prev(after)->second;
  if (const Node& own = node(x); label.op.empty()) {
    label.op = std::string(own.kind == NodeKind::kPointwise ? Info(own.op).name : Name(own.kind));
  }
  return StrCat(label.op, ": ", label.message.empty() ? problem : label.message,
                label.location.empty() ? "" : ", at ", label.location);
}

Expr Graph::Symbol(absl::string_view name, int64_t min, int64_t max) {
  if (!IsIdentifier(name)) {
    Fail("symbol", StrCat("'", name, "' is not an identifier"));
  } else if (std::ranges::any_of(symbols_, [&](const SymbolInfo& s) { return s.name == name; })) {
    Fail("symbol", StrCat(name, " is declared twice"));
  } else if (min > max) {
    Fail("symbol", StrCat("the range of ", name, " is empty"));
  }
  if (!status_.ok()) return 0;
  symbols_.push_back({std::string(name), Expr::Symbol(std::ssize(symbols_), min, max)});
  return symbols_.back().expr;
}

void Graph::Require(const Expr& non_negative, absl::string_view message) {
  if (!CheckSizes("require", {non_negative}) || IsNonNegative(non_negative)) return;
  if (non_negative.max() < 0) {
    Fail("require", message);
  } else if (std::ranges::find(requirements_, non_negative, &Requirement::expr) ==
             requirements_.end()) {
    requirements_.push_back({non_negative, std::string(message)});
  }
}

Value Graph::Input(DType dtype, Shape shape, absl::string_view name) {
  if (!CheckShape("input", shape)) return {};
  const int32_t position = std::ssize(inputs_);
  return inputs_.emplace_back(Append({.kind = NodeKind::kInput,
                                      .dtype = dtype,
                                      .shape = std::move(shape),
                                      .ref = position,
                                      .name = std::string(name)}));
}

Value Graph::Scalar(DType dtype, absl::string_view name) {
  if (!status_.ok()) return {};
  const int32_t position = std::ssize(scalars_);
  return scalars_.emplace_back(Append(
      {.kind = NodeKind::kScalar, .dtype = dtype, .ref = position, .name = std::string(name)}));
}

Value Graph::Call(absl::string_view name, std::vector<Value> operands, CallTraits traits) {
  if (!Check("call", operands)) return {};
  const int32_t position = std::ssize(calls_);
  return calls_.emplace_back(Append({.kind = NodeKind::kCall,
                                     .operands = std::move(operands),
                                     .ref = position,
                                     .name = std::string(name),
                                     .traits = traits}));
}

Value Graph::Result(Value call, int index, DType dtype, Shape shape, std::vector<Expr> strides) {
  constexpr int kMaxResults = 1 << 16;
  if (node(call).kind != NodeKind::kCall) return Fail("result", "its operand is not a call");
  if (index < 0 || index >= kMaxResults) return Fail("result", StrCat("no position ", index));
  for (int id = call.id + 1; id < size(); ++id) {
    const Node& other = nodes_[id];
    if (other.kind == NodeKind::kResult && other.operands[0] == call && other.ref == index) {
      return Fail("result", StrCat("position ", index, " of this call is already named"));
    }
  }
  if (!CheckShape("result", shape) || !CheckStrides("result", shape, strides)) return {};
  return Append({.kind = NodeKind::kResult,
                 .dtype = dtype,
                 .shape = std::move(shape),
                 .operands = {call},
                 .sizes = std::move(strides),
                 .ref = index});
}

void Graph::Output(Value x) {
  if (Check("output", {x})) outputs_.push_back(x);
}

void Graph::Update(Value input, Value value) {
  if (!Check("update", {input, value})) return;
  if (node(input).kind != NodeKind::kInput) {
    Fail("update", "only an input can be updated");
  } else if (std::ranges::find(updates_, input, &InputUpdate::input) != updates_.end()) {
    Fail("update", "this input is already updated");
  } else if (dtype(input) != dtype(value)) {
    Fail("update", StrCat(Describe(input), " cannot hold ", Describe(value)));
  } else if (NeedShape("update", value, shape(input))) {
    updates_.push_back({input, value});
  }
}

Value Graph::Fail(absl::string_view op, absl::string_view problem) {
  if (status_.ok()) status_ = Invalid(op, ": ", problem);
  return {};
}

absl::Status Graph::TakeStatus() { return std::exchange(status_, absl::OkStatus()); }

const Node& Graph::node(Value x) const {
  static const Node* const kNone = new Node{.kind = NodeKind::kConstant};
  return contains(x) ? nodes_[x.id] : *kNone;
}

std::string Graph::Describe(const Expr& expr) const {
  if (expr.is_constant()) return ToString(expr);
  std::vector<std::string> names;
  for (const SymbolInfo& symbol : symbols_) names.push_back(symbol.name);
  return ToString(expr, names);
}

std::string Graph::Describe(const Shape& shape) const {
  auto append = [&](std::string* out, const Expr& size) { *out += Describe(size); };
  return StrCat("[", absl::StrJoin(shape, ", ", append), "]");
}

std::string Graph::Describe(Value x) const {
  return StrCat(Name(dtype(x)), Describe(node(x).shape));
}

Value Graph::Append(Node node) {
  nodes_.push_back(std::move(node));
  return {size() - 1};
}

bool Graph::Check(absl::string_view op, absl::Span<const Value> operands) {
  for (Value x : operands) {
    if (!contains(x)) Fail(op, "an operand is not a value of this graph");
    if (node(x).kind == NodeKind::kCall) Fail(op, "a call has no value; use its results");
  }
  return status_.ok();
}

bool Graph::CheckSizes(absl::string_view op, absl::Span<const Expr> sizes) {
  constexpr int kMaxComplexity = 4096;
  for (const Expr& size : sizes) {
    if (size.complexity() > kMaxComplexity) Fail(op, "a size expression is too large");
    Walk(size, [&](const Expr& part) {
      if (part.kind() != Expr::Kind::kVar) return;
      if (const size_t i = part.var().index; i >= symbols_.size() || symbols_[i].expr != part) {
        Fail(op, StrCat(ToString(part), " is not a symbol of this graph"));
      }
    });
  }
  return status_.ok();
}

bool Graph::CheckShape(absl::string_view op, const Shape& shape) {
  if (shape.size() > kMaxRank) Fail(op, StrCat("rank ", shape.size(), " is above ", kMaxRank));
  if (!CheckSizes(op, shape)) return false;
  // Sizes are multiplied out, and the terms of a product of sums grow exponentially with the rank.
  constexpr double kMaxTerms = 1 << 16;
  double elements = 1, terms = 1;
  for (const Expr& size : shape) {
    terms *= std::max<double>(size.terms().size() + (size.constant() != 0), 1);
    if (size.min() < 0) Need(op, size, StrCat("the size ", Describe(size), " is negative"));
    elements *= static_cast<double>(std::max<int64_t>(size.min(), 1));
  }
  if (terms > kMaxTerms) Fail(op, "the product of its sizes has too many terms");
  if (elements > kMaxElements) Fail(op, StrCat(Describe(shape), " has too many elements"));
  return status_.ok();
}

bool Graph::CheckStrides(absl::string_view op, const Shape& shape, absl::Span<const Expr> strides) {
  if (strides.size() != shape.size()) {
    Fail(op, StrCat(Describe(shape), " needs ", shape.size(), " strides, not ", strides.size()));
  }
  if (!CheckSizes(op, strides)) return false;
  for (const Expr& stride : strides) {
    if (stride.min() < 0) Need(op, stride, StrCat("the stride ", Describe(stride), " is negative"));
  }
  return status_.ok();
}

bool Graph::CheckDims(absl::string_view op, const Dims& dims, int rank) {
  for (size_t i = 0; i < dims.size(); ++i) {
    if (dims[i] < 0 || dims[i] >= rank) {
      Fail(op, StrCat("there is no dim ", dims[i], " in rank ", rank));
    } else if (i > 0 && dims[i] <= dims[i - 1]) {
      Fail(op, StrCat("the dims ", absl::StrJoin(dims, ", "), " must be distinct and ascending"));
    }
  }
  return status_.ok();
}

bool Graph::Need(absl::string_view op, const Expr& non_negative, absl::string_view problem) {
  if (non_negative.max() < 0) {
    Fail(op, problem);
  } else if (non_negative.min() < 0) {
    Require(non_negative, StrCat(op, ": ", problem));
  }
  return status_.ok();
}

bool Graph::NeedEqual(absl::string_view op, const Expr& a, const Expr& b,
                      absl::string_view problem) {
  return Need(op, a - b, problem) && Need(op, b - a, problem);
}

bool Graph::NeedShape(absl::string_view op, Value x, const Shape& shape) {
  if (node(x).shape == shape) return status_.ok();
  const std::string problem = StrCat(Describe(x), " does not have the shape ", Describe(shape));
  if (rank(x) != std::ssize(shape)) return Fail(op, problem).valid();
  for (int d = 0; d < rank(x); ++d) NeedEqual(op, node(x).shape[d], shape[d], problem);
  return status_.ok();
}

}  // namespace crossfuse
