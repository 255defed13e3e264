// A task is a block of queries in one matrix of the batch, and one part of the keys. Blocks, parts
// and segments follow from the sizes and the data alone, so no result depends on the threads.
#include "runtime/attention.h"

#include <algorithm>
#include <utility>

#include "runtime/attention_task.h"
#include "runtime/shares.h"

namespace crossfuse::cpu {
namespace {

int64_t Reserve(int64_t& end, int64_t bytes) {
  return std::exchange(end, end + (bytes + 63) / 64 * 64);
}

}  // namespace

int64_t PrepareAttention(const LaunchTable& table, absl::Span<const int64_t> symbols,
                         std::vector<int64_t>& record, PreparedContractions& products) {
  const auto value = [&](uint32_t expr) { return Evaluate(table.expr_list[expr], symbols); };
  const int64_t first_free = products.needs.scratch_bytes;
  std::vector<SizedAttention> all;
  for (const auto& t : table.attentions) {
    SizedAttention s{.batch = value(t->batch),
                     .queries = value(t->queries),
                     .keys = value(t->keys),
                     .segment = std::max<int64_t>(value(t->segment), 1),
                     .parts = std::max<int64_t>(value(t->parts), 1),
                     .sharing = std::max<int64_t>(value(t->sharing), 1),
                     .pieces_at = products.pieces_at};
    s.blocks = (s.queries + t->block - 1) / t->block;
    int64_t ends[] = {first_free, 0, 0};  // Of each home.
    std::vector<SizedTile> tiles;
    for (const table::Tile& tile : t->tiles) {
      tiles.push_back({Reserve(ends[tile.home()], value(tile.bytes())), value(tile.bytes()),
                       value(tile.query_stride()), value(tile.key_stride())});
    }
    s.tiles_at = Append(record, tiles);
    s.state_bytes = ends[table::Home_Segment];
    s.states_at = Reserve(ends[table::Home_Scratch], 2 * s.state_bytes);
    products.needs.scratch_bytes =
        std::max(products.needs.scratch_bytes, ends[table::Home_Scratch]);
    if (s.parts > 1) {
      s.parts_at = Reserve(products.workspace_bytes, s.batch * s.blocks * s.parts * s.state_bytes);
      products.needs.tallies = std::max(products.needs.tallies, s.batch * s.blocks);
    }
    int64_t work = s.batch * s.queries * s.keys;
    const auto* sized = reinterpret_cast<const SizedProduct*>(record.data() + products.place);
    for (const auto* links : {&t->scores, &t->sums}) {
      for (const table::Link& link : *links) work += sized[link.contraction()].work;
    }
    s.threaded = work >= table.threaded_work;
    if (s.threaded) products.needs.threads = Threads::kShared;
    all.push_back(s);
  }
  return Append(record, all);
}

void RunAttention(Run& run, int64_t place, int64_t products_place) {
  const SizedProduct* products = run.At<SizedProduct>(products_place);
  const SizedAttention* sized = run.At<SizedAttention>(place);
  for (const auto& t : run.code.table.attentions) {
    const SizedAttention& s = *sized++;
    const int64_t threads = s.threaded ? run.thread_count() : 1;
    ShareTasks(run, s.batch * s.blocks * s.parts, threads, [&](Task& task, TaskSource next) {
      AttentionWorker worker(run, *t, s, products, task);
      while (const std::optional<int64_t> number = next()) {
        const int64_t block = *number / s.parts, part = *number % s.parts;
        char* const states = s.parts > 1
                                 ? task.workspace + s.parts_at + block * s.parts * s.state_bytes
                                 : task.scratch + s.states_at;
        worker.Start(block);
        worker.Attend(part, states + part * s.state_bytes);
        // Whoever ends a block's last part merges them all, in order.
        if (s.parts > 1 && !run.outcome.IsLast(block, s.parts)) continue;
        for (int64_t i = 1; i < s.parts; ++i) worker.Merge(states, states + i * s.state_bytes);
        worker.Finish(states);
      }
    });
  }
}

Streams FirstAttentionStreams(Run& run, int64_t place, int64_t products_place) {
  const table::AttentionT& t = *run.code.table.attentions[0];
  const SizedAttention& s = *run.At<SizedAttention>(place);
  const Range own = run.member->OwnShare(s.batch * s.blocks * s.parts);
  if (!s.threaded || own.size() == 0 || t.scores.empty()) return {};
  const int product = static_cast<int>(t.scores[0].contraction());
  return FirstStreams(run, run.At<SizedProduct>(products_place)[product],
                      {.contraction = product,
                       .batch = own.begin / s.parts / s.blocks,
                       .m = s.KeysOf(own.begin % s.parts)});
}

}  // namespace crossfuse::cpu
