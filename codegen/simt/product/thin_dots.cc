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

// The dot's terms along `axes`, which have constant extents, as a chain of multiply-adds.
int32_t WriteOut(const Section& from, const Stage& stage, uint64_t axes, SectionBuilder& to) {
  const DType dtype = ResultType(from, stage, 0);
  int32_t sum = to.Constant(Literal::FromInt(dtype, 0));
  for (int64_t tap = 0; tap < CountPositions(from, axes).constant(); ++tap) {
    std::vector<Expr> positions(from.rank());
    int64_t rest = tap;
    for (int axis = from.rank() - 1; axis >= 0; --axis) {
      positions[axis] = from.axis(axis);
      if (!(axes & AxisBit(axis))) continue;
      positions[axis] = rest % from.extents[axis].constant();
      rest /= from.extents[axis].constant();
    }
    SectionRewriter term(from, to.section(), std::move(positions));
    const int32_t a = term.Cast(term.Copy(stage.operands[0]), dtype);
    const int32_t b = term.Cast(term.Copy(stage.operands[1]), dtype);
    sum = IsFloat(dtype) ? to.Apply(Op::kFma, {a, b, sum})
                         : to.Apply(Op::kAdd, {to.Apply(Op::kMul, {a, b}), sum});
  }
  return sum;
}

// As rows, the local axes become inner ones, and every dot must sum over all of them.
Section Rewrite(const Section& from, bool as_rows) {
  Section to;
  SectionRewriter rewriter(from, to);
  to.parallel = from.rank() - from.local;
  to.local = 0;
  if (!as_rows) to.extents.resize(to.parallel);
  rewriter.replace_stage = [&](const Stage& stage) {
    const int32_t sum = WriteOut(from, stage, as_rows ? 0 : stage.axes, rewriter);
    return SectionRewriter::Results{as_rows ? rewriter.Reduce(Combiner::kSum, {sum}) : sum};
  };
  for (const Store& store : from.stores) {
    rewriter.Copy(store).scope = as_rows ? Store::Scope::kRow : Store::Scope::kElement;
  }
  RewriteExprs(to, [](const Expr& e) { return e; });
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
  const auto is_constant = [&](int axis) { return section.extents[axis].is_constant(); };
  bool is_short = true, is_one_sum = section.local > 0;
  for (const Stage& stage : section.stages) {
    is_short &= std::ranges::all_of(ListAxes(stage.axes), is_constant) &&
                CountPositions(section, stage.axes).constant() <= kMaxTaps;
    is_one_sum &= stage.axes == section.local_axes();
  }
  if (is_short && !(suits_tiles && is_one_sum)) return Rewrite(section, /*as_rows=*/false);
  return is_one_sum ? Rewrite(section, /*as_rows=*/true) : section;
}

}  // namespace crossfuse::simt
