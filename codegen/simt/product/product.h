// Takes a section of matrix products (section/product.h) apart into sections without dots, which
// the ordinary chooser and emitter handle:
//
//   parallel i0 < 4, i1 < 128, i2 < 768, local i3 < 24, i4 < 32
//   y[i1, i0, i2] = gelu(dot[i3, i4](x[i0, i1, i3, i4], w[i2, i3, i4] * scale[i2, i3]))
//
//   a          parallel i0 < 512, inner i1 < 768             x[i0, i1]
//   b          parallel i0 < 768, inner i1 < 24, i2 < 32     w[i0, i1, i2] * scale[i0, i1]
//   epilogue   parallel i0 < 4, i1 < 128, i2 < 768           y[i1, i0, i2] = gelu(sums)
#pragma once

#include <optional>
#include <vector>

#include "crossfuse/section/product.h"
#include "simt/emit/body.h"
#include "simt/matrix/distribution.h"

namespace crossfuse::simt {

using Axes = std::vector<int>;

// A section with no stores. Its tile has a row for each line, and a column for each term.
struct Operand {
  Section section;
  Axes batch, lines, terms;
  // Consecutive terms take these in turn, and then move along the axes. There are several where
  // terms share an element of memory, as two 4-bit weights share a byte.
  std::vector<int32_t> values;
  bool is_b = false;

  DType dtype() const { return section.body[values[0]].dtype; }
  int period() const { return static_cast<int>(values.size()); }
  Expr depth() const { return section.columns() * period(); }
  // Those of SectionFacts, among the instructions before `end`.
  int CountAccesses(size_t end = SIZE_MAX) const;
  bool IsDenseAlong(const Axes& axes) const;  // Whether any load is, along one of them.
  // The axis along which neighbours in that direction lie, or -1.
  int VectorAxis(Direction direction) const;
  bool IsLoad() const {
    return period() == 1 && section.body[values[0]].kind == Instr::Kind::kLoad;
  }
  int LoadWidth(const Layout& layout) const { return layout.widths[CountAccesses(values[0])]; }
};

struct Product {
  struct Dot {
    int a = 0, b = 0;  // Among the operands. Dots that have equal ones share them.
    int32_t sums = 0;  // The epilogue's instruction that stands for them, and is never computed.
  };

  // Nothing unless the section is pointwise but for its dots, and none of those feeds another.
  // With `swap`, a is the second operand of the first dot.
  static std::optional<Product> Read(const Section& section, bool swap);

  Expr Count(const Axes& axes) const;
  DType SumType(const Dot& dot) const { return epilogue.body[dot.sums].dtype; }
  // The dots that have equal depths, and so can share a loop.
  std::vector<std::vector<int>> Loops() const;

  std::vector<Operand> operands;
  std::vector<Dot> dots;
  Section epilogue;
  Axes batch, m, n;  // The epilogue's.
};

// Sets the place's positions along `axes` from their row-major number.
void SetPositions(BodyEmitter& body, const Axes& axes, Value number, Place& place);

}  // namespace crossfuse::simt
