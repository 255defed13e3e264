// Elements as they lie in a chunk, which is what one access moves.
#pragma once

#include <string>

#include "simt/code.h"

namespace crossfuse::simt {

inline constexpr absl::string_view kWordNames[] = {".x", ".y", ".z", ".w"};

// The type of a chunk of `width` elements.
std::string ChunkType(DType dtype, int width);
// A chunk of `width` of the values, from number `first` on.
std::string Pack(DType dtype, const Lanes& values, int first, int width);
std::string Unpack(DType dtype, int width, const std::string& chunk, int element);
std::string ZeroChunk(int bytes);

}  // namespace crossfuse::simt
