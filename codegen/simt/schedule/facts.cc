#include "simt/schedule/facts.h"

#include <algorithm>
#include <utility>

#include "crossfuse/section/softmax.h"
#include "simt/machine_model.h"

namespace crossfuse::simt {

SectionFacts::SectionFacts(const Kernel& kernel, Section section, bool online_softmax)
    : kernel_(kernel),
      section_(std::move(section)),
      online_stages_(online_softmax ? MergeOnlineSoftmax(section_) : std::vector<int>()),
      dependence_(AnalyzeDependence(section_)),
      access_of_instr_(section_.body.size(), -1) {
  for (int i = 0; i < section_.body.size(); ++i) {
    const Instr::Kind kind = section_.body[i].kind;
    if (kind != Instr::Kind::kLoad && kind != Instr::Kind::kIndex) continue;
    access_of_instr_[i] = static_cast<int>(accesses_.size());
    accesses_.push_back(DescribeLoad(section_, dependence_, i));
    if (kind == Instr::Kind::kIndex) accesses_.back().buffer = -1;
  }
  for (int i = 0; i < section_.stores.size(); ++i) {
    accesses_.push_back(DescribeStore(section_, dependence_, i));
  }
}

bool SectionFacts::IsDirect(size_t access) const {
  return access < accesses_.size() && accesses_[access].buffer >= 0 && !accesses_[access].indirect;
}

Window SectionFacts::WindowOf(int access, int axis) const {
  const MemoryAccess& load = accesses_[access];
  const Expr stride = StrideOf(load.index, axis).value_or(1);
  if (!stride.is_constant() || stride.constant() < 2 || stride.constant() > Window::kMaxStride) {
    return {.leader = access};
  }
  // The loads that differ by constants, in order of address, are cut into runs within one stride.
  std::vector<std::pair<int64_t, int>> earlier;
  for (int i = 0; i < accesses_.size(); ++i) {
    const MemoryAccess& other = accesses_[i];
    if (other.is_store() || other.buffer != load.buffer || other.guard != load.guard) continue;
    const Expr distance = other.index - load.index;
    if (distance.is_constant() && distance.constant() <= 0) {
      earlier.emplace_back(distance.constant(), i);
    }
  }
  std::ranges::sort(earlier);
  std::pair<int64_t, int> leader = earlier.front();
  for (const auto& next : earlier) {
    if (next.first - leader.first >= stride.constant()) leader = next;
  }
  return {leader.second, static_cast<int>(-leader.first), static_cast<int>(stride.constant())};
}

bool SectionFacts::FitsWindow(int access, int axis, int lanes) const {
  const int buffer = accesses_[access].buffer;
  // A window holds other threads' elements too, which they must not be writing.
  if (axis < 0 || buffer < 0 || kernel_.buffers[buffer].access != Access::kRead) return false;
  const int bytes = lanes * ElementBytes(accesses_[access]);
  return lanes > 1 && bytes <= kMaxAccessBytes &&
         bytes * WindowOf(access, axis).stride % kMaxAccessBytes == 0;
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

bool SectionFacts::IsPointwise() const {
  return section_.stages.empty() && Stores(Store::Scope::kElement).size() == section_.stores.size();
}

bool SectionFacts::CanPeel(int axis) const {
  if (axis < 0 || section_.stages.empty()) return axis >= 0 && IsPointwise();
  return Stages(Stage::Kind::kRow).size() == section_.stages.size() &&
         section_.inner_axes() == AxisBit(axis);
}

std::vector<int32_t> SectionFacts::RereadLoads() const {
  const std::vector<int> uses = CountSweepsUsing(section_, Sweeps());
  std::vector<int32_t> loads;
  for (const MemoryAccess& access : accesses_) {
    if (access.is_store() || access.buffer < 0 || uses[access.instr] < 2) continue;
    // What all rows share stays in the cache by itself.
    const bool own = section_.parallel == 0 || (access.axes & section_.parallel_axes());
    if (own && (access.axes & section_.inner_axes())) loads.push_back(access.instr);
  }
  return loads;
}

int SectionFacts::LiveWords(const std::vector<Sweep>& sweeps) const {
  const int size = static_cast<int>(section_.body.size());
  std::vector<int> born(size, -1), last_use(size, -1);
  int column_words = 0;
  for (int s = 0; s < sweeps.size(); ++s) {
    const std::vector<int32_t> roots = SweepInputs(section_, sweeps[s]);
    for (int32_t root : roots) last_use[root] = s;
    for (int32_t instr : Slice(section_, roots, [&](int32_t i) { return born[i] >= 0; })) {
      born[instr] = s;
      ForEachInput(section_.body[instr], [&](int32_t input) { last_use[input] = s; });
    }
    for (int stage : sweeps[s].column_stages) {
      column_words += (ByteSize(section_.body[section_.stages[stage].operands[0]].dtype) + 3) / 4;
    }
  }
  int most = 1;
  for (int s = 0; s < sweeps.size(); ++s) {
    int kept_words = 0, loaded_bytes = 0;
    for (int i = 0; i < size; ++i) {
      if (born[i] < 0 || !(dependence_[i].axes & section_.inner_axes())) continue;
      const int bytes = ByteSize(section_.body[i].dtype);
      if (born[i] <= s && last_use[i] > s) kept_words += (bytes + 3) / 4;
      if (born[i] == s && section_.body[i].kind == Instr::Kind::kLoad) loaded_bytes += bytes;
    }
    most = std::max({most, kept_words, loaded_bytes / 4});
  }
  return most + column_words;
}

bool SectionFacts::MayCollide(int store) const {
  const Store& s = section_.stores[store];
  if (s.mode == Store::Mode::kCombine || s.index.Contains(VarKind::kValue)) return true;
  // An index into a dimension of size 1 has been simplified away.
  return (LinearPosition(section_, ScopeAxes(section_, s)).axes() & ~s.index.axes()) != 0;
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
  Sweep readers;
  for (int i = 0; i < section_.stores.size(); ++i) {
    if (collides || section_.stores[i].scope != s.scope) readers.stores.push_back(i);
  }
  for (int i = 0; i < section_.stages.size(); ++i) {
    const bool own_sweep = section_.stages[i].kind == Stage::Kind::kColumn && !fuse_columns;
    if (!own_element || own_sweep) readers.row_stages.push_back(i);
  }
  return std::ranges::any_of(Needed(readers), [&](int32_t i) {
    return section_.body[i].kind == Instr::Kind::kLoad && section_.body[i].ref == s.buffer;
  });
}

}  // namespace crossfuse::simt
