#include "jit/tuner.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <map>
#include <mutex>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "crossfuse/device_api/analysis.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/race.h"
#include "crossfuse/internal/timing.h"
#include "runtime/abi_call.h"
#include "runtime/disk_cache.h"
#include "runtime/fork_guard.h"
#include "runtime/log.h"
#include "runtime/run_memory.h"

namespace crossfuse {
namespace {

// Each costs a compilation. The limit is a count and not a time, so that a search repeats.
constexpr size_t kMostNeighbours = 40;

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

// Calls a function of the tuning extension, with `extra` after its first argument.
template <typename Function, typename... Extra>
absl::StatusOr<std::vector<std::string>> ListVariants(const Device& device, Function function,
                                                      const LaunchRequest& request,
                                                      Extra... extra) {
  std::vector<std::string> variants;
  const xf_select_args args{sizeof(args), device.target().c_str(),
                            Bytes(request.launch->launch->kernel()->bytes),
                            request.launch->symbols.data(), request.alignments.data()};
  const xf_sink sink{&variants, [](void* list, const void* data, size_t size) {
                       static_cast<std::vector<std::string>*>(list)->emplace_back(
                           static_cast<const char*>(data), size);
                     }};
  const absl::Status status = CallAbi(device.id(), function, &args, extra..., &sink);
  if (absl::IsUnimplemented(status)) return std::vector<std::string>();
  XF_RETURN_IF_ERROR(status);
  return variants;
}

// The plugin's candidates, its default first. Empty if it offers none, or if they cannot be timed.
absl::StatusOr<std::vector<std::string>> Candidates(const Device& device,
                                                    const LaunchRequest& request) {
  const GeneratedKernel* kernel = request.launch->launch->kernel();
  const auto* tuning = FindExtension<xf_tuning_extension>(
      device.plugin().table(), XF_EXTENSION_TUNING, offsetof(xf_tuning_extension, neighbours));
  if (!tuning || !kernel || !IsTunable(kernel->description)) return std::vector<std::string>();
  return ListVariants(device, tuning->candidates, request);
}

absl::StatusOr<std::vector<std::string>> Neighbours(const Device& device,
                                                    const LaunchRequest& request,
                                                    const std::string& variant) {
  const auto* tuning =
      FindExtension<xf_tuning_extension>(device.plugin().table(), XF_EXTENSION_TUNING);
  if (!tuning || !tuning->neighbours) return std::vector<std::string>();
  return ListVariants(device, tuning->neighbours, request, Bytes(variant));
}

void LogFailure(const BoundLaunch& launch, absl::string_view variant, const absl::Status& status) {
  Log(Topic::kTuning, absl::StrCat("kernel=", launch.info.name, " failed=\"", status.message(),
                                   "\" variant=\"", variant, "\""));
}

// What a launch is timed on: a run's own memory, but for copies of what it would update twice, and
// of weights that would otherwise stay in the cache.
class Track {
 public:
  Track(const BoundLaunch& launch, const LaunchOperands& given, RunMemory& memory,
        RunStream& stream)
      : launch_(launch), memory_(memory), stream_(stream), lanes_{given} {}

  // False if there is no room for the copies.
  absl::StatusOr<bool> Prepare() {
    const std::vector<bool> updated = UpdatedBuffers(launch_.launch->kernel()->description);
    std::vector<size_t> weights;
    int64_t weight_bytes = 0;
    for (size_t i = 0; i < updated.size(); ++i) {
      if (updated[i]) {
        XF_ASSIGN_OR_RETURN(const bool copied, Duplicate(i, lanes_[0]));
        if (!copied) return false;
      } else if (memory_.IsInput(launch_.launch->buffers[i]) && !launch_.launch->Writes(i)) {
        weights.push_back(i);
        weight_bytes += BytesOf(i);
      }
    }
    const int wanted = ColdCopies(stream_.device(), weight_bytes, lanes_[0].run_input_bytes);
    for (bool room = true; room && std::ssize(lanes_) < wanted;) {
      LaunchOperands& lane = lanes_.emplace_back(LaunchOperands(lanes_[0]));
      for (size_t i = 0; room && i < weights.size(); ++i) {
        XF_ASSIGN_OR_RETURN(room, Duplicate(weights[i], lane));
      }
    }
    return true;
  }

