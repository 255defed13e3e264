// Random numbers that are the same with every compiler and standard library.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <utility>
#include <vector>

namespace crossfuse::conformance {

// SplitMix64.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) { state_ = Bits(); }

  uint64_t Bits() {
    uint64_t z = state_ += 0x9E3779B97F4A7C15;
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB;
    return z ^ (z >> 31);
  }

  // Both ends are included.
  int64_t Between(int64_t low, int64_t high) {
    const uint64_t count = static_cast<uint64_t>(high) - static_cast<uint64_t>(low) + 1;
    return static_cast<int64_t>(low + (count == 0 ? Bits() : Bits() % count));
  }
  int Below(int64_t count) { return static_cast<int>(Between(0, count - 1)); }
  bool Percent(int chance) { return Below(100) < chance; }
  double Unit() { return static_cast<double>(Bits() >> 11) * 0x1p-53; }  // In [0, 1).

  template <typename Items>
  auto Pick(const Items& items) {
    return std::data(items)[Below(std::size(items))];
  }
  template <typename T>
  T Pick(std::initializer_list<T> items) {
    return items.begin()[Below(items.size())];
  }

  template <typename T>
  std::vector<T> Permutation(int count) {
    std::vector<T> items;
    for (int i = 0; i < count; ++i) {
      items.push_back(i);
      std::swap(items[i], items[Below(i + 1)]);
    }
    return items;
  }

 private:
  uint64_t state_;
};

}  // namespace crossfuse::conformance
