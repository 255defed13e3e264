#include "simt/section_emitter.h"

#include <utility>

#include "simt/limits.h"
#include "simt/scalar_ops.h"
#include "simt/store_emitter.h"
#include "simt/sweep_emitter.h"

namespace crossfuse::simt {
namespace {

using absl::StrCat;
using Kind = SectionSchedule::Kind;

// Does stores of one scope, with consecutive threads on consecutive vectors.
Expr EmitMap(BodyEmitter& body, Store::Scope scope) {
  const SectionFacts& facts = body.context().facts;
  const SectionSchedule& schedule = body.context().schedule;
  IndexEmitter& index = body.index();
  const std::vector<int> stores = facts.Stores(scope);
  const uint64_t axes = facts.AxesOf(scope);
  const int lanes = schedule.peel_site < 0 ? schedule.lanes : 1;
  const int unroll = schedule.kind == Kind::kMap ? schedule.rows.unroll : 1;
  const Expr vectors = body.VectorCount(axes, lanes);
  const int per_block = schedule.threads * unroll;

  std::vector<Position> slots;
  for (int step = 0; step < unroll; ++step) {
    const std::string vector = index.Let("(", index.type(), ")block * ", per_block, " + thread + ",
                                         step * schedule.threads);
    const std::string valid = vectors.divisor() % per_block == 0
                                  ? ""
                                  : body.code().Let("bool", vector, " < ", index.Uniform(vectors));
    slots.push_back({.swept = body.Locate(axes, vector, valid, lanes)});
  }
  for (const Position& slot : slots) body.Prefetch(facts.Roots(stores), slot);
  for (const Position& slot : slots) EmitStores(body, stores, slot);
  return CeilDiv(vectors, per_block);
}

// A block reads a square tile along one axis and does the stores along the other. Rows of the tile
// are padded by a word, and 32 threads touch a patch that is 32 wide, so neither side has bank
// conflicts.
class TransposeEmitter {
 public:
  explicit TransposeEmitter(BodyEmitter& body)
      : body_(body),
        code_(body.code()),
        index_(body.index()),
        facts_(body.context().facts),
        schedule_(body.context().schedule),
        side_(schedule_.tile_side) {}

  Expr Emit() {
    const Expr blocks = LocateTile();
    std::vector<int32_t> loads;
    std::vector<std::string> tiles;
    for (int site : schedule_.tiled_sites) {
      loads.push_back(facts_.sites()[site].instr);
      const DType dtype = facts_.section().body[loads.back()].dtype;
      tiles.push_back(code_.Shared(BitsTypeName(dtype), code_.shared_bytes(),
                                   TileBytes(side_, TileWords(ByteSize(dtype)))));
    }
    const auto element = [&](int tile, const std::string& tiled, const std::string& stored) {
      return StrCat(tiles[tile], "[(", tiled, ") * ", side_ + 1, " + ", stored, "]");
    };

    const std::vector<Slot> reads = Slots(schedule_.tile_axis, schedule_.axis);
    for (const Slot& slot : reads) body_.Prefetch(loads, slot.position);
    for (const Slot& slot : reads) {
      for (int i = 0; i < loads.size(); ++i) {
        const Lanes values = body_.Value(loads[i], slot.position);
        for (int lane = 0; lane < schedule_.lanes; ++lane) {
          code_.When(slot.position.valid(),
                     StrCat(element(i, StrCat(slot.along, " + ", lane), slot.across), " = ",
                            ToBits(facts_.section().body[loads[i]].dtype, At(values, lane)), ";"));
        }
      }
    }
    code_.Line("xf_barrier();");

    const std::vector<int> stores = facts_.Stores(Store::Scope::kElement);
    const std::vector<Slot> writes = Slots(schedule_.axis, schedule_.tile_axis);
    for (const Slot& slot : writes) {
      for (int i = 0; i < loads.size(); ++i) {
        const DType dtype = facts_.section().body[loads[i]].dtype;
        Lanes values;
        for (int lane = 0; lane < schedule_.lanes; ++lane) {
          const std::string bits = element(i, slot.across, StrCat(slot.along, " + ", lane));
          values.push_back(code_.Read(TypeName(dtype),
                                      FromBits(dtype, Choose(slot.position.valid(), bits, "0"))));
        }
        body_.Define(loads[i], slot.position, std::move(values));
      }
      body_.Prefetch(facts_.Roots(stores), slot.position);
    }
    for (const Slot& slot : writes) EmitStores(body_, stores, slot.position);
    return blocks;
  }

