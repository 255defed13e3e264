// Moving tiles between memory and the scratchpad.
#pragma once

#include <cstdint>

#include "crossfuse/internal/accesses.h"
#include "tile/builder.h"

namespace crossfuse::tile {

// One load or store of one step.
class Transfer {
 public:
  Transfer(TileBuilder& b, MemoryAccess access, const Layout& layout);

  // A load starts before the step computes, and finishes when its value is needed.
  void StartLoad();
  Tile FinishLoad();

  // Whether a tile that is computed in the output region can be stored from there as it is.
  bool StoresDirectly() const;
  // A store is put in the output region while the step computes, and sent afterwards.
  void PrepareStore(const Tile& tile);
  void SendStore();

 private:
  // The examples are for lines along i0 and lanes along i1.
  enum class Path : uint8_t {
    kBlock,       // x[i0*s + i1]: one copy of contiguous lines.
    kTransposed,  // x[i0 + i1*s]: one copy that is contiguous across the lines, and a gather.
    kStrided,     // x[i1*3]: each element is an aligned block of its own, and a gather packs them.
    kLines,       // x[v0*s + i1], or a pad: a copy for each line, of as much of it as is valid.
    kElements,    // x[i1 // 3], or a scatter: the scalar unit.
  };

  Path ChoosePath() const;
  bool Gathers() const { return path_ == Path::kTransposed || path_ == Path::kStrided; }
  Value Address(uint64_t looped) const;
  Value StrideBytes(int axis) const;
  Value StagedLine(int line_bytes) const;
  void AllocateStaging(Region region);
  void Move(Primitive direction);
  void Gather(const Storage& to, const Storage& from, const Value& offsets, const Value& count);
  void LoadLines();
  void StoreElements(const Tile& tile);

  TileBuilder& b_;
  const MemoryAccess access_;
  const DType dtype_;
  const int bytes_;
  const Layout layout_;
  const Path path_;
  Storage staging_;  // The elements as they are copied, in memory's type and order.
};

}  // namespace crossfuse::tile
