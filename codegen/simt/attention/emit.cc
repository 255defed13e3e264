// Writes the main device kernel of Attention: a block's sweeps over the keys, and its epilogue.
#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "simt/attention/block.h"
#include "simt/emit/section.h"

namespace crossfuse::simt {
namespace {

using enum Direction;

class AttentionEmitter : public AttentionBlock {
 public:
  AttentionEmitter(const AttentionBlock& block, const TileFlags* flags, const SplitSums* split)
      : AttentionBlock(block),
        memory_(form, schedule, code.resources.matrix_units),
        flags_(flags),
        split_(split) {}

  void Emit() {
    // Under a causal mask the last queries have the most keys, so they start first.
    code.blocks = Count(chain.batch) * query_tiles() * schedule.parts * schedule.slices;
    Value number = code.LetIndex(code.block);
    if (schedule.slices > 1) {
      // What has no features is stored by every slice alike.
      first_feature = code.Let(number % schedule.slices * schedule.features);
      number = code.Let(number / schedule.slices);
    }
    const auto [rest, part] = code.DivMod(number, schedule.parts);
    const auto [matrix, from_end] = code.DivMod(rest, query_tiles());
    part_ = part;
    matrix_ = matrix;
    query_tile_ = code.Let(code.Uniform(query_tiles() - 1) - from_end);
    batch = PlaceAlong(body, chain.batch, matrix);
    shared_ = code.Let(code.AllocateRow(DType::kU8, std::max(memory_.bytes, kMaxAccessBytes)));
    for (int i = 0; i < form.operands.size(); ++i) {
      const OperandTile& operand = operands_.emplace_back(*this, memory_, i);
      tiles_.push_back(Owner(i) == i ? operand.MakeShared() : tiles_[Owner(i)]);
      if (!form.operands[i].of_keys) operand.Copy(query_tile_, tiles_[i], Base(i));
    }
    rows_ = LocateLines(body, shares.scores, kDown, Queries(query_tile_), batch);
    keys_ = KeyRange(*this, query_tile_, part_);

    std::map<int, std::vector<int>> sweeps;  // Of the row stages.
    for (int stage : form.facts.Stages(Stage::Kind::kRow)) {
      sweeps[SweepOf(body.section.stages[stage].operands)].push_back(stage);
    }
    const int last = SweepOf(form.ScoreValues());
    for (int sweep = 0; sweep <= last; ++sweep) {
      if (sweep == last || sweeps.contains(sweep)) EmitSweep(sweeps[sweep], sweep == last);
    }
    EmitEpilogue();
  }

 private:
  // A value for each of the tile's queries and each warp that has keys of theirs, in shared memory.
  using RowArrays = std::vector<Value>;

  int SweepOf(absl::Span<const int32_t> values) const {
    int sweep = 0;
    for (int32_t value : values) sweep = std::max(sweep, form.facts.dependence(value).sweep);
    return sweep;
  }
  int Owner(int operand) const {
    const int same = form.operands[operand].same_as;
    return same >= 0 && memory_.operands[same].start == memory_.operands[operand].start ? same
                                                                                        : operand;
  }
  Value Base(int operand, const Value& stage = 0) const {
    return code.Let(shared_ + memory_.operands[operand].start + stage);
  }
  void AwaitCopies(bool commit) const {
    if (!code.resources.library.Has({Intrinsic::kCommitCopies})) return;
    if (commit) code.Do(c::Call({Intrinsic::kCommitCopies}));
    code.Do(c::Call({Intrinsic::kAwaitCopies}, {0}));
  }

  void Pin(const Lanes& sums) const {
    const c::Function pin = {Intrinsic::kPin, chain.dtype};
    if (!schedule.pin || !code.resources.library.Has(pin)) return;
    for (const Value& sum : sums) code.Assign(sum, c::Call(pin, {sum}));
  }

