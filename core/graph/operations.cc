// Each operation's checks and the rule for its result's type and shape.
#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "crossfuse/graph.h"

namespace crossfuse {
namespace {

using absl::StrCat;

bool Has(const Dims& dims, int d) { return std::ranges::find(dims, d) != dims.end(); }

bool Takes(Reduction reduction, DType dtype) {
  return Accepts(Info(CombinerOf(reduction)).types, dtype);
}

// Whether its running value is all that it needs to know, as for a scan or a scatter.
bool Folds(Reduction reduction, DType dtype) {
  return Info(CombinerOf(reduction)).op && Takes(reduction, dtype);
}

}  // namespace

Value Graph::Constant(Literal literal) {
  if (!status_.ok()) return {};
  return Append({.kind = NodeKind::kConstant, .dtype = literal.dtype, .literal = literal});
}

Value Graph::Size(const Expr& expr) {
  if (!CheckSizes("size", {expr})) return {};
  return Append({.kind = NodeKind::kSize, .dtype = DType::kI64, .sizes = {expr}});
}

Value Graph::Iota(Shape shape, int dim) {
  if (!CheckShape("iota", shape) || !CheckDims("iota", {dim}, std::ssize(shape))) return {};
  return Append(
      {.kind = NodeKind::kIota, .dtype = DType::kI64, .shape = std::move(shape), .dims = {dim}});
}

Value Graph::Pointwise(Op op, std::vector<Value> operands) {
  if (op == Op::kCast || op == Op::kBitcast) return Fail(Info(op).name, "it needs a target type");
  return Apply(op, std::move(operands), DType::kF32);
}

Value Graph::Cast(Value x, DType dtype) { return Apply(Op::kCast, {x}, dtype); }
Value Graph::Bitcast(Value x, DType dtype) { return Apply(Op::kBitcast, {x}, dtype); }

Value Graph::Apply(Op op, std::vector<Value> operands, DType target) {
  const OpInfo& info = Info(op);
  if (!Check(info.name, operands)) return {};
  if (operands.size() != info.arity) {
    return Fail(info.name, StrCat("it takes ", info.arity, " operands, not ", operands.size()));
  }
  std::vector<DType> types;
  for (Value x : operands) types.push_back(dtype(x));
  const std::optional<DType> result = ResultType(op, types, target);
  if (!result) {
    auto append = [](std::string* out, DType type) { absl::StrAppend(out, Name(type)); };
    return Fail(info.name, StrCat("it does not take (", absl::StrJoin(types, ", ", append), ")",
                                  op == Op::kBitcast ? StrCat(" to ", Name(target)) : ""));
  }
  Shape common = shape(operands[0]);
  for (Value x : operands) {
    if (!NeedShape(info.name, x, common)) return {};
  }
  return Append({.kind = NodeKind::kPointwise,
                 .dtype = *result,
                 .shape = std::move(common),
                 .operands = std::move(operands),
                 .op = op});
}

Value Graph::Reduce(Reduction reduction, Value x, Dims dims) {
  const absl::string_view op = Name(reduction);
  std::ranges::sort(dims);
  if (!Check(op, {x}) || !CheckDims(op, dims, rank(x))) return {};
  if (!Takes(reduction, dtype(x))) return Fail(op, StrCat("it does not take ", Name(dtype(x))));
  const bool position = Info(CombinerOf(reduction)).takes_position;
  const bool picks = position || reduction == Reduction::kMin || reduction == Reduction::kMax;
  Shape kept;
  for (int d = 0; d < rank(x); ++d) {
    const Expr size = node(x).shape[d];
    if (!Has(dims, d)) {
      kept.push_back(size);
    } else if (picks && !Need(op, size - 1, StrCat("dim ", d, " has no elements to choose from"))) {
      return {};
    }
  }
  return Append({.kind = NodeKind::kReduce,
                 .dtype = position ? DType::kI64 : dtype(x),
                 .shape = std::move(kept),
                 .operands = {x},
                 .reduction = reduction,
                 .dims = std::move(dims)});
}

Value Graph::ArgSort(Value x, int dim, bool descending, const Expr& first, const Expr& count) {
  constexpr absl::string_view kOp = "argsort";
  if (!Check(kOp, {x}) || !CheckDims(kOp, {dim}, rank(x)) || !CheckSizes(kOp, {first, count})) {
    return {};
  }
  Shape result = shape(x);
  const Expr length = std::exchange(result[dim], count);
  if (!Need(kOp, length - first - count, StrCat("dim ", dim, " has too few elements")) ||
      !Need(kOp, INT32_MAX - length, StrCat("dim ", dim, " has 2^31 elements or more"))) {
    return {};
  }
  return Append({.kind = NodeKind::kArgSort,
                 .dtype = DType::kI64,
                 .shape = std::move(result),
                 .operands = {x},
                 .dims = {dim},
                 .sizes = {first},
                 .ref = descending});
}

Value Graph::Scan(Reduction reduction, Value x, int dim) {
  if (!Check("scan", {x}) || !CheckDims("scan", {dim}, rank(x))) return {};
  if (!Folds(reduction, dtype(x))) {
    return Fail("scan", StrCat("there is no running ", Name(reduction), " of ", Name(dtype(x))));
  }
  return Append({.kind = NodeKind::kScan,
                 .dtype = dtype(x),
                 .shape = shape(x),
                 .operands = {x},
                 .reduction = reduction,
                 .dims = {dim}});
}

Value Graph::Reshape(Value x, Shape shape) {
  if (!Check("reshape", {x}) || !CheckShape("reshape", shape)) return {};
  if (const Expr from = Product(node(x).shape), to = Product(shape); from != to) {
    const std::string problem =
        StrCat(Describe(x), " and ", Describe(shape), " have different numbers of elements");
    if (!NeedEqual("reshape", from, to, problem)) return {};
  }
  return Append(
      {.kind = NodeKind::kReshape, .dtype = dtype(x), .shape = std::move(shape), .operands = {x}});
}

Value Graph::Permute(Value x, Dims dims) {
  if (!Check("permute", {x})) return {};
  Shape permuted;
  for (int d = 0; d < rank(x); ++d) {
    if (Has(dims, d)) permuted.emplace_back();
  }
  if (std::ssize(dims) != rank(x) || permuted.size() != dims.size()) {
    return Fail("permute", StrCat("[", absl::StrJoin(dims, ", "), "] is no order of the dims of ",
                                  Describe(x)));
  }
  for (int d = 0; d < rank(x); ++d) permuted[d] = node(x).shape[dims[d]];
  return Append({.kind = NodeKind::kPermute,
                 .dtype = dtype(x),
                 .shape = std::move(permuted),
                 .operands = {x},
                 .dims = std::move(dims)});
}

Value Graph::Broadcast(Value x, Shape shape, Dims dims) {
  constexpr absl::string_view kOp = "broadcast";
  if (!Check(kOp, {x}) || !CheckShape(kOp, shape) || !CheckDims(kOp, dims, std::ssize(shape))) {
    return {};
  }
  if (std::ssize(dims) != rank(x)) {
    return Fail(kOp, StrCat(Describe(x), " needs ", rank(x), " dims, not ", dims.size()));
  }
  for (int d = 0; d < rank(x); ++d) {
    const Expr &from = node(x).shape[d], &to = shape[dims[d]];
    if (from != 1 && from != to &&
        !NeedEqual(kOp, from, to, StrCat(Describe(x), " does not fit ", Describe(shape)))) {
      return {};
    }
  }
  return Append({.kind = NodeKind::kBroadcast,
                 .dtype = dtype(x),
                 .shape = std::move(shape),
                 .operands = {x},
                 .dims = std::move(dims)});
}

Value Graph::Slice(Value x, std::vector<Expr> starts, std::vector<int64_t> steps, Shape shape) {
  constexpr absl::string_view kOp = "slice";
  if (!Check(kOp, {x}) || !CheckShape(kOp, shape) || !CheckSizes(kOp, starts)) return {};
  const size_t dims = rank(x);
  if (starts.size() != dims || steps.size() != dims || shape.size() != dims) {
    return Fail(kOp, StrCat(Describe(x), " needs ", dims, " starts, steps and sizes"));
  }
  for (size_t d = 0; d < dims; ++d) {
    const Expr size = node(x).shape[d];
    if (shape[d].max() <= 1) steps[d] = 1;
    if (steps[d] == 0) return Fail(kOp, "a step is 0");
    const double reach =
        std::abs(static_cast<double>(steps[d])) * static_cast<double>(shape[d].min());
    const Expr last = starts[d] + (shape[d] - 1) * steps[d];
    const Expr margin =
        steps[d] > 0 ? Min(starts[d], size - 1 - last) : Min(last, size - 1 - starts[d]);
    if (IsNonNegative(margin) && reach <= 2 * kMaxElements) continue;
    const std::string problem = StrCat("dim ", d, " reaches outside ", Describe(x));
    if (reach > 2 * kMaxElements) return Fail(kOp, problem);
    if (!Need(kOp, Max(-shape[d], margin), problem)) return {};
  }
  return Append({.kind = NodeKind::kSlice,
                 .dtype = dtype(x),
                 .shape = std::move(shape),
                 .operands = {x},
                 .sizes = std::move(starts),
                 .steps = std::move(steps)});
}

Value Graph::Window(Value x, int dim, const Expr& count, const Expr& size, int64_t step,
                    int64_t dilation) {
  constexpr absl::string_view kOp = "window";
  if (!Check(kOp, {x}) || !CheckDims(kOp, {dim}, rank(x))) return {};
  if (step < 1 || dilation < 1) return Fail(kOp, "the step and the dilation must be positive");
  Shape windows = shape(x);
  const Expr length = std::exchange(windows[dim], count);
  windows.push_back(size);
  if (!CheckShape(kOp, windows)) return {};
  if (count.max() <= 1) step = 1;
  if (size.max() <= 1) dilation = 1;
  const auto reach = [](int64_t stride, const Expr& steps) {
    return static_cast<double>(stride) * std::max(static_cast<double>(steps.min()), 1.0);
  };
  const std::string problem = StrCat("they do not fit along dim ", dim, " of ", Describe(x));
  if (reach(step, count) + reach(dilation, size) > 4 * kMaxElements) return Fail(kOp, problem);
  const Expr margin = length - 1 - (count - 1) * step - (size - 1) * dilation;
  if (!IsNonNegative(margin) && !Need(kOp, Max(-Min(count, size), margin), problem)) return {};
  return Append({.kind = NodeKind::kWindow,
                 .dtype = dtype(x),
                 .shape = std::move(windows),
                 .operands = {x},
                 .dims = {dim},
                 .steps = {step, dilation}});
}

Value Graph::Pad(Value x, Value fill, std::vector<Expr> low, std::vector<Expr> high) {
  if (!Check("pad", {x, fill}) || !CheckSizes("pad", low) || !CheckSizes("pad", high)) return {};
  if (std::ssize(low) != rank(x) || std::ssize(high) != rank(x)) {
    return Fail("pad", StrCat(Describe(x), " needs ", rank(x), " low and high amounts"));
  }
  if (dtype(fill) != dtype(x) || rank(fill) != 0) {
    return Fail("pad", StrCat(Describe(x), " cannot be filled with ", Describe(fill)));
  }
  Shape padded = shape(x);
  for (int d = 0; d < rank(x); ++d) padded[d] = low[d] + padded[d] + high[d];
  if (!CheckShape("pad", padded)) return {};
  return Append({.kind = NodeKind::kPad,
                 .dtype = dtype(x),
                 .shape = std::move(padded),
                 .operands = {x, fill},
                 .sizes = std::move(low)});
}

Value Graph::Cat(std::vector<Value> parts, int dim) {
  if (parts.empty()) return Fail("cat", "it needs at least one part");
  if (!Check("cat", parts) || !CheckDims("cat", {dim}, rank(parts[0]))) return {};
  const DType type = dtype(parts[0]);
  Shape joined = shape(parts[0]);
  Expr total = 0;
  for (Value part : parts) {
    if (dtype(part) != type || rank(part) != std::ssize(joined)) {
      return Fail("cat", StrCat(Describe(part), " cannot follow ", Describe(parts[0])));
    }
    joined[dim] = node(part).shape[dim];
    total = total + joined[dim];
    if (!NeedShape("cat", part, joined)) return {};
  }
  joined[dim] = total;
  if (!CheckShape("cat", joined)) return {};
  return Append({.kind = NodeKind::kCat,
                 .dtype = type,
                 .shape = std::move(joined),
                 .operands = std::move(parts),
                 .dims = {dim}});
}

std::optional<Shape> Graph::GatherShape(absl::string_view op, Value x,
                                        const std::vector<Value>& indices, const Dims& dims) {
  if (indices.empty() || indices.size() != dims.size()) {
    Fail(op, "it needs one index tensor for each dim, and at least one");
  }
  if (!Check(op, {x}) || !Check(op, indices) || !CheckDims(op, dims, rank(x))) return std::nullopt;
  Shape gathered = shape(indices[0]);
  for (Value index : indices) {
    if (dtype(index) != DType::kI64) Fail(op, StrCat("an index is ", Describe(index), ", not i64"));
    NeedShape(op, index, gathered);
  }
  for (int d = 0; d < rank(x); ++d) {
    if (!Has(dims, d)) gathered.push_back(node(x).shape[d]);
  }
  return CheckShape(op, gathered) ? std::optional(gathered) : std::nullopt;
}

Value Graph::Gather(Value x, std::vector<Value> indices, Dims dims) {
  std::optional<Shape> gathered = GatherShape("gather", x, indices, dims);
  if (!gathered) return {};
  indices.insert(indices.begin(), x);
  return Append({.kind = NodeKind::kGather,
                 .dtype = dtype(x),
                 .shape = *std::move(gathered),
                 .operands = std::move(indices),
                 .dims = std::move(dims)});
}

Value Graph::Scatter(Value x, Value updates, std::vector<Value> indices, Dims dims,
                     std::optional<Reduction> combine) {
  constexpr absl::string_view kOp = "scatter";
  const std::optional<Shape> touched = GatherShape(kOp, x, indices, dims);
  if (!touched || !Check(kOp, {updates}) || !NeedShape(kOp, updates, *touched)) return {};
  if (dtype(updates) != dtype(x)) {
    return Fail(kOp, StrCat(Describe(x), " cannot hold ", Describe(updates)));
  }
  if (combine && !Folds(*combine, dtype(x))) {
    return Fail(kOp, StrCat("it cannot combine ", Name(dtype(x)), " by ", Name(*combine)));
  }
  indices.insert(indices.begin(), {x, updates});
  return Append({.kind = NodeKind::kScatter,
                 .dtype = dtype(x),
                 .shape = shape(x),
                 .operands = std::move(indices),
                 .reduction = combine.value_or(Reduction::kSum),
                 .combines = combine.has_value(),
                 .dims = std::move(dims)});
}

Value Graph::Materialize(Value x, std::vector<Expr> strides) {
  if (!Check("materialize", {x}) || !CheckStrides("materialize", shape(x), strides)) return {};
  return Append({.kind = NodeKind::kMaterialize,
                 .dtype = dtype(x),
                 .shape = shape(x),
                 .operands = {x},
                 .sizes = std::move(strides)});
}

Value Graph::Alias(Value buffer, Shape shape, std::vector<Expr> strides, Expr offset) {
  constexpr absl::string_view kOp = "alias";
  if (!Check(kOp, {buffer}) || !CheckShape(kOp, shape) || !CheckStrides(kOp, shape, strides) ||
      !CheckSizes(kOp, {offset})) {
    return {};
  }
  if (!node(buffer).is_buffer()) return Fail(kOp, "its operand has no memory; materialize it");
  return Append({.kind = NodeKind::kAlias,
                 .dtype = dtype(buffer),
                 .shape = std::move(shape),
                 .operands = {buffer},
                 .sizes = std::move(strides),
                 .offset = std::move(offset)});
}

Value Graph::Add(const Node& n) {
  auto operand = [&](size_t i) { return i < n.operands.size() ? n.operands[i] : Value{}; };
  auto from = [&](size_t i) {
    return std::vector<Value>(n.operands.begin() + std::min(i, n.operands.size()),
                              n.operands.end());
  };
  const int dim = n.dims.empty() ? -1 : n.dims[0];
  switch (n.kind) {
    case NodeKind::kInput: return Input(n.dtype, n.shape, n.name);
    case NodeKind::kScalar: return Scalar(n.dtype, n.name);
    case NodeKind::kConstant: return Constant(n.literal);
    case NodeKind::kSize: return n.sizes.empty() ? Fail("size", "it is missing") : Size(n.sizes[0]);
    case NodeKind::kIota: return Iota(n.shape, dim);
    case NodeKind::kPointwise: return Apply(n.op, n.operands, n.dtype);
    case NodeKind::kReduce: return Reduce(n.reduction, operand(0), n.dims);
    case NodeKind::kScan: return Scan(n.reduction, operand(0), dim);
    case NodeKind::kArgSort:
      if (dim < 0 || dim >= n.rank() || n.sizes.size() != 1)
        return Fail("argsort", "it is malformed");
      return ArgSort(operand(0), dim, n.ref != 0, n.sizes[0], n.shape[dim]);
    case NodeKind::kContract: return Contract(operand(0), operand(1), n.contraction, n.dtype);
    case NodeKind::kSoftmaxContract:
      return AddSoftmaxResult(operand(0), operand(1), n.sizes, n.ref);
    case NodeKind::kReshape: return Reshape(operand(0), n.shape);
    case NodeKind::kPermute: return Permute(operand(0), n.dims);
    case NodeKind::kBroadcast: return Broadcast(operand(0), n.shape, n.dims);
    case NodeKind::kSlice: return Slice(operand(0), n.sizes, n.steps, n.shape);
    case NodeKind::kWindow:
      if (dim < 0 || dim >= n.rank() || n.steps.size() != 2)
        return Fail("window", "it is malformed");
      return Window(operand(0), dim, n.shape[dim], n.shape.back(), n.steps[0], n.steps[1]);
    case NodeKind::kPad: {
      const Shape inner = shape(operand(0));
      std::vector<Expr> high;
      for (size_t d = 0; d < std::min({inner.size(), n.shape.size(), n.sizes.size()}); ++d) {
        high.push_back(n.shape[d] - inner[d] - n.sizes[d]);
      }
      return Pad(operand(0), operand(1), n.sizes, high);
    }
    case NodeKind::kCat: return Cat(n.operands, dim);
    case NodeKind::kGather: return Gather(operand(0), from(1), n.dims);
    case NodeKind::kScatter:
      return Scatter(operand(0), operand(1), from(2), n.dims,
                     n.combines ? std::optional(n.reduction) : std::nullopt);
    case NodeKind::kMaterialize: return Materialize(operand(0), n.sizes);
    case NodeKind::kAlias: return Alias(operand(0), n.shape, n.sizes, n.offset);
    case NodeKind::kCall: return Call(n.name, n.operands, n.traits);
    case NodeKind::kResult: return Result(operand(0), n.ref, n.dtype, n.shape, n.sizes);
  }
  return Fail("add", "the node's kind is unknown");
}

}  // namespace crossfuse
