// The values that a correct device may give for one element.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "crossfuse/graph.h"

namespace crossfuse::conformance {

// Both ends are included, and are the bits of values of the element's type. -0 comes before +0.
// Equal ends mean that value alone, and are the only way to allow a NaN, except that the type's
// whole order means anything at all.
struct Range {
  uint64_t low = 0;
  uint64_t high = 0;

  bool exact() const { return low == high; }
  friend bool operator==(const Range&, const Range&) = default;
};

// A type's values, numbered in order, so that neighbouring floats differ by one.
class Order {
 public:
  explicit Order(DType dtype);

  DType dtype() const { return dtype_; }
  bool is_float() const { return is_float_; }
  int64_t Rank(uint64_t bits) const;
  uint64_t Unrank(int64_t rank) const;  // Stops at the ends of the order.
  bool IsNan(uint64_t bits) const { return is_float_ && (bits & ~sign_) > anything_.high; }

  Range Anything() const { return anything_; }
  Range BothZeros() const { return {sign_, 0}; }
  bool Contains(Range range, uint64_t bits) const;  // Any NaN matches any other.
  Range Hull(Range a, Range b) const;

 private:
  DType dtype_;
  bool is_float_;
  uint64_t sign_;
  Range anything_;
};

// The range of a pointwise op's result, from those of its operands and the op's ULP bound.
class PointwiseRule {
 public:
  // `dtype` is that of the last operand. `known_nans` says that the NaNs whose bits the op would
  // expose have only been moved, so that those bits are specified.
  PointwiseRule(Op op, DType dtype, DType result, bool known_nans);

  Range operator()(const std::array<Range, 3>& operands) const;
  // Whether exact operands always give an exact result.
  bool preserves_exactness() const;

 private:
  using Point = std::array<uint64_t, 3>;

  Range AtPoint(const Point& point) const;
  Range Approximate(const Point& point) const;
  Range AtCorners(const std::array<Range, 3>& operands) const;
  Range Periodic(Range x) const;
  bool IsMonotonic(const std::array<Range, 3>& operands) const;

  const OpInfo& info_;
  Order in_, out_, wide_;
  bool known_nans_;
};

// The range of a sum, product, extreme or moment of the elements added so far, in any order.
class Fold {
 public:
  // How partial results may be formed, which decides how many roundings they may have met.
  // Matrix units add in any order, and cut off where they should round. Those for bf16 also take
  // a subnormal product or partial sum for zero.
  enum class Method : uint8_t {
    kBlocked,
    kSequential,
    kRoundingEachStep,
    kMatrixUnit,
    kFlushingUnit
  };

  // Many finite products, of which the caller has summed the ends and the sizes.
  struct Totals {
    struct Bits {
      int lowest;  // Every product is a multiple of two to this power,
      int most;    // and has no more significant bits than this.
    };
    int64_t count = 0;
    long double low = 0, high = 0, magnitude = 0;
    std::optional<Bits> bits;  // If the factors are exact.
  };

  Fold(Reduction reduction, const Order& order, Method method);
  void Add(Range element);
  void AddProducts(const Totals& products);  // To a sum. Each may have been rounded or cut off.
  // `value` is the reference's result.
  Range Result(uint64_t value) const;

 private:
  void AddFloat(Range element);
  Range Sum() const;
  Range Product(uint64_t value) const;
  Range Moment(uint64_t value) const;
  Range Around(long double center, long double radius) const;
  long double Roundings() const;

  Reduction reduction_;
  const Order* order_;
  Method method_;
  DType accumulator_;
  int64_t count_ = 0;
  bool exact_ = true, unknown_ = false, nan_ = false;
  bool positive_infinity_ = false, negative_infinity_ = false;
  bool all_negative_zero_ = true;
  Range extreme_;
  int lowest_bit_ = 1 << 20;  // Every finite element is a multiple of two to this power.
  int64_t significant_bits_ = 0;
  long double low_sum_ = 0, high_sum_ = 0;
  // Of the middles and radii of the finite elements.
  long double magnitude_ = 0, largest_ = 0, mean_ = 0, m2_ = 0;
  long double radius_ = 0, radius_squares_ = 0;
  long double product_ = 1, large_factors_ = 1, small_factors_ = 1, relative_ = 1;
};

}  // namespace crossfuse::conformance
