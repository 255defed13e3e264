//   find the range of keys that this block of queries needs
//   for each segment of that range:
//     scores = keys x queries, for each such dot; the queries are packed once
//     run the sweeps, which leave the weights
//     sums += values x weights, or for a softmax, merge this segment's state into the total
//   run the epilogue
#include "runtime/attention_task.h"

#include <algorithm>
#include <cstring>
#include <limits>

namespace crossfuse::cpu {
namespace {

// Where no other block shares it, the look at fewer masked keys takes longer than their terms.
constexpr int64_t kFewestCheckedKeys = 64;

int64_t RoundUp(int64_t keys) { return (keys + kKeyUnit - 1) / kKeyUnit * kKeyUnit; }

}  // namespace

Range SizedAttention::KeysOf(int64_t part) const {
  const auto border = [&](int64_t i) {
    return i == parts ? keys : keys / parts * i / kKeyUnit * kKeyUnit;
  };
  return {border(part), border(part + 1)};
}

AttentionWorker::AttentionWorker(Run& run, const table::AttentionT& table,
                                 const SizedAttention& sized, const SizedProduct* products,
                                 Task& task)
    : run_(run),
      t_(table),
      s_(sized),
      products_(products),
      task_(task),
      temporaries_(kFirstTile + table.tiles.size()) {}

// Later queries have more keys under a causal mask, so they go first.
void AttentionWorker::Start(int64_t number) {
  number_ = number;
  batch_ = number / s_.blocks;
  const int64_t first = (s_.blocks - 1 - number % s_.blocks) * t_.block;
  queries_ = {first, std::min(first + t_.block, s_.queries)};
}

void AttentionWorker::Place(char* segment, char* total, int64_t first_key) {
  const SizedTile* sized = run_.At<SizedTile>(s_.tiles_at);
  char* const homes[] = {task_.scratch, segment, total};
  for (size_t i = 0; i < t_.tiles.size(); ++i) {
    temporaries_[kFirstTile + i] = {
        homes[t_.tiles[i].home()] + sized[i].at,
        -queries_.begin * sized[i].query_stride - first_key * sized[i].key_stride};
  }
}

void AttentionWorker::Call(int piece, Range keys) {
  RunPiece(run_, piece, run_.At<SizedPiece>(s_.pieces_at)[piece],
           {Range{batch_, batch_ + 1}, queries_, keys, Range{}}, temporaries_.data(), task_,
           t_.section, number_);
}

void AttentionWorker::Multiply(const table::Link& link, Range keys, bool sums, bool first) {
  const SizedProduct& product = products_[link.contraction()];
  ProductTile tile{.contraction = static_cast<int>(link.contraction()), .batch = batch_};
  tile.m = sums ? Range{0, product.m} : keys;
  tile.n = queries_;
  RunLink(run_, product, tile,
          {.k = sums ? keys : Range{0, run_.At<SizedDot>(product.dots_at)->k},
           .temporaries = temporaries_,
           .sums = kFirstTile + link.tile(),
           .accumulate = sums && !first && t_.merge.empty(),
           .has_b = !sums && !first},
          number_, task_);
}

// The least range that holds those of all queries, which the piece leaves in two tiles.
Range AttentionWorker::Hull(int piece, Range keys) {
  Call(piece, keys);
  const auto tile = [&](int which) {
    return absl::MakeConstSpan(
        static_cast<const int64_t*>(temporaries_[kFirstTile + t_.begins + which].base),
        queries_.size());
  };
  const int64_t begin =
      std::clamp(std::ranges::min(tile(0)) / kKeyUnit * kKeyUnit, keys.begin, keys.end);
  return {begin, std::clamp(RoundUp(std::ranges::max(tile(1))), begin, keys.end)};
}

bool AttentionWorker::IsModerate(Range keys) {
  xf_pointer& verdict = temporaries_[kFirstTile + t_.begins];
  const int64_t offset = std::exchange(verdict.offset, 0);
  const bool all = keys.size() == 0 || std::ranges::all_of(t_.checks, [&](int piece) {
                     Call(piece, keys);
                     return *static_cast<const int64_t*>(verdict.base) != 0;
                   });
  verdict.offset = offset;
  return all;
}

// A masked term still makes a NaN of its row if its value is one, so it is skipped only after a
// look at the operands. That is cheap beside multiplying them, and other blocks share it.
Range AttentionWorker::FindKeys(Range keys) {
  if (t_.bounds >= 0) keys = Hull(t_.bounds, keys);
  if (t_.scan < 0 || keys.size() <= kKeyUnit || keys.end >= std::numeric_limits<int32_t>::max()) {
    return keys;
  }
  hulls_.resize(s_.parts == 1 ? s_.blocks : 1);
  Known& known = hulls_[s_.parts == 1 ? number_ % s_.blocks : 0];
  if (s_.parts > 1 || known.mask != batch_ / s_.sharing) {
    known = {batch_ / s_.sharing, Hull(t_.scan, keys)};
  }
  Range live = known.keys;
  if (live.size() == 0) live = {keys.begin, keys.begin + kKeyUnit};
  if (live.size() == keys.size()) return keys;
  if (s_.blocks == 1) {
    if (keys.size() - live.size() < kFewestCheckedKeys) return keys;
    return IsModerate({keys.begin, live.begin}) && IsModerate({live.end, keys.end}) ? live : keys;
  }
  if (std::exchange(checked_batch_, batch_) != batch_) moderate_ = IsModerate({0, s_.keys});
  return moderate_ ? live : keys;
}

void AttentionWorker::Attend(int64_t part, char* state) {
  char* const later = task_.scratch + s_.states_at + s_.state_bytes;
  Place(state, state, 0);
  const Range keys = FindKeys(s_.KeysOf(part));
  // Segments of about equal length. With no keys, there is still one.
  const int64_t count = std::max<int64_t>((keys.size() + s_.segment - 1) / s_.segment, 1);
  const int64_t length = RoundUp((keys.size() + count - 1) / count);
  if (queries_.size() < t_.block) {
    // Whatever lay beyond the last query could be slow to multiply.
    for (const SizedTile& tile : absl::MakeSpan(run_.At<SizedTile>(s_.tiles_at), t_.tiles.size())) {
      if (tile.key_stride <= tile.query_stride) continue;
      std::memset(task_.scratch + tile.at, 0, std::min(length * tile.key_stride, tile.bytes));
    }
  }
  for (int64_t from = keys.begin; from == keys.begin || from < keys.end;
       from += std::max<int64_t>(length, 1)) {
    const Range segment = {from, std::min(from + length, keys.end)};
    const bool first = from == keys.begin;
    Place(first ? state : later, state, from);
    for (const table::Link& link : t_.scores) Multiply(link, segment, /*sums=*/false, first);
    for (int piece : t_.sweeps) Call(piece, segment);
    for (const table::Link& link : t_.sums) Multiply(link, segment, /*sums=*/true, first);
    if (!first) Merge(state, later);
  }
}

void AttentionWorker::Merge(char* state, char* later) {
  Place(later, state, 0);
  for (int piece : t_.merge) Call(piece, {});
}

void AttentionWorker::Finish(char* state) {
  Place(state, state, 0);
  for (int piece : t_.epilogue) Call(piece, {});
}

}  // namespace crossfuse::cpu
