#include "schedule/attention/tiles.h"

#include <algorithm>

#include "crossfuse/internal/grid.h"
#include "schedule/normalize.h"

namespace crossfuse::cpu {

ChainBuilder::ChainBuilder(const MachineModel& machine, const Kernel& kernel, int section,
                           Chain chain, const AttentionSchedule& schedule, Decomposition& out)
    : machine(machine),
      kernel(kernel),
      number(section),
      section(kernel.sections[section]),
      chain(std::move(chain)),
      schedule(schedule),
      lanes(4 * machine.target.width() / ByteSize(this->chain.dtype)),
      segment(this->chain.whole_rows ? Count(this->chain.keys) : Expr(schedule.keys)),
      out(out),
      table(*out.table.attentions.emplace_back(std::make_unique<table::AttentionT>())) {}

int ChainBuilder::AddTile(DType dtype, Span span, table::Home home) {
  // A pitch of an odd number of cache lines spreads a column over all sets of the cache.
  const auto pitch = [](const Expr& count) {
    return count.max() <= 16 ? Expr(16) : RoundUp(count, 32) + 16;
  };
  const Expr length = span == Span::kKeys ? segment : Count(chain.features);
  Tile tile{dtype, span, 1, 0};
  Expr size = schedule.queries;
  if (span != Span::kQueries) {
    tile.query_stride = schedule.few ? pitch(length) : 1;
    tile.stride = schedule.few ? 1 : pitch(schedule.queries);
    size = schedule.few ? size * tile.query_stride : length * tile.stride;
  }
  tiles.push_back(tile);
  const int bytes = ByteSize(dtype);
  table.tiles.emplace_back(out.Add(size * bytes), out.Add(tile.query_stride * bytes),
                           out.Add(span == Span::kKeys ? tile.stride * bytes : 0), home);
  return static_cast<int>(tiles.size()) - 1;
}

int32_t ChainBuilder::BufferOf(int tile) const {
  return static_cast<int32_t>(kernel.buffers.size()) + kFirstTile + tile;
}

std::vector<Buffer> ChainBuilder::TileBuffers() const {
  std::vector<Buffer> buffers;
  buffers.reserve(tiles.size());
  for (const Tile& tile : tiles) buffers.push_back({tile.dtype, Access::kReadWrite});
  return buffers;
}

Expr ChainBuilder::IndexIn(int tile) const {
  const Tile& t = tiles[tile];
  return Position(chain.queries) * t.query_stride +
         Position(t.span == Span::kKeys ? chain.keys : chain.features) * t.stride;
}

int32_t ChainBuilder::Load(int tile) {
  return b.Load(BufferOf(tile), tiles[tile].dtype, IndexIn(tile));
}

Store ChainBuilder::StoreTo(int tile, int32_t value) const {
  return {tiles[tile].span == Span::kQueries ? Store::Scope::kRow : Store::Scope::kElement,
          BufferOf(tile), IndexIn(tile), value};
}

int ChainBuilder::AddPiece(absl::Span<const Store> stores, const Axes& others,
                           const std::map<int32_t, int>& loads) {
  // A sweep over whole rows may still have a range of keys, unless those are several axes.
  const bool ranged = others == chain.keys && !(chain.whole_rows && others.size() > 1);
  return AddPiece(stores, ListAxes(section.parallel_axes()), others,
                  {chain.batch, chain.queries, ranged ? others : Axes(), {}}, loads);
}

int ChainBuilder::AddPiece(absl::Span<const Store> stores, const Axes& rows, const Axes& columns,
                           const std::array<Axes, kRoles>& roles,
                           const std::map<int32_t, int>& loads) {
  Section piece{.parallel = static_cast<int32_t>(rows.size())};
  std::vector<Expr> positions(section.rank(), 0);
  std::vector<int> numbers(section.rank());
  for (const Axes* group : {&rows, &columns}) {
    for (int axis : *group) {
      numbers[axis] = piece.rank();
      piece.extents.push_back(section.extents[axis]);
      positions[axis] = piece.axis(numbers[axis]);
    }
  }
  SectionRewriter rewriter(section, piece, std::move(positions));
  rewriter.replace = [&](int32_t id) -> std::optional<int32_t> {
    if (stand_ins.contains(id)) return rewriter.Copy(stand_ins[id]);
    const auto it = loads.find(id);
    if (it == loads.end()) return std::nullopt;
    return rewriter.Load(BufferOf(it->second), tiles[it->second].dtype,
                         rewriter.Map(IndexIn(it->second)));
  };
  for (const Store& store : stores) {
    Store& copy = rewriter.Copy(store);
    copy.axes = 0;
    if (copy.scope == Store::Scope::kAxes || columns.empty()) copy.scope = Store::Scope::kElement;
  }
  std::array<Axes, kRoles> renumbered = roles;
  for (Axes& role : renumbered) {
    for (int& axis : role) axis = numbers[axis];
  }
  const bool reduces = !piece.stages.empty();
  Kernel own{kernel.symbols, kernel.buffers, kernel.scalars, {std::move(piece)}, kernel.numerics};
  own.buffers.resize(BufferOf(0));
  for (const Buffer& buffer : TileBuffers()) own.buffers.push_back(buffer);
  out.parts.push_back(
      {.kernel = Normalize(std::move(own), /*keep_axes=*/true),
       .piece_lanes = schedule.few ? 2 * lanes : std::min(4 * lanes, schedule.queries),
       .single = renumbered[kRoleBatch],
       .ranged = !roles[kRoleN].empty()});
  // A map may transpose what it loads, and both copies of that stay in the first-level cache.
  return out.AddPiece(out.parts.size() - 1, renumbered,
                      {schedule.queries, reduces || schedule.few ? kWholeRange : 4 * lanes});
}

}  // namespace crossfuse::cpu