  // With two stages, the next keys are on their way while these are multiplied.
  void LoopOverKeys(bool with_values,
                    absl::FunctionRef<void(const Value& tile, const Value& stage)> step) {
    const auto copy = [&](const Value& tile, const Value& stage) {
      for (int i = 0; i < operands_.size(); ++i) {
        const AttentionForm::Operand& operand = form.operands[i];
        if (operand.of_keys && Owner(i) == i && (with_values || !operand.of_sum))
          operands_[i].Copy(tile, tiles_[i], Base(i, stage));
      }
    };
    const auto next_from = [&](const Value& first, const Value& end) {
      return flags_ != nullptr ? flags_->NextTile(*this, query_tile_, first, end) : first;
    };
    // A softmax that is written out needs one masked term to find that it has no others.
    const bool needs_one = form.facts.Has(Stage::Kind::kRow);
    const Value next = code.Variable(
        next_from(keys_.begin,
                  needs_one ? code.Let(c::Select(keys_.end == 0, 0, keys_.end - 1)) : keys_.end));
    const Value stage = code.Variable(c::Constant(c::kU32, 0));
    const bool overlaps = schedule.stages > 1;
    if (overlaps) code.If(next < keys_.end, [&] { copy(code.Let(next), 0); });
    code.While(next < keys_.end, [&] {
      const Value tile = code.Let(next), own = overlaps ? code.Let(stage) : 0;
      code.Assign(next, next_from(code.Let(tile + 1), keys_.end));
      if (!overlaps) {
        code.Barrier();
        copy(tile, 0);
      }
      AwaitCopies(/*commit=*/true);
      code.Barrier();
      if (overlaps) {
        code.Assign(stage, own ^ memory_.stage_bytes);
        code.If(next < keys_.end, [&] { copy(code.Let(next), code.Let(stage)); });
      }
      step(tile, own);
    });
    AwaitCopies(/*commit=*/true);
  }

  // What does not change along the keys is computed before their loop.
  void Hoist(absl::Span<const int32_t> roots) {
    std::vector<bool> waits(body.section.body.size());
    for (int32_t id : Slice(body.section, roots)) {
      const Instr& instr = body.section.body[id];
      waits[id] = (form.facts.dependence(id).axes & body.section.inner_axes()) ||
                  (instr.kind == Instr::Kind::kResult && body.section.stages[instr.ref].is_dot());
      ForEachInput(instr, [&](int32_t input) { waits[id] = waits[id] || waits[input]; });
      if (waits[id]) continue;
      for (const auto& [distance, row] : rows_) body.Compute({id}, {row.place});
    }
  }

  // Those that `roots` need.
  void EmitScores(absl::Span<const int32_t> roots, absl::Span<const TileVector> vectors,
                  const Value& stage) {
    const std::vector<int32_t> needed = Slice(body.section, roots);
    for (int i = 0; i < chain.scores.size(); ++i) {
      const int dot = chain.scores[i].stage;
      if (std::ranges::none_of(needed, [&](int32_t id) {
            return body.section.body[id].kind == Instr::Kind::kResult &&
                   body.section.body[id].ref == dot;
          })) {
        continue;
      }
      const BlockProduct& product = shares.score_product;
      Lanes scores = product.Zeros(code);
      for (int term = 0; term < schedule.depths[i]; term += product.depth()) {
        Lanes queries = tiles_[2 * i].Read({Base(2 * i), {0, term}}, shares.queries);
        product.Multiply(code, std::move(queries),
                         tiles_[2 * i + 1].Read({Base(2 * i + 1, stage), {0, term}}, shares.keys),
                         scores);
        Pin(scores);
      }
      for (Value& x : scores) x = code.Let(x);
      scores_[dot] = std::move(scores);
    }
    for (const TileVector& vector : vectors) body.IssueLoads(roots, vector.position);
  }

  // Scores that do not vary along some axis share one entry, so each is defined just before its
  // use.
  void DefineScores(const TileVector& vector) {
    for (const auto& [dot, scores] : scores_) {
      Lanes lanes;
      for (int element : vector.elements) lanes.push_back(scores[element]);
      body.DefineResult(dot, 0, vector.position, lanes);
    }
  }

