// What the scheduler and the emitter both need to know of a section, whatever its sizes.
#pragma once

#include <cstdint>
#include <vector>

#include "crossfuse/device_api/analysis.h"
#include "crossfuse/device_api/kernel.h"

namespace crossfuse::simt {

inline uint64_t AxisBit(int axis) { return axis < 0 ? 0 : uint64_t{1} << axis; }
inline Expr CeilDiv(const Expr& a, const Expr& b) { return FloorDiv(a + b - 1, b); }

// Beyond the combiners of the kernel format. Result 0 is the maximum, and result 1 is the sum of
// exp(x - maximum).
inline constexpr Combiner kOnlineSoftmax = static_cast<Combiner>(0x80);

// The section with each such pair of row stages made into one. Instructions keep their numbers.
Section WithOnlineSoftmax(Section section);

// A place where consecutive lanes may share work: a load, an index instruction or a store.
struct Site {
  int instr = -1;
  int store = -1;
  int buffer = -1;  // -1 for an index instruction.
  int element_bytes = 0;
  Expr index;
  Guard guard;
  uint64_t axes = 0;           // Along which the index varies.
  uint64_t indirect_axes = 0;  // Along which the data in its index and guard vary.
  bool indirect = false;

  // Whether it is used at every position, and at an index that the position alone gives.
  bool IsPlain() const { return !indirect && guard.empty(); }
};

// Loads that interleave along an axis, such as x[2 i] and x[2 i + 1], can share their accesses.
inline constexpr int kMaxWindowStride = 4;
struct Window {
  int leader;      // The site of the first of them, which is its own leader.
  int offset = 0;  // From there, in elements.
  int stride = 1;  // 1 unless it is a constant up to kMaxWindowStride.
};

// The work of one sweep along a row. Entries are numbers of stages, or of stores.
struct Pass {
  std::vector<int> reductions;
  std::vector<int> scan_totals;  // Scans whose operands are reduced, to start later chunks from.
  std::vector<int> scans;
  std::vector<int> column_stages;
  std::vector<int> stores;
};

class SectionFacts {
 public:
  SectionFacts(const Kernel& kernel, const Section& section);

  const Kernel& kernel() const { return kernel_; }
  const Section& section() const { return section_; }
  const Dependence& dependence(int instr) const { return dependence_[instr]; }

  const std::vector<Site>& sites() const { return sites_; }
  int SiteOfInstr(int instr) const { return site_of_instr_[instr]; }
  int SiteOfStore(int store) const {
    return static_cast<int>(sites_.size() - section_.stores.size()) + store;
  }

  Window WindowOf(int site, int axis) const;
  // Whether the site is a load whose vectors have windows of whole accesses.
  bool FitsWindow(int site, int axis, int lanes) const;

  std::vector<int> Stages(Stage::Kind kind) const;
  std::vector<int> Stores(Store::Scope scope) const;
  // Whether a row stage or a scan makes the threads of a row work together.
  bool CombinesAlongRows() const;
  // Whether there are only element stores, so that rows and columns mean nothing.
  bool IsPointwise() const;

  uint64_t all_axes() const { return section_.parallel_axes() | section_.inner_axes(); }
  uint64_t AxesOf(Store::Scope scope) const;
  // The number of positions along these axes, and a position's row-major number among them.
  Expr Count(uint64_t axes) const;
  Expr Linear(uint64_t axes) const;

  std::vector<Pass> Passes(bool split, bool fuse_columns) const;
  // The instructions whose values the stores, or the pass, consume.
  std::vector<int32_t> Roots(const std::vector<int>& stores) const;
  std::vector<int32_t> Roots(const Pass& pass) const;
  std::vector<int32_t> Needed(const std::vector<int32_t>& roots) const;

  // The loads of a row's own data that more than one pass needs.
  std::vector<int32_t> RereadLoads(const std::vector<Pass>& passes) const;
  // The 32-bit registers that one column takes, if every value is kept until its last use.
  int LiveWords(const std::vector<Pass>& passes) const;
  // A rough count of instructions for one position.
  int Cost() const;

  // Whether two positions may write one element.
  bool MayCollide(int store) const;
  // Whether the store must go to the workspace and be applied by a later device kernel, because its
  // order matters or because other threads still need the value that it replaces.
  bool MustDefer(int store, bool fuse_columns) const;

 private:
  void AddSite(Site site);
  int PassOf(const std::vector<int32_t>& instrs) const;
  bool Reads(const std::vector<int32_t>& roots, int buffer) const;

  const Kernel& kernel_;
  const Section& section_;
  std::vector<Dependence> dependence_;
  std::vector<Site> sites_;
  std::vector<int> site_of_instr_;
};

}  // namespace crossfuse::simt
