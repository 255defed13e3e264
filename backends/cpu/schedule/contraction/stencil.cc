#include "schedule/contraction/stencil.h"

#include <algorithm>
#include <cstdlib>
#include <tuple>

#include "absl/container/flat_hash_map.h"
#include "crossfuse/device_api/analysis.h"
#include "crossfuse/internal/grid.h"
#include "crossfuse/internal/section_rewriter.h"
#include "schedule/contraction/roles.h"
#include "schedule/machine_model.h"
#include "schedule/schedule.h"

namespace crossfuse::cpu {
namespace {

// Neighbours along `axis` read windows that overlap along `tap`: the element is number
// axis * step + tap * dilation of some line.
struct Overlap {
  int axis = -1, tap = -1;
  int64_t step = 1, dilation = 1;
};

std::optional<int64_t> Ratio(const Expr& a, const Expr& b) {
  const std::optional<Expr> ratio = DivideExactly(a, b);
  return ratio && ratio->is_constant() ? std::optional(ratio->constant()) : std::nullopt;
}

// In the order of the axes.
std::vector<Overlap> FindOverlaps(const Section& section, const Expr& index) {
  std::vector<Overlap> found;
  for (int axis : ListAxes(section.grid_axes() & index.axes())) {
    std::optional<Overlap> best;
    for (int tap : ListAxes(section.local_axes() & index.axes())) {
      const std::optional<Expr> along = StrideOf(index, axis), within = StrideOf(index, tap);
      if (!along || !within) continue;
      // Twice the ratio, so that a stride of 2 may go with any dilation.
      const std::optional<int64_t> step = Ratio(*along, *within), half = Ratio(*within * 2, *along);
      if (step && std::abs(*step) < section.extents[tap].max()) {
        best = {axis, tap, std::abs(*step), *step < 0 ? -1 : 1};
      } else if (half && std::abs(*half) > 2 && std::abs(*half) <= 2 * kMostStencilTaps &&
                 std::abs(*half) < 2 * std::min(section.extents[axis].max(), kMostStencilTaps) &&
                 (!best || (best->step == 2 && std::abs(*half) < std::abs(best->dilation)))) {
        best = {axis, tap, 2, *half};
      }
    }
    if (best) found.push_back(*best);
  }
  return found;
}

std::vector<Overlap> FindOverlaps(const Section& section) {
  for (int32_t id : Slice(section, section.stages[0].operands)) {
    if (section.body[id].kind != Instr::Kind::kLoad) continue;
    std::vector<Overlap> found = FindOverlaps(section, section.body[id].index);
    if (!found.empty()) return found;
  }
  return {};
}

// The instructions of the map so far, each with the first of the neighbours that needs it.
using Key =
    std::tuple<Instr::Kind, DType, Op, std::vector<int32_t>, int32_t, uint64_t, Expr, Guard>;
using Made = absl::flat_hash_map<Key, std::pair<int32_t, int>>;

// Copies the section at one tap of one neighbour, and shares what other copies have made.
class Copier : public SectionRewriter {
 public:
  // The neighbour exists where `exists` is not negative.
  Copier(const Section& from, Section& to, std::vector<Expr> positions, int neighbour, Expr exists,
         Made& made)
      : SectionRewriter(from, to, std::move(positions)),
        neighbour_(neighbour),
        exists_(std::move(exists)),
        made_(made) {}

  int32_t Add(Instr instr) override {
    std::erase_if(instr.guard, [](const Expr& condition) { return IsNonNegative(condition); });
    if (IsPaddedLoad(instr)) return instr.operands[1];
    const Key key(instr.kind, instr.dtype, instr.op, instr.operands, instr.ref, instr.literal.bits,
                  instr.index, instr.guard);
    const bool guarded = instr.kind == Instr::Kind::kLoad || IsCheck(instr);
    // An earlier neighbour exists wherever this one does.
    if (const auto it = made_.find(key);
        it != made_.end() && (!guarded || it->second.second <= neighbour_)) {
      return it->second.first;
    }
    if (guarded) Restrict(instr.guard);
    return (made_[key] = {SectionRewriter::Add(std::move(instr)), neighbour_}).first;
  }

  void Restrict(Guard& guard) const {
    if (!IsNonNegative(exists_)) guard.push_back(exists_);
  }

 private:
  // A load is zero outside its guard already.
  bool IsPaddedLoad(const Instr& instr) const {
    if (instr.kind != Instr::Kind::kOp || instr.op != Op::kSelect) return false;
    const Instr &test = section_.body[instr.operands[0]], &load = section_.body[instr.operands[1]],
                &fill = section_.body[instr.operands[2]];
    return test.kind == Instr::Kind::kTest && load.kind == Instr::Kind::kLoad &&
           fill.kind == Instr::Kind::kConstant && fill.literal.bits == 0 &&
           std::ranges::all_of(
               test.guard, [&](const Expr& e) { return std::ranges::count(load.guard, e) > 0; });
  }

