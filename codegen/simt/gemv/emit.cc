// Writes a Gemv. Weights go from memory straight to the registers that multiply them, and the only
// exchange between threads is that of the finished sums.
#include <algorithm>
#include <utility>

#include "simt/emit/section.h"
#include "simt/gemv/form.h"
#include "simt/matrix/block_product.h"
#include "simt/matrix/lines.h"
#include "simt/matrix/shared_tile.h"
#include "simt/product/pairs.h"

namespace crossfuse::simt {
namespace {

using enum Direction;

// How a block's threads share one step of a loop.
struct Shares {
  Distribution weights;  // Of [rows, terms].
  Distribution inputs;   // Of [tokens, terms].
  Distribution sums;     // Of [rows, tokens]. Threads that hold the same sums each have a part.
  int rows = 1, terms = 1;
  bool by_unit = false;  // Then a warp has no parts to add, and later warps have rows of their own.
};

Shares ShareByThreads(int threads, int team, int rows, int tokens, int run, bool across) {
  Shares s = {.rows = rows * threads / team, .terms = run * team};
  if (across) AppendBits(s.weights.threads, kDown, rows, s.rows);
  AppendBits(s.weights.threads, kAcross, run, s.terms);
  if (!across) AppendBits(s.weights.threads, kDown, rows, s.rows);
  for (Offset bit : s.weights.threads) {
    s.inputs.threads.push_back({0, bit.column});
    s.sums.threads.push_back({bit.row, 0});
  }
  for (Distribution* d : {&s.weights, &s.inputs}) AppendBits(d->elements, kAcross, 1, run);
  for (Distribution* d : {&s.weights, &s.sums}) AppendBits(d->elements, kDown, 1, rows);
  AppendBits(s.inputs.elements, kDown, 1, tokens);
  AppendBits(s.sums.elements, kAcross, 1, tokens);
  return s;
}

// A block's sums in shared memory, as [copies * rows, tokens]. The copies are still to be added.
struct Partial {
  SharedTile tile;
  Value base;
  int rows, copies;
};

class GemvEmitter {
 public:
  GemvEmitter(BodyEmitter& body, const Gemv& schedule, const GemvForm& form)
      : body_(body), code_(body.code), schedule_(schedule), form_(form) {}

  void Emit() {
    if (!ChooseShares()) {
      code_.resources.status = absl::UnimplementedError("the device has no such matrix unit");
      return;
    }
    const Expr row_blocks = CeilDiv(Count(form_.rows), shares_.rows);
    const Expr token_blocks = CeilDiv(Count(form_.tokens), schedule_.tokens);
    code_.blocks = Count(form_.batch) * token_blocks * row_blocks;
    const auto [rest, row_block] = code_.DivMod(code_.LetIndex(code_.block), row_blocks);
    const auto [matrix, token_block] = code_.DivMod(rest, token_blocks);
    batch_ = PlaceAlong(body_, form_.batch, matrix);
    rows_ = {form_.rows, code_.Let(row_block * shares_.rows), shares_.rows};
    tokens_ = {form_.tokens,
               token_blocks == 1 ? code_.AsIndex(0) : code_.Let(token_block * schedule_.tokens),
               schedule_.tokens};

    // What the stores need is loaded first, so that nothing waits for it at the end.
    const Distribution results = Coalesced({shares_.rows, schedule_.tokens},
                                           schedule_.by_tokens ? kAcross : kDown, 1, code_.threads);
    Place owner = batch_;
    owner.valid = IsFirstHolder(code_, results, code_.thread);
    const Lines result_rows = LocateLines(body_, results, kDown, rows_, owner);
    const Lines result_tokens = LocateLines(body_, results, kAcross, tokens_);
    const std::vector<TileVector> outputs = ListVectors(results, result_rows, result_tokens);
    const std::vector<int> stores = body_.facts.Stores(Store::Scope::kElement);
    if (outputs.size() == 1)
      body_.IssueLoads(StoreInputs(body_.section, stores), outputs[0].position);

    const Lines rows = LocateLines(body_, shares_.weights, kDown,
                                   Clamped(rows_, schedule_.across ? schedule_.rows : 1), batch_);
    if (!form_.statistics.empty()) Prefetch(rows);
    for (const GemvForm::Dot& dot : form_.statistics) EmitStatistic(dot);
    std::vector<Partial> partials;
    for (Lanes& sums : EmitProducts(rows))
      partials.push_back(Publish(std::move(sums), shares_, results));
    code_.Barrier();

    std::vector<Lanes> totals;
    for (const Partial& partial : partials) totals.push_back(Collect(partial, results));
    const std::vector<Lanes> statistics = CollectStatistics(results, kAcross);
    for (const TileVector& output : outputs) {
      const auto define = [&](const GemvForm::Dot& dot, const Lanes& values) {
        body_.DefineResult(dot.stage, 0, output.position, {values[output.elements[0]]});
      };
      for (int i = 0; i < totals.size(); ++i) define(form_.products[i], totals[i]);
      for (int i = 0; i < statistics.size(); ++i) define(form_.statistics[i], statistics[i]);
      body_.EmitStores(stores, output.position);
    }
  }

