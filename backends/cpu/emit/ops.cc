#include "emit/ops.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "emit/math_functions.h"

namespace crossfuse::cpu {
namespace {

using Predicate = llvm::CmpInst::Predicate;
namespace intrinsic = llvm::Intrinsic;

Value* RoundToBf16(Ir& ir, Value* x, bool short_nans) {
  if (ir.target().has_bf16_rounding()) {
    return ir.FromMemory(ir.AsInt(ir.CreateFPTrunc(x, Ir::Like(ir.getBFloatTy(), x))),
                         DType::kBF16);
  }
  // A long payload would carry into the sign, or be rounded away.
  if (!short_nans) {
    x = ir.CreateSelect(ir.CreateFCmpUNO(x, x), llvm::ConstantFP::getQNaN(x->getType()), x);
  }
  Value* bits = ir.AsInt(x);
  Value* odd = ir.CreateAnd(ir.CreateLShr(bits, 16), 1);
  Value* sum = ir.CreateAdd(ir.CreateAdd(bits, Ir::Int(bits, 0x7fff)), odd);
  return ir.AsFloat(ir.CreateAnd(sum, 0xffff0000));
}

Value* Saturate(Ir& ir, Value* x, int bits) {
  Type* type = Ir::Like(ir.getIntNTy(bits), x);
  // NEON's conversion saturates. On x86, LLVM would do this a lane at a time.
  if (ir.target().isa == Target::Isa::kNeon && x->getType()->getScalarSizeInBits() == bits) {
    return ir.CreateIntrinsic(intrinsic::fptosi_sat, {type, x->getType()}, {x});
  }
  const double limit = std::ldexp(1.0, bits - 1);
  Value* result =
      ir.CreateSelect(ir.CreateFCmpOLT(ir.Abs(x), Ir::Real(x, limit)), ir.CreateFPToSI(x, type),
                      llvm::ConstantInt::get(type, llvm::APInt::getSignedMinValue(bits)));
  result =
      ir.CreateSelect(ir.CreateFCmpOGE(x, Ir::Real(x, limit)),
                      llvm::ConstantInt::get(type, llvm::APInt::getSignedMaxValue(bits)), result);
  return ir.CreateSelect(ir.CreateFCmpUNO(x, x), Ir::Int(result, 0), result);
}

Value* FloatToInteger(Ir& ir, Value* x, DType from, DType to) {
  Type* type = Ir::Like(ir.RegisterType(to), x);
  if (BitWidth(to) < 32 && from == DType::kF32) {
    // From 2^31 on, the low bits are zeros until the type that the cast goes through saturates.
    Value* low = ir.CreateFPToSI(x, Ir::Like(ir.getInt32Ty(), x));
    Value* limit = Ir::Real(x, to == DType::kU8 ? 0x1p63 : 0x1p31);
    Value* large = ir.CreateSExt(ir.CreateFCmpOGE(x, limit), low->getType());
    Value* fits = ir.CreateFCmpOLT(ir.Abs(x), Ir::Real(x, 0x1p31));
    return ir.CreateTrunc(ir.CreateSelect(fits, low, large), type);
  }
  return ir.CreateTrunc(Saturate(ir, x, to == DType::kI64 || to == DType::kU8 ? 64 : 32), type);
}

Value* Cast(Ir& ir, Value* x, DType from, DType to, bool short_nans) {
  if (from == to) return x;
  if (ComputeType(from) != from) {
    if (from == DType::kF16) {
      x = ir.CreateFPExt(ir.CreateBitCast(x, Ir::Like(ir.getHalfTy(), x)),
                         Ir::Like(ir.getFloatTy(), x));
    }
    return Cast(ir, x, DType::kF32, to, short_nans);
  }
  if (ComputeType(to) != to) {
    x = Cast(ir, x, from, DType::kF32, short_nans);
    if (to == DType::kBF16) return RoundToBf16(ir, x, short_nans);
    return ir.AsInt(ir.CreateFPTrunc(x, Ir::Like(ir.getHalfTy(), x)));
  }
  Type* type = Ir::Like(ir.RegisterType(to), x);
  if (IsFloat(from)) {
    if (to == DType::kBool) return ir.CreateFCmpUNE(x, Ir::Real(x, 0));
    return IsFloat(to) ? ir.CreateFPCast(x, type) : FloatToInteger(ir, x, from, to);
  }
  if (to == DType::kBool) return ir.CreateIsNotNull(x);
  if (!IsFloat(to)) return ir.CreateIntCast(x, type, IsSignedInteger(from));
  return IsSignedInteger(from) ? ir.CreateSIToFP(x, type) : ir.CreateUIToFP(x, type);
}

Value* FloatExtreme(Ir& ir, bool maximum, Value* a, Value* b) {
  if (llvm::isa<llvm::Constant>(b)) std::swap(a, b);  // The test of a constant folds away.
  Value* wins = maximum ? ir.CreateFCmpOGT(a, b) : ir.CreateFCmpOLT(a, b);
  Value* result = ir.CreateSelect(wins, a, b);
  Value* nan = ir.CreateFCmpUNO(a, a);
  return ir.CreateSelect(nan, a, result);
}

Value* FloatOp(Ir& ir, Op op, llvm::ArrayRef<Value*> x, Facts facts) {
  switch (op) {
    case Op::kAdd: return ir.CreateFAdd(x[0], x[1]);
    case Op::kSub: return ir.CreateFSub(x[0], x[1]);
    case Op::kMul: return ir.CreateFMul(x[0], x[1]);
    case Op::kDiv: return ir.CreateFDiv(x[0], x[1]);
    case Op::kRem: return ir.CreateFRem(x[0], x[1]);
    case Op::kMin:
    case Op::kMax: return FloatExtreme(ir, op == Op::kMax, x[0], x[1]);
    case Op::kNeg: return ir.CreateFNeg(x[0]);
    case Op::kAbs: return ir.Abs(x[0]);
    case Op::kFma: return ir.Fma(x[0], x[1], x[2]);
    case Op::kEq: return ir.CreateFCmpOEQ(x[0], x[1]);
    case Op::kNe: return ir.CreateFCmpUNE(x[0], x[1]);
    case Op::kLt: return ir.CreateFCmpOLT(x[0], x[1]);
    case Op::kLe: return ir.CreateFCmpOLE(x[0], x[1]);
    case Op::kFloor: return ir.CreateUnaryIntrinsic(intrinsic::floor, x[0]);
    case Op::kCeil: return ir.CreateUnaryIntrinsic(intrinsic::ceil, x[0]);
    case Op::kTrunc: return ir.CreateUnaryIntrinsic(intrinsic::trunc, x[0]);
    case Op::kRound: return ir.CreateUnaryIntrinsic(intrinsic::roundeven, x[0]);
    case Op::kCopysign: return ir.CreateBinaryIntrinsic(intrinsic::copysign, x[0], x[1]);
    case Op::kSqrt: return ir.CreateUnaryIntrinsic(intrinsic::sqrt, x[0]);
    case Op::kRsqrt:
      return ir.CreateFDiv(Ir::Real(x[0], 1), ir.CreateUnaryIntrinsic(intrinsic::sqrt, x[0]));
    default: return EmitMath(ir, op, x, facts);
  }
}

// The divisors 0 and -1 could trap, so they divide by 1 and the result is put right afterwards.
Value* Divide(Ir& ir, Op op, bool is_signed, Value* a, Value* b) {
  Value* zero = ir.CreateIsNull(b);
  Value* negates = is_signed ? ir.CreateICmpEQ(b, Ir::Int(b, -1)) : zero;
  Value* safe = ir.CreateSelect(ir.CreateOr(zero, negates), Ir::Int(b, 1), b);
  if (op == Op::kRem) return is_signed ? ir.CreateSRem(a, safe) : ir.CreateURem(a, safe);
  Value* quotient = is_signed ? ir.CreateSelect(negates, ir.CreateNeg(a), ir.CreateSDiv(a, safe))
                              : ir.CreateUDiv(a, safe);
  return ir.CreateSelect(zero, Ir::Int(a, 0), quotient);
}

Value* IntegerPower(Ir& ir, bool is_signed, Value* base, Value* exponent) {
  Value* one = Ir::Int(base, 1);
  Value* vanishes = nullptr;
  if (is_signed) {
    Value* negative = ir.CreateIsNeg(exponent);
    Value* unit = ir.CreateOr(ir.CreateICmpEQ(base, one), ir.CreateICmpEQ(base, Ir::Int(base, -1)));
    vanishes = ir.CreateAnd(negative, ir.CreateNot(unit));
    exponent = ir.CreateSelect(negative, ir.CreateAnd(exponent, one), exponent);
  }
  llvm::AllocaInst* result = ir.Variable(one);
  llvm::AllocaInst* square = ir.Variable(base);
  llvm::AllocaInst* rest = ir.Variable(exponent);
  ir.DoWhile([&] {
    Value* factor = ir.Get(square);
    Value* odd = ir.CreateIsNotNull(ir.CreateAnd(ir.Get(rest), one));
    ir.CreateStore(ir.CreateMul(ir.Get(result), ir.CreateSelect(odd, factor, one)), result);
    ir.CreateStore(ir.CreateMul(factor, factor), square);
    ir.CreateStore(ir.CreateLShr(ir.Get(rest), 1), rest);
    return ir.Any(ir.CreateIsNotNull(ir.Get(rest)));
  });
  return vanishes ? ir.CreateSelect(vanishes, Ir::Int(base, 0), ir.Get(result)) : ir.Get(result);
}

Value* Shift(Ir& ir, Op op, bool is_signed, Value* x, Value* count) {
  Value* last = Ir::Int(x, x->getType()->getScalarSizeInBits() - 1);
  Value* inside = ir.CreateICmpULE(count, last);
  count = ir.CreateSelect(inside, count, last);
  if (op == Op::kShr && is_signed) return ir.CreateAShr(x, count);
  return ir.CreateSelect(inside, op == Op::kShl ? ir.CreateShl(x, count) : ir.CreateLShr(x, count),
                         Ir::Int(x, 0));
}

// Words stay in the low halves of 64-bit lanes until the end, which saves shuffles.
std::array<Value*, 4> PhiloxBlock(Ir& ir, Value* seed, Value* block) {
  const auto high = [&](Value* x) { return ir.CreateLShr(x, 32); };
  const auto multiply = [&](Value* x, int64_t factor) {
    return ir.CreateMul(ir.CreateAnd(x, 0xffffffff), Ir::Int(x, factor));
  };
  Value* zero = Ir::Int(block, 0);
  std::array<Value*, 4> c = {block, high(block), zero, zero};
  std::array<Value*, 2> key = {seed, high(seed)};
  for (int round = 0; round < 10; ++round) {
    Value* p = multiply(c[0], 0xD2511F53);
    Value* q = multiply(c[2], 0xCD9E8D57);
    c = {ir.CreateXor(high(q), ir.CreateXor(c[1], key[0])), q,
         ir.CreateXor(high(p), ir.CreateXor(c[3], key[1])), p};
    key = {ir.CreateAdd(key[0], Ir::Int(seed, 0x9E3779B9)),
           ir.CreateAdd(key[1], Ir::Int(seed, 0xBB67AE85))};
  }
  for (Value*& word : c) word = ir.CreateTrunc(word, Ir::Like(ir.getInt32Ty(), word));
  return c;
}

Value* Philox(Ir& ir, Value* seed, Value* position) {
  const std::array<Value*, 4> c = PhiloxBlock(ir, seed, ir.CreateLShr(position, 2));
  Value* low = ir.CreateTrunc(position, c[0]->getType());
  Value* odd = ir.CreateIsNotNull(ir.CreateAnd(low, 1));
  Value* upper = ir.CreateIsNotNull(ir.CreateAnd(low, 2));
  return ir.CreateSelect(upper, ir.CreateSelect(odd, c[3], c[2]), ir.CreateSelect(odd, c[1], c[0]));
}

// Bools too.
Value* IntegerOp(Ir& ir, Op op, DType dtype, llvm::ArrayRef<Value*> x) {
  const bool is_signed = IsSignedInteger(dtype);
  switch (op) {
    case Op::kAdd: return ir.CreateAdd(x[0], x[1]);
    case Op::kSub: return ir.CreateSub(x[0], x[1]);
    case Op::kMul: return ir.CreateMul(x[0], x[1]);
    case Op::kDiv:
    case Op::kRem: return Divide(ir, op, is_signed, x[0], x[1]);
    case Op::kPow: return IntegerPower(ir, is_signed, x[0], x[1]);
    case Op::kMin:
      if (dtype == DType::kBool) return ir.CreateAnd(x[0], x[1]);
      return ir.CreateBinaryIntrinsic(is_signed ? intrinsic::smin : intrinsic::umin, x[0], x[1]);
    case Op::kMax:
      if (dtype == DType::kBool) return ir.CreateOr(x[0], x[1]);
      return ir.CreateBinaryIntrinsic(is_signed ? intrinsic::smax : intrinsic::umax, x[0], x[1]);
    case Op::kNeg: return ir.CreateNeg(x[0]);
    case Op::kAbs:
      return is_signed ? ir.CreateBinaryIntrinsic(intrinsic::abs, x[0], ir.getFalse()) : x[0];
    case Op::kEq: return ir.CreateICmpEQ(x[0], x[1]);
    case Op::kNe: return ir.CreateICmpNE(x[0], x[1]);
    case Op::kLt:
      return ir.CreateICmp(is_signed ? Predicate::ICMP_SLT : Predicate::ICMP_ULT, x[0], x[1]);
    case Op::kLe:
      return ir.CreateICmp(is_signed ? Predicate::ICMP_SLE : Predicate::ICMP_ULE, x[0], x[1]);
    case Op::kAnd: return ir.CreateAnd(x[0], x[1]);
    case Op::kOr: return ir.CreateOr(x[0], x[1]);
    case Op::kXor: return ir.CreateXor(x[0], x[1]);
    case Op::kNot: return ir.CreateNot(x[0]);
    case Op::kShl:
    case Op::kShr: return Shift(ir, op, is_signed, x[0], x[1]);
    default:  // The verifier lets no other op have integer operands.
      return Philox(ir, x[0], x[1]);
  }
}

}  // namespace

Value* EmitOp(Ir& ir, Op op, DType from, DType to, std::vector<Value*> operands, Facts facts) {
  int lanes = 1;
  for (Value* x : operands) lanes = std::max(lanes, LaneCount(x));
  for (size_t i = op == Op::kSelect; i < operands.size(); ++i) {
    operands[i] = ir.Splat(operands[i], lanes);
  }
  Value* x = operands[0];
  if (op == Op::kSelect) return ir.CreateSelect(x, operands[1], operands[2]);
  if (op == Op::kCast && facts.fits_bf16 && from == DType::kF32 && to == DType::kBF16) return x;
  if (op == Op::kCast) return Cast(ir, x, from, to, facts.short_nans);
  if (op == Op::kBitcast) {
    return ir.FromMemory(ir.CreateBitCast(ir.ToMemory(x, from), Ir::Like(ir.MemoryType(to), x)),
                         to);
  }
  return IsFloat(from) ? FloatOp(ir, op, operands, facts) : IntegerOp(ir, op, from, operands);
}

Value* EmitPhiloxRun(Ir& ir, Value* seed, Value* first, llvm::ArrayRef<int64_t> offsets) {
  const int blocks = static_cast<int>(offsets.size()) / 4;
  std::vector<int64_t> steps(blocks);
  std::iota(steps.begin(), steps.end(), 0);
  Value* block =
      ir.CreateAdd(ir.Splat(ir.CreateLShr(first, 2), blocks), ir.Lanewise(ir.getInt64Ty(), steps));
  const std::array<Value*, 4> words = PhiloxBlock(ir, ir.Splat(seed, blocks), block);
  std::vector<int> picks;
  for (int64_t offset : offsets)
    picks.push_back(static_cast<int>(offset % 4 * blocks + offset / 4));
  return ir.CreateShuffleVector(ir.Concat(words), picks);
}

Value* EmitCombine(Ir& ir, Combiner combiner, DType dtype, Value* total, Value* x) {
  Op op = *Info(combiner).op;
  if (dtype == DType::kBool && (op == Op::kAdd || op == Op::kMul)) {
    op = op == Op::kAdd ? Op::kOr : Op::kAnd;
  }
  const DType compute = ComputeType(dtype);
  Value* result =
      EmitOp(ir, op, compute, compute,
             {Cast(ir, x, dtype, compute, false), Cast(ir, total, dtype, compute, false)});
  return Cast(ir, result, compute, dtype, false);
}

}  // namespace crossfuse::cpu
