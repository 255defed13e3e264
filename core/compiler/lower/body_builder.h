// Builds a section's body and stages, keeping one copy of each instruction and folding what it can.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <tuple>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "compiler/lower/value_range.h"
#include "crossfuse/internal/section_builder.h"

namespace crossfuse {

class BodyBuilder final : public SectionBuilder {
 public:
  using SectionBuilder::SectionBuilder;

  // Checks that are added from now on get this tag, unless they cannot fail. One that is added
  // again keeps the lower.
  void TagChecks(int32_t tag) { tag_ = tag < 0 ? 0 : tag; }

  int32_t Add(Instr instr) override;
  int32_t Cast(int32_t x, DType dtype);
  int32_t Widen(int32_t x) { return Cast(x, ComputeType(TypeOf(x))); }
  // Arithmetic on f16 and bf16 is done in f32 and rounded, as it would be if each op stored.
  int32_t Apply(Op op, std::vector<int32_t> operands, DType dtype, const Guard& guard = {});
  // What a stage over these terms would give, written out as ops. Not for moments.
  std::array<int32_t, 2> Combine(Combiner combiner, absl::Span<const int32_t> terms);
  int32_t Result(const Stage& stage, int32_t result, const Expr& rank = 0);

  // The value as an expression, if it is an i64 that follows from the position alone.
  std::optional<Expr> IndexOf(int32_t x) const;
  // The axes along which an index or a guard's condition varies, through its Value variables too.
  uint64_t AxesOf(const Expr& e) const;
  bool DependsOn(int32_t user, int32_t x) const;

 private:
  std::optional<Literal> LiteralOf(int32_t x) const;
  bool IsExactIn(int32_t x, DType narrow) const;
  std::optional<int32_t> Fold(Op op, const std::vector<int32_t>& operands, DType dtype);
  std::optional<int32_t> FoldIndices(const Instr& instr);
  std::optional<int32_t> Narrow(const Instr& instr);

  using Key = std::tuple<Instr::Kind, DType, Op, std::vector<int32_t>, int32_t, int32_t, uint64_t,
                         Expr, Guard>;

  int32_t tag_ = -1;
  absl::flat_hash_map<Key, int32_t> numbers_;
  // For each instruction. One that rests on a check, or a division that can fault, is never folded
  // to a constant, since the error would be lost.
  std::vector<uint64_t> axes_;
  std::vector<ValueRange> ranges_;
  std::vector<bool> checked_;
};

}  // namespace crossfuse
