#include "simt/product/main_loop.h"

#include <map>
#include <optional>
#include <utility>

#include "simt/product/operand.h"

namespace crossfuse::simt {
namespace {

using Route = Tiling::Route;

class MainLoop {
 public:
  MainLoop(Part& code, const Tiles& schedule, const Product& product, const Tiling& tiling,
           absl::Span<const int> dots)
      : code_(code), s_(schedule), product_(product), tiling_(tiling), dots_(dots) {}

  void Emit(const TilePlace& place, const Value& shared, absl::Span<const Lanes> sums) {
    AddStreams(place, shared);
    const Expr depth = product_.operands[product_.dots[dots_[0]].a].depth();
    Value begin = code_.AsIndex(0);
    end_ = code_.Uniform(depth);
    if (s_.split > 1) {
      const Value share = code_.Uniform(CeilDiv(depth, s_.depth * s_.split) * s_.depth);
      begin = code_.Let(place.part * share);
      end_ = code_.Let(c::Select(begin + share < end_, begin + share, end_));
    }

    // The tiles that this step reads: one of `stages`, and one of two.
    const Value zero = c::Constant(c::kU32, 0);
    if (copies_) {
      code_.For(zero, s_.stages - 1, 1, [&](const Value& i) { Copy(begin + i * s_.depth, i); });
    }
    Fetch(begin);
    Stage(begin, zero);
    for (auto& [number, stream] : streams_) {
      if (stream.feed.route != Route::kDirect) continue;
      for (const Value& x : stream.fetched) stream.carried.push_back(code_.Variable(x));
    }
    const Value stage = code_.Variable(zero), parity = code_.Variable(zero);
    code_.For(begin, end_, s_.depth, [&](const Value& k) {
      Step(k, code_.Let(stage), code_.Let(parity), sums);
      code_.Assign(stage, c::Select(stage == s_.stages - 1, 0, stage + 1));
      code_.Assign(parity, parity ^ 1);
    });
    if (copies_) code_.Do(c::Call({Intrinsic::kAwaitCopies}, {0}));
    code_.Barrier();
  }

 private:
  struct Stream {
    const Tiling::Feed& feed;
    std::optional<OperandEmitter> emitter;
    std::optional<SharedTile> tile;
    Value base;
    Lanes fetched, carried;  // The second are the variables that keep the first for the next trip.

    Value Slot(const Value& slot) const { return base + slot * feed.tile_bytes(); }
  };

  void AddStreams(const TilePlace& place, const Value& shared) {
    int offset = 0;
    for (int i : OperandsOf(product_, dots_)) {
      const Operand& operand = product_.operands[i];
      const Tiling::Feed& feed = tiling_.feeds[i];
      Stream& stream = streams_.try_emplace(i, feed).first->second;
      stream.emitter.emplace(code_, code_.resources.kernel, operand, feed.layout, feed.dense,
                             feed.size, feed.loads, place.batch,
                             operand.is_b ? place.first_n : place.first_m);
      if (feed.route == Route::kDirect) continue;
      std::vector<Distribution> reads;
      for (int dot : dots_) {
        if (product_.dots[dot].a == i) reads.push_back(tiling_.products[dot].a());
        if (product_.dots[dot].b == i) reads.push_back(tiling_.products[dot].b());
      }
      stream.tile.emplace(code_, feed.dtype, feed.size, feed.dense, std::vector{feed.loads}, reads);
      stream.base = code_.Let(shared + offset);
      offset += feed.slots * feed.tile_bytes();
      copies_ |= feed.route == Route::kCopied;
    }
  }

  void Copy(const Value& k, const Value& slot) {
    for (auto& [number, stream] : streams_) {
      if (stream.feed.route != Route::kCopied) continue;
      stream.emitter->Copy({code_.Let(k), end_}, *stream.tile, stream.Slot(slot));
    }
    code_.Do(c::Call({Intrinsic::kCommitCopies}));
  }

