// What the choosers and the emitters both need to know of a section, whatever its sizes.
#pragma once

#include <cstdint>
#include <vector>

#include "crossfuse/internal/accesses.h"
#include "crossfuse/internal/grid.h"
#include "crossfuse/internal/sweeps.h"

namespace crossfuse::simt {

inline Expr CeilDiv(const Expr& a, const Expr& b) { return FloorDiv(a + b - 1, b); }
inline int ElementBytes(const MemoryAccess& a) { return a.buffer < 0 ? 0 : ByteSize(a.dtype); }
// Whether it happens at every position, and at an index that the position alone gives.
inline bool IsPlain(const MemoryAccess& a) { return !a.indirect && a.guard.empty(); }

// Loads that interleave along an axis, such as x[2 i] and x[2 i + 1], can share a window of memory.
struct Window {
  static constexpr int kMaxStride = 4;
  int leader;      // The access of the first of them, which is its own leader.
  int offset = 0;  // From there, in elements.
  int stride = 1;  // 1 unless it is a constant up to kMaxStride.
};

class SectionFacts {
 public:
  // With `online_softmax`, the facts are those of the section after MergeOnlineSoftmax.
  SectionFacts(const Kernel& kernel, Section section, bool online_softmax = false);

  const Kernel& kernel() const { return kernel_; }
  const Section& section() const { return section_; }
  const Dependence& dependence(int instr) const { return dependence_[instr]; }
  const std::vector<int>& online_stages() const { return online_stages_; }

  // The loads and index instructions in order, and then the stores. An index instruction has no
  // buffer, and is here because its lanes can share work too.
  const std::vector<MemoryAccess>& accesses() const { return accesses_; }
  int AccessOf(int instr) const { return access_of_instr_[instr]; }
  int AccessOfStore(int store) const {
    return static_cast<int>(accesses_.size() - section_.stores.size()) + store;
  }
  // Whether there is such an access, to memory, at an index that depends on no data.
  bool IsDirect(size_t access) const;
  Window WindowOf(int access, int axis) const;
  // Whether it is a load whose vectors have windows of whole 16-byte pieces.
  bool FitsWindow(int access, int axis, int lanes) const;

  std::vector<int> Stages(Stage::Kind kind) const;
  std::vector<int> Stores(Store::Scope scope) const;
  bool Has(Stage::Kind kind) const { return !Stages(kind).empty(); }
  // Whether it has dots, or the local axes that come with them.
  bool Contracts() const { return (section_.local > 0 && !HasSort(section_)) || HasDot(section_); }
  // Whether a row stage or a scan makes the threads of a row work together.
  bool CombinesAlongRows() const { return Has(Stage::Kind::kRow) || Has(Stage::Kind::kScan); }
  // Whether there are only element stores, so that rows and columns mean nothing.
  bool IsPointwise() const;
  // Whether the stages allow rows that start their vectors at different columns of this axis.
  bool CanPeel(int axis) const;
  // Whether threads may take tiles of these two axes.
  bool CanTile(int axis, int other) const {
    return IsPointwise() && other >= 0 && other < section_.rank() && other != axis;
  }

  uint64_t all_axes() const { return section_.grid_axes(); }
  Expr Count(uint64_t axes) const { return CountPositions(section_, axes); }

  std::vector<Sweep> Sweeps(SweepOptions options = {.column_stages = false}) const {
    return AssignSweeps(section_, kernel_.buffers, dependence_, options);
  }
  // Every instruction that the sweep computes.
  std::vector<int32_t> Needed(const Sweep& sweep) const {
    return Slice(section_, SweepInputs(section_, sweep));
  }
  // The loads of a row's own data that more than one sweep needs.
  std::vector<int32_t> RereadLoads() const;
  // The 32-bit registers that one column takes, if every value is kept until its last use.
  int LiveWords(const std::vector<Sweep>& sweeps) const;

  // Whether two positions may write one element.
  bool MayCollide(int store) const;
  // Whether the store must go to the workspace and be applied by a later device kernel, because its
  // order matters or because other threads still need the value that it replaces.
  bool MustDefer(int store, bool fuse_columns) const;

 private:
  const Kernel& kernel_;
  Section section_;
  std::vector<int> online_stages_;
  std::vector<Dependence> dependence_;
  std::vector<MemoryAccess> accesses_;
  std::vector<int> access_of_instr_;
};

}  // namespace crossfuse::simt
