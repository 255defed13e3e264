// Reads a section as products of a few tokens with the rows of some weights. The operand that is
// not a weight may be normalized, by statistics that are dots themselves:
//
//   parallel i0 < 4, i1 < 4096, local i2 < 1024                  tokens = (i0)
//   s = dot of x[i0, i2] * x[i0, i2] and 1 over i2          =>   rows = (i1)
//   y = dot of x[i0, i2] * rsqrt(s) and w[i1, i2] over i2        terms = (i2)
#pragma once

#include <optional>
#include <vector>

#include "simt/schedule/uses.h"

namespace crossfuse::simt {

struct GemvForm {
  struct Dot {
    int stage = 0;
    int32_t input = 0, weight = 0;  // A statistic's are just its two operands.
  };

  SectionFacts facts;  // Where several weights are packed into one element, they share an axis.
  Axes batch, tokens, rows, terms;
  std::vector<Dot> statistics, products;
  DType dtype = DType::kF32;  // Of every dot's result.

  // With `swap`, the weight is the first operand of the first product.
  static std::optional<GemvForm> Read(const SectionFacts& facts, bool swap);

  std::vector<VectorUse> Uses(const Gemv& schedule) const;
  const MatrixUnit* FindUnit(absl::Span<const MatrixUnit> units) const;
};

// The fewest neighbouring terms that a thread must take to feed that unit.
int ShortestRun(const MatrixUnit& unit);

}  // namespace crossfuse::simt
