#include "simt/accumulator.h"

#include <limits>
#include <utility>

#include "simt/scalar_ops.h"
#include "simt/section_facts.h"

namespace crossfuse::simt {
namespace {

std::string NoPosition() { return Constant(Literal::Highest(DType::kI64)); }

template <typename T, typename Merge>
T Pairwise(std::vector<T> items, Merge merge) {
  for (size_t step = 1; step < items.size(); step *= 2) {
    for (size_t i = 0; i + step < items.size(); i += 2 * step) {
      items[i] = merge(items[i], items[i + step]);
    }
  }
  return items.front();
}

}  // namespace

Accumulator::Accumulator(const Dialect& dialect, const Section& section, int stage)
    : dialect_(&dialect),
      combiner_(section.stages[stage].combiner),
      dtype_(section.body[section.stages[stage].operands[0]].dtype),
      fields_{dtype_} {
  if (finds_position()) fields_.push_back(DType::kI64);
  if (combiner_ == Combiner::kMoments) fields_.resize(3, dtype_);
  if (combiner_ == kOnlineSoftmax) fields_.push_back(dtype_);
}

bool Accumulator::symmetric() const {
  // Min and max may give either of two zeros.
  return !IsFloat(dtype_) || combiner_ == Combiner::kSum || combiner_ == Combiner::kProd;
}

std::string Accumulator::Number(double value) const {
  return Constant(Literal::FromDouble(dtype_, value));
}

std::string Accumulator::Reciprocal(const std::string& count) const {
  return Call(absl::StrCat("xf_rough_reciprocal_", Name(dtype_)), count);
}

// exp(x - peak), but 0 where both are -infinity, so that masked columns add nothing.
std::string Accumulator::Weight(Code& code, const std::string& x, const std::string& peak) const {
  const absl::string_view type = TypeName(dtype_);
  const std::string shift = code.Let(type, peak, " == ", Identity()[0], " ? 0 : ", peak);
  return code.Let(type, Call(dialect_->MathFunction("exp", dtype_), absl::StrCat(x, " - ", shift)));
}

State Accumulator::Identity() const {
  if (combiner_ == Combiner::kMoments) return State(3, Number(0));
  if (combiner_ == kOnlineSoftmax) return {Constant(Literal::Lowest(dtype_)), Number(0)};
  if (!finds_position()) return {Constant(crossfuse::Identity(combiner_, dtype_))};
  const bool least = combiner_ == Combiner::kArgMin;
  return {Constant(least ? Literal::Highest(dtype_) : Literal::Lowest(dtype_)), NoPosition()};
}

State Accumulator::Merge(Code& code, const State& a, const State& b) const {
  const absl::string_view type = TypeName(dtype_);
  if (combiner_ == kOnlineSoftmax) {
    const std::string peak = code.Let(type, Combine(*dialect_, Combiner::kMax, dtype_, a[0], b[0]));
    const std::string left = Weight(code, a[0], peak);
    const std::string right = Weight(code, b[0], peak);
    return {peak, code.Let(type, a[1], " * ", left, " + ", b[1], " * ", right)};
  }
  if (combiner_ == Combiner::kMoments) {
    // Chan's update. The order of the products keeps an empty side from making an infinity.
    const std::string fma = dialect_->MathFunction("fma", dtype_);
    const std::string count = code.Let(type, a[2], " + ", b[2]);
    const std::string share = code.Let(type, a[2], " == 0 ? 1 : ", b[2], " * ", Reciprocal(count));
    const std::string delta = code.Let(type, b[0], " - ", a[0]);
    const std::string weighted = code.Let(type, delta, " * (", a[2], " * ", share, ")");
    return {code.Let(type, Call(fma, delta, share, a[0])),
            code.Let(type, Call(fma, delta, weighted, absl::StrCat(a[1], " + ", b[1]))), count};
  }
  if (!finds_position()) return {code.Let(type, Combine(*dialect_, combiner_, dtype_, a[0], b[0]))};

  const std::string earlier = code.Let("bool", b[1], " < ", a[1]);
  std::string wins = code.Let("bool", "(", b[0], combiner_ == Combiner::kArgMin ? " < " : " > ",
                              a[0], ") | ((", b[0], " == ", a[0], ") & ", earlier, ")");
  if (IsFloat(dtype_)) {
    wins = code.Let("bool", wins, " | ((", b[0], " != ", b[0], ") & ((", a[0], " == ", a[0], ") | ",
                    earlier, "))");
  }
  return {code.Let(type, Choose(wins, b[0], a[0])), code.Let("i64", Choose(wins, b[1], a[1]))};
}

State Accumulator::MergePairwise(Code& code, std::vector<State> states) const {
  return Pairwise(std::move(states),
                  [&](const State& a, const State& b) { return Merge(code, a, b); });
}

State Accumulator::Mask(Code& code, const std::string& valid, State state) const {
  if (valid.empty()) return state;
  const State identity = Identity();
  for (int i = 0; i < state.size(); ++i) {
    state[i] = code.Let(TypeName(fields_[i]), Choose(valid, state[i], identity[i]));
  }
  return state;
}

State Accumulator::Gather(Code& code, const std::vector<Batch>& batches) const {
  if (combiner_ == Combiner::kMoments) return GatherMoments(code, batches);
  if (combiner_ == kOnlineSoftmax) return GatherSoftmax(code, batches);
  std::vector<State> states;
  for (const Batch& batch : batches) {
    states.push_back(Mask(code, batch.valid, MergePairwise(code, batch.operands)));
  }
  return MergePairwise(code, std::move(states));
}

State Accumulator::GatherSoftmax(Code& code, const std::vector<Batch>& batches) const {
  const absl::string_view type = TypeName(dtype_);
  const auto fold = [&](Combiner combiner, const std::string& identity, auto term) {
    const auto merge = [&](const std::string& a, const std::string& b) {
      return code.Let(type, Combine(*dialect_, combiner, dtype_, a, b));
    };
    std::vector<std::string> parts;
    for (const Batch& batch : batches) {
      std::vector<std::string> terms;
      for (const State& operands : batch.operands) terms.push_back(term(operands[0]));
      parts.push_back(code.Let(type, Choose(batch.valid, Pairwise(terms, merge), identity)));
    }
    return Pairwise(std::move(parts), merge);
  };
  const std::string peak =
      fold(Combiner::kMax, Identity()[0], [](const std::string& x) { return x; });
  return {peak, fold(Combiner::kSum, Number(0),
                     [&](const std::string& x) { return Weight(code, x, peak); })};
}

// Two passes over values that are in registers cost one division, where Welford's update would
// cost one for each. Measuring from the first value makes equal values give exactly 0.
State Accumulator::GatherMoments(Code& code, const std::vector<Batch>& batches) const {
  const absl::string_view type = TypeName(dtype_);
  const std::string& origin = batches.front().operands.front()[0];
  const auto add = [&](const std::string& a, const std::string& b) {
    return code.Let(type, a, " + ", b);
  };
  const auto total = [&](auto of_batch) {
    std::vector<std::string> sums;
    for (const Batch& batch : batches) {
      sums.push_back(code.Let(type, Choose(batch.valid, of_batch(batch), Number(0))));
    }
    return Pairwise(std::move(sums), add);
  };
  const auto offset = [&](const State& operands) {
    return code.Let(type, operands[0], " - ", origin);
  };

  const std::string count =
      total([&](const Batch& batch) { return Number(static_cast<double>(batch.operands.size())); });
  const std::string sum = total([&](const Batch& batch) {
    std::vector<std::string> offsets;
    for (const State& operands : batch.operands) offsets.push_back(offset(operands));
    return Pairwise(std::move(offsets), add);
  });
  const std::string mean = code.Let(type, sum, " * ", Reciprocal(count));
  const std::string squares = total([&](const Batch& batch) {
    std::string running = Number(0);
    for (const State& operands : batch.operands) {
      const std::string deviation = code.Let(type, offset(operands), " - ", mean);
      running = code.Let(
          type, Call(dialect_->MathFunction("fma", dtype_), deviation, deviation, running));
    }
    return running;
  });
  return Mask(code, batches.front().valid, {add(origin, mean), squares, count});
}

State Accumulator::Finish(Code& code, const State& state) const {
  const auto nan = [&] { return Number(std::numeric_limits<double>::quiet_NaN()); };
  if (combiner_ == kOnlineSoftmax) {
    // A row of nothing but -infinity has x - max x = NaN. Empty rows never get this combiner.
    return {state[0],
            code.Let(TypeName(dtype_), Choose(state[0] + " == " + Identity()[0], nan(), state[1]))};
  }
  if (combiner_ == Combiner::kMoments) {
    return {code.Let(TypeName(dtype_), Choose(state[2] + " == 0", nan(), state[0])), state[1]};
  }
  if (!finds_position()) return state;
  return {state[0], code.Let("i64", state[1], " == ", NoPosition(), " ? 0 : ", state[1])};
}

State Accumulator::Declare(Code& code) const {
  State state = Identity();
  for (int i = 0; i < state.size(); ++i) state[i] = code.Variable(TypeName(fields_[i]), state[i]);
  return state;
}

State Accumulator::Read(Code& code, const State& variables) const {
  State state;
  for (int i = 0; i < variables.size(); ++i) {
    state.push_back(code.Read(TypeName(fields_[i]), variables[i]));
  }
  return state;
}

void Accumulator::Update(Code& code, const State& variables, const State& state) const {
  const State merged = Merge(code, Read(code, variables), state);
  for (int i = 0; i < merged.size(); ++i) code.Line(variables[i], " = ", merged[i], ";");
}

}  // namespace crossfuse::simt
