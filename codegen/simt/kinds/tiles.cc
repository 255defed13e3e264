// A block sums one tile of a product, passes the sums through shared memory, and runs the epilogue
// on vectors of them. product/ has the main loop and the chooser.
#include <algorithm>
#include <numeric>
#include <utility>

#include "crossfuse/device_api/status.h"
#include "simt/emit/section.h"
#include "simt/matrix/shared_tile.h"
#include "simt/product/main_loop.h"

namespace crossfuse::simt {
namespace {

using enum Direction;

// Blocks go down so many tiles before they go across, so that those which run together share both
// their operands in the cache.
constexpr int kBandTiles = 8;
// The loads of partial sums that a thread has in flight.
constexpr int kFinishAccesses = 16;

// Pairwise, and in one order.
Lanes AddUp(Part& code, DType dtype, std::vector<Lanes> terms) {
  for (size_t half = terms.size() / 2; half > 0; half /= 2) {
    for (size_t i = 0; i < half; ++i) {
      for (size_t lane = 0; lane < terms[i].size(); ++lane) {
        Value& sum = terms[i][lane];
        sum = code.Let(c::Combine(Combiner::kSum, dtype, sum, terms[i + half][lane]));
      }
    }
  }
  return terms[0];
}

class TileEmitter {
 public:
  TileEmitter(const Tiles& schedule, const Product& product, const Kernel& kernel)
      : s_(schedule),
        product_(product),
        facts_(kernel, product.epilogue),
        dense_(!product.m.empty() && schedule.axis == product.m.back() ? kDown : kAcross),
        count_(s_.m * s_.n / s_.lanes),
        vectors_(Coalesced({s_.m, s_.n}, dense_, s_.lanes, count_)),
        tiles_m_(CeilDiv(product.Count(product.m), s_.m)),
        tiles_n_(CeilDiv(product.Count(product.n), s_.n)),
        tiles_(product.Count(product.batch) * tiles_m_ * tiles_n_) {}

  bool LeavesPartials() const { return s_.split > 1 && !s_.cluster; }

  void EmitProduct(Part& code, const SectionArrays& arrays) {
    Resources& resources = code.resources;
    const std::optional<Tiling> tiling =
        Tiling::Make(s_, product_, resources.kernel.numerics, resources.matrix_units,
                     resources.library.Has({Intrinsic::kCommitCopies}));
    if (!tiling) return resources.status.Update(Invalid("the tiles do not suit this device"));
    code.blocks = tiles_ * s_.split;
    code.cluster = s_.cluster ? s_.split : 1;
    TilePlace place = LocateTile(code, code.Let(code.block / s_.split));
    const Value part = code.Let(code.block % s_.split);
    place.part = code.AsIndex(part);

    const Value shared = code.Let(code.AllocateRow(DType::kU8, tiling->shared_bytes));
    std::vector<Lanes> sums;
    for (const BlockProduct& block : tiling->products) sums.push_back(block.Zeros(code));
    for (const std::vector<int>& dots : product_.Loops()) {
      EmitMainLoop(code, s_, product_, *tiling, place, shared, dots, sums);
    }

    std::vector<std::pair<SharedTile, Value>> tiles;
    for (int dot = 0, offset = 0; dot < sums.size(); ++dot) {
      const BlockProduct& block = tiling->products[dot];
      const SharedTile tile(code, block.sum_type(), {s_.m * tiling->warps_k, s_.n}, dense_,
                            {block.sums()}, {vectors_});
      tile.Write({shared + offset}, block.sums(), sums[dot]);
      tiles.emplace_back(tile, shared + offset);
      offset += tile.bytes();
      if (LeavesPartials()) {
        partials_.push_back(resources.Allocate(block.sum_type(), code.blocks * (s_.m * s_.n)));
      }
    }
    const auto read = [&](int dot, const Value& vector) {
      const auto& [tile, base] = tiles[dot];
      std::vector<Lanes> terms;
      for (int peer = 0; peer < code.cluster; ++peer) {
        for (int slice = 0; slice < tiling->warps_k; ++slice) {
          terms.push_back(
              tile.Read({base, {slice * s_.m}, vector, s_.cluster ? peer : Value()}, vectors_));
        }
      }
      return AddUp(code, product_.SumType(product_.dots[dot]), std::move(terms));
    };

    // The blocks of a cluster share out the tile. None may end while another reads its sums.
    const Value barrier = c::Call({s_.cluster ? Intrinsic::kClusterBarrier : Intrinsic::kBarrier});
    const int threads = code.threads * code.cluster;
    const int unroll = std::clamp(count_ / threads, 1, s_.unroll);
    code.Do(barrier);
    BodyEmitter body(code, facts_, s_, arrays);
    code.For(s_.cluster ? part * code.threads + code.thread : code.thread, count_, threads * unroll,
             [&](const Value& first) {
               Lanes vectors;
               for (int i = 0; i < unroll; ++i) vectors.push_back(code.Let(first + i * threads));
               LeavesPartials() ? SavePartials(code, vectors, read)
                                : EmitEpilogue(body, place, vectors, read);
             });
    if (s_.cluster) code.Do(barrier);
  }

