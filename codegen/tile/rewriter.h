// Builds a section out of parts of another. Everything that the emitter should not have to know
// about is removed this way.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "crossfuse/device_api/kernel.h"

namespace crossfuse::tile {

class Rewriter {
 public:
  // The old axis i becomes axis `axes[i]` of the new grid, or 0 where that is -1.
  Rewriter(const Section& from, std::vector<Expr> extents, int parallel, std::vector<int> axes);
  explicit Rewriter(const Section& from);  // On the same grid.

  // Copies an old instruction and what it needs, once, unless `replace` gives one in its place.
  int32_t Copy(int32_t id);
  void Copy(const Store& store, Store::Scope scope);
  Expr Map(const Expr& e);
  Guard Map(const Guard& guard);

  int32_t Add(Instr instr);
  int32_t Apply(Op op, std::vector<int32_t> operands);
  int32_t Cast(int32_t x, DType dtype);
  int32_t Constant(Literal literal);
  int32_t Load(int buffer, DType dtype, const Expr& index);
  int32_t Reduce(Combiner combiner, int32_t x, Stage::Kind kind = Stage::Kind::kRow);
  DType TypeOf(int32_t id) const { return to.body[id].dtype; }

  const Section& from;
  Section to;
  std::function<std::optional<int32_t>(int32_t)> replace;

 private:
  std::vector<int> axes_;
  std::vector<int32_t> copies_;
};

// The same section in simpler terms. Its only combiners are sum, prod, min and max; rsqrt, tanh and
// erf of f32 are made of basic ops; and unless `wide_indices`, positions and the random bits that
// follow from them are computed in i32.
Section Lower(const Section& section, bool wide_indices, bool fast);

}  // namespace crossfuse::tile
