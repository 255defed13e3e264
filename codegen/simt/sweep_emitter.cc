#include "simt/sweep_emitter.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "simt/limits.h"
#include "simt/scalar_ops.h"
#include "simt/store_emitter.h"

namespace crossfuse::simt {
namespace {

using absl::StrCat;
using Kind = SectionSchedule::Kind;

}  // namespace

SweepEmitter::SweepEmitter(BodyEmitter& body, uint64_t kept_axes, const Sweep& sweep)
    : body_(body),
      context_(body.context()),
      schedule_(context_.schedule),
      code_(body.code()),
      index_(body.index()),
      kept_axes_(kept_axes),
      swept_axes_(context_.facts.all_axes() & ~kept_axes),
      along_((swept_axes_ & AxisBit(schedule_.axis)) != 0),
      unroll_(sweep.unroll),
      team_(schedule_.threads, context_.subgroup_width, sweep.team, along_ || schedule_.axis < 0),
      row_vectors_(body.VectorCount(kept_axes, schedule_.lanes)),
      row_blocks_(CeilDiv(row_vectors_, team_.teams_in_block())),
      swept_vectors_(body.VectorCount(swept_axes_, schedule_.lanes)) {}

Accumulator SweepEmitter::AccumulatorOf(int stage) const {
  return simt::AccumulatorOf(body_, stage);
}

Coordinates SweepEmitter::LocateRow(const std::string& row_block, bool may_be_past_end) {
  const int teams = team_.teams_in_block();
  const std::string row =
      index_.Let("(", index_.type(), ")", row_block, " * ", teams, " + ", team_.Number(code_));
  const Expr covered = row_blocks_ * teams + (may_be_past_end ? 1 : 0);
  const std::string valid =
      teams == 1 && !may_be_past_end ? "" : index_.Below(row, row_vectors_, covered);
  return body_.Locate(kept_axes_, row, valid, schedule_.lanes);
}

void SweepEmitter::EnterRows(const std::string& row_block) {
  row_.kept = LocateRow(row_block, /*may_be_past_end=*/false);
  if (schedule_.peel_site < 0) return;

  Position start = row_;
  start.swept = body_.Locate(swept_axes_, "0u", "", 1);
  const std::string origin =
      body_.Index(context_.facts.sites()[schedule_.peel_site].index, start, 0);
  head_ = index_.Let("(0 - ", origin, ") % ", schedule_.lanes);
  whole_vectors_ = index_.Let("(", index_.Uniform(context_.facts.Count(swept_axes_)), " - ", head_,
                              ") / ", schedule_.lanes);
}

Position SweepEmitter::Slot(const std::string& vector, std::string valid) {
  Position slot = {row_.kept, body_.Locate(swept_axes_, vector, std::move(valid), schedule_.lanes)};
  if (!head_.empty()) {
    std::string& name = slot.swept.names[schedule_.axis];
    name = index_.Let(name, " + ", head_);
  }
  if (!shared_rows_.empty()) {
    slot.swept.vector_number = cluster() == 1 ? vector
                                              : index_.Let(vector, " / ", team_.size(), " * ",
                                                           schedule_.threads, " + thread");
  }
  return slot;
}

// The thread's element among those before and after a peeled row's whole vectors.
Coordinates SweepEmitter::RaggedEnd() {
  const std::string member = team_.Member(code_);
  const std::string bulk = index_.Let(whole_vectors_, " * ", schedule_.lanes);
  const std::string columns = index_.Uniform(context_.facts.Count(swept_axes_));
  const std::string column = index_.Let(member, " + (", member, " < ", head_, " ? 0 : ", bulk, ")");
  return body_.Locate(swept_axes_, column, code_.Let("bool", member, " < ", columns, " - ", bulk),
                      1);
}

void SweepEmitter::PlaceRegisterSlots() {
  for (int step = 0; step < unroll_; ++step) {
    const std::string vector = index_.Let(team_.Member(code_), " + ", step * team_.size());
    const Expr covered = Max(swept_vectors_, (step + 1) * team_.size());
    const std::string valid = head_.empty() ? index_.Below(vector, swept_vectors_, covered)
                                            : code_.Let("bool", vector, " < ", whole_vectors_);
    register_slots_.push_back(Slot(vector, valid).swept);
  }
  if (!head_.empty()) register_slots_.push_back(RaggedEnd());
}

// Asks for those of `instrs` that load a row's own data.
void SweepEmitter::WarmCache(const std::vector<int32_t>& instrs, const Coordinates& row,
                             const std::vector<Coordinates>& places) {
  for (int32_t instr : instrs) {
    if (context_.facts.section().body[instr].kind != Instr::Kind::kLoad) continue;
    const Site& site = context_.facts.sites()[context_.facts.SiteOfInstr(instr)];
    if (site.indirect || !(site.axes & kept_axes_) || !(site.axes & swept_axes_)) continue;
    if (body_.IsInShared(instr)) continue;
    for (const Coordinates& place : places) {
      const Position slot = {row, place};
      const std::string address = "(XF_GLOBAL const u8*)(" + body_.Address(site, slot, 0) + ")";
      code_.When(Both(slot.valid(), body_.MayAccess(site, slot, 0)),
                 Call("xf_prefetch", address) + ";");
    }
  }
}

// Issues the first pass's loads before anything waits, and asks for the data that comes after them.
void SweepEmitter::StartLoads(const std::vector<Pass>& passes, const std::string& row_block,
                              const Expr& blocks) {
  const SectionFacts& facts = context_.facts;
  const std::vector<int32_t> first = facts.Roots(passes.front());
  for (const Coordinates& place : register_slots_) body_.Prefetch(first, {row_.kept, place});
  if (!schedule_.prefetch) return;
  std::vector<int32_t> roots;
  for (const Pass& pass : passes) std::ranges::copy(facts.Roots(pass), std::back_inserter(roots));
  std::vector<int32_t> needed = facts.Needed(roots);
  Coordinates row = row_.kept;
  if (schedule_.fuse_columns) {
    row = LocateRow(index_.Let(row_block, " + ", index_.Uniform(blocks)), /*may_be_past_end=*/true);
  } else {
    for (int32_t loaded : facts.Needed(first)) std::erase(needed, loaded);
  }
  WarmCache(needed, row, register_slots_);
}

void SweepEmitter::AllocateSharedRows(const std::vector<Pass>& passes) {
  const Expr elements =
      SharedElements(swept_vectors_, schedule_.lanes, schedule_.threads, cluster());
  for (int32_t load : context_.facts.RereadLoads(passes)) {
    const DType dtype = context_.facts.section().body[load].dtype;
    shared_rows_[load] = StrCat("(XF_SHARED ", MemoryTypeName(dtype), "*)(rows + ",
                                context_.resources.Value(dynamic_shared_bytes_, false), ")");
    dynamic_shared_bytes_ = dynamic_shared_bytes_ + elements * ByteSize(dtype);
    body_.KeepInShared(load, shared_rows_[load], /*filled=*/false);
  }
}

Expr SweepEmitter::EmitWholeRows(const std::vector<Pass>& passes, Partials& column_partials) {
  if (schedule_.kind == Kind::kShared) AllocateSharedRows(passes);

  Expr blocks = row_blocks_ * cluster();
  std::string row_block = code_.Let("u32", "block / ", cluster());
  if (schedule_.fuse_columns) {
    PlaceRegisterSlots();
    // Few blocks take many rows each, so that the partials are small beside the data.
    for (int stage : context_.facts.Stages(Stage::Kind::kColumn)) {
      for (int i = 0; i < unroll_ * schedule_.lanes; ++i) {
        column_variables_[stage].push_back(AccumulatorOf(stage).Declare(code_));
      }
    }
    blocks = Min(CeilDiv(row_blocks_, 8), context_.compute_units * schedule_.resident);
    row_block = code_.NewName();
    code_.OpenLoop(StrCat("for (", index_.type(), " ", row_block, " = block; ", row_block, " < ",
                          index_.Uniform(row_blocks_), "; ", row_block,
                          " += ", index_.Uniform(blocks), ")"));
  }

  EnterRows(row_block);
  if (schedule_.kind == Kind::kRegisters) {
    if (!schedule_.fuse_columns) PlaceRegisterSlots();
    if (!passes.empty()) StartLoads(passes, row_block, blocks);
  }
  for (const Pass& pass : passes) {
    StartScans(pass, nullptr, "");
    Publish(body_, team_, RunPass(pass, {"0u", index_.Uniform(swept_vectors_), step()}, ""), row_);
    // Each thread reads back only what it wrote, so no barrier is needed.
    for (int32_t instr : context_.facts.Needed(context_.facts.Roots(pass))) {
      if (shared_rows_.contains(instr)) body_.KeepInShared(instr, shared_rows_[instr], true);
    }
  }
  StoreOncePerRow(body_, team_, context_.facts.Stores(Store::Scope::kRow), row_);

  if (schedule_.fuse_columns) {
    code_.Close();
    column_partials = {.axes = swept_axes_, .count = blocks};
    LeaveColumnPartials(column_partials);
  }
  return blocks;
}

void SweepEmitter::LeaveColumnPartials(Partials& partials) {
  States states = column_variables_;
  for (auto& [stage, lanes] : states) {
    for (State& state : lanes) state = AccumulatorOf(stage).Read(code_, state);
  }
  const Team same_column = team_.Crosswise();
  ReduceAcross(body_, same_column, states);
  for (const auto& [stage, lanes] : states) {
    AllocatePartials(body_, stage, partials);
    for (int slot = 0; slot < unroll_; ++slot) {
      WritePartial(body_, partials, stage, "block", {.swept = register_slots_[slot]},
                   same_column.IsLeader(code_),
                   absl::MakeConstSpan(lanes).subspan(static_cast<size_t>(slot) * schedule_.lanes,
                                                      schedule_.lanes));
    }
  }
}

Expr SweepEmitter::EmitChunks(const Pass& pass, Partials& partials) {
  const bool scans = !pass.scan_totals.empty() || !pass.scans.empty();
  const Expr steps = CeilDiv(swept_vectors_, step());
  const Expr wanted =
      Max(FloorDiv(context_.compute_units * schedule_.resident, Max(row_blocks_, 1)), 1);
  // A pass that leaves no partials can have as many chunks as it likes.
  Expr chunk_steps = kMinChunkSteps;
  if (scans || !pass.reductions.empty()) chunk_steps = Max(CeilDiv(steps, wanted), kMinChunkSteps);
  const Expr chunks = CeilDiv(steps, chunk_steps);

  // Neighbouring blocks take neighbouring memory. But a last pass that only stores goes backwards
  // along all rows at once, so as to start with what the pass before it left in the cache.
  const bool backwards = !scans && pass.reductions.empty() && !partials.arrays.empty();
  const bool chunk_fastest = along_ && !backwards;
  auto [row_block, chunk] =
      index_.DivMod(index_.Let("block"), chunk_fastest ? chunks : row_blocks_);
  if (!chunk_fastest) std::swap(row_block, chunk);
  if (backwards) chunk = index_.Let(index_.Uniform(chunks), " - 1 - ", chunk);
  EnterRows(row_block);

  Range range = {.end = index_.Uniform(swept_vectors_)};
  if (scans || pass.reductions.empty()) {
    const std::string length = index_.Uniform(chunk_steps * step());
    range.begin = index_.Let(chunk, " * ", length);
    range.end = index_.Let(range.end, " - ", range.begin, " < ", length, " ? ", range.end, " : ",
                           range.begin, " + ", length);
    range.stride = step();
  } else {  // The chunks interleave, so that together they move along the row once.
    range.begin = index_.Let(chunk, " * ", step());
    range.stride = chunks * step();
  }
  StartScans(pass, &partials, chunk);
  const States states = RunPass(pass, std::move(range), StrCat("(", chunk, " == 0)"));

  for (const auto& [stage, lanes] : states) {
    partials.axes = kept_axes_;
    partials.count = chunks;
    AllocatePartials(body_, stage, partials);
    WritePartial(body_, partials, stage, chunk, row_, team_.IsLeader(code_), lanes);
  }
  return row_blocks_ * chunks;
}

void SweepEmitter::StartScans(const Pass& pass, const Partials* totals, const std::string& chunk) {
  for (int stage : pass.scans) {
    for (int lane = 0; lane < row_.lanes(); ++lane) {
      scan_carries_[stage].push_back(AccumulatorOf(stage).Declare(code_));
    }
  }
  if (totals != nullptr && !pass.scans.empty()) {
    Update(scan_carries_, MergePartials(body_, team_, *totals, pass.scans, chunk, row_));
  }
}

void SweepEmitter::Update(const States& variables, const States& states) {
  for (const auto& [stage, lanes] : states) {
    for (int lane = 0; lane < lanes.size(); ++lane) {
      AccumulatorOf(stage).Update(code_, variables.at(stage)[lane], lanes[lane]);
    }
  }
}

States SweepEmitter::RunPass(const Pass& pass, Range range, const std::string& does_ends) {
  body_.Hoist(context_.facts.Roots(pass), swept_axes_, row_);
  States states;
  if (!register_slots_.empty()) {
    std::vector<Position> slots;
    for (const Coordinates& place : register_slots_) slots.push_back({row_.kept, place});
    states = RunSlots(pass, slots);
    ReduceAcross(body_, team_, states);
    return states;
  }

  for (const std::vector<int>* stages : {&pass.reductions, &pass.scan_totals}) {
    for (int stage : *stages) {
      for (int lane = 0; lane < row_.lanes(); ++lane) {
        states[stage].push_back(AccumulatorOf(stage).Declare(code_));
      }
    }
  }
  if (!head_.empty()) {
    range.end = index_.Let(Choose(range.end + " < " + whole_vectors_, range.end, whole_vectors_));
  }
  RunLoop(pass, range, states);
  if (!head_.empty()) {
    Coordinates end = RaggedEnd();
    code_.OpenIf(Both(does_ends, std::exchange(end.valid, "")));
    Update(states, RunSlots(pass, {{row_.kept, end}}));
    code_.Close();
  }
  for (auto& [stage, lanes] : states) {
    for (State& state : lanes) state = AccumulatorOf(stage).Read(code_, state);
  }
  ReduceAcross(body_, team_, states);
  return states;
}

void SweepEmitter::RunLoop(const Pass& pass, const Range& range, const States& variables) {
  // A scan has shuffles and barriers inside the loop, so all its threads make the same trips.
  const bool lockstep = !pass.scans.empty();
  const std::string member = team_.Member(code_);
  const std::string first = code_.NewName();
  code_.OpenLoop(StrCat("for (", index_.type(), " ", first, " = ", range.begin,
                        lockstep ? "" : " + " + member, "; ", first, " < ", range.end, "; ", first,
                        " += ", index_.Uniform(range.stride), ")"));
  std::vector<Position> slots;
  for (int step = 0; step < unroll_; ++step) {
    const std::string vector =
        index_.Let(first, lockstep ? " + " + member : "", " + ", step * team_.size());
    const bool inside = step == 0 && !lockstep;
    slots.push_back(Slot(vector, inside ? "" : code_.Let("bool", vector, " < ", range.end)));
  }
  if (schedule_.prefetch) {
    std::vector<Coordinates> next;
    for (int step = 0; step < unroll_; ++step) {
      const std::string vector = index_.Let(first, lockstep ? " + " + member : "", " + ",
                                            index_.Uniform(range.stride + step * team_.size()));
      next.push_back(Slot(vector, code_.Let("bool", vector, " < ", range.end)).swept);
    }
    WarmCache(context_.facts.Needed(context_.facts.Roots(pass)), row_.kept, next);
  }
  Update(variables, RunSlots(pass, slots));
  code_.Close();
}

States SweepEmitter::RunSlots(const Pass& pass, const std::vector<Position>& slots) {
  const std::vector<int32_t> roots = context_.facts.Roots(pass);
  for (const Position& slot : slots) body_.Prefetch(roots, slot);

  std::map<int, std::vector<std::vector<Batch>>> batches;  // By stage and lane of the kept axes.
  for (int number = 0; number < slots.size(); ++number) {
    const Position& slot = slots[number];
    for (int stage : pass.scans) RunScan(stage, slot);
    body_.Compute(roots, slot);
    for (const std::vector<int>* stages : {&pass.reductions, &pass.scan_totals}) {
      for (int stage : *stages) {
        std::vector<std::vector<Batch>>& of_lane = batches[stage];
        of_lane.resize(slot.kept.lanes);
        for (std::vector<Batch>& list : of_lane) list.push_back({.valid = slot.swept.valid});
        for (int lane = 0; lane < slot.lanes(); ++lane) {
          State& operands = of_lane[along_ ? 0 : lane].back().operands.emplace_back();
          for (int32_t operand : context_.facts.section().stages[stage].operands) {
            operands.push_back(At(body_.Value(operand, slot), lane));
          }
        }
      }
    }
    for (int stage : pass.column_stages) AccumulateColumns(stage, number, slot);
    EmitStores(body_, pass.stores, slot);
  }

  States states;
  for (const auto& [stage, of_lane] : batches) {
    for (const std::vector<Batch>& list : of_lane) {
      states[stage].push_back(AccumulatorOf(stage).Gather(code_, list));
    }
  }
  return states;
}

void SweepEmitter::AccumulateColumns(int stage, int slot_number, const Position& slot) {
  const Accumulator accumulator = AccumulatorOf(stage);
  const Lanes values = body_.Value(context_.facts.section().stages[stage].operands[0], slot);
  for (int lane = 0; lane < slot.lanes(); ++lane) {
    accumulator.Update(code_, column_variables_[stage][slot_number * schedule_.lanes + lane],
                       accumulator.Mask(code_, slot.kept.valid, {At(values, lane)}));
  }
}

void SweepEmitter::RunScan(int stage, const Position& slot) {
  const Accumulator accumulator = AccumulatorOf(stage);
  const Lanes values = body_.Value(context_.facts.section().stages[stage].operands[0], slot);
  Lanes results;
  for (int row = 0; row < slot.kept.lanes; ++row) {
    std::vector<State> running = {{At(values, row)}};
    for (int lane = 1; lane < slot.swept.lanes; ++lane) {
      running.push_back(accumulator.Merge(code_, running.back(), {At(values, lane)}));
    }
    const State& carry = scan_carries_[stage][row];
    const Team::Prefix prefix =
        team_.Scan(code_, accumulator, accumulator.Mask(code_, slot.swept.valid, running.back()));
    const State start = accumulator.Merge(code_, accumulator.Read(code_, carry), prefix.before);
    for (const State& state : running) results.push_back(accumulator.Merge(code_, start, state)[0]);
    accumulator.Update(code_, carry, prefix.total);
  }
  body_.DefineResult(stage, 0, slot, results);
}

}  // namespace crossfuse::simt
