#include "runtime/recording.h"

#include <algorithm>
#include <vector>

#include "crossfuse/device_api/status.h"
#include "runtime/executable.h"
#include "runtime/team.h"

namespace crossfuse::cpu {
namespace {

constexpr int64_t kMostBytesAhead = 256 << 10;  // They stay in any second-level cache.

void Prefetch(const void* data, size_t bytes) {
  for (size_t byte = 0; byte < bytes; byte += kCacheLineBytes) {
    __builtin_prefetch(static_cast<const char*>(data) + byte, /*write=*/0, /*locality=*/2);
  }
}

class CpuRecording final : public plugin::Recording {
 public:
  CpuRecording(const xf_host& host, absl::Span<const plugin::RecordedLaunch> launches)
      : host_(host), launches_(launches.size()) {
    for (size_t i = 0; i < launches.size(); ++i) {
      Entry& entry = launches_[i];
      entry.executable = static_cast<const Executable*>(launches[i].executable);
      const xf_bytes record = launches[i].args.record;
      entry.record.assign(static_cast<const int64_t*>(record.data),
                          static_cast<const int64_t*>(record.data) + record.size / 8);
      entry.Keep(launches[i].args);
      entry.needs = Executable::NeedsOf(entry.args);
    }
  }

  absl::Status Update(int position, const xf_launch_args& args) override {
    launches_[position].Keep(args);
    return absl::OkStatus();
  }

  absl::Status Launch(xf_stream, int32_t& failed) override {
    const int threads = host_.thread_count();
    for (int32_t first = 0; first < std::ssize(launches_);) {
      const int32_t end = threads > 1 ? EndOfTeam(first) : first + 1;
      failed = first;
      XF_RETURN_IF_ERROR(end > first + 1
                             ? RunTogether(first, end, threads, failed)
                             : launches_[first].executable->Launch(launches_[first].args));
      first = end;
    }
    return absl::OkStatus();
  }

 private:
  struct Entry {
    void Keep(const xf_launch_args& given) {
      buffers.assign(given.buffers, given.buffers + executable->buffer_count());
      scalars.assign(given.scalars, given.scalars + executable->scalar_count());
      args = given;
      args.record.data = record.data();
      args.buffers = buffers.data();
      args.scalars = scalars.data();
    }

    const Executable* executable = nullptr;
    xf_launch_args args = {};
    Needs needs;
    std::vector<int64_t> record;
    std::vector<xf_pointer> buffers;
    std::vector<uint64_t> scalars;
  };

  // A team's first and last launches are shared.
  int32_t EndOfTeam(int32_t first) const {
    int32_t end = first + 1;
    if (launches_[first].needs.threads != Threads::kShared) return end;
    for (int32_t i = end; i < std::ssize(launches_); ++i) {
      if (launches_[i].needs.threads == Threads::kLed) break;
      if (launches_[i].needs.threads == Threads::kShared) end = i + 1;
    }
    return end;
  }

  int32_t NextShared(int32_t i, int32_t end) const {
    while (++i < end && launches_[i].needs.threads != Threads::kShared) continue;
    return i;
  }

  absl::Status RunTogether(int32_t first, int32_t end, int threads, int32_t& failed) const {
    Needs most;
    for (int32_t i = first; i < end; ++i) {
      most.scratch_bytes = std::max(most.scratch_bytes, launches_[i].needs.scratch_bytes);
      most.tallies = std::max(most.tallies, launches_[i].needs.tallies);
    }
    Team team(threads);
    Outcome outcome(most.tallies);
    std::atomic<bool> over = false;
    // With all the scratch memory at hand, no member fails for want of it between two steps.
    ParallelFor(host_, threads, [&](int64_t rank, int64_t) {
      if (over || !ReserveScratch(most.scratch_bytes)) return;
      int32_t i = first, next = first;
      Streams ahead;
      // Memory would be idle while this thread waits, so it fetches what it will read next.
      const auto idle = [&](Member* own) {
        if (next <= i) {
          next = NextShared(i, end);
          if (next == end) return void(ahead = {});
          ahead = launches_[next].executable->FirstStreams(launches_[next].args, outcome, *own);
        }
        if (ahead.fetched * ahead.count < kMostBytesAhead) ahead.Fetch();
      };
      Member member(team, static_cast<int>(rank), idle);
      for (; i < end && i <= outcome.failed_launch(); ++i) {
        if (i + 1 < end) PrefetchLaunch(i + 1);
        launches_[i].executable->TakePart(launches_[i].args, i, outcome, member);
      }
      over = true;
    });
    if (!over) return NoScratch(most.scratch_bytes);
    if (outcome.failed_launch() >= end) return absl::OkStatus();
    failed = outcome.failed_launch();
    return launches_[failed].executable->Report(launches_[failed].args, outcome);
  }

  // A model's weights push its launches out of the cache.
  void PrefetchLaunch(size_t i) const {
    Prefetch(launches_[i].args.record.data, launches_[i].args.record.size);
    Prefetch(launches_[i].buffers.data(), launches_[i].buffers.size() * sizeof(xf_pointer));
    if (i + 1 < launches_.size()) Prefetch(&launches_[i + 1], sizeof(Entry));
  }

  const xf_host& host_;
  std::vector<Entry> launches_;
};

class CpuRecorder final : public plugin::Recorder {
 public:
  explicit CpuRecorder(const xf_host& host) : host_(host) {}

  absl::StatusOr<std::unique_ptr<plugin::Recording>> Record(
      xf_replay_mode, absl::Span<const plugin::RecordedLaunch> launches) override {
    return std::make_unique<CpuRecording>(host_, launches);
  }

 private:
  const xf_host& host_;
};

}  // namespace

std::unique_ptr<plugin::Recorder> MakeRecorder(const xf_host& host) {
  return std::make_unique<CpuRecorder>(host);
}

}  // namespace crossfuse::cpu
