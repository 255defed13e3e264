#include "emit/math_functions.h"

#include <limits>
#include <numbers>
#include <string>

#include "absl/strings/str_cat.h"

// The polynomials are weighted minimax fits whose coefficients were rounded to f32 one at a time,
// lowest first, with the rest fitted again after each.

namespace crossfuse::cpu {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
// Adding it leaves the nearest integer in the low bits of an f32.
constexpr double kRounder = 0x1.8p23;

// Coefficients go from the lowest power to the highest.
Value* Horner(Ir& ir, Value* x, llvm::ArrayRef<double> coefficients) {
  Value* sum = Ir::Real(x, coefficients.back());
  for (double c : llvm::reverse(coefficients.drop_back())) sum = ir.Fma(sum, x, Ir::Real(x, c));
  return sum;
}

// Both keep a NaN, and are one instruction on x86.
Value* AtMost(Ir& ir, Value* x, double limit) {
  return ir.CreateSelect(ir.CreateFCmpOLT(Ir::Real(x, limit), x), Ir::Real(x, limit), x);
}
Value* AtLeast(Ir& ir, Value* x, double limit) {
  return ir.CreateSelect(ir.CreateFCmpOGT(Ir::Real(x, limit), x), Ir::Real(x, limit), x);
}

// `magnitude` has a clear sign bit.
Value* WithSignOf(Ir& ir, Value* magnitude, Value* x) {
  return ir.AsFloat(ir.CreateOr(ir.AsInt(magnitude), ir.CreateAnd(ir.AsInt(x), 0x80000000)));
}

// x = n * ln(2) + r, with |r| <= ln(2) / 2.
struct Reduced {
  Value* bits;  // Its low 9 bits hold n + bias.
  Value* r;
};

Reduced ReduceByLn2(Ir& ir, Value* x, int bias, bool precise) {
  Value* rounder = Ir::Real(x, kRounder + bias);
  Value* shifted = ir.Fma(x, Ir::Real(x, std::numbers::log2e), rounder);
  Value* n = ir.CreateFSub(shifted, rounder);
  constexpr float kHigh = std::numbers::ln2_v<float>;
  Value* r = ir.Fma(n, Ir::Real(x, -kHigh), x);
  if (precise) r = ir.Fma(n, Ir::Real(x, kHigh - std::numbers::ln2), r);
  return {ir.AsInt(shifted), r};
}

// Times `scale`, a power of two.
Value* ExpNearZero(Ir& ir, Value* r, double scale = 1) {
  double coefficients[] = {
      1, 1, 0.49999994, 0.166665211, 0.0416682661, 0.0083686756, 0.00138207432};
  for (double& c : coefficients) c *= scale;
  return Horner(ir, r, coefficients);
}

// Gives the same results as Exp. The polynomial holds one of the two factors, a fixed one.
Value* ExpOfNegative(Ir& ir, Value* x) {
  const auto [bits, r] = ReduceByLn2(ir, AtLeast(ir, x, -110.2), 127 + 32, true);
  return ir.CreateFMul(ExpNearZero(ir, r, 0x1p-32), ir.AsFloat(ir.CreateShl(bits, 23)));
}

Value* Exp(Ir& ir, Value* x) {
  // 2^n is applied as two factors, so that the result overflows and underflows as it should. At
  // the lower limit they are zero, which spares exp(-inf) the processor's slow underflow path.
  const auto [bits, r] = ReduceByLn2(ir, AtLeast(ir, AtMost(ir, x, 89), -176), 254, true);
  Value* first = ir.CreateAnd(ir.CreateShl(bits, 22), 0x7f800000);
  Value* second = ir.CreateSub(ir.CreateShl(bits, 23), first);
  return ir.CreateFMul(ir.CreateFMul(ExpNearZero(ir, r), ir.AsFloat(first)), ir.AsFloat(second));
}

Value* Expm1NearZero(Ir& ir, Value* r) {
  Value* q = Horner(ir, r, {0.49999997, 0.166665465, 0.0416674353, 0.00836625881, 0.00138706458});
  return ir.Fma(ir.CreateFMul(r, r), q, r);
}

// Works on half of the result, since 2^n itself can overflow.
Value* Expm1(Ir& ir, Value* x) {
  const auto [bits, r] = ReduceByLn2(ir, AtLeast(ir, AtMost(ir, x, 89), -20), 126, true);
  Value* scale = ir.AsFloat(ir.CreateShl(bits, 23));
  Value* half = ir.Fma(scale, Expm1NearZero(ir, r), ir.CreateFSub(scale, Ir::Real(x, 0.5)));
  Value* tiny = ir.CreateFCmpOLT(ir.Abs(x), Ir::Real(x, 0x1p-25));
  return ir.CreateSelect(tiny, x, ir.CreateFAdd(half, half));
}

// erf(a) = -expm1(-t) with t = -log(erfc(a)), which is smooth enough for one polynomial.
Value* Erf(Ir& ir, Value* x) {
  Value* a = AtMost(ir, ir.Abs(x), 3.95);
  Value* p = Horner(ir, a,
                    {0.128379166, 0.636619568, 0.102776304, -0.0191478208, -0.000169511768,
                     0.0016756875, -0.000637370977, 0.000118863696, -9.38823541e-06});
  const auto [bits, r] = ReduceByLn2(ir, ir.CreateFNeg(ir.Fma(a, p, a)), 127, false);
  Value* expm1 = Expm1NearZero(ir, r);
  Value* scale = ir.AsFloat(ir.CreateShl(bits, 23));
  Value* rest = ir.CreateFSub(Ir::Real(x, 1), scale);
  return WithSignOf(ir, ir.Fma(ir.CreateFNeg(scale), expm1, rest), x);
}

Value* Tanh(Ir& ir, Value* x) {
  Value* a = AtMost(ir, ir.Abs(x), 10);
  Value* square = ir.CreateFMul(a, a);
  Value* p =
      Horner(ir, square, {-0.333332807, 0.133314088, -0.0537369177, 0.0206298362, -0.00569446804});
  Value* near = ir.Fma(ir.CreateFMul(p, square), a, a);
  const auto [bits, r] = ReduceByLn2(ir, ir.CreateFAdd(a, a), 127, false);
  Value* one = Ir::Real(x, 1);
  Value* divisor = ir.Fma(ExpNearZero(ir, r), ir.AsFloat(ir.CreateShl(bits, 23)), one);
  Value* far = ir.CreateFSub(one, ir.CreateFDiv(Ir::Real(x, 2), divisor));
  return WithSignOf(ir, ir.CreateSelect(ir.CreateFCmpOLT(a, Ir::Real(x, 0.625)), near, far), x);
}

// x = 2^n * (1 + f), with |f| <= 1/3.
Value* Log(Ir& ir, Value* x) {
  Value* subnormal = ir.CreateFCmpOLT(x, Ir::Real(x, 0x1p-126));
  Value* bits = ir.AsInt(ir.CreateSelect(subnormal, ir.CreateFMul(x, Ir::Real(x, 0x1p23)), x));
  constexpr int64_t kTwoThirds = 0x3f2aaaab;
  Value* exponent = ir.CreateAnd(ir.CreateSub(bits, Ir::Int(bits, kTwoThirds)), 0xff800000);
  Value* f = ir.CreateFSub(ir.AsFloat(ir.CreateSub(bits, exponent)), Ir::Real(x, 1));
  Value* n = ir.Fma(ir.CreateSIToFP(exponent, x->getType()), Ir::Real(x, 0x1p-23),
                    ir.CreateSelect(subnormal, Ir::Real(x, -23), Ir::Real(x, 0)));
  Value* p = Horner(ir, f,
                    {-0.5, 0.333332151, -0.249998003, 0.20010446, -0.166803762, 0.140053064,
                     -0.121857136, 0.139868975, -0.12885657});
  Value* result = ir.Fma(n, Ir::Real(x, std::numbers::ln2), ir.Fma(ir.CreateFMul(p, f), f, f));
  Value* zero = Ir::Real(x, 0);
  Value* undefined = ir.CreateSelect(ir.CreateFCmpOEQ(x, zero), Ir::Real(x, -kInfinity),
                                     llvm::ConstantFP::getQNaN(x->getType()));
  result = ir.CreateSelect(ir.CreateFCmpOGT(x, zero), result, undefined);
  return ir.CreateSelect(ir.CreateFCmpOLT(x, Ir::Real(x, kInfinity)), result, x);
}

// Corrects log(1 + x) to first order for what the addition rounded away.
Value* Log1p(Ir& ir, Value* x) {
  Value* one = Ir::Real(x, 1);
  Value* sum = ir.CreateFAdd(x, one);
  Value* lost = ir.CreateFSub(x, ir.CreateFSub(sum, one));
  Value* log = Log(ir, sum);
  Value* result = ir.CreateSelect(ir.CreateFCmpONE(lost, Ir::Real(x, 0)),
                                  ir.CreateFAdd(log, ir.CreateFDiv(lost, sum)), log);
  return ir.CreateSelect(ir.CreateFCmpOEQ(sum, one), x, result);
}

Value* CallPure(Ir& ir, const std::string& name, llvm::ArrayRef<Value*> operands) {
  Type* type = operands[0]->getType();
  const std::vector<Type*> parameters(operands.size(), type);
  llvm::CallInst* call = ir.CreateCall(
      ir.module().getOrInsertFunction(name, llvm::FunctionType::get(type, parameters, false)),
      operands);
  call->setDoesNotAccessMemory();
  call->setDoesNotThrow();
  call->addFnAttr(llvm::Attribute::WillReturn);
  return call;
}

// Scalars go through the vector function too, so that a result never depends on the schedule.
Value* CallSleef(Ir& ir, Op op, llvm::ArrayRef<Value*> operands) {
  const bool single = operands[0]->getType()->getScalarType()->isFloatTy();
  const int width = ir.target().width() / (single ? 1 : 2);
  // The names of the vector function ABI. SLEEF's library of those is a third of the usual one.
  static constexpr const char* kIsaLetters[] = {"b", "d", "e", "n"};
  const std::string name =
      absl::StrCat("_ZGV", kIsaLetters[static_cast<int>(ir.target().isa)], "N", width,
                   std::string(operands.size(), 'v'), "_", Info(op).name, single ? "f" : "");
  const int lanes = LaneCount(operands[0]);
  std::vector<Value*> results;
  for (int first = 0; first < lanes; first += width) {
    std::vector<int> part(width);
    for (int i = 0; i < width; ++i) part[i] = std::min(first + i, lanes - 1);
    std::vector<Value*> arguments;
    for (Value* x : operands) arguments.push_back(ir.CreateShuffleVector(ir.Splat(x, width), part));
    results.push_back(CallPure(ir, name, arguments));
  }
  return ir.Extract(ir.Concat(results), 0, lanes);
}

// One lane at a time, in f64.
Value* CallLibm(Ir& ir, Op op, llvm::ArrayRef<Value*> operands) {
  const auto call = [&](llvm::ArrayRef<Value*> x) -> Value* {
    if (op != Op::kLgamma) return CallPure(ir, std::string(Info(op).name), x);
    // Plain lgamma writes a global variable.
    return ir.CreateCall(ir.module().getOrInsertFunction("lgamma_r", ir.getDoubleTy(),
                                                         ir.getDoubleTy(), ir.getPtrTy()),
                         {x[0], ir.Variable(ir.getInt32Ty())});
  };
  std::vector<llvm::AllocaInst*> copies;
  for (Value* x : operands) copies.push_back(ir.Variable(x));
  ir.For(LaneCount(operands[0]), [&](Value* lane) {
    std::vector<Value*> arguments;
    for (Value* copy : copies) {
      arguments.push_back(ir.Read(ir.getDoubleTy(), ir.CreateGEP(ir.getDoubleTy(), copy, lane)));
    }
    Value* result = call(arguments);
    ir.Write(result, ir.CreateGEP(ir.getDoubleTy(), copies[0], lane));
  });
  return ir.Get(copies[0]);
}

// `quick` in the lanes that are `usual`. SLEEF is called only if some are not.
Value* OrElseSleef(Ir& ir, Value* usual, Value* quick, Op op, llvm::ArrayRef<Value*> operands) {
  return ir.IfElse(
      ir.All(usual), [&] { return quick; },
      [&] { return ir.CreateSelect(usual, quick, CallSleef(ir, op, operands)); });
}

// |x| = n * pi/2 + r, with |r| <= pi/4 or a little more. Three parts of pi/2 serve below 2^15.
Value* SinOrCos(Ir& ir, Op op, Value* x) {
  Value* a = ir.Abs(x);
  Value* rounder = Ir::Real(x, kRounder + (op == Op::kCos));
  Value* shifted = ir.Fma(a, Ir::Real(x, 2 / std::numbers::pi), rounder);
  Value* n = ir.CreateFSub(shifted, rounder);
  Value* r = a;
  for (double part : {0x1.921fb6p+0, -0x1.777a5cp-25, -0x1.ee59dap-50})
    r = ir.Fma(n, Ir::Real(x, -part), r);
  Value* square = ir.CreateFMul(r, r);
  Value* sine = ir.Fma(
      ir.CreateFMul(Horner(ir, square, {-0.166666538, 0.00833210628, -0.000195078464}), square), r,
      r);
  Value* cosine = Horner(ir, square, {1, -0.5, 0.0416666456, -0.00138873036, 2.44311959e-05});
  Value* quadrant = ir.AsInt(shifted);
  Value* magnitude = ir.CreateSelect(ir.CreateIsNeg(ir.CreateShl(quadrant, 31)), cosine, sine);
  Value* sign = ir.CreateShl(quadrant, 30);
  if (op == Op::kSin) sign = ir.CreateXor(sign, ir.AsInt(x));
  Value* quick = ir.AsFloat(ir.CreateXor(ir.AsInt(magnitude), ir.CreateAnd(sign, 0x80000000)));
  return OrElseSleef(ir, ir.CreateFCmpOLT(a, Ir::Real(x, 0x1p15)), quick, op, {x});
}

// 2^(y * log2(x)) by Taylor series in f64, to about 32 bits, so that exact powers come out exact.
Value* Pow(Ir& ir, Value* x, Value* y) {
  const auto widen = [&](Value* v) { return ir.CreateFPExt(v, Ir::Like(ir.getDoubleTy(), v)); };
  constexpr int64_t kRootOfHalf = 0x3f3504f3;
  Value* bits = ir.AsInt(x);
  Value* exponent = ir.CreateAShr(ir.CreateSub(bits, Ir::Int(bits, kRootOfHalf)), 23);
  Value* m = widen(ir.AsFloat(ir.CreateSub(bits, ir.CreateShl(exponent, 23))));
  Value* one = Ir::Real(m, 1);
  Value* t = ir.CreateFDiv(ir.CreateFSub(m, one), ir.CreateFAdd(m, one));
  std::vector<double> logarithm, power = {1};
  for (int k = 1; k <= 13; k += 2) logarithm.push_back(2 * std::numbers::log2e / k);
  for (int k = 1; k <= 8; ++k) power.push_back(power.back() * std::numbers::ln2 / k);
  Value* log2 = ir.Fma(t, Horner(ir, ir.CreateFMul(t, t), logarithm),
                       ir.CreateSIToFP(exponent, m->getType()));
  Value* z = AtLeast(ir, AtMost(ir, ir.CreateFMul(widen(y), log2), 200), -200);
  Value* rounder = Ir::Real(z, 0x1.8p52 + 1023);
  Value* shifted = ir.CreateFAdd(z, rounder);
  Value* result =
      ir.CreateFMul(Horner(ir, ir.CreateFSub(z, ir.CreateFSub(shifted, rounder)), power),
                    ir.AsFloat(ir.CreateShl(ir.AsInt(shifted), 52)));
  Value* infinity = Ir::Real(x, kInfinity);
  Value* usual =
      ir.CreateAnd({ir.CreateFCmpOGE(x, Ir::Real(x, 0x1p-126)), ir.CreateFCmpOLT(x, infinity),
                    ir.CreateFCmpOLT(ir.Abs(y), infinity)});
  return OrElseSleef(ir, usual, ir.CreateFPTrunc(result, x->getType()), Op::kPow, {x, y});
}

// Whether SLEEF gives up on some finite arguments, all of which are near the ends of the type's
// range. Its f64 function then still covers every f32.
bool SleefHasLimitedRange(Op op) {
  return op == Op::kSinh || op == Op::kCosh || op == Op::kAsinh || op == Op::kAcosh ||
         op == Op::kLog1p || op == Op::kLgamma || op == Op::kErfc;
}

}  // namespace

