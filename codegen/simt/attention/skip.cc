// Skips the tiles that a mask removes whole. Zero times NaN is NaN, so that is right only where the
// operands are moderate (section/masks.h). One device kernel looks at the mask, once for all heads
// that share it, and at each operand, so that the main one reads two bytes for a tile that it
// skips.
#include <algorithm>

#include "simt/attention/block.h"

namespace crossfuse::simt {
namespace {

// Sets the block's flag to whether the condition holds in any of its threads.
void StoreAny(Part& code, const Value& flags, const Value& condition) {
  const Value any = c::Load(code.Scratch(c::kU32, 0, 4));
  code.Assign(any, 0, code.thread == 0);
  code.Barrier();
  code.Assign(any, 1, condition);
  code.Barrier();
  code.Assign(c::Load(flags + code.block), c::Cast(c::kU8, any), code.thread == 0);
}

Expr MaskedQueryTiles(const AttentionBlock& block) {
  const bool varies = block.form.facts.dependence(block.form.mask.value_or(Mask()).live).axes &
                      MaskOf(block.chain.queries);
  return varies ? block.query_tiles() : 1;
}

}  // namespace

TileFlags::TileFlags(Resources& resources, const AttentionBlock& block)
    : mask_batch(ListAxes(MaskOf(block.chain.batch) &
                          block.form.facts.dependence(block.form.mask.value_or(Mask()).live).axes)),
      live(resources.Allocate(
          DType::kU8, block.Count(mask_batch) * MaskedQueryTiles(block) * block.key_tiles())),
      wild_queries(
          resources.Allocate(DType::kU8, block.Count(block.chain.batch) * block.query_tiles())),
      wild_keys(
          resources.Allocate(DType::kU8, block.Count(block.chain.batch) * block.key_tiles())) {}

void TileFlags::EmitLive(AttentionBlock& block) const {
  Part& code = block.code;
  const Distribution& scores = block.shares.scores;
  code.blocks = block.Count(mask_batch) * MaskedQueryTiles(block) * block.key_tiles();
  const auto [rest, key_tile] = code.DivMod(code.LetIndex(code.block), block.key_tiles());
  const auto [matrix, query_tile] = code.DivMod(rest, MaskedQueryTiles(block));
  Range keys = block.Keys(key_tile);
  keys.lanes = block.schedule.lanes;
  keys.clamp = true;
  const Lines rows = LocateLines(block.body, scores, Direction::kDown, block.Queries(query_tile),
                                 PlaceAlong(block.body, mask_batch, matrix));
  const Lines columns = LocateLines(block.body, scores, Direction::kAcross, keys);
  const std::vector<TileVector> vectors = ListVectors(scores, rows, columns);
  const int32_t condition = block.form.mask.value_or(Mask()).live;
  IssueTile(block.body, condition, vectors);
  Value any = false;
  for (const Value& own : ComputeTile(block.body, condition, vectors)) any = code.Let(any | own);
  StoreAny(code, live, any);
}

void TileFlags::EmitWild(AttentionBlock& block, bool of_keys) const {
  Part& code = block.code;
  const Expr tiles = of_keys ? block.key_tiles() : block.query_tiles();
  code.blocks = block.Count(block.chain.batch) * tiles;
  const auto [matrix, tile] = code.DivMod(code.LetIndex(code.block), tiles);
  block.batch = PlaceAlong(block.body, block.chain.batch, matrix);
  const AttentionMemory memory(block.form, block.schedule, code.resources.matrix_units);
  const Mask mask = block.form.mask.value_or(Mask());
  Value wild = false;
  for (int i = 0; i < block.form.operands.size(); ++i) {
    const AttentionForm::Operand& operand = block.form.operands[i];
    const bool matters = std::ranges::any_of(mask.moderate, [&](int32_t value) {
      return value == operand.value || BeforeWidening(block.body.section, value) == operand.value;
    });
    if (!matters || operand.of_keys != of_keys) continue;
    for (int slice = 0; slice < (operand.of_sum ? block.schedule.slices : 1); ++slice) {
      block.first_feature = code.AsIndex(slice * block.schedule.features);
      wild = code.Let(wild | OperandTile(block, memory, i).IsWild(tile));
    }
  }
  StoreAny(code, of_keys ? wild_keys : wild_queries, wild);
}

Value TileFlags::NextTile(const AttentionBlock& block, const Value& query_tile, const Value& first,
                          const Value& end) const {
  Part& code = block.code;
  const auto number = [&](const Axes& axes, const Expr& each) {
    return block.body.Index(LinearPosition(block.body.section, MaskOf(axes)) * each, {block.batch});
  };
  const Expr query_tiles = MaskedQueryTiles(block), key_tiles = block.key_tiles();
  Value own_live = live + number(mask_batch, query_tiles * key_tiles);
  if (query_tiles != 1) own_live = own_live + query_tile * code.Uniform(key_tiles);
  own_live = code.Let(own_live);
  const Value own_keys = code.Let(wild_keys + number(block.chain.batch, key_tiles));
  const Value own_queries = code.Let(
      c::Load(wild_queries + (number(block.chain.batch, block.query_tiles()) + query_tile)));
  const Value tile = code.Variable(first);
  code.While(tile < end, [&] {
    code.Break((own_queries | c::Load(own_live + tile) | c::Load(own_keys + tile)) != 0);
    code.Assign(tile, tile + 1);
  });
  return code.Let(tile);
}

}  // namespace crossfuse::simt
