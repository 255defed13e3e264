#include "runtime/executable.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "crossfuse/device_api/analysis.h"
#include "crossfuse/device_api/status.h"
#include "runtime/task.h"

namespace crossfuse::cpu {
namespace {

// A launch record is an array of int64_t: this header, the symbols, the lists that jobs point into,
// and the jobs in the order of their phases.
struct Header {
  int64_t scratch_bytes, jobs_at, jobs;
};

// One phase of one section. The jobs of a phase run together, as one range of tasks.
struct Job {
  int64_t section, phase;
  int64_t threaded;  // The same for all jobs of a phase.
  // Interleaved jobs have the same tasks, and each task takes a like
  // share of every such job's tiles.
  int64_t first_task, end_task;
  int64_t tiles, serial, parts, blocks;
  int64_t extents_at, tile_at, offsets_at;
};

template <typename T>
int64_t Append(std::vector<int64_t>& record, const std::vector<T>& items) {
  const auto at = static_cast<int64_t>(record.size());
  const auto* words = reinterpret_cast<const int64_t*>(items.data());
  record.insert(record.end(), words, words + items.size() * (sizeof(T) / 8));
  return at;
}

// The calling thread's memory for tiles and rows, which is kept so that it stays in the cache.
char* Scratch(int64_t bytes) {
  thread_local std::unique_ptr<char, decltype(&std::free)> memory(nullptr, &std::free);
  thread_local int64_t size = 0;
  if (bytes > size) {
    memory.reset(static_cast<char*>(std::aligned_alloc(64, bytes)));
    size = memory ? bytes : 0;
  }
  return memory.get();
}

class CpuExecutable final : public plugin::Executable {
 public:
  CpuExecutable(const xf_host& host, const Kernel& kernel, std::unique_ptr<Library> library,
                LaunchTable table)
      : host_(host), library_(std::move(library)), table_(std::move(table)) {
    for (const Section& section : kernel.sections) {
      first_checks_.push_back(std::ssize(fault_kinds_));
      for (const Instr& instr : section.body) {
        if (!IsCheck(instr)) continue;
        fault_kinds_.push_back(instr.kind == Instr::Kind::kCheckIndex ? plugin::kFaultIndex
                                                                      : plugin::kFaultDivision);
      }
    }
  }

  absl::Status FindFunctions() {
    for (const auto& routine : table_.routines) {
      functions_.emplace_back();
      for (const auto& phase : routine->phases) {
        XF_ASSIGN_OR_RETURN(void* address, library_->Find(phase->function));
        functions_.back().push_back(reinterpret_cast<PhaseFunction>(address));
      }
    }
    return absl::OkStatus();
  }

  absl::StatusOr<plugin::Prepared> Prepare(absl::Span<const int64_t> symbols) const override {
    plugin::Prepared prepared;
    Header header{};
    std::vector<int64_t> record(sizeof(Header) / 8);
    record.insert(record.end(), symbols.begin(), symbols.end());
    std::vector<std::vector<Job>> jobs;
    std::vector<double> work;
    for (int section = 0; section < table_.calls.size(); ++section) {
      const table::RoutineT& routine = *table_.routines[table_.calls[section]->routine];
      jobs.resize(std::max(jobs.size(), routine.phases.size()));
      work.resize(jobs.size());
      Job job{section};
      for (; job.phase < routine.phases.size(); ++job.phase) {
        const Tiling tiling = TileGrid(table_, routine, *routine.phases[job.phase], symbols);
        // The first phase's tiles decide the arrays, which the later phases read.
        if (job.phase == 0) {
          job.parts = tiling.parts;
          job.blocks = tiling.blocks;
          job.extents_at = Append(record, tiling.extents);
          job.offsets_at = std::ssize(record);
          int64_t scratch_bytes = 0;
          for (size_t i = 0; i < routine.arrays.size(); ++i) {
            int64_t& end = routine.arrays[i]->local ? scratch_bytes : prepared.workspace_size;
            record.push_back(std::exchange(end, end + tiling.array_bytes[i]));
          }
          header.scratch_bytes = std::max(header.scratch_bytes, scratch_bytes);
        }
        job.tiles = tiling.tiles;
        job.serial = tiling.serial;
        job.tile_at = Append(record, tiling.tile);
        if (job.tiles > 0) AddJob(jobs[job.phase], job);
        work[job.phase] += tiling.work;
      }
    }
    header.jobs_at = std::ssize(record);
    for (size_t phase = 0; phase < jobs.size(); ++phase) {
      for (Job& job : jobs[phase]) job.threaded = work[phase] >= table_.threaded_work;
      Append(record, jobs[phase]);
      header.jobs += std::ssize(jobs[phase]);
    }
    std::copy_n(reinterpret_cast<const int64_t*>(&header), sizeof(Header) / 8, record.begin());
    prepared.record.assign(reinterpret_cast<const char*>(record.data()), record.size() * 8);
    return prepared;
  }

