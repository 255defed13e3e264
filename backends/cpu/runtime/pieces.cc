#include "runtime/pieces.h"

#include <algorithm>

namespace crossfuse::cpu {
namespace {

using Body = absl::FunctionRef<void()>;

void ForEachBox(absl::Span<const uint32_t> axes, const int64_t* extents, Range range, Task& task,
                Body body) {
  const uint32_t axis = axes[0];
  if (axes.size() == 1) {
    task.begin[axis] = range.begin;
    task.end[axis] = range.end;
    return body();
  }
  int64_t inner = 1;
  for (uint32_t other : axes.subspan(1)) inner *= extents[other];
  while (range.begin < range.end) {
    const int64_t first = range.begin / inner, start = first * inner;
    const int64_t count = range.begin == start ? std::max<int64_t>(range.size() / inner, 1) : 1;
    task.begin[axis] = first;
    task.end[axis] = first + count;
    ForEachBox(axes.subspan(1), extents, {range.begin - start, std::min(range.end - start, inner)},
               task, body);
    range.begin = start + count * inner;
  }
}

void ForEachTile(const table::PieceT& piece, const int64_t* extents, const Ranges& ranges, int role,
                 Task& task, Body body) {
  for (; role < kRoles; ++role) {  // Most roles need no loop.
    const table::RoleT& own = *piece.roles[role];
    if (own.axes.empty()) continue;
    if (own.axes.size() > 1 || ranges[role].size() <= 0 || ranges[role].size() > own.tile) break;
    task.begin[own.axes[0]] = ranges[role].begin;
    task.end[own.axes[0]] = ranges[role].end;
  }
  if (role == kRoles) return body();
  const table::RoleT& own = *piece.roles[role];
  const auto rest = [&] { ForEachTile(piece, extents, ranges, role + 1, task, body); };
  if (own.tile == kWholeRange) return ForEachBox(own.axes, extents, ranges[role], task, rest);
  for (int64_t at = ranges[role].begin; at < ranges[role].end; at += own.tile) {
    ForEachBox(own.axes, extents, {at, std::min(at + own.tile, ranges[role].end)}, task, rest);
  }
}

}  // namespace

SizedPiece PreparePiece(const LaunchTable& table, const table::PieceT& piece,
                        absl::Span<const int64_t> symbols, std::vector<int64_t>& record,
                        int64_t& scratch_bytes) {
  const table::RoutineT& routine = *table.routines[table.calls[piece.call]->routine];
  std::vector<int64_t> extents;
  for (const table::Axis& axis : routine.axes) {
    extents.push_back(Evaluate(table.expr_list[axis.extent()], symbols));
  }
  std::vector<int64_t> tile = extents;
  for (const auto& role : piece.roles) {
    if (role->tile == kWholeRange) continue;
    int64_t most = role->tile;
    for (auto axis = role->axes.rbegin(); axis != role->axes.rend(); ++axis) {
      tile[*axis] = std::min(extents[*axis], most);
      most = std::max<int64_t>(most / std::max<int64_t>(extents[*axis], 1), 1);
    }
  }
  const SizedPiece sized{Append(record, extents), std::ssize(record)};
  int64_t end = 0;
  for (int64_t bytes : ArrayBytes(table, routine, symbols, 1, 1, tile)) {
    record.push_back(std::exchange(end, end + bytes));
  }
  scratch_bytes = std::max(scratch_bytes, end);
  return sized;
}

void RunPiece(Run& run, const table::PieceT& piece, const SizedPiece& sized, Ranges ranges,
              const xf_pointer* temporaries, Task& task, int64_t section, int64_t tile) {
  const table::CallT& call = *run.code.table.calls[piece.call];
  const std::vector<PhaseFunction>& phases = run.code.phases[call.routine];
  const Run::Pointers buffers = run.Buffers(call, temporaries);
  const int64_t* extents = run.At(sized.extents_at);
  task.buffers = buffers.data();
  task.array_offsets = run.At(sized.offsets_at);
  for (size_t axis = 0; axis < run.code.table.routines[call.routine]->axes.size(); ++axis) {
    task.begin[axis] = 0;
    task.end[axis] = extents[axis];
  }
  Range& k = ranges[kRoleK];
  k = {k.begin / piece.k_unit, (k.end + piece.k_unit - 1) / piece.k_unit};
  ForEachTile(piece, extents, ranges, 0, task, [&] { run.Call(phases[0], task, section, tile); });
}

}  // namespace crossfuse::cpu
