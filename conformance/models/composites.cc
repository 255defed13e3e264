#include "models/composites.h"

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "crossfuse/ops.h"

namespace crossfuse::conformance {
namespace {

using absl::StrCat;
using enum DType;

constexpr int64_t kCount = 131;

Case Named(absl::string_view name, DType dtype) {
  return {.name = StrCat("composites/", name, ":T=", Name(dtype))};
}

Value Input(Case& c, DType dtype, Shape shape, std::string fill) {
  const std::string name = StrCat("x", c.graph.inputs().size());
  c.inputs[name].fill = std::move(fill);
  return c.graph.Input(dtype, std::move(shape), name);
}

// Ordinary arguments, and then the ends of the type.
Value Arguments(Case& c, DType dtype, absl::string_view range) {
  const Value plain = Input(c, dtype, {kCount}, StrCat("uniform:", range));
  return c.graph.Cat({plain, Input(c, dtype, {29}, "special")}, 0);
}

void AddSpecialFunctions(std::vector<Case>& cases, DType dtype) {
  for (const absl::string_view name : ops::SpecialFunctions()) {
    Case& c = cases.emplace_back(Named(name, dtype));
    const bool is_inverse = absl::EndsWith(name, "inv") || name == "ndtri";
    c.graph.Output(ops::Special(c.graph, name, Arguments(c, dtype, is_inverse ? "-1:1" : "-9:12")));
  }
  for (const int order : {1, 2}) {
    Case& c = cases.emplace_back(Named(StrCat("polygamma_", order), dtype));
    c.graph.Output(ops::Polygamma(c.graph, order, Arguments(c, dtype, "-9:12")));
  }
  Case& c = cases.emplace_back(Named("zeta", dtype));
  const Value s = Arguments(c, dtype, "0:9"), q = Arguments(c, dtype, "-1:9");
  c.graph.Output(ops::Zeta(c.graph, s, q));
  c.graph.Output(ops::NextAfter(c.graph, s, q));
}

Case ComplexOps(absl::string_view name, DType dtype, std::initializer_list<Op> list) {
  Case c = Named(StrCat("complex_", name), dtype);
  const auto number = [&] {
    return ops::Complex{Arguments(c, dtype, "-3:3"), Arguments(c, dtype, "-3:3")};
  };
  const std::vector<ops::Complex> operands = {number(), number()};
  for (const Op op : list) {
    const ops::Complex z =
        ops::ApplyComplex(c.graph, op, {operands.begin(), operands.begin() + Info(op).arity});
    c.graph.Output(z.real);
    c.graph.Output(z.imag);
  }
  return c;
}

Case Search(DType dtype) {
  Case c = Named("search_sorted", dtype);
  Graph& g = c.graph;
  const Value steps = Input(c, dtype, {3, 21}, "integers:0:3");
  const Value x = Input(c, dtype, {3, kCount}, "integers:-2:40");
  g.Output(ops::SearchSorted(g, steps, x, /*after_equals=*/false));
  const Value edges = Input(c, dtype, {6}, "values:0:3:3:10:20:33");
  g.Output(ops::SearchSorted(g, edges, x, /*after_equals=*/true));
  return c;
}

Case Gcd(DType dtype) {
  Case c = Named("gcd", dtype);
  const Value a = Input(c, dtype, {kCount}, "special:0");
  c.graph.Output(ops::Gcd(c.graph, a, Input(c, dtype, {kCount}, "bits")));
  return c;
}

Case Float8Codes() {
  Case c = Named("float8", kF32);
  Graph& g = c.graph;
  const Value x = Arguments(c, kF32, "-500:500"), codes = g.Cast(g.Iota({256}, 0), kU8);
  for (const auto format : {ops::Float8::kE4M3FN, ops::Float8::kE5M2, ops::Float8::kE8M0FNU}) {
    g.Output(ops::EncodeFloat8(g, x, format, /*saturate=*/false));
    g.Output(ops::DecodeFloat8(g, codes, format));
  }
  return c;
}

}  // namespace

std::vector<Case> CompositeCases(Tier tier) {
  if (tier == Tier::kQuick) return {};
  std::vector<Case> cases = {Search(kF32), Search(kI32), Gcd(kI16), Float8Codes()};
  if (tier == Tier::kFull) cases.push_back(Gcd(kI64));
  for (const DType dtype : {kF32, kF64}) {
    if (dtype == kF64 && tier != Tier::kFull) continue;
    using enum Op;
    AddSpecialFunctions(cases, dtype);
    cases.push_back(ComplexOps("arithmetic", dtype, {kMul, kDiv, kSqrt}));
    cases.push_back(ComplexOps("exponentials", dtype, {kExp, kLog1p, kPow}));
    cases.push_back(ComplexOps("trigonometry", dtype, {kSin, kTanh, kAcos}));
  }
  return cases;
}

}  // namespace crossfuse::conformance
