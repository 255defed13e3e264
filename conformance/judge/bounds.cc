#include "judge/bounds.h"

#include <array>
#include <cstring>
#include <optional>

#include "absl/algorithm/container.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/reference_parts.h"
#include "judge/range.h"
#include "judge/range_contract.h"
#include "judge/range_softmax.h"
#include "judge/range_sort.h"

namespace crossfuse::conformance {
namespace {

using reference::EvaluateNode;
using reference::LoadBits;
using reference::StoreBits;

Bounds Exact(const Tensor& value) { return {value, value, value}; }

// Reads and writes the elements of row-major bounds.
class Elements {
 public:
  explicit Elements(Bounds bounds) : bounds_(std::move(bounds)), bytes_(ByteSize(dtype())) {}

  static absl::StatusOr<Elements> Of(const Bounds& x) {
    XF_ASSIGN_OR_RETURN(const Tensor value, reference::RowMajor(x.value));
    if (x.exact()) return Elements(Exact(value));
    XF_ASSIGN_OR_RETURN(const Tensor low, reference::RowMajor(x.low));
    XF_ASSIGN_OR_RETURN(const Tensor high, reference::RowMajor(x.high));
    return Elements({value, low, high});
  }

  // With room for the ranges of this value.
  static absl::StatusOr<Elements> For(const Tensor& value) {
    XF_ASSIGN_OR_RETURN(const Tensor low, Tensor::Empty(value.dtype, value.sizes));
    XF_ASSIGN_OR_RETURN(const Tensor high, Tensor::Empty(value.dtype, value.sizes));
    return Elements({value, low, high});
  }

  DType dtype() const { return bounds_.value.dtype; }
  int64_t size() const { return bounds_.value.numel(); }
  uint64_t value(int64_t i) const { return LoadBits(bounds_.value.data(), bytes_, i); }
  Range operator[](int64_t i) const {
    return {LoadBits(bounds_.low.data(), bytes_, i), LoadBits(bounds_.high.data(), bytes_, i)};
  }
  std::vector<Range> Slice(int64_t first, int64_t count) const {
    std::vector<Range> ranges;
    for (int64_t i = first; i < first + count; ++i) ranges.push_back((*this)[i]);
    return ranges;
  }
  void Set(int64_t i, Range range) {
    StoreBits(bounds_.low.data(), bytes_, i, range.low);
    StoreBits(bounds_.high.data(), bytes_, i, range.high);
  }

  // Drops the ranges if they say no more than the value does, which makes later nodes cheap.
  Bounds Finish() const {
    const Order order(dtype());
    for (int64_t i = 0, count = size(); i < count; ++i) {
      const Range range = (*this)[i];
      if (!range.exact() || !order.Contains(range, value(i))) return bounds_;
    }
    return Exact(bounds_.value);
  }

 private:
  Bounds bounds_;
  int bytes_;
};

// The elements of a row-major tensor, as rows along some of its dims.
struct Rows {
  Rows(const Sizes& sizes, const Dims& dims) {
    const Sizes strides = RowMajorStrides(sizes);
    for (int d = 0; d < sizes.size(); ++d) {
      std::vector<int64_t>& positions = absl::c_linear_search(dims, d) ? offsets : starts;
      std::vector<int64_t> longer;
      for (const int64_t position : positions) {
        for (int64_t j = 0; j < sizes[d]; ++j) longer.push_back(position + j * strides[d]);
      }
      positions = std::move(longer);
    }
  }

