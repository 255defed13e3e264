#include "crossfuse/device_api/expr.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <random>
#include <thread>

namespace crossfuse {
namespace {

class ExprTest : public testing::Test {
 protected:
  const Expr m = Expr::Symbol(0, 2), n = Expr::Symbol(1, 2);
  const Expr i = Expr::Axis(0, m), j = Expr::Axis(1, n), flat = Expr::Axis(2, m* n * 6);
};

TEST_F(ExprTest, EqualPolynomialsAreOneNode) {
  EXPECT_EQ((m + n) * (m - n), m * m - n * n);
  EXPECT_EQ(m + 3 - m, 3);
}

TEST_F(ExprTest, UnflattenUndoesFlatten) {
  EXPECT_EQ(FloorDiv(i * n + j, n), i);
  EXPECT_EQ(Mod(i * n + j, n), j);
  const Expr k = Expr::Axis(3, n - 1);
  EXPECT_EQ(FloorDiv(i * (n - 1) + k, n - 1), i);
  EXPECT_EQ(FloorDiv(i * n + j, m * n), 0);
}

TEST_F(ExprTest, FlattenUndoesUnflatten) {
  EXPECT_EQ(FloorDiv(flat, n) * n + Mod(flat, n), flat);
  EXPECT_EQ(Mod(flat, 6) + Mod(FloorDiv(flat, 6), n) * 6 + FloorDiv(flat, n * 6) * n * 6, flat);
  EXPECT_EQ(Mod(flat, 2) + Mod(FloorDiv(flat, 2), 3) * 2, Mod(flat, 6));
}

TEST_F(ExprTest, ASlidingWindowNeedsNoDivision) {
  const Expr start = Expr::Axis(0, 54), tap = Expr::Axis(1, 5);
  EXPECT_EQ(Mod(start * 2 + tap * 114, 113), start * 2 + tap);
  EXPECT_EQ(FloorDiv(start * 2 + tap * 114, 113), tap);
}

TEST_F(ExprTest, ProvesBoundsBetweenSymbols) {
  EXPECT_TRUE(IsNonNegative(m * n - 1 - (i * n + j)));
  EXPECT_TRUE(IsNonNegative(m * n - n));
  EXPECT_FALSE(IsNonNegative(m - n));
  EXPECT_EQ(Min(i, m), i);
}

TEST_F(ExprTest, FindsStrides) {
  EXPECT_EQ(StrideOf(i * n * 4 + FloorDiv(j, 2), 0), n * 4);
  EXPECT_EQ(StrideOf(i * n * 4 + FloorDiv(j, 2), 1), std::nullopt);
  EXPECT_EQ(StrideOf(i * j, 0), std::nullopt);
  EXPECT_EQ(StrideOf(j, 0), 0);
}

TEST_F(ExprTest, Prints) {
  EXPECT_EQ(ToString(i * n + FloorDiv(j + 2, 4) - 1), "i0*s1 + (i1 + 2)//4 - 1");
  EXPECT_EQ(ToString(-Mod(m, 8), {"rows"}), "-(rows%8)");
}

TEST_F(ExprTest, InternsAcrossThreads) {
  std::array<Expr, 4> made;
  {
    std::vector<std::jthread> threads;
    for (Expr& e : made) {
      threads.emplace_back([&] {
        for (int k = 0; k <= 2000; ++k) e = Mod(flat + k, n);
      });
    }
  }
  for (const Expr& e : made) EXPECT_EQ(e, Mod(flat + 2000, n));
}

// Builds random expressions side by side with their values at a few points, worked out directly.
class RandomExprs {
 public:
  static constexpr int kPoints = 24;
  struct Sample {
    Expr expr;
    std::array<int64_t, kPoints> values;
  };

  explicit RandomExprs(int seed) : random_(seed) {
    Leaf(Expr::Symbol(0, 1), [&](int) { return Pick(1, 9); });
    Leaf(Expr::Symbol(1, 4, 40, 4), [&](int) { return 4 * Pick(1, 10); });
    Leaf(Expr::Symbol(2, -3, 5), [&](int) { return Pick(-3, 5); });
    const Sample limits[] = {pool_[0], pool_[1], Constant(8), Combine(2, pool_[0], pool_[1])};
    for (int axis = 0; axis < 4; ++axis) {
      const Sample& limit = limits[axis];
      Leaf(Expr::Axis(axis, limit.expr),
           [&](int p) { return Pick(0, 3) ? Pick(0, limit.values[p] - 1) : limit.values[p] - 1; });
    }
  }

