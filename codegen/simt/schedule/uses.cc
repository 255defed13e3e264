#include "simt/schedule/uses.h"

#include <algorithm>

#include "simt/schedule/chooser.h"

namespace crossfuse::simt {

std::vector<int> VectorUse::Accesses(const SectionFacts& facts) const {
  std::vector<int> accesses;
  if (lanes == 1) return accesses;
  std::vector<int32_t> roots = StoreInputs(facts.section(), stores);
  roots.insert(roots.end(), values.begin(), values.end());
  for (int32_t instr : Slice(facts.section(), roots)) {
    const bool moves = facts.dependence(instr).axes & AxisBit(axis);
    if (moves && facts.AccessOf(instr) >= 0) accesses.push_back(facts.AccessOf(instr));
  }
  for (int store : stores) accesses.push_back(facts.AccessOfStore(store));
  return accesses;
}

bool FitsUses(const Layout& layout, const SectionFacts& facts, absl::Span<const VectorUse> uses) {
  const size_t count = facts.accesses().size();
  bool fits = layout.widths.size() == count && !layout.peeled() && layout.windowed.empty() &&
              (layout.repeats.empty() || layout.repeats.size() == count);
  for (const VectorUse& use : uses) {
    if (!fits || (use.axis < 0 && use.lanes > 1)) return false;
    for (int i : use.Accesses(facts)) {
      const MemoryAccess& access = facts.accesses()[i];
      const int width = layout.widths[i];
      fits &= width > 1 || layout.RepeatsOf(i) == 1;
      fits &= width == 0 ? !access.is_store()
                         : use.lanes % (width * layout.RepeatsOf(i)) == 0 &&
                               width * ElementBytes(access) <= kMaxAccessBytes;
    }
  }
  return fits;
}

int32_t BeforeWidening(const Section& section, int32_t value) {
  const Instr& instr = section.body[value];
  if (instr.kind != Instr::Kind::kOp || instr.op != Op::kCast) return value;
  const DType from = section.body[instr.operands[0]].dtype;
  return IsFloat(from) && ComputeType(from) == instr.dtype ? instr.operands[0] : value;
}

// An access that has two different uses is made one element at a time.
Layout Chooser::VectorizeUses(absl::Span<const VectorUse> uses) const {
  Layout layout = {.wide_indices = NeedsWideIndices(), .widths = scalar_.widths};
  std::vector<int> repeats = layout.widths;
  std::vector<const VectorUse*> users(repeats.size());
  for (const VectorUse& use : uses) {
    for (int i : use.Accesses(facts)) {
      if (users[i] == nullptr) {
        users[i] = &use;
        repeats[i] = std::min(Repeats(i, use.axis), use.lanes);
        layout.widths[i] = Width(i, use.axis, use.lanes, repeats[i]);
        if (layout.widths[i] <= 1) repeats[i] = 1;
      } else if (users[i]->axis != use.axis || users[i]->lanes != use.lanes) {
        layout.widths[i] = repeats[i] = 1;
      }
    }
  }
  if (std::ranges::any_of(repeats, [](int n) { return n > 1; })) layout.repeats = repeats;
  return layout;
}

int Chooser::Repeats(int access, int axis) const {
  constexpr int kMost = 8;
  const MemoryAccess& a = facts.accesses()[access];
  for (int repeats = 1; axis >= 0 && a.buffer >= 0 && !a.is_store() && repeats <= kMost;
       repeats *= 2) {
    if (a.Step(axis, symbols_, repeats - 1) != 0) return repeats;
  }
  return 1;
}

// No thread counts through all the axes at once, so their product does not matter.
bool Chooser::NeedsWideIndices() const {
  int64_t bound = 0;
  const auto include = [&](const Expr& e) { bound = std::max(bound, MagnitudeBound(e, symbols_)); };
  for (uint64_t axes : {section.parallel_axes(), section.inner_axes()}) include(facts.Count(axes));
  for (const Stage& stage : section.stages) {
    include(facts.Count(stage.axes));
    std::ranges::for_each(stage.guard, include);
  }
  for (const Store& store : section.stores) include(facts.Count(ScopeAxes(section, store)));
  for (const Instr& instr : section.body) {
    include(instr.index);
    std::ranges::for_each(instr.guard, include);
  }
  for (const Store& store : section.stores) {
    include(store.index);
    std::ranges::for_each(store.guard, include);
  }
  return IsWide(bound);
}

int Chooser::LargestLoad(int32_t value) const {
  int largest = -1;
  for (int32_t instr : Slice(section, {value})) {
    if (section.body[instr].kind != Instr::Kind::kLoad) continue;
    const int access = facts.AccessOf(instr);
    if (largest < 0 || Footprint(access) > Footprint(largest)) largest = access;
  }
  return largest;
}

}  // namespace crossfuse::simt
