// Comparison sorts lose most of their time to branches that cannot be predicted, so these have
// none: a short row counts what goes before each key, and a long one is sorted by digits. Where
// only a few first ranks are wanted, a threshold sets most keys aside before that.
#include "runtime/sort_row.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

namespace crossfuse::cpu {
namespace {

constexpr int64_t kCountedBytes = 384;  // The longest row that is sorted by counting.
constexpr int kMostDigitBits = 11;
constexpr int64_t kGroup = 16;  // The keys that are compared with a threshold at once.

template <typename Key>
struct Entry {
  std::make_unsigned_t<Key> key;  // Its distance from the least.
  int32_t column;
};

template <typename Key>
void SortByCounting(const Key* keys, int32_t length, int64_t first, absl::Span<int32_t> ranked) {
  int32_t order[kCountedBytes / sizeof(Key)];
  for (int32_t i = 0; i < length; ++i) {
    int32_t rank = 0;
    for (int32_t j = 0; j < length; ++j)
      rank += (keys[j] < keys[i]) | ((keys[j] == keys[i]) & (j < i));
    order[rank] = i;
  }
  std::copy_n(order + first, ranked.size(), ranked.begin());
}

// From the lowest digit up, over only as many bits as the keys' range has.
template <typename Key>
void SortByDigits(const Key* keys, int32_t length, int64_t first, absl::Span<int32_t> ranked,
                  char* spare) {
  using Unsigned = std::make_unsigned_t<Key>;
  Key least = keys[0], most = keys[0];
  for (int32_t i = 1; i < length; ++i) {
    least = std::min(least, keys[i]);
    most = std::max(most, keys[i]);
  }
  const auto distance = [&](Key key) -> Unsigned {
    return static_cast<Unsigned>(key) - static_cast<Unsigned>(least);
  };
  const int bits = std::max<int>(std::bit_width(distance(most)), 1);
  const int widest = std::min<int>(std::bit_width<uint32_t>(length) - 1, kMostDigitBits);
  const int passes = (bits + widest - 1) / widest, digit = (bits + passes - 1) / passes;
  const uint32_t mask = (1U << digit) - 1;
  auto *from = reinterpret_cast<Entry<Key>*>(spare), *to = from + length;
  int32_t starts[1 << kMostDigitBits], counts[1 << kMostDigitBits];
  std::fill_n(counts, mask + 1, 0);
  for (int32_t i = 0; i < length; ++i) {
    from[i] = {distance(keys[i]), i};
    ++counts[from[i].key & mask];
  }
  for (int shift = 0; shift < bits; shift += digit, std::swap(from, to)) {
    std::exclusive_scan(counts, counts + mask + 1, starts, 0);
    std::fill_n(counts, mask + 1, 0);
    for (int32_t i = 0; i < length; ++i) {
      const Entry<Key> entry = from[i];
      to[starts[(entry.key >> shift) & mask]++] = entry;
      ++counts[(entry.key >> shift >> digit) & mask];
    }
  }
  for (size_t i = 0; i < ranked.size(); ++i) ranked[i] = from[first + i].column;
}

template <typename Key>
void SortAll(const Key* keys, int64_t length, int64_t first, absl::Span<int32_t> ranked,
             char* spare) {
  if (length * sizeof(Key) <= kCountedBytes) {
    SortByCounting(keys, static_cast<int32_t>(length), first, ranked);
  } else {
    SortByDigits(keys, static_cast<int32_t>(length), first, ranked, spare);
  }
}

// The most candidates that SortFirst holds, or 0 if the row is too short for it to pay.
int64_t Capacity(int64_t columns, int64_t end) {
  const int64_t capacity = 2 * end + kGroup;
  return columns >= 4 * capacity ? capacity : 0;
}

// Collects the keys that are less than the last of the best so far. Whenever there are twice as
// many as are wanted, the better half stays. Equal keys are always in the order of their columns.
template <typename Key>
void SortFirst(absl::Span<const Key> keys, int64_t first, absl::Span<int32_t> ranked, char* spare) {
  const int64_t length = std::ssize(keys), end = first + std::ssize(ranked);
  const int64_t capacity = Capacity(length, end);
  Key* const best = reinterpret_cast<Key*>(spare + 2 * capacity * sizeof(Entry<Key>));
  auto* const columns = reinterpret_cast<int32_t*>(best + capacity);
  const absl::Span<int32_t> order(columns + capacity, end);
  int64_t held = 2 * end;
  const auto prune = [&] {
    SortAll(best, std::exchange(held, end), 0, order, spare);
    for (int32_t& kept : order) kept = columns[kept];
    for (int64_t i = 0; i < end; ++i) best[i] = keys[columns[i] = order[i]];
  };
  std::copy_n(keys.begin(), held, best);
  std::iota(columns, columns + held, 0);
  prune();
  Key threshold = best[end - 1];
  for (int64_t start = 2 * end; start < length; start += kGroup) {
    const Key* const group = keys.data() + start;
    if (start + kGroup <= length) {
      int32_t any = 0;
      for (int64_t i = 0; i < kGroup; ++i) any |= -static_cast<int32_t>(group[i] < threshold);
      if (any == 0) continue;
    }
    for (int64_t i = 0; i < std::min(kGroup, length - start); ++i) {
      best[held] = group[i];
      columns[held] = static_cast<int32_t>(start + i);
      held += group[i] < threshold;
    }
    if (held < 2 * end) continue;
    prune();
    threshold = best[end - 1];
  }
  prune();
  std::copy_n(order.begin() + first, ranked.size(), ranked.begin());
}

}  // namespace

int64_t SpareBytes(int64_t columns, int64_t end, int key_bytes) {
  const int64_t entry = 2 * int64_t{key_bytes}, capacity = Capacity(columns, end);
  return capacity > 0 ? capacity * (2 * entry + key_bytes + 8) : 2 * columns * entry;
}

template <typename Key>
void SortRow(absl::Span<const Key> keys, int64_t first, absl::Span<int32_t> ranked, char* spare) {
  if (Capacity(std::ssize(keys), first + std::ssize(ranked)) > 0) {
    SortFirst(keys, first, ranked, spare);
  } else {
    SortAll(keys.data(), std::ssize(keys), first, ranked, spare);
  }
}

template void SortRow(absl::Span<const int32_t>, int64_t, absl::Span<int32_t>, char*);
template void SortRow(absl::Span<const int64_t>, int64_t, absl::Span<int32_t>, char*);

}  // namespace crossfuse::cpu