  std::vector<int64_t> starts = {0}, offsets = {0};
};

// The reference's position, unless another element might win.
Range ExtremePosition(const Elements& x, int64_t start, const std::vector<int64_t>& offsets,
                      int64_t winner, bool largest) {
  const Order order(x.dtype());
  const Range best = x[start + offsets[winner]];
  for (int64_t j = 0; j < offsets.size(); ++j) {
    const Range rival = x[start + offsets[j]];
    if (j == winner || (best.exact() && rival.exact())) continue;
    const reference::Operands pair = largest ? reference::Operands{rival.high, best.low}
                                             : reference::Operands{best.high, rival.low};
    if (rival == order.Anything() ||
        reference::Apply(j < winner ? Op::kLt : Op::kLe, x.dtype(), DType::kBool, pair) != 1) {
      return {0, offsets.size() - 1};
    }
  }
  return {static_cast<uint64_t>(winner), static_cast<uint64_t>(winner)};
}

// The ops on a sign keep a NaN's bits, unless its type is widened to f32 on the way.
bool KeepsNans(Op op, DType dtype) {
  const bool on_sign = op == Op::kNeg || op == Op::kAbs || op == Op::kCopysign;
  return op == Op::kSelect || op == Op::kBitcast || (on_sign && ComputeType(dtype) == dtype);
}

class Evaluator {
 public:
  Evaluator(const Graph& graph, const CaseArguments& arguments)
      : graph_(graph), arguments_(arguments), bounds_(graph.size()) {}

  absl::StatusOr<GraphBounds> Run() {
    std::vector<int> last_use(graph_.size(), 0);
    for (int id = graph_.size() - 1; id >= 0; --id) {
      const Node& node = graph_.node(id);
      for (const Value x : node.operands) {
        last_use[x.id] = std::max({last_use[x.id], id, node.kind == NodeKind::kCall ? kKeep : 0});
      }
    }
    for (const Value x : graph_.outputs()) last_use[x.id] = kKeep;
    for (const InputUpdate& update : graph_.updates()) last_use[update.value.id] = kKeep;

    for (int id = 0; id < graph_.size(); ++id) {
      const Node& node = graph_.node(id);
      if (node.kind == NodeKind::kAlias) {
        XF_RETURN_IF_ERROR(
            reference::CheckAlias(graph_, Value{id}, arguments_.inputs, arguments_.symbols));
      }
      XF_ASSIGN_OR_RETURN(bounds_[id], Visit(node));
      bounds_[id].known_nans = HasKnownNans(node);
      for (const Value x : node.operands) {
        if (last_use[x.id] == id) bounds_[x.id] = {};
      }
    }
    GraphBounds result;
    for (const Value x : graph_.outputs()) result.outputs.push_back(of(x));
    for (const InputUpdate& update : graph_.updates()) result.updates.push_back(of(update.value));
    return result;
  }

 private:
  static constexpr int kKeep = 1 << 30;

  const Bounds& of(Value x) const { return bounds_[x.id]; }
  bool AllExact(absl::Span<const Value> values) const {
    return absl::c_all_of(values, [&](Value x) { return of(x).exact(); });
  }

  bool HasKnownNans(const Node& node) const {
    if (node.kind == NodeKind::kReduce || node.kind == NodeKind::kScan ||
        node.kind == NodeKind::kContract || node.kind == NodeKind::kSoftmaxContract ||
        node.combines) {
      return !IsFloat(node.dtype);
    }
    if (node.kind == NodeKind::kCall) return AllKnownNans(node);
    const bool computes = node.kind == NodeKind::kPointwise && !KeepsNans(node.op, node.dtype);
    return !IsFloat(node.dtype) || (!computes && AllKnownNans(node));
  }
  bool AllKnownNans(const Node& node) const {
    return absl::c_all_of(node.operands, [&](Value x) { return of(x).known_nans; });
  }

  // Runs the node on one part of the bounds of its first `count` operands.
  absl::StatusOr<Tensor> Apply(const Node& node, Tensor Bounds::* part, size_t count) const {
    std::vector<Tensor> operands;
    for (const Value x : node.operands) {
      operands.push_back(operands.size() < count ? of(x).*part : of(x).value);
    }
    return EvaluateNode(node, operands, arguments_.symbols);
  }