  // Each thread adds up one vector of one tile.
  void EmitFinish(Part& code, const SectionArrays& arrays) {
    const int per_tile = std::max(count_ / code.threads, 1);
    code.blocks = tiles_ * per_tile;
    const Value tile = code.Let(code.block / per_tile);
    const Value own = code.Let(code.block % per_tile * code.threads + code.thread);
    const auto read = [&](int dot, const Value& vector) {
      const DType dtype = product_.SumType(product_.dots[dot]);
      const int batch = std::min(s_.split, kFinishAccesses * Width(dtype) / s_.lanes);
      Lanes sums(s_.lanes);
      for (Value& sum : sums) sum = code.Variable(c::Constant(c::TypeOf(dtype), 0));
      code.For(tile * s_.split, (tile + 1) * s_.split, batch, [&](const Value& first) {
        std::vector<Lanes> terms;
        for (int i = 0; i < batch; ++i) terms.push_back(LoadPartial(code, dot, first + i, vector));
        const Lanes next = AddUp(code, dtype, {sums, AddUp(code, dtype, std::move(terms))});
        for (int lane = 0; lane < s_.lanes; ++lane) code.Assign(sums[lane], next[lane]);
      });
      for (Value& sum : sums) sum = code.Let(sum);
      return sums;
    };
    BodyEmitter body(code, facts_, s_, arrays);
    code.If(own < count_, [&] { EmitEpilogue(body, LocateTile(code, tile), {own}, read); });
  }

 private:
  using SumReader = absl::FunctionRef<Lanes(int dot, const Value& vector)>;

  int Width(DType dtype) const { return std::min(s_.lanes, kMaxAccessBytes / ByteSize(dtype)); }

  // The accesses of one vector are a tile's vectors apart, so that each is coalesced.
  Value Partial(int dot, const Value& block, const Value& vector, int lane) const {
    const DType dtype = product_.SumType(product_.dots[dot]);
    const Value tile = partials_[dot] + c::Cast(c::kU64, block) * (s_.m * s_.n);
    return PackedAt(tile + (vector * Width(dtype) + lane * count_), dtype, Width(dtype));
  }

  Lanes LoadPartial(Part& code, int dot, const Value& block, const Value& vector) const {
    const DType dtype = product_.SumType(product_.dots[dot]);
    Lanes sums;
    for (int lane = 0; lane < s_.lanes; lane += Width(dtype)) {
      const Value packed = code.Let(Partial(dot, block, vector, lane));
      for (int i = 0; i < Width(dtype); ++i) sums.push_back(Unpack(dtype, Width(dtype), packed, i));
    }
    return sums;
  }

  void SavePartials(Part& code, const Lanes& vectors, SumReader read) const {
    for (const Value& vector : vectors) {
      for (int dot = 0; dot < product_.dots.size(); ++dot) {
        const DType dtype = product_.SumType(product_.dots[dot]);
        const Lanes sums = read(dot, vector);
        for (int lane = 0; lane < s_.lanes; lane += Width(dtype)) {
          code.Assign(Partial(dot, code.block, vector, lane),
                      Pack(dtype, sums, lane, Width(dtype)));
        }
      }
    }
  }

  TilePlace LocateTile(Part& code, const Value& number) const {
    Value batch = code.AsIndex(0), tile = code.LetIndex(number), m, n;
    if (!product_.batch.empty()) std::tie(batch, tile) = code.DivMod(tile, tiles_m_ * tiles_n_);
    if (tiles_m_.max() <= kBandTiles || tiles_n_.max() <= 1) {
      std::tie(n, m) = code.DivMod(tile, tiles_m_);
    } else {
      const auto [band, within] = code.DivMod(tile, tiles_n_ * kBandTiles);
      const Value left = code.Let(code.Uniform(tiles_m_) - band * kBandTiles);
      const Value height = tiles_m_.divisor() % kBandTiles == 0
                               ? code.AsIndex(kBandTiles)
                               : code.Let(c::Select(left < kBandTiles, left, kBandTiles));
      n = code.Let(within / height);
      m = band * kBandTiles + (within - n * height);
    }
    return {batch, code.Let(m * s_.m), code.Let(n * s_.n)};
  }

