#include "runtime/pieces.h"

#include <algorithm>

namespace crossfuse::cpu {
namespace {

using Body = absl::FunctionRef<void()>;

void ForEachBox(absl::Span<const uint8_t> axes, const int64_t* extents, Range range, Task& task,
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

// Sets the task's box along the roles from this one on that need no loop, which most do not. Gives
// the first that does.
int SetPlainRoles(const LinkedPiece& piece, const Ranges& ranges, int role, Task& task) {
  for (; role < kRoles; ++role) {
    const LinkedPiece::Role& own = piece.roles[role];
    if (own.count == 0) continue;
    const int64_t size = ranges[role].size();
    if (own.count > 1 || (own.tile != kWholeRange && (size <= 0 || size > own.tile))) break;
    task.begin[piece.axes[own.first]] = ranges[role].begin;
    task.end[piece.axes[own.first]] = ranges[role].end;
  }
  return role;
}

void ForEachTile(const LinkedPiece& piece, const int64_t* extents, const Ranges& ranges, int role,
                 Task& task, Body body) {
  role = SetPlainRoles(piece, ranges, role, task);
  if (role == kRoles) return body();
  const LinkedPiece::Role& own = piece.roles[role];
  const absl::Span<const uint8_t> axes(&piece.axes[own.first], own.count);
  const auto rest = [&] { ForEachTile(piece, extents, ranges, role + 1, task, body); };
  if (own.tile == kWholeRange) return ForEachBox(axes, extents, ranges[role], task, rest);
  for (int64_t at = ranges[role].begin; at < ranges[role].end; at += own.tile) {
    ForEachBox(axes, extents, {at, std::min(at + own.tile, ranges[role].end)}, task, rest);
  }
}

}  // namespace

LinkedPiece LinkPiece(const Code& code, const table::PieceT& piece) {
  const table::CallT& call = *code.table.calls[piece.call];
  LinkedPiece linked{.function = code.phases[call.routine][0],
                     .k_unit = piece.k_unit,
                     .rank = static_cast<uint32_t>(code.table.routines[call.routine]->axes.size()),
                     .buffers = {call.buffers.begin(), call.buffers.end()}};
  for (int i = 0; i < kRoles; ++i) {
    const table::RoleT& role = *piece.roles[i];
    linked.roles[i] = {role.tile, static_cast<uint8_t>(linked.axes.size()),
                       static_cast<uint8_t>(role.axes.size())};
    linked.axes.insert(linked.axes.end(), role.axes.begin(), role.axes.end());
  }
  return linked;
}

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

void RunPiece(Run& run, int64_t number, const SizedPiece& sized, Ranges ranges,
              const xf_pointer* temporaries, Task& task, int64_t section, int64_t tile) {
  const LinkedPiece& piece = run.code.pieces[number];
  const Run::Pointers buffers = run.Buffers(piece.buffers, temporaries);
  const int64_t* extents = run.At(sized.extents_at);
  task.buffers = buffers.data();
  task.array_offsets = run.At(sized.offsets_at);
  for (size_t axis = 0; axis < piece.rank; ++axis) {
    task.begin[axis] = 0;
    task.end[axis] = extents[axis];
  }
  if (Range& k = ranges[kRoleK]; piece.k_unit > 1) {
    k = {k.begin / piece.k_unit, (k.end + piece.k_unit - 1) / piece.k_unit};
  }
  ForEachTile(piece, extents, ranges, 0, task,
              [&] { run.Call(piece.function, task, section, tile); });
}

}  // namespace crossfuse::cpu