  // False if there is no room for it.
  bool ProvideWorkspace(int64_t bytes) {
    if (bytes <= workspace_bytes_) return true;
    const absl::StatusOr<Tensor> larger = memory_.Scratch({DType::kU8, {bytes}, {1}});
    if (!larger.ok()) return false;
    held_.push_back(*larger);
    workspace_bytes_ = bytes;
    for (LaunchOperands& lane : lanes_) lane.workspace = {larger->base, larger->offset};
    return true;
  }

  const LaunchOperands& operands(int turn) const { return lanes_[turn % lanes_.size()]; }

 private:
  int64_t BytesOf(size_t buffer) const {
    return memory_.layout(launch_.launch->buffers[buffer]).span_bytes();
  }

  absl::StatusOr<bool> Duplicate(size_t buffer, LaunchOperands& operands) {
    const int64_t bytes = BytesOf(buffer);
    if (bytes == 0) return true;
    const xf_pointer original = operands.buffers[buffer];
    const int64_t skew = SkewOf(original, &stream_.device());
    const absl::StatusOr<Tensor> copy = memory_.Scratch({DType::kU8, {skew + bytes}, {1}});
    if (!copy.ok()) return false;
    held_.push_back(*copy);
    operands.buffers[buffer] = {copy->base, copy->offset + skew};
    XF_RETURN_IF_ERROR(stream_.Copy(operands.buffers[buffer], original, bytes));
    return true;
  }

  const BoundLaunch& launch_;
  RunMemory& memory_;
  RunStream& stream_;
  std::vector<LaunchOperands> lanes_;
  std::vector<Tensor> held_;
  int64_t workspace_bytes_ = 0;
};

// The candidates for one launch, until a run lends the memory to time them on.
class Tuner : public DeferredChoice {
 public:
  Tuner(StoredChoice choice, std::vector<PreparedLaunch> candidates)
      : choice_(std::move(choice)), candidates_(std::move(candidates)) {}

  // During a capture, or without room for its copies, it leaves the matter to a later run.
  absl::StatusOr<const PreparedLaunch*> Choose(const BoundLaunch& launch,
                                               const LaunchOperands& given, RunMemory& memory,
                                               RunStream& stream) override {
    if (is_made()) return &winner_;
    XF_ASSIGN_OR_RETURN(const bool capturing, stream.device().IsCapturing(given.stream));
    if (capturing) return candidates_.data();
    // Two races at once would time each other.
    static auto* const mutex = new std::mutex;
    std::unique_lock lock = [&] {
      const Blocking blocking(stream.host());
      return std::unique_lock(*mutex);
    }();
    if (is_made()) return &winner_;
    // An equal launch may have been tuned since this one was prepared.
    std::optional<PreparedLaunch> best;
    if (const std::optional<std::string> known = choice_.Recall()) {
      std::vector<PreparedLaunch> compiled = Compile(launch, {*known}, stream);
      if (!compiled.empty()) best = std::move(compiled[0]);
    }
    if (!best) {
      Track track(launch, given, memory, stream);
      XF_ASSIGN_OR_RETURN(const bool has_room, track.Prepare());
      if (!has_room || !track.ProvideWorkspace(candidates_[0].workspace_size))
        return candidates_.data();
      XF_ASSIGN_OR_RETURN(best, Climb(launch, track, stream));
      choice_.Remember(best->variant);
    }
    winner_ = *std::move(best);
    is_made_.store(true, std::memory_order_release);
    return &winner_;
  }

  bool is_made() const override { return is_made_.load(std::memory_order_acquire); }

 private:
  // Those of the variants that compile.
  std::vector<PreparedLaunch> Compile(const BoundLaunch& launch,
                                      const std::vector<std::string>& variants,
                                      RunStream& stream) const {
    std::vector<LaunchRequest> requests;
    for (const std::string& variant : variants) {
      requests.push_back({&launch, candidates_[0].alignments, variant});
    }
    const Blocking blocking(stream.host());
    const ForkGuard guard;
    std::vector<PreparedLaunch> compiled;
    for (size_t i = 0; auto& prepared : PrepareLaunches(stream.device(), requests)) {
      if (prepared.ok()) {
        compiled.push_back(*std::move(prepared));
      } else {
        LogFailure(launch, variants[i], prepared.status());
      }
      ++i;
    }
    return compiled;
  }

