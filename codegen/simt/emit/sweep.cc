#include "simt/emit/sweep.h"

#include <utility>

namespace crossfuse::simt {

SweepEmitter::SweepEmitter(BodyEmitter& body, uint64_t kept_axes, const SweepSchedule& schedule)
    : body_(body),
      kept_axes_(kept_axes),
      schedule_(schedule),
      team_(body, schedule.team, along_ || layout_.axis < 0),
      row_vectors_(body.VectorCount(kept_axes, layout_.lanes)),
      row_blocks_(CeilDiv(row_vectors_, team_.teams_in_block())),
      swept_vectors_(body.VectorCount(swept_axes_, layout_.lanes)) {}

Place SweepEmitter::LocateRow(const Value& row_block, bool may_be_past_end) {
  const int teams = team_.teams_in_block();
  const Value row = code_.Let(code_.AsIndex(row_block) * teams + team_.Number());
  const Expr covered = row_blocks_ * teams + (may_be_past_end ? 1 : 0);
  const Value valid =
      teams == 1 && !may_be_past_end ? true : code_.Below(row, row_vectors_, covered);
  return body_.Locate(kept_axes_, row, valid, layout_.lanes);
}

void SweepEmitter::EnterRow(const Value& row_block) {
  row_.kept = LocateRow(row_block, /*may_be_past_end=*/false);
  if (!layout_.peeled()) return;
  const Position start = {row_.kept, body_.Locate(swept_axes_, code_.AsIndex(0), true, 1)};
  head_ =
      code_.Let((0 - body_.Index(facts_.accesses()[layout_.peel].index, start)) % layout_.lanes);
  whole_vectors_ = code_.Let((code_.Uniform(facts_.Count(swept_axes_)) - head_) / layout_.lanes);
}

Position SweepEmitter::VectorAt(const Value& vector, Value valid) {
  Place place = body_.Locate(swept_axes_, vector, std::move(valid), layout_.lanes);
  if (layout_.peeled()) place.first[layout_.axis] = code_.Let(place.first[layout_.axis] + head_);
  if (!body_.shared_rows.empty()) {
    const bool whole = team_.cluster() == 1;
    place.shared_vector =
        whole ? vector : code_.Let(vector / team_.size() * code_.threads + code_.thread);
  }
  return {row_.kept, std::move(place)};
}

Position SweepEmitter::RaggedEnd() {
  const Value member = team_.Member();
  const Value bulk = code_.Let(whole_vectors_ * layout_.lanes);
  const Value column = code_.Let(member + c::Select(member < head_, 0, bulk));
  const Value valid = code_.Let(member < code_.Uniform(facts_.Count(swept_axes_)) - bulk);
  return {row_.kept, body_.Locate(swept_axes_, column, valid, 1)};
}

void SweepEmitter::Prefetch(const std::vector<int32_t>& instrs, const Place& row,
                            const std::vector<Position>& vectors) {
  for (int32_t instr : instrs) {
    if (body_.section.body[instr].kind != Instr::Kind::kLoad) continue;
    const MemoryAccess& load = facts_.accesses()[facts_.AccessOf(instr)];
    if (load.indirect || !(load.axes & kept_axes_) || !(load.axes & swept_axes_)) continue;
    if (body_.shared_rows.contains(instr) && body_.shared_rows[instr].filled) continue;
    for (Position position : vectors) {
      position.kept = row;
      const Value address = c::Reinterpret(c::kU8, body_.Address(load, position));
      code_.Do(c::Call({Intrinsic::kPrefetch}, {address}),
               position.valid() & body_.MayAccess(load, position));
    }
  }
}

void SweepEmitter::EmitWholeRows() {
  code_.cluster = team_.cluster();
  code_.blocks = row_blocks_ * code_.cluster;
  EnterRow(code_.Let(code_.block / code_.cluster));
  for (const Sweep& sweep : facts_.Sweeps()) {
    const Range row = {code_.AsIndex(0), code_.Uniform(swept_vectors_), step()};
    BeginSweep(sweep);
    Publish(RunLoop(sweep, row, true));
    // Each thread reads back only what it wrote, so no barrier is needed.
    for (int32_t instr : facts_.Needed(sweep)) {
      if (body_.shared_rows.contains(instr)) body_.shared_rows[instr].filled = true;
    }
  }
  StoreOncePerRow(facts_.Stores(Store::Scope::kRow));
}

void SweepEmitter::EmitChunks(const Sweep& sweep, Partials& partials) {
  const bool scans = !sweep.scan_totals.empty() || !sweep.scans.empty();
  const bool reduces = !sweep.row_stages.empty();
  const Expr steps = CeilDiv(swept_vectors_, step());
  const int resident = code_.resources.device.compute_units * schedule_.resident;
  const Expr wanted = Max(FloorDiv(resident, Max(row_blocks_, 1)), 1);
  // A sweep that leaves no partials can have as many chunks as it likes.
  const Expr chunk_steps = Max(scans || reduces ? CeilDiv(steps, wanted) : 0, kMinChunkSteps);
  const Expr chunks = CeilDiv(steps, chunk_steps);
  code_.blocks = row_blocks_ * chunks;

  // Neighbouring blocks take neighbouring memory. But a last sweep that only stores goes backwards
  // along all rows at once, so as to start with what the sweep before it left in the cache.
  const bool backwards = !scans && !reduces && !partials.arrays.empty();
  const bool chunk_fastest = along_ && !backwards;
  auto [row_block, chunk] =
      code_.DivMod(code_.LetIndex(code_.block), chunk_fastest ? chunks : row_blocks_);
  if (!chunk_fastest) std::swap(row_block, chunk);
  if (backwards) chunk = code_.Let(code_.Uniform(chunks) - 1 - chunk);
  EnterRow(row_block);

  // The chunks of a reduction interleave, so that together they move along the row once.
  const bool interleaved = reduces && !scans;
  const Value end = code_.Uniform(swept_vectors_);
  const Value length = code_.Uniform(interleaved ? step() : chunk_steps * step());
  Range range = {code_.Let(chunk * length), end, interleaved ? chunks * step() : step()};
  if (!interleaved) {
    range.end = code_.Let(c::Select(end - range.begin < length, end, range.begin + length));
  }
  BeginSweep(sweep, &partials, chunk);
  for (const auto& [stage, lanes] : RunLoop(sweep, range, chunk == 0)) {
    partials.axes = kept_axes_;
    partials.count = chunks;
    AllocatePartials(stage, partials);
    WritePartial(partials, stage, chunk, row_, team_.IsLeader(), lanes);
  }
}

void SweepEmitter::BeginSweep(const Sweep& sweep, const Partials* totals, const Value& chunk) {
  scan_carries_ = Declare(sweep.scans, row_.lanes());
  if (totals != nullptr && !sweep.scans.empty()) {
    Update(scan_carries_, MergePartials(*totals, sweep.scans, chunk));
  }
  std::vector<int32_t> invariant = facts_.Needed(sweep);
  std::erase_if(invariant, [&](int32_t instr) {
    return (facts_.dependence(instr).axes & swept_axes_) || facts_.dependence(instr).after_scan;
  });
  body_.Compute(invariant, row_);
}

States SweepEmitter::RunLoop(const Sweep& sweep, Range range, const Value& does_ends) {
  States variables = Declare(sweep.row_stages, row_.lanes());
  variables.merge(Declare(sweep.scan_totals, row_.lanes()));
  if (layout_.peeled()) {
    range.end = code_.Let(c::Select(range.end < whole_vectors_, range.end, whole_vectors_));
  }
  // A scan has shuffles and barriers inside the loop, so all its threads make the same trips.
  const bool lockstep = !sweep.scans.empty();
  const Value member = team_.Member();
  const Value begin = lockstep ? range.begin : range.begin + member;
  code_.For(begin, range.end, code_.Uniform(range.stride), [&](const Value& counter) {
    const auto vectors_at = [&](const Expr& ahead) {
      std::vector<Position> vectors;
      for (int i = 0; i < schedule_.unroll; ++i) {
        const Value offset = code_.Uniform(ahead + i * team_.size());
        const Value vector = code_.Let((lockstep ? counter + member : counter) + offset);
        const bool inside = i == 0 && ahead == 0 && !lockstep;
        vectors.push_back(VectorAt(vector, inside ? true : code_.Let(vector < range.end)));
      }
      return vectors;
    };
    const std::vector<Position> vectors = vectors_at(0);
    if (schedule_.prefetch) Prefetch(facts_.Needed(sweep), row_.kept, vectors_at(range.stride));
    Update(variables, Run(sweep, vectors));
  });
  if (layout_.peeled()) {
    Position end = RaggedEnd();
    code_.If(does_ends & std::exchange(end.swept.valid, true),
             [&] { Update(variables, Run(sweep, {end})); });
  }
  States states = Read(variables);
  team_.Reduce(states);
  return states;
}

States SweepEmitter::Run(const Sweep& sweep, const std::vector<Position>& vectors,
                         absl::FunctionRef<void(int)> before_stores) {
  const std::vector<int32_t> inputs = SweepInputs(body_.section, sweep);
  for (const Position& position : vectors) body_.IssueLoads(inputs, position);

  std::map<int, std::vector<std::vector<Batch>>> batches;  // By stage and lane of the kept axes.
  for (const std::vector<int>* stages : {&sweep.row_stages, &sweep.scan_totals}) {
    for (int stage : *stages) batches[stage].resize(row_.lanes());
  }
  for (int number = 0; number < vectors.size(); ++number) {
    const Position& position = vectors[number];
    for (int stage : sweep.scans) RunScan(stage, position);
    body_.Compute(inputs, position);
    for (auto& [stage, of_lane] : batches) {
      for (std::vector<Batch>& list : of_lane) list.push_back({.valid = position.swept.valid});
      for (int lane = 0; lane < position.lanes(); ++lane) {
        State& operands = of_lane[along_ ? 0 : lane].back().operands.emplace_back();
        for (int32_t operand : body_.section.stages[stage].operands) {
          operands.push_back(At(body_.Get(operand, position), lane));
        }
      }
    }
    before_stores(number);
    body_.EmitStores(sweep.stores, position);
  }

  States states;
  for (const auto& [stage, of_lane] : batches) {
    for (const auto& list : of_lane)
      states[stage].push_back(body_.AccumulatorOf(stage).Gather(list));
  }
  return states;
}

void SweepEmitter::RunScan(int stage, const Position& position) {
  const Accumulator accumulator = body_.AccumulatorOf(stage);
  const Lanes values = body_.Get(body_.section.stages[stage].operands[0], position);
  Lanes results;
  for (int row = 0; row < position.kept.lanes; ++row) {
    std::vector<State> running = {{At(values, row)}};
    for (int lane = 1; lane < position.swept.lanes; ++lane) {
      running.push_back(accumulator.Merge(running.back(), {At(values, lane)}));
    }
    const State& carry = scan_carries_[stage][row];
    const Team::Prefix prefix =
        team_.Scan(accumulator, accumulator.Mask(position.swept.valid, running.back()));
    const State start = accumulator.Merge(accumulator.Read(carry), prefix.before);
    for (const State& state : running) results.push_back(accumulator.Merge(start, state)[0]);
    accumulator.Update(carry, prefix.total);
  }
  body_.DefineResult(stage, 0, position, results);
}

}  // namespace crossfuse::simt
