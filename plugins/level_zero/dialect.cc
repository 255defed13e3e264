#include "dialect.h"

#include "crossfuse/codegen/simt/opencl_c.h"

namespace crossfuse::level_zero {

simt::Dialect OpenClDialect(const Target& target) {
  simt::Dialect dialect = simt::OpenClC({.f16 = true,
                                         .f64 = target.float_bits >= 64,
                                         .atomics64 = true,
                                         .rounded_division = true,
                                         .shuffles = simt::OpenClFeatures::Shuffles::kIntel},
                                        target.properties.subgroup_width);
  // An exact division takes so many registers on Arc that a variance spills. Nothing says how good
  // the estimate is, so it is refined twice.
  dialect.definitions.push_back({{c::Intrinsic::kRoughReciprocal, DType::kF32}, R"(
  f32 r = native_recip(x);
  r = fma(fma(-x, r, 1.0f), r, r);
  return fma(fma(-x, r, 1.0f), r, r);)"});
  return dialect;
}

}  // namespace crossfuse::level_zero
