// A matrix in shared memory, through which a block's threads exchange one Distribution for another.
//
// Its rows have no padding. Instead the 16-byte pieces of each 128 bytes are permuted, by an
// exclusive or with bits of the row's number, which are chosen so that the accesses that the tile
// was made for have no bank conflicts. With rows of 128 bytes that ldmatrix reads down a column:
//
//   row 0:  0 1 2 3 4 5 6 7      row 1:  1 0 3 2 5 4 7 6      row 2:  2 3 0 1 6 7 4 5
#pragma once

#include <vector>

#include "simt/matrix/distribution.h"

namespace crossfuse::simt {

class SharedTile {
 public:
  // The sizes are powers of two, and elements are neighbours in memory along `dense`. Any
  // distribution can write or read the tile, and those that are listed do so without conflicts
  // wherever a permutation of whole pieces can achieve that.
  SharedTile(Part& code, DType dtype, Offset size, Direction dense,
             absl::Span<const Distribution> writes, absl::Span<const Distribution> reads);

  int bytes() const { return size_.row * size_.column * ByteSize(dtype_); }

  // The same memory, with rows and columns exchanged.
  SharedTile Transposed() const {
    SharedTile other = *this;
    other.size_ = {size_.column, size_.row};
    other.dense_ = Other(dense_);
    return other;
  }

  // One copy of the tile, and the part of it that a distribution is laid over.
  struct View {
    Value base;    // A pointer to u8 in shared memory, aligned to 16 bytes.
    Offset at;     // It has no bit in common with the distribution's offsets.
    Value thread;  // A u32 to use in place of the thread's number, if any.
    Value peer;    // For Read: the block of the cluster whose copy it is, if any.
  };

  // Of the element that lies `offset` from the thread's first. It points to u8.
  Value Address(const View& view, const Distribution& d, Offset offset) const;
  // Both make the widest accesses that they can.
  void Write(const View& view, const Distribution& d, const Lanes& elements) const;
  // Gives registers, as ToRegisters does. Where the device loads whole tiles and `d` has their
  // form, every thread of a subgroup must get here together.
  Lanes Read(const View& view, const Distribution& d) const;

 private:
  int ByteOffset(Offset offset) const;
  int Swizzle(int byte_offset) const;
  int Width(const Distribution& d) const;
  std::optional<Distribution> TileRows(const Distribution& d) const;
  Lanes ReadTiles(const View& view, const Distribution& rows, int registers) const;
  Value ReadVector(const View& view, const Value& address, int width) const;

  Part& code_;
  DType dtype_;
  Offset size_;
  Direction dense_;
  std::vector<int> masks_;  // By bit of a byte's offset: the other bits that it flips.
};

// Starts to copy 4, 8 or 16 aligned bytes to shared memory, or to write zeros there unless they are
// `wanted`. The library must have Intrinsic::kCommitCopies.
Value CopyAsync(const Value& to, const Value& from, int bytes, const Value& wanted);

}  // namespace crossfuse::simt
