// The way of a reduction's states to its results, and where several blocks share a row, through the
// workspace to a device kernel that finishes them.
#include <algorithm>
#include <bit>

#include "simt/emit/sweep.h"

namespace crossfuse::simt {

States SweepEmitter::Declare(const std::vector<int>& stages, int lanes) {
  States variables;
  for (int stage : stages) {
    for (int i = 0; i < lanes; ++i)
      variables[stage].push_back(body_.AccumulatorOf(stage).Declare());
  }
  return variables;
}

void SweepEmitter::Update(const States& variables, const States& states) {
  for (const auto& [stage, lanes] : states) {
    for (int lane = 0; lane < lanes.size(); ++lane) {
      body_.AccumulatorOf(stage).Update(variables.at(stage)[lane], lanes[lane]);
    }
  }
}

States SweepEmitter::Read(States variables) {
  for (auto& [stage, lanes] : variables) {
    for (State& state : lanes) state = body_.AccumulatorOf(stage).Read(state);
  }
  return variables;
}

void SweepEmitter::Publish(const States& states) {
  for (const auto& [stage, lanes] : states) {
    const Accumulator accumulator = body_.AccumulatorOf(stage);
    for (int result = 0; result < accumulator.results(); ++result) {
      Lanes values;
      for (const State& state : lanes) values.push_back(accumulator.Finish(state)[result]);
      body_.DefineResult(stage, result, row_, values);
      if (!body_.arrays.results.contains(stage)) continue;
      body_.WriteArray(body_.arrays.results.at(stage)[result], accumulator.fields()[result],
                       kept_axes_, row_, team_.IsLeader() & row_.valid(), values);
    }
  }
}

void SweepEmitter::StoreOncePerRow(const std::vector<int>& stores) {
  if (!stores.empty()) code_.If(team_.IsLeader(), [&] { body_.EmitStores(stores, row_); });
}

void SweepEmitter::AllocatePartials(int stage, Partials& partials) {
  const Accumulator accumulator = body_.AccumulatorOf(stage);
  for (DType dtype : accumulator.fields()) {
    partials.arrays[stage].push_back(
        code_.resources.Allocate(dtype, partials.count * facts_.Count(partials.axes)));
  }
}

Value SweepEmitter::PartialArray(const Partials& partials, int stage, int field,
                                 const Value& number) {
  return partials.arrays.at(stage)[field] +
         code_.Let(c::Cast(c::kU64, number) * code_.Uniform(facts_.Count(partials.axes)));
}

void SweepEmitter::WritePartial(const Partials& partials, int stage, const Value& number,
                                const Position& position, const Value& condition,
                                absl::Span<const State> states) {
  const Accumulator accumulator = body_.AccumulatorOf(stage);
  for (int field = 0; field < accumulator.fields().size(); ++field) {
    Lanes values;
    for (const State& state : states) values.push_back(state[field]);
    body_.WriteArray(PartialArray(partials, stage, field, number), accumulator.fields()[field],
                     partials.axes, position, condition & position.valid(), values);
  }
}

States SweepEmitter::MergePartials(const Partials& partials, const std::vector<int>& stages,
                                   const Value& count) {
  constexpr int kUnroll = 4;
  const States variables = Declare(stages, row_.lanes());
  code_.For(team_.Member(), count, kUnroll * team_.size(), [&](const Value& first) {
    for (const auto& [stage, lanes] : variables) {
      const Accumulator accumulator = body_.AccumulatorOf(stage);
      std::vector loaded(lanes.size(), std::vector<State>(kUnroll));
      for (int i = 0; i < kUnroll; ++i) {
        const Value number = code_.Let(first + i * team_.size());
        const Value exists = row_.valid() & code_.Let(number < count);
        for (int field = 0; field < accumulator.fields().size(); ++field) {
          const Lanes values =
              body_.ReadArray(PartialArray(partials, stage, field, number),
                              accumulator.fields()[field], kept_axes_, row_, exists);
          for (int lane = 0; lane < lanes.size(); ++lane) loaded[lane][i].push_back(values[lane]);
        }
        for (std::vector<State>& states : loaded) states[i] = accumulator.Mask(exists, states[i]);
      }
      for (int lane = 0; lane < lanes.size(); ++lane) {
        accumulator.Update(lanes[lane], accumulator.MergePairwise(loaded[lane]));
      }
    }
  });
  States states = Read(variables);
  team_.Reduce(states);
  return states;
}

SweepEmitter::SweepEmitter(BodyEmitter& body, uint64_t kept_axes, Team team)
    : body_(body), kept_axes_(kept_axes), team_(team) {}

void SweepEmitter::EmitFinish(BodyEmitter& body, const Partials& partials,
                              const std::vector<int>& stages, const std::vector<int>& stores) {
  // Neighbouring rows fill a sector of memory, and the other threads share the partials.
  Part& code = body.code;
  const Expr rows = body.facts.Count(partials.axes);
  const int teams = static_cast<int>(
      std::bit_ceil<uint64_t>(std::clamp<int64_t>(rows.max(), 1, kSectorBytes / 4)));
  SweepEmitter sweep(body, partials.axes, Team(body, code.threads / teams, /*adjacent=*/false));
  code.blocks = CeilDiv(rows, teams);
  const Value row = code.Let(code.AsIndex(code.block) * teams + sweep.team_.Number());
  sweep.row_.kept = body.Locate(partials.axes, row, code.Below(row, rows, code.blocks * teams), 1);
  const Value count = code.resources.Uniform(partials.count, c::kU32);
  sweep.Publish(sweep.MergePartials(partials, stages, count));
  sweep.StoreOncePerRow(stores);
}

}  // namespace crossfuse::simt
