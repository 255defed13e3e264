// Bounds a block's keys by a guard such as `query - key >= 0`. A linear condition has its extremes
// at the corners of a tile.
#include "simt/attention/block.h"

namespace crossfuse::simt {

KeyRange::KeyRange(const AttentionBlock& block, const Value& query_tile, const Value& part) {
  Part& code = block.code;
  const Chain& chain = block.chain;
  const Attention& schedule = block.schedule;
  const auto greater = [&](const Value& a, const Value& b) {
    return code.Let(c::Select(a > b, a, b));
  };
  const auto lesser = [&](const Value& a, const Value& b) {
    return code.Let(c::Select(a < b, a, b));
  };
  Value first_key = code.AsSigned(0),
        last_key = code.AsSigned(code.Uniform(block.Count(chain.keys) - 1));
  if (!block.form.guard().empty() && block.form.HasDiagonal()) {
    const Value first = block.Queries(query_tile).first;
    const Value last = lesser(code.Let(first + (schedule.queries - 1)),
                              code.Uniform(block.Count(chain.queries) - 1));
    for (const Value& query : {first, last})
      corners.push_back(PlaceAlong(block.body, chain.queries, query, block.batch));
    const Place origin = PlaceAlong(block.body, chain.keys, code.AsIndex(0));
    for (const Expr& condition : block.form.guard()) {
      if (chain.stores_elements) break;  // Those beyond the diagonal are stored too.
      const Value at_first = block.Evaluate(condition, {corners[0], origin});
      const Value most = greater(at_first, block.Evaluate(condition, {corners[1], origin}));
      const std::optional<Expr> stride = StrideOf(condition, chain.keys[0]);
      if (stride == Expr(1)) first_key = greater(first_key, code.Let(0 - most));
      if (stride == Expr(-1)) last_key = lesser(last_key, greater(most, code.AsSigned(-1)));
    }
  }
  begin = code.Let(code.AsIndex(first_key) / schedule.keys);
  end = code.Let((code.AsIndex(last_key) + schedule.keys) / schedule.keys);
  if (schedule.parts == 1) return;
  const Value span = code.Uniform(CeilDiv(block.key_tiles(), schedule.parts));
  begin = greater(begin, code.Let(part * span));
  end = lesser(end, code.Let(part * span + span));
}

Value KeyRange::IsRagged(const AttentionBlock& block, const Value& tile) const {
  Part& code = block.code;
  if (!block.form.guard().empty() && corners.empty()) return true;
  const Value first = block.Keys(tile).first, last = code.Let(first + (block.schedule.keys - 1));
  Value ragged = last >= code.Uniform(block.Count(block.chain.keys));
  for (const Value& key : {first, last}) {
    const Place place = PlaceAlong(block.body, block.chain.keys, key);
    for (const Place& query : corners) {
      for (const Expr& condition : block.form.guard())
        ragged = ragged | (block.Evaluate(condition, {query, place}) < 0);
    }
  }
  return code.Let(ragged);
}

}  // namespace crossfuse::simt
