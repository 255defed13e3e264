// What the parts of a chain's decomposition share: its section, its tiles, and a way to add pieces.
// A tile is a temporary that holds something for the queries of one task.
#pragma once

#include <map>
#include <vector>

#include "crossfuse/internal/section_rewriter.h"
#include "schedule/attention/schedule.h"
#include "schedule/contraction/dots.h"

namespace crossfuse::cpu {

class ChainBuilder {
 public:
  enum class Span : uint8_t { kQueries, kKeys, kFeatures };  // What a tile holds for each query.

  struct Tile {
    DType dtype;
    Span span;
    Expr query_stride, stride;  // In elements. The second is along the keys, or the features.
  };

  ChainBuilder(const MachineModel& machine, const Kernel& kernel, int section, Chain chain,
               const AttentionSchedule& schedule, Decomposition& out);

  Expr Count(const Axes& axes) const { return Roles{&section}.Count(axes); }
  Expr Position(const Axes& axes) const { return Roles{&section}.Position(axes); }

  // Gives its number.
  int AddTile(DType dtype, Span span, table::Home home = table::Home_Scratch);
  int32_t BufferOf(int tile) const;
  std::vector<Buffer> TileBuffers() const;

  // These append to `section`, and the store is that of the present position.
  int32_t Load(int tile);
  Store StoreTo(int tile, int32_t value) const;

  // Makes a piece of these stores, which runs over the batch, the queries and `others`. It loads
  // the instructions that `loads` maps to tiles, and has row stages over the keys.
  int AddPiece(absl::Span<const Store> stores, const Axes& others,
               const std::map<int32_t, int>& loads = {});
  // The same for any axes, of which `rows` are the parallel ones.
  int AddPiece(absl::Span<const Store> stores, const Axes& rows, const Axes& columns,
               const std::array<Axes, kRoles>& roles, const std::map<int32_t, int>& loads);

  const MachineModel& machine;
  const Kernel& kernel;
  const int number;  // Of the section.
  Section section;   // A copy, which grows by whatever the pieces compute.
  SectionBuilder b{section};
  Chain chain;
  const AttentionSchedule schedule;
  const int lanes;
  const Expr segment;  // The most keys in a tile.
  Decomposition& out;
  table::AttentionT& table;
  std::vector<Tile> tiles;
  std::map<int32_t, int32_t> stand_ins;  // Pieces compute the second in place of the first.

 private:
  Expr IndexIn(int tile) const;
};

}  // namespace crossfuse::cpu
