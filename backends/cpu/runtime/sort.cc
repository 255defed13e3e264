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

bool IsThreaded(const LaunchTable& table, const SizedSort& s) {
  return s.rows * s.columns >= table.threaded_work / kWorkPerKey;
}

// Each part of the split has a Task.
void SortRows(Run& run, const table::SortT& t, const SizedSort& s, char* memory, int64_t number,
              const Split& split, Task* const* tasks) {
  const Range rows = {number * s.block, std::min((number + 1) * s.block, s.rows)};
  const int64_t row_bytes = s.columns * (t.wide ? 8 : 4);
  const xf_pointer temporaries[] = {{memory, -rows.begin * row_bytes},
                                    {memory, s.ranked_at - rows.begin * s.count * 4}};
  const auto map = [&](uint32_t piece, const SizedPiece& sized, int64_t length) {
    split.run(length, [&](int part, int64_t begin, int64_t end) {
      RunPiece(run, piece, sized, {Range(), rows, Range{begin, end}, Range()}, temporaries,
               *tasks[part], t.section, number * s.columns + begin);
    });
  };
  map(t.keys, s.keys, s.columns);
  for (int64_t row = 0; row < rows.size(); ++row) {
    auto* const ranked = reinterpret_cast<int32_t*>(memory + s.ranked_at) + row * s.count;
    const auto sort = [&]<typename Key>(const Key* keys) {
      SortRow(absl::MakeConstSpan(keys + row * s.columns, s.columns), s.first,
              absl::MakeSpan(ranked, s.count), memory + s.spare_at, split);
    };
    t.wide ? sort(reinterpret_cast<int64_t*>(memory)) : sort(reinterpret_cast<int32_t*>(memory));
  }
  map(t.epilogue, s.epilogue, s.count);
}

// Long rows that are too few for the threads are taken one by one, by all.
void SortTogether(Run& run, const table::SortT& t, const SizedSort& s, int threads) {
  if (Task own; !run.Start(own)) return;  // So this thread at least can do every part.
  std::vector<Task*> tasks(threads);
  const auto share = [&](int64_t length, Split::Work work) {
    ShareTasks(run, threads, threads, [&](Task& task, TaskSource next) {
      while (const std::optional<int64_t> part = next()) {
        tasks[*part] = &task;
        work(static_cast<int>(*part), length * *part / threads, length * (*part + 1) / threads);
      }
    });
  };
  for (int64_t row = 0; row < s.rows; ++row) {
    SortRows(run, t, s, run.workspace() + s.at, row, {threads, share}, tasks.data());
  }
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
    products.needs.scratch_bytes =
        std::max(products.needs.scratch_bytes, s.at + (s.slots > 0 ? 0 : s.bytes));
    if (s.slots > 0) s.at = InLines(products.workspace_bytes);
    if (s.slots > 0) products.workspace_bytes = s.at + s.slots * s.bytes;
    // Where rows take turns in the workspace, their threads are counted too.
    if (IsThreaded(table, s)) {
      products.needs.threads =
          std::max(products.needs.threads, s.slots > 0 ? Threads::kLed : Threads::kShared);
    }
    all.push_back(s);
  }
  return Append(record, all);
}

void RunSorts(Run& run, int64_t place) {
  const SizedSort* sized = run.At<SizedSort>(place);
  for (const auto& t : run.code.table.sorts) {
    const SizedSort& s = *sized++;
    const int64_t threads = IsThreaded(run.code.table, s) ? run.thread_count() : 1;
    if (s.slots > 0 && s.rows < threads) {
      SortTogether(run, *t, s, static_cast<int>(threads));
      continue;
    }
    std::atomic<int64_t> started = 0;
    ShareTasks(
        run, (s.rows + s.block - 1) / s.block, s.slots > 0 ? std::min(threads, s.slots) : threads,
        [&](Task& task, TaskSource next) {
          char* const home = s.slots > 0 ? task.workspace + started++ * s.bytes : task.scratch;
          while (const std::optional<int64_t> number = next()) {
            SortRows(run, *t, s, home + s.at, *number, Split::Alone(), std::array{&task}.data());
          }
        });
  }
}

}  // namespace crossfuse::cpu
