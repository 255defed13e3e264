// Gives Attention the largest tiles that its registers and shared memory hold, and splits the keys
// where the queries alone would leave the device idle.
#include <algorithm>

#include "simt/attention/form.h"
#include "simt/matrix/block_product.h"
#include "simt/schedule/chooser.h"

namespace crossfuse::simt {
namespace {

constexpr int kWarps = 4;
constexpr int kMaxColumns = 512;  // Of an operand.
constexpr int kMaxKeys = 64, kMaxParts = 64;
constexpr int kFewParts =
    16;  // A symbolic length gets so many even if some are empty, for fewer variants.
constexpr int kMaxTileWords = 160;  // A thread's registers for the sums and the scores together.
constexpr int kMaxSlices = 4;
// FMAs read both operands from shared memory, and their code grows with each element. Beyond the
// registers for addresses, a score takes so many with its operands, its weight and its sums.
constexpr int kAddressWords = 64, kFmaScoreWords = 6;
constexpr int kMaxUnsplitKeys = 1024;
constexpr int kMinSkippedTiles = 3;

int RoundUp(int64_t n) {
  return static_cast<int>(std::max<int64_t>(DivideUp(n, Attention::kStep), 1)) * Attention::kStep;
}

// Each operand's vectors lie along whichever side of it is dense.
bool ChooseVectors(const Chooser& chooser, const AttentionForm& form, Attention& a) {
  const bool is_empty = std::ranges::count(chooser.extents, 0) != 0;
  const auto fit = [&](const Axes& axes, int lanes) {
    return is_empty || axes.empty() ? 1 : chooser.FitLanes(axes.back(), lanes);
  };
  for (int i = 0; i < form.operands.size(); ++i) {
    const AttentionForm::Operand& operand = form.operands[i];
    const int64_t columns = chooser.Count(MaskOf(operand.columns));
    if (columns > kMaxColumns || !chooser.IsKnown(MaskOf(operand.columns))) return false;
    if (!operand.of_keys) a.depths.push_back(RoundUp(columns));
    if (operand.of_sum) a.features = RoundUp(DivideUp(columns, a.slices));
    const int load = chooser.LargestLoad(operand.value);
    const bool transposed = load >= 0 && !operand.lines.empty() && !operand.columns.empty() &&
                            chooser.Step(load, operand.lines.back()) == 1 &&
                            chooser.Step(load, operand.columns.back()) > 1;
    if (transposed) a.transposed.push_back(i);
    const int bytes = std::max(ByteSize(chooser.section.body[operand.value].dtype), 2);
    a.operand_lanes.push_back(
        fit(transposed ? operand.lines : operand.columns, kMaxAccessBytes / bytes));
  }
  int bytes = 4;
  for (int store : form.FeatureStores()) {
    bytes =
        std::min(bytes, ElementBytes(chooser.facts.accesses()[chooser.facts.AccessOfStore(store)]));
  }
  a.feature_lanes = fit(form.chain.features, kMaxAccessBytes / std::max(bytes, 2));
  const MatrixUnit* unit = form.FindUnits(chooser.machine.device.matrix_units).scores;
  // A cache that grows by one key at a time should not change its variant each time.
  const bool is_steady = form.chain.keys.empty() ||
                         chooser.section.extents[form.chain.keys.back()].is_constant() ||
                         chooser.Count(MaskOf(form.chain.queries)) > Attention::kStep;
  if (unit != nullptr && is_steady)
    a.lanes = fit(form.chain.keys, RunLength(unit->sums, Direction::kAcross, 2));
  return true;
}

// Warps take other queries while there are enough of those, and otherwise other keys.
bool ChooseTile(const Chooser& chooser, const AttentionForm& form, int64_t shared_bytes,
                Attention& a) {
  const DeviceProperties& device = chooser.machine.device;
  const AttentionForm::Units units = form.FindUnits(device.matrix_units);
  const bool uses_units = units.either() != nullptr;
  const int warp = WarpLanes(units.either()), words = ByteSize(form.chain.dtype) / 4;
  const int warps = std::max(kWarps, kMinThreads / warp);
  const int fewest_rows = uses_units ? units.either()->m : Attention::kStep / 2;  // Of a warp.
  const int least_queries = fewest_rows * warps / kWarps;
  const int least_keys = uses_units ? Attention::kStep : Attention::kStep / 4;
  const int64_t queries = chooser.Count(MaskOf(form.chain.queries)),
                keys = chooser.Count(MaskOf(form.chain.keys));
  const int scores = std::max<int>(static_cast<int>(form.chain.scores.size()), 1);
  const int64_t matrices = chooser.Count(MaskOf(form.chain.batch));
  // Lanes that repeat one another hold twice as much of each operand.
  const bool repeats = uses_units && std::ranges::count(units.either()->a.threads, Offset()) != 0;
  const int most_sum_words = chooser.machine.products.max_sum_words;
  const int most_words = std::min(kMaxTileWords, device.thread_words * 3 / 4) - (repeats ? 16 : 0);
  a.threads = warps * warp;
  const int most_queries = chooser.overrides.tile ? 4 * *chooser.overrides.tile : 128;
  for (a.queries = PowerOfTwo(queries, least_queries, most_queries); a.queries >= least_queries;
       a.queries /= 2) {
    a.key_warps = std::max(warps * fewest_rows / a.queries, 1);
    const int warp_queries = a.queries * a.key_warps / warps;
    const int sum_words = warp_queries * a.features * form.CountSums() * words / warp;
    // A taller warp reads the keys less often, if it has the registers and the device stays busy.
    const bool is_tall = warp_queries > Attention::kStep;
    if (sum_words > most_sum_words ||
        (is_tall && (2 * sum_words > most_sum_words || scores > 1 ||
                     matrices * DivideUp(queries, a.queries) < chooser.machine.min_blocks))) {
      continue;
    }
    const int fewest = std::max(least_keys * a.key_warps, Attention::kStep);
    // Keys that are wider than the sums crowd those out, if they have to pass through registers.
    const int most_keys = a.slices > 1 && !device.async_copies ? fewest : kMaxKeys;
    for (a.keys = PowerOfTwo(keys, fewest, most_keys); a.keys >= fewest; a.keys /= 2) {
      const int score_words = warp_queries * a.keys / a.key_warps * scores * words / warp;
      if (sum_words + score_words > most_words ||
          (units.scores == nullptr &&
           kAddressWords + score_words * kFmaScoreWords > device.thread_words))
        continue;
      // A copy that passes through registers would gain nothing from a second stage.
      const bool copies =
          device.async_copies && !form.operands.empty() &&
          (uses_units || ByteSize(chooser.section.body[form.operands.back().value].dtype) >= 4);
      for (a.stages = copies ? 2 : 1; a.stages >= 1; --a.stages) {
        if (AttentionMemory(form, a, device.matrix_units).bytes <= shared_bytes) return true;
      }
    }
  }
  return false;
}

// Heads that are too wide for one block are cut into slices.
std::optional<Attention> ChooseShape(const Chooser& chooser, const AttentionForm& form) {
  const int64_t bytes = chooser.machine.row_bytes;
  for (int slices = 1; slices <= kMaxSlices; slices *= 2) {
    Attention a;
    a.slices = slices;
    if (!ChooseVectors(chooser, form, a)) break;
    // With two blocks on a compute unit, one can multiply while the other takes exponentials.
    if (ChooseTile(chooser, form, bytes / 2, a) || ChooseTile(chooser, form, bytes, a)) return a;
  }
  return std::nullopt;
}

}  // namespace

std::optional<Attention> Attention::Choose(const Chooser& chooser) {
  const std::optional<AttentionForm> form = AttentionForm::Read(chooser.facts);
  const std::optional<Attention> shape = form ? ChooseShape(chooser, *form) : std::nullopt;
  if (!shape) return std::nullopt;
  Attention a = *shape;
  const MachineModel& machine = chooser.machine;
  const int64_t queries = chooser.Count(MaskOf(form->chain.queries)),
                keys = chooser.Count(MaskOf(form->chain.keys));
  const int64_t blocks = std::max<int64_t>(
      chooser.Count(MaskOf(form->chain.batch)) * DivideUp(queries, a.queries) * a.slices, 1);
  const int64_t tiles = DivideUp(keys, a.keys);
  const bool is_idle = 2 * blocks <= machine.device.compute_units;
  if (form->facts.Has(Stage::Kind::kRow)) {
    // Such rows cannot be split. Their few scores are better stored, by kernels that fill the
    // device.
    if (is_idle && queries <= Gemv::kMaxTokens && keys > kMaxUnsplitKeys) return std::nullopt;
  } else if (is_idle && tiles > 2 && chooser.Count(MaskOf(form->chain.features)) > 0) {
    const int64_t wanted =
        int64_t{chooser.overrides.resident.value_or(2)} * machine.device.compute_units;
    const int64_t most =
        chooser.section.columns().is_constant() || tiles > kFewParts ? tiles : kFewParts;
    a.parts = static_cast<int>(
        std::bit_floor<uint64_t>(std::min<int64_t>({DivideUp(wanted, blocks), most, kMaxParts})));
  }
  // To skip keys is safe only after reading them once, which is all that decoding does anyway.
  a.skip = form->mask && !form->chain.stores_elements && !CanFault(chooser.section) &&
           queries > kStep && tiles >= kMinSkippedTiles && blocks * tiles >= 2 * machine.min_blocks;

  const int threads = a.threads, lanes = a.lanes;
  static_cast<Layout&>(a) = chooser.VectorizeUses(form->Uses(a));
  a.threads = threads;
  a.lanes = lanes;
  return a;
}

void Attention::VisitFields(FieldVisitor visit) {
  Layout::VisitFields(visit);
  visit("queries", &queries, PowersOfTwo(kStep / 2, 256));
  visit("keys", &keys, PowersOfTwo(kStep, 256));
  visit("key_warps", &key_warps, PowersOfTwo(1, kWarps));
  visit("depths", &depths, {kStep, kMaxColumns});
  visit("features", &features, {kStep, kMaxColumns});
  visit("slices", &slices, PowersOfTwo(1, kMaxSlices));
  visit("operand_lanes", &operand_lanes, PowersOfTwo(1, 8));
  visit("transposed", &transposed);
  visit("feature_lanes", &feature_lanes, PowersOfTwo(1, 8));
  visit("stages", &stages, {1, 2});
  visit("parts", &parts, PowersOfTwo(1, kMaxParts));
  visit("skip", &skip);
  visit("pin", &pin);
}

bool Attention::Fits(const SectionFacts& facts) const {
  const std::optional<AttentionForm> form = AttentionForm::Read(facts);
  const auto is_whole = [](int columns) { return columns % kStep == 0; };
  return form && depths.size() == form->chain.scores.size() &&
         std::ranges::all_of(depths, is_whole) && is_whole(features) &&
         (slices == 1 || form->CountSums() > 0) && operand_lanes.size() == form->operands.size() &&
         FitsUses(*this, facts, form->Uses(*this)) &&
         (parts == 1 || !facts.Has(Stage::Kind::kRow)) &&
         (!skip || (form->mask && !form->chain.stores_elements));
}

}  // namespace crossfuse::simt