  absl::Status Launch(const xf_launch_args& args) const override {
    const auto* record = static_cast<const int64_t*>(args.record.data);
    const auto& header = *reinterpret_cast<const Header*>(record);
    absl::Span<const Job> jobs(reinterpret_cast<const Job*>(record + header.jobs_at), header.jobs);
    Run run{this, &args, record};
    for (; !jobs.empty(); jobs.remove_prefix(run.jobs.size())) {
      run.jobs = jobs.first(std::ranges::count(jobs, jobs[0].phase, &Job::phase));
      const int64_t tasks = run.jobs.back().end_task;
      if (jobs[0].threaded && tasks > 1) {
        host_.parallel_for(tasks, RunTasks, &run);
      } else {
        RunTasks(0, tasks, &run);
      }
    }
    if (run.lacks_scratch) {
      return absl::ResourceExhaustedError(
          absl::StrCat("cannot allocate ", header.scratch_bytes, " bytes of scratch memory"));
    }
    const Failure& failure = run.failure;
    if (failure.check == kNoCheck) return absl::OkStatus();
    if (char* const base = static_cast<char*>(args.checks.base)) {
      xf_check& check = reinterpret_cast<xf_check*>(base + args.checks.offset)[failure.check];
      check.size = failure.size;
      check.value = failure.value;
    }
    return plugin::FaultStatus(fault_kinds_[failure.check]);
  }

 private:
  struct Failure {
    int64_t check = kNoCheck, tile = 0;
    int64_t value = 0, size = 0;
  };
  struct Run {
    const CpuExecutable* executable;
    const xf_launch_args* args;
    const int64_t* record;
    absl::Span<const Job> jobs;
    std::atomic<bool> lacks_scratch = false;
    std::mutex mutex;
    // The lowest check's first tile, so that the number of threads does not change the error.
    Failure failure;
  };

  // Gives the job tasks of its own, or those of the jobs before it that are in its group.
  void AddJob(std::vector<Job>& jobs, Job job) const {
    const auto group = [&](const Job& j) { return table_.calls[j.section]->group; };
    const Job last = jobs.empty() ? Job{} : jobs.back();
    const bool joins = !jobs.empty() && !job.serial && !last.serial && group(job) == group(last);
    job.first_task = joins ? last.first_task : last.end_task;
    job.end_task = std::max(job.first_task + (job.serial ? 1 : job.tiles), last.end_task);
    jobs.push_back(job);
    for (Job& other : jobs) {
      if (other.first_task == job.first_task) other.end_task = job.end_task;
    }
  }

