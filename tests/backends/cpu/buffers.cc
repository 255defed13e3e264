#include "backends/cpu/buffers.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "crossfuse/internal/accesses.h"
#include "example/machine.h"

namespace crossfuse::cpu_test {
namespace {

constexpr int64_t kIndexLimit = 5;

// One past the last element that the access uses, where every checked index is at its largest.
int64_t Reach(const Section& section, const MemoryAccess& access,
              const std::vector<int64_t>& symbols) {
  uint64_t axes = access.axes;
  for (const Expr& condition : access.guard) axes |= condition.axes();
  std::vector<int64_t> position(section.rank());
  const auto at = [&](const Expr& e) {
    return Evaluate(e, [&](Var var) {
      if (var.kind == VarKind::kValue) return kIndexLimit - 1;
      return (var.kind == VarKind::kAxis ? position : symbols)[var.index];
    });
  };
  int64_t reach = 0;
  const auto visit = [&](const auto& self, int axis) -> void {
    if (axis < section.rank()) {
      const int64_t extent = axes >> axis & 1 ? at(section.extents[axis]) : 1;
      for (position[axis] = 0; position[axis] < extent; ++position[axis]) self(self, axis + 1);
    } else if (std::ranges::all_of(access.guard, [&](const Expr& e) { return at(e) >= 0; })) {
      reach = std::max(reach, at(access.index) + 1);
    }
  };
  visit(visit, 0);
  return reach;
}

// Places the floats on a line of integers.
int64_t Rank(float x) {
  const int64_t magnitude = std::bit_cast<int32_t>(std::abs(x));
  return std::signbit(x) ? -magnitude : magnitude;
}

}  // namespace

std::vector<Memory> MakeBuffers(const Kernel& kernel, const std::vector<int64_t>& symbols,
                                bool guard_end) {
  std::vector<int64_t> sizes(kernel.buffers.size());
  for (const Section& section : kernel.sections) {
    for (const MemoryAccess& access : ListAccesses(section, AnalyzeDependence(section))) {
      sizes[access.buffer] = std::max(sizes[access.buffer], Reach(section, access, symbols));
    }
  }
  std::vector<Memory> buffers;
  uint64_t state = 1;
  for (size_t i = 0; i < sizes.size(); ++i) {
    const DType dtype = kernel.buffers[i].dtype;
    Memory& memory = buffers.emplace_back(dtype, sizes[i], guard_end);
    for (int64_t j = 0; j < sizes[i]; ++j) {
      state = state * 6364136223846793005 + 1442695040888963407;
      const auto draw = static_cast<int64_t>(state >> 40);
      memory.Set(j, static_cast<double>(dtype == DType::kBool  ? draw % 4 == 0
                                        : dtype == DType::kI64 ? draw % kIndexLimit
                                                               : draw % 15 - 7));
    }
  }
  return buffers;
}

std::vector<std::vector<double>> Expected(const Kernel& kernel, const std::vector<int64_t>& symbols,
                                          const std::vector<Memory>& buffers) {
  std::vector<Memory> copies;
  std::vector<xf_pointer> pointers;
  for (size_t i = 0; i < buffers.size(); ++i) {
    const DType dtype = kernel.buffers[i].dtype;
    char* data = copies.emplace_back(dtype, buffers[i].size()).data<char>();
    std::memcpy(data, buffers[i].data<char>(), buffers[i].size() * ByteSize(dtype));
    pointers.push_back({data, 0});
  }
  crossfuse_example::Run(kernel, symbols, pointers.data(), nullptr);
  std::vector<std::vector<double>> after;
  for (const Memory& memory : copies) {
    std::vector<double>& elements = after.emplace_back(memory.size());
    for (int64_t i = 0; i < memory.size(); ++i) elements[i] = memory.Get(i);
  }
  return after;
}

int64_t FirstDifference(const Memory& got, const std::vector<double>& want, double tolerance) {
  for (int64_t i = 0; i < got.size(); ++i) {
    const double x = got.Get(i);
    if (x == want[i] || (std::isnan(x) && std::isnan(want[i]))) continue;
    if (!(std::abs(x - want[i]) <= tolerance * std::max(1.0, std::abs(want[i])))) return i;
  }
  return -1;
}

WorstError CompareUlps(const Memory& arguments, const Memory& results, double (*function)(double)) {
  WorstError worst;
  for (int64_t i = 0; i < arguments.size(); ++i) {
    const float x = arguments.data<float>()[i], got = results.data<float>()[i];
    const auto want = static_cast<float>(function(x));
    if (std::isnan(got) && std::isnan(want)) continue;
    const bool special =
        std::isnan(got) || std::isnan(want) || std::signbit(got) != std::signbit(want);
    const int64_t ulps = special ? INT32_MAX : std::abs(Rank(got) - Rank(want));
    if (ulps > worst.ulps) worst = {ulps, x};
  }
  return worst;
}

}  // namespace crossfuse::cpu_test
