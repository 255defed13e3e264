#include "crossfuse/internal/accesses.h"

#include <cstdlib>

namespace crossfuse {
namespace {

MemoryAccess WithAxes(MemoryAccess access, absl::Span<const Dependence> dependence) {
  access.axes = AxesOf(access.index, dependence);
  ForEachInput(Instr{.index = access.index, .guard = access.guard}, [&](int32_t value) {
    access.indirect = true;
    access.indirect_axes |= dependence[value].axes;
  });
  return access;
}

}  // namespace

int64_t MemoryAccess::Step(int axis, absl::Span<const int64_t> symbols, int64_t from) const {
  const auto at = [&](int64_t position) {
    return Evaluate(index, [&](Var var) -> int64_t {
      if (var.kind == VarKind::kSymbol) return symbols[var.index];
      return var == Var{VarKind::kAxis, axis} ? position : 0;
    });
  };
  return std::abs(at(from + 1) - at(from));
}

MemoryAccess DescribeLoad(const Section& section, absl::Span<const Dependence> dependence, int id) {
  const Instr& load = section.body[id];
  return WithAxes({id, -1, load.ref, load.dtype, load.index, load.guard}, dependence);
}

MemoryAccess DescribeStore(const Section& section, absl::Span<const Dependence> dependence,
                           int number) {
  const Store& store = section.stores[number];
  const DType dtype = section.body[store.value].dtype;
  return WithAxes({-1, number, store.buffer, dtype, store.index, store.guard}, dependence);
}

std::vector<MemoryAccess> ListAccesses(const Section& section,
                                       absl::Span<const Dependence> dependence) {
  std::vector<MemoryAccess> accesses;
  for (int id = 0; id < std::ssize(section.body); ++id) {
    if (section.body[id].kind != Instr::Kind::kLoad) continue;
    accesses.push_back(DescribeLoad(section, dependence, id));
  }
  for (int number = 0; number < std::ssize(section.stores); ++number) {
    accesses.push_back(DescribeStore(section, dependence, number));
  }
  return accesses;
}

}  // namespace crossfuse
