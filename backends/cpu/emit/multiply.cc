#include "emit/multiply.h"

#include <array>
#include <bit>

#include "llvm/IR/IntrinsicsAArch64.h"
#include "llvm/IR/IntrinsicsX86.h"

namespace crossfuse::cpu {
namespace {

namespace id = llvm::Intrinsic;

// For registers of 128, 256 and 512 bits.
using Widths = std::array<id::ID, 3>;
constexpr Widths kDpbf16ps = {id::x86_avx512bf16_dpbf16ps_128, id::x86_avx512bf16_dpbf16ps_256,
                              id::x86_avx512bf16_dpbf16ps_512};
constexpr Widths kPmaddwd = {id::x86_sse2_pmadd_wd, id::x86_avx2_pmadd_wd,
                             id::x86_avx512_pmaddw_d_512};
constexpr Widths kDpwssd = {id::x86_avx512_vpdpwssd_128, id::x86_avx512_vpdpwssd_256,
                            id::x86_avx512_vpdpwssd_512};
constexpr Widths kDpbusd = {id::x86_avx512_vpdpbusd_128, id::x86_avx512_vpdpbusd_256,
                            id::x86_avx512_vpdpbusd_512};

Value* Call(Ir& ir, const Widths& widths, int lanes, std::vector<Value*> operands) {
  llvm::Function* function =
      id::getDeclaration(&ir.module(), widths[std::countr_zero<unsigned>(lanes) - 2]);
  for (unsigned i = 0; i < operands.size(); ++i) {
    operands[i] = ir.CreateBitCast(operands[i], function->getArg(i)->getType());
  }
  return ir.CreateCall(function, operands);
}

// One of NEON's dot products, whose operands fill a register as the sums do.
Value* NeonDot(Ir& ir, const Multiply& multiply, Value* sums, Value* a, Value* b) {
  const bool bf16 = multiply.kind == Multiply::Kind::kBf16Pairs;
  const bool signed_a = multiply.a == DType::kI8;
  const id::ID dot = bf16                       ? id::aarch64_neon_bfdot
                     : multiply.a != multiply.b ? id::aarch64_neon_usdot
                     : signed_a                 ? id::aarch64_neon_sdot
                                                : id::aarch64_neon_udot;
  // Only the last operand can be one lane of a register, so that is a's place if the signs allow.
  if (dot != id::aarch64_neon_usdot || signed_a) std::swap(a, b);
  Type* type =
      Ir::Vector(bf16 ? ir.getBFloatTy() : ir.getInt8Ty(), LaneCount(sums) * multiply.group);
  return ir.CreateIntrinsic(dot, {sums->getType(), type},
                            {sums, ir.CreateBitCast(a, type), ir.CreateBitCast(b, type)});
}

}  // namespace

Value* EmitMultiply(Ir& ir, const Multiply& multiply, Value* sums, Value* a, Value* b) {
  if (multiply.kind != Multiply::Kind::kPlain && ir.target().isa == Target::Isa::kNeon) {
    return NeonDot(ir, multiply, sums, a, b);
  }
  const int lanes = LaneCount(sums);
  switch (multiply.kind) {
    case Multiply::Kind::kPlain: break;
    case Multiply::Kind::kBf16Pairs: return Call(ir, kDpbf16ps, lanes, {sums, a, b});
    case Multiply::Kind::kI16Pairs:
      return ir.target().has_vnni ? Call(ir, kDpwssd, lanes, {sums, a, b})
                                  : ir.CreateAdd(sums, Call(ir, kPmaddwd, lanes, {a, b}));
    case Multiply::Kind::kBytes:
      if (multiply.a == DType::kI8) std::swap(a, b);
      return Call(ir, kDpbusd, lanes, {sums, a, b});
  }
  if (!IsFloat(multiply.sum)) return ir.CreateAdd(sums, ir.CreateMul(a, b));
  return ir.target().has_fma() ? ir.Fma(a, b, sums) : ir.CreateFAdd(sums, ir.CreateFMul(a, b));
}

}  // namespace crossfuse::cpu
