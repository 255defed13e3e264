#include "simt/section_facts.h"

#include <algorithm>
#include <utility>

#include "simt/limits.h"

namespace crossfuse::simt {

namespace {

// The stage that gives m, if stage `sum` adds up exp(x - m) and m is the maximum of that x; or -1.
int MaximumUnder(const Section& section, const Stage& sum) {
  const auto is = [](const Instr& instr, Op op) {
    return instr.kind == Instr::Kind::kOp && instr.op == op;
  };
  const Instr& power = section.body[sum.operands[0]];
  if (sum.kind != Stage::Kind::kRow || sum.combiner != Combiner::kSum || !is(power, Op::kExp)) {
    return -1;
  }
  const Instr& shifted = section.body[power.operands[0]];
  if (!is(shifted, Op::kSub)) return -1;
  const Instr& peak = section.body[shifted.operands[1]];
  if (peak.kind != Instr::Kind::kResult) return -1;
  const Stage& stage = section.stages[peak.ref];
  const bool matches = stage.kind == Stage::Kind::kRow && stage.combiner == Combiner::kMax &&
                       stage.operands[0] == shifted.operands[0];
  return matches ? peak.ref : -1;
}

}  // namespace

Section WithOnlineSoftmax(Section section) {
  for (int sum = static_cast<int>(section.stages.size()) - 1; sum >= 0; --sum) {
    const int maximum = MaximumUnder(section, section.stages[sum]);
    if (maximum < 0) continue;
    section.stages[maximum].combiner = kOnlineSoftmax;
    section.stages.erase(section.stages.begin() + sum);
    for (Instr& instr : section.body) {
      if (instr.kind != Instr::Kind::kResult) continue;
      if (instr.ref == sum) {
        instr.ref = maximum;
        instr.result = 1;
      }
      if (instr.ref > sum) --instr.ref;
    }
  }
  return section;
}

SectionFacts::SectionFacts(const Kernel& kernel, const Section& section)
    : kernel_(kernel),
      section_(section),
      dependence_(AnalyzeDependence(section)),
      site_of_instr_(section.body.size(), -1) {
  for (int i = 0; i < section.body.size(); ++i) {
    const Instr& instr = section.body[i];
    if (instr.kind != Instr::Kind::kLoad && instr.kind != Instr::Kind::kIndex) continue;
    site_of_instr_[i] = static_cast<int>(sites_.size());
    AddSite({.instr = i,
             .buffer = instr.kind == Instr::Kind::kLoad ? instr.ref : -1,
             .index = instr.index,
             .guard = instr.guard});
  }
  for (int i = 0; i < section.stores.size(); ++i) {
    const Store& store = section.stores[i];
    AddSite({.store = i, .buffer = store.buffer, .index = store.index, .guard = store.guard});
  }
}

void SectionFacts::AddSite(Site site) {
  if (site.buffer >= 0) site.element_bytes = ByteSize(kernel_.buffers[site.buffer].dtype);
  site.axes = crossfuse::AxesOf(site.index, dependence_);
  const auto note_data = [&](const Expr& e) {
    if (e.kind() != Expr::Kind::kVar || e.var().kind != VarKind::kValue) return;
    site.indirect = true;
    site.indirect_axes |= dependence_[e.var().index].axes;
  };
  Walk(site.index, note_data);
  for (const Expr& e : site.guard) Walk(e, note_data);
  sites_.push_back(std::move(site));
}

Window SectionFacts::WindowOf(int site, int axis) const {
  const Site& load = sites_[site];
  const Expr stride = StrideOf(load.index, axis).value_or(1);
  if (!stride.is_constant() || stride.constant() < 2 || stride.constant() > kMaxWindowStride) {
    return {.leader = site};
  }
  // The loads that differ by constants, in order of address, are cut into runs within one stride.
  std::vector<std::pair<int64_t, int>> earlier;
  for (int other = 0; other < sites_.size(); ++other) {
    const Site& s = sites_[other];
    if (s.store >= 0 || s.buffer != load.buffer || s.guard != load.guard) continue;
    const Expr distance = s.index - load.index;
    if (distance.is_constant() && distance.constant() <= 0) {
      earlier.emplace_back(distance.constant(), other);
    }
  }
  std::ranges::sort(earlier);
  std::pair<int64_t, int> leader = earlier.front();
  for (const auto& next : earlier) {
    if (next.first - leader.first >= stride.constant()) leader = next;
  }
  return {leader.second, static_cast<int>(-leader.first), static_cast<int>(stride.constant())};
}

bool SectionFacts::FitsWindow(int site, int axis, int lanes) const {
  const Site& s = sites_[site];
  // A window holds other threads' elements too, which they must not be writing.
  if (axis < 0 || s.buffer < 0 || kernel_.buffers[s.buffer].access != Access::kRead) return false;
  const int bytes = lanes * s.element_bytes;
  return lanes > 1 && bytes <= kMaxAccessBytes &&
         bytes * WindowOf(site, axis).stride % kMaxAccessBytes == 0;
}

std::vector<int> SectionFacts::Stages(Stage::Kind kind) const {
  std::vector<int> result;
  for (int i = 0; i < section_.stages.size(); ++i) {
    if (section_.stages[i].kind == kind) result.push_back(i);
  }
  return result;
}

std::vector<int> SectionFacts::Stores(Store::Scope scope) const {
  std::vector<int> result;
  for (int i = 0; i < section_.stores.size(); ++i) {
    if (section_.stores[i].scope == scope) result.push_back(i);
  }
  return result;
}

bool SectionFacts::CombinesAlongRows() const {
  return Stages(Stage::Kind::kColumn).size() != section_.stages.size();
}

bool SectionFacts::IsPointwise() const {
  return section_.stages.empty() && Stores(Store::Scope::kElement).size() == section_.stores.size();
}

uint64_t SectionFacts::AxesOf(Store::Scope scope) const {
  if (scope == Store::Scope::kRow) return section_.parallel_axes();
  return scope == Store::Scope::kColumn ? section_.inner_axes() : all_axes();
}

Expr SectionFacts::Count(uint64_t axes) const {
  Expr count = 1;
  for (int i = 0; i < section_.rank(); ++i) {
    if (axes & AxisBit(i)) count = count * section_.extents[i];
  }
  return count;
}

Expr SectionFacts::Linear(uint64_t axes) const {
  Expr position = 0;
  for (int i = 0; i < section_.rank(); ++i) {
    if (axes & AxisBit(i)) position = position * section_.extents[i] + section_.axis(i);
  }
  return position;
}

int SectionFacts::PassOf(const std::vector<int32_t>& instrs) const {
  int pass = 0;
  for (int32_t instr : instrs) pass = std::max(pass, dependence_[instr].pass);
  return pass;
}

std::vector<Pass> SectionFacts::Passes(bool split, bool fuse_columns) const {
  std::vector<Pass> passes;
  const auto at = [&](int number) -> Pass& {
    if (passes.size() <= number) passes.resize(number + 1);
    return passes[number];
  };
  for (int i = 0; i < section_.stages.size(); ++i) {
    const int pass = PassOf(section_.stages[i].operands);
    switch (section_.stages[i].kind) {
      case Stage::Kind::kRow: at(pass).reductions.push_back(i); break;
      case Stage::Kind::kColumn:
        if (fuse_columns) at(pass).column_stages.push_back(i);
        break;
      case Stage::Kind::kScan:
        at(split ? pass + 1 : pass);
        if (split) passes[pass].scan_totals.push_back(i);
        break;
    }
  }
  // A store goes as early as it can, which frees its registers, unless it replaces what a later
  // pass reads.
  std::vector<int> late;
  for (int store : Stores(Store::Scope::kElement)) {
    const std::vector<int32_t> roots = Roots(std::vector<int>{store});
    Pass& earliest = at(PassOf(roots));
    const bool waits =
        kernel_.buffers[section_.stores[store].buffer].access == Access::kReadWrite ||
        std::ranges::any_of(roots, [&](int32_t root) { return dependence_[root].after_scan; });
    (waits ? late : earliest.stores).push_back(store);
  }
  if (!passes.empty()) {
    passes.back().scans = Stages(Stage::Kind::kScan);
    passes.back().stores.insert(passes.back().stores.end(), late.begin(), late.end());
  }
  return passes;
}

std::vector<int32_t> SectionFacts::Roots(const std::vector<int>& stores) const {
  std::vector<int32_t> roots;
  for (int store : stores) {
    ForEachInput(section_.stores[store], [&](int32_t input) { roots.push_back(input); });
  }
  return roots;
}

std::vector<int32_t> SectionFacts::Roots(const Pass& pass) const {
  std::vector<int32_t> roots = Roots(pass.stores);
  for (const std::vector<int>* stages :
       {&pass.reductions, &pass.scan_totals, &pass.scans, &pass.column_stages}) {
    for (int stage : *stages) {
      const std::vector<int32_t>& operands = section_.stages[stage].operands;
      roots.insert(roots.end(), operands.begin(), operands.end());
    }
  }
  return roots;
}

std::vector<int32_t> SectionFacts::Needed(const std::vector<int32_t>& roots) const {
  return Slice(section_, roots, [](int32_t) { return false; });
}

std::vector<int32_t> SectionFacts::RereadLoads(const std::vector<Pass>& passes) const {
  std::vector<int> uses(section_.body.size());
  for (const Pass& pass : passes) {
    for (int32_t instr : Needed(Roots(pass))) ++uses[instr];
  }
  std::vector<int32_t> loads;
  for (const Site& site : sites_) {
    if (site.instr < 0 || site.buffer < 0 || uses[site.instr] < 2) continue;
    // What all rows share stays in the cache by itself.
    const bool own = section_.parallel == 0 || (site.axes & section_.parallel_axes());
    if (own && (site.axes & section_.inner_axes())) loads.push_back(site.instr);
  }
  return loads;
}

int SectionFacts::LiveWords(const std::vector<Pass>& passes) const {
  const int size = static_cast<int>(section_.body.size());
  std::vector<int> born(size, -1), last_use(size, -1);
  for (int p = 0; p < passes.size(); ++p) {
    const std::vector<int32_t> roots = Roots(passes[p]);
    for (int32_t root : roots) last_use[root] = p;
    for (int32_t instr : Slice(section_, roots, [&](int32_t i) { return born[i] >= 0; })) {
      born[instr] = p;
      ForEachInput(section_.body[instr], [&](int32_t input) { last_use[input] = p; });
    }
  }
  int most = 1;
  for (int p = 0; p < passes.size(); ++p) {
    int kept_words = 0, loaded_bytes = 0;
    for (int i = 0; i < size; ++i) {
      if (born[i] < 0 || !(dependence_[i].axes & section_.inner_axes())) continue;
      const int bytes = ByteSize(section_.body[i].dtype);
      if (born[i] <= p && last_use[i] > p) kept_words += (bytes + 3) / 4;
      if (born[i] == p && section_.body[i].kind == Instr::Kind::kLoad) loaded_bytes += bytes;
    }
    most = std::max({most, kept_words, loaded_bytes / 4});
  }
  for (const Pass& pass : passes) {
    for (int stage : pass.column_stages) {
      most += (ByteSize(section_.body[section_.stages[stage].operands[0]].dtype) + 3) / 4;
    }
  }
  return most;
}

int SectionFacts::Cost() const {
  int cost = 1;
  for (const Instr& instr : section_.body) {
    const int each = instr.kind == Instr::Kind::kOp ? Info(instr.op).cost : 1;
    cost += ByteSize(instr.dtype) == 8 ? 2 * each : each;
  }
  return cost;
}

bool SectionFacts::MayCollide(int store) const {
  const Store& s = section_.stores[store];
  if (s.mode == Store::Mode::kCombine || s.index.Contains(VarKind::kValue)) return true;
  // An index into a dimension of size 1 has been simplified away.
  return (Linear(AxesOf(s.scope)).axes() & ~s.index.axes()) != 0;
}

bool SectionFacts::Reads(const std::vector<int32_t>& roots, int buffer) const {
  return std::ranges::any_of(Needed(roots), [&](int32_t i) {
    return section_.body[i].kind == Instr::Kind::kLoad && section_.body[i].ref == buffer;
  });
}

bool SectionFacts::MustDefer(int store, bool fuse_columns) const {
  const Store& s = section_.stores[store];
  const Buffer& buffer = kernel_.buffers[s.buffer];
  const bool collides = MayCollide(store);
  const bool order_shows = s.mode == Store::Mode::kAssign || IsFloat(buffer.dtype);
  if (collides && order_shows && kernel_.numerics.deterministic) return true;
  if (buffer.access != Access::kReadWrite) return false;

  // The readers that are sure to have come first, in the thread that stores, are left out.
  const bool own_element = !collides && s.scope == Store::Scope::kElement;
  Pass readers;
  for (int i = 0; i < section_.stores.size(); ++i) {
    if (collides || section_.stores[i].scope != s.scope) readers.stores.push_back(i);
  }
  for (int i = 0; i < section_.stages.size(); ++i) {
    const bool own_sweep = section_.stages[i].kind == Stage::Kind::kColumn && !fuse_columns;
    if (!own_element || own_sweep) readers.reductions.push_back(i);
  }
  return Reads(Roots(readers), s.buffer);
}

}  // namespace crossfuse::simt