 private:
  Expr Count(const Axes& axes) const { return body_.facts.Count(MaskOf(axes)); }
  DType TypeOf(int32_t value) const { return body_.section.body[value].dtype; }
  static Range Clamped(const Range& range, int lanes = 1) {
    return {range.axes, range.first, range.size, lanes, /*clamp=*/true};
  }

  bool ChooseShares() {
    const Gemv& s = schedule_;
    if (!s.unit) {
      shares_ = ShareByThreads(code_.threads, s.team, s.rows, s.tokens, s.run, s.across);
      return true;
    }
    const MatrixUnit* unit = form_.FindUnit(code_.resources.matrix_units);
    const int warps_m = code_.threads / WarpLanes(unit) / s.team;
    if (unit == nullptr || warps_m == 0 || s.rows < unit->m || s.run < ShortestRun(*unit) ||
        s.tokens == 1 || s.tokens > unit->n) {
      return false;
    }
    const BlockProduct& product = product_.emplace(*unit, BlockProduct::Shape{.m = s.rows * warps_m,
                                                                              .n = unit->n,
                                                                              .warps_m = warps_m,
                                                                              .warps_k = s.team,
                                                                              .run = s.run});
    shares_ = {product.a(), product.b(), product.sums(), s.rows * warps_m, product.depth(), true};
    // The unit's spare columns repeat the tokens.
    for (Offset& bit : shares_.inputs.threads) bit.row %= s.tokens;
    for (Offset& bit : shares_.sums.threads) bit.column %= s.tokens;
    std::erase_if(shares_.sums.elements, [&](Offset bit) { return bit.column >= s.tokens; });
    return true;
  }

  // Calls `step` with the first terms of some steps, whose loads it should issue together.
  void LoopOverTerms(int terms, int unroll,
                     absl::FunctionRef<void(const std::vector<Range>&)> step) {
    const Expr count = Count(form_.terms);
    const auto trip = [&](const Value& number) {
      std::vector<Range> ranges;
      for (int i = 0; i < unroll; ++i) {
        ranges.push_back({form_.terms, code_.Let(number * (terms * unroll) + i * terms),
                          terms * unroll, schedule_.run});
      }
      step(ranges);
    };
    code_.For(code_.AsIndex(0), code_.Uniform(CeilDiv(count, terms * unroll)), 1, trip);
  }

  Lines WeightTerms(Range terms) {
    if (schedule_.across) terms.lanes = 1;
    return LocateLines(body_, shares_.weights, kAcross, terms);
  }

  // The first weights travel while the statistics are computed.
  void Prefetch(const Lines& rows) {
    for (int i = 0; i < schedule_.unroll; ++i) {
      const Lines terms = WeightTerms({form_.terms, code_.AsIndex(i * shares_.terms),
                                       shares_.terms * schedule_.unroll, schedule_.run});
      for (const GemvForm::Dot& dot : form_.products) {
        for (int32_t instr : Slice(body_.section, {dot.weight})) {
          if (body_.section.body[instr].kind != Instr::Kind::kLoad) continue;
          const MemoryAccess& load = body_.facts.accesses()[body_.facts.AccessOf(instr)];
          if (!IsPlain(load) || !(load.axes & AxisBit(Last(form_.terms)))) continue;
          for (const TileVector& vector : ListVectors(shares_.weights, rows, terms)) {
            const Value address = c::Reinterpret(c::kU8, body_.Address(load, vector.position));
            code_.Do(c::Call({Intrinsic::kPrefetch}, {address}), vector.position.valid());
          }
        }
      }
    }
  }

