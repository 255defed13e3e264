#include "simt/matrix/shared_tile.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "simt/emit/vectors.h"

namespace crossfuse::simt {
namespace {

constexpr int kWordBytes = 4, kBankRowBytes = kBanks * kWordBytes;
// A tile that the device loads at once is eight rows of 16 bytes, with a word for each lane.
constexpr int kTileRows = 8, kTileLaneBits = 5;

int Log2(int n) { return std::countr_zero<unsigned>(n); }

// The byte offsets between the threads that the banks serve together, one for each bit of theirs.
using Phase = std::vector<int>;

// A phase has no conflict if its offsets, as banks, are linearly independent over GF(2). Each one
// that is not doubles its turns. Only the offsets below `limit` are counted.
int CountConflicts(absl::Span<const Phase> phases, absl::Span<const int> masks, int limit) {
  int conflicts = 0;
  for (const Phase& phase : phases) {
    absl::InlinedVector<int, 8> basis;
    for (int offset : phase) {
      if (offset >= limit) continue;
      int bank = offset < kBankRowBytes ? offset : masks[Log2(offset)];
      for (int other : basis) bank = std::min(bank, bank ^ other);
      bank == 0 ? void(++conflicts) : basis.push_back(bank);
    }
  }
  return conflicts;
}

// Branch and bound, over the mask of each bit that some phase has.
std::vector<int> FindMasks(absl::Span<const Phase> phases, int bytes) {
  int used = 0, fewest = std::numeric_limits<int>::max(), trials = 1 << 14;
  for (const Phase& phase : phases) {
    for (int offset : phase) used |= offset;
  }
  std::vector<int> masks(Log2(bytes)), best = masks;
  const auto search = [&](const auto& self, int offset) -> void {
    const int conflicts = CountConflicts(phases, masks, offset);
    if (conflicts >= fewest || --trials < 0) return;
    if (offset >= bytes) {
      fewest = conflicts;
      best = masks;
      return;
    }
    for (int mask = 0; mask < (used & offset ? kBankRowBytes : 1); mask += kMaxAccessBytes) {
      masks[Log2(offset)] = mask;
      self(self, 2 * offset);
    }
  };
  search(search, kBankRowBytes);
  return best;
}

}  // namespace

SharedTile::SharedTile(Part& code, DType dtype, Offset size, Direction dense,
                       absl::Span<const Distribution> writes, absl::Span<const Distribution> reads)
    : code_(code), dtype_(dtype), size_(size), dense_(dense) {
  std::vector<Phase> phases;
  const auto add = [&](const Distribution& d, int access_bytes) {
    const int unit = std::max(access_bytes, kWordBytes);
    Phase& phase = phases.emplace_back();
    for (int bit = 0; bit < d.threads.size() && unit << bit < kBankRowBytes; ++bit) {
      if (ByteOffset(d.threads[bit]) >= unit) phase.push_back(ByteOffset(d.threads[bit]));
    }
  };
  for (const Distribution& d : writes) add(d, Width(d) * ByteSize(dtype));
  for (const Distribution& d : reads) {
    const std::optional<Distribution> rows = TileRows(d);
    rows ? add(*rows, kMaxAccessBytes) : add(d, Width(d) * ByteSize(dtype));
  }
  masks_ = FindMasks(phases, bytes());
}

int SharedTile::ByteOffset(Offset offset) const {
  return (Along(Other(dense_), offset) * Along(dense_, size_) + Along(dense_, offset)) *
         ByteSize(dtype_);
}

int SharedTile::Swizzle(int byte_offset) const {
  int swizzled = byte_offset;
  for (int bit = 0; bit < masks_.size(); ++bit) {
    if (byte_offset >> bit & 1) swizzled ^= masks_[bit];
  }
  return swizzled;
}

int SharedTile::Width(const Distribution& d) const {
  return RunLength(d, dense_, kMaxAccessBytes / ByteSize(dtype_));
}

// Bits that no thread's own offset has are added, and so become the instruction's immediate.
Value SharedTile::Address(const View& view, const Distribution& d, Offset offset) const {
  std::vector<int> values;
  int own_bits = 0;
  for (Offset bit : d.threads) own_bits |= values.emplace_back(Swizzle(ByteOffset(bit)));
  Value own = MapBits(code_, view.thread.has_value() ? view.thread : code_.thread, values);
  const int fixed = Swizzle(ByteOffset(view.at + offset));
  if (fixed & own_bits) own = code_.Let(own ^ (fixed & own_bits));
  return code_.Let(view.base + own) + (fixed & ~own_bits);
}

void SharedTile::Write(const View& view, const Distribution& d, const Lanes& elements) const {
  const int width = Width(d);
  const Value writes =
      IsFirstHolder(code_, d, view.thread.has_value() ? view.thread : code_.thread);
  for (const Run& run : Runs(d, dense_, width)) {
    Lanes values;
    for (int element : run.elements) values.push_back(elements[element]);
    code_.Assign(PackedAt(Address(view, d, run.first), dtype_, width),
                 Pack(dtype_, values, 0, width), writes);
  }
}

// If each register of `d` is a whole tile, the rows whose addresses the lanes must give. Eight
// lanes name the rows of each of two or four tiles.
std::optional<Distribution> SharedTile::TileRows(const Distribution& d) const {
  const bool transposes = dense_ == Direction::kDown;
  if (ByteSize(dtype_) > kWordBytes || (transposes && ByteSize(dtype_) != 2) ||
      !code_.resources.library.Has({Intrinsic::kLoadTiles4}) ||
      code_.resources.device.subgroup_width != 1 << kTileLaneBits) {
    return std::nullopt;
  }
  const int packed = ElementsPerRegister(dtype_), first = Log2(packed);
  Distribution tile;
  AppendBits(tile.elements, Direction::kAcross, 1, packed);
  AppendBits(tile.threads, Direction::kAcross, packed, kMaxAccessBytes / ByteSize(dtype_));
  AppendBits(tile.threads, Direction::kDown, 1, kTileRows);
  if (d.elements.size() <= first || d.threads.size() < kTileLaneBits ||
      !std::equal(tile.elements.begin(), tile.elements.end(), d.elements.begin()) ||
      !std::equal(tile.threads.begin(), tile.threads.end(), d.threads.begin())) {
    return std::nullopt;
  }
  Distribution rows = {.elements = {d.elements.begin() + first, d.elements.end()}};
  AppendBits(rows.threads, Other(dense_), 1, kTileRows);
  while (rows.threads.size() < kTileLaneBits && !rows.elements.empty()) {
    rows.threads.push_back(rows.elements.front());
    rows.elements.erase(rows.elements.begin());
  }
  rows.threads.resize(kTileLaneBits);
  rows.threads.insert(rows.threads.end(), d.threads.begin() + kTileLaneBits, d.threads.end());
  return rows;
}

Lanes SharedTile::ReadTiles(const View& view, const Distribution& rows, int registers) const {
  using enum Intrinsic;
  const int count = registers / CountElements(rows);
  const Intrinsic load = dense_ == Direction::kDown
                             ? (count == 4 ? kLoadTransposed4 : kLoadTransposed2)
                             : (count == 4 ? kLoadTiles4 : kLoadTiles2);
  Lanes result;
  for (int i = 0; i < CountElements(rows); ++i) {
    const Value words = code_.Let(c::Call({load}, {Address(view, rows, OffsetOf(rows, i))}));
    for (int tile = 0; tile < count; ++tile) {
      const Value word = c::Lane(words, tile);
      result.push_back(ByteSize(dtype_) < kWordBytes ? word : code_.Let(c::FromBits(dtype_, word)));
    }
  }
  return result;
}

Value SharedTile::ReadVector(const View& view, const Value& address, int width) const {
  using enum Intrinsic;
  const int words = width * ByteSize(dtype_) / kWordBytes;
  if (!view.peer.has_value()) {
    const bool whole = words == 4 && code_.resources.library.Has({kLoadShared4});
    return code_.Let(whole ? c::Call({kLoadShared4}, {address}) : PackedAt(address, dtype_, width));
  }
  const Value packed = code_.Let(
      words == 1 ? c::Call({kClusterRead}, {c::Reinterpret(c::kU32, address), view.peer})
                 : c::Call({words == 4 ? kClusterRead4 : kClusterRead2}, {address, view.peer}));
  if (width > 1) return packed;
  return code_.Let(words == 1 ? c::FromBits(dtype_, packed) : Unpack(dtype_, 2, packed, 0));
}

Lanes SharedTile::Read(const View& view, const Distribution& d) const {
  const int packed = ElementsPerRegister(dtype_), width = Width(d);
  if (const std::optional<Distribution> rows = TileRows(d); rows && !view.peer.has_value()) {
    return ReadTiles(view, *rows, CountElements(d) / packed);
  }
  // Whether the words in memory are the registers as they are.
  bool whole_words = packed > 1 && width >= packed;
  for (int i = 1; i < packed; i *= 2) whole_words &= OffsetOf(d, i) == Step(dense_, i);
  Lanes result(CountElements(d) / (whole_words ? packed : 1));
  for (const Run& run : Runs(d, dense_, width)) {
    const Value vector = ReadVector(view, Address(view, d, run.first), width);
    for (int i = 0; i < width; i += whole_words ? packed : 1) {
      if (whole_words) {
        result[run.elements[i] / packed] = width == packed ? vector : c::Lane(vector, i / packed);
      } else {
        result[run.elements[i]] = code_.Let(Unpack(dtype_, width, vector, i));
      }
    }
  }
  return whole_words ? result : ToRegisters(code_, dtype_, result);
}

Value CopyAsync(const Value& to, const Value& from, int bytes, const Value& wanted) {
  using enum Intrinsic;
  return c::Call({bytes == 16  ? kCopyAsync16
                  : bytes == 8 ? kCopyAsync8
                               : kCopyAsync4},
                 {to, c::Reinterpret(c::kU8, from), wanted});
}

}  // namespace crossfuse::simt