  void EmitSweep(const std::vector<int>& stages, bool is_last) {
    const std::vector<int> stores =
        is_last ? form.facts.Stores(Store::Scope::kElement) : std::vector<int>();
    std::vector<int32_t> roots = StoreInputs(body.section, stores);
    std::map<int, std::map<int, State>> states;  // By stage and row.
    for (int stage : stages) {
      const std::vector<int32_t>& operands = body.section.stages[stage].operands;
      roots.insert(roots.end(), operands.begin(), operands.end());
      for (const auto& [distance, row] : rows_)
        states[stage][distance] = body.AccumulatorOf(stage).Declare();
    }
    if (is_last) {
      for (const Chain::Dot& dot : chain.sums) roots.push_back(dot.of_queries);
      DeclareSums();
    }
    Hoist(roots);
    LoopOverKeys(is_last, [&](const Value& tile, const Value& stage) {
      Range keys = Keys(tile);
      keys.lanes = schedule.lanes;
      // A key beyond the end has a score of zero, from which no fault must follow.
      keys.clamp = !CanFault(body.section);
      const Lines columns = LocateLines(body, shares.scores, kAcross, keys);
      const std::vector<TileVector> vectors = ListVectors(shares.scores, rows_, columns);
      scores_.clear();
      EmitScores(roots, vectors, stage);
      std::map<int, std::map<int, std::vector<Batch>>> terms;
      std::vector<Lanes> weights(is_last ? chain.sums.size() : 0,
                                 Lanes(CountElements(shares.scores)));
      for (const TileVector& vector : vectors) {
        DefineScores(vector);
        body.Compute(roots, vector.position);
        for (int row_stage : stages)
          terms[row_stage][vector.first.row].push_back(TermsOf(row_stage, vector));
        for (int i = 0; i < weights.size(); ++i) {
          const Lanes lanes = body.Get(chain.sums[i].of_queries, vector.position);
          for (int lane = 0; lane < vector.elements.size(); ++lane)
            weights[i][vector.elements[lane]] = At(lanes, lane);
        }
        Position inside = vector.position;
        inside.swept.valid = vector.row->inside & vector.column->inside;
        body.EmitStores(stores, inside);
      }
      for (const auto& [row_stage, rows] : terms) {
        const Accumulator accumulator = body.AccumulatorOf(row_stage);
        for (const auto& [distance, batches] : rows)
          accumulator.Update(states[row_stage][distance], accumulator.Gather(batches));
      }
      if (is_last) AddToSums(std::move(weights), vectors, tile, stage);
    });
    for (const auto& [stage, rows] : states) {
      const Accumulator accumulator = body.AccumulatorOf(stage);
      row_arrays_[stage] = Publish(accumulator.fields(), rows, [&](const State& a, const State& b) {
        return accumulator.Merge(a, b);
      });
    }
    if (is_last && chain.softmax) {
      softmax_arrays_ =
          Publish({chain.dtype, chain.dtype}, softmax_, [&](const State& a, const State& b) {
            return State{a[0], Add(code, chain.dtype, a[1], b[1])};
          });
    }
    code.Barrier();
    if (is_last) return;
    const Value first = FirstAlong(code, shares.scores, kDown, code.thread);
    for (const auto& [distance, row] : rows_) {
      for (int stage : stages) DefineRowResults(stage, code.Let(first + distance), row.place);
    }
  }

  Batch TermsOf(int stage, const TileVector& vector) {
    Batch terms = {std::vector<State>(vector.elements.size()), vector.column->inside};
    for (int32_t operand : body.section.stages[stage].operands) {
      const Lanes lanes = body.Get(operand, vector.position);
      for (int lane = 0; lane < vector.elements.size(); ++lane)
        terms.operands[lane].push_back(At(lanes, lane));
    }
    return terms;
  }

  void DeclareSums() {
    sums_.resize(form.CountSums());
    for (std::vector<Lanes>& chunks : sums_) {
      for (int first = 0; first < schedule.features; first += schedule.chunk())
        chunks.push_back(shares.sum_product.Zeros(code));
    }
    if (!chain.softmax) return;
    for (const auto& [distance, row] : rows_)
      softmax_[distance] = {code.Variable(Number(-INFINITY)), code.Variable(Number(0))};
  }