  // In the type of the sums. A byte is exact in any float, so it need not pass through 16 bits.
  Lanes Widened(int32_t value, absl::Span<const TileVector> vectors) {
    const auto source = [&](int32_t id) {
      const Instr& instr = body_.section.body[id];
      return instr.kind == Instr::Kind::kOp && instr.op == Op::kCast ? instr.operands[0] : id;
    };
    if (TypeOf(source(value)) == form_.dtype && ByteSize(TypeOf(source(source(value)))) == 1 &&
        IsFloat(TypeOf(value))) {
      value = source(value);
    }
    Lanes elements = ComputeTile(body_, value, vectors);
    for (Value& x : elements) x = code_.Let(c::Apply(Op::kCast, TypeOf(value), form_.dtype, {x}));
    return elements;
  }

  void MultiplyAdd(const Value& sum, const Value& a, const Value& b) {
    const DType t = form_.dtype;
    code_.Assign(sum, IsFloat(t)
                          ? c::Apply(Op::kFma, t, t, {a, b, sum})
                          : c::Apply(Op::kAdd, t, t, {sum, c::Apply(Op::kMul, t, t, {a, b})}));
  }

  Lanes Zeros(const Distribution& sums) {
    Lanes variables(CountElements(sums));
    for (Value& x : variables) x = code_.Variable(c::Constant(c::TypeOf(form_.dtype), 0));
    return variables;
  }

  // The tokens of that distribution, with the statistics so far.
  Lines LocateTokens(const Distribution& inputs) {
    Lines tokens = LocateLines(body_, inputs, kDown, Clamped(tokens_), batch_);
    const std::vector<Lanes> statistics = CollectStatistics(inputs, kDown);
    for (int i = 0; i < statistics.size(); ++i) {
      for (const auto& [distance, line] : tokens) {
        const Value& value = statistics[i][ElementAt(inputs, {distance, 0}).value_or(0)];
        body_.DefineResult(form_.statistics[i].stage, 0, {line.place}, {value});
      }
    }
    return tokens;
  }

  // Computes before a loop what is the same for all of its terms.
  void Hoist(int32_t value, const Lines& lines) {
    for (int32_t instr : Slice(body_.section, {value})) {
      if (body_.facts.dependence(instr).axes & body_.section.local_axes()) continue;
      for (const auto& [distance, line] : lines) body_.Compute({instr}, {line.place});
    }
  }

  // Every block computes it for itself, from memory that the cache holds.
  void EmitStatistic(const GemvForm::Dot& dot) {
    const Shares shares =
        ShareByThreads(code_.threads, code_.threads, 1, schedule_.tokens, schedule_.run, false);
    const Lines tokens = LocateTokens(shares.inputs);
    const Lanes sums = Zeros(shares.sums);
    const bool is_long = Count(form_.terms).max() > shares.terms;
    LoopOverTerms(
        shares.terms, is_long && schedule_.tokens * schedule_.run <= 16 ? 2 : 1,
        [&](const std::vector<Range>& ranges) {
          std::vector<Lines> steps;
          for (const Range& range : ranges) {
            steps.push_back(LocateLines(body_, shares.inputs, kAcross, range));
            IssueTile(body_, dot.input, ListVectors(shares.inputs, tokens, steps.back()));
          }
          for (const Lines& terms : steps) {
            code_.If(terms.at(0).inside, [&] {
              const std::vector<TileVector> vectors = ListVectors(shares.inputs, tokens, terms);
              const Lanes a = Widened(dot.input, vectors), b = Widened(dot.weight, vectors);
              for (int i = 0; i < a.size(); ++i)
                MultiplyAdd(sums[OffsetOf(shares.inputs, i).row], a[i], b[i]);
            });
          }
        });
    statistics_.push_back(Publish(sums, shares, {}));
    code_.Barrier();
  }

