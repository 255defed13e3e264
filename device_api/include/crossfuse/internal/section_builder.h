// Appends instructions and stages to a section. Each method returns its instruction's number.
#pragma once

#include <cstdint>
#include <vector>

#include "crossfuse/device_api/kernel.h"

namespace crossfuse {

class SectionBuilder {
 public:
  explicit SectionBuilder(Section& section) : section_(section) {}
  virtual ~SectionBuilder() = default;

  Section& section() const { return section_; }
  DType TypeOf(int32_t id) const { return section_.body[id].dtype; }

  // Every instruction goes through here, so that a subclass can fold or share them.
  virtual int32_t Add(Instr instr);

  int32_t Constant(Literal literal);
  int32_t ConstantLike(int32_t id, double value);  // Of that instruction's type.
  int32_t Index(const Expr& index, DType dtype = DType::kI64);
  int32_t Test(Guard guard);
  int32_t Load(int buffer, DType dtype, const Expr& index, Guard guard = {});
  int32_t CheckIndex(int32_t position, const Expr& limit, Guard guard = {});
  int32_t Cast(int32_t x, DType dtype);                 // It is x itself if x has that type.
  int32_t Apply(Op op, std::vector<int32_t> operands);  // Any op but cast and bitcast.

  // These two add a stage, and give its first result.
  int32_t Reduce(Combiner combiner, std::vector<int32_t> operands,
                 Stage::Kind kind = Stage::Kind::kRow);
  int32_t Dot(int32_t a, int32_t b, uint64_t axes);
  int32_t Result(int stage, int result);

 protected:
  Section& section_;
};

}  // namespace crossfuse
