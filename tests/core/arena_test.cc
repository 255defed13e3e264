#include "runtime/arena.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

namespace crossfuse {
namespace {

constexpr int64_t kMiB = 1 << 20;

int64_t Peak(absl::Span<const Lifetime> lives, absl::Span<const StepMemory> steps) {
  int64_t peak = 0;
  for (int step = 0; step < std::ssize(steps); ++step) {
    int64_t held = steps[step].bytes;
    for (const Lifetime& life : lives)
      held += (life.first <= step && step <= life.last) * life.bytes;
    peak = std::max(peak, held);
  }
  return peak;
}

TEST(Arena, HoldsAChainInTwoPlaces) {
  std::vector<Lifetime> chain;
  for (int i = 0; i < 200; ++i) chain.push_back({i, i + 1, 8 * kMiB});
  const ArenaLayout layout = PlaceInArenas(chain, std::vector<StepMemory>(201));
  ASSERT_EQ(layout.arenas.size(), 1);
  EXPECT_EQ(layout.arenas[0].bytes, 16 * kMiB);
}

TEST(Arena, EndsBeforeALargeResultOrACallOfUnknownSize) {
  const std::vector<Lifetime> lives = {{0, 0, 8 * kMiB}, {2, 2, 8 * kMiB}};
  EXPECT_EQ(PlaceInArenas(lives, {{}, {}, {}}).arenas.size(), 1);
  EXPECT_EQ(PlaceInArenas(lives, {{}, {8 * kMiB}, {}}).arenas.size(), 2);
  EXPECT_EQ(PlaceInArenas(lives, {{}, {.unknown = true}, {}}).arenas.size(), 2);
}

TEST(Arena, KeepsTemporariesApartAndThePeakDown) {
  std::mt19937 random(0);  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  const auto below = [&](int64_t limit) { return static_cast<int>(random() % limit); };
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<StepMemory> steps(40);
    for (StepMemory& step : steps) step.bytes = int64_t{trial % 3} * below(32 * kMiB);
    std::vector<Lifetime> lives(1 + below(50));
    for (Lifetime& life : lives) {
      life.first = below(40);
      life.last = std::min(life.first + below(1 + below(20)), 39);
      life.bytes = 1 + below(int64_t{1} << (10 + below(16)));
    }
    const auto [arenas, places] = PlaceInArenas(lives, steps);
    const int64_t least = Peak(lives, steps);
    ASSERT_LE(Peak(arenas, steps), least + least / 64 + kMiB / 2);
    for (size_t i = 0; i < lives.size(); ++i) {
      const Lifetime &life = lives[i], &arena = arenas[places[i].arena];
      const int64_t start = places[i].offset, end = start + life.bytes;
      ASSERT_TRUE(start % 256 == 0 && end <= arena.bytes);
      ASSERT_TRUE(arena.first <= life.first && life.last <= arena.last);
      for (size_t j = 0; j < i; ++j) {
        ASSERT_TRUE(places[j].arena != places[i].arena || lives[j].last < life.first ||
                    life.last < lives[j].first || end <= places[j].offset ||
                    places[j].offset + lives[j].bytes <= start);
      }
    }
  }
}

}  // namespace
}  // namespace crossfuse
