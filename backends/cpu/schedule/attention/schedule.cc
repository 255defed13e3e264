#include "schedule/attention/schedule.h"

#include <algorithm>
#include <bit>

#include "crossfuse/device_api/analysis.h"
#include "crossfuse/device_api/status.h"

namespace crossfuse::cpu {

absl::Status CheckChain(const Kernel& kernel, const Section& section) {
  XF_ASSIGN_OR_RETURN(const Chain chain, ReadChain(kernel, section));
  const std::vector<Dependence> dependence = AnalyzeDependence(section);
  const auto has_terms = [&](const Chain::Dot& dot) {
    const uint64_t summed = section.stages[dot.stage].axes;
    return (dependence[dot.of_queries].axes & summed) && (dependence[dot.of_keys].axes & summed);
  };
  if (std::ranges::all_of(chain.scores, has_terms)) return absl::OkStatus();
  return absl::UnimplementedError(
      "it has no schedule for scores with an operand that never varies");
}

bool IsLegal(const Target& target, const AttentionSchedule& s) {
  return s.keys >= kKeyUnit && s.queries > 0 &&
         (s.few ? s.queries <= kMostTileRows
                : s.queries >= target.width() && std::has_single_bit<unsigned>(s.queries));
}

std::vector<AttentionSchedule> RankAttention(const MachineModel& machine, const Section& section,
                                             const Chain& chain, absl::Span<const int64_t> symbols,
                                             bool alternatives) {
  const Roles sizes{&section};
  const Expr count = sizes.Count(chain.queries), length = sizes.Count(chain.keys);
  const int64_t queries = std::max<int64_t>(Evaluate(count, symbols), 1);
  const int bytes = ByteSize(chain.dtype), width = machine.target.width();
  // The scores, and what is made of them, stay in the second-level cache.
  const auto fitting = [&](int64_t others) {
    return static_cast<int64_t>(std::bit_floor<uint64_t>(machine.score_bytes / bytes / others));
  };
  AttentionSchedule s{.few = queries <= std::max(width / 2, 4),
                      .skip = length.max() > kLeastSkippedKeys};
  if (s.few) {
    s.queries = static_cast<int>(count.is_constant() ? queries : std::bit_ceil<uint64_t>(queries));
    s.keys = kKeysOfFewQueries;
    return {s};
  }
  s.queries = kQueriesInTask;
  s.keys = static_cast<int>(std::clamp<int64_t>(fitting(s.queries), kKeyUnit, kKeysOfFewQueries));
  if (chain.whole_rows) {
    // Fewer queries would have the keys and values read too often.
    const int64_t rows = 4 * fitting(std::max<int64_t>(Evaluate(length, symbols), 1));
    s.queries = rows >= kQueriesInTask ? kQueriesInTask : std::max(kQueriesInTask / 4, 2 * width);
  }
  if (!alternatives) return {s};
  std::vector<AttentionSchedule> ranked(4, s);
  ranked[1].queries = std::max(s.queries / 2, width);
  ranked[2].queries *= 2;
  ranked[3].keys *= 2;
  return ranked;
}

}  // namespace crossfuse::cpu
