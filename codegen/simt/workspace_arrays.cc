#include "simt/workspace_arrays.h"

#include <algorithm>

#include "simt/limits.h"
#include "simt/packing.h"
#include "simt/scalar_ops.h"

namespace crossfuse::simt {
namespace {

using absl::StrCat;

int Width(BodyEmitter& body, const ArrayPlace& place) {
  if (body.context().schedule.peel_site >= 0) return 1;
  return std::min(place.position.LanesAlong(place.axes), kMaxAccessBytes / ByteSize(place.dtype));
}

std::string ChunkAt(BodyEmitter& body, const ArrayPlace& place, int lane) {
  const SectionFacts& facts = body.context().facts;
  const uint64_t fastest = place.axes & AxisBit(body.context().schedule.axis);
  const Expr index =
      facts.Linear(place.axes & ~fastest) * facts.Count(fastest) + facts.Linear(fastest);
  return StrCat("*(XF_GLOBAL ", ChunkType(place.dtype, Width(body, place)), "*)(", place.array,
                " + ", body.Index(index, place.position, lane), ")");
}

}  // namespace

Lanes ReadArray(BodyEmitter& body, const ArrayPlace& place, const std::string& condition) {
  const int width = Width(body, place);
  const std::string zero = ZeroChunk(width == 1 ? 1 : width * ByteSize(place.dtype));
  Lanes lanes;
  for (int lane = 0; lane < place.position.LanesAlong(place.axes); lane += width) {
    const std::string source = ChunkAt(body, place, lane);
    const std::string chunk = body.code().Variable(ChunkType(place.dtype, width), zero);
    body.code().When(condition, StrCat(chunk, " = ", source, ";"));
    for (int element = 0; element < width; ++element) {
      lanes.push_back(
          body.code().Let(TypeName(place.dtype), Unpack(place.dtype, width, chunk, element)));
    }
  }
  return lanes;
}

void WriteArray(BodyEmitter& body, const ArrayPlace& place, const std::string& condition,
                const Lanes& values) {
  const int width = Width(body, place);
  for (int lane = 0; lane < place.position.LanesAlong(place.axes); lane += width) {
    body.code().When(condition, StrCat(ChunkAt(body, place, lane), " = ",
                                       Pack(place.dtype, values, lane, width), ";"));
  }
}

}  // namespace crossfuse::simt
