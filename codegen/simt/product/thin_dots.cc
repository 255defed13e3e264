#include "simt/product/thin_dots.h"

#include <algorithm>
#include <utility>

#include "crossfuse/internal/section_rewriter.h"
#include "simt/product/product.h"

namespace crossfuse::simt {
namespace {

// A side with so few lines is thin, and a sum with so few terms can be written out.
constexpr int kMaxThinLines = 3, kMaxTaps = 128;

// Whether a step along some line goes a few steps along some term, so that the lines overlap.
bool HasWindows(const Operand& operand) {
  for (const Instr& instr : operand.section.body) {
    for (int line : operand.lines) {
      for (int term : operand.terms) {
        const Expr a = StrideOf(instr.index, line).value_or(0),
                   b = StrideOf(instr.index, term).value_or(0);
        if (instr.kind != Instr::Kind::kLoad || !a.is_constant() || !b.is_constant()) continue;
        const int64_t across = std::abs(a.constant()), along = std::abs(b.constant());
        const auto within = [&](int64_t step, int64_t other, int axis) {
          return step != 0 && other / step < operand.section.extents[axis].max() && other >= step;
        };
        if (within(along, across, term) || within(across, along, line)) return true;
      }
    }
  }
  return false;
}

Section Unrolled(const Section& from) {
  Section to;
  SectionRewriter rewriter(from, to);
  to.extents.resize(from.rank() - from.local);
  to.local = 0;
  rewriter.replace_stage = [&](const Stage& stage) {
    const DType dtype = ResultType(from, stage, 0);
    int32_t sum = rewriter.Constant(Literal::FromInt(dtype, 0));
    const std::vector<int> axes = ListAxes(stage.axes);
    for (int64_t tap = 0; tap < CountPositions(from, stage.axes).constant(); ++tap) {
      std::vector<Expr> positions;
      for (int axis = 0; axis < from.rank(); ++axis) positions.push_back(from.axis(axis));
      int64_t rest = tap;
      for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) {
        positions[*axis] = rest % from.extents[*axis].constant();
        rest /= from.extents[*axis].constant();
      }
      SectionRewriter term(from, to, std::move(positions));
      const int32_t a = term.Cast(term.Copy(stage.operands[0]), dtype);
      const int32_t b = term.Cast(term.Copy(stage.operands[1]), dtype);
      sum = IsFloat(dtype) ? term.Apply(Op::kFma, {a, b, sum})
                           : term.Apply(Op::kAdd, {term.Apply(Op::kMul, {a, b}), sum});
    }
    return SectionRewriter::Results{sum};
  };
  for (const Store& store : from.stores) rewriter.Copy(store);
  RewriteExprs(to, [](const Expr& e) { return e; });
  return to;
}

Section AsRows(const Section& from) {
  Section to;
  SectionRewriter rewriter(from, to);
  to.parallel = from.rank() - from.local;
  to.local = 0;
  rewriter.replace_stage = [&](const Stage& stage) {
    const DType dtype = ResultType(from, stage, 0);
    const int32_t a = rewriter.Cast(rewriter.Copy(stage.operands[0]), dtype);
    const int32_t b = rewriter.Cast(rewriter.Copy(stage.operands[1]), dtype);
    return SectionRewriter::Results{
        rewriter.Reduce(Combiner::kSum, {rewriter.Apply(Op::kMul, {a, b})})};
  };
  for (const Store& store : from.stores) rewriter.Copy(store).scope = Store::Scope::kRow;
  return to;
}

}  // namespace

Section WithoutThinDots(Section section) {
  if (!HasDot(section)) {
    // Local axes outlive a dot whose result was not needed.
    if (std::ranges::count(section.stores, Store::Scope::kAxes, &Store::scope) == 0) {
      section.extents.resize(section.rank() - std::exchange(section.local, 0));
    }
    return section;
  }
  const std::optional<Product> product = Product::Read(section, /*swap=*/false);
  if (!product) return section;
  const int64_t m = product->Count(product->m).max(), n = product->Count(product->n).max();
  if (std::min(m, n) > kMaxThinLines) return section;

  // A matrix times a few vectors is read once by other schedules, unless the batch is what is
  // dense.
  const bool suits_tiles = std::ranges::none_of(product->operands, [](const Operand& operand) {
    return HasWindows(operand) || operand.IsDenseAlong(operand.batch);
  });
  if (suits_tiles && std::max(m, n) > kMaxThinLines) return section;
  const bool is_short = std::ranges::all_of(section.stages, [&](const Stage& stage) {
    return std::ranges::all_of(ListAxes(stage.axes),
                               [&](int axis) { return section.extents[axis].is_constant(); }) &&
           CountPositions(section, stage.axes).constant() <= kMaxTaps;
  });
  const bool is_one_sum =
      section.local > 0 && std::ranges::all_of(section.stages, [&](const Stage& stage) {
        return stage.axes == section.local_axes();
      });
  if (is_short && !(suits_tiles && is_one_sum)) return Unrolled(section);
  return is_one_sum ? AsRows(section) : section;
}

}  // namespace crossfuse::simt