  absl::StatusOr<Bounds> Visit(const Node& node) const {
    switch (node.kind) {
      case NodeKind::kInput: {
        Bounds input = Exact(arguments_.inputs[node.ref]);
        input.input = node.ref;
        return input;
      }
      case NodeKind::kScalar: {
        XF_ASSIGN_OR_RETURN(const Tensor value, Tensor::Empty(node.dtype, {}));
        StoreBits(value.data(), ByteSize(node.dtype), 0, arguments_.scalars[node.ref].bits);
        return Exact(value);
      }
      case NodeKind::kCall:
        if (node.name == kCopyCall) return Bounds();
        return Invalid("the graph calls '", node.name, "', but only '", kCopyCall, "' is offered");
      case NodeKind::kResult: return Result(node);
      case NodeKind::kAlias: return Alias(node);
      case NodeKind::kPointwise: return Pointwise(node);
      case NodeKind::kReduce:
      case NodeKind::kScan: return Reduce(node);
      case NodeKind::kArgSort: return ArgSort(node);
      case NodeKind::kContract: return Contract(node);
      case NodeKind::kSoftmaxContract: return SoftmaxContract(node);
      case NodeKind::kGather: return Gather(node);
      case NodeKind::kScatter: return Scatter(node);
      default: return Move(node, node.operands.size());
    }
  }

  // Ranges move with their elements.
  absl::StatusOr<Bounds> Move(const Node& node, size_t count) const {
    XF_ASSIGN_OR_RETURN(const Tensor value, Apply(node, &Bounds::value, 0));
    if (AllExact(absl::MakeSpan(node.operands).first(count))) return Exact(value);
    XF_ASSIGN_OR_RETURN(const Tensor low, Apply(node, &Bounds::low, count));
    XF_ASSIGN_OR_RETURN(const Tensor high, Apply(node, &Bounds::high, count));
    return Bounds{value, low, high};
  }

  absl::StatusOr<Bounds> Result(const Node& node) const {
    const std::vector<Value>& given = graph_.node(node.operands[0]).operands;
    if (node.ref >= given.size() || graph_.dtype(given[node.ref]) != node.dtype ||
        graph_.shape(given[node.ref]) != node.shape) {
      return Invalid("result ", node.ref, " of '", kCopyCall, "' must have its operand's type");
    }
    Node copy = node;
    copy.kind = NodeKind::kMaterialize;
    copy.operands = {given[node.ref]};
    return Move(copy, 1);
  }

  absl::StatusOr<Bounds> Alias(const Node& node) const {
    XF_ASSIGN_OR_RETURN(Bounds view, Move(node, 1));
    view.input = of(node.operands[0]).input;
    return view;
  }

  absl::StatusOr<Bounds> Pointwise(const Node& node) const {
    XF_ASSIGN_OR_RETURN(const Tensor value, Apply(node, &Bounds::value, 0));
    const Bounds& last = of(node.operands.back());
    const PointwiseRule rule(node.op, last.value.dtype, node.dtype,
                             last.known_nans && KeepsNans(node.op, node.dtype));
    if (rule.preserves_exactness() && AllExact(node.operands)) return Exact(value);
    std::vector<Elements> operands;
    for (const Value x : node.operands) {
      XF_ASSIGN_OR_RETURN(Elements elements, Elements::Of(of(x)));
      operands.push_back(std::move(elements));
    }
    XF_ASSIGN_OR_RETURN(Elements out, Elements::For(value));
    std::array<Range, 3> ranges = {};
    for (int64_t i = 0, count = out.size(); i < count; ++i) {
      for (size_t k = 0; k < operands.size(); ++k) ranges[k] = operands[k][i];
      out.Set(i, rule(ranges));
    }
    return out.Finish();
  }

  absl::StatusOr<Bounds> Reduce(const Node& node) const {
    XF_ASSIGN_OR_RETURN(const Tensor value, Apply(node, &Bounds::value, 0));
    const Bounds& operand = of(node.operands[0]);
    if (operand.exact() && !IsFloat(node.dtype)) return Exact(value);
    XF_ASSIGN_OR_RETURN(const Elements x, Elements::Of(operand));
    XF_ASSIGN_OR_RETURN(Elements out, Elements::For(value));
    const Order order(x.dtype());
    const Rows rows(operand.value.sizes, node.dims);
    const bool scan = node.kind == NodeKind::kScan;
    for (int64_t row = 0; row < rows.starts.size(); ++row) {
      const int64_t start = rows.starts[row];
      if (node.reduction == Reduction::kArgMin || node.reduction == Reduction::kArgMax) {
        out.Set(row, ExtremePosition(x, start, rows.offsets, static_cast<int64_t>(out.value(row)),
                                     node.reduction == Reduction::kArgMax));
        continue;
      }
      Fold fold(node.reduction, order, scan ? Fold::Method::kSequential : Fold::Method::kBlocked);
      for (const int64_t offset : rows.offsets) {
        fold.Add(x[start + offset]);
        if (scan) out.Set(start + offset, fold.Result(out.value(start + offset)));
      }
      if (!scan) out.Set(row, fold.Result(out.value(row)));
    }
    return out.Finish();
  }