  // Only tiles at the end of the keys, or on a diagonal, pay for the tests.
  void LeaveOut(Lanes& weights, absl::Span<const TileVector> vectors, const Value& tile) {
    if (form.guard().empty() && vectors[0].column->inside.is_true()) return;
    for (Value& x : weights) x = code.Variable(x);
    code.If(keys_.IsRagged(*this, tile), [&] {
      for (const TileVector& vector : vectors) {
        for (int lane = 0; lane < vector.elements.size(); ++lane) {
          Value counts = vector.column->inside;
          for (const Expr& condition : form.guard())
            counts = counts & (Evaluate(condition, vector.position, lane) >= 0);
          const Value& x = weights[vector.elements[lane]];
          code.Assign(x, c::Select(counts, x, chain.softmax ? Number(-INFINITY) : 0));
        }
      }
    });
    for (Value& x : weights) x = code.Let(x);
  }

  // Calls `visit` with each bit of a lane's number that leads to other keys of the same queries.
  void ForEachKeyBit(absl::FunctionRef<void(int)> visit) const {
    for (int bit = 0; bit < shares.lane_bits; ++bit) {
      if (shares.scores.threads[bit].column != 0) visit(1 << bit);
    }
  }

  // Turns scores into weights relative to the greatest so far, and rescales what was summed before.
  void UpdateSoftmax(Lanes& scores) {
    const DType dtype = chain.dtype;
    const auto greater = [&](const Value& a, const Value& b) {
      return code.Let(c::Combine(Combiner::kMax, dtype, a, b));
    };
    for (const auto& [row, state] : softmax_) {
      std::vector<Value*> own;
      for (int i = 0; i < scores.size(); ++i) {
        if (OffsetOf(shares.scores, i).row == row) own.push_back(&scores[i]);
      }
      const Value before = code.Let(state[0]);
      Value peak = before;
      for (const Value* x : own) peak = greater(peak, *x);
      ForEachKeyBit([&](int bit) { peak = greater(peak, ShuffleXor(code, dtype, peak, bit)); });
      const Value shift = Shift(peak), factor = Weight(before, shift);
      Value total;
      for (Value* x : own) {
        *x = Weight(*x, shift);
        total = total.has_value() ? Add(code, dtype, total, *x) : *x;
      }
      code.Assign(state[0], peak);
      code.Assign(state[1], c::Call({Op::kFma, dtype}, {state[1], factor, total}));
      for (const Lanes& chunk : sums_.empty() ? std::vector<Lanes>() : sums_[0]) {
        for (int i = 0; i < chunk.size(); ++i) {
          if (OffsetOf(shares.sums, i).row == row) code.Assign(chunk[i], chunk[i] * factor);
        }
      }
    }
  }

  void AddToSums(std::vector<Lanes> weights, absl::Span<const TileVector> vectors,
                 const Value& tile, const Value& stage) {
    std::vector<SharedTile> staged;
    for (int i = 0; i < weights.size(); ++i) {
      LeaveOut(weights[i], vectors, tile);
      if (chain.softmax) UpdateSoftmax(weights[i]);
      if (sums_.empty()) return;
      const DType from = body.section.body[chain.sums[i].of_queries].dtype,
                  to = memory_.operands[form.ValuesOf(i)].dtype;
      if (ByteSize(to) < ByteSize(from)) {
        weights[i] = NarrowInPairs(code, to, weights[i]);
      } else {
        for (Value& x : weights[i]) x = code.Let(c::Apply(Op::kCast, from, to, {x}));
      }
      if (memory_.weights.empty()) continue;
      staged.push_back(SharedTile(code, to, memory_.weights[i].size, kAcross, {shares.scores},
                                  {shares.weights}));
      staged[i].Write({shared_ + memory_.weights[i].start}, shares.scores, weights[i]);
    }
    if (!staged.empty()) code.Barrier();
    const BlockProduct& product = shares.sum_product;
    for (int i = 0; i < weights.size(); ++i) {
      const int operand = form.ValuesOf(i);
      const SharedTile values = tiles_[operand].Transposed();
      for (int key = 0; key < shares.warp_keys; key += product.depth()) {
        const std::optional<Lanes> own =
            staged.empty() ? Rearrange(weights[i], shares.scores, shares.weights, {0, key})
                           : std::nullopt;
        if (staged.empty() && !own) {
          code.resources.status =
              absl::UnimplementedError("its matrix unit cannot take its own sums");
          return;
        }
        const Lanes a =
            own ? ToRegisters(code, product.unit().a_type, *own)
                : staged[i].Read({shared_ + memory_.weights[i].start, {0, key}}, shares.weights);
        for (int chunk = 0; chunk < sums_[i].size(); ++chunk) {
          product.Multiply(
              code, a,
              values.Read({Base(operand, stage), {chunk * schedule.chunk(), key}}, shares.values),
              sums_[i][chunk]);
          Pin(sums_[i][chunk]);
        }
      }
    }
  }