 private:
  struct Slot {
    Position position;
    std::string along, across;  // Within the tile.
  };

  Expr LocateTile() {
    std::string rest = index_.Let("block");
    Expr blocks = 1;
    uint64_t others = facts_.all_axes();
    for (int axis : {schedule_.axis, schedule_.tile_axis}) {
      const Expr tiles = CeilDiv(facts_.section().extents[axis], side_);
      const auto [quotient, tile] = index_.DivMod(rest, tiles);
      corner_[axis] = index_.Let(tile, " * ", side_);
      rest = quotient;
      blocks = blocks * tiles;
      others &= ~AxisBit(axis);
    }
    others_ = body_.Locate(others, rest, "", 1);
    return blocks * facts_.Count(others);
  }

  std::vector<Slot> Slots(int vector_axis, int other_axis) {
    const int lanes = schedule_.lanes;
    const int patch = 32 / lanes;
    const int vectors = side_ * side_ / lanes;
    std::vector<Slot> slots;
    for (int first = 0; first < vectors; first += kBlockThreads) {
      const std::string vector = code_.Let("u32", "thread + ", first);
      Slot slot = {.along = code_.Let("u32", vector, " % ", patch, " * ", lanes, " + ", vector,
                                      " / ", patch * side_, " * 32"),
                   .across = code_.Let("u32", vector, " / ", patch, " % ", side_)};
      Coordinates place = {.axes = AxisBit(vector_axis) | AxisBit(other_axis),
                           .id = code_.NewName(),
                           .vector_axis = vector_axis,
                           .lanes = lanes};
      if (vectors < kBlockThreads) place.valid = code_.Let("bool", vector, " < ", vectors);
      for (int axis : {vector_axis, other_axis}) {
        const std::string name =
            index_.Let(corner_[axis], " + ", axis == vector_axis ? slot.along : slot.across);
        place.names[axis] = name;
        const Expr& extent = facts_.section().extents[axis];
        if (extent.divisor() % side_ == 0) continue;
        place.valid = Both(place.valid, code_.Let("bool", name, " < ", index_.Uniform(extent)));
      }
      slot.position = {others_, std::move(place)};
      slots.push_back(std::move(slot));
    }
    return slots;
  }

  BodyEmitter& body_;
  Code& code_;
  IndexEmitter& index_;
  const SectionFacts& facts_;
  const SectionSchedule& schedule_;
  int side_;
  std::map<int, std::string> corner_;
  Coordinates others_;
};

class SectionEmitter {
 public:
  explicit SectionEmitter(SectionContext& context)
      : context_(context),
        facts_(context.facts),
        section_(facts_.section()),
        schedule_(context.schedule) {}

  std::vector<Part> Emit() {
    AllocateDeferredStores();
    switch (schedule_.kind) {
      case Kind::kNoColumns: AddMap(Store::Scope::kRow); break;
      case Kind::kMap:
        AddMap(Store::Scope::kElement);
        AddMap(Store::Scope::kRow);
        AddColumns();
        break;
      case Kind::kTranspose:
        Add(kBlockThreads, [](BodyEmitter& body, Part&) { return TransposeEmitter(body).Emit(); });
        break;
      case Kind::kSplit:
        AddSplitRows();
        AddColumns();
        break;
      default: AddWholeRows(); AddColumns();
    }
    for (const auto& entry : context_.deferred_stores) {
      ++step_;
      Add(kBlockThreads, [&](BodyEmitter& body, Part&) { return EmitCommit(body, entry.first); });
    }
    return std::move(parts_);
  }

 private:
  template <typename Write>
  void Add(int threads, Write write) {
    BodyEmitter body(context_);
    Part part = {.step = step_, .threads = threads};
    part.blocks = write(body, part);
    part.code = body.code().text();
    part.shared_bytes = body.code().shared_bytes();
    parts_.push_back(std::move(part));
  }

  void AllocateDeferredStores() {
    for (int i = 0; i < section_.stores.size(); ++i) {
      if (!facts_.MustDefer(i, schedule_.fuse_columns)) continue;
      const Expr count = facts_.Count(facts_.AxesOf(section_.stores[i].scope));
      const DType dtype = facts_.kernel().buffers[section_.stores[i].buffer].dtype;
      const DType index = schedule_.wide_indices ? DType::kI64 : DType::kI32;
      context_.deferred_stores[i] = {Allocate(index, count), Allocate(dtype, count)};
    }
  }