  absl::StatusOr<Bounds> ArgSort(const Node& node) const {
    XF_ASSIGN_OR_RETURN(const Tensor value, Apply(node, &Bounds::value, 0));
    const Bounds& operand = of(node.operands[0]);
    if (operand.exact() || value.numel() == 0) return Exact(value);
    XF_ASSIGN_OR_RETURN(const Elements x, Elements::Of(operand));
    XF_ASSIGN_OR_RETURN(Elements out, Elements::For(value));
    const Rows rows(operand.value.sizes, node.dims), ranks(value.sizes, node.dims);
    for (size_t row = 0; row < rows.starts.size(); ++row) {
      std::vector<Range> keys;
      for (const int64_t offset : rows.offsets) keys.push_back(x[rows.starts[row] + offset]);
      const std::vector<bool> certain = HaveCertainRanks(Order(x.dtype()), keys);
      for (const int64_t offset : ranks.offsets) {
        const int64_t at = ranks.starts[row] + offset;
        const uint64_t column = out.value(at);
        out.Set(at, certain[column] ? Range{column, column} : Range{0, keys.size() - 1});
      }
    }
    return out.Finish();
  }

  absl::StatusOr<Bounds> Contract(const Node& node) const {
    XF_ASSIGN_OR_RETURN(const Tensor value, Apply(node, &Bounds::value, 0));
    if (value.numel() == 0 || (!IsFloat(node.dtype) && AllExact(node.operands))) {
      return Exact(value);
    }
    std::array<Factors, 2> factors;
    for (int side : {0, 1}) {
      const Bounds& x = of(node.operands[side]);
      const Dims &batch = node.contraction.batch(side), &summed = node.contraction.summed(side);
      XF_ASSIGN_OR_RETURN(factors[side].low, reference::ContractedRows(x.low, batch, summed));
      XF_ASSIGN_OR_RETURN(factors[side].high, reference::ContractedRows(x.high, batch, summed));
    }
    XF_ASSIGN_OR_RETURN(Elements out, Elements::For(value));
    const ContractionRule rule(factors[0], factors[1], node.dtype);
    for (int64_t i = 0, count = out.size(); i < count; ++i) out.Set(i, rule(i, out.value(i)));
    return out.Finish();
  }

  absl::StatusOr<Bounds> SoftmaxContract(const Node& node) const {
    XF_ASSIGN_OR_RETURN(const Tensor value, Apply(node, &Bounds::value, 0));
    if (value.numel() == 0) return Exact(value);
    XF_ASSIGN_OR_RETURN(const Elements scores, Elements::Of(of(node.operands[0])));
    XF_ASSIGN_OR_RETURN(const Elements values, Elements::Of(of(node.operands[1])));
    XF_ASSIGN_OR_RETURN(Elements out, Elements::For(value));
    const Sizes &sizes = of(node.operands[0]).value.sizes,
                &matrices = of(node.operands[1]).value.sizes;
    const bool is_output = node.ref == 0;
    const int64_t keys = sizes.back(), width = is_output ? matrices.back() : 1;
    int64_t rows_in_batch = 1;
    for (size_t d = matrices.size() - 2; d + 1 < sizes.size(); ++d) rows_in_batch *= sizes[d];
    std::optional<int64_t> diagonal;
    if (!node.sizes.empty()) diagonal = Evaluate(node.sizes[0], arguments_.symbols);

    std::optional<WeighedValues> batch;
    for (int64_t row = 0; row < out.size() / width; ++row) {
      const SoftmaxRule rule(
          scores.Slice(row * keys, reference::SoftmaxTerms(sizes, diagonal, row)), node.dtype);
      if (is_output && row % rows_in_batch == 0) {
        batch.emplace(values.Slice(row / rows_in_batch * keys * width, keys * width), width,
                      values.dtype());
      }
      for (int64_t e = 0; e < width; ++e) {
        out.Set(row * width + e, is_output ? rule.Output(*batch, e) : rule.LogSumExp());
      }
    }
    return out.Finish();
  }

