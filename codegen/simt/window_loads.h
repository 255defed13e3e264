// Loads whose vectors are strided or misaligned, and which still make 16-byte accesses. Each reads
// the aligned stretch of memory that holds its vector, its window, and cuts the elements out.
#pragma once

#include <string>

#include "simt/body_emitter.h"

namespace crossfuse::simt {

// Issues the accesses of the window that starts at the site `leader`, where `wanted` holds.
Lanes FetchWindow(BodyEmitter& body, int leader, const Position& position,
                  const std::string& wanted);

// The site's vector, packed as an ordinary access would give it. `fetched` is its window's.
std::string CutFromWindow(BodyEmitter& body, int site, const Position& position,
                          const Lanes& fetched);

}  // namespace crossfuse::simt