  Sample Next() {
    Sample a = Operand(), b = Operand();
    const int64_t choice = Pick(0, 9);
    Sample made;
    if (choice < 7) {
      made = Combine(choice, a, b);
    } else if (choice == 7) {
      made = Combine(0, Combine(2, a, b), Operand());
    } else {  // The digits of a, put together again, perhaps without the highest.
      const Sample high = choice == 8 ? Combine(3, a, b) : Combine(4, Combine(3, a, b), Operand());
      made = Combine(0, Combine(2, high, b), Combine(4, a, b));
    }
    const bool small =
        std::ranges::all_of(made.values, [](int64_t v) { return std::abs(v) < 999; });
    if (small && made.expr.complexity() < 20) pool_.push_back(made);
    return made;
  }

  int64_t ValueOf(Var var, int point) const {
    return pool_[var.index + (var.kind == VarKind::kAxis ? 3 : 0)].values[point];
  }

 private:
  int64_t Pick(int64_t low, int64_t high) { return low + random_() % (high - low + 1); }

  template <typename Draw>
  void Leaf(const Expr& expr, Draw draw) {
    Sample sample{expr};
    for (int p = 0; p < kPoints; ++p) sample.values[p] = draw(p);
    pool_.push_back(sample);
  }

  static Sample Constant(int64_t value) {
    Sample sample{value};
    sample.values.fill(value);
    return sample;
  }

  Sample Operand() {
    constexpr int64_t kConstants[] = {-4, -1, 0, 1, 2, 2, 3, 4, 4, 6, 8, 12, 16, 24};
    if (Pick(0, 2) == 0) return Constant(kConstants[Pick(0, std::ssize(kConstants) - 1)]);
    return pool_[Pick(0, Pick(0, 2) ? std::ssize(pool_) - 1 : 6)];
  }

  static Sample Combine(int64_t op, const Sample& a, const Sample& b) {
    const Expr &x = a.expr, &y = b.expr;
    Sample made{op == 0   ? x + y
                : op == 1 ? x - y
                : op == 2 ? x * y
                : op == 3 ? FloorDiv(x, y)
                : op == 4 ? Mod(x, y)
                : op == 5 ? Min(x, y)
                          : Max(x, y)};
    for (int p = 0; p < kPoints; ++p) {
      const int64_t u = a.values[p], v = b.values[p];
      const int64_t q = v == 0 ? 0 : std::llround(std::floor(1.0 * u / v));
      made.values[p] =
          std::array{u + v, u - v, u * v, q, u - q * v, std::min(u, v), std::max(u, v)}[op];
    }
    return made;
  }

  std::mt19937 random_;
  std::vector<Sample> pool_;
};

TEST(ExprProperty, SimplifiedFormsAndFactsHoldAtEveryPoint) {
  for (int seed = 0; seed < 400; ++seed) {
    RandomExprs exprs(seed);
    for (int round = 0; round < 100; ++round) {
      const auto [e, values] = exprs.Next();
      const bool non_negative = IsNonNegative(e);
      const Expr rebuilt = Substitute(e, [](const Expr& variable) { return variable; });
      for (int p = 0; p < RandomExprs::kPoints; ++p) {
        auto value_of = [&](Var var) { return exprs.ValueOf(var, p); };
        const int64_t symbols[] = {value_of({VarKind::kSymbol, 0}), value_of({VarKind::kSymbol, 1}),
                                   value_of({VarKind::kSymbol, 2})};
        const int64_t want = values[p];
        const bool holds = Evaluate(e, value_of) == want && Evaluate(rebuilt, value_of) == want &&
                           e.min() <= want && want <= e.max() && (!non_negative || want >= 0) &&
                           (want == 0 || want % e.divisor() == 0) &&
                           std::abs(want) <= MagnitudeBound(e, symbols);
        ASSERT_TRUE(holds) << "seed " << seed << ": " << ToString(e) << " should be " << want;
      }
    }
  }
}

}  // namespace
}  // namespace crossfuse
