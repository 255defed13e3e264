#include "runtime/sort.h"

#include <algorithm>
#include <utility>

#include "runtime/pieces.h"
#include "runtime/shares.h"
#include "runtime/sort_row.h"

namespace crossfuse::cpu {
namespace {

constexpr int64_t kKeysInTask = 4096;
constexpr int64_t kWorkPerKey = 16;
// A thread keeps its scratch memory for good, so longer rows lie in the workspace, a few at a time.
constexpr int64_t kMostScratchBytes = 4 << 20, kMostLongRows = 16;

struct SizedSort {
  int64_t rows, columns, first, count;
  int64_t block;                // The rows in a task.
  int64_t ranked_at, spare_at;  // In a thread's memory, which starts with the keys.
  int64_t bytes, at;            // Of that memory.
  int64_t slots;                // If not 0, it lies in the workspace, for so many threads.
  SizedPiece keys, epilogue;
};

int64_t InLines(int64_t bytes) { return (bytes + 63) / 64 * 64; }

void SortRows(Run& run, const table::SortT& t, const SizedSort& s, char* memory, Task& task,
              int64_t number) {
  const Range rows = {number * s.block, std::min((number + 1) * s.block, s.rows)};
  const int64_t row_bytes = s.columns * (t.wide ? 8 : 4);
  const xf_pointer temporaries[] = {{memory, -rows.begin * row_bytes},
                                    {memory, s.ranked_at - rows.begin * s.count * 4}};
  const auto& pieces = run.code.table.pieces;
  RunPiece(run, *pieces[t.keys], s.keys, {Range(), rows, Range{0, s.columns}, Range()}, temporaries,
           task, t.section, number);
  for (int64_t row = 0; row < rows.size(); ++row) {
    const absl::Span<int32_t> ranked(
        reinterpret_cast<int32_t*>(memory + s.ranked_at) + row * s.count, s.count);
    char* const keys = memory + row * row_bytes;
    if (t.wide) {
      SortRow<int64_t>({reinterpret_cast<int64_t*>(keys), static_cast<size_t>(s.columns)}, s.first,
                       ranked, memory + s.spare_at);
    } else {
      SortRow<int32_t>({reinterpret_cast<int32_t*>(keys), static_cast<size_t>(s.columns)}, s.first,
                       ranked, memory + s.spare_at);
    }
  }
  RunPiece(run, *pieces[t.epilogue], s.epilogue, {Range(), rows, Range{0, s.count}, Range()},
           temporaries, task, t.section, number);
}

}  // namespace

int64_t PrepareSorts(const LaunchTable& table, absl::Span<const int64_t> symbols,
                     std::vector<int64_t>& record, PreparedContractions& products) {
  const auto value = [&](uint32_t expr) { return Evaluate(table.expr_list[expr], symbols); };
  std::vector<SizedSort> all;
  for (const auto& t : table.sorts) {
    SizedSort s{value(t->rows), value(t->columns), value(t->first), value(t->count)};
    if (s.count == 0) s.rows = 0;
    const int key_bytes = t->wide ? 8 : 4;
    s.block = std::max<int64_t>(kKeysInTask / std::max<int64_t>(s.columns, 1), 1);
    s.ranked_at = InLines(s.block * s.columns * key_bytes);
    s.spare_at = s.ranked_at + InLines(s.block * s.count * 4);
    s.bytes = s.spare_at + InLines(SpareBytes(s.columns, s.first + s.count, key_bytes));
    s.keys = PreparePiece(table, *table.pieces[t->keys], symbols, record, s.at);
    s.epilogue = PreparePiece(table, *table.pieces[t->epilogue], symbols, record, s.at);
    if (s.bytes > kMostScratchBytes) s.slots = std::clamp<int64_t>(s.rows, 1, kMostLongRows);
    products.scratch_bytes = std::max(products.scratch_bytes, s.at + (s.slots > 0 ? 0 : s.bytes));
    if (s.slots > 0) s.at = InLines(products.workspace_bytes);
    if (s.slots > 0) products.workspace_bytes = s.at + s.slots * s.bytes;
    all.push_back(s);
  }
  return Append(record, all);
}

void RunSorts(Run& run, int64_t place) {
  const SizedSort* sized = run.At<SizedSort>(place);
  for (const auto& t : run.code.table.sorts) {
    const SizedSort& s = *sized++;
    const bool is_small = s.rows * s.columns < run.code.table.threaded_work / kWorkPerKey;
    const int64_t threads = is_small ? 1 : run.host.thread_count();
    std::atomic<int64_t> started = 0;
    ShareTasks(
        run, (s.rows + s.block - 1) / s.block, s.slots > 0 ? std::min(threads, s.slots) : threads,
        [&](Task& task, TaskSource next) {
          char* const home = s.slots > 0 ? task.workspace + started++ * s.bytes : task.scratch;
          while (const std::optional<int64_t> number = next()) {
            SortRows(run, *t, s, home + s.at, task, *number);
          }
        });
  }
}

}  // namespace crossfuse::cpu