  // By statistic, a value for each element of `d`, whose tokens lie along `side`.
  std::vector<Lanes> CollectStatistics(const Distribution& d, Direction side) {
    Distribution tokens;
    for (Offset bit : d.threads) tokens.threads.push_back({0, Along(side, bit)});
    for (Offset bit : d.elements) {
      if (Along(side, bit) != 0) tokens.elements.push_back({0, Along(side, bit)});
    }
    std::vector<Lanes> all;
    for (const Partial& statistic : statistics_) {
      const Lanes totals = Collect(statistic, tokens);
      Lanes& own = all.emplace_back();
      for (int i = 0; i < CountElements(d); ++i) {
        own.push_back(totals[ElementAt(tokens, {0, Along(side, OffsetOf(d, i))}).value_or(0)]);
      }
    }
    return all;
  }

  std::vector<Lanes> EmitProducts(const Lines& rows) {
    const Lines tokens = LocateTokens(shares_.inputs);
    std::vector<Lanes> sums;
    for (const GemvForm::Dot& dot : form_.products) {
      Hoist(dot.input, tokens);
      Hoist(dot.weight, rows);
      sums.push_back(Zeros(product_ ? product_->sums() : shares_.sums));
    }
    LoopOverTerms(shares_.terms, schedule_.unroll, [&](const std::vector<Range>& ranges) {
      std::vector<std::pair<Lines, Lines>> steps;
      for (const Range& range : ranges) {
        const auto& [of_weights, of_inputs] = steps.emplace_back(
            WeightTerms(range), LocateLines(body_, shares_.inputs, kAcross, range));
        for (const GemvForm::Dot& dot : form_.products) {
          IssueTile(body_, dot.weight, ListVectors(shares_.weights, rows, of_weights));
          IssueTile(body_, dot.input, ListVectors(shares_.inputs, tokens, of_inputs));
        }
      }
      for (const auto& [of_weights, of_inputs] : steps) {
        const std::vector<TileVector> weights = ListVectors(shares_.weights, rows, of_weights);
        const std::vector<TileVector> inputs = ListVectors(shares_.inputs, tokens, of_inputs);
        const Value& inside = of_inputs.at(0).inside;
        code_.If(product_ ? true : inside, [&] {
          for (int i = 0; i < sums.size(); ++i) {
            const GemvForm::Dot& dot = form_.products[i];
            if (product_) {
              product_->Multiply(code_, Fragment(dot.weight, weights, inside),
                                 Fragment(dot.input, inputs, inside), sums[i]);
            } else {
              const Lanes x = Widened(dot.input, inputs);
              MultiplyByThreads(Widened(dot.weight, weights), x, sums[i]);
            }
          }
        });
      }
    });
    if (!product_) return sums;
    const Distribution kept = {product_->sums().threads, shares_.sums.elements};
    for (Lanes& own : sums) own = Rearrange(own, product_->sums(), kept).value_or(own);
    return sums;
  }

  // Of 16-bit floats. A register's two elements are neighbours along the terms.
  Lanes Pairs(int32_t value, absl::Span<const TileVector> vectors) {
    Lanes registers(vectors.size() * schedule_.run / 2);
    for (const TileVector& vector : vectors) {
      const auto find = [&](PairEmitter::Element load) -> std::optional<PairEmitter::Loaded> {
        const auto found = body_.FindInWord(load.instr, vector.position, load.lane);
        if (!found) return std::nullopt;
        return PairEmitter::Loaded{found->first, found->second};
      };
      PairEmitter pairs(body_, vector.position, TypeOf(value), find);
      for (int lane = 0; lane < schedule_.run; lane += 2) {
        registers[vector.elements[lane] / 2] = pairs.Pair({value, lane}, {value, lane + 1});
      }
    }
    return registers;
  }