  void Fetch(const Value& k) {
    for (auto& [number, stream] : streams_) {
      if (stream.feed.route == Route::kCopied) continue;
      stream.fetched = stream.emitter->Fetch({code_.Let(k), end_});
    }
  }

  void Stage(const Value& k, const Value& slot) {
    for (auto& [number, stream] : streams_) {
      if (stream.feed.route != Route::kStaged) continue;
      Lanes elements = stream.emitter->Finish({code_.Let(k), end_}, stream.fetched);
      for (Value& x : elements) {
        x = c::Apply(Op::kCast, product_.operands[number].dtype(), stream.feed.dtype, {x});
      }
      stream.tile->Write({stream.Slot(slot)}, stream.feed.loads, elements);
    }
  }

  void Step(const Value& k, const Value& stage, const Value& parity, absl::Span<const Lanes> sums) {
    std::map<int, Lanes> arrived;
    for (const auto& [number, stream] : streams_) {
      for (const Value& x : stream.carried) arrived[number].push_back(code_.Let(x));
    }
    Fetch(k + s_.depth);
    if (copies_) code_.Do(c::Call({Intrinsic::kAwaitCopies}, {s_.stages - 2}));
    code_.Barrier();
    if (copies_) {
      Copy(k + (s_.stages - 1) * s_.depth,
           code_.Let(c::Select(stage == 0, s_.stages - 1, stage - 1)));
    }

    std::map<int, Lanes> direct;
    for (auto& [number, stream] : streams_) {
      if (stream.feed.route != Route::kDirect) continue;
      direct[number] =
          ToRegisters(code_, stream.feed.dtype, stream.emitter->Finish({k, end_}, arrived[number]));
    }
    for (int term = 0; term < s_.depth; ++term) {
      std::vector<std::tuple<int, Distribution, Lanes>> read;  // Siblings share these.
      const auto fragments = [&](int number, const Distribution& d, int depth) {
        const Stream& stream = streams_.at(number);
        if (stream.feed.route == Route::kDirect) {
          const int count = CountElements(d) / ElementsPerRegister(stream.feed.dtype);
          const auto first = direct[number].begin() + std::ptrdiff_t{term / depth} * count;
          return Lanes(first, first + count);
        }
        for (const auto& [operand, distribution, registers] : read) {
          if (operand == number && distribution == d) return registers;
        }
        const Value base = stream.Slot(stream.feed.route == Route::kCopied ? stage : parity);
        return std::get<Lanes>(
            read.emplace_back(number, d, stream.tile->Read({base, {0, term}}, d)));
      };
      for (int dot : dots_) {
        const BlockProduct& block = tiling_.products[dot];
        if (term % block.depth() != 0) continue;
        Lanes a = fragments(product_.dots[dot].a, block.a(), block.depth());
        Lanes b = fragments(product_.dots[dot].b, block.b(), block.depth());
        block.Multiply(code_, std::move(a), std::move(b), sums[dot]);
      }
    }

    Stage(k + s_.depth, parity ^ 1);
    for (const auto& [number, stream] : streams_) {
      for (int i = 0; i < stream.carried.size(); ++i)
        code_.Assign(stream.carried[i], stream.fetched[i]);
    }
  }

  Part& code_;
  const Tiles& s_;
  const Product& product_;
  const Tiling& tiling_;
  const absl::Span<const int> dots_;
  std::map<int, Stream> streams_;  // By operand.
  bool copies_ = false;
  Value end_;
};

}  // namespace

void EmitMainLoop(Part& code, const Tiles& schedule, const Product& product, const Tiling& tiling,
                  const TilePlace& place, const Value& shared, absl::Span<const int> dots,
                  absl::Span<const Lanes> sums) {
  MainLoop(code, schedule, product, tiling, dots).Emit(place, shared, sums);
}

}  // namespace crossfuse::simt
