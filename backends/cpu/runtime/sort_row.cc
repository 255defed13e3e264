// Comparison sorts lose most of their time to branches that cannot be predicted, so these have
// none: a short row counts what goes before each key, and a long one is sorted by digits. Where
// only a few first ranks are wanted, a threshold sets most keys aside before that.
#include "runtime/sort_row.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

#include "absl/container/fixed_array.h"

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

template <typename Key>
void CountDigits(absl::Span<const Entry<Key>> entries, int shift, uint32_t mask, int32_t* counts) {
  std::fill_n(counts, mask + 1, 0);
  for (const Entry<Key>& entry : entries) ++counts[(entry.key >> shift) & mask];
}

template <typename Key>
void Distribute(absl::Span<const Entry<Key>> entries, int shift, uint32_t mask, int32_t* places,
                Entry<Key>* to) {
  for (const Entry<Key> entry : entries) to[places[(entry.key >> shift) & mask]++] = entry;
}

// From the lowest digit up, over only as many bits as the keys' range has. Each part of the split
// counts its own digits, and then writes its keys behind those of the parts before it.
template <typename Key>
void SortByDigits(absl::Span<const Key> keys, int64_t first, absl::Span<int32_t> ranked,
                  char* spare, const Split& split) {
  using Unsigned = std::make_unsigned_t<Key>;
  struct Part {
    Key least, most;
    int32_t places[1 << kMostDigitBits];
  };
  const int64_t length = std::ssize(keys);
  absl::FixedArray<Part, 1> parts(split.parts);
  split.run(length, [&](int part, int64_t begin, int64_t end) {
    Key least = keys[0], most = keys[0];
    for (int64_t i = begin; i < end; ++i) {
      least = std::min(least, keys[i]);
      most = std::max(most, keys[i]);
    }
    parts[part].least = least;
    parts[part].most = most;
  });
  Key least = keys[0], most = keys[0];
  for (const Part& part : parts) {
    least = std::min(least, part.least);
    most = std::max(most, part.most);
  }
  const auto distance = [least](Key key) -> Unsigned {
    return static_cast<Unsigned>(key) - static_cast<Unsigned>(least);
  };
  const int bits = std::max<int>(std::bit_width(distance(most)), 1);
  const int widest = std::min<int>(std::bit_width<uint64_t>(length) - 1, kMostDigitBits);
  const int passes = (bits + widest - 1) / widest, digit = (bits + passes - 1) / passes;
  const uint32_t mask = (1U << digit) - 1;
  auto *from = reinterpret_cast<Entry<Key>*>(spare), *to = from + length;
  for (int shift = 0; shift < bits; shift += digit, std::swap(from, to)) {
    split.run(length, [=, &parts](int part, int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end && shift == 0; ++i) {
        from[i] = {distance(keys[i]), static_cast<int32_t>(i)};
      }
      CountDigits<Key>(absl::MakeConstSpan(from + begin, from + end), shift, mask,
                       parts[part].places);
    });
    int32_t next = 0;
    for (uint32_t value = 0; value <= mask; ++value) {
      for (Part& part : parts) next += std::exchange(part.places[value], next);
    }
    split.run(length, [=, &parts](int part, int64_t begin, int64_t end) {
      Distribute<Key>(absl::MakeConstSpan(from + begin, from + end), shift, mask,
                      parts[part].places, to);
    });
  }
  split.run(std::ssize(ranked), [&](int, int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) ranked[i] = from[first + i].column;
  });
}

template <typename Key>
void SortAll(absl::Span<const Key> keys, int64_t first, absl::Span<int32_t> ranked, char* spare,
             const Split& split) {
  if (keys.size() * sizeof(Key) <= kCountedBytes) {
    SortByCounting(keys.data(), static_cast<int32_t>(keys.size()), first, ranked);
  } else {
    SortByDigits(keys, first, ranked, spare, split);
  }
}

// The most candidates that SortFirst holds, or 0 if the row is too short for it to pay.
int64_t Capacity(int64_t columns, int64_t end) {
  const int64_t capacity = 2 * end + kGroup;
  return columns >= 4 * capacity ? capacity : 0;
}

// Keeps the `count` least of the keys, with their columns and in their order, and gives the
// greatest of those. It bisects the keys' range, since counting takes vectors and no branch.
template <typename Key>
Key KeepLeast(absl::Span<Key> keys, int32_t* columns, int64_t count) {
  const auto count_up_to = [&](Key bound) {
    int32_t above = 0;
    for (Key key : keys) above += key > bound;
    return std::ssize(keys) - above;
  };
  Key low = keys[0], high = keys[0];
  for (Key key : keys) {
    low = std::min(low, key);
    high = std::max(high, key);
  }
  int64_t below = 0;  // The keys that are less than `low`.
  while (low < high && below < count) {
    const Key middle = std::midpoint(low, high);
    if (const int64_t within = count_up_to(middle); within > count) {
      high = middle;
    } else {
      low = middle + 1;
      below = within;
    }
  }
  int64_t kept = 0, ties = count - below;
  for (size_t i = 0; i < keys.size(); ++i) {
    const Key key = keys[i];
    keys[kept] = key;
    columns[kept] = columns[i];
    kept += (key < low) | ((key == low) & (ties > 0));
    ties -= key == low;
  }
  return *std::max_element(keys.begin(), keys.begin() + count);
}

// Collects the keys that are less than the last of the best so far. Whenever there are twice as
// many as are wanted, the better half stays. Equal keys are always in the order of their columns.
template <typename Key>
void SortFirst(absl::Span<const Key> keys, int64_t first, absl::Span<int32_t> ranked, char* spare) {
  const int64_t length = std::ssize(keys), end = first + std::ssize(ranked);
  const int64_t capacity = Capacity(length, end);
  Key* const best = reinterpret_cast<Key*>(spare + 2 * end * sizeof(Entry<Key>));
  auto* const columns = reinterpret_cast<int32_t*>(best + capacity);
  int64_t held = 2 * end;
  const auto prune = [&] {
    return KeepLeast(absl::MakeSpan(best, std::exchange(held, end)), columns, end);
  };
  std::copy_n(keys.begin(), held, best);
  std::iota(columns, columns + held, 0);
  Key threshold = prune();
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
    if (held >= 2 * end) threshold = prune();
  }
  prune();
  SortAll<Key>(absl::MakeSpan(best, end), first, ranked, spare, Split::Alone());
  for (int32_t& kept : ranked) kept = columns[kept];
}

}  // namespace

Split Split::Alone() {
  static constexpr auto kWhole = [](int64_t length, Work work) { work(0, 0, length); };
  return {1, kWhole};
}

int64_t SpareBytes(int64_t columns, int64_t end, int key_bytes) {
  const int64_t entry = 2 * int64_t{key_bytes}, capacity = Capacity(columns, end);
  return capacity > 0 ? 2 * end * entry + capacity * (key_bytes + 4) : 2 * columns * entry;
}

template <typename Key>
void SortRow(absl::Span<const Key> keys, int64_t first, absl::Span<int32_t> ranked, char* spare,
             const Split& split) {
  if (Capacity(std::ssize(keys), first + std::ssize(ranked)) > 0) {
    SortFirst(keys, first, ranked, spare);
  } else {
    SortAll(keys, first, ranked, spare, split);
  }
}

template void SortRow(absl::Span<const int32_t>, int64_t, absl::Span<int32_t>, char*, const Split&);
template void SortRow(absl::Span<const int64_t>, int64_t, absl::Span<int32_t>, char*, const Split&);

}  // namespace crossfuse::cpu
