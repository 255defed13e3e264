// kernel.h and op.h say what everything here must compute.
#include "machine.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <vector>

#include "crossfuse/device_api/analysis.h"
#include "crossfuse/device_api/plugin.h"

namespace crossfuse_example {
namespace {

using namespace crossfuse;
using Kind = Instr::Kind;

int64_t IntegerOp(Op op, DType dtype, int64_t a, int64_t b) {
  const uint64_t x = a, y = b, width = BitWidth(dtype);  // Unsigned, so that overflow wraps.
  switch (op) {
    case Op::kAdd: return x + y;
    case Op::kSub: return x - y;
    case Op::kMul: return x * y;
    case Op::kDiv: return b == 0 ? 0 : b == -1 ? -x : a / b;
    case Op::kRem: return b == 0 || b == -1 ? 0 : a % b;
    case Op::kMin: return std::min(a, b);
    case Op::kMax: return std::max(a, b);
    case Op::kNeg: return -x;
    case Op::kAbs: return a < 0 ? -x : x;
    case Op::kAnd: return a & b;
    case Op::kOr: return a | b;
    case Op::kXor: return a ^ b;
    case Op::kNot: return dtype == DType::kBool ? !a : ~a;
    case Op::kShl: return y < width ? x << y : 0;
    case Op::kShr: return a >> (y < width ? y : 63);
    default: break;  // pow
  }
  if (b < 0 && a != 1 && a != -1) return 0;
  uint64_t power = 1;
  for (uint64_t rest = y, base = x; rest != 0; rest /= 2, base *= base)
    power *= rest % 2 ? base : 1;
  return power;
}

// The spare bits of long double keep these well within their bounds.
long double MathFunction(Op op, long double x, long double y) {
  int sign = 0;
  switch (op) {
    case Op::kRem: return fmodl(x, y);
    case Op::kPow: return powl(x, y);
    case Op::kAtan2: return atan2l(x, y);
    case Op::kHypot: return hypotl(x, y);
    case Op::kFloor: return floorl(x);
    case Op::kCeil: return ceill(x);
    case Op::kTrunc: return truncl(x);
    case Op::kRound: return nearbyintl(x);
    case Op::kRsqrt: return 1 / sqrtl(x);
    case Op::kExp: return expl(x);
    case Op::kExp2: return exp2l(x);
    case Op::kExpm1: return expm1l(x);
    case Op::kLog: return logl(x);
    case Op::kLog2: return log2l(x);
    case Op::kLog10: return log10l(x);
    case Op::kLog1p: return log1pl(x);
    case Op::kSin: return sinl(x);
    case Op::kCos: return cosl(x);
    case Op::kTan: return tanl(x);
    case Op::kAsin: return asinl(x);
    case Op::kAcos: return acosl(x);
    case Op::kAtan: return atanl(x);
    case Op::kSinh: return sinhl(x);
    case Op::kCosh: return coshl(x);
    case Op::kTanh: return tanhl(x);
    case Op::kAsinh: return asinhl(x);
    case Op::kAcosh: return acoshl(x);
    case Op::kAtanh: return atanhl(x);
    case Op::kErf: return erfl(x);
    case Op::kErfc: return erfcl(x);
    default: return lgammal_r(x, &sign);
  }
}

template <typename T>
double FloatOp(Op op, T x, T y, T z) {
  switch (op) {
    case Op::kAdd: return x + y;
    case Op::kSub: return x - y;
    case Op::kMul: return x * y;
    case Op::kDiv: return x / y;
    case Op::kSqrt: return std::sqrt(x);
    case Op::kFma: return std::fma(x, y, z);
    case Op::kMin: return x < y || std::isnan(x) ? x : y;
    case Op::kMax: return x > y || std::isnan(x) ? x : y;
    default: return static_cast<T>(MathFunction(op, x, y));
  }
}

template <typename T>
bool Compare(Op op, T a, T b) {
  return op == Op::kEq ? a == b : op == Op::kNe ? a != b : op == Op::kLt ? a < b : a <= b;
}

Literal Apply(Op op, DType result, Literal a, Literal b = {}, Literal c = {}) {
  if (op == Op::kCast) return a.CastTo(result);
  if (op == Op::kBitcast) return {result, a.bits};
  if (op == Op::kSelect) return a.bits ? b : c;
  const bool compares = IsComparison(op);
  if (!IsFloat(a.dtype)) {
    return Literal::FromInt(result, compares ? Compare(op, a.AsInt(), b.AsInt())
                                             : IntegerOp(op, result, a.AsInt(), b.AsInt()));
  }
  const uint64_t sign = uint64_t{1} << (BitWidth(a.dtype) - 1);
  if (op == Op::kNeg) return {result, a.bits ^ sign};
  if (op == Op::kAbs || op == Op::kCopysign) return {result, (a.bits & ~sign) | (b.bits & sign)};
  const double x = a.AsDouble(), y = b.AsDouble(), z = c.AsDouble();
  if (compares) return Literal::FromInt(result, Compare(op, x, y));
  return Literal::FromDouble(
      result, (result == DType::kF64 ? FloatOp<double>(op, x, y, z) : FloatOp<float>(op, x, y, z)));
}

Literal Combine(Combiner combiner, Literal a, Literal b) {
  return Apply(Info(combiner).op.value(), a.dtype, a, b);
}

Literal Pairwise(Combiner combiner, DType dtype, absl::Span<const Literal> xs) {
  if (xs.size() < 2) return xs.empty() ? Identity(combiner, dtype) : xs[0];
  return Combine(combiner, Pairwise(combiner, dtype, xs.first(xs.size() / 2)),
                 Pairwise(combiner, dtype, xs.subspan(xs.size() / 2)));
}

// Floats are added in f64, which makes this a reference for sums in any order.
Literal Sum(DType dtype, std::vector<Literal> xs) {
  const DType wide = IsFloat(dtype) ? DType::kF64 : dtype;
  for (Literal& x : xs) x = x.CastTo(wide);
  return Pairwise(Combiner::kSum, wide, xs).CastTo(dtype);
}

Literal Dot(DType dtype, absl::Span<const Literal> xs, absl::Span<const Literal> ys) {
  double real = 0;
  int64_t integer = 0;
  for (size_t i = 0; i < xs.size(); ++i) {
    if (IsFloat(dtype)) {
      real += xs[i].AsDouble() * ys[i].AsDouble();
    } else {
      integer += xs[i].AsInt() * ys[i].AsInt();
    }
  }
  return IsFloat(dtype) ? Literal::FromDouble(dtype, real) : Literal::FromInt(dtype, integer);
}

double LogSumExp(absl::Span<const Literal> xs) {
  double peak = -HUGE_VAL, sum = 0;
  for (const Literal& x : xs) peak = FloatOp<double>(Op::kMax, peak, x.AsDouble(), 0);
  for (const Literal& x : xs) sum += std::exp(x.AsDouble() - peak);
  return peak == -HUGE_VAL ? peak : peak + std::log(sum);
}

std::array<Literal, 2> Moments(DType dtype, absl::Span<const Literal> xs) {
  long double mean = 0, squares = 0;
  for (const Literal& x : xs) mean += x.AsDouble();
  mean /= xs.size();
  for (const Literal& x : xs) squares += (x.AsDouble() - mean) * (x.AsDouble() - mean);
  return {Literal::FromDouble(dtype, mean), Literal::FromDouble(dtype, squares)};
}

// Computes each instruction at all the positions along which it varies, and stores last.
class SectionRun {
 public:
  SectionRun(const Section& section, absl::Span<const int64_t> symbols, const xf_pointer* buffers,
             const uint64_t* scalars)
      : section_(section),
        dependence_(AnalyzeDependence(section)),
        symbols_(symbols),
        buffers_(buffers),
        scalars_(scalars),
        position_(section.rank()) {
    for (const Expr& extent : section.extents) extents_.push_back(Evaluate(extent, symbols));
  }

