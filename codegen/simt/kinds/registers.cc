// Rows that a team holds in its registers.
#include <algorithm>

#include "simt/emit/section.h"
#include "simt/schedule/chooser.h"

namespace crossfuse::simt {
namespace {

class RegisterEmitter : SweepEmitter {
 public:
  RegisterEmitter(BodyEmitter& body, const Registers& schedule)
      : SweepEmitter(body, body.section.parallel_axes(), schedule.rows),
        sweeps_(facts_.Sweeps({.column_stages = schedule.fuse_columns})) {}

  void EmitRows() {
    code_.blocks = row_blocks_;
    EnterRow(code_.block);
    PlaceVectors();
    IssueFirstLoads();
    if (schedule_.prefetch && !sweeps_.empty()) {
      std::vector<int32_t> later = AllNeeded();
      for (int32_t instr : facts_.Needed(sweeps_.front())) std::erase(later, instr);
      Prefetch(later, row_.kept, vectors_);
    }
    RunSweeps();
  }

  // Few blocks take many rows each, so that the partials are small beside the data.
  Partials EmitRowsAndColumns() {
    constexpr int kMinRowsOfBlock = 8;
    code_.blocks = Min(CeilDiv(row_blocks_, kMinRowsOfBlock),
                       code_.resources.device.compute_units * schedule_.resident);
    PlaceVectors();
    columns_ = Declare(facts_.Stages(Stage::Kind::kColumn), schedule_.unroll * layout_.lanes);
    const Value end = code_.Uniform(row_blocks_), blocks = code_.Uniform(code_.blocks);
    code_.For(code_.AsIndex(code_.block), end, blocks, [&](const Value& row_block) {
      EnterRow(row_block);
      for (Position& vector : vectors_) vector.kept = row_.kept;
      IssueFirstLoads();
      if (schedule_.prefetch) {
        const Place next = LocateRow(code_.Let(row_block + blocks), /*may_be_past_end=*/true);
        Prefetch(AllNeeded(), next, vectors_);
      }
      RunSweeps();
    });

    States states = Read(columns_);
    const Team same_column = team_.Crosswise();
    same_column.Reduce(states);
    Partials partials = {swept_axes_, code_.blocks};
    for (const auto& [stage, lanes] : states) {
      AllocatePartials(stage, partials);
      for (size_t i = 0; i < vectors_.size(); ++i) {
        WritePartial(partials, stage, code_.block, {.swept = vectors_[i].swept},
                     same_column.IsLeader(),
                     absl::MakeConstSpan(lanes).subspan(i * layout_.lanes, layout_.lanes));
      }
    }
    return partials;
  }

 private:
  void PlaceVectors() {
    for (int first = 0; first < step(); first += team_.size()) {
      const Value vector = code_.LetIndex(team_.Member() + first);
      const Expr covered = Max(swept_vectors_, first + team_.size());
      vectors_.push_back(VectorAt(vector, layout_.peeled()
                                              ? code_.Let(vector < whole_vectors_)
                                              : code_.Below(vector, swept_vectors_, covered)));
    }
    if (layout_.peeled()) vectors_.push_back(RaggedEnd());
  }

  // These go before anything that waits.
  void IssueFirstLoads() {
    if (sweeps_.empty()) return;
    const std::vector<int32_t> inputs = SweepInputs(body_.section, sweeps_.front());
    for (const Position& vector : vectors_) body_.IssueLoads(inputs, vector);
  }

  std::vector<int32_t> AllNeeded() const {
    std::vector<int32_t> inputs;
    for (const Sweep& sweep : sweeps_) {
      std::ranges::copy(SweepInputs(body_.section, sweep), std::back_inserter(inputs));
    }
    return Slice(body_.section, inputs);
  }

  void RunSweeps() {
    for (const Sweep& sweep : sweeps_) {
      BeginSweep(sweep);
      States states = Run(sweep, vectors_, [&](int vector) {
        for (int stage : sweep.column_stages) AccumulateColumns(stage, vector);
      });
      team_.Reduce(states);
      Publish(states);
    }
    StoreOncePerRow(facts_.Stores(Store::Scope::kRow));
  }