  const int neighbour_;
  const Expr exists_;
  Made& made_;
};

// The registers hold a sum for each neighbour, and the weights that those are working through. Of
// the counts that fit, this one wastes least on the last group and on the overlap between groups.
int CountNeighbours(const Target& target, const Section& section, const Overlap& overlap) {
  const int64_t taps = section.extents[overlap.tap].max();
  const int64_t all = CountPositions(section, section.local_axes()).max();
  const Expr& extent = section.extents[overlap.axis];
  const auto cost = [&](int count) {
    const int64_t length = extent.is_constant() ? std::max<int64_t>(extent.constant(), 1) : 1 << 10;
    return (length + count - 1) / count * (count + 2);
  };
  int best = 1;
  for (int count = 2; count <= kMostNeighbours && count * all <= kMostStencilProducts; ++count) {
    if (count + std::min<int64_t>(count, taps) + 2 > target.registers()) break;
    if (cost(count) < cost(best)) best = count;
  }
  return best;
}

}  // namespace

bool IsStencil(const Section& section) {
  if (section.stages.size() != 1 || section.inner_axes() != 0 || !HasDot(section) ||
      section.stages[0].axes != section.local_axes() || !CheckIsProduct(section).ok() ||
      !IsFloat(ResultType(section, section.stages[0], 0)) ||
      std::ranges::any_of(section.stores, IsScatter)) {
    return false;
  }
  const Expr taps = CountPositions(section, section.local_axes());
  if (!taps.is_constant() || taps.constant() > kMostStencilTaps) return false;
  const Roles roles = AssignRoles(section, /*swap=*/false);
  return std::min(roles.Count(roles.m).max(), roles.Count(roles.n).max()) <= kMostStencilOutputs &&
         !FindOverlaps(section).empty();
}

Section UnrollStencil(const Target& target, const Section& section) {
  // The vectors will run along the output's lines, so the neighbours lie across those.
  Overlap overlap;
  for (const Overlap& candidate : FindOverlaps(section)) {
    if (section.stores.empty() || StrideOf(section.stores[0].index, candidate.axis) != Expr(1)) {
      overlap = candidate;
    }
  }
  const int count = overlap.axis < 0 ? 1 : CountNeighbours(target, section, overlap);
  Section map{.extents = {section.extents.begin(), section.extents.begin() + section.parallel},
              .parallel = section.parallel};
  if (count > 1) map.extents[overlap.axis] = FloorDiv(map.extents[overlap.axis] + count - 1, count);

  struct Term {
    int64_t line, element;  // Of the window.
    int neighbour;
    std::vector<Expr> positions;
  };
  const auto place = [&](int neighbour, int64_t tap) {
    Term term{0, neighbour * overlap.step, neighbour, std::vector<Expr>(section.rank())};
    for (int axis = section.rank() - 1, lines = 1; axis >= section.parallel; --axis) {
      const int64_t extent = std::max<int64_t>(section.extents[axis].max(), 1), at = tap % extent;
      term.positions[axis] = at;
      tap /= extent;
      if (axis == overlap.tap) {
        term.element += at * overlap.dilation;
      } else {
        term.line += at * std::exchange(lines, lines * extent);
      }
    }
    for (int axis = 0; axis < map.rank(); ++axis) {
      term.positions[axis] =
          axis == overlap.axis ? map.axis(axis) * count + neighbour : map.axis(axis);
    }
    return term;
  };
  Made made;
  const auto copier = [&](const Term& term) {
    const Expr exists =
        term.neighbour == 0 ? 0 : section.extents[overlap.axis] - 1 - term.positions[overlap.axis];
    return Copier(section, map, term.positions, term.neighbour, exists, made);
  };

  std::vector<Term> terms;
  for (int neighbour = 0; neighbour < count; ++neighbour) {
    for (int64_t tap = 0; tap < CountPositions(section, section.local_axes()).constant(); ++tap) {
      terms.push_back(place(neighbour, tap));
    }
  }
  std::ranges::sort(terms, {},
                    [](const Term& t) { return std::tuple(t.line, t.element, t.neighbour); });
  const Stage& dot = section.stages[0];
  const DType dtype = ResultType(section, dot, 0);
  std::vector<int32_t> sums(count, SectionBuilder(map).Constant({dtype, 0}));
  for (const Term& term : terms) {
    Copier c = copier(term);
    const int32_t a = c.Cast(c.Copy(dot.operands[0]), dtype);
    const int32_t b = c.Cast(c.Copy(dot.operands[1]), dtype);
    int32_t& sum = sums[term.neighbour];
    sum = target.has_fma() ? c.Apply(Op::kFma, {a, b, sum})
                           : c.Apply(Op::kAdd, {c.Apply(Op::kMul, {a, b}), sum});
  }
  for (int neighbour = 0; neighbour < count; ++neighbour) {
    Copier c = copier(place(neighbour, 0));
    c.replace_stage = [&](const Stage&) { return SectionRewriter::Results{sums[neighbour]}; };
    for (const Store& store : section.stores) c.Restrict(c.Copy(store).guard);
  }
  return map;
}

}  // namespace crossfuse::cpu
