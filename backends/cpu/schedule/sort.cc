#include "schedule/sort.h"

#include <numeric>

#include "crossfuse/device_api/analysis.h"
#include "crossfuse/internal/grid.h"
#include "crossfuse/internal/section_rewriter.h"
#include "schedule/normalize.h"

namespace crossfuse::cpu {
namespace {

// The most rows and columns in one call of a piece, which may have to transpose what it loads.
constexpr PieceTile kTile = {.m = 64, .n = 2048};

// Adds a map over the rows and the `others` axes, whose body `fill` writes. That is given the
// row-major position.
int AddMap(const MachineModel& machine, const Kernel& kernel, const Section& section,
           uint64_t others, Decomposition& out,
           absl::FunctionRef<void(SectionRewriter&, const Expr&)> fill) {
  const uint64_t axes = section.parallel_axes() | others;
  Section map;
  std::vector<Expr> positions(section.rank(), 0);
  std::array<Axes, kRoles> roles;
  for (int axis : ListAxes(axes)) {
    roles[axis < section.parallel ? kRoleM : kRoleN].push_back(map.rank());
    map.extents.push_back(section.extents[axis]);
    positions[axis] = map.axis(map.parallel++);
  }
  SectionRewriter rewriter(section, map, std::move(positions));
  fill(rewriter, rewriter.Map(LinearPosition(section, axes)));
  Kernel own{kernel.symbols, kernel.buffers, kernel.scalars, {map}, kernel.numerics};
  own.buffers.push_back({section.body[section.stages[0].operands[0]].dtype, Access::kWrite});
  own.buffers.push_back({DType::kI32, Access::kRead});
  out.parts.push_back({Normalize(std::move(own), /*keep_axes=*/true), 4 * machine.target.width()});
  return out.AddPiece(out.parts.size() - 1, roles, kTile);
}

}  // namespace

void DecomposeSort(const MachineModel& machine, const Kernel& kernel, int number,
                   Decomposition& out) {
  const Section& section = kernel.sections[number];
  const int32_t key = section.stages[0].operands[0];
  const auto keys = static_cast<int32_t>(kernel.buffers.size()), ranked = keys + 1;
  table::SortT& t = *out.table.sorts.emplace_back(std::make_unique<table::SortT>());
  t.section = number;
  t.rows = out.Add(section.rows());
  t.columns = out.Add(section.columns());
  t.first = out.Add(FirstRank(section));
  t.count = out.Add(CountPositions(section, section.local_axes()));
  t.wide = section.body[key].dtype == DType::kI64;
  t.keys = AddMap(machine, kernel, section, section.inner_axes(), out,
                  [&](SectionRewriter& b, const Expr& index) {
                    const int32_t value = b.Copy(key);
                    b.section().stores.push_back({.buffer = keys, .index = index, .value = value});
                  });
  const auto epilogue = [&](SectionRewriter& b, const Expr& index) {
    b.replace = [&](int32_t id) -> std::optional<int32_t> {
      if (section.body[id].kind != Instr::Kind::kResult) return std::nullopt;
      return b.Cast(b.Load(ranked, DType::kI32, index), DType::kI64);
    };
    for (const Store& store : section.stores) {
      Store& copy = b.Copy(store);
      copy.scope = Store::Scope::kElement;
      copy.axes = 0;
    }
  };
  t.epilogue = AddMap(machine, kernel, section, section.local_axes(), out, epilogue);
  out.parts[number] = {Normalize({kernel.symbols, {}, {}, {Section()}})};
}

}  // namespace crossfuse::cpu
