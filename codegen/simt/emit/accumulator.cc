#include "simt/emit/accumulator.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace crossfuse::simt {
namespace {

constexpr int64_t kNoPosition = INT64_MAX;

template <typename T, typename Merge>
T Pairwise(std::vector<T> items, Merge merge) {
  for (size_t step = 1; step < items.size(); step *= 2) {
    for (size_t i = 0; i + step < items.size(); i += 2 * step) {
      items[i] = merge(items[i], items[i + step]);
    }
  }
  return items.front();
}

// Combines, pairwise, the values that `term` gives for each batch that is valid.
template <typename Term>
Value Fold(c::Code& code, Combiner combiner, DType dtype, const std::vector<Batch>& batches,
           Term term) {
  const auto merge = [&](const Value& a, const Value& b) {
    return code.Let(c::Combine(combiner, dtype, a, b));
  };
  const Value identity = c::Constant(Identity(combiner, dtype));
  std::vector<Value> totals;
  for (const Batch& batch : batches) {
    totals.push_back(code.Let(c::Select(batch.valid, Pairwise(term(batch), merge), identity)));
  }
  return Pairwise(std::move(totals), merge);
}

// A term for Fold that is `function` of each value of a batch.
auto Each(auto function) {
  return [function](const Batch& batch) {
    std::vector<Value> terms;
    for (const State& operands : batch.operands) terms.push_back(function(operands[0]));
    return terms;
  };
}

}  // namespace

Accumulator::Accumulator(c::Code& code, const SectionFacts& facts, int stage)
    : code_(code),
      combiner_(facts.section().stages[stage].combiner),
      online_softmax_(std::ranges::count(facts.online_stages(), stage) != 0),
      dtype_(facts.section().body[facts.section().stages[stage].operands[0]].dtype),
      fields_(combiner_ == Combiner::kMoments ? 3 : 1 + online_softmax_, dtype_) {
  if (Info(combiner_).takes_position) fields_.push_back(DType::kI64);
}

// exp(x - peak), but 0 where both are -infinity, so that masked columns add nothing.
Value Accumulator::Weight(const Value& x, const Value& peak) const {
  const Value shift = code_.Let(c::Select(peak == Number(-INFINITY), 0, peak));
  return code_.Let(c::Call({Op::kExp, dtype_}, {x - shift}));
}

State Accumulator::Identity() const {
  if (combiner_ == Combiner::kMoments) return State(3, Number(0));
  if (online_softmax_) return {Number(-INFINITY), Number(0)};
  if (fields_.size() == 1) return {c::Constant(crossfuse::Identity(combiner_, dtype_))};
  const bool least = combiner_ == Combiner::kArgMin;
  return {c::Constant(least ? Literal::Highest(dtype_) : Literal::Lowest(dtype_)), kNoPosition};
}

State Accumulator::Merge(const State& a, const State& b) const {
  if (combiner_ == Combiner::kMoments) {
    // Chan's update. The order of the products keeps an empty side from making an infinity.
    const Value count = code_.Let(a[2] + b[2]);
    const Value reciprocal = c::Call({Intrinsic::kRoughReciprocal, dtype_}, {count});
    const Value share = code_.Let(c::Select(a[2] == 0, 1, b[2] * reciprocal));
    const Value delta = code_.Let(b[0] - a[0]);
    const Value weighted = code_.Let(delta * (a[2] * share));
    return {Fma(delta, share, a[0]), Fma(delta, weighted, a[1] + b[1]), count};
  }
  if (!Info(combiner_).takes_position) {
    const Value value = code_.Let(c::Combine(combiner_, dtype_, a[0], b[0]));
    if (!online_softmax_) return {value};
    const Value left = Weight(a[0], value), right = Weight(b[0], value);
    return {value, code_.Let(a[1] * left + b[1] * right)};
  }
  const Value earlier = code_.Let(b[1] < a[1]);
  const Value better = combiner_ == Combiner::kArgMin ? b[0] < a[0] : b[0] > a[0];
  Value wins = code_.Let(better | ((b[0] == a[0]) & earlier));
  // NOLINTNEXTLINE(misc-redundant-expression): these compare to find NaNs.
  if (IsFloat(dtype_)) wins = code_.Let(wins | ((b[0] != b[0]) & ((a[0] == a[0]) | earlier)));
  return {code_.Let(c::Select(wins, b[0], a[0])), code_.Let(c::Select(wins, b[1], a[1]))};
}

