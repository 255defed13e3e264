// Rows that are too long for registers, so that a team loops over them.
#include <algorithm>

#include "simt/emit/section.h"
#include "simt/schedule/chooser.h"

namespace crossfuse::simt {
namespace {

// The elements of a row that each block of its team keeps in shared memory.
Expr SharedElements(const Expr& vectors, int lanes, int threads, int team) {
  return CeilDiv(vectors, team) * (threads * lanes);
}

}  // namespace

Streamed Streamed::Choose(const Chooser& chooser, const Layout& layout) {
  const SectionFacts facts(chooser.facts.kernel(), chooser.section, /*online_softmax=*/true);
  const uint64_t swept = chooser.section.inner_axes();
  const bool prefetch = chooser.overrides.prefetch.value_or(false);
  Streamed s = {{layout, chooser.LoopOver(layout, swept, facts.LiveWords(facts.Sweeps())),
                 chooser.ColumnSweep(layout, prefetch), !facts.online_stages().empty()}};
  s.rows.prefetch = prefetch;
  if (!chooser.AlongRows(layout) && facts.Has(Stage::Kind::kScan)) s.rows.team = 1;
  if (chooser.IsRagged(layout) && layout.peeled() &&
      chooser.Vectors(layout, swept) < chooser.machine.long_peeled_vectors) {
    s.rows.team = s.threads = std::min(chooser.machine.ragged_team, s.threads);
  }
  return s;
}

void Streamed::Emit(SectionEmitter& out) const {
  out.AddRows(*this, [&](BodyEmitter& body) {
    SweepEmitter(body, body.section.parallel_axes(), rows).EmitWholeRows();
  });
}

std::optional<Shared> Shared::Choose(const Chooser& chooser, const Streamed& streamed) {
  const MachineModel& machine = chooser.machine;
  const Overrides& overrides = chooser.overrides;
  if ((!overrides.loop.empty() && overrides.loop != kName) || !chooser.AlongRows(streamed) ||
      streamed.rows.team != streamed.threads || !chooser.IsKnown(chooser.section.inner_axes())) {
    return std::nullopt;
  }
  const SectionFacts facts(chooser.facts.kernel(), chooser.section, streamed.online_softmax);
  int column_bytes = 0;
  for (int32_t load : facts.RereadLoads())
    column_bytes += ByteSize(facts.section().body[load].dtype);
  const uint64_t swept = chooser.section.inner_axes();

  Shared s = {streamed};
  if (!overrides.threads && chooser.Count(swept) * column_bytes > machine.small_block_row_bytes) {
    s.rows.team = s.threads = machine.max_team;
  }
  const auto block_bytes = [&] {
    const int64_t vectors = chooser.Vectors(s, swept);
    return SharedElements(vectors, s.lanes, s.threads, s.rows.team).constant() * column_bytes;
  };
  // The row is spread over a cluster, where there are such, until blocks can overlap on a unit.
  const int max_team = s.threads * (facts.Has(Stage::Kind::kScan) ? 1 : machine.max_cluster);
  while (s.rows.team < max_team && block_bytes() > machine.overlapped_row_bytes) s.rows.team *= 2;
  if (column_bytes == 0 || block_bytes() > machine.row_bytes) return std::nullopt;
  // If they still cannot, they have too few loads in flight.
  s.rows.prefetch = overrides.prefetch.value_or(block_bytes() > machine.overlapped_row_bytes);
  s.columns.prefetch = s.rows.prefetch && facts.Has(Stage::Kind::kColumn);
  return s;
}

bool Shared::Fits(const SectionFacts& facts) const {
  return Rows::Fits(facts, facts.Has(Stage::Kind::kScan) ? 1 : 16) && rows.team >= threads &&
         axis >= facts.section().parallel;
}

void Shared::Emit(SectionEmitter& out) const {
  out.AddRows(*this, [&](BodyEmitter& body) {
    const Expr vectors = body.VectorCount(body.section.inner_axes(), lanes);
    for (int32_t load : body.facts.RereadLoads()) {
      body.shared_rows[load] = {body.code.AllocateRow(
          body.section.body[load].dtype, SharedElements(vectors, lanes, threads, rows.team))};
    }
    SweepEmitter(body, body.section.parallel_axes(), rows).EmitWholeRows();
  });
}

std::optional<Split> Split::Choose(const Chooser& chooser, const Streamed& streamed, int cluster) {
  const SweepSchedule& rows = streamed.rows;
  const int64_t row_vectors = chooser.Vectors(streamed, chooser.section.parallel_axes());
  const int64_t blocks = DivideUp(row_vectors, streamed.threads / rows.team) * cluster;
  const int64_t steps =
      chooser.Vectors(streamed, chooser.section.inner_axes()) / (rows.team * rows.unroll);
  const absl::string_view loop = chooser.overrides.loop;
  const bool wanted = loop.empty() ? blocks < chooser.machine.min_blocks : loop == kName;
  if (!wanted || steps < chooser.machine.min_split_steps) return std::nullopt;
  Split s = {streamed};
  s.rows.resident = chooser.overrides.resident.value_or(s.rows.resident);
  return s;
}

void Split::Emit(SectionEmitter& out) const {
  const SectionFacts& facts = out.facts;
  out.SaveResults();
  size_t unfinished = facts.Stages(Stage::Kind::kRow).size();
  if (unfinished == 0) out.AddMap(Store::Scope::kRow);
  Partials partials;
  for (const Sweep& sweep : facts.Sweeps({.split_rows = true, .column_stages = false})) {
    out.AddPart([&](BodyEmitter& body) {
      SweepEmitter(body, body.section.parallel_axes(), rows).EmitChunks(sweep, partials);
    });
    if (!sweep.row_stages.empty()) {
      unfinished -= sweep.row_stages.size();
      out.AddFinish(partials, sweep.row_stages,
                    unfinished == 0 ? facts.Stores(Store::Scope::kRow) : std::vector<int>());
    }
    out.NextStep();
  }
  out.AddColumns(columns);
}

}  // namespace crossfuse::simt
