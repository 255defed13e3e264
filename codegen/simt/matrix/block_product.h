// A product of two tiles that a block's threads hold in registers. Each warp has a part of the
// sums, which it covers by repeating one matrix instruction, or else by fused multiply-adds:
//
//   const BlockProduct product(unit, {.m = 128, .n = 128, .warps_m = 2, .warps_n = 4});
//   const Lanes sums = product.Zeros(code);
//   for (int k = 0; k < 64; k += product.depth()) {
//     product.Multiply(code, a_tile.Read({a_base, {0, k}}, product.a()),
//                      b_tile.Read({b_base, {0, k}}, product.b()), sums);
//   }
#pragma once

#include "simt/matrix/distribution.h"

namespace crossfuse::simt {

// The first unit that multiplies these types as `numerics` allow, or null. If it is of f32 for
// 16-bit floats, those have to be widened.
const MatrixUnit* FindUnit(absl::Span<const MatrixUnit> units, DType a, DType b,
                           const Numerics& numerics);
// The threads of a warp, which here are those that one instruction takes. Null stands for FMAs.
int WarpLanes(const MatrixUnit* unit);
// The terms of one line of a that a thread has.
int OwnTerms(const MatrixUnit& unit);
// Whether a thread's elements of a and b lie at the same terms, so that both may be reordered.
bool CanReorderTerms(const MatrixUnit& unit);
// Whether a thread's sums are in the rows that they would be in with FMAs.
bool HasRowsOfFmas(const MatrixUnit& unit);
// Makes the units' instructions callable.
void DefineUnits(absl::Span<const MatrixUnit> units, c::Library& library);

// Register tiles of f32, f64 or i32, in the form of a unit with no instruction. It divides `warp`,
// which has at least 8 rows and `lanes / 8` columns. Its operands are read in vectors from tiles
// that are dense in these directions.
MatrixUnit FmaUnit(DType dtype, int lanes, Offset warp, Direction a_dense, Direction b_dense);

class BlockProduct {
 public:
  // Powers of two. The unit must divide each warp's part.
  struct Shape {
    int m = 0, n = 0;
    int warps_m = 1, warps_n = 1;
    int warps_k = 1;  // These take turns along the terms, and each has sums of its own.
    // If not 0, the terms are reordered so that each thread has so many neighbours, which it can
    // load straight from memory. It must be at least what the unit gives a thread of one row.
    int run = 0;
  };
  BlockProduct(MatrixUnit unit, const Shape& shape);

  const MatrixUnit& unit() const { return unit_; }
  DType sum_type() const { return DotType(unit_.a_type, unit_.b_type).value_or(unit_.a_type); }
  int depth() const { return depth_; }  // The terms of one Multiply.

  // Over all the block's threads. a is [m, depth] and b is [n, depth]. The sums are [warps_k m, n].
  const Distribution& a() const { return a_; }
  const Distribution& b() const { return b_; }
  const Distribution& sums() const { return sums_; }

  // Variables, one for each element of sums().
  Lanes Zeros(c::Code& code) const;
  // Of registers, as ToRegisters and SharedTile::Read give them. All of a warp must get here.
  void Multiply(c::Code& code, Lanes a, Lanes b, const Lanes& sums) const;

 private:
  void MultiplyOnce(c::Code& code, absl::Span<const Value> a, absl::Span<const Value> b,
                    absl::Span<const Value> sums) const;

  MatrixUnit unit_;
  Distribution a_, b_, sums_;
  int depth_, repeats_m_, repeats_n_, repeats_k_ = 1;
};

}  // namespace crossfuse::simt