  // Races the candidates, and then the winner against its neighbours until it keeps its place.
  absl::StatusOr<PreparedLaunch> Climb(const BoundLaunch& launch, Track& track,
                                       RunStream& stream) const {
    // One launch shows whether these operands fail a check, so that none that is timed does.
    if (!launch.checks.empty()) {
      XF_RETURN_IF_ERROR(stream.LaunchAndWait(launch, candidates_[0], track.operands(0)));
    }
    std::vector<PreparedLaunch> field = candidates_;
    absl::flat_hash_set<std::string> seen;
    for (const PreparedLaunch& candidate : field) seen.insert(candidate.variant);
    for (const size_t most = seen.size() + kMostNeighbours;;) {
      std::erase_if(field,
                    [&](const auto& x) { return !track.ProvideWorkspace(x.workspace_size); });
      XF_ASSIGN_OR_RETURN(const size_t winner, Fastest(launch, field, track, stream));
      const PreparedLaunch best = field[winner];
      XF_ASSIGN_OR_RETURN(std::vector<std::string> next,
                          Neighbours(stream.device(), {&launch, best.alignments}, best.variant));
      std::erase_if(
          next, [&](const auto& key) { return seen.size() >= most || !seen.insert(key).second; });
      field = Compile(launch, next, stream);
      if (field.empty()) return best;
      field.insert(field.begin(), best);
    }
  }

  static absl::StatusOr<size_t> Fastest(const BoundLaunch& launch,
                                        absl::Span<const PreparedLaunch> field, const Track& track,
                                        RunStream& stream) {
    std::vector<Contestant> contestants;
    for (const PreparedLaunch& variant : field) {
      contestants.push_back({[&](int turn) {
        const absl::Status status = variant.Run(track.operands(turn));
        if (status.ok() || absl::IsOutOfRange(status)) return status;
        return WithContext(status, absl::StrCat("timing \"", variant.variant, "\""));
      }});
    }
    Device& device = stream.device();
    const Blocking blocking(stream.host());
    const ForkGuard guard;
    XF_ASSIGN_OR_RETURN(const size_t best,
                        Race(device, stream.handle(), absl::MakeSpan(contestants)));
    for (size_t i = 0; i < field.size() && IsLogged(Topic::kTuning); ++i) {
      const LaunchInfo& info = launch.info;
      const GeneratedKernel& kernel = *launch.launch->kernel();
      const auto& [run, seconds, problem] = contestants[i];
      Log(Topic::kTuning,
          absl::StrFormat(
              "kernel=%s id=%s sizes=%s bytes=%d candidate=%d %s chosen=%d variant=\"%s\"",
              info.name, Digest(kernel.bytes).substr(0, 8),
              DescribeSizes(kernel.description, launch.symbols),
              info.bytes_read + info.bytes_written, i,
              problem.ok() ? absl::StrFormat("%sus=%.2f", device.simulated() ? "simulator_" : "",
                                             1e6 * seconds)
                           : absl::StrCat("failed=\"", problem.message(), "\""),
              i == best, field[i].variant));
    }
    return best;
  }

  const StoredChoice choice_;
  const std::vector<PreparedLaunch> candidates_;  // The plugin's default is the first.
  PreparedLaunch winner_;
  std::atomic<bool> is_made_ = false;
};

// The times of one run's launches.
class Timesheet {
 public:
  explicit Timesheet(std::vector<TimedLaunch>& timings) : timings_(timings) {}

  absl::Status Add(const BoundLaunch& launch, const PreparedLaunch& prepared,
                   const LaunchOperands& given, RunMemory& memory, RunStream& stream) {
    TimedLaunch& timed = timings_.emplace_back(
        TimedLaunch{.info = prepared.info, .origin = launch.origin, .symbols = launch.symbols});
    if (!launch.launch->kernel()) return absl::OkStatus();
    timed.kernel = launch.launch->kernel()->description;
    if (stream.device().simulated()) return absl::OkStatus();
    const auto [known, is_new] = seconds_.try_emplace({prepared.executable, launch.symbols});
    if (is_new) {
      XF_ASSIGN_OR_RETURN(known->second, Measure(launch, prepared, given, memory, stream));
    }
    timed.seconds = known->second;
    return absl::OkStatus();
  }