  // Merges the states of each row within each warp. They can be read after a barrier.
  RowArrays Publish(const std::vector<DType>& fields, const std::map<int, State>& rows,
                    absl::FunctionRef<State(const State&, const State&)> merge) {
    RowArrays arrays;
    const int entries = schedule.key_warps * schedule.queries;
    for (DType dtype : fields)
      arrays.push_back(
          code.Scratch(c::MemoryTypeOf(dtype), code.scratch_bytes, entries * ByteSize(dtype)));
    int others = 0;
    ForEachKeyBit([&](int bit) { others |= bit; });
    const Value first = FirstAlong(code, shares.sums, kDown, code.thread);
    for (auto [distance, state] : rows) {
      for (Value& field : state) field = code.Let(field);
      ForEachKeyBit([&](int bit) {
        State other;
        for (int i = 0; i < fields.size(); ++i)
          other.push_back(ShuffleXor(code, fields[i], state[i], bit));
        state = merge(state, other);
      });
      for (int i = 0; i < fields.size(); ++i) {
        code.Assign(c::Load(arrays[i] + (first + distance)), state[i], (code.thread & others) == 0);
      }
    }
    return arrays;
  }

  State ReadRow(const RowArrays& arrays, const Value& row, int warp) const {
    State state;
    for (const Value& array : arrays)
      state.push_back(c::Load(array + (row + warp * schedule.queries)));
    return state;
  }

  // `row` is within the tile.
  void DefineRowResults(int stage, const Value& row, const Place& place) {
    const Accumulator accumulator = body.AccumulatorOf(stage);
    std::vector<State> states;
    for (int warp = 0; warp < schedule.key_warps; ++warp)
      states.push_back(accumulator.Read(ReadRow(row_arrays_[stage], row, warp)));
    const State results = accumulator.Finish(accumulator.MergePairwise(std::move(states)));
    for (int i = 0; i < accumulator.results(); ++i)
      body.DefineResult(stage, i, {place}, {results[i]});
  }

  // `sums` has each sum's elements of `d` for one warp after another. Without any, it does the
  // rows.
  void Finish(const Distribution& d, int first, const std::vector<Lanes>& sums) {
    const Lines rows = LocateLines(body, d, kDown, Queries(query_tile_), batch);
    const Range features =
        sums.empty() ? Range{{}, code.AsIndex(0)} : Features(first, schedule.feature_lanes);
    const Lines columns = LocateLines(body, d, kAcross, features);
    for (TileVector& vector : ListVectors(d, rows, columns)) {
      const Value row = code.Let(FirstAlong(code, d, kDown, code.thread) + vector.first.row);
      std::vector<PartialSums> parts(schedule.key_warps);
      for (int warp = 0; warp < parts.size(); ++warp) {
        if (const State state = ReadRow(softmax_arrays_, row, warp); chain.softmax)
          parts[warp] = {code.Let(state[0]), code.Let(state[1])};
        for (const Lanes& sum : sums) {
          Lanes& own = parts[warp].sums.emplace_back();
          for (int element : vector.elements) own.push_back(sum[warp * CountElements(d) + element]);
        }
      }
      const PartialSums all = MergeSums(*this, parts);
      const Value stores =
          vector.row->inside & vector.column->inside & IsFirstHolder(code, d, code.thread);
      if (split_ != nullptr) {
        const Value number =
            code.Let(matrix_ * code.Uniform(Count(chain.queries)) + vector.row->number);
        split_->Write(*this, part_, number, sums.empty() ? Value() : vector.column->number, all,
                      stores);
        continue;
      }
      code.If(stores, [&] {
        for (const auto& [stage, arrays] : row_arrays_)
          DefineRowResults(stage, row, vector.position.kept);
        FinishSums(*this, all, sums.empty() ? form.RowStores() : form.FeatureStores(),
                   vector.position);
      });
    }
  }

