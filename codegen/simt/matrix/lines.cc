#include "simt/matrix/lines.h"

#include <tuple>
#include <utility>

namespace crossfuse::simt {

Place PlaceAlong(BodyEmitter& body, const Axes& axes, Value number, const Place& within, int lanes,
                 const Value& valid) {
  Place place = body.NewPlace(MaskOf(axes) | within.axes, within.valid & valid, Last(axes), lanes);
  for (int axis : ListAxes(within.axes)) place.first[axis] = within.first[axis];
  for (int i = static_cast<int>(axes.size()) - 1; i >= 0; --i) {
    Value own = number;
    if (i > 0) std::tie(number, own) = body.code.DivMod(number, body.section.extents[axes[i]]);
    place.first[axes[i]] = body.code.LetIndex(own);
  }
  return place;
}

Lines LocateLines(BodyEmitter& body, const Distribution& d, Direction side, const Range& range,
                  const Place& within) {
  Part& code = body.code;
  const Expr count = body.facts.Count(MaskOf(range.axes));
  const Value first = code.LetIndex(range.first + FirstAlong(code, d, side, code.thread));
  Lines lines;
  for (int element = 0; element < CountElements(d); ++element) {
    const int distance = Along(side, OffsetOf(d, element));
    if (distance % range.lanes != 0 || lines.contains(distance)) continue;
    const Value number = code.Let(first + distance);
    const bool overhangs = count == 0 || count.divisor() % range.size != 0;
    const Value inside = overhangs ? code.Let(number < code.Uniform(count)) : true;
    const Value at = overhangs && range.clamp
                         ? code.Let(c::Select(inside, number, code.Uniform(count - range.lanes)))
                         : number;
    lines[distance] = {
        PlaceAlong(body, range.axes, at, within, range.lanes, range.clamp ? true : inside), number,
        inside};
  }
  return lines;
}

std::vector<TileVector> ListVectors(const Distribution& d, const Lines& rows,
                                    const Lines& columns) {
  const int down = rows.at(0).place.lanes, across = columns.at(0).place.lanes;
  std::vector<TileVector> vectors;
  for (Run& run : Runs(d, down > 1 ? Direction::kDown : Direction::kAcross, down * across)) {
    const Line &row = rows.at(run.first.row), &column = columns.at(run.first.column);
    vectors.push_back({std::move(run), {row.place, column.place}, &row, &column});
  }
  return vectors;
}

Lanes ComputeTile(BodyEmitter& body, int32_t value, absl::Span<const TileVector> vectors) {
  Lanes elements(vectors.size() * vectors.front().elements.size());
  for (const TileVector& vector : vectors) {
    const Lanes lanes = body.Get(value, vector.position);
    for (int i = 0; i < vector.elements.size(); ++i) elements[vector.elements[i]] = At(lanes, i);
  }
  return elements;
}

void IssueTile(BodyEmitter& body, int32_t value, absl::Span<const TileVector> vectors) {
  for (const TileVector& vector : vectors) body.IssueLoads({value}, vector.position);
}

Value ShuffleXor(c::Code& code, DType dtype, const Value& x, int bits) {
  const Value own = code.Let(c::ToBits(dtype, x));
  const auto word = [&](int i) {
    return code.Let(c::Call({Intrinsic::kShuffleXor}, {c::Cast(c::kU32, own >> 32 * i), bits}));
  };
  Value other = word(0);
  if (ByteSize(dtype) == 8) other = (c::Cast(c::kU64, word(1)) << 32) | other;
  return code.Let(c::FromBits(dtype, other));
}

Value Add(c::Code& code, DType dtype, const Value& a, const Value& b) {
  return code.Let(c::Apply(Op::kAdd, dtype, dtype, {a, b}));
}

}  // namespace crossfuse::simt
