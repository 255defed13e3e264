// Random mixtures of stages, scopes, layouts and updates in place, some of which no graph lowers
// to. --gtest_random_seed=N with --gtest_shuffle tries others.
#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <optional>
#include <random>
#include <utility>

#include "backends/cuda/harness.h"
#include "codegen/test_section.h"

namespace crossfuse::test {
namespace {

using Scope = Store::Scope;

class RandomSection {
 public:
  RandomSection(Case& c, std::mt19937& random) : case_(c), random_(random) {
    std::vector<Expr> groups[2];
    int64_t room = 60000;
    const int first = Below(2);
    for (int group : {first, 1 - first}) {
      for (int axes = Pick({0, 1, 1, 1, 2}); axes > 0; --axes) {
        int64_t extent = Pick({1, 2, 3, 4, 8, 12, 17, 32, 48, 70, 256, 1027, 2048, 9000, 20001});
        while (extent > room) extent /= 4;
        extent = Below(40) == 0 ? 0 : std::max<int64_t>(extent, 1);
        room /= std::max<int64_t>(extent, 1);
        const bool symbolic = Below(2) == 0;
        if (symbolic) c.symbols.push_back(extent);
        groups[group].push_back(symbolic ? NewSymbol(c.kernel) : Expr(extent));
      }
    }
    b_.emplace(c.kernel, groups[0], groups[1]);
    order_.resize(section().rank());
    std::iota(order_.begin(), order_.end(), 0);
    if (Below(2) == 0)
      std::rotate(order_.begin(), order_.begin() + section().parallel, order_.end());
  }

  void Write() {
    const uint64_t rows = section().parallel_axes(), columns = section().inner_axes();
    int32_t x = Input(rows | columns);
    for (int steps = Below(4); steps > 0; --steps) {
      const int32_t other =
          Below(2) == 0 ? Input(Pick({rows, columns, rows | columns})) : Reduced(x);
      x = b_->Apply(Pick({Op::kAdd, Op::kSub}), x, other);
      if (Below(4) == 0) Output(x, Scope::kElement);
    }
    if (columns != 0 && Below(2) == 0)
      Output(Below(4) == 0 ? Input(rows) : Reduced(x), Scope::kRow);
    if (columns != 0 && Below(3) == 0) {
      Output(b_->Reduce(Combiner::kSum, {x}, Stage::Kind::kColumn), Scope::kColumn);
    }
    if (Below(5) == 0)
      x = b_->Reduce(Pick({Combiner::kSum, Combiner::kMax}), {x}, Stage::Kind::kScan);
    if (section().stores.empty() || Below(3) != 0) Output(x, Scope::kElement);
  }

 private:
  struct Updatable {
    int buffer;
    uint64_t axes;
    Expr index;
  };

  const Section& section() const { return case_.kernel.sections.back(); }
  int Below(int n) { return static_cast<int>(random_() % n); }
  template <typename T>
  T Pick(std::initializer_list<T> options) {
    return options.begin()[Below(static_cast<int>(options.size()))];
  }

  Expr Layout(uint64_t axes) {
    std::vector<int> order = order_;
    if (Below(4) == 0) std::shuffle(order.begin(), order.end(), random_);
    std::erase_if(order, [&](int axis) { return (axes >> axis & 1) == 0; });
    return b_->Dense(order) + Pick({0, 0, 0, 0, 1, 2, 8});
  }

  Guard SomeGuard(uint64_t axes) {
    const int axis = Below(8);
    if ((axes >> axis & 1) == 0) return {};
    return {Below(2) == 0 ? b_->axis(axis) - Pick({1, 4, 8}) : Pick({2, 7, 31}) - b_->axis(axis)};
  }

  int32_t Input(uint64_t axes) {
    const Expr index = Layout(axes);
    if (Below(3) == 0) {
      updatable_.push_back({b_->NewBuffer(DType::kI64, Access::kReadWrite), axes, index});
      return b_->Load(updatable_.back().buffer, index);
    }
    const DType dtype = Pick({DType::kU8, DType::kI16, DType::kF32, DType::kF32, DType::kF64});
    Guard guard = SomeGuard(axes);
    Expr moved = index;
    for (int axis = 0; axis < section().rank(); ++axis) {
      if ((axes >> axis & 1) == 0 || Below(4) != 0) continue;
      // A pad or a flip, whose index, or a part of its sum, goes below zero.
      const Expr i = b_->axis(axis);
      const bool pads = Below(2) == 0;
      const Expr source = pads ? i - Pick({1, 4, 8}) : section().extents[axis] - 1 - i;
      if (pads) guard.push_back(source);
      moved = Substitute(moved, [&](const Expr& v) { return v == i ? source : v; });
    }
    return b_->Cast(b_->Input(dtype, moved, guard), DType::kI64);
  }

  // One sum of a row is small enough for a double to hold what is made of it.
  int32_t Reduced(int32_t x) {
    const bool sum =
        !std::exchange(summed_, true) || Evaluate(section().columns(), case_.symbols) == 0;
    return b_->Reduce(sum ? Combiner::kSum : Pick({Combiner::kMin, Combiner::kMax}), {x});
  }

  void Output(int32_t value, Scope scope) {
    const uint64_t axes = (scope == Scope::kColumn ? 0 : section().parallel_axes()) |
                          (scope == Scope::kRow ? 0 : section().inner_axes());
    const auto old = std::ranges::find(updatable_, axes, &Updatable::axes);
    if (old == updatable_.end()) {
      b_->Output(Layout(axes), value, scope).guard = SomeGuard(axes);
      return;
    }
    b_->Write(old->buffer, old->index, value, scope);
    updatable_.erase(old);
  }

  Case& case_;
  std::mt19937& random_;
  std::optional<TestSection> b_;
  std::vector<int> order_;
  std::vector<Updatable> updatable_;
  bool summed_ = false;
};

TEST(RandomKernels, MatchTheInterpreter) {
  const int seed = GTEST_FLAG_GET(shuffle) ? testing::UnitTest::GetInstance()->random_seed() : 0;
  std::mt19937 random(seed);
  for (int trial = 0; trial < 25 && !HasFailure(); ++trial) {
    Case c = {.force_wide_indices = random() % 8 == 0};
    c.kernel.numerics.deterministic = random() % 4 == 0;
    for (int sections = random() % 6 == 0 ? 2 : 1; sections > 0; --sections) {
      RandomSection(c, random).Write();
    }
    Check(c);
  }
}

}  // namespace
}  // namespace crossfuse::test
