// Changing a section: in place, or by building a new one out of its parts. A scheduler uses these
// to remove whatever its emitter should not have to know about.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "crossfuse/internal/section_builder.h"

namespace crossfuse {

// Replaces every index and every condition of a guard, and drops conditions that then always hold.
void RewriteExprs(Section& section, absl::FunctionRef<Expr(const Expr&)> rewrite);

// Gives the section the axes of `grid`, on which its old axis i has the value positions[i]. To
// merge the axes of [s0, 3] into one, the positions are i0 // 3 and i0 % 3.
void Regrid(Section& section, const Section& grid, const std::vector<Expr>& positions);

// The distinct indices and conditions that hold an axis, in order of appearance.
std::vector<Expr> IndexExprs(const Section& section);

// Merges each axis into the one before it, where every access walks the two as one, they are in the
// same group and dots, and `may_join` allows it. Gives the new number of each old axis.
//
//   i0 < 4, i1 < 6: load b0[i0*6 + i1]   =>   i0 < 24: load b0[i0]
std::vector<int> MergeAxes(Section& section, absl::FunctionRef<bool(int axis)> may_join);

// Removes the instructions and stages that no store needs, and keeps the order of the rest.
void RemoveDeadCode(Section& section);

// Copies parts of one section to another, each at most once and with all that it needs. With
// `replace` giving a load for the sum, copying the store does this:
//
//   v0 = load b0[i0*8 + i1]                   v0 = load b0[i0*8 + i1]
//   v1 = result 0 of stage 0 (sum of v0)      v1 = load b2[i0]
//   v2 = div v0, v1                           v2 = div v0, v1
//   store b1[i0*8 + i1] = v2                  store b1[i0*8 + i1] = v2
class SectionRewriter : public SectionBuilder {
 public:
  using Results = std::array<int32_t, 2>;

  // Gives `to` the axes of `from`.
  SectionRewriter(const Section& from, Section& to);
  // `to` has axes of its own, on which the old axis i has the value positions[i].
  SectionRewriter(const Section& from, Section& to, std::vector<Expr> positions);

  const Section& from() const { return from_; }

  // Each takes something of the old section, and gives its counterpart in the new one.
  int32_t Copy(int32_t id);
  Expr Map(const Expr& e);
  Guard Map(const Guard& guard);
  Store& Copy(const Store& store);
  void CopyAll();  // Every instruction in order, and then every store.

  // These are asked once about each old instruction or stage that is needed. They may build what
  // stands in its place, or give nothing to have it copied.
  std::function<std::optional<int32_t>(int32_t id)> replace;
  std::function<std::optional<Results>(const Stage& stage)> replace_stage;

 private:
  int32_t CopyResult(const Instr& instr);

  // An old stage becomes a new stage, or else the values that replace its results.
  struct StageCopy {
    int stage = -1;
    std::optional<Results> results;
  };

  const Section& from_;
  std::vector<Expr> positions_;
  std::vector<int32_t> copies_;
  std::vector<StageCopy> stage_copies_;
};

}  // namespace crossfuse
