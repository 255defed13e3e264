#include "jit/tuner.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <limits>
#include <mutex>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "crossfuse/device_api/analysis.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/kernel_cache.h"
#include "jit/recent_map.h"
#include "runtime/abi_call.h"
#include "runtime/disk_cache.h"
#include "runtime/fork_guard.h"
#include "runtime/log.h"
#include "runtime/run_memory.h"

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

// Whether a kernel can be timed by running it over and over, and may run as any of its variants.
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

// For each buffer, whether running the kernel again would change it again.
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

// The plugin's candidates, its default first. Empty if it offers none, or if they cannot be timed.
absl::StatusOr<std::vector<std::string>> CandidateVariants(const Device& device,
                                                           const LaunchRequest& request) {
  std::vector<std::string> variants;
  const GeneratedKernel* kernel = request.launch->launch->kernel();
  const auto* tuning = FindExtension<xf_tuning_extension>(
      device.plugin().table(), XF_EXTENSION_TUNING, offsetof(xf_tuning_extension, neighbours));
  if (!tuning || !kernel || !IsTunable(kernel->description)) return variants;
  const xf_select_args args{sizeof(args), device.target().c_str(), Bytes(kernel->bytes),
                            request.launch->symbols.data(), request.alignments.data()};
  const xf_sink sink{&variants, [](void* list, const void* data, size_t size) {
                       static_cast<std::vector<std::string>*>(list)->emplace_back(
                           static_cast<const char*>(data), size);
                     }};
  const absl::Status status = CallAbi(device.id(), tuning->candidates, &args, &sink);
  if (absl::IsUnimplemented(status)) return std::vector<std::string>();
  XF_RETURN_IF_ERROR(status);
  return variants;
}

// One choice among candidates. All programs and processes share it, and so do all sizes that have
// the same candidates and lie between the same powers of two.
class StoredChoice {
 public:
  static absl::StatusOr<StoredChoice> For(const Device& device, const BoundLaunch& launch,
                                          absl::Span<const std::string> candidates) {
    XF_ASSIGN_OR_RETURN(std::string key, CompilerKey(device));
    absl::StrAppend(&key, device.name(), device.simulated() ? " (simulated)\n" : "\n");
    for (int64_t value : launch.symbols) {
      absl::StrAppend(&key, std::bit_width(static_cast<uint64_t>(value)), " ");
    }
    absl::StrAppend(&key, "\n", absl::StrJoin(candidates, "\n"), "\n",
                    launch.launch->kernel()->bytes);
    return StoredChoice(std::move(key));
  }

  // The variant that won, if one has.
  std::optional<std::string> Recall() const {
    if (const auto known = InMemory().Find(key_)) return *known;
    std::optional<std::string> stored =
        ReadCacheEntry(KernelCacheDirectory(), Entry::kChoice, key_);
    if (stored) InMemory().Add(key_, std::make_shared<std::string>(*stored));
    return stored;
  }

  void Remember(const std::string& variant) const {
    InMemory().Add(key_, std::make_shared<std::string>(variant));
    WriteCacheEntry(KernelCacheDirectory(), Entry::kChoice, key_, variant);
  }

 private:
  explicit StoredChoice(std::string key) : key_(std::move(key)) {}

  static RecentMap<std::string, std::string>& InMemory() {
    static auto* const choices = new RecentMap<std::string, std::string>(1024);
    return *choices;
  }

  std::string key_;
};

// The candidates for one launch, until a run lends the memory to time them on.
class Tuner : public DeferredChoice {
 public:
  Tuner(StoredChoice choice, std::vector<PreparedLaunch> candidates)
      : choice_(std::move(choice)),
        default_(candidates.front()),
        candidates_(std::move(candidates)) {}

  // Times the candidates on this run's own memory, but for copies of what they would update twice.
  // During a capture, or without room for those copies, it leaves the matter to a later run.
  absl::StatusOr<const PreparedLaunch*> Choose(const BoundLaunch& launch,
                                               const LaunchOperands& given, RunMemory& memory,
                                               RunStream& stream) override {
    if (const PreparedLaunch* winner = winner_.load(std::memory_order_acquire)) return winner;
    XF_ASSIGN_OR_RETURN(const bool capturing, stream.device().IsCapturing(given.stream));
    if (capturing) return &default_;
    LaunchOperands operands = given;
    std::vector<Tensor> copies;
    const std::vector<bool> updated = UpdatedBuffers(launch.launch->kernel()->description);
    for (size_t i = 0; i < updated.size(); ++i) {
      const int64_t bytes = memory.layout(launch.launch->buffers[i]).span_bytes();
      if (!updated[i] || bytes == 0) continue;
      const xf_pointer original = operands.buffers[i];
      const int64_t skew = (reinterpret_cast<uintptr_t>(original.base) + original.offset) % 64;
      const absl::StatusOr<Tensor> copy = memory.Scratch({DType::kU8, {skew + bytes}, {1}});
      if (!copy.ok()) return &default_;
      copies.push_back(*copy);
      operands.buffers[i] = {copy->base, copy->offset + skew};
      XF_RETURN_IF_ERROR(stream.Copy(operands.buffers[i], original, bytes));
    }
    // One launch shows whether these operands fail a check, so that none that is timed does.
    if (!launch.checks.empty())
      XF_RETURN_IF_ERROR(stream.LaunchAndWait(launch, default_, operands));
    const Blocking blocking(stream.host());
    const ForkGuard guard;
    XF_RETURN_IF_ERROR(Tune(launch, operands));
    return winner_.load();
  }

