// Computes a 16-bit operand two elements at a time, with the bits that its scalar ops would give.
//
// Unpacking a weight in scalar code takes several conversions for each element, which is more than
// a GPU can do at the speed of its memory. But a small integer becomes a float by being put into
// the significand of a power of two, and a sum or a product of two 16-bit floats that is rounded
// first to f32 and then back is the same as one that is rounded once. So for the two halves of a
// byte, bf16(bf16(q) * scale) is:
//
//   codes = (permute(word, word >> 4) & 0x000f000f) | 0x43004300       128 + q, twice
//   fma_pair(fma_pair(codes, 1, -128), scale, -0)
#pragma once

#include <optional>

#include "simt/emit/body.h"

namespace crossfuse::simt {

class PairEmitter {
 public:
  struct Element {
    int32_t instr;
    int lane;
  };
  // Where an integer that was loaded lies: in a u32, from that bit on.
  struct Loaded {
    Value word;
    int bit = 0;
  };
  using Finder = absl::FunctionRef<std::optional<Loaded>(Element load)>;

  // `dtype` is f16 or bf16. The library need not have Intrinsic::kFmaPair.
  PairEmitter(BodyEmitter& body, const Position& position, DType dtype, Finder find);

  // Two elements of that type, as a u32.
  Value Pair(Element low, Element high);

 private:
  // An integer that is some bits of a word, plus a constant.
  struct Field : Loaded {
    int bits = 0;
    bool is_signed = false;
    int64_t addend = 0;

    int64_t min() const { return addend - (is_signed ? int64_t{1} << (bits - 1) : 0); }
    int64_t max() const { return min() + (int64_t{1} << bits) - 1; }
  };

  const Instr& Of(Element e) const { return body_.section.body[e.instr]; }
  Element Input(Element e, int i = 0) const { return Chosen({Of(e).operands[i], e.lane}); }
  // Where the nibbles of a byte are lanes, the lane alone decides a select or a shift.
  Element Chosen(Element e) const;
  std::optional<int64_t> InLane(const Expr& e, int lane) const;
  bool Is(Element e, Op op) const { return Of(e).kind == Instr::Kind::kOp && Of(e).op == op; }
  bool IsCastFrom(Element e, DType from) const {
    return Is(e, Op::kCast) && Of(Input(e)).dtype == from;
  }
  std::optional<int64_t> SmallInteger(Element e) const;
  std::optional<Field> FieldOf(Element e) const;
  std::optional<Field> Shifted(Element e, int distance) const;
  Value Constants(double low, double high) const;
  Value Fma(const Value& a, const Value& b, const Value& c);
  Lanes Scalars(Element low, Element high);
  Lanes Wide(Element low, Element high, int ops);
  std::optional<Value> FromFields(const Field& low, const Field& high);
  std::optional<Value> Exact(Element low, Element high);
  std::optional<Value> Rounded(Element low, Element high);

  BodyEmitter& body_;
  const Position& position_;
  const DType dtype_;
  const Finder find_;
};

}  // namespace crossfuse::simt