  uint32_t Run() {
    for (size_t id = 0; id < section_.body.size(); ++id) {
      std::vector<uint64_t>& bits = values_.emplace_back();
      if (IsEmpty(dependence_[id].axes)) continue;
      Visit(dependence_[id].axes, [&] { bits.push_back(Compute(id).bits); });
    }
    for (const Store& store : section_.stores) {
      const uint64_t scopes[] = {section_.grid_axes(), section_.parallel_axes(),
                                 section_.inner_axes(), store.axes};
      Visit(scopes[static_cast<int>(store.scope) - 1], [&] {
        if (!Holds(store.guard)) return;
        Literal x = Value(store.value);
        if (store.mode == Store::Mode::kCombine) {
          const Literal old = Load(store.buffer, x.dtype, store.index);
          x = Combine(store.combiner, old, x);
        }
        std::memcpy(Element(store.buffer, x.dtype, store.index), &x.bits, ByteSize(x.dtype));
      });
    }
    return faults_;
  }

 private:
  // Whether the axes are some of those of no rows, or of no columns.
  bool IsEmpty(uint64_t axes) const {
    return ((axes & section_.parallel_axes()) && Index(section_.rows()) == 0) ||
           ((axes & section_.inner_axes()) && Index(section_.columns()) == 0);
  }

