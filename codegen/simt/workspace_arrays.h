// Arrays in the workspace that have an element for each position along some axes. The schedule's
// axis varies fastest in them, so that a vector's elements lie together.
#pragma once

#include <cstdint>
#include <string>

#include "simt/body_emitter.h"

namespace crossfuse::simt {

// `array` is a pointer, aligned as a vector is.
struct ArrayPlace {
  std::string array;
  DType dtype;
  uint64_t axes;
  const Position& position;
};

// Gives 0 where `condition` fails.
Lanes ReadArray(BodyEmitter& body, const ArrayPlace& place, const std::string& condition);
void WriteArray(BodyEmitter& body, const ArrayPlace& place, const std::string& condition,
                const Lanes& values);

}  // namespace crossfuse::simt
