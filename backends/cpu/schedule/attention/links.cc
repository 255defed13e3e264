#include "schedule/attention/links.h"

#include <algorithm>

#include "crossfuse/internal/grid.h"

namespace crossfuse::cpu {
namespace {

class LinkDecomposer : DotDecomposer {
 public:
  LinkDecomposer(ChainBuilder& c, const Contraction& product, const ContractionSchedule& s)
      : DotDecomposer(c.machine, c.kernel, product, s,
                      RoundUp(s.dot_form ? kKeysOfFewQueries : kChunkRows, s.rows), c.out),
        chain_(c) {
    tiles_ = c.TileBuffers();
    cold_ = c.schedule.few;
  }

  table::Link Run(int tile, bool queries_are_m) {
    const ChainBuilder::Tile& sums = chain_.tiles[tile];
    sums_m_ = queries_are_m ? sums.query_stride : sums.stride;
    sums_n_ = queries_are_m ? sums.stride : sums.query_stride;
    ranged_rows_ = sums.span == ChainBuilder::Span::kKeys || (queries_are_m && m_ != s_.rows);
    table::ContractionT& t = DescribeProduct(chain_.number);
    t.link = true;
    t.parts = out_.Add(1);
    t.task_rows = chunk_;
    return {static_cast<uint32_t>(out_.table.contractions.size() - 1), static_cast<uint32_t>(tile),
            queries_are_m};
  }

 private:
  const ChainBuilder& chain_;
};

// As many accumulators as there are, in a tile no wider than `columns`.
ContractionSchedule OuterTile(const ChainBuilder& c, int most_rows, int64_t columns) {
  const int registers = c.machine.target.registers() - 1 - !c.machine.target.has_fma();
  int vectors = static_cast<int>(std::clamp<int64_t>(columns / c.lanes, 1, 4));
  while (vectors > 1 && (std::min(most_rows, 5) + 1) * vectors > registers) --vectors;
  const int rows = std::min({c.machine.accumulators / vectors, registers / vectors - 1, most_rows});
  return {.rows = rows, .columns = vectors * c.lanes};
}

}  // namespace

void AddScoreLink(ChainBuilder& c, const Chain::Dot& dot, int scores) {
  const Axes depth = ListAxes(c.section.stages[dot.stage].axes);
  Roles roles{&c.section,
              c.chain.batch,
              c.chain.keys,
              c.chain.queries,
              {{dot.stage, depth, {dot.of_keys}, {dot.of_queries}}}};
  DescribeOperands(roles);
  const int queries = c.schedule.queries;
  ContractionSchedule s = OuterTile(c, kMostTileRows, queries);
  if (c.schedule.few) {
    const int rows = std::clamp(c.machine.accumulators / queries, 1, 4);
    s = {.dot_form = true, .rows = rows, .columns = queries};
  }
  s.depth =
      RoundUp(static_cast<int>(std::clamp<int64_t>(c.Count(depth).max(), 1, kDeepestScore)), 64);
  s.width = RoundUp(queries, s.columns);
  s.pack_b = true;
  s.pack_a = roles.dots[0].a.IsPagesApart() && s.rows > c.machine.crowded_rows;
  c.table.scores.push_back(
      LinkDecomposer(c, Contraction(c.machine.target, std::move(roles), s), s).Run(scores, false));
}

void AddSumLink(ChainBuilder& c, const Chain::Dot& dot, int weights, int sums) {
  const bool few = c.schedule.few;
  Roles roles{&c.section,
              c.chain.batch,
              c.chain.features,
              c.chain.queries,
              {{dot.stage,
                c.chain.keys,
                {c.b.Cast(dot.of_keys, c.chain.dtype)},
                {.value = c.Load(weights), .padded = true}}}};
  if (few) {
    std::swap(roles.m, roles.n);
    std::swap(roles.dots[0].a, roles.dots[0].b);
  }
  DescribeOperands(roles);
  const int64_t columns =
      few ? RoundUp(c.Count(c.chain.features), c.lanes).max() : c.schedule.queries;
  ContractionSchedule s = OuterTile(c, few ? c.schedule.queries : kMostTileRows, columns);
  const Operand& a = roles.dots[0].a;
  s.pack_a = !few && a.strides && IsWholePages(a.strides->step, c.chain.dtype) &&
             s.rows > c.machine.crowded_rows;
  s.depth = few ? kSummedKeysOfFewQueries : kSummedKeys;
  s.width = RoundUp(static_cast<int>(std::clamp<int64_t>(columns, 1, kDeepestScore)), s.columns);
  c.table.sums.push_back(
      LinkDecomposer(c, Contraction(c.machine.target, std::move(roles), s), s).Run(sums, few));
}

}  // namespace crossfuse::cpu