  // Moves through the positions along these axes in row-major order.
  void Visit(uint64_t axes, absl::FunctionRef<void()> body) {
    if (axes == 0) return body();
    const int axis = std::countr_zero(axes);
    for (int64_t i = 0; i < extents_[axis]; ++i) {
      position_[axis] = i;
      Visit(axes & (axes - 1), body);
    }
  }

  // The number of the present position in that order.
  int64_t Number(uint64_t axes) const {
    int64_t number = 0;
    for (; axes != 0; axes &= axes - 1) {
      number = number * extents_[std::countr_zero(axes)] + position_[std::countr_zero(axes)];
    }
    return number;
  }

  Literal Value(int32_t id) const {
    return {section_.body[id].dtype, values_[id][Number(dependence_[id].axes)]};
  }

  int64_t Index(const Expr& e) const {
    return Evaluate(e, [&](Var var) {
      if (var.kind == VarKind::kSymbol) return symbols_[var.index];
      return var.kind == VarKind::kValue ? Value(var.index).AsInt() : position_[var.index];
    });
  }
  bool Holds(const Guard& guard) const {
    return std::ranges::all_of(guard, [&](const Expr& e) { return Index(e) >= 0; });
  }

  char* Element(int buffer, DType dtype, const Expr& index) const {
    return Address(buffers_[buffer]) + Index(index) * ByteSize(dtype);
  }
  Literal Load(int buffer, DType dtype, const Expr& index) const {
    Literal x{dtype};
    std::memcpy(&x.bits, Element(buffer, dtype, index), ByteSize(dtype));
    return x;
  }

  Literal Compute(int32_t id) {
    const Instr& instr = section_.body[id];
    std::array<Literal, 3> x;
    for (size_t i = 0; i < instr.operands.size(); ++i) x[i] = Value(instr.operands[i]);
    switch (instr.kind) {
      case Kind::kConstant: return instr.literal;
      case Kind::kScalar:
        return {instr.dtype, scalars_[instr.ref] & ~uint64_t{0} >> (64 - BitWidth(instr.dtype))};
      case Kind::kIndex: return Literal::FromInt(instr.dtype, Index(instr.index));
      case Kind::kTest: return Literal::FromInt(instr.dtype, Holds(instr.guard));
      case Kind::kLoad:
        return Holds(instr.guard) ? Load(instr.ref, instr.dtype, instr.index) : Literal{};
      case Kind::kCheckIndex:
        if (x[0].bits < static_cast<uint64_t>(Index(instr.index))) return x[0];
        if (Holds(instr.guard)) faults_ |= plugin::kFaultIndex;
        return {};
      case Kind::kResult: return Result(instr);
      case Kind::kOp: break;
    }
    if (CanFault(instr.op, instr.dtype) && x[1].bits == 0 && Holds(instr.guard)) {
      faults_ |= plugin::kFaultDivision;
    }
    return Apply(instr.op, instr.dtype, x[0], x[1], x[2]);
  }

  // The values of one of the stage's operands along these axes.
  std::vector<Literal> Terms(const Stage& stage, int operand, uint64_t axes) {
    std::vector<Literal> xs;
    Visit(axes, [&] {
      if (Holds(stage.guard)) xs.push_back(Value(stage.operands[operand]));
    });
    return xs;
  }

