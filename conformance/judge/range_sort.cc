#include "judge/range_sort.h"

#include <algorithm>
#include <cstdint>

namespace crossfuse::conformance {
namespace {

struct Interval {
  int64_t low, high;
};

// As a sort compares: the zeros are equal, and NaN is the largest.
int64_t Place(const Order& order, uint64_t bits) {
  if (order.IsNan(bits)) return INT64_MAX;
  return order.Rank(order.is_float() && bits == order.BothZeros().low ? 0 : bits);
}

// Counts how many of some intervals meet a given one.
class Intervals {
 public:
  void Add(Interval interval) {
    lows_.push_back(interval.low);
    highs_.push_back(interval.high);
  }
  void Finish() {
    std::ranges::sort(lows_);
    std::ranges::sort(highs_);
  }
  int64_t CountMeeting(Interval interval) const {
    return (std::ranges::upper_bound(lows_, interval.high) - lows_.begin()) -
           (std::ranges::lower_bound(highs_, interval.low) - highs_.begin());
  }

 private:
  std::vector<int64_t> lows_, highs_;
};

}  // namespace

std::vector<bool> HaveCertainRanks(const Order& order, absl::Span<const Range> keys) {
  std::vector<Interval> places;
  Intervals all, inexact;
  for (const Range& key : keys) {
    places.push_back(
        {Place(order, key.low), key == order.Anything() ? INT64_MAX : Place(order, key.high)});
    all.Add(places.back());
    if (!key.exact()) inexact.Add(places.back());
  }
  all.Finish();
  inexact.Finish();
  std::vector<bool> certain(keys.size());
  for (size_t i = 0; i < keys.size(); ++i) {
    certain[i] =
        keys[i].exact() ? inexact.CountMeeting(places[i]) == 0 : all.CountMeeting(places[i]) == 1;
  }
  return certain;
}

}  // namespace crossfuse::conformance
