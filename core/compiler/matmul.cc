#include "compiler/matmul.h"

#include <algorithm>
#include <numeric>
#include <optional>

namespace crossfuse {
namespace {

// With fewer products than this, a launch of its own costs more than the library saves.
constexpr double kLeastLibraryProducts = 1 << 15;

// Where a value's elements are, or would be if `base` were stored row-major.
struct Placement {
  Value base;
  std::vector<Expr> strides;
  Expr offset;
};

class MatmulLowerer {
 public:
  MatmulLowerer(const Dag& old, bool use_library)
      : old_(old), dag_{.hints = old.hints}, use_library_(use_library) {}

  Dag Run() {
    const std::vector<bool> live = FindLive();
    std::vector<Value> renamed, results(old_.size());
    for (int id = 0; id < old_.size(); ++id) {
      DagNode node = old_[id];
      origin_ = node.origin;
      for (Value& operand : node.operands) operand = renamed[operand.id];
      if (node.kind != NodeKind::kMatmul) {
        renamed.push_back(dag_.Append(std::move(node)));
      } else if (use_library_ && live[id] && SuitsLibrary(node)) {
        results[id] = CallLibrary(node);
        // A value, unlike a buffer, is copied each time that it is handed out.
        renamed.push_back(Add(NodeKind::kReshape, results[id], node.shape));
      } else {
        renamed.push_back(SumProducts(node));
      }
    }
    for (Value input : old_.inputs) dag_.inputs.push_back(renamed[input.id]);
    for (Value output : old_.outputs) {
      const Value result = std::exchange(results[output.id], {});
      dag_.outputs.push_back(result.valid() ? result : renamed[output.id]);
    }
    for (const auto& [input, value] : old_.updates) {
      dag_.updates.push_back({renamed[input.id], renamed[value.id]});
    }
    return std::move(dag_);
  }

 private:
  // No later pass drops a call.
  std::vector<bool> FindLive() const {
    std::vector<bool> live(old_.size());
    for (Value output : old_.outputs) live[output.id] = true;
    for (const InputUpdate& update : old_.updates) live[update.value.id] = true;
    for (int id = old_.size() - 1; id >= 0; --id) {
      if (!live[id] && old_[id].kind != NodeKind::kCall) continue;
      for (Value operand : old_[id].operands) live[operand.id] = true;
    }
    return live;
  }

  DagNode Like(NodeKind kind, Value x, Shape shape) const {
    return {{.kind = kind, .dtype = dag_[x].dtype, .shape = std::move(shape), .operands = {x}},
            origin_};
  }
  Value Add(NodeKind kind, Value x, Shape shape, Dims dims = {}) {
    DagNode node = Like(kind, x, std::move(shape));
    node.dims = std::move(dims);
    return dag_.Append(std::move(node));
  }
  Value Cast(Value x, DType dtype) {
    DagNode cast = Like(NodeKind::kPointwise, x, dag_[x].shape);
    cast.dtype = dtype;
    return dag_.Append(std::move(cast));
  }

  Value SumProducts(const DagNode& matmul) {
    const int rank = matmul.rank();
    Shape all = dag_[matmul.operands[0]].shape;  // [..., m, k, n]
    all.push_back(matmul.shape.back());
    const auto spread = [&](Value x, int missing) {
      Dims dims(rank + 1);
      std::iota(dims.begin(), dims.end(), 0);
      dims.erase(dims.begin() + missing);
      Shape own = all;
      own.erase(own.begin() + missing);
      const Value wide = Cast(Add(NodeKind::kReshape, x, own), ComputeType(matmul.dtype));
      return Add(NodeKind::kBroadcast, wide, all, dims);
    };
    DagNode products = Like(NodeKind::kPointwise, spread(matmul.operands[0], rank), all);
    products.op = Op::kMul;
    products.operands.push_back(spread(matmul.operands[1], rank - 2));
    const Value terms = dag_.Append(std::move(products));
    return Cast(Add(NodeKind::kReduce, terms, matmul.shape, {rank - 1}), matmul.dtype);
  }

  bool SuitsLibrary(const DagNode& matmul) const {
    Shape sizes = matmul.shape;
    sizes.push_back(dag_[matmul.operands[0]].shape.back());
    double products = 1;
    for (const Expr& size : sizes) {
      if (!IsNonNegative(size - 1)) return false;
      products *= dag_.Hint(size);
    }
    return IsFloat(matmul.dtype) && products >= kLeastLibraryProducts &&
           std::all_of(sizes.end() - 3, sizes.end(),
                       [&](const Expr& size) { return dag_.Hint(size) > 1; });
  }

