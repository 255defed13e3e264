#include "crossfuse/internal/race.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/numbers.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/kernel_cache.h"
#include "jit/recent_map.h"
#include "runtime/disk_cache.h"
#include "runtime/executables.h"

namespace crossfuse {
namespace {

// A sample is enough runs, back to back, to dwarf the clock's resolution. The contestants take
// turns at giving samples, so that a change of the device's clock rate touches all alike.
constexpr double kSampleSeconds = 300e-6;
constexpr int kMaxRunsInSample = 32;
constexpr int kMaxRounds = 7;
constexpr double kSecondsForEachContestant = 0.02;
constexpr double kMargin = 0.985;

constexpr int64_t kUsualCacheBytes = 64 << 20;
constexpr int64_t kMostCopies = 256;

// The time of one run. The run that goes before keeps the device busy, so that the clock does not
// start while the host is still on its way to the first one that counts.
absl::StatusOr<double> Sample(Device& device, xf_stream stream, const Contestant& contestant,
                              int runs, int& turn) {
  XF_RETURN_IF_ERROR(contestant.run(turn++));
  const auto work = [&] {
    for (int i = 0; i < runs; ++i) XF_RETURN_IF_ERROR(contestant.run(turn++));
    return absl::OkStatus();
  };
  XF_ASSIGN_OR_RETURN(const double seconds, device.Time(work, stream));
  return seconds / runs;
}

absl::Status TimeAll(Device& device, xf_stream stream, absl::Span<Contestant> contestants) {
  int turn = 0;
  XF_RETURN_IF_ERROR(device.Synchronize(stream));
  XF_ASSIGN_OR_RETURN(const double estimate, Sample(device, stream, contestants[0], 1, turn));
  const auto how_many = [](double wanted, int most) {
    return static_cast<int>(std::clamp<double>(std::ceil(wanted), 1, most));
  };
  const double each = std::max(estimate, 1e-9);
  const int runs = how_many(kSampleSeconds / each, kMaxRunsInSample);
  const int rounds = how_many(kSecondsForEachContestant / (each * (runs + 1)), kMaxRounds);
  for (int round = 0; round < rounds; ++round) {
    for (Contestant& contestant : contestants) {
      if (!contestant.problem.ok()) continue;
      const absl::StatusOr<double> sample = Sample(device, stream, contestant, runs, turn);
      if (sample.ok()) {
        contestant.seconds = std::min(contestant.seconds, *sample);
        continue;
      }
      // One that the device refuses to launch is out. Anything else ends the race.
      contestant.problem = sample.status();
      contestant.seconds = Contestant().seconds;
      if (absl::IsOutOfRange(sample.status()) || &contestant == contestants.data() ||
          !device.Synchronize(stream).ok()) {
        return sample.status();
      }
    }
  }
  return absl::OkStatus();
}

RecentMap<std::string, std::string>& ChoicesInMemory() {
  static auto* const choices = new RecentMap<std::string, std::string>(1024);
  return *choices;
}

}  // namespace

absl::StatusOr<size_t> Race(Device& device, xf_stream stream, absl::Span<Contestant> contestants) {
  absl::Status status = TimeAll(device, stream, contestants);
  // Also after a failure, so that no fault of these runs is left for a later call to find.
  status.Update(device.Synchronize(stream));
  XF_RETURN_IF_ERROR(status);
  const auto* best = std::ranges::min_element(contestants, {}, &Contestant::seconds);
  return best->seconds > kMargin * contestants[0].seconds ? 0 : best - contestants.data();
}

int ColdCopies(const Device& device, int64_t own_bytes, int64_t run_bytes) {
  int64_t cache = 0;
  if (!absl::SimpleAtoi(device.Query(XF_QUERY_CACHE_BYTES).value_or(""), &cache) || cache <= 0) {
    cache = kUsualCacheBytes;
  }
  if (own_bytes <= 0 || run_bytes <= cache) return 1;
  const int64_t wanted = std::min(run_bytes, 2 * cache);
  return static_cast<int>(std::min((wanted - 1) / own_bytes + 1, kMostCopies));
}

absl::StatusOr<StoredChoice> StoredChoice::For(const Device& device, absl::string_view question) {
  XF_ASSIGN_OR_RETURN(const std::string compiler, CompilerKey(device));
  return StoredChoice(absl::StrCat(compiler, device.name(),
                                   device.simulated() ? " (simulated)\n" : "\n", question));
}

std::optional<std::string> StoredChoice::Recall() const {
  if (const auto known = ChoicesInMemory().Find(key_)) return *known;
  std::optional<std::string> stored = ReadCacheEntry(KernelCacheDirectory(), Entry::kChoice, key_);
  if (stored) ChoicesInMemory().Add(key_, std::make_shared<std::string>(*stored));
  return stored;
}

void StoredChoice::Remember(const std::string& answer) const {
  ChoicesInMemory().Add(key_, std::make_shared<std::string>(answer));
  WriteCacheEntry(KernelCacheDirectory(), Entry::kChoice, key_, answer);
}

}  // namespace crossfuse
