#include "backends/cuda/oracle.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>

#include "crossfuse/device_api/analysis.h"

namespace crossfuse::test {
namespace {

double Fold(Combiner combiner, double a, double b) {
  if (combiner == Combiner::kSum) return a + b;
  if (combiner == Combiner::kProd) return a * b;
  if (std::isnan(b)) return b;
  return combiner == Combiner::kMin ? std::min(a, b) : std::max(a, b);
}

class Interpreter {
 public:
  Interpreter(const Section& section, const std::vector<int64_t>& symbols, const Arrays& before)
      : section_(section),
        symbols_(symbols),
        before_(before),
        rows_(Evaluate(section.rows(), symbols)),
        columns_(Evaluate(section.columns(), symbols)),
        position_(section.rank()),
        values_(section.body.size()) {}

  void Run(Arrays& after) {
    for (const Stage& stage : section_.stages) results_.push_back(RunStage(stage));
    for (const Store& store : section_.stores) {
      std::vector<int32_t> roots;
      ForEachInput(store, [&](int32_t input) { roots.push_back(input); });
      Visit(store.scope == Store::Scope::kColumn ? 1 : rows_,
            store.scope == Store::Scope::kRow ? 1 : columns_, roots, [&] {
              if (!Holds(store.guard)) return;
              double& element = after[store.buffer].at(At(store.index));
              const double value = values_[store.value];
              element =
                  store.mode == Store::Mode::kAssign ? value : Fold(store.combiner, element, value);
            });
    }
  }

 private:
  using Results = std::vector<std::array<double, 2>>;

  template <typename Body>
  void Visit(int64_t rows, int64_t columns, const std::vector<int32_t>& roots, Body body) {
    const std::vector<int32_t> slice = Slice(section_, roots, [](int32_t) { return false; });
    for (row_ = 0; row_ < rows; ++row_) {
      for (column_ = 0; column_ < columns; ++column_) {
        int64_t rest[] = {row_, column_};
        for (int axis = section_.rank() - 1; axis >= 0; --axis) {
          const int64_t extent = std::max<int64_t>(Evaluate(section_.extents[axis], symbols_), 1);
          position_[axis] = rest[axis >= section_.parallel] % extent;
          rest[axis >= section_.parallel] /= extent;
        }
        for (int32_t instr : slice) values_[instr] = Compute(section_.body[instr]);
        body();
      }
    }
  }

  int64_t Entry(Stage::Kind kind) const {
    if (kind == Stage::Kind::kScan) return row_ * columns_ + column_;
    return kind == Stage::Kind::kRow ? row_ : column_;
  }

  Results RunStage(const Stage& stage) {
    const Combiner combiner = stage.combiner;
    const DType dtype = section_.body[stage.operands[0]].dtype;
    const double identity = combiner > Combiner::kMax ? NAN : Identity(combiner, dtype).AsDouble();
    Results results(std::max({rows_ * columns_, rows_, columns_}), {identity, 0});
    Visit(rows_, columns_, stage.operands, [&] {
      const int64_t entry = Entry(stage.kind);
      auto& [first, second] = results[entry];
      const double x = values_[stage.operands[0]];
      if (combiner == Combiner::kMoments) {
        const double delta = column_ == 0 ? 0 : x - first;
        first = column_ == 0 ? x : first + delta / static_cast<double>(column_ + 1);
        second += delta * (x - first);
      } else if (combiner > Combiner::kMax) {
        if (column_ > 0 && !(combiner == Combiner::kArgMin ? x < first : x > first)) return;
        results[entry] = {x, values_[stage.operands[1]]};
      } else {
        const bool continues = stage.kind == Stage::Kind::kScan && column_ > 0;
        first = Fold(combiner, continues ? results[entry - 1][0] : first, x);
      }
    });
    return results;
  }

  int64_t At(const Expr& e) const {
    return Evaluate(e, [&](Var var) {
      if (var.kind == VarKind::kValue) return static_cast<int64_t>(values_[var.index]);
      return var.kind == VarKind::kSymbol ? symbols_[var.index] : position_[var.index];
    });
  }

  bool Holds(const Guard& guard) const {
    return std::ranges::all_of(guard, [&](const Expr& e) { return At(e) >= 0; });
  }

  double Compute(const Instr& instr) const {
    switch (instr.kind) {
      case Instr::Kind::kIndex: return static_cast<double>(At(instr.index));
      case Instr::Kind::kLoad:
        return Holds(instr.guard) ? before_[instr.ref].at(At(instr.index)) : 0;
      case Instr::Kind::kResult:
        return results_[instr.ref][Entry(section_.stages[instr.ref].kind)][instr.result];
      case Instr::Kind::kCheckIndex: return values_[instr.operands[0]];
      case Instr::Kind::kOp: {
        const double a = values_[instr.operands.front()], b = values_[instr.operands.back()];
        if (instr.op == Op::kCast) return Literal::FromDouble(instr.dtype, a).AsDouble();
        if (instr.op == Op::kExp) return std::exp(a);
        if (instr.op == Op::kAdd) return a + b;
        if (instr.op == Op::kSub) return a - b;
        if (instr.op == Op::kMul) return a * b;
        if (instr.op == Op::kDiv) return static_cast<float>(a) / static_cast<float>(b);
        break;
      }
      default: break;
    }
    std::abort();
  }

  const Section& section_;
  const std::vector<int64_t>& symbols_;
  const Arrays& before_;
  int64_t rows_, columns_, row_ = 0, column_ = 0;
  std::vector<int64_t> position_;
  std::vector<double> values_;
  std::vector<Results> results_;
};

}  // namespace

Arrays Interpret(const Kernel& kernel, const std::vector<int64_t>& symbols, const Arrays& before) {
  Arrays after = before;
  for (const Section& section : kernel.sections) Interpreter(section, symbols, before).Run(after);
  return after;
}

}  // namespace crossfuse::test