Value* EmitMath(Ir& ir, Op op, llvm::ArrayRef<Value*> operands, Facts facts) {
  Value* x = operands[0];
  const bool single = x->getType()->getScalarType()->isFloatTy();
  if (HasInlineMath(ir.target(), op, single ? DType::kF32 : DType::kF64)) {
    if (op == Op::kExp) return facts.not_positive ? ExpOfNegative(ir, x) : Exp(ir, x);
    if (op == Op::kExpm1) return Expm1(ir, x);
    if (op == Op::kLog) return Log(ir, x);
    if (op == Op::kLog1p) return Log1p(ir, x);
    return op == Op::kErf ? Erf(ir, x) : Tanh(ir, x);
  }
  if (single && ir.target().has_fma()) {
    if (op == Op::kSin || op == Op::kCos) return SinOrCos(ir, op, x);
    if (op == Op::kPow) return Pow(ir, x, operands[1]);
  }
  // In f64, SLEEF's pow also overflows too early, and its tan loses the least subnormal's sign.
  if (!single && (SleefHasLimitedRange(op) || op == Op::kPow || op == Op::kTan)) {
    return CallLibm(ir, op, operands);
  }
  if (!SleefHasLimitedRange(op)) return CallSleef(ir, op, operands);
  Value* wide = ir.CreateFPExt(x, Ir::Like(ir.getDoubleTy(), x));
  return ir.CreateFPTrunc(CallSleef(ir, op, {wide}), x->getType());
}

}  // namespace crossfuse::cpu
