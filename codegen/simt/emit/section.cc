#include "simt/emit/section.h"

namespace crossfuse::simt {

void SectionEmitter::Emit(const SectionSchedule& schedule) {
  const Section& section = facts.section();
  const Registers* registers = std::get_if<Registers>(&schedule);
  for (int i = 0; i < section.stores.size(); ++i) {
    if (!facts.MustDefer(i, registers != nullptr && registers->fuse_columns)) continue;
    const Expr count = facts.Count(ScopeAxes(section, section.stores[i]));
    arrays_.deferred[i] = {
        resources_.Allocate(layout_.wide_indices ? DType::kI64 : DType::kI32, count),
        resources_.Allocate(section.body[section.stores[i].value].dtype, count)};
  }
  std::visit([&](const auto& kind) { kind.Emit(*this); }, schedule);
  for (const auto& [store, arrays] : arrays_.deferred) {
    NextStep();
    AddPart([&](BodyEmitter& body) { body.EmitCommit(store); }, kBlockThreads);
  }
}

void SectionEmitter::AddPart(absl::FunctionRef<void(BodyEmitter&)> write, int threads) {
  Part& part = parts_.emplace_back(resources_, step_, threads == 0 ? layout_.threads : threads,
                                   layout_.wide_indices);
  BodyEmitter body(part, facts, layout_, arrays_);
  write(body);
}

void SectionEmitter::SaveResults() {
  c::Code unused;
  for (int stage : facts.Stages(Stage::Kind::kRow)) {
    const Accumulator accumulator(unused, facts, stage);
    for (int result = 0; result < accumulator.results(); ++result) {
      arrays_.results[stage].push_back(
          resources_.Allocate(accumulator.fields()[result], facts.section().rows()));
    }
  }
}

void SectionEmitter::AddMap(Store::Scope scope, const Map& map) {
  const std::vector<int> stores = facts.Stores(scope);
  if (stores.empty()) return;
  AddPart([&](BodyEmitter& body) {
    Part& code = body.code;
    const uint64_t axes = ScopeAxes(body.section, body.section.stores[stores[0]]);
    const int lanes = layout_.peeled() ? 1 : layout_.lanes;
    const int per_block = code.threads * map.unroll;
    const Expr count = body.VectorCount(axes, lanes);
    code.blocks = CeilDiv(count, per_block);
    std::vector<Position> vectors;
    for (int first = 0; first < per_block; first += code.threads) {
      const Value vector = code.Let(code.AsIndex(code.block) * per_block + code.thread + first);
      const Value valid =
          count.divisor() % per_block == 0 ? true : code.Let(vector < code.Uniform(count));
      vectors.push_back(
          {.swept = body.Locate(axes, vector, valid, lanes, map.tile_axis, map.tile)});
    }
    for (const Position& vector : vectors) {
      if (facts.accesses().size() > kMaxEarlyAccesses) break;
      body.IssueLoads(StoreInputs(body.section, stores), vector);
    }
    for (const Position& vector : vectors) body.EmitStores(stores, vector);
  });
}

void SectionEmitter::AddRows(const Rows& schedule, absl::FunctionRef<void(BodyEmitter&)> write) {
  const bool columns_follow = facts.Has(Stage::Kind::kColumn);
  if (columns_follow) SaveResults();
  AddPart(write);
  if (columns_follow) NextStep();
  AddColumns(schedule.columns);
}

void SectionEmitter::AddColumns(const SweepSchedule& schedule) {
  const std::vector<int> stages = facts.Stages(Stage::Kind::kColumn);
  if (stages.empty()) return AddMap(Store::Scope::kColumn);
  Partials partials;
  AddPart([&](BodyEmitter& body) {
    SweepEmitter(body, body.section.inner_axes(), schedule).EmitChunks({stages}, partials);
  });
  AddFinish(partials, stages, facts.Stores(Store::Scope::kColumn));
}

void SectionEmitter::AddFinish(const Partials& partials, const std::vector<int>& stages,
                               const std::vector<int>& stores) {
  NextStep();
  AddPart([&](BodyEmitter& body) { SweepEmitter::EmitFinish(body, partials, stages, stores); },
          kBlockThreads);
}

}  // namespace crossfuse::simt