  void AccumulateColumns(int stage, int vector) {
    const Accumulator accumulator = body_.AccumulatorOf(stage);
    const Lanes values = body_.Get(body_.section.stages[stage].operands[0], vectors_[vector]);
    for (int lane = 0; lane < layout_.lanes; ++lane) {
      accumulator.Update(columns_[stage][vector * layout_.lanes + lane],
                         accumulator.Mask(row_.kept.valid, {At(values, lane)}));
    }
  }

  const std::vector<Sweep> sweeps_;
  std::vector<Position> vectors_;  // Those that the thread holds.
  States columns_;                 // Variables, for each lane of each of those.
};

}  // namespace

std::optional<Registers> Registers::Choose(const Chooser& chooser, const Layout& layout,
                                           bool fuse_columns) {
  const auto& [facts, machine, overrides] =
      std::tie(chooser.facts, chooser.machine, chooser.overrides);
  if (!overrides.loop.empty() || (!fuse_columns && chooser.IsRagged(layout))) return std::nullopt;
  if (!chooser.IsKnown(chooser.section.inner_axes())) return std::nullopt;
  const std::vector<Sweep> sweeps = facts.Sweeps({.column_stages = fuse_columns});
  const int words = facts.LiveWords(sweeps);
  const bool rereads = sweeps.size() > 1 || fuse_columns, along = chooser.AlongRows(layout);
  int low = 1, high = layout.threads;
  if (along) {
    low = layout.peeled() ? machine.line_threads : chooser.LineThreads(layout);
    if (rereads) high = std::max(high, machine.max_team);
  } else {
    high = facts.Has(Stage::Kind::kScan) ? 1 : layout.threads / chooser.LineThreads(layout);
  }
  const int64_t vectors = chooser.Vectors(layout, chooser.section.inner_axes());
  const int preferred =
      overrides.unroll.value_or(chooser.Unroll(layout, words, machine.register_unroll));
  const int team = PowerOfTwo(DivideUp(vectors, preferred), low, high);
  int64_t unroll = DivideUp(vectors, team);
  if (!chooser.section.columns().is_constant()) unroll = PowerOfTwo(unroll, preferred, 1 << 20);
  // A longer row is better off in shared memory, which column stages and strided rows cannot use.
  const bool spacious = overrides.unroll || fuse_columns || (rereads && !along);
  const int budget = spacious ? machine.max_words : machine.preferred_words;
  if (unroll > chooser.MaxUnroll(layout, words, budget)) return std::nullopt;
  if (fuse_columns && unroll * layout.lanes * words > budget) return std::nullopt;

  Registers s = {{layout, {team, static_cast<int>(unroll)}}, fuse_columns};
  s.threads = std::max(team, layout.threads);
  // With more vectors a thread has enough in flight, and asking for more evicts them from L2.
  s.rows.prefetch = overrides.prefetch.value_or(fuse_columns && unroll == 1);
  if (fuse_columns) {
    s.rows.resident = overrides.resident.value_or(kBusyThreads / s.threads);
  } else {
    s.columns = chooser.ColumnSweep(layout, s.rows.prefetch);
  }
  return s;
}

void Registers::VisitFields(FieldVisitor visit) {
  Rows::VisitFields(visit);
  visit("fuse_columns", &fuse_columns);
}

bool Registers::Fits(const SectionFacts& facts) const {
  return Rows::Fits(facts) &&
         (!fuse_columns || (facts.Has(Stage::Kind::kColumn) && axis >= facts.section().parallel));
}

void Registers::Emit(SectionEmitter& out) const {
  if (!fuse_columns) {
    return out.AddRows(*this, [&](BodyEmitter& body) { RegisterEmitter(body, *this).EmitRows(); });
  }
  Partials partials;
  out.AddPart(
      [&](BodyEmitter& body) { partials = RegisterEmitter(body, *this).EmitRowsAndColumns(); });
  out.AddFinish(partials, out.facts.Stages(Stage::Kind::kColumn),
                out.facts.Stores(Store::Scope::kColumn));
}

}  // namespace crossfuse::simt