 private:
  static absl::StatusOr<std::optional<double>> Measure(const BoundLaunch& launch,
                                                       const PreparedLaunch& prepared,
                                                       const LaunchOperands& given,
                                                       RunMemory& memory, RunStream& stream) {
    XF_RETURN_IF_ERROR(stream.Wait());  // So that an earlier launch's fault is not taken for ours.
    Track track(launch, given, memory, stream);
    XF_ASSIGN_OR_RETURN(const bool has_room, track.Prepare());
    if (!has_room || !track.ProvideWorkspace(prepared.workspace_size)) return std::nullopt;
    // A driver may leave some of its compiling to the first launch.
    XF_RETURN_IF_ERROR(stream.LaunchAndWait(launch, prepared, track.operands(0)));
    Contestant alone = {[&](int turn) { return prepared.Run(track.operands(turn)); }};
    const Blocking blocking(stream.host());
    const ForkGuard guard;
    const absl::Status status = Race(stream.device(), stream.handle(), {&alone, 1}).status();
    if (absl::IsOutOfRange(status)) return std::nullopt;  // It has run on its own results.
    XF_RETURN_IF_ERROR(status);
    return alone.seconds;
  }

  std::vector<TimedLaunch>& timings_;
  std::map<std::pair<Executable, std::vector<int64_t>>, std::optional<double>> seconds_;
};

// A choice that is deferred only for the sake of timing whatever is chosen.
class Stopwatch : public DeferredChoice {
 public:
  Stopwatch(PreparedLaunch prepared, std::shared_ptr<Timesheet> sheet)
      : prepared_(std::move(prepared)), sheet_(std::move(sheet)) {}

  absl::StatusOr<const PreparedLaunch*> Choose(const BoundLaunch& launch,
                                               const LaunchOperands& given, RunMemory& memory,
                                               RunStream& stream) override {
    const PreparedLaunch* chosen = &prepared_;
    if (prepared_.choice) {
      XF_ASSIGN_OR_RETURN(chosen, prepared_.choice->Choose(launch, given, memory, stream));
    }
    XF_RETURN_IF_ERROR(sheet_->Add(launch, *chosen, given, memory, stream));
    return chosen;
  }

  bool is_made() const override { return false; }

 private:
  const PreparedLaunch prepared_;
  const std::shared_ptr<Timesheet> sheet_;
};

// All sizes that have the same candidates, and lie between the same powers of two, share an answer.
std::string Question(const BoundLaunch& launch, absl::Span<const std::string> candidates) {
  std::string text;
  for (int64_t value : launch.symbols) {
    absl::StrAppend(&text, std::bit_width(static_cast<uint64_t>(value)), " ");
  }
  return absl::StrCat(text, "\n", absl::StrJoin(candidates, "\n"), "\n",
                      launch.launch->kernel()->bytes);
}

// The variants to compile for one request: a single one, or all that are to be timed for `choice`.
struct Contest {
  std::vector<LaunchRequest> entrants;
  std::optional<StoredChoice> choice;
};

absl::StatusOr<Contest> FindEntrants(const Device& device, const LaunchRequest& request) {
  XF_ASSIGN_OR_RETURN(std::vector<std::string> keys, Candidates(device, request));
  if (keys.empty()) return Contest{{request}};
  if (keys.size() == 1) {
    XF_ASSIGN_OR_RETURN(const auto neighbours, Neighbours(device, request, keys[0]));
    if (neighbours.empty()) return Contest{{request}};
  }
  Contest contest;
  XF_ASSIGN_OR_RETURN(contest.choice, StoredChoice::For(device, Question(*request.launch, keys)));
  if (const auto known = contest.choice->Recall()) {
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
      candidates.push_back(*compiled[i]);
    } else {
      LogFailure(*contest.entrants[i].launch, *contest.entrants[i].variant, compiled[i].status());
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

Preparer WithStopwatches(Preparer prepare, std::vector<TimedLaunch>& timings) {
  return [prepare = std::move(prepare), sheet = std::make_shared<Timesheet>(timings)](
             Device& device, absl::Span<const LaunchRequest> requests) {
    std::vector<absl::StatusOr<PreparedLaunch>> all = prepare(device, requests);
    for (absl::StatusOr<PreparedLaunch>& prepared : all) {
      if (prepared.ok()) prepared->choice = std::make_shared<Stopwatch>(*prepared, sheet);
    }
    return all;
  };
}

}  // namespace crossfuse
