// The table of launch_table.fbs in memory, and the tiles that it gives at the sizes of a launch.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "crossfuse/device_api/kernel.h"
#include "launch_table_generated.h"

namespace crossfuse::cpu {

inline constexpr char kLaunchTableSymbol[] = "crossfuse_launch_table";

// The symbols that follow the kernel's own in a table's expressions: how many tiles lie along the
// inner axes, how many along the parallel axes, and the tile's size along each axis.
enum TileVariable { kParts, kBlocks, kFirstTileSize };

// A contraction's roles and temporaries, in the order of a table's lists. Each dot has sums.
// A link of a chain has one dot, and the chain's tiles follow.
enum Role { kRoleBatch, kRoleM, kRoleN, kRoleK, kRoles };
enum Temporary { kPackedA, kPackedB, kFirstSums, kFirstTile };

inline constexpr int kWholeRange = 0;  // As a role's tile: one call takes any range, even none.
inline constexpr int kKeyUnit = 16;    // A chain cuts its keys at multiples of this.

struct LaunchTable : table::LaunchTableT {
  std::vector<Expr> expr_list;
};

// The bytes start with their own size. Reading checks every number that indexes something.
std::string WriteLaunchTable(LaunchTable table, const Kernel& kernel);
absl::StatusOr<LaunchTable> ReadLaunchTable(const void* bytes, const Kernel& kernel);

struct Tiling {
  std::vector<int64_t> extents, tile;
  int64_t parts = 1, blocks = 1, tiles = 1;
  double work = 0;
  bool serial = false;  // Tiles could write the same element, so one thread takes them in order.
  std::vector<int64_t> array_bytes;
};

// The size of each of a routine's arrays.
std::vector<int64_t> ArrayBytes(const LaunchTable& table, const table::RoutineT& routine,
                                absl::Span<const int64_t> symbols, int64_t parts, int64_t blocks,
                                absl::Span<const int64_t> tile);

// The thread count plays no part in this, so it cannot change a result.
Tiling TileGrid(const LaunchTable& table, const table::RoutineT& routine,
                const table::PhaseT& phase, absl::Span<const int64_t> symbols);

}  // namespace crossfuse::cpu