  void AllocateSavedResults() {
    for (int stage : facts_.Stages(Stage::Kind::kRow)) {
      const Accumulator accumulator(context_.dialect, section_, stage);
      for (int result = 0; result < accumulator.results(); ++result) {
        context_.saved_results[stage].push_back(
            Allocate(accumulator.fields()[result], section_.rows()));
      }
    }
  }

  std::string Allocate(DType dtype, const Expr& count) {
    return context_.resources.Allocate(MemoryTypeName(dtype), ByteSize(dtype), count);
  }

  void AddMap(Store::Scope scope) {
    if (facts_.Stores(scope).empty()) return;
    Add(schedule_.threads, [&](BodyEmitter& body, Part&) { return EmitMap(body, scope); });
  }

  void AddChunks(uint64_t kept_axes, const Sweep& sweep, const Pass& pass, Partials& partials) {
    Add(schedule_.threads, [&](BodyEmitter& body, Part&) {
      return SweepEmitter(body, kept_axes, sweep).EmitChunks(pass, partials);
    });
  }

  void AddFinish(const Partials& partials, const std::vector<int>& stages,
                 const std::vector<int>& stores) {
    ++step_;
    Add(kBlockThreads,
        [&](BodyEmitter& body, Part&) { return EmitFinish(body, partials, stages, stores); });
  }

  void AddWholeRows() {
    const bool columns_follow =
        !schedule_.fuse_columns && !facts_.Stages(Stage::Kind::kColumn).empty();
    if (columns_follow) AllocateSavedResults();
    Add(schedule_.threads, [&](BodyEmitter& body, Part& part) {
      SweepEmitter sweep(body, section_.parallel_axes(), schedule_.rows);
      const Expr blocks = sweep.EmitWholeRows(
          facts_.Passes(/*split=*/false, schedule_.fuse_columns), column_partials_);
      part.dynamic_shared_bytes = sweep.dynamic_shared_bytes();
      part.cluster = sweep.cluster();
      return blocks;
    });
    if (columns_follow) ++step_;
  }

  void AddSplitRows() {
    AllocateSavedResults();
    // Any axis of a pointwise section can serve as its rows' direction.
    const uint64_t kept_axes = facts_.IsPointwise() ? facts_.all_axes() & ~AxisBit(schedule_.axis)
                                                    : section_.parallel_axes();
    size_t unfinished = facts_.Stages(Stage::Kind::kRow).size();
    if (unfinished == 0) AddMap(Store::Scope::kRow);
    Partials partials;
    for (const Pass& pass : facts_.Passes(/*split=*/true, /*fuse_columns=*/false)) {
      AddChunks(kept_axes, schedule_.rows, pass, partials);
      if (!pass.reductions.empty()) {
        unfinished -= pass.reductions.size();
        AddFinish(partials, pass.reductions,
                  unfinished == 0 ? facts_.Stores(Store::Scope::kRow) : std::vector<int>());
      }
      ++step_;
    }
  }

  void AddColumns() {
    const std::vector<int> stages = facts_.Stages(Stage::Kind::kColumn);
    if (stages.empty()) return AddMap(Store::Scope::kColumn);
    if (!schedule_.fuse_columns) {
      AddChunks(section_.inner_axes(), schedule_.columns, {.reductions = stages}, column_partials_);
    }
    AddFinish(column_partials_, stages, facts_.Stores(Store::Scope::kColumn));
  }

  SectionContext& context_;
  const SectionFacts& facts_;
  const Section& section_;
  const SectionSchedule& schedule_;
  std::vector<Part> parts_;
  int step_ = 0;
  Partials column_partials_;
};

}  // namespace

std::vector<Part> EmitSection(const Kernel& kernel, const Schedule& schedule, int section,
                              const Dialect& dialect, Resources& resources) {
  Section rewritten = kernel.sections[section];
  int32_t earlier_checks = 0;
  for (int i = 0; i < section; ++i) earlier_checks += CountChecks(kernel.sections[i]);
  NumberChecks(rewritten, earlier_checks);
  if (schedule.sections[section].online_softmax)
    rewritten = WithOnlineSoftmax(std::move(rewritten));
  const SectionFacts facts(kernel, rewritten);
  SectionContext context = {.facts = facts,
                            .schedule = schedule.sections[section],
                            .dialect = dialect,
                            .resources = resources,
                            .subgroup_width = schedule.subgroup_width,
                            .compute_units = schedule.compute_units};
  return SectionEmitter(context).Emit();
}

}  // namespace crossfuse::simt
