// How the tiles of attention are shared among threads, and how its operands get to shared memory.
#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

#include "simt/attention/block.h"
#include "simt/emit/vectors.h"

namespace crossfuse::simt {

using enum Direction;

std::optional<AttentionShares> AttentionShares::Make(const AttentionForm& form, const Attention& a,
                                                     absl::Span<const MatrixUnit> units) {
  const AttentionForm::Units found = form.FindUnits(units);
  const int lanes = WarpLanes(found.either()), query_warps = a.threads / lanes / a.key_warps;
  if (query_warps == 0 || a.queries < query_warps * Attention::kStep / 2 ||
      a.keys < a.key_warps * lanes / 8)
    return std::nullopt;
  const int warp_queries = a.queries / query_warps, warp_keys = a.keys / a.key_warps;
  const auto unit_of = [&](const MatrixUnit* unit, int columns, Direction dense) {
    return unit != nullptr
               ? *unit
               : FmaUnit(form.chain.dtype, lanes, {warp_queries, columns}, kAcross, dense);
  };
  const MatrixUnit scores = unit_of(
      found.scores, warp_keys, !form.chain.scores.empty() && a.IsTransposed(1) ? kDown : kAcross);
  const MatrixUnit sums =
      unit_of(found.sums, a.chunk(), a.IsTransposed(form.ValuesOf(0)) ? kAcross : kDown);
  if (warp_queries < std::max(scores.m, sums.m) || warp_keys < std::max(scores.n, sums.k) ||
      a.chunk() < sums.n || Attention::kStep < scores.k) {
    return std::nullopt;
  }
  AttentionShares s = {
      BlockProduct(scores, {.m = a.queries, .n = warp_keys, .warps_m = query_warps}),
      BlockProduct(sums, {.m = a.queries, .n = a.chunk(), .warps_m = query_warps})};
  const auto extend = [&](Distribution d, Direction direction, int step) {
    for (int n = 1; n < a.key_warps; n *= 2) d.threads.push_back(Step(direction, n * step));
    return d;
  };
  s.queries = extend(s.score_product.a(), kDown, 0);
  s.keys = extend(s.score_product.b(), kDown, warp_keys);
  s.scores = extend(s.score_product.sums(), kAcross, warp_keys);
  s.weights = extend(s.sum_product.a(), kAcross, warp_keys);
  s.values = extend(s.sum_product.b(), kAcross, warp_keys);
  s.sums = extend(s.sum_product.sums(), kDown, a.queries);
  s.warp_keys = warp_keys;
  s.lane_bits = std::countr_zero<unsigned>(lanes);
  // A thread rescales its sums by the scores that it has itself.
  const auto row = [](Offset bit) { return bit.row; };
  const bool same_rows = std::ranges::equal(s.score_product.sums().threads,
                                            s.sum_product.sums().threads, {}, row, row);
  return same_rows && RunLength(s.scores, kAcross, a.lanes) == a.lanes ? std::optional(s)
                                                                       : std::nullopt;
}

Value AttentionBlock::Shift(const Value& peak) const {
  return code.Let(c::Select(peak == Number(-INFINITY), 0, peak));
}

// A weight that is rounded to 16 bits hides the error of scaling its exponent, and may be flushed.
Value AttentionBlock::Weight(const Value& x, const Value& shift) const {
  const bool is_rounded =
      form.CountSums() > 0 && ByteSize(body.section.body[chain.sums[0].of_keys].dtype) == 2;
  if (!is_rounded) return code.Let(c::Call({Op::kExp, chain.dtype}, {x - shift}));
  const c::Function rough = {Intrinsic::kRoughExp2}, exact = {Op::kExp2, chain.dtype};
  return code.Let(c::Call(code.resources.library.Has(rough) ? rough : exact,
                          {(x - shift) * Number(std::numbers::log2e)}));
}

OperandTile::OperandTile(const AttentionBlock& block, const AttentionMemory& memory, int operand)
    : block_(block),
      operand_(block.form.operands[operand]),
      tile_(memory.operands[operand]),
      dense_(block.schedule.IsTransposed(operand) ? kDown : kAcross),
      lanes_(block.schedule.operand_lanes[operand]),
      loads_(Coalesced(tile_.size, dense_, lanes_, block.code.threads)) {}

// The values are read the other way round, so their permutation is chosen that way.
SharedTile OperandTile::MakeShared() const {
  const AttentionShares& shares = block_.shares;
  if (!operand_.of_sum) {
    return {block_.code, tile_.dtype, tile_.size,
            dense_,      {loads_},    {operand_.of_keys ? shares.keys : shares.queries}};
  }
  const Offset size = {tile_.size.column, tile_.size.row};
  const Distribution loads = Coalesced(size, Other(dense_), lanes_, block_.code.threads);
  return SharedTile(block_.code, tile_.dtype, size, Other(dense_), {loads}, {shares.values})
      .Transposed();
}

Lines OperandTile::LocateRows(const Value& tile) const {
  Range range = operand_.of_keys ? block_.Keys(tile) : block_.Queries(tile);
  range.lanes = dense_ == kDown ? lanes_ : 1;
  return LocateLines(block_.body, loads_, kDown, range, block_.batch);
}

Lines OperandTile::LocateColumns() const {
  const int lanes = dense_ == kAcross ? lanes_ : 1;
  Range range = {operand_.columns, block_.code.AsIndex(0), tile_.size.column, lanes};
  if (operand_.of_sum && block_.schedule.slices > 1) {
    range.first = block_.first_feature;
    range.size *= block_.schedule.slices;
  }
  return LocateLines(block_.body, loads_, kAcross, range);
}

// Whatever lies beyond the keys or the columns is zero, and so adds nothing to any dot.
void OperandTile::Copy(const Value& tile, const SharedTile& to, const Value& base) const {
  BodyEmitter& body = block_.body;
  Part& code = block_.code;
  const Lines rows = LocateRows(tile), columns = LocateColumns();
  const std::vector<TileVector> vectors = ListVectors(loads_, rows, columns);
  const Instr& instr = body.section.body[operand_.value];
  const int access = body.facts.AccessOf(operand_.value), bytes = lanes_ * ByteSize(instr.dtype);
  // The width of a load that stays still along these vectors is that of some other use.
  const bool moves =
      vectors[0].position.LanesAlong(body.facts.dependence(operand_.value).axes) == lanes_;
  if (instr.kind == Instr::Kind::kLoad && instr.dtype == tile_.dtype &&
      (lanes_ == 1 || (moves && body.layout.widths[access] == lanes_)) && bytes >= 4 &&
      code.resources.library.Has({Intrinsic::kCommitCopies})) {
    const MemoryAccess& load = body.facts.accesses()[access];
    for (const TileVector& vector : vectors) {
      const Value wanted = vector.position.valid() & body.MayAccess(load, vector.position);
      code.Do(CopyAsync(to.Address({base}, loads_, vector.first),
                        body.Address(load, vector.position), bytes, wanted),
              IsFirstHolder(code, loads_, code.thread));
    }
    return;
  }
  IssueTile(body, operand_.value, vectors);
  Lanes elements = ComputeTile(body, operand_.value, vectors);
  for (const TileVector& vector : vectors) {
    const Value valid = vector.position.valid();
    const bool is_zero =
        valid.is_true() ||
        (instr.kind == Instr::Kind::kLoad &&
         c::Same(valid, vector.position.ValidAlong(body.facts.dependence(operand_.value).axes)));
    for (int element : vector.elements) {
      Value& x = elements[element];
      x = code.Let(c::Apply(Op::kCast, instr.dtype, tile_.dtype, {x}));
      if (!is_zero) x = code.Let(c::Select(valid, x, 0));
    }
  }
  to.Write({base}, loads_, elements);
}

Value OperandTile::IsWild(const Value& tile) const {
  Part& code = block_.code;
  const Lines rows = LocateRows(tile), columns = LocateColumns();
  const std::vector<TileVector> vectors = ListVectors(loads_, rows, columns);
  const DType dtype = block_.body.section.body[operand_.value].dtype, wide = block_.chain.dtype;
  IssueTile(block_.body, operand_.value, vectors);
  const Lanes elements = ComputeTile(block_.body, operand_.value, vectors);
  Value wild = false;
  for (const TileVector& vector : vectors) {
    Value moderate = true;
    for (int element : vector.elements) {
      const Value x = code.Let(c::Apply(Op::kCast, dtype, wide, {elements[element]}));
      moderate = moderate & (c::Apply(Op::kAbs, wide, wide, {x}) < block_.Number(kModerate));
    }
    wild = code.Let(wild | (vector.position.valid() & ~moderate));
  }
  return wild;
}

}  // namespace crossfuse::simt