  // A whole warp multiplies, so terms beyond the end must be zeros, as a plain load's are.
  Lanes Fragment(int32_t value, absl::Span<const TileVector> vectors, const Value& inside) {
    Lanes registers = IsFloat(TypeOf(value))
                          ? Pairs(value, vectors)
                          : ToRegisters(code_, TypeOf(value), ComputeTile(body_, value, vectors));
    const bool is_zero = body_.section.body[value].kind == Instr::Kind::kLoad &&
                         (body_.facts.dependence(value).axes & body_.section.local_axes());
    if (inside.is_true() || is_zero) return registers;
    for (Value& word : registers) word = code_.Let(c::Select(inside, word, 0));
    return registers;
  }

  void MultiplyByThreads(const Lanes& weights, const Lanes& inputs, const Lanes& sums) {
    for (int term = 0; term < schedule_.run; ++term) {
      for (int i = 0; i < sums.size(); ++i) {
        const auto [row, token] = OffsetOf(shares_.sums, i);
        MultiplyAdd(sums[i], weights[row * schedule_.run + term],
                    inputs[token * schedule_.run + term]);
      }
    }
  }

  // Adds the parts within each subgroup, and leaves the rest in shared memory. At each exchange a
  // thread gives away half of its sums, so eight of them take nine shuffles and not forty.
  Partial Publish(Lanes sums, const Shares& shares, const Distribution& readers) {
    const DType dtype = form_.dtype;
    Distribution d = shares.sums;
    int copies = 1;
    for (Value& sum : sums) sum = code_.Let(sum);
    for (int bit = 0; bit < d.threads.size(); ++bit) {
      copies = std::max(copies, 2 * d.threads[bit].row / shares.rows);
      if (shares.by_unit || d.threads[bit] != Offset{}) continue;
      if (1 << bit >= code_.resources.device.subgroup_width) {
        d.threads[bit] = {shares.rows * copies};
        copies *= 2;
      } else if (d.elements.empty()) {
        sums[0] = Add(code_, dtype, sums[0], ShuffleXor(code_, dtype, sums[0], 1 << bit));
      } else {
        const Value upper = code_.Let((code_.thread & 1 << bit) != 0);
        const size_t half = sums.size() / 2;
        for (size_t i = 0; i < half; ++i) {
          const Value given = code_.Let(c::Select(upper, sums[i], sums[i + half]));
          sums[i] = Add(code_, dtype, c::Select(upper, sums[i + half], sums[i]),
                        ShuffleXor(code_, dtype, given, 1 << bit));
        }
        sums.resize(half);
        d.threads[bit] = d.elements.back();
        d.elements.pop_back();
      }
    }
    const SharedTile tile(code_, dtype, {shares.rows * copies, schedule_.tokens}, kDown, {d},
                          {readers});
    const Value base = code_.Scratch(c::kU8, scratch_bytes_, tile.bytes());
    scratch_bytes_ += (tile.bytes() + kMaxAccessBytes - 1) / kMaxAccessBytes * kMaxAccessBytes;
    tile.Write({base}, d, sums);
    return {tile, base, shares.rows, copies};
  }

  Lanes Collect(const Partial& partial, Distribution d) {
    const int count = CountElements(d);
    AppendBits(d.elements, kDown, partial.rows, partial.rows * partial.copies);
    Lanes sums = partial.tile.Read({partial.base}, d);
    while (sums.size() > count) {
      const size_t half = sums.size() / 2;
      for (size_t i = 0; i < half; ++i) sums[i] = Add(code_, form_.dtype, sums[i], sums[i + half]);
      sums.resize(half);
    }
    return sums;
  }

  BodyEmitter& body_;
  Part& code_;
  const Gemv& schedule_;
  const GemvForm& form_;
  std::optional<BlockProduct> product_;
  Shares shares_;
  Place batch_;
  Range rows_, tokens_;
  std::vector<Partial> statistics_;
  int scratch_bytes_ = 0;
};

}  // namespace

void Gemv::Emit(SectionEmitter& out) const {
  const std::optional<GemvForm> form = GemvForm::Read(out.facts, swap);
  if (!form) return;
  out.AddPart([&](BodyEmitter& outer) {
    BodyEmitter body(outer.code, form->facts, *this, outer.arrays);
    GemvEmitter(body, *this, *form).Emit();
  });
}

}  // namespace crossfuse::simt
