// The largest temporary is placed first, each in the lowest gap that those alive with it leave.
#include "runtime/arena.h"

#include <algorithm>
#include <numeric>
#include <optional>

namespace crossfuse {
namespace {

constexpr int64_t kAlignment = 256;
// An allocator may lack one large block where it has several smaller ones.
constexpr int64_t kLargestSharedArena = int64_t{1} << 30;

// Wide enough for the sum of any number of tensors, of any size that passes CheckLayout.
using Bytes = __int128;

int64_t Padded(int64_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }
bool IsAlive(const Lifetime& life, int step) { return life.first <= step && step <= life.last; }

class Arena {
 public:
  const Lifetime& extent() const { return extent_; }

  int64_t FindGap(const Lifetime& life) const {
    int64_t offset = 0;
    for (const auto& [start, other] : members_) {
      if (other.last < life.first || life.last < other.first) continue;
      if (offset + life.bytes <= start) break;
      offset = std::max(offset, start + Padded(other.bytes));
    }
    return offset;
  }

  Lifetime ExtentWith(const Lifetime& life, int64_t offset) const {
    if (members_.empty()) return life;
    return {std::min(extent_.first, life.first), std::max(extent_.last, life.last),
            std::max(extent_.bytes, offset + life.bytes)};
  }

  bool IsTooLarge(const Lifetime& grown) const {
    return !members_.empty() && grown.bytes > std::max(extent_.bytes, kLargestSharedArena);
  }

  void Add(const Lifetime& life, int64_t offset) {
    extent_ = ExtentWith(life, offset);
    members_.insert(std::ranges::upper_bound(members_, offset, {}, &Member::offset),
                    {offset, life});
  }

 private:
  struct Member {
    int64_t offset;
    Lifetime life;
  };

  Lifetime extent_;
  std::vector<Member> members_;  // By offset.
};

class Placer {
 public:
  Placer(absl::Span<const Lifetime> temporaries, absl::Span<const StepMemory> steps)
      : temporaries_(temporaries), order_(temporaries.size()), held_(steps.size() + 1) {
    std::iota(order_.begin(), order_.end(), 0);
    std::ranges::stable_sort(order_, std::greater(), [&](int i) { return temporaries[i].bytes; });
    for (const Lifetime& life : temporaries) {
      held_[life.first] += life.bytes;
      held_[life.last + 1] -= life.bytes;
    }
    std::partial_sum(held_.begin(), held_.end(), held_.begin());
    Bytes peak = 0;
    for (size_t i = 0; i < steps.size(); ++i) peak = std::max(peak, held_[i] + steps[i].bytes);
    for (size_t i = 0; i < steps.size(); ++i) {
      const Bytes room = steps[i].unknown ? held_[i] : peak - steps[i].bytes;
      room_.push_back(room + SlackAbove(peak));
    }
  }

  std::optional<ArenaLayout> InOne() const {
    std::vector<Placement> placements(order_.size());
    Arena arena;
    for (int i : order_) {
      const Lifetime& life = temporaries_[i];
      placements[i] = {0, arena.FindGap(life)};
      if (arena.IsTooLarge(arena.ExtentWith(life, placements[i].offset))) return std::nullopt;
      arena.Add(life, placements[i].offset);
    }
    for (int step = arena.extent().first; step <= arena.extent().last; ++step) {
      if (arena.extent().bytes > room_[step]) return std::nullopt;
    }
    return ArenaLayout{{arena.extent()}, std::move(placements)};
  }

  // It starts from an allocation for each temporary, which fits, and joins them while all still do.
  ArenaLayout InSeveral() {
    ArenaLayout layout{.placements = std::vector<Placement>(order_.size())};
    std::vector<Arena> arenas;
    for (int i : order_) {
      const Lifetime& life = temporaries_[i];
      Placement& place = layout.placements[i];
      for (place.arena = 0; place.arena < std::ssize(arenas); ++place.arena) {
        place.offset = arenas[place.arena].FindGap(life);
        if (TryJoining(arenas[place.arena], life, place.offset)) break;
      }
      if (place.arena == std::ssize(arenas)) {
        place.offset = 0;
        arenas.emplace_back();
      }
      arenas[place.arena].Add(life, place.offset);
    }
    for (const Arena& arena : arenas) layout.arenas.push_back(arena.extent());
    return layout;
  }

 private:
  bool TryJoining(const Arena& arena, const Lifetime& life, int64_t offset) {
    const Lifetime &old = arena.extent(), grown = arena.ExtentWith(life, offset);
    if (arena.IsTooLarge(grown)) return false;
    const auto change = [&](int step) {
      return grown.bytes - IsAlive(old, step) * old.bytes - IsAlive(life, step) * life.bytes;
    };
    Lifetime changed = grown;
    if (grown.bytes == old.bytes) {
      changed = {std::min(life.first, old.last + 1), std::max(life.last, old.first - 1)};
    }
    for (int step = changed.first; step <= changed.last; ++step) {
      if (held_[step] + change(step) > room_[step]) return false;
    }
    for (int step = changed.first; step <= changed.last; ++step) held_[step] += change(step);
    return true;
  }

  const absl::Span<const Lifetime> temporaries_;
  std::vector<int> order_;
  // For each step: what arenas and the temporaries outside them hold, and the most that they may.
  std::vector<Bytes> held_, room_;
};

}  // namespace

ArenaLayout PlaceInArenas(absl::Span<const Lifetime> temporaries,
                          absl::Span<const StepMemory> steps) {
  if (temporaries.empty()) return {};
  Placer placer(temporaries, steps);
  std::optional<ArenaLayout> one = placer.InOne();
  return one ? *std::move(one) : placer.InSeveral();
}

}  // namespace crossfuse
