// Moving tiles between memory and the scratchpad.
#pragma once

#include <cstdint>

#include "tile/frame.h"

namespace crossfuse::tile {

// One load or store of one step.
class Transfer {
 public:
  Transfer(Frame& frame, const Instr& load, const Shape& shape);
  Transfer(Frame& frame, const Store& store, const Shape& shape);

  // A load starts before the step computes, and finishes when its value is needed.
  void StartLoad();
  Value FinishLoad();

  // Whether a value that is computed in the output region can be stored from there as it is.
  bool StoresInPlace() const;
  // A store is staged while the step computes, and sent afterwards.
  void Stage(const Value& value);
  void Send();

 private:
  enum class Path : uint8_t {
    kBlock,       // One copy of contiguous lines.
    kTransposed,  // One copy that is contiguous across the lines, and a gather.
    kStrided,     // Each element is an aligned block of its own, and a gather packs them.
    kLines,       // A copy for each line, wherever it starts and however much of it is valid.
    kElements,    // The scalar unit.
  };

  Transfer(Frame& frame, int buffer, const Expr& index, const Guard& guard, const Shape& shape,
           const Store* store);
  Path Classify() const;
  std::string Address(uint64_t looped) const;
  std::string Bytes(int axis) const;
  Slot AllocateStaging(Frame::Region region);
  void Move(absl::string_view direction);
  void Gather(const Slot& to, const Slot& from, const std::string& offsets,
              const std::string& count);
  void LoadLines();
  void StoreElements(const Value& value);

  Frame& frame_;
  const int buffer_;
  const DType dtype_;
  const int bytes_;
  const Expr& index_;
  const Guard& guard_;
  const Shape shape_;
  const Store* const store_;
  const Path path_;
  Slot staging_;
};

}  // namespace crossfuse::tile
