#include "simt/product/tiling.h"

#include <algorithm>

#include "simt/machine_model.h"
#include "simt/product/operand.h"

namespace crossfuse::simt {

using enum Direction;

// Where a thread has a few terms of one line, it reads those of several instructions at once.
static int SharedRun(const MatrixUnit& unit) {
  const int vector = kMaxAccessBytes / ByteSize(unit.a_type);
  const bool is_one_line = OwnTerms(unit) == CountElements(unit.a);
  return is_one_line && CanReorderTerms(unit) && OwnTerms(unit) < vector ? vector : 0;
}

std::optional<Tiling> Tiling::Make(const Tiles& s, const Product& product, const Numerics& numerics,
                                   absl::Span<const MatrixUnit> units, bool async_copies) {
  const int lanes = WarpLanes(FirstUnit(product, numerics, units));
  const Offset warp = {s.m / s.warps_m, s.n / s.warps_n};
  Tiling tiling = {.warps_k = s.threads / lanes / s.warps_m / s.warps_n};
  if (tiling.warps_k == 0 || warp.row < 8 || warp.column < lanes / 8) return std::nullopt;

  int run = 0;
  for (int i = 0; i < product.operands.size(); ++i) {
    const Operand& operand = product.operands[i];
    Feed& feed = tiling.feeds.emplace_back();
    feed.layout = s.OperandLayout(product, i);
    feed.dense = s.operand_down[i] != 0 ? kDown : kAcross;
    feed.size = {operand.is_b ? s.n : s.m, s.depth};
    const int vector = feed.layout.lanes * operand.period();
    if (vector > Along(feed.dense, feed.size)) return std::nullopt;
    feed.loads = Coalesced(feed.size, feed.dense, vector, s.threads);
    if (!s.direct || operand.is_b) continue;
    if (feed.dense != kAcross) return std::nullopt;
    feed.route = Route::kDirect;
    run = std::max({run, vector, 2 * ElementsPerRegister(operand.dtype())});
  }

  std::vector<bool> is_typed(tiling.feeds.size());
  for (const Product::Dot& dot : product.dots) {
    Feed &a = tiling.feeds[dot.a], &b = tiling.feeds[dot.b];
    const MatrixUnit* found =
        FindUnit(units, product.operands[dot.a].dtype(), product.operands[dot.b].dtype(), numerics);
    const MatrixUnit unit =
        found != nullptr ? *found : FmaUnit(product.SumType(dot), lanes, warp, a.dense, b.dense);
    const bool can_be_direct = found != nullptr && CanReorderTerms(unit) && run >= OwnTerms(unit) &&
                               unit.a_type == product.operands[dot.a].dtype();
    if (warp.row < unit.m || warp.column < unit.n || (s.direct && !can_be_direct)) {
      return std::nullopt;
    }
    const BlockProduct& block = tiling.products.emplace_back(
        unit, BlockProduct::Shape{s.m, s.n, s.warps_m, s.warps_n, tiling.warps_k,
                                  s.direct ? run : SharedRun(unit)});
    if (block.depth() > s.depth) return std::nullopt;
    for (const auto& [i, dtype] : {std::pair(dot.a, unit.a_type), {dot.b, unit.b_type}}) {
      if (is_typed[i] && tiling.feeds[i].dtype != dtype) return std::nullopt;
      is_typed[i] = true;
      tiling.feeds[i].dtype = dtype;
    }
    if (s.direct) {
      a.loads = block.a();
      AppendBits(a.loads.elements, kAcross, block.depth(), s.depth);
    }
    tiling.sum_bytes += int64_t{s.m} * s.n * tiling.warps_k * ByteSize(block.sum_type());
  }

  tiling.shared_bytes = tiling.sum_bytes;
  for (const std::vector<int>& loop : product.Loops()) {
    int64_t bytes = 0;
    for (int i : OperandsOf(product, loop)) {
      Feed& feed = tiling.feeds[i];
      if (feed.route == Route::kDirect) continue;
      const Operand& operand = product.operands[i];
      if (async_copies && feed.dtype == operand.dtype() && CanCopy(operand, feed.layout)) {
        feed.route = Route::kCopied;
      }
      feed.slots = feed.route == Route::kCopied ? s.stages : 2;
      bytes += int64_t{feed.slots} * feed.tile_bytes();
    }
    tiling.shared_bytes = std::max(tiling.shared_bytes, bytes);
  }
  return tiling;
}

const MatrixUnit* FirstUnit(const Product& product, const Numerics& numerics,
                            absl::Span<const MatrixUnit> units) {
  for (const Product::Dot& dot : product.dots) {
    const DType a = product.operands[dot.a].dtype(), b = product.operands[dot.b].dtype();
    if (const MatrixUnit* unit = FindUnit(units, a, b, numerics)) return unit;
  }
  return nullptr;
}

std::vector<int> OperandsOf(const Product& product, absl::Span<const int> dots) {
  std::vector<int> operands;
  for (int dot : dots) {
    for (int operand : {product.dots[dot].a, product.dots[dot].b}) {
      if (std::ranges::count(operands, operand) == 0) operands.push_back(operand);
    }
  }
  return operands;
}

}  // namespace crossfuse::simt
