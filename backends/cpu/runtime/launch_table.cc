#include "runtime/launch_table.h"

#include <algorithm>

#include "crossfuse/device_api/artifact.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/grid.h"

namespace crossfuse::cpu {
namespace {

constexpr uint32_t kVersion = 1;

int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
std::vector<uint8_t> Bytes(const std::string& text) { return {text.begin(), text.end()}; }

bool IsValid(const LaunchTable& table, const table::RoutineT& routine, size_t symbols) {
  const size_t rank = routine.axes.size();
  if (rank > kMaxAxes + 1 || routine.order.size() != rank) return false;
  bool valid = routine.parallel <= rank;
  const auto check = [&](uint32_t expr) {
    valid &= expr < table.expr_list.size();
    Walk(valid ? table.expr_list[expr] : 0, [&](const Expr& e) {
      if (e.kind() != Expr::Kind::kVar) return;
      valid &= e.var().kind == VarKind::kSymbol && e.var().index < symbols + kFirstTileSize + rank;
    });
  };
  for (uint32_t axis = 0; axis < rank; ++axis) {
    valid &= routine.axes[axis].unit() > 0 && std::ranges::count(routine.order, axis) == 1;
    check(routine.axes[axis].extent());
  }
  for (const auto& phase : routine.phases) {
    check(phase->cost);
    for (const table::TileStep& step : phase->steps) {
      valid &= step.axis() < rank;
      check(step.limit());
    }
  }
  for (const auto& array : routine.arrays) std::ranges::for_each(array->factors, check);
  return valid;
}

}  // namespace

std::string WriteLaunchTable(LaunchTable table, const Kernel& kernel) {
  table.version = kVersion;
  table.kernel = Bytes(Serialize(kernel));
  table.exprs = Bytes(Serialize(table.expr_list));
  flatbuffers::FlatBufferBuilder out;
  table::FinishSizePrefixedLaunchTableBuffer(out, table::LaunchTable::Pack(out, &table));
  return std::string(reinterpret_cast<const char*>(out.GetBufferPointer()), out.GetSize());
}

absl::StatusOr<LaunchTable> ReadLaunchTable(const void* bytes, const Kernel& kernel) {
  const auto* start = static_cast<const uint8_t*>(bytes);
  flatbuffers::Verifier verifier(start,
                                 std::min(flatbuffers::GetPrefixedSize(start), 1u << 30) + 4);
  const auto malformed = [] { return Invalid("the artifact's launch table is malformed"); };
  if (!table::VerifySizePrefixedLaunchTableBuffer(verifier)) return malformed();
  LaunchTable table;
  table::GetSizePrefixedLaunchTable(start)->UnPackTo(&table);
  if (table.version > kVersion) {
    return absl::UnimplementedError(absl::StrCat("the artifact has version ", table.version,
                                                 ", and this reader knows ", kVersion));
  }
  if (table.kernel != Bytes(Serialize(kernel))) {
    return Invalid("the artifact was compiled from another kernel");
  }
  XF_ASSIGN_OR_RETURN(table.expr_list,
                      DeserializeExprs(std::string(table.exprs.begin(), table.exprs.end())));
  bool valid = table.calls.size() == kernel.sections.size();
  for (const auto& routine : table.routines) {
    valid &= IsValid(table, *routine, kernel.symbols.size());
  }
  for (const auto& call : table.calls) {
    valid &= call->routine < table.routines.size();
    for (uint32_t buffer : call->buffers) valid &= buffer < kernel.buffers.size();
  }
  if (!valid) return malformed();
  return table;
}

Tiling TileGrid(const LaunchTable& table, const table::RoutineT& routine,
                const table::PhaseT& phase, absl::Span<const int64_t> symbols) {
  const int rank = static_cast<int>(routine.axes.size());
  std::vector<int64_t> values(symbols.begin(), symbols.end());
  values.resize(symbols.size() + kFirstTileSize + rank, 1);
  int64_t* const variables = &values[symbols.size()];
  int64_t* const tile = variables + kFirstTileSize;
  const auto evaluate = [&](uint32_t expr) { return Evaluate(table.expr_list[expr], values); };

  Tiling tiling;
  for (const table::Axis& axis : routine.axes) tiling.extents.push_back(evaluate(axis.extent()));
  // Empty rows are still rows, so an empty inner axis has one tile.
  const auto count = [&](int axis) {
    return std::max<int64_t>(CeilDiv(tiling.extents[axis], tile[axis]), axis >= routine.parallel);
  };
  const auto widen = [&](int axis, int64_t limit) {
    const int64_t extent = std::max<int64_t>(tiling.extents[axis], 1);
    const int64_t piece = CeilDiv(extent, CeilDiv(extent, std::max<int64_t>(limit, 1)));
    const int64_t unit = routine.axes[axis].unit();
    tile[axis] = std::max(tile[axis], std::min(CeilDiv(piece, unit) * unit, extent));
    variables[kParts] = variables[kBlocks] = 1;
    for (int i = 0; i < rank; ++i) variables[i < routine.parallel ? kBlocks : kParts] *= count(i);
  };
  for (int axis = 0; axis < rank; ++axis) {
    widen(axis, phase.spanned & AxisBit(axis) ? tiling.extents[axis] : 0);
  }
  for (const table::TileStep& step : phase.steps) widen(step.axis(), evaluate(step.limit()));

  tiling.tile.assign(tile, tile + rank);
  tiling.parts = variables[kParts];
  tiling.blocks = variables[kBlocks];
  tiling.work = static_cast<double>(evaluate(phase.cost));
  for (int axis = 0; axis < rank; ++axis) {
    if (!(phase.axes & AxisBit(axis))) continue;
    tiling.tiles *= count(axis);
    tiling.work *= static_cast<double>(tiling.extents[axis]);
    tiling.serial |= count(axis) > 1 && (routine.ordered & AxisBit(axis));
  }
  for (const auto& array : routine.arrays) {
    int64_t bytes = 1;
    for (uint32_t factor : array->factors) bytes *= evaluate(factor);
    tiling.array_bytes.push_back(CeilDiv(bytes, 64) * 64);
  }
  return tiling;
}

}  // namespace crossfuse::cpu
