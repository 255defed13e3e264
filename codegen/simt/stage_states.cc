#include "simt/stage_states.h"

#include <algorithm>
#include <bit>

#include "simt/scalar_ops.h"
#include "simt/store_emitter.h"
#include "simt/workspace_arrays.h"

namespace crossfuse::simt {
namespace {

using absl::StrCat;

// The array of one field of partial number `number`.
ArrayPlace PartialAt(BodyEmitter& body, const Partials& partials, int stage, int field,
                     const std::string& number, const Position& position) {
  const std::string first =
      body.code().Let("u64", "(u64)", number, " * ",
                      body.index().Uniform(body.context().facts.Count(partials.axes)));
  return {StrCat(partials.arrays.at(stage)[field], " + ", first),
          AccumulatorOf(body, stage).fields()[field], partials.axes, position};
}

}  // namespace

Accumulator AccumulatorOf(BodyEmitter& body, int stage) {
  return Accumulator(body.context().dialect, body.context().facts.section(), stage);
}

void ReduceAcross(BodyEmitter& body, const Team& team, States& states) {
  std::vector<Partial> partials;
  for (const auto& [stage, lanes] : states) {
    for (const State& state : lanes) partials.push_back({AccumulatorOf(body, stage), state});
  }
  team.Reduce(body.code(), partials);
  auto next = partials.begin();
  for (auto& [stage, lanes] : states) {
    for (State& state : lanes) state = (next++)->state;
  }
}

void AllocatePartials(BodyEmitter& body, int stage, Partials& partials) {
  const Accumulator accumulator = AccumulatorOf(body, stage);
  for (DType dtype : accumulator.fields()) {
    partials.arrays[stage].push_back(body.context().resources.Allocate(
        MemoryTypeName(dtype), ByteSize(dtype),
        partials.count * body.context().facts.Count(partials.axes)));
  }
}

void WritePartial(BodyEmitter& body, const Partials& partials, int stage, const std::string& number,
                  const Position& position, const std::string& condition,
                  absl::Span<const State> states) {
  for (int field = 0; field < states.front().size(); ++field) {
    Lanes values;
    for (const State& state : states) values.push_back(state[field]);
    WriteArray(body, PartialAt(body, partials, stage, field, number, position),
               Both(condition, position.valid()), values);
  }
}

States MergePartials(BodyEmitter& body, const Team& team, const Partials& partials,
                     const std::vector<int>& stages, const std::string& count,
                     const Position& row) {
  constexpr int kUnroll = 4;
  Code& code = body.code();
  States states;
  for (int stage : stages) {
    for (int lane = 0; lane < row.lanes(); ++lane) {
      states[stage].push_back(AccumulatorOf(body, stage).Declare(code));
    }
  }
  const std::string first = code.NewName();
  code.OpenLoop(StrCat("for (u32 ", first, " = ", team.Member(code), "; ", first, " < ", count,
                       "; ", first, " += ", kUnroll * team.size(), ")"));
  for (const auto& [stage, variables] : states) {
    const Accumulator accumulator = AccumulatorOf(body, stage);
    std::vector<std::vector<State>> loaded(row.lanes(), std::vector<State>(kUnroll));
    for (int step = 0; step < kUnroll; ++step) {
      const std::string number = code.Let("u32", first, " + ", step * team.size());
      const std::string exists = Both(row.valid(), code.Let("bool", number, " < ", count));
      for (int field = 0; field < accumulator.fields().size(); ++field) {
        const Lanes values =
            ReadArray(body, PartialAt(body, partials, stage, field, number, row), exists);
        for (int lane = 0; lane < row.lanes(); ++lane) loaded[lane][step].push_back(values[lane]);
      }
      for (std::vector<State>& of_lane : loaded) {
        of_lane[step] = accumulator.Mask(code, exists, of_lane[step]);
      }
    }
    for (int lane = 0; lane < row.lanes(); ++lane) {
      accumulator.Update(code, variables[lane], accumulator.MergePairwise(code, loaded[lane]));
    }
  }
  code.Close();
  for (auto& [stage, lanes] : states) {
    for (State& state : lanes) state = AccumulatorOf(body, stage).Read(code, state);
  }
  ReduceAcross(body, team, states);
  return states;
}

void Publish(BodyEmitter& body, const Team& team, const States& states, const Position& row) {
  Code& code = body.code();
  const SectionContext& context = body.context();
  for (const auto& [stage, lanes] : states) {
    const Accumulator accumulator = AccumulatorOf(body, stage);
    const auto saved = context.saved_results.find(stage);
    for (int result = 0; result < accumulator.results(); ++result) {
      Lanes values;
      for (const State& state : lanes) values.push_back(accumulator.Finish(code, state)[result]);
      body.DefineResult(stage, result, row, values);
      if (saved == context.saved_results.end()) continue;
      WriteArray(body, {saved->second[result], accumulator.fields()[result], row.kept.axes, row},
                 Both(team.IsLeader(code), row.valid()), values);
    }
  }
}

void StoreOncePerRow(BodyEmitter& body, const Team& team, const std::vector<int>& stores,
                     const Position& row) {
  if (stores.empty()) return;
  body.code().OpenIf(team.IsLeader(body.code()));
  EmitStores(body, stores, row);
  body.code().Close();
}

Expr EmitFinish(BodyEmitter& body, const Partials& partials, const std::vector<int>& stages,
                const std::vector<int>& stores) {
  // Eight neighbouring rows fill a memory sector; the other threads share the partials.
  const Expr rows = body.context().facts.Count(partials.axes);
  const int teams =
      static_cast<int>(std::bit_ceil(static_cast<uint64_t>(std::clamp<int64_t>(rows.max(), 1, 8))));
  const Team team(kBlockThreads, body.context().subgroup_width, kBlockThreads / teams, false);
  const Expr blocks = CeilDiv(rows, teams);
  IndexEmitter& index = body.index();
  const std::string number =
      index.Let("(", index.type(), ")block * ", teams, " + ", team.Number(body.code()));
  const Position row = {
      .kept = body.Locate(partials.axes, number, index.Below(number, rows, blocks * teams), 1)};
  const std::string count = body.context().resources.Value(partials.count, /*wide=*/false);
  Publish(body, team, MergePartials(body, team, partials, stages, count, row), row);
  StoreOncePerRow(body, team, stores, row);
  return blocks;
}

}  // namespace crossfuse::simt