  absl::StatusOr<Bounds> Gather(const Node& node) const {
    XF_ASSIGN_OR_RETURN(const Bounds moved, Move(node, 1));
    const auto indices = absl::MakeSpan(node.operands).subspan(1);
    if (AllExact(indices) || moved.value.numel() == 0) return moved;
    const Elements read(moved);
    XF_ASSIGN_OR_RETURN(Elements out, Elements::For(moved.value));
    const int64_t count = out.size();
    for (int64_t i = 0; i < count; ++i) out.Set(i, read[i]);
    const Range anything = Order(node.dtype).Anything();
    for (const Value index : indices) {
      XF_ASSIGN_OR_RETURN(const Elements positions, Elements::Of(of(index)));
      const int64_t slice = count / positions.size();
      for (int64_t i = 0; i < count; ++i) {
        if (!positions[i / slice].exact()) out.Set(i, anything);
      }
    }
    return out.Finish();
  }

  // For each update, the position that it goes to: the same gather, from a tensor of positions.
  absl::StatusOr<Tensor> Targets(const Node& scatter) const {
    const Tensor& x = of(scatter.operands[0]).value;
    std::vector<Tensor> operands(1);
    XF_ASSIGN_OR_RETURN(operands[0], Tensor::Empty(DType::kI64, x.sizes));
    for (int64_t i = 0, count = x.numel(); i < count; ++i) StoreBits(operands[0].data(), 8, i, i);
    for (size_t k = 2; k < scatter.operands.size(); ++k) {
      operands.push_back(of(scatter.operands[k]).value);
    }
    const Node gather{.kind = NodeKind::kGather,
                      .dtype = DType::kI64,
                      .shape = graph_.shape(scatter.operands[1]),
                      .dims = scatter.dims};
    return EvaluateNode(gather, operands, arguments_.symbols);
  }

  absl::StatusOr<Bounds> Scatter(const Node& node) const {
    XF_ASSIGN_OR_RETURN(const Tensor value, Apply(node, &Bounds::value, 0));
    XF_ASSIGN_OR_RETURN(const Tensor targets, Targets(node));
    XF_ASSIGN_OR_RETURN(const Elements x, Elements::Of(of(node.operands[0])));
    XF_ASSIGN_OR_RETURN(const Elements updates, Elements::Of(of(node.operands[1])));
    XF_ASSIGN_OR_RETURN(Elements out, Elements::For(value));
    const Order order(node.dtype);
    std::vector<std::vector<int64_t>> arrivals(out.size());
    for (int64_t j = 0, count = updates.size(); j < count; ++j) {
      arrivals[LoadBits(targets.data(), 8, j)].push_back(j);
    }
    const bool known_targets = AllExact(absl::MakeSpan(node.operands).subspan(2));
    for (int64_t i = 0; i < arrivals.size(); ++i) {
      Range range = x[i];
      if (!known_targets) {
        range = order.Anything();
      } else if (!arrivals[i].empty() && node.combines) {
        Fold fold(node.reduction, order, Fold::Method::kRoundingEachStep);
        fold.Add(range);
        for (const int64_t j : arrivals[i]) fold.Add(updates[j]);
        range = fold.Result(out.value(i));
      } else if (!arrivals[i].empty()) {
        range = updates[arrivals[i][0]];
        for (const int64_t j : arrivals[i]) range = order.Hull(range, updates[j]);
      }
      out.Set(i, range);
    }
    return out.Finish();
  }

  const Graph& graph_;
  const CaseArguments& arguments_;
  std::vector<Bounds> bounds_;
};

}  // namespace

absl::StatusOr<GraphBounds> ComputeBounds(const Graph& graph, const CaseArguments& arguments) {
  return Evaluator(graph, arguments).Run();
}

}  // namespace crossfuse::conformance
