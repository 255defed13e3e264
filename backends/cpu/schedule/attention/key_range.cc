#include "schedule/attention/key_range.h"

#include <algorithm>
#include <limits>

#include "crossfuse/device_api/analysis.h"
#include "crossfuse/internal/grid.h"
#include "crossfuse/section/masks.h"

namespace crossfuse::cpu {
namespace {

using Span = ChainBuilder::Span;

// A condition such as `q - j >= 0` bounds the key j.
void AddBounds(ChainBuilder& c, const Guard& guard) {
  const int axis = c.chain.keys[0];
  const Expr key = c.section.axis(axis);
  Expr begin = 0, end = c.section.extents[axis];
  for (const Expr& condition : guard) {
    const std::optional<Expr> stride = StrideOf(condition, axis);
    if (stride == Expr(1)) begin = Max(begin, key - condition);
    if (stride == Expr(-1)) end = Min(end, condition + key + 1);
  }
  c.table.bounds = c.AddPiece(
      {c.StoreTo(c.table.begins, c.b.Index(begin)), c.StoreTo(c.table.begins + 1, c.b.Index(end))},
      {});
}

// Whether all of a dot's operand is moderate, in one matrix of the batch.
int AddCheck(ChainBuilder& c, int32_t operand, uint64_t axes) {
  SectionBuilder& b = c.b;
  const int32_t size = b.Apply(Op::kAbs, {b.Cast(operand, c.chain.dtype)});
  const int32_t largest = b.Reduce(Combiner::kMax, {size});
  const int32_t passes = b.Apply(Op::kLt, {largest, b.ConstantLike(size, kModerate)});
  const Store store{Store::Scope::kRow, c.BufferOf(c.table.begins), 0, b.Cast(passes, DType::kI64)};
  Axes columns = ListAxes(axes);
  std::erase_if(columns, [&](int axis) { return std::ranges::count(c.chain.batch, axis) > 0; });
  const Axes keys = ListAxes(axes & c.section.inner_axes());
  return c.AddPiece({store}, c.chain.batch, columns, {c.chain.batch, {}, keys, {}}, {});
}

void AddScan(ChainBuilder& c, const Mask& mask) {
  SectionBuilder& b = c.b;
  const std::vector<Dependence> dependence = AnalyzeDependence(c.section);
  const Expr key = c.Position(c.chain.keys);
  const auto extreme = [&](int tile, Combiner combiner, const Expr& position, int32_t otherwise) {
    const int32_t none = b.Constant(Literal::FromInt(DType::kI32, otherwise));
    const int32_t own = b.Apply(Op::kSelect, {mask.live, b.Index(position, DType::kI32), none});
    return c.StoreTo(tile, b.Cast(b.Reduce(combiner, {own}), DType::kI64));
  };
  c.table.scan =
      c.AddPiece({extreme(c.table.begins, Combiner::kMin, key, std::numeric_limits<int32_t>::max()),
                  extreme(c.table.begins + 1, Combiner::kMax, key + 1, 0)},
                 c.chain.keys);
  // The last axes of the batch, usually the heads, often share one mask.
  uint64_t varies = dependence[mask.live].axes;
  for (const Expr& condition : c.section.stages[c.chain.sums[0].stage].guard)
    varies |= condition.axes();
  Expr sharing = 1;
  for (auto axis = c.chain.batch.rbegin(); axis != c.chain.batch.rend(); ++axis) {
    if (varies & AxisBit(*axis)) break;
    sharing = sharing * c.section.extents[*axis];
  }
  c.table.sharing = c.out.Add(sharing);
  for (int32_t operand : mask.moderate) {
    c.table.checks.push_back(AddCheck(c, operand, dependence[operand].axes));
  }
}

}  // namespace

void AddKeyRange(ChainBuilder& c) {
  if (c.chain.stores_elements || c.chain.keys.size() > 1) return;
  const bool skips = c.schedule.skip && !c.chain.features.empty();
  const std::optional<Mask> mask = skips ? FindMask(c.section) : std::nullopt;
  const Guard guard = c.section.stages[c.chain.sums[0].stage].guard;
  if (guard.empty() && !mask) return;
  c.table.begins = c.AddTile(DType::kI64, Span::kQueries);
  c.AddTile(DType::kI64, Span::kQueries);
  if (!guard.empty()) AddBounds(c, guard);
  if (!mask) return;
  // The stages that this adds are no part of the chain.
  const Section chain = c.section;
  AddScan(c, *mask);
  c.section = chain;
}

}  // namespace crossfuse::cpu