  Literal Result(const Instr& instr) {
    const Stage& stage = section_.stages[instr.ref];
    switch (stage.kind) {
      case Stage::Kind::kRow: return Reduce(stage, section_.inner_axes())[instr.result];
      case Stage::Kind::kColumn: return Reduce(stage, section_.parallel_axes())[instr.result];
      case Stage::Kind::kScan: {
        const Literal x = Value(stage.operands[0]);
        if (Number(section_.inner_axes()) == 0) return x;
        return Combine(stage.combiner, {x.dtype, values_.back().back()}, x);
      }
      case Stage::Kind::kSort: return Ranked(stage, Index(instr.index));
      case Stage::Kind::kDot:
        return Dot(instr.dtype, Terms(stage, 0, stage.axes), Terms(stage, 1, stage.axes));
      case Stage::Kind::kSoftmaxDot: break;
    }
    std::vector<Literal> weights = Terms(stage, 0, stage.axes);
    const double total = LogSumExp(weights);
    if (instr.result == 1) return Literal::FromDouble(instr.dtype, total);
    if (total == -HUGE_VAL) return {instr.dtype, 0};
    for (Literal& x : weights) x = Literal::FromDouble(DType::kF64, std::exp(x.AsDouble() - total));
    return Dot(instr.dtype, weights, Terms(stage, 1, stage.axes));
  }

  // The column of the present row that has this rank.
  Literal Ranked(const Stage& stage, int64_t rank) {
    std::vector<std::pair<int64_t, int64_t>> columns;
    for (const Literal& key : Terms(stage, 0, section_.inner_axes())) {
      columns.emplace_back(key.AsInt(), columns.size());
    }
    std::ranges::nth_element(columns, columns.begin() + rank);
    return Literal::FromInt(DType::kI64, columns[rank].second);
  }

  std::array<Literal, 2> Reduce(const Stage& stage, uint64_t axes) {
    std::vector<Literal> xs = Terms(stage, 0, axes);
    const DType dtype = section_.body[stage.operands[0]].dtype;
    switch (stage.combiner) {
      case Combiner::kSum: return {Sum(dtype, std::move(xs))};
      case Combiner::kArgMin: return Locate(Pairwise(Combiner::kMin, dtype, xs), xs, stage);
      case Combiner::kArgMax: return Locate(Pairwise(Combiner::kMax, dtype, xs), xs, stage);
      case Combiner::kMoments: return Moments(dtype, xs);
      case Combiner::kProd:
      case Combiner::kMin:
      case Combiner::kMax: break;
    }
    return {Pairwise(stage.combiner, dtype, xs)};
  }

  // The row's extreme, and the lowest position that holds it.
  std::array<Literal, 2> Locate(Literal best, absl::Span<const Literal> xs, const Stage& stage) {
    const std::vector<Literal> positions = Terms(stage, 1, section_.inner_axes());
    int64_t first = xs.empty() ? 0 : INT64_MAX;
    for (size_t i = 0; i < xs.size(); ++i) {
      const bool nan = Apply(Op::kNe, DType::kBool, xs[i], xs[i]).bits;
      if (nan || Apply(Op::kEq, DType::kBool, xs[i], best).bits) {
        first = std::min(first, positions[i].AsInt());
      }
    }
    return {best, Literal::FromInt(DType::kI64, first)};
  }

  const Section& section_;
  const std::vector<Dependence> dependence_;
  const absl::Span<const int64_t> symbols_;
  const xf_pointer* const buffers_;
  const uint64_t* const scalars_;
  std::vector<int64_t> extents_, position_;
  std::vector<std::vector<uint64_t>> values_;
  uint32_t faults_ = 0;
};

}  // namespace

uint32_t Run(const Kernel& kernel, absl::Span<const int64_t> symbols, const xf_pointer* buffers,
             const uint64_t* scalars) {
  uint32_t faults = 0;
  for (const Section& section : kernel.sections) {
    faults |= SectionRun(section, symbols, buffers, scalars).Run();
  }
  return faults;
}

}  // namespace crossfuse_example