  const PreparedLaunch* chosen() const override { return winner_.load(std::memory_order_acquire); }

 private:
  absl::Status Tune(const BoundLaunch& launch, const LaunchOperands& operands);
  absl::StatusOr<size_t> Race(const BoundLaunch& launch, const LaunchOperands& operands) const;

  const StoredChoice choice_;
  const PreparedLaunch default_;
  std::vector<PreparedLaunch> candidates_;  // Only the winner is left after tuning.
  std::atomic<const PreparedLaunch*> winner_ = nullptr;
};

absl::Status Tuner::Tune(const BoundLaunch& launch, const LaunchOperands& operands) {
  // Two races at once would time each other.
  static auto* const mutex = new std::mutex;
  const std::lock_guard lock(*mutex);
  if (winner_) return absl::OkStatus();
  // An equal launch may have been tuned since this one was prepared.
  const std::optional<std::string> known = choice_.Recall();
  size_t best =
      known ? std::ranges::find(candidates_, *known, &PreparedLaunch::variant) - candidates_.begin()
            : candidates_.size();
  if (best == candidates_.size()) {
    const absl::StatusOr<size_t> fastest = Race(launch, operands);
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

absl::StatusOr<size_t> Tuner::Race(const BoundLaunch& launch,
                                   const LaunchOperands& operands) const {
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
    const LaunchInfo& info = launch.info;
    const GeneratedKernel& kernel = *launch.launch->kernel();
    Log(Topic::kTuning,
        absl::StrFormat(
            "kernel=%s id=%s sizes=%s bytes=%d candidate=%d %s chosen=%d variant=\"%s\"", info.name,
            Digest(kernel.bytes).substr(0, 8), DescribeSizes(kernel.description, launch.symbols),
            info.bytes_read + info.bytes_written, i,
            problems[i].ok() ? absl::StrFormat("%sus=%.2f", device.simulated() ? "simulator_" : "",
                                               1e6 * seconds[i])
                             : absl::StrCat("failed=\"", problems[i].message(), "\""),
            i == best, candidates_[i].variant));
  }
  return best;
}

// The variants to compile for one request: a single one, or all that are to be timed for `choice`.
struct Contest {
  std::vector<LaunchRequest> entrants;
  std::optional<StoredChoice> choice;
};

absl::StatusOr<Contest> FindEntrants(const Device& device, const LaunchRequest& request) {
  XF_ASSIGN_OR_RETURN(std::vector<std::string> keys, CandidateVariants(device, request));
  if (keys.size() < 2) return Contest{{request}};
  Contest contest;
  XF_ASSIGN_OR_RETURN(contest.choice, StoredChoice::For(device, *request.launch, keys));
  if (const auto known = contest.choice->Recall(); known && std::ranges::count(keys, *known) > 0) {
    return Contest{{{request.launch, request.alignments, known}}};
  }
  for (std::string& key : keys)
    contest.entrants.push_back({request.launch, request.alignments, std::move(key)});
  return contest;
}

// Only the plugin's default, which is the first, has to compile.
absl::StatusOr<PreparedLaunch> Defer(const Contest& contest,
                                     absl::Span<const absl::StatusOr<PreparedLaunch>> compiled) {
  if (!contest.choice || !compiled[0].ok()) return compiled[0];
  PreparedLaunch deferred = *compiled[0];
  std::vector<PreparedLaunch> candidates;
  for (size_t i = 0; i < compiled.size(); ++i) {
    if (compiled[i].ok()) {
      deferred.workspace_size = std::max(deferred.workspace_size, compiled[i]->workspace_size);
      candidates.push_back(*compiled[i]);
    } else {
      Log(Topic::kTuning,
          absl::StrCat("kernel=", deferred.info.name, " failed=\"", compiled[i].status().message(),
                       "\" variant=\"", *contest.entrants[i].variant, "\""));
    }
  }
  deferred.choice = std::make_shared<Tuner>(*contest.choice, std::move(candidates));
  return deferred;
}

}  // namespace

std::vector<absl::StatusOr<PreparedLaunch>> PrepareTuned(Device& device,
                                                         absl::Span<const LaunchRequest> requests) {
  std::vector<absl::StatusOr<Contest>> contests;
  std::vector<LaunchRequest> entrants;
  for (const LaunchRequest& request : requests) {
    const absl::StatusOr<Contest>& contest = contests.emplace_back(FindEntrants(device, request));
    if (contest.ok()) std::ranges::copy(contest->entrants, std::back_inserter(entrants));
  }
  const std::vector<absl::StatusOr<PreparedLaunch>> compiled = PrepareLaunches(device, entrants);
  auto rest = absl::MakeConstSpan(compiled);
  std::vector<absl::StatusOr<PreparedLaunch>> prepared;
  for (const absl::StatusOr<Contest>& contest : contests) {
    const size_t count = contest.ok() ? contest->entrants.size() : 0;
    prepared.push_back(contest.ok() ? Defer(*contest, rest.first(count)) : contest.status());
    rest.remove_prefix(count);
  }
  return prepared;
}

}  // namespace crossfuse
