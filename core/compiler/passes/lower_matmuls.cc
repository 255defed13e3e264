#include <algorithm>
#include <numeric>

#include "compiler/ir/builder.h"
#include "compiler/ir/views.h"
#include "compiler/passes/passes.h"

namespace crossfuse {
namespace {

// With fewer products than this, a launch of its own costs more than the library saves.
constexpr double kLeastLibraryProducts = 1 << 15;

Value SumProducts(DagBuilder& b, const DagNode& matmul) {
  const int rank = matmul.rank();
  Shape all = b[matmul.operands[0]].shape;  // [..., m, k, n]
  all.push_back(matmul.shape.back());
  const auto spread = [&](Value x, int missing) {
    Dims dims(rank + 1);
    std::iota(dims.begin(), dims.end(), 0);
    dims.erase(dims.begin() + missing);
    Shape own = all;
    own.erase(own.begin() + missing);
    const Value wide = b.Cast(b.Unary(ir::Reshape{}, x, own), ComputeType(matmul.dtype));
    return b.Unary(ir::Broadcast{dims}, wide, all);
  };
  const Value terms =
      b.Apply(Op::kMul, {spread(matmul.operands[0], rank), spread(matmul.operands[1], rank - 2)});
  return b.Cast(b.Unary(ir::Reduce{Reduction::kSum, {rank - 1}}, terms, matmul.shape),
                matmul.dtype);
}

bool SuitsLibrary(const Dag& dag, const DagNode& matmul) {
  Shape sizes = matmul.shape;
  sizes.push_back(dag[matmul.operands[0]].shape.back());
  double products = 1;
  for (const Expr& size : sizes) {
    if (!IsNonNegative(size - 1)) return false;
    products *= dag.Hint(size);
  }
  return IsFloat(matmul.dtype) && products >= kLeastLibraryProducts &&
         std::all_of(sizes.end() - 3, sizes.end(),
                     [&](const Expr& size) { return dag.Hint(size) > 1; });
}

bool HasStrides(const DagNode& node) { return node.is_buffer() || node.is<ir::LibraryMatmul>(); }

// Where a value's elements are, or would be if `base` were stored row-major.
struct Location {
  Value base;
  Strided at;
};

// Looks through the views that strides can express.
Location Locate(const Dag& dag, Value x) {
  std::vector<Value> views;
  for (; dag[x].is_view(); x = dag[x].operands[0]) views.push_back(x);
  Location place = {
      {dag.Source(x.id)},
      {HasStrides(dag[x]) ? dag[x].strides : RowMajorStrides(dag[x].shape), dag[x].offset()}};
  for (auto view = views.rbegin(); view != views.rend(); ++view) {
    const std::optional<Strided> at = ResultStrides(dag, dag[*view], place.at);
    place = at ? Location{place.base, *at} : Location{*view, {RowMajorStrides(dag[*view].shape)}};
  }
  return place;
}

// x as an operand of the library, where it lies if that will do, and otherwise in a copy.
Value AsMatrices(DagBuilder& b, Value x) {
  const Shape shape = b[x].shape;
  const size_t row = shape.size() - 2, column = row + 1;
  const auto batches = absl::MakeConstSpan(shape).first(row);
  Location place = Locate(b.dag(), x);
  const std::vector<Expr>& strides = place.at.strides;
  const auto is_dense = [&](size_t along, size_t across) {
    return strides[along] == 1 && IsNonNegative(strides[across] - shape[along]);
  };
  const bool fits =
      MergedStride(batches, strides) && (is_dense(column, row) || is_dense(row, column));
  if (!fits) place = {x, {RowMajorStrides(shape)}};
  if (const Shape whole = b[place.base].shape; !fits || !HasStrides(b[place.base])) {
    place.base = b.Unary(ir::Materialize{}, place.base, whole, RowMajorStrides(whole));
  }
  return b.Unary(ir::Alias{place.at.offset}, place.base,
                 {Product(batches), shape[row], shape[column]},
                 {MergedStride(batches, strides).value_or(0), strides[row], strides[column]});
}

}  // namespace

Dag LowerMatmuls(const Dag& dag, const PlanOptions& options) {
  return Rewrite(dag, [&](DagBuilder& b, const DagNode& node, int) -> std::optional<Value> {
    if (!node.is<ir::Matmul>()) return std::nullopt;
    if (!options.device.library_matmul || options.refusals.no_library.contains(node.origin) ||
        !SuitsLibrary(b.dag(), node)) {
      return SumProducts(b, node);
    }
    return b.Append({.op = ir::LibraryMatmul{},
                     .dtype = node.dtype,
                     .shape = node.shape,
                     .operands = {AsMatrices(b, node.operands[0]), AsMatrices(b, node.operands[1])},
                     .strides = RowMajorStrides(node.shape)});
  });
}

}  // namespace crossfuse
