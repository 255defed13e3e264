// Facts about a section that every scheduler needs.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/types/span.h"
#include "crossfuse/device_api/kernel.h"

namespace crossfuse {

// Calls `visit` on each instruction that this one reads: its operands, and the Value variables of
// its index and guard. A kResult reads none; its stage does.
void ForEachInput(const Instr& instr, absl::FunctionRef<void(int32_t)> visit);
void ForEachInput(const Store& store, absl::FunctionRef<void(int32_t)> visit);

DType ResultType(const Section& section, const Stage& stage, int result);
bool HasDot(const Section& section);
bool HasSort(const Section& section);
// The first of the ranks that a section with a sort asks for.
Expr FirstRank(const Section& section);

struct Dependence {
  // The axes along which the value varies, through data-dependent indices too. A row stage's result
  // varies along every parallel axis, a column stage's along every inner one, a scan's along both.
  uint64_t axes = 0;
  // How many sweeps of a row must end before the value is known. Row stages whose operands have
  // the same number can share that sweep, and their results have the next number. Column stages and
  // scans add nothing: they run in the sweep of their operands or any later one.
  int32_t sweep = 0;
  bool after_column_stage = false;
  bool after_scan = false;
};

// One entry for each instruction.
std::vector<Dependence> AnalyzeDependence(const Section& section);

// Whether each stage and store uses only what kernel.h allows it. Part of Verify.
absl::Status CheckScopes(const Section& section, absl::Span<const Dependence> dependence);

// The axes along which an index varies, through its Value variables too.
uint64_t AxesOf(const Expr& index, absl::Span<const Dependence> dependence);

// The instructions that `roots` need, in order, with the roots. It does not look behind a kResult,
// and leaves out every instruction for which `known` is true, with what only those need.
std::vector<int32_t> Slice(const Section& section, absl::Span<const int32_t> roots,
                           absl::FunctionRef<bool(int32_t)> known);
std::vector<int32_t> Slice(const Section& section, absl::Span<const int32_t> roots);

// A rough count of the machine instructions behind an instruction's own result, in the units of
// OpInfo::cost. A scheduler adds what is special to its device.
int BaseCost(const Instr& instr);

enum class AccessClass {
  kStrided,       // A base plus a stride for each axis.
  kStridedInBox,  // The same, under a guard that bounds single axes.
  kGeneral,       // An axis appears under a division, modulo, minimum or maximum.
  kIndirect,      // Depends on data.
};

AccessClass Classify(const Expr& index, const Guard& guard);

// Whether it is a kCheckIndex, or an integer div or rem. Each of those has an xf_check.
bool IsCheck(const Instr& instr);
int32_t CountChecks(const Section& section);
// Sets the tags of the section's checks to `first` and the numbers after it.
void NumberChecks(Section& section, int32_t first);
// Whether running the section can flag a fault.
bool CanFault(const Section& section);

// The greatest MagnitudeBound of the section's extents, grid size, indices and guards.
int64_t MagnitudeBound(const Section& section, absl::Span<const int64_t> symbols);

}  // namespace crossfuse