State Accumulator::MergePairwise(std::vector<State> states) const {
  return Pairwise(std::move(states), [&](const State& a, const State& b) { return Merge(a, b); });
}

State Accumulator::Mask(const Value& valid, State state) const {
  if (valid.is_true()) return state;
  const State identity = Identity();
  for (int i = 0; i < state.size(); ++i) state[i] = code_.Let(Select(valid, state[i], identity[i]));
  return state;
}

State Accumulator::Gather(const std::vector<Batch>& batches) const {
  if (combiner_ == Combiner::kMoments) return GatherMoments(batches);
  if (online_softmax_) {
    const Value peak = Fold(code_, combiner_, dtype_, batches, Each(std::identity()));
    const auto weight = [&](const Value& x) { return Weight(x, peak); };
    return {peak, Fold(code_, Combiner::kSum, dtype_, batches, Each(weight))};
  }
  std::vector<State> states;
  for (const Batch& batch : batches)
    states.push_back(Mask(batch.valid, MergePairwise(batch.operands)));
  return MergePairwise(std::move(states));
}

// Going twice over values that are in registers costs one division, where Welford's update would
// cost one for each. Measuring from the first value makes equal values give exactly 0.
State Accumulator::GatherMoments(const std::vector<Batch>& batches) const {
  const auto sum = [&](auto term) { return Fold(code_, Combiner::kSum, dtype_, batches, term); };
  const Value& origin = batches.front().operands.front()[0];
  const auto offset = [&](const Value& x) { return code_.Let(x - origin); };
  const Value count = sum([&](const Batch& batch) -> std::vector<Value> {
    return {Number(static_cast<double>(batch.operands.size()))};
  });
  const Value total = sum(Each(offset));
  const Value mean = code_.Let(total * c::Call({Intrinsic::kRoughReciprocal, dtype_}, {count}));
  const Value squares = sum([&](const Batch& batch) -> std::vector<Value> {
    Value running = Number(0);
    for (const State& operands : batch.operands) {
      const Value deviation = code_.Let(offset(operands[0]) - mean);
      running = Fma(deviation, deviation, running);
    }
    return {running};
  });
  return Mask(batches.front().valid, {code_.Let(origin + mean), squares, count});
}

State Accumulator::Finish(const State& state) const {
  const auto unless = [&](const Value& condition, const Value& instead, const Value& x) {
    return code_.Let(c::Select(condition, instead, x));
  };
  // A row of nothing but -infinity has x - max x = NaN. Empty rows never have an online softmax.
  if (online_softmax_)
    return {state[0], unless(state[0] == Number(-INFINITY), Number(NAN), state[1])};
  if (combiner_ == Combiner::kMoments)
    return {unless(state[2] == 0, Number(NAN), state[0]), state[1]};
  if (fields_.size() == 1) return state;
  return {state[0], unless(state[1] == kNoPosition, 0, state[1])};
}

State Accumulator::Declare() const {
  State state = Identity();
  for (Value& field : state) field = code_.Variable(field);
  return state;
}

State Accumulator::Read(State variables) const {
  for (int i = 0; i < variables.size(); ++i) {
    variables[i] = code_.Let(c::Cast(c::TypeOf(fields_[i]), variables[i]));
  }
  return variables;
}

void Accumulator::Update(const State& variables, const State& state) const {
  const State merged = Merge(Read(variables), state);
  for (int i = 0; i < merged.size(); ++i) code_.Assign(variables[i], merged[i]);
}

}  // namespace crossfuse::simt
