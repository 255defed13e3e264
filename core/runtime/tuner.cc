#include "runtime/tuner.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <mutex>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "crossfuse/device_api/analysis.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/kernel_cache.h"
#include "runtime/disk_cache.h"
#include "runtime/log.h"
#include "runtime/recent_map.h"

namespace crossfuse {
namespace {

// A sample is enough launches, back to back, to dwarf the clock's resolution. The candidates take
// turns at giving samples, so that a change of the device's clock rate touches all alike.
constexpr double kSampleSeconds = 300e-6;
constexpr int kMaxLaunchesInSample = 32;
constexpr int kMaxRounds = 7;
constexpr double kSecondsForEachCandidate = 0.02;
// The default keeps its place against a gain that could be noise.
constexpr double kMargin = 0.985;

RecentMap<std::string, std::string>& Choices() {
  static auto* const choices = new RecentMap<std::string, std::string>(1024);
  return *choices;
}

// The time of one launch. The launch that goes before keeps the device busy, so that the clock does
// not start while the host is still on its way to the first one that counts.
absl::StatusOr<double> Sample(const PreparedLaunch& candidate, const LaunchOperands& operands,
                              int launches) {
  XF_RETURN_IF_ERROR(candidate.Run(operands));
  const auto work = [&] {
    for (int i = 0; i < launches; ++i) XF_RETURN_IF_ERROR(candidate.Run(operands));
    return absl::OkStatus();
  };
  XF_ASSIGN_OR_RETURN(const double seconds, candidate.info.device->Time(work, operands.stream));
  return seconds / launches;
}

// Such as "4096x768" for rows by columns, with a "+" between sections.
std::string DescribeSizes(const Kernel& kernel, absl::Span<const int64_t> symbols) {
  return absl::StrJoin(kernel.sections, "+", [&](std::string* out, const Section& section) {
    absl::StrAppend(out, Evaluate(section.rows(), symbols), "x",
                    Evaluate(section.columns(), symbols));
  });
}

}  // namespace

bool IsTunable(const Kernel& kernel) {
  return std::ranges::none_of(kernel.sections, [&](const Section& section) {
    // A variant fixes the order of a sum, which must not hang on a clock.
    if (kernel.numerics.deterministic && !section.stages.empty()) return true;
    // Running on its own results, a kernel could meet a fault that its real inputs do not hold.
    return CanFault(section) && std::ranges::any_of(section.body, [&](const Instr& instr) {
             return instr.kind == Instr::Kind::kLoad &&
                    kernel.buffers[instr.ref].access != Access::kRead;
           });
  });
}

std::vector<bool> UpdatedBuffers(const Kernel& kernel) {
  std::vector<bool> updated;
  for (const Buffer& buffer : kernel.buffers)
    updated.push_back(buffer.access == Access::kReadWrite);
  for (const Section& section : kernel.sections) {
    for (const Store& store : section.stores) {
      if (store.mode == Store::Mode::kCombine) updated[store.buffer] = true;
    }
  }
  return updated;
}

absl::StatusOr<std::vector<std::string>> CandidateVariants(const Device& device,
                                                           absl::string_view kernel,
                                                           absl::Span<const int64_t> symbols,
                                                           absl::Span<const int32_t> alignments) {
  std::vector<std::string> variants;
  const auto* tuning =
      FindExtension<xf_tuning_extension>(device.plugin().table(), XF_EXTENSION_TUNING);
  if (!tuning) return variants;
  const xf_select_args args{sizeof(args), device.target().c_str(), Bytes(kernel), symbols.data(),
                            alignments.data()};
  const xf_sink sink{&variants, [](void* list, const void* data, size_t size) {
                       static_cast<std::vector<std::string>*>(list)->emplace_back(
                           static_cast<const char*>(data), size);
                     }};
  const absl::Status status = CallAbi(device.id(), tuning->candidates, &args, &sink);
  if (absl::IsUnimplemented(status)) return std::vector<std::string>();
  XF_RETURN_IF_ERROR(status);
  return variants;
}

absl::StatusOr<TuningChoice> TuningChoice::For(const Device& device, absl::string_view kernel,
                                               absl::Span<const int64_t> symbols,
                                               absl::Span<const std::string> candidates) {
  XF_ASSIGN_OR_RETURN(std::string key, CompilerKey(device));
  absl::StrAppend(&key, device.name(), device.simulated() ? " (simulated)\n" : "\n");
  for (int64_t value : symbols) {
    absl::StrAppend(&key, std::bit_width(static_cast<uint64_t>(value)), " ");
  }
  absl::StrAppend(&key, "\n", absl::StrJoin(candidates, "\n"), "\n", kernel);
  return TuningChoice(std::move(key));
}

std::optional<std::string> TuningChoice::Recall() const {
  if (const auto known = Choices().Find(key_)) return *known;
  std::optional<std::string> stored = ReadCacheEntry(KernelCacheDirectory(), Entry::kChoice, key_);
  if (stored) Choices().Add(key_, std::make_shared<std::string>(*stored));
  return stored;
}

void TuningChoice::Remember(const std::string& variant) const {
  Choices().Add(key_, std::make_shared<std::string>(variant));
  WriteCacheEntry(KernelCacheDirectory(), Entry::kChoice, key_, variant);
}

Tuner::Tuner(TuningChoice choice, const Launch& launch, absl::Span<const int64_t> symbols,
             std::vector<PreparedLaunch> candidates)
    : choice_(std::move(choice)),
      title_(absl::StrCat("kernel=", launch.name, " id=", Digest(launch.bytes).substr(0, 8),
                          " sizes=", DescribeSizes(launch.kernel, symbols))),
      candidates_(std::move(candidates)) {
  for (const PreparedLaunch& candidate : candidates_) {
    workspace_size_ = std::max(workspace_size_, candidate.workspace_size);
  }
}

absl::Status Tuner::Tune(const LaunchOperands& operands) {
  // Two races at once would time each other.
  static auto* const mutex = new std::mutex;
  const std::lock_guard lock(*mutex);
  if (winner()) return absl::OkStatus();
  // An equal launch may have been tuned since this one was prepared.
  const std::optional<std::string> known = choice_.Recall();
  size_t best =
      known ? std::ranges::find(candidates_, *known, &PreparedLaunch::variant) - candidates_.begin()
            : candidates_.size();
  if (best == candidates_.size()) {
    const absl::StatusOr<size_t> fastest = Race(operands);
    // Also after a failure, so that no fault of these runs is left for a later call to find.
    const absl::Status ended = candidates_.front().info.device->Synchronize(operands.stream);
    XF_ASSIGN_OR_RETURN(best, fastest);
    XF_RETURN_IF_ERROR(ended);
    choice_.Remember(candidates_[best].variant);
  }
  std::swap(candidates_.front(), candidates_[best]);
  candidates_.resize(1);
  winner_.store(candidates_.data(), std::memory_order_release);
  return absl::OkStatus();
}

absl::StatusOr<size_t> Tuner::Race(const LaunchOperands& operands) const {
  Device& device = *candidates_.front().info.device;
  XF_RETURN_IF_ERROR(device.Synchronize(operands.stream));
  XF_ASSIGN_OR_RETURN(const double estimate, Sample(candidates_.front(), operands, 1));
  const auto how_many = [](double wanted, int most) {
    return static_cast<int>(std::clamp<double>(std::ceil(wanted), 1, most));
  };
  const double each = std::max(estimate, 1e-9);
  const int launches = how_many(kSampleSeconds / each, kMaxLaunchesInSample);
  const int rounds = how_many(kSecondsForEachCandidate / (each * (launches + 1)), kMaxRounds);

  std::vector<double> seconds(candidates_.size(), std::numeric_limits<double>::max());
  std::vector<absl::Status> problems(candidates_.size());
  for (int round = 0; round < rounds; ++round) {
    for (size_t i = 0; i < candidates_.size(); ++i) {
      if (!problems[i].ok()) continue;
      const absl::StatusOr<double> sample = Sample(candidates_[i], operands, launches);
      if (sample.ok()) {
        seconds[i] = std::min(seconds[i], *sample);
        continue;
      }
      // A candidate that the device refuses to launch is out. Anything else ends the call.
      if (absl::IsOutOfRange(sample.status())) return sample.status();
      if (i == 0 || !device.Synchronize(operands.stream).ok()) {
        return WithContext(sample.status(),
                           absl::StrCat("timing \"", candidates_[i].variant, "\""));
      }
      problems[i] = sample.status();
      seconds[i] = std::numeric_limits<double>::max();
    }
  }

  size_t best = std::ranges::min_element(seconds) - seconds.begin();
  if (seconds[best] > kMargin * seconds.front()) best = 0;
  for (size_t i = 0; i < candidates_.size() && IsLogged(Topic::kTuning); ++i) {
    const LaunchInfo& info = candidates_[i].info;
    Log(Topic::kTuning,
        absl::StrFormat("%s bytes=%d candidate=%d %s chosen=%d variant=\"%s\"", title_,
                        info.bytes_read + info.bytes_written, i,
                        problems[i].ok()
                            ? absl::StrFormat("%sus=%.2f", device.simulated() ? "simulator_" : "",
                                              1e6 * seconds[i])
                            : absl::StrCat("failed=\"", problems[i].message(), "\""),
                        i == best, candidates_[i].variant));
  }
  return best;
}

}  // namespace crossfuse