  // Each place has one role of the two, and the kept one has the batch too.
  Position LocateVector(BodyEmitter& body, const TilePlace& tile, const Value& vector) const {
    Part& code = body.code;
    Position position;
    for (const Direction side : {kDown, kAcross}) {
      const Axes& axes = side == kDown ? product_.m : product_.n;
      const Expr count = product_.Count(axes);
      const Value line = code.Let((side == kDown ? tile.first_m : tile.first_n) +
                                  FirstAlong(code, vectors_, side, vector));
      const bool whole = count.divisor() % Along(side, {s_.m, s_.n}) == 0;
      Place& place = side == dense_ ? position.swept : position.kept;
      place = body.NewPlace(side == dense_ && !axes.empty() ? AxisBit(axes.back()) : 0,
                            whole ? true : code.Let(line < code.Uniform(count)), s_.axis, s_.lanes);
      SetPositions(body, axes, line, place);
    }
    SetPositions(body, product_.batch, tile.batch, position.kept);
    return position;
  }

  void EmitEpilogue(BodyEmitter& body, const TilePlace& tile, const Lanes& vectors,
                    SumReader read) const {
    const std::vector<int> stores = facts_.Stores(Store::Scope::kElement);
    std::vector<Position> positions;
    for (const Value& vector : vectors) {
      const Position& position = positions.emplace_back(LocateVector(body, tile, vector));
      body.IssueLoads(StoreInputs(product_.epilogue, stores), position);
    }
    for (int i = 0; i < vectors.size(); ++i) {
      for (int dot = 0; dot < product_.dots.size(); ++dot) {
        body.Define(product_.dots[dot].sums, positions[i], read(dot, vectors[i]));
      }
      body.EmitStores(stores, positions[i]);
    }
  }

  const Tiles& s_;
  const Product& product_;
  const SectionFacts facts_;
  const Direction dense_;
  const int count_;             // Of the vectors in a tile.
  const Distribution vectors_;  // As though there were a thread for each.
  const Expr tiles_m_, tiles_n_, tiles_;
  Lanes partials_;  // For each dot, a tile for each block.
};

}  // namespace

Layout Tiles::OperandLayout(const Product& product, int number) const {
  const Operand& operand = product.operands[number];
  auto first = operand_widths.begin();
  for (int i = 0; i < number; ++i) first += product.operands[i].CountAccesses();
  return {.axis = operand.VectorAxis(operand_down[number] != 0 ? kDown : kAcross),
          .lanes = operand_lanes[number],
          .widths = {first, first + operand.CountAccesses()}};
}

void Tiles::VisitFields(FieldVisitor visit) {
  visit("m", &m, PowersOfTwo(8, 256));
  visit("n", &n, PowersOfTwo(4, 256));
  visit("depth", &depth, PowersOfTwo(2, 1024));
  visit("stages", &stages, {2, 8});
  visit("warps_m", &warps_m, PowersOfTwo(1, 16));
  visit("warps_n", &warps_n, PowersOfTwo(1, 16));
  visit("split", &split, PowersOfTwo(1, 128));
  visit("cluster", &cluster);
  visit("swap", &swap);
  visit("direct", &direct);
  visit("operand_down", &operand_down, {0, 1});
  visit("operand_lanes", &operand_lanes, PowersOfTwo(1, kMaxAccessBytes));
  visit("operand_widths", &operand_widths, {0, kMaxAccessBytes});
  Layout::VisitFields(visit);
  visit("unroll", &unroll, PowersOfTwo(1, 8));
}

bool Tiles::Fits(const SectionFacts& facts) const {
  const std::optional<Product> product = Product::Read(facts.section(), swap);
  if (!product) return false;
  const size_t count = product->operands.size();
  size_t accesses = 0;
  for (const Operand& operand : product->operands) accesses += operand.CountAccesses();
  if (operand_down.size() != count || operand_lanes.size() != count ||
      operand_widths.size() != accesses) {
    return false;
  }
  for (int i = 0; i < count; ++i) {
    const Operand& operand = product->operands[i];
    Layout layout = OperandLayout(*product, i);
    if ((layout.axis < 0 && layout.lanes > 1) || (operand_down[i] != 0 && operand.period() > 1))
      return false;
    if (layout.axis < 0) layout.axis = operand.section.rank() - 1;
    if (!layout.Fits(SectionFacts(facts.kernel(), operand.section))) return false;
  }
  const auto fills = [&](const Axes& axes, int side) {
    return !axes.empty() && axis == axes.back() && lanes <= side;
  };
  return Layout::Fits(SectionFacts(facts.kernel(), product->epilogue)) && !peeled() &&
         windowed.empty() && (lanes == 1 || fills(product->m, m) || fills(product->n, n));
}

void Tiles::Emit(SectionEmitter& out) const {
  const std::optional<Product> product = Product::Read(out.facts.section(), swap);
  if (!product) return;
  TileEmitter emitter(*this, *product, out.facts.kernel());
  bool failed = false;
  out.AddPart([&](BodyEmitter& body) {
    emitter.EmitProduct(body.code, body.arrays);
    failed = !body.code.resources.status.ok();
  });
  if (failed || !emitter.LeavesPartials()) return;
  out.NextStep();
  out.AddPart([&](BodyEmitter& body) { emitter.EmitFinish(body.code, body.arrays); },
              kBlockThreads / 2);
}

}  // namespace crossfuse::simt
