// Sizes a Gemv so that every compute unit has a share of the weights, and enough loads in flight.
#include <algorithm>

#include "simt/gemv/form.h"
#include "simt/matrix/block_product.h"
#include "simt/schedule/chooser.h"

namespace crossfuse::simt {
namespace {

constexpr int kMaxRun = 32, kFewRows = 4;
// If most of the device would idle while each block reads so much, the terms had better be split.
constexpr int64_t kLongestShare = 512 * 1024;
// Blocks that each take part of a cache line drift apart over more terms, and then waste memory's
// time.
constexpr int64_t kMaxNarrowTerms = 16384;

int FloorPowerOfTwo(int64_t n) {
  return static_cast<int>(std::bit_floor<uint64_t>(std::max<int64_t>(n, 1)));
}

std::optional<Gemv> ChooseFor(const Chooser& chooser, const GemvForm& form, bool swap) {
  const auto count = [&](const Axes& axes) { return chooser.Count(MaskOf(axes)); };
  const int64_t tokens = count(form.tokens), rows = count(form.rows), terms = count(form.terms);
  const int load = chooser.LargestLoad(form.products[0].weight);
  if (tokens > Gemv::kMaxTokens || tokens > rows || load < 0 ||
      std::ranges::count(chooser.extents, 0) != 0 ||
      !chooser.IsKnown(MaskOf(form.tokens) | MaskOf(form.rows) | MaskOf(form.terms))) {
    return std::nullopt;
  }
  const int row_axis = Last(form.rows), term_axis = Last(form.terms);
  const int element_bytes = ElementBytes(chooser.facts.accesses()[load]);
  const int products = static_cast<int>(form.products.size());
  const int units = chooser.machine.device.compute_units;
  // The registers that a thread gives to sums, and as many to the inputs of one step.
  const int most_words = FloorPowerOfTwo(chooser.machine.device.thread_words / 4);
  const int most_loads = most_words / 8;  // Of weights, that a thread has in flight.

  Gemv gemv;
  gemv.swap = swap;
  gemv.tokens = PowerOfTwo(tokens, 1, Gemv::kMaxTokens);
  gemv.across =
      row_axis >= 0 && chooser.Step(load, row_axis) == 1 && chooser.Step(load, term_axis) > 1;
  const int full_run =
      std::min(kMaxAccessBytes / element_bytes * chooser.Repeats(load, term_axis), kMaxRun);
  const int most_rows =
      FloorPowerOfTwo(most_words * 4 / ByteSize(form.dtype) / gemv.tokens / products);
  const auto blocks = [&](int rows_in_block) {
    return count(form.batch) * DivideUp(rows, rows_in_block);
  };
  const MatrixUnit* unit = form.FindUnit(chooser.machine.device.matrix_units);
  // With one token a unit would repeat its norm eight times, which pays only for packed weights.
  gemv.unit = unit != nullptr && !gemv.across &&
              (tokens > 1 || chooser.Repeats(load, term_axis) > 1) && unit->n >= gemv.tokens &&
              rows >= unit->m && chooser.FitLanes(term_axis, full_run) >= ShortestRun(*unit);

  // The threads follow from the terms alone, so that siblings can share a device kernel.
  gemv.threads = chooser.overrides.threads.value_or(terms >= 4 * kBlockThreads ? kBlockThreads
                                                                               : kBlockThreads / 2);
  gemv.threads = std::min(gemv.threads, kBlockThreads);
  int loads = products;  // Of weights, by one thread in one step.
  int term_threads = 1;  // That one member of the team stands for.
  if (gemv.unit) {
    const int warp = WarpLanes(unit);
    term_threads = unit->k / OwnTerms(*unit);
    gemv.tokens = std::max(gemv.tokens, 2);
    gemv.run = chooser.FitLanes(term_axis, full_run);
    gemv.team = PowerOfTwo(terms / gemv.run / term_threads, 1, gemv.threads / warp);
    const int64_t enough = (gemv.run == kMaxRun ? 1 : 4) * int64_t{units};
    gemv.rows = unit->m * (products == 1 && blocks(2 * unit->m) >= enough ? 2 : 1);
    loads *= gemv.rows / unit->m * CountElements(unit->a) / OwnTerms(*unit);
  } else if (gemv.across) {
    gemv.rows = chooser.FitLanes(row_axis, std::min(kMaxAccessBytes / element_bytes, most_rows));
    gemv.run = chooser.FitLanes(term_axis, FloorPowerOfTwo(most_loads / products));
    const int vector_bytes = gemv.rows * element_bytes;
    int neighbours =
        PowerOfTwo(DivideUp(rows, gemv.rows), 1, std::min(kLineBytes / vector_bytes, kBanks));
    while (neighbours * vector_bytes > kSectorBytes && blocks(neighbours * gemv.rows) < units) {
      if (terms > kMaxNarrowTerms) return std::nullopt;
      neighbours /= 2;
    }
    gemv.team = PowerOfTwo(terms / gemv.run, 1, gemv.threads / neighbours);
    loads *= gemv.run;
  } else {
    gemv.run = chooser.FitLanes(term_axis, std::min(full_run, most_words / gemv.tokens));
    gemv.team = PowerOfTwo(terms / gemv.run, 1, gemv.threads);
    gemv.rows =
        std::min(most_rows, FloorPowerOfTwo(most_loads / products / (gemv.run == kMaxRun ? 2 : 1)));
    // Each block pays for its own norm and last additions, so it keeps a few rows if it can.
    const auto enough = [&] { return gemv.rows > kFewRows ? 2 * units : units / 4; };
    while (gemv.rows > 1 && blocks(gemv.rows * gemv.threads / gemv.team) < enough()) gemv.rows /= 2;
    loads *= gemv.rows;
  }
  // The sums of a block meet in its scratch memory, where each subgroup of a team has a copy.
  const int width = chooser.machine.device.subgroup_width;
  const auto copies = [&] {
    if (gemv.unit) return gemv.threads / WarpLanes(unit);
    const int neighbours = gemv.threads / gemv.team;
    return std::max(gemv.threads / width * (gemv.across ? std::min(neighbours, width) : 1),
                    neighbours);
  };
  while (copies() * gemv.rows * gemv.tokens * products * ByteSize(form.dtype) >
         2 * kMaxScratchBytes) {
    if (gemv.unit || gemv.rows == 1) return std::nullopt;
    gemv.rows /= 2;
  }
  const int64_t steps = DivideUp(terms, gemv.run * gemv.team * term_threads);
  const int inputs = gemv.run * (gemv.unit ? 1 : gemv.tokens);
  const int unroll = std::min({most_loads / loads, most_words / inputs, most_loads / 2});
  gemv.unroll = FloorPowerOfTwo(chooser.overrides.unroll.value_or(unroll));
  if (chooser.facts.Count(MaskOf(form.terms)).is_constant())
    gemv.unroll = PowerOfTwo(steps, 1, gemv.unroll);

  const int rows_in_block = gemv.rows * (gemv.unit ? copies() : gemv.threads) / gemv.team;
  if (4 * blocks(rows_in_block) < units && rows_in_block * terms * element_bytes > kLongestShare) {
    return std::nullopt;
  }
  const int store = chooser.facts.AccessOfStore(0);
  gemv.by_tokens =
      !chooser.section.stores.empty() && tokens > 1 && chooser.Step(store, Last(form.tokens)) == 1;
  const int threads = gemv.threads;
  static_cast<Layout&>(gemv) = chooser.VectorizeUses(form.Uses(gemv));
  gemv.threads = threads;
  return gemv;
}

}  // namespace

std::optional<Gemv> Gemv::Choose(const Chooser& chooser) {
  for (bool swap : {false, true}) {
    const std::optional<GemvForm> form = GemvForm::Read(chooser.facts, swap);
    if (!form) continue;
    if (auto gemv = ChooseFor(chooser.For(form->facts), *form, swap)) return gemv;
  }
  return std::nullopt;
}

void Gemv::VisitFields(FieldVisitor visit) {
  Layout::VisitFields(visit);
  visit("swap", &swap);
  visit("unit", &unit);
  visit("across", &across);
  visit("by_tokens", &by_tokens);
  visit("tokens", &tokens, PowersOfTwo(1, kMaxTokens));
  visit("rows", &rows, PowersOfTwo(1, 32));
  visit("run", &run, PowersOfTwo(1, kMaxRun));
  visit("team", &team, PowersOfTwo(1, 1024));
  visit("unroll", &unroll, PowersOfTwo(1, 8));
}

bool Gemv::Fits(const SectionFacts& facts) const {
  const std::optional<GemvForm> form = GemvForm::Read(facts, swap);
  return form && team <= threads && !(unit && across) &&
         FitsUses(*this, form->facts, form->Uses(*this));
}

}  // namespace crossfuse::simt
