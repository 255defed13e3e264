// The way of a reduction's states from threads to results: across a team, and where several blocks
// share a row, through the workspace to a device kernel that finishes them.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/types/span.h"
#include "simt/body_emitter.h"
#include "simt/team.h"

namespace crossfuse::simt {

// By stage, a state for each lane of the kept axes.
using States = std::map<int, std::vector<State>>;

// Partial results in the workspace: `count` for each position along `axes`.
struct Partials {
  uint64_t axes = 0;
  Expr count;
  std::map<int, State> arrays;  // By stage, an array for each field.
};

Accumulator AccumulatorOf(BodyEmitter& body, int stage);

// Leaves every member with the whole team's states.
void ReduceAcross(BodyEmitter& body, const Team& team, States& states);

void AllocatePartials(BodyEmitter& body, int stage, Partials& partials);
// Stores a state for each lane of the position, as its partial number `number`.
void WritePartial(BodyEmitter& body, const Partials& partials, int stage, const std::string& number,
                  const Position& position, const std::string& condition,
                  absl::Span<const State> states);
// Gives every member of the team the merger of its row's first `count` partials.
States MergePartials(BodyEmitter& body, const Team& team, const Partials& partials,
                     const std::vector<int>& stages, const std::string& count, const Position& row);

// Makes finished stages' results known to the code that follows, and to later device kernels.
void Publish(BodyEmitter& body, const Team& team, const States& states, const Position& row);
void StoreOncePerRow(BodyEmitter& body, const Team& team, const std::vector<int>& stores,
                     const Position& row);

// Combines the partials of `stages`, then does `stores`. Blocks have kBlockThreads.
Expr EmitFinish(BodyEmitter& body, const Partials& partials, const std::vector<int>& stages,
                const std::vector<int>& stores);

}  // namespace crossfuse::simt
