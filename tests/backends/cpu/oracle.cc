#include "backends/cpu/oracle.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <stdexcept>

#include "crossfuse/device_api/analysis.h"

namespace crossfuse::cpu_test {
namespace {

constexpr int64_t kIndexLimit = 5;

double Rounded(DType dtype, double x) { return Literal::FromDouble(dtype, x).AsDouble(); }

double Number(const Literal& literal) {
  return IsFloat(literal.dtype) ? literal.AsDouble() : static_cast<double>(literal.AsInt());
}

double Combine(Combiner combiner, double a, double b) {
  if (combiner == Combiner::kSum) return a + b;
  if (combiner == Combiner::kProd) return a * b;
  return combiner == Combiner::kMin ? std::min(a, b) : std::max(a, b);
}

// A section's grid, and its expressions' values at one position.
class Cursor {
 public:
  Cursor(const Section& section, const std::vector<int64_t>& symbols)
      : section_(section),
        symbols_(symbols),
        position_(section.rank()),
        rows(crossfuse::Evaluate(section.rows(), symbols)),
        columns(crossfuse::Evaluate(section.columns(), symbols)),
        values(section.body.size()) {
    for (const Expr& e : section.extents) extents_.push_back(crossfuse::Evaluate(e, symbols));
  }

  void Move(int64_t row, int64_t column) {
    for (int axis = section_.rank() - 1; axis >= 0; --axis) {
      int64_t& rest = axis < section_.parallel ? row : column;
      const int64_t extent = std::max<int64_t>(extents_[axis], 1);
      position_[axis] = rest % extent;
      rest /= extent;
    }
  }

  int64_t Evaluate(const Expr& e) const {
    return crossfuse::Evaluate(e, [&](Var var) {
      if (var.kind == VarKind::kValue) return static_cast<int64_t>(values[var.index]);
      return (var.kind == VarKind::kAxis ? position_ : symbols_)[var.index];
    });
  }

  bool Holds(const Guard& guard) const {
    return std::all_of(guard.begin(), guard.end(), [&](const Expr& e) { return Evaluate(e) >= 0; });
  }

 private:
  const Section& section_;
  const std::vector<int64_t>& symbols_;
  std::vector<int64_t> extents_, position_;

 public:
  const int64_t rows, columns;
  std::vector<double> values;
};

class Interpreter {
 public:
  Interpreter(const Section& section, const std::vector<int64_t>& symbols,
              const std::vector<Memory>& before)
      : section_(section), cursor_(section, symbols), before_(before) {}

  void Run(std::vector<std::vector<double>>& after) {
    for (const Stage& stage : section_.stages) RunStage(stage);
    for (const Store& store : section_.stores) {
      std::vector<int32_t> roots;
      ForEachInput(store, [&](int32_t i) { roots.push_back(i); });
      Sweep(roots, store.scope == Store::Scope::kColumn ? 1 : cursor_.rows,
            store.scope == Store::Scope::kRow ? 1 : cursor_.columns, [&](int64_t, int64_t) {
              if (!cursor_.Holds(store.guard)) return;
              double& element = after[store.buffer].at(cursor_.Evaluate(store.index));
              const double x = cursor_.values[store.value];
              element =
                  store.mode == Store::Mode::kAssign ? x : Combine(store.combiner, element, x);
            });
    }
  }

 private:
  int64_t Slot(Stage::Kind kind, int64_t row, int64_t column) const {
    if (kind == Stage::Kind::kScan) return row * cursor_.columns + column;
    return kind == Stage::Kind::kRow ? row : column;
  }

  void RunStage(const Stage& stage) {
    const DType dtype = section_.body[stage.operands[0]].dtype;
    const bool moments = stage.combiner == Combiner::kMoments;
    const int64_t slots = stage.kind == Stage::Kind::kScan
                              ? cursor_.rows * cursor_.columns
                              : Slot(stage.kind, cursor_.rows, cursor_.columns);
    std::vector<std::array<double, 2>> result(
        slots, {moments ? 0 : Number(Identity(stage.combiner, dtype)), 0});
    Sweep(stage.operands, cursor_.rows, cursor_.columns, [&](int64_t row, int64_t column) {
      const int64_t slot = Slot(stage.kind, row, column);
      if (stage.kind == Stage::Kind::kScan && column > 0) result[slot] = result[slot - 1];
      auto& [first, second] = result[slot];
      const double x = cursor_.values[stage.operands[0]];
      if (moments) {
        const double distance = x - first;
        first += distance / static_cast<double>(column + 1);
        second += distance * (x - first);
      } else if (stage.operands.size() == 1) {
        first = Combine(stage.combiner, first, x);
      } else if (stage.combiner == Combiner::kArgMax ? x > first : x < first) {
        result[slot] = {x, cursor_.values[stage.operands[1]]};
      }
    });
    if (moments && cursor_.columns == 0) result.assign(slots, {NAN, 0});
    results_.push_back(std::move(result));
  }

  void Sweep(const std::vector<int32_t>& roots, int64_t rows, int64_t columns,
             absl::FunctionRef<void(int64_t, int64_t)> visit) {
    const std::vector<int32_t> slice = Slice(section_, roots, [](int32_t) { return false; });
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < columns; ++column) {
        cursor_.Move(row, column);
        for (int32_t i : slice) {
          const Instr& instr = section_.body[i];
          const double x = Compute(instr, row, column);
          cursor_.values[i] = instr.dtype == DType::kF32 ? static_cast<float>(x)
                              : IsFloat(instr.dtype)     ? Rounded(instr.dtype, x)
                                                         : x;
        }
        visit(row, column);
      }
    }
  }

