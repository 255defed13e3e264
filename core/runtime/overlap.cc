#include "crossfuse/internal/overlap.h"

#include <algorithm>
#include <cstdint>
#include <map>
#include <numeric>
#include <vector>

#include "runtime/memory_pool.h"

namespace crossfuse {
namespace {

// Decides whether a target is a sum of strides, each taken up to a number of times.
class StrideSum {
 public:
  void Allow(int64_t stride, int64_t times) {
    if (stride > 0 && times > 0) times_[stride] += times;
  }

  bool MayReach(int64_t target) {
    Level below;
    for (const auto& [stride, times] : times_) {
      levels_.push_back({stride, times, below.reach, below.divisor});
      below.reach += stride * times;
      below.divisor = std::gcd(below.divisor, stride);
    }
    return Search(std::ssize(levels_) - 1, target);
  }

 private:
  struct Level {
    int64_t stride = 0, times = 0;
    int64_t reach = 0, divisor = 0;  // Of all the smaller strides together.
  };

  bool Search(int64_t depth, int64_t target) {
    if (depth < 0 || target < 0) return target == 0;
    const Level& level = levels_[depth];
    if (target % std::gcd(level.divisor, level.stride) != 0) return false;
    for (int64_t n = std::min(level.times, target / level.stride);
         n >= 0 && target - n * level.stride <= level.reach; --n) {
      if (--budget_ < 0 || Search(depth - 1, target - n * level.stride)) return true;
    }
    return false;
  }

  std::map<int64_t, int64_t> times_;
  std::vector<Level> levels_;
  int budget_ = 10000;
};

bool HasHandle(const Tensor& x) { return x.device && x.device->pool().IsHandle(x.base); }

}  // namespace

bool MayOverlap(const Tensor& a, const Tensor& b) {
  const int64_t a_span = a.span_bytes(), b_span = b.span_bytes();
  const int64_t gap = reinterpret_cast<intptr_t>(b.base) + b.offset -
                      (reinterpret_cast<intptr_t>(a.base) + a.offset);
  if (a_span == 0 || b_span == 0 || gap >= a_span || -gap >= b_span) return false;
  if (a.base != b.base && HasHandle(a) && HasHandle(b)) return false;
  // Step forward from a's first byte, and back from b's last, and ask whether the two can meet.
  StrideSum sum;
  for (const Tensor* tensor : {&a, &b}) {
    const int64_t width = ByteSize(tensor->dtype);
    sum.Allow(1, width - 1);
    for (int d = 0; d < tensor->rank(); ++d)
      sum.Allow(tensor->strides[d] * width, tensor->sizes[d] - 1);
  }
  return sum.MayReach(gap + b_span - 1);
}

// Sweeps the tensors in order of address, so that only those whose spans meet are compared. A
// handle will do for an address here, since all views of its buffer have the same.
std::optional<Overlap> FindOverlap(absl::Span<const Tensor> tensors,
                                   const std::vector<bool>& written) {
  absl::InlinedVector<std::pair<uintptr_t, int>, 16> starts;
  for (int i = 0; i < std::ssize(tensors); ++i) {
    starts.emplace_back(reinterpret_cast<uintptr_t>(tensors[i].base) + tensors[i].offset, i);
  }
  std::sort(starts.begin(), starts.end());
  for (auto first = starts.begin(); first != starts.end(); ++first) {
    const int a = first->second;
    const uintptr_t end = first->first + tensors[a].span_bytes();
    for (auto second = first + 1; second != starts.end() && second->first < end; ++second) {
      const int b = second->second;
      if ((written[a] || written[b]) && MayOverlap(tensors[a], tensors[b])) {
        return written[a] ? Overlap{a, b} : Overlap{b, a};
      }
    }
  }
  return std::nullopt;
}

bool MayOverlapItself(const Tensor& tensor) {
  if (tensor.numel() == 0) return false;
  // Two elements first differ in some dim, where one of them can be taken to have index 0.
  Tensor first = tensor;
  for (int d = 0; d < tensor.rank(); ++d) {
    Tensor rest = first;
    rest.sizes[d] -= 1;
    rest.offset += tensor.strides[d] * ByteSize(tensor.dtype);
    first.sizes[d] = 1;
    if (MayOverlap(first, rest)) return true;
  }
  return false;
}

}  // namespace crossfuse