  // The sums pass through shared memory, so that the stores are wide and other warps' can be added.
  void EmitEpilogue() {
    if (!form.RowStores().empty() || split_ != nullptr)
      Finish(Coalesced({schedule.queries, 1}, kDown, 1, code.threads), 0, {});
    if (sums_.empty()) return;
    const Distribution results = Coalesced({schedule.queries, schedule.chunk()}, kAcross,
                                           schedule.feature_lanes, code.threads);
    Distribution reads = results;
    AppendBits(reads.elements, kDown, schedule.queries, schedule.queries * schedule.key_warps);
    const SharedTile tile(code, chain.dtype, memory_.sums[0].size, kAcross, {shares.sums}, {reads});
    for (int chunk = 0; chunk < sums_[0].size(); ++chunk) {
      if (chunk > 0) code.Barrier();
      for (int i = 0; i < sums_.size(); ++i)
        tile.Write({shared_ + memory_.sums[i].start}, shares.sums, sums_[i][chunk]);
      code.Barrier();
      std::vector<Lanes> sums;
      for (const AttentionMemory::Tile& own : memory_.sums)
        sums.push_back(tile.Read({shared_ + own.start}, reads));
      Finish(results, chunk * schedule.chunk(), sums);
    }
  }

  const AttentionMemory memory_;
  const TileFlags* flags_;
  const SplitSums* split_;
  Value matrix_, query_tile_, part_, shared_;
  KeyRange keys_;
  std::vector<OperandTile> operands_;
  std::vector<SharedTile> tiles_;
  Lines rows_;
  std::map<int, Lanes> scores_;           // By stage, in the present tile.
  std::vector<std::vector<Lanes>> sums_;  // By sum and chunk of the features.
  std::map<int, State> softmax_;  // By row, the greatest score and the thread's total weight.
  std::map<int, RowArrays> row_arrays_;  // By row stage.
  RowArrays softmax_arrays_;
};

}  // namespace

void Attention::Emit(SectionEmitter& out) const {
  const std::optional<AttentionForm> form = AttentionForm::Read(out.facts);
  if (!form) return;
  std::optional<TileFlags> flags;
  std::optional<SplitSums> split;
  const auto add_part = [&](absl::FunctionRef<void(AttentionBlock&)> write) {
    out.AddPart([&](BodyEmitter& outer) {
      Resources& resources = outer.code.resources;
      const std::optional<AttentionShares> shares =
          AttentionShares::Make(*form, *this, resources.matrix_units);
      if (!shares) {
        resources.status = absl::UnimplementedError("its matrix units do not divide these tiles");
        return;
      }
      BodyEmitter body(outer.code, form->facts, *this, outer.arrays);
      AttentionBlock block = {body, *form, *this, *shares};
      if (skip && !flags) flags.emplace(resources, block);
      if (parts > 1 && !split) split.emplace(resources, block);
      write(block);
    });
  };
  if (skip) {
    add_part([&](AttentionBlock& block) { flags->EmitLive(block); });
    for (bool of_keys : {false, true})
      add_part([&](AttentionBlock& block) { flags->EmitWild(block, of_keys); });
    out.NextStep();
  }
  add_part([&](AttentionBlock& block) {
    AttentionEmitter(block, flags ? &*flags : nullptr, split ? &*split : nullptr).Emit();
  });
  if (parts == 1) return;
  out.NextStep();
  add_part([&](AttentionBlock& block) { split->EmitMerge(block); });
}

}  // namespace crossfuse::simt