  double Compute(const Instr& instr, int64_t row, int64_t column) const {
    const auto x = [&](int i) { return cursor_.values[instr.operands[i]]; };
    switch (instr.kind) {
      case Instr::Kind::kConstant: return Number(instr.literal);
      case Instr::Kind::kIndex: return static_cast<double>(cursor_.Evaluate(instr.index));
      case Instr::Kind::kTest: return cursor_.Holds(instr.guard);
      case Instr::Kind::kLoad:
        return cursor_.Holds(instr.guard) ? before_[instr.ref].Get(cursor_.Evaluate(instr.index))
                                          : 0;
      case Instr::Kind::kCheckIndex: return x(0);
      case Instr::Kind::kResult:
        return results_[instr.ref][Slot(section_.stages[instr.ref].kind, row, column)]
                       [instr.result];
      default: break;
    }
    switch (instr.op) {
      case Op::kCast: return x(0);
      case Op::kSelect: return x(0) != 0 ? x(1) : x(2);
      case Op::kAdd: return x(0) + x(1);
      case Op::kSub: return x(0) - x(1);
      case Op::kMul: return x(0) * x(1);
      case Op::kDiv: return x(0) / x(1);
      case Op::kExp: return std::exp(x(0));
      default: throw std::invalid_argument("the oracle does not know this op");
    }
  }

  const Section& section_;
  Cursor cursor_;
  const std::vector<Memory>& before_;
  std::vector<std::vector<std::array<double, 2>>> results_;
};

// Places the floats on a line of integers.
int64_t Rank(float x) {
  const int64_t magnitude = std::bit_cast<int32_t>(std::abs(x));
  return std::signbit(x) ? -magnitude : magnitude;
}

}  // namespace

std::vector<Memory> MakeBuffers(const Kernel& kernel, const std::vector<int64_t>& symbols,
                                bool guard_end) {
  std::vector<int64_t> sizes(kernel.buffers.size());
  for (const Section& section : kernel.sections) {
    Cursor cursor(section, symbols);
    std::fill(cursor.values.begin(), cursor.values.end(), kIndexLimit - 1);
    const auto cover = [&](int buffer, const Expr& index, const Guard& guard) {
      const uint64_t axes = AxesOf(index, AnalyzeDependence(section));
      const bool rows = axes & section.parallel_axes() || !guard.empty();
      const bool columns = axes & section.inner_axes() || !guard.empty();
      for (int64_t row = 0; row < (rows ? cursor.rows : 1); ++row) {
        for (int64_t column = 0; column < (columns ? cursor.columns : 1); ++column) {
          cursor.Move(row, column);
          if (cursor.Holds(guard))
            sizes[buffer] = std::max(sizes[buffer], cursor.Evaluate(index) + 1);
        }
      }
    };
    for (const Instr& instr : section.body) {
      if (instr.kind == Instr::Kind::kLoad) cover(instr.ref, instr.index, instr.guard);
    }
    for (const Store& store : section.stores) cover(store.buffer, store.index, store.guard);
  }
  std::vector<Memory> buffers;
  uint64_t state = 1;
  for (size_t i = 0; i < sizes.size(); ++i) {
    const DType dtype = kernel.buffers[i].dtype;
    Memory& memory = buffers.emplace_back(dtype, sizes[i], guard_end);
    for (int64_t j = 0; j < sizes[i]; ++j) {
      state = state * 6364136223846793005 + 1442695040888963407;
      const auto draw = static_cast<int64_t>(state >> 40);
      memory.Set(j, static_cast<double>(dtype == DType::kBool  ? draw % 4 == 0
                                        : dtype == DType::kI64 ? draw % kIndexLimit
                                                               : draw % 15 - 7));
    }
  }
  return buffers;
}

std::vector<std::vector<double>> Expected(const Kernel& kernel, const std::vector<int64_t>& symbols,
                                          const std::vector<Memory>& buffers) {
  std::vector<std::vector<double>> after;
  for (const Memory& memory : buffers) {
    std::vector<double>& elements = after.emplace_back(memory.size());
    for (int64_t i = 0; i < memory.size(); ++i) elements[i] = memory.Get(i);
  }
  for (const Section& section : kernel.sections) Interpreter(section, symbols, buffers).Run(after);
  return after;
}

int64_t FirstDifference(const Memory& got, const std::vector<double>& want, double tolerance) {
  for (int64_t i = 0; i < got.size(); ++i) {
    const double x = got.Get(i);
    if (x == want[i] || (std::isnan(x) && std::isnan(want[i]))) continue;
    if (!(std::abs(x - want[i]) <= tolerance * std::max(1.0, std::abs(want[i])))) return i;
  }
  return -1;
}

WorstError CompareUlps(const Memory& arguments, const Memory& results, double (*function)(double)) {
  WorstError worst;
  for (int64_t i = 0; i < arguments.size(); ++i) {
    const float x = arguments.data<float>()[i], got = results.data<float>()[i];
    const auto want = static_cast<float>(function(x));
    if (std::isnan(got) && std::isnan(want)) continue;
    const bool special =
        std::isnan(got) || std::isnan(want) || std::signbit(got) != std::signbit(want);
    const int64_t ulps = special ? INT32_MAX : std::abs(Rank(got) - Rank(want));
    if (ulps > worst.ulps) worst = {ulps, x};
  }
  return worst;
}

}  // namespace crossfuse::cpu_test
