// Merges the sums over parts of a row, which warps or blocks have made, and stores the results.
#include <algorithm>
#include <cmath>

#include "simt/attention/block.h"
#include "simt/emit/vectors.h"

namespace crossfuse::simt {

PartialSums MergeSums(const AttentionBlock& block, absl::Span<const PartialSums> parts) {
  Part& code = block.code;
  const DType dtype = block.chain.dtype;
  PartialSums all = parts[0];
  if (parts.size() == 1) return all;
  Lanes factors(parts.size(), block.Number(1));
  if (block.chain.softmax) {
    for (const PartialSums& part : parts.subspan(1)) {
      all.peak = code.Let(c::Combine(Combiner::kMax, dtype, all.peak, part.peak));
    }
    const Value shift = block.Shift(all.peak);
    for (int i = 0; i < parts.size(); ++i)
      factors[i] = code.Let(c::Call({Op::kExp, dtype}, {parts[i].peak - shift}));
  }
  const auto add = [&](auto term) {
    Value sum = code.Let(term(parts[0]) * factors[0]);
    for (int i = 1; i < parts.size(); ++i)
      sum = code.Let(c::Call({Op::kFma, dtype}, {term(parts[i]), factors[i], sum}));
    return sum;
  };
  if (block.chain.softmax) all.total = add([](const PartialSums& part) { return part.total; });
  for (int i = 0; i < all.sums.size(); ++i) {
    for (int lane = 0; lane < all.sums[i].size(); ++lane) {
      all.sums[i][lane] = add([&](const PartialSums& part) { return part.sums[i][lane]; });
    }
  }
  return all;
}

void FinishSums(const AttentionBlock& block, const PartialSums& all, const std::vector<int>& stores,
                const Position& position) {
  Part& code = block.code;
  const Chain& chain = block.chain;
  for (int i = 0; i < all.sums.size(); ++i) {
    Lanes sums = all.sums[i];
    if (chain.softmax) {
      // The total is at least 1, unless every score is -infinity.
      const Value reciprocal = code.Let(1 / all.total),
                  is_masked = code.Let(all.peak == block.Number(-INFINITY));
      for (Value& x : sums) x = code.Let(c::Select(is_masked, 0, x * reciprocal));
    }
    block.body.DefineResult(chain.sums[i].stage, 0, position, sums);
  }
  if (chain.softmax) {
    const Value log_sum_exp = code.Let(all.peak + c::Call({Op::kLog, chain.dtype}, {all.total}));
    block.body.DefineResult(chain.sums[0].stage, 1, position, {log_sum_exp});
  }
  block.body.EmitStores(stores, position);
}

SplitSums::SplitSums(Resources& resources, const AttentionBlock& block)
    : rows(block.Count(block.chain.batch) * block.Count(block.chain.queries)) {
  const auto allocate = [&](const Expr& each) {
    return resources.Allocate(block.chain.dtype, rows * block.schedule.parts * each);
  };
  if (block.chain.softmax) {
    peaks = allocate(1);
    totals = allocate(1);
  }
  for (int i = 0; i < block.form.CountSums(); ++i)
    sums.push_back(allocate(block.Count(block.chain.features)));
}

void SplitSums::Write(const AttentionBlock& block, const Value& part, const Value& row,
                      const Value& feature, const PartialSums& own, const Value& condition) const {
  Part& code = block.code;
  const DType dtype = block.chain.dtype;
  const Value entry = code.Let(c::Cast(c::kU64, row) * block.schedule.parts + part);
  if (!feature.has_value() && block.chain.softmax) {
    code.Assign(c::Load(peaks + entry), own.peak, condition);
    code.Assign(c::Load(totals + entry), own.total, condition);
  }
  for (int i = 0; i < own.sums.size(); ++i) {
    const Value to =
        code.Let(sums[i] + (entry * code.Uniform(block.Count(block.chain.features)) + feature));
    const int lanes = static_cast<int>(own.sums[i].size()),
              width = std::min(lanes, kMaxAccessBytes / ByteSize(dtype));
    for (int lane = 0; lane < lanes; lane += width) {
      code.Assign(PackedAt(to + lane, dtype, width), Pack(dtype, own.sums[i], lane, width),
                  condition);
    }
  }
}

// A thread takes one feature of one row, so that as many as possible wait for memory at once.
void SplitSums::EmitMerge(AttentionBlock& block) const {
  constexpr int kPartsAtOnce = 16;
  Part& code = block.code;
  BodyEmitter& body = block.body;
  const Chain& chain = block.chain;
  const Expr features = block.Count(chain.features);
  code.blocks = CeilDiv(rows * features, code.threads);
  const Value number = code.Let(code.AsIndex(code.block) * code.threads + code.thread);
  code.If(number < code.Uniform(rows * features), [&] {
    const auto [row, feature] = code.DivMod(number, features);
    const auto [matrix, query] = code.DivMod(row, block.Count(chain.queries));
    const Position position = {
        PlaceAlong(body, chain.queries, query, PlaceAlong(body, chain.batch, matrix)),
        PlaceAlong(body, chain.features, feature)};
    std::vector<PartialSums> merged, parts;
    for (int part = 0; part < block.schedule.parts; ++part) {
      const Value entry = code.Let(c::Cast(c::kU64, row) * block.schedule.parts + part);
      PartialSums& own = parts.emplace_back();
      if (chain.softmax)
        own = {code.Let(c::Load(peaks + entry)), code.Let(c::Load(totals + entry))};
      for (const Value& array : sums)
        own.sums.push_back({code.Let(c::Load(array + (entry * code.Uniform(features) + feature)))});
      if (parts.size() < std::min(kPartsAtOnce, block.schedule.parts)) continue;
      merged.push_back(MergeSums(block, parts));
      parts.clear();
    }
    PartialSums all = MergeSums(block, merged);
    FinishSums(block, all, block.form.FeatureStores(), position);
    all.sums.clear();
    code.If(feature == 0, [&] { FinishSums(block, all, block.form.RowStores(), {position.kept}); });
  });
}

}  // namespace crossfuse::simt
