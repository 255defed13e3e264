#include <algorithm>

#include "compiler/fusion/chains.h"
#include "compiler/ir/builder.h"
#include "compiler/ir/views.h"
#include "compiler/passes/passes.h"
#include "graph/dims.h"

namespace crossfuse {
namespace {

// With fewer products than this, a launch of its own costs more than the library saves.
constexpr double kLeastLibraryProducts = 1 << 15;
constexpr int64_t kShortestDot = 5, kLeastDotProducts = 64, kLeastBatchedDotProducts = 1024;
// With so many rows and columns, a tile of registers pays even for the shortest sum.
constexpr int64_t kLongSide = 16;

// A Contract's sizes, by the role of their dims.
struct Roles {
  Shape batch, m, n, k;
};

Roles RolesOf(const Dag& dag, const DagNode& node) {
  const auto [batch, summed] = *node.as<ir::Contract>();
  const auto m = node.shape.begin() + batch;
  const auto n = node.shape.begin() + (dag[node.operands[0]].rank() - summed);
  return {{node.shape.begin(), m}, {m, n}, {n, node.shape.end()}, dag.ReducedSizes(node)};
}

Shape Join(std::initializer_list<Shape> parts) {
  Shape all;
  for (const Shape& part : parts) all.insert(all.end(), part.begin(), part.end());
  return all;
}

// Whether the device's kernels do it as a stage of their own. Where no element is used twice, or
// the sum or each matrix is tiny, a sum of products is as fast and fuses with more.
bool IsLeftToKernel(const Dag& dag, const DagNode& node, const PlanOptions& options) {
  const auto [batch, m, n, k] = RolesOf(dag, node);
  const bool left = FindWindows(dag, node.operands[0]).any;
  const bool right = FindWindows(dag, node.operands[1]).any;
  // Each channel has a filter of its own, so there is no matrix to multiply by.
  const bool depthwise =
      Product(batch) != 1 && ((left && Product(n) == 1) || (right && Product(m) == 1));
  if (depthwise && !IsStencil(dag, node)) return false;
  const bool wide =
      Product(k).max() > 1 && std::min(Product(m).max(), Product(n).max()) >= kLongSide;
  const int64_t least =
      Product(batch) == 1 || left || right ? kLeastDotProducts : kLeastBatchedDotProducts;
  return options.device.kernel_version >= 2 && !options.refusals.expanded.contains(node.origin) &&
         DotType(dag[node.operands[0]].dtype, dag[node.operands[1]].dtype) &&
         Product(Join({m, n})) != 1 && (wide || Product(k).max() >= kShortestDot) &&
         Product(Join({m, n, k})).max() >= least;
}

Value SumProducts(DagBuilder& b, const DagNode& node) {
  const Roles roles = RolesOf(b.dag(), node);
  const Shape all = Join({node.shape, roles.k});
  const auto spread = [&](Value x, const Shape& own, size_t first_own) {
    Dims dims = DimRange(0, roles.batch.size());
    for (const Dims& more :
         {DimRange(first_own, own.size()), DimRange(node.rank(), roles.k.size())}) {
      dims.insert(dims.end(), more.begin(), more.end());
    }
    // The operands may spell one size in two ways.
    x = b.Unary(ir::Reshape{}, x, Join({roles.batch, own, roles.k}));
    return b.Unary(ir::Broadcast{dims}, b.Cast(x, node.dtype), all);
  };
  const Value terms =
      b.Apply(Op::kMul, {spread(node.operands[0], roles.m, roles.batch.size()),
                         spread(node.operands[1], roles.n, roles.batch.size() + roles.m.size())});
  if (roles.k.empty()) return terms;
  return b.Unary(ir::Reduce{Reduction::kSum, DimRange(node.rank(), roles.k.size())}, terms,
                 node.shape);
}

// For each node, the one type to which all of its users cast it, or else its own. A library rounds
// its result to its operands' type, so it suits only a Contract that is wanted in that type.
std::vector<DType> FindWantedTypes(const Dag& dag) {
  std::vector<std::optional<DType>> cast_to(dag.size());
  const auto use = [&](Value x, DType as) {
    cast_to[x.id] = cast_to[x.id].value_or(as) == as ? as : dag[x].dtype;
  };
  for (const DagNode& node : dag.nodes) {
    for (Value x : node.operands) use(x, node.is(Op::kCast) ? node.dtype : dag[x].dtype);
  }
  for (Value x : dag.outputs) use(x, dag[x].dtype);
  for (const InputUpdate& update : dag.updates) use(update.value, dag[update.value].dtype);
  std::vector<DType> wanted;
  for (int id = 0; id < dag.size(); ++id) wanted.push_back(cast_to[id].value_or(dag[id].dtype));
  return wanted;
}

bool SuitsLibrary(const Dag& dag, const DagNode& node, DType wanted) {
  const DType operands = dag[node.operands[0]].dtype;
  if (!IsFloat(operands) || (operands != node.dtype && operands != wanted)) return false;
  const auto [batch, m, n, k] = RolesOf(dag, node);
  const Shape all = Join({node.shape, k});
  double products = 1;
  for (const Expr& size : all) {
    if (!IsNonNegative(size - 1)) return false;
    products *= dag.Hint(size);
  }
  return products >= kLeastLibraryProducts && dag.Hint(Product(m)) > 1 &&
         dag.Hint(Product(n)) > 1 && dag.Hint(Product(k)) > 1;
}

// Whether it is computed from an input of narrow integers, by elementwise ops and views alone.
bool IsDequantized(const Dag& dag, Value x, int depth = 0) {
  constexpr int kDeepest = 12;
  const DagNode& node = dag[x];
  if (node.is<ir::Input>()) return IsInteger(node.dtype) && ByteSize(node.dtype) <= 4;
  const bool passes =
      node.is<ir::Pointwise, ir::Cat, ir::Reshape, ir::Permute, ir::Slice, ir::Broadcast>();
  return passes && depth < kDeepest &&
         std::ranges::any_of(
             node.operands,
             [&](Value operand) {
               return 8 * dag.Elements(operand.id) >= dag.Elements(x.id) &&
                      IsDequantized(dag, operand, depth + 1);
             });
}

// A generated kernel wins where memory is the bound, or where the library's operand or result would
// be stored for its sake alone.
bool BeatsLibrary(const Dag& dag, int id, const std::vector<ChainPart>& chains,
                  const Capabilities& device) {
  const DagNode& node = dag[id];
  const auto is_scores = [&](Value x) { return chains[x.id] == ChainPart::kScores; };
  if (is_scores({id}) || std::ranges::any_of(node.operands, is_scores)) return true;
  const Roles roles = RolesOf(dag, node);
  const double m = dag.Hint(Product(roles.m)), n = dag.Hint(Product(roles.n));
  const auto limit = device.contraction_rows.find(dag[node.operands[0]].dtype);
  int64_t rows = limit == device.contraction_rows.end() ? 0 : limit->second;
  if (IsDequantized(dag, node.operands[n >= m])) rows = std::max(rows, device.dequantized_rows);
  return std::min(m, n) <= static_cast<double>(rows);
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

// It has its operands' type, so the casts that follow it become ones that change nothing.
Value CallLibrary(DagBuilder& b, const DagNode& node) {
  const auto [batch, m, n, k] = RolesOf(b.dag(), node);
  const Expr rows = Product(m), columns = Product(n), terms = Product(k);
  Dims swapped = DimRange(0, batch.size() + 2);
  std::swap(swapped[batch.size()], swapped.back());
  const Value left = b.Unary(ir::Reshape{}, node.operands[0], Join({batch, {rows, terms}}));
  Value right = b.Unary(ir::Reshape{}, node.operands[1], Join({batch, {columns, terms}}));
  right = b.Unary(ir::Permute{swapped}, right, Join({batch, {terms, columns}}));
  return b.Append({.op = ir::LibraryMatmul{},
                   .dtype = b[left].dtype,
                   .shape = node.shape,
                   .operands = {AsMatrices(b, left), AsMatrices(b, right)},
                   .strides = RowMajorStrides(node.shape)});
}

}  // namespace

Dag LowerContractions(const Dag& dag, const PlanOptions& options) {
  const std::vector<DType> wanted = FindWantedTypes(dag);
  const bool has_library = options.device.library_matmul;
  const std::vector<ChainPart> chains =
      has_library ? FindChains(dag, options.refusals.unchained) : std::vector<ChainPart>();
  return Rewrite(dag, [&](DagBuilder& b, const DagNode& node, int id) -> std::optional<Value> {
    if (!node.is<ir::Contract>()) return std::nullopt;
    if (IsEmpty(b.dag().ReducedSizes(node))) {
      return b.Fill(ir::Constant{Literal::FromInt(node.dtype, 0)}, node.dtype, node.shape);
    }
    const bool is_left = IsLeftToKernel(b.dag(), node, options);
    if (has_library && !options.refusals.no_library.contains(node.origin) &&
        SuitsLibrary(b.dag(), node, wanted[id]) &&
        (options.refusals.to_library.contains(node.origin) || !is_left ||
         !BeatsLibrary(dag, id, chains, options.device))) {
      return CallLibrary(b, node);
    }
    if (is_left) return std::nullopt;
    return SumProducts(b, node);
  });
}

}  // namespace crossfuse