  // Looks through the views that strides can express.
  Placement Locate(Value x) const {
    std::vector<Value> views;
    for (; dag_[x].is_view(); x = dag_[x].operands[0]) views.push_back(x);
    const DagNode& source = dag_[x];
    Placement place = {x, source.is_buffer() ? source.strides : RowMajorStrides(source.shape), 0};
    if (source.kind == NodeKind::kAlias)
      place = {source.operands[0], source.strides, source.offset};
    for (auto view = views.rbegin(); view != views.rend(); ++view) {
      if (!ApplyView(dag_[*view], place)) place = {*view, RowMajorStrides(dag_[*view].shape), 0};
    }
    return place;
  }

  bool ApplyView(const DagNode& view, Placement& place) const {
    const Shape& from = dag_[view.operands[0]].shape;
    const std::vector<Expr> old = std::exchange(place.strides, std::vector<Expr>(view.rank(), 0));
    switch (view.kind) {
      case NodeKind::kPermute:
        for (int d = 0; d < view.rank(); ++d) place.strides[d] = old[view.dims[d]];
        return true;
      case NodeKind::kBroadcast:
        for (size_t d = 0; d < from.size(); ++d) {
          if (from[d] != 1) place.strides[view.dims[d]] = old[d];
        }
        return true;
      case NodeKind::kSlice:
        for (int d = 0; d < view.rank(); ++d) {
          place.offset = place.offset + view.sizes[d] * old[d];
          place.strides[d] = old[d] * view.steps[d];
        }
        return std::ranges::all_of(view.steps, [](int64_t step) { return step > 0; });
      default:
        if (WithoutOnes(from) == WithoutOnes(view.shape)) {
          for (int d = 0, next = 0; d < view.rank(); ++d) {
            if (view.shape[d] == 1) continue;
            while (from[next] == 1) ++next;
            place.strides[d] = old[next++];
          }
          return true;
        }
        place.strides = RowMajorStrides(view.shape);
        return MergedStride(from, old) == Expr(1);
    }
  }

  // The one stride that walks all these dims in row-major order, if there is one.
  static std::optional<Expr> MergedStride(absl::Span<const Expr> shape,
                                          absl::Span<const Expr> strides) {
    std::optional<Expr> merged;
    Expr count = 1;
    for (int d = std::ssize(shape) - 1; d >= 0; --d) {
      if (shape[d] == 1) continue;
      if (merged && strides[d] != *merged * count) return std::nullopt;
      if (!merged) merged = strides[d];
      count = count * shape[d];
    }
    return merged.value_or(0);
  }

  // x as an operand of the library, where it lies if that will do, and otherwise in a copy.
  Value AsMatrices(Value x) {
    const Shape shape = dag_[x].shape;
    const size_t row = shape.size() - 2, column = row + 1;
    const auto batches = absl::MakeConstSpan(shape).first(row);
    Placement place = Locate(x);
    const auto is_dense = [&](size_t along, size_t across) {
      return place.strides[along] == 1 && IsNonNegative(place.strides[across] - shape[along]);
    };
    const bool fits =
        MergedStride(batches, place.strides) && (is_dense(column, row) || is_dense(row, column));
    if (!fits) place = {x, RowMajorStrides(shape), 0};
    if (!fits || !dag_[place.base].is_buffer()) {
      DagNode copy = Like(NodeKind::kMaterialize, place.base, dag_[place.base].shape);
      copy.strides = RowMajorStrides(copy.shape);
      place.base = dag_.Append(std::move(copy));
    }
    DagNode alias =
        Like(NodeKind::kAlias, place.base, {Product(batches), shape[row], shape[column]});
    alias.strides = {MergedStride(batches, place.strides).value_or(0), place.strides[row],
                     place.strides[column]};
    alias.offset = place.offset;
    return dag_.Append(std::move(alias));
  }

  Value CallLibrary(const DagNode& matmul) {
    const Value a = AsMatrices(matmul.operands[0]), b = AsMatrices(matmul.operands[1]);
    const Value call = dag_.Append(
        {{.kind = NodeKind::kCall, .operands = {a, b}, .ref = kLibraryMatmul, .name = "matmul"},
         origin_});
    DagNode result = Like(NodeKind::kResult, call, matmul.shape);
    result.dtype = matmul.dtype;
    result.strides = RowMajorStrides(matmul.shape);
    return dag_.Append(std::move(result));
  }

  const Dag& old_;
  Dag dag_;
  const bool use_library_;
  int origin_ = -1;
};

}  // namespace

Dag LowerMatmuls(const Dag& dag, bool use_library) { return MatmulLowerer(dag, use_library).Run(); }

}  // namespace crossfuse
