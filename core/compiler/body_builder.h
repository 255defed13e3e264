// Builds a section's body and stages, keeping one copy of each instruction.
#pragma once

#include <cstdint>
#include <optional>
#include <tuple>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "crossfuse/device_api/kernel.h"

namespace crossfuse {

class BodyBuilder {
 public:
  explicit BodyBuilder(Section& section) : section_(section) {}

  int32_t Add(Instr instr);
  int32_t Constant(Literal literal);
  int32_t Test(const Guard& guard);
  int32_t Cast(int32_t x, DType dtype);
  int32_t Widen(int32_t x) { return Cast(x, ComputeType(TypeOf(x))); }
  // Arithmetic on f16 and bf16 is done in f32 and rounded, as it would be if each op stored.
  int32_t Apply(Op op, std::vector<int32_t> operands, DType dtype, const Guard& guard = {});
  int32_t Result(const Stage& stage, int32_t result);

  DType TypeOf(int32_t x) const { return section_.body[x].dtype; }
  // The axes along which an index or a guard's condition varies, through its Value variables too.
  uint64_t AxesOf(const Expr& e) const;
  bool DependsOn(int32_t user, int32_t x) const;

 private:
  std::optional<Literal> LiteralOf(int32_t x) const;
  bool IsExactIn(int32_t x, DType narrow) const;
  std::optional<int32_t> Fold(Op op, const std::vector<int32_t>& operands, DType dtype);

  using Key = std::tuple<Instr::Kind, DType, Op, std::vector<int32_t>, int32_t, int32_t, uint64_t,
                         Expr, Guard>;

  Section& section_;
  absl::flat_hash_map<Key, int32_t> numbers_;
  std::vector<uint64_t> axes_;
};

}  // namespace crossfuse