  static void RunTasks(int64_t begin, int64_t end, void* context) {
    Run& run = *static_cast<Run*>(context);
    Task task;
    task.scalars = run.args->scalars;
    task.symbols = run.record + sizeof(Header) / 8;
    task.workspace = static_cast<char*>(run.args->workspace.base) + run.args->workspace.offset;
    const int64_t scratch_bytes = reinterpret_cast<const Header*>(run.record)->scratch_bytes;
    task.scratch = scratch_bytes > 0 ? Scratch(scratch_bytes) : nullptr;
    if (scratch_bytes > 0 && !task.scratch) {
      run.lacks_scratch = true;
      return;
    }
    for (const Job* job = run.jobs.begin(); job != run.jobs.end();) {
      const int64_t first = job->first_task, tasks = job->end_task - first;
      const Job* const next =
          std::find_if(job, run.jobs.end(), [&](const Job& j) { return j.first_task != first; });
      const int64_t stop = std::min(end - first, tasks), step = next - job > 1 ? 1 : tasks;
      for (int64_t from = std::max<int64_t>(begin - first, 0); from < stop; from += step) {
        for (const Job* turn = job; turn != next; ++turn) {
          const auto tile = [&](__int128 at) {
            return static_cast<int64_t>(at * turn->tiles / tasks);
          };
          run.executable->RunTiles(run, *turn, tile(from), tile(std::min(from + step, stop)), task);
        }
      }
      job = next;
    }
  }

  void RunTiles(Run& run, const Job& job, int64_t first, int64_t last, Task& task) const {
    const table::CallT& call = *table_.calls[job.section];
    const table::RoutineT& routine = *table_.routines[call.routine];
    absl::InlinedVector<xf_pointer, 256> buffers;
    for (uint32_t buffer : call.buffers) buffers.push_back(run.args->buffers[buffer]);
    task.buffers = buffers.data();
    const int64_t* record = run.record;
    const int64_t* extents = record + job.extents_at;
    const int64_t* tile = record + job.tile_at;
    task.array_offsets = record + job.offsets_at;
    task.parts = job.parts;
    task.blocks = job.blocks;
    for (int64_t number = first; number < last; ++number) {
      int64_t rest = number, part_stride = 1, block_stride = 1;
      task.part = task.block = 0;
      for (auto it = routine.order.rbegin(); it != routine.order.rend(); ++it) {
        const uint32_t axis = *it;
        task.begin[axis] = 0;
        if (tile[axis] < extents[axis]) {
          const int64_t count = (extents[axis] + tile[axis] - 1) / tile[axis];
          const int64_t position = rest % count;
          rest /= count;
          task.begin[axis] = position * tile[axis];
          const bool inner = axis >= routine.parallel;
          int64_t& stride = inner ? part_stride : block_stride;
          (inner ? task.part : task.block) += position * stride;
          stride *= count;
        }
        task.end[axis] = std::min(task.begin[axis] + tile[axis], extents[axis]);
      }
      functions_[call.routine][job.phase](&task);
      if (task.failed == kNoCheck) continue;
      const int64_t check = first_checks_[job.section] + std::exchange(task.failed, kNoCheck);
      const std::lock_guard lock(run.mutex);
      if (std::pair(check, number) < std::pair(run.failure.check, run.failure.tile)) {
        run.failure = {check, number, task.value, task.size};
      }
    }
    if (routine.streams) FenceStreamingStores();
  }

  // Stores that bypass the cache are not ordered by the thread pool's own synchronization.
  static void FenceStreamingStores() {
#if defined(__x86_64__)
    __builtin_ia32_sfence();
#endif
  }

  const xf_host& host_;
  const std::unique_ptr<Library> library_;
  const LaunchTable table_;
  std::vector<int64_t> first_checks_;                  // For each section.
  std::vector<uint32_t> fault_kinds_;                  // For each check.
  std::vector<std::vector<PhaseFunction>> functions_;  // For each routine and phase.
};

}  // namespace

absl::StatusOr<std::unique_ptr<plugin::Executable>> LoadExecutable(const xf_host& host,
                                                                   const Kernel& kernel,
                                                                   std::unique_ptr<Library> library,
                                                                   LaunchTable table) {
  auto executable =
      std::make_unique<CpuExecutable>(host, kernel, std::move(library), std::move(table));
  XF_RETURN_IF_ERROR(executable->FindFunctions());
  return executable;
}

}  // namespace crossfuse::cpu
