#include "simt/emit/part.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "simt/schedule/facts.h"

namespace crossfuse::simt {
namespace {

using Kind = plugin::Parameter::Kind;

bool IsUniform(const Expr& e) { return e.axes() == 0 && !e.Contains(VarKind::kValue); }

}  // namespace

Value Resources::Parameter(Kind kind, int index) const {
  switch (kind) {
    case Kind::kBuffer: {
      c::Type type = c::Global(c::MemoryTypeOf(kernel.buffers[index].dtype));
      type.read_only = kernel.buffers[index].access == Access::kRead;
      return c::Name(type, absl::StrCat("b", index));
    }
    case Kind::kScalar:
      return c::Name(c::MemoryTypeOf(kernel.scalars[index]), absl::StrCat("s", index));
    case Kind::kWorkspace: return c::Name(c::Global(c::kU8), "workspace");
    case Kind::kFaults: return c::Name(c::Global(c::kU32), "faults");
    case Kind::kChecks: return c::Name(c::Global(c::kI64), "checks");
    default: return c::Name(c::Unsigned(8 * uniforms[index].bytes), absl::StrCat("p", index));
  }
}

Value Resources::Uniform(const Expr& value, c::Type type, Kind kind) {
  if (value.is_constant()) return c::Constant(type, value.constant());
  const plugin::Parameter wanted = {kind, type.bytes(), 0, value};
  const auto number = std::ranges::find(uniforms, wanted) - uniforms.begin();
  if (number == uniforms.size()) uniforms.push_back(wanted);
  return Parameter(kind, static_cast<int>(number));
}

Value Resources::Allocate(DType dtype, const Expr& count) {
  const Value start = Parameter(Kind::kWorkspace) + Uniform(workspace_bytes, c::kU64);
  workspace_bytes = workspace_bytes + CeilDiv(count * ByteSize(dtype), 64) * 64;
  return c::Reinterpret(c::MemoryTypeOf(dtype), start);
}

Value Part::Scratch(c::Type type, int64_t offset, int64_t bytes) {
  scratch_bytes = std::max(scratch_bytes, offset + bytes);
  return c::Reinterpret(type, c::Name(c::Shared(c::kU8), kScratchArray) + offset);
}

Value Part::AllocateRow(DType dtype, const Expr& count) {
  const Value start =
      c::Name(c::Shared(c::kU8), kRowsArray) + resources.Uniform(row_bytes, c::kU32);
  row_bytes = row_bytes + count * ByteSize(dtype);
  return c::Reinterpret(c::MemoryTypeOf(dtype), start);
}

Value Part::Index(const Expr& e, absl::FunctionRef<Value(Var)> variable) {
  if (IsUniform(e)) return Uniform(e);
  if (e.kind() == Expr::Kind::kVar) return variable(e.var());
  if (e.kind() == Expr::Kind::kSum) return Sum(e, variable);
  const Value a = Index(e.lhs(), variable);
  const auto b = [&] { return Index(e.rhs(), variable); };
  if (e.kind() == Expr::Kind::kMin) return Let(c::Select(AsSigned(a) < AsSigned(b()), a, b()));
  if (e.kind() == Expr::Kind::kMax) return Let(c::Select(AsSigned(a) > AsSigned(b()), a, b()));

  // Below zero, floor(a / b) is ~(~a / b).
  const bool may_be_negative = !IsNonNegative(e.lhs());
  const Value sign = may_be_negative ? LetIndex(AsSigned(a) >> (index_type.bits - 1)) : Value();
  const auto flip = [&](const Value& x) { return may_be_negative ? Let(x ^ sign) : x; };
  const Value x = flip(a);
  const Value quotient =
      flip(IsUniform(e.rhs()) ? Quotient(x, e.rhs()) : Let(x / c::Select(b() == 0, 1, b())));
  return e.kind() == Expr::Kind::kFloorDiv ? quotient : Let(a - quotient * b());
}

// The host multiplies and adds whatever is the same for all threads.
Value Part::Sum(const Expr& e, absl::FunctionRef<Value(Var)> variable) {
  Expr offset = e.constant();
  Value sum = 0;
  for (const Term& term : e.terms()) {
    Expr scale = term.coefficient;
    Value product;
    for (const Expr& factor : term.factors) {
      if (IsUniform(factor)) {
        scale = scale * factor;
      } else {
        product = product.has_value() ? product * Index(factor, variable) : Index(factor, variable);
      }
    }
    if (product.has_value()) {
      sum = sum + product * Uniform(scale);
    } else {
      offset = offset + scale;
    }
  }
  return Let(offset == 0 ? sum : sum + Uniform(offset));
}

Value Part::Quotient(const Value& x, const Expr& divisor) {
  const bool wide = index_type == c::kU64;
  if (divisor.is_constant()) {
    // A divisor that is 0, or too large for the type, belongs to an empty grid.
    return Let(x /
               Uniform(std::clamp<int64_t>(divisor.constant(), 1, wide ? INT64_MAX : INT32_MAX)));
  }
  const Value multiplier = resources.Uniform(divisor, index_type, Kind::kMultiplier);
  const Value high =
      c::Call({wide ? Intrinsic::kMulHigh64 : Intrinsic::kMulHigh32}, {x, multiplier});
  return Let((high + x) >> resources.Uniform(divisor, c::kU32, Kind::kShift));
}

std::pair<Value, Value> Part::DivMod(const Value& x, const Expr& divisor) {
  const Value quotient = Quotient(x, divisor);
  return {quotient, Let(x - quotient * Uniform(divisor))};
}

}  // namespace crossfuse::simt
