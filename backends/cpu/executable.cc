#include "executable.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "crossfuse/device_api/status.h"
#include "jit.h"
#include "tiling.h"
#include "variant.h"

namespace crossfuse::cpu {
namespace {

// Less work than this ends before another thread could start on it.
constexpr double kThreadedWork = 200e3;

// A launch record is an array of int64_t: this header, the symbols, the tables that jobs point
// into, the jobs, and the rounds. A round holds the same phase of every section.
struct Header {
  int64_t scratch_bytes, jobs_at, rounds_at, rounds;
};
struct Round {
  int64_t first_job, jobs, tasks, threaded;
};
struct Job {
  int64_t section, phase;
  int64_t tasks_end;  // Counted from the round's first task.
  // This many jobs, from here on, share their tasks: each task takes a like part of every one's
  // boxes. It is 0 for all but the first of them.
  int64_t strands;
  int64_t boxes, serial, parts, blocks;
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
  CpuExecutable(const xf_host& host, const Kernel& kernel, Routines routines)
      : host_(host), routines_(std::move(routines)) {
    for (const Section& section : kernel.sections) {
      first_checks_.push_back(std::ssize(fault_kinds_));
      for (const Instr& instr : section.body) {
        if (!IsCheck(instr)) continue;
        fault_kinds_.push_back(instr.kind == Instr::Kind::kCheckIndex ? plugin::kFaultIndex
                                                                      : plugin::kFaultDivision);
      }
    }
  }

  absl::Status Load(absl::string_view object) {
    XF_ASSIGN_OR_RETURN(code_, LinkedCode::Link(object));
    for (int i = 0; i < routines_.distinct.size(); ++i) {
      const auto& [kernel, schedule] = routines_.distinct[i];
      plans_.push_back(MakePlan(kernel, kernel.sections[0], schedule));
      functions_.emplace_back();
      for (int phase = 0; phase < plans_[i].phases.size(); ++phase) {
        XF_ASSIGN_OR_RETURN(void* address, code_->Find(PhaseName(i, phase)));
        functions_[i].push_back(reinterpret_cast<PhaseFunction>(address));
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
    for (int section = 0; section < routines_.calls.size(); ++section) {
      const Plan& plan = plans_[routines_.calls[section].routine];
      const Tiling tiling = Tile(plan, symbols, prepared.workspace_size);
      header.scratch_bytes = std::max(header.scratch_bytes, tiling.scratch_bytes);
      const int64_t extents_at = Append(record, tiling.extents);
      const int64_t offsets_at = Append(record, tiling.array_offsets);
      jobs.resize(std::max(jobs.size(), tiling.grids.size()));
      work.resize(jobs.size());
      for (int phase = 0; phase < tiling.grids.size(); ++phase) {
        const Grid& grid = tiling.grids[phase];
        if (grid.boxes == 0) continue;
        const int64_t before = jobs[phase].empty() ? 0 : jobs[phase].back().tasks_end;
        jobs[phase].push_back({section, phase, before + (grid.serial ? 1 : grid.boxes), 1,
                               grid.boxes, grid.serial, tiling.parts, tiling.blocks, extents_at,
                               Append(record, grid.tile), offsets_at});
        Braid(jobs[phase]);
        work[phase] += grid.work;
      }
    }
    header.jobs_at = static_cast<int64_t>(record.size());
    std::vector<Round> rounds;
    int64_t first_job = 0;
    for (size_t phase = 0; phase < jobs.size(); ++phase) {
      if (jobs[phase].empty()) continue;
      const int64_t tasks = jobs[phase].back().tasks_end;
      const auto count = static_cast<int64_t>(jobs[phase].size());
      rounds.push_back({first_job, count, tasks, tasks > 1 && work[phase] >= kThreadedWork});
      Append(record, jobs[phase]);
      first_job += count;
    }
    header.rounds_at = Append(record, rounds);
    header.rounds = static_cast<int64_t>(rounds.size());
    std::copy_n(reinterpret_cast<const int64_t*>(&header), sizeof(Header) / 8, record.begin());
    prepared.record.assign(reinterpret_cast<const char*>(record.data()), record.size() * 8);
    return prepared;
  }

  absl::Status Launch(const xf_launch_args& args) const override {
    const auto* record = static_cast<const int64_t*>(args.record.data);
    const auto& header = *reinterpret_cast<const Header*>(record);
    const auto* rounds = reinterpret_cast<const Round*>(record + header.rounds_at);
    Run run{this, &args, record};
    for (const Round& round : absl::MakeConstSpan(rounds, header.rounds)) {
      run.jobs = {reinterpret_cast<const Job*>(record + header.jobs_at) + round.first_job,
                  static_cast<size_t>(round.jobs)};
      if (round.threaded) {
        host_.parallel_for(round.tasks, RunTasks, &run);
      } else {
        RunTasks(0, round.tasks, &run);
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
    int64_t check = kNoCheck, box = 0;
    int64_t value = 0, size = 0;
  };
  struct Run {
    const CpuExecutable* executable;
    const xf_launch_args* args;
    const int64_t* record;
    absl::Span<const Job> jobs;
    std::atomic<bool> lacks_scratch = false;
    std::mutex mutex;
    // The lowest check's first box, so that the number of threads does not change the error.
    Failure failure;
  };

  // Whether two maps walk the same rows of some buffer, as the parts of a concatenation do.
  bool ShareRows(int64_t a, int64_t b) const {
    const auto rows = [&](int64_t section) -> std::pair<Expr, std::vector<int>> {
      const RoutineCall& call = routines_.calls[section];
      const Plan& plan = plans_[call.routine];
      if (plan.schedule.kind != Schedule::Kind::kMap || plan.section->rank() < 2) return {};
      const int axis = plan.schedule.order.front();
      std::vector<int> buffers;
      const auto add = [&](int buffer, const Expr& index) {
        if (index.axes() >> axis & 1) buffers.push_back(call.buffers[buffer]);
      };
      for (const Instr& instr : plan.section->body) {
        if (instr.kind == Instr::Kind::kLoad) add(instr.ref, instr.index);
      }
      for (const Store& store : plan.section->stores) add(store.buffer, store.index);
      return {plan.section->extents[axis], buffers};
    };
    const auto [count_a, buffers_a] = rows(a);
    const auto [count_b, buffers_b] = rows(b);
    return count_a == count_b &&
           std::ranges::find_first_of(buffers_a, buffers_b) != buffers_a.end();
  }

  // Makes the last job share the tasks of those before it, if they then meet in the cache.
  void Braid(std::vector<Job>& jobs) const {
    if (jobs.size() < 2) return;
    Job& last = jobs.back();
    const auto first = std::find_if(jobs.rbegin() + 1, jobs.rend(),
                                    [](const Job& job) { return job.strands > 0; });
    if (last.serial || first->serial || !ShareRows(first->section, last.section)) return;
    const int64_t begin = first + 1 == jobs.rend() ? 0 : (first + 1)->tasks_end;
    const int64_t end = std::max(first->tasks_end, begin + last.boxes);
    ++first->strands;
    last.strands = 0;
    for (auto job = jobs.rbegin(); job <= first; ++job) job->tasks_end = end;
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
    int64_t first = 0;
    for (const Job& job : run.jobs) {
      const int64_t from = std::max(begin, first) - first;
      const int64_t to = std::min(end, job.tasks_end) - first;
      if (job.strands > 1) {
        const __int128 tasks = job.tasks_end - first;
        for (__int128 i = from; i < to; ++i) {
          for (const Job& strand : absl::MakeConstSpan(&job, job.strands)) {
            const auto box = [&](__int128 at) {
              return static_cast<int64_t>(at * strand.boxes / tasks);
            };
            run.executable->RunBoxes(run, strand, box(i), box(i + 1), task);
          }
        }
      } else if (from < to) {
        run.executable->RunBoxes(run, job, from, job.serial ? job.boxes : to, task);
      }
      first = job.tasks_end;
    }
  }

  void RunBoxes(Run& run, const Job& job, int64_t first, int64_t last, Task& task) const {
    const RoutineCall& call = routines_.calls[job.section];
    absl::InlinedVector<xf_pointer, 256> buffers;
    for (int buffer : call.buffers) buffers.push_back(run.args->buffers[buffer]);
    task.buffers = buffers.data();
    const Plan& plan = plans_[call.routine];
    const int64_t* record = run.record;
    const std::vector<int>& order = plan.schedule.order;
    const int64_t* extents = record + job.extents_at;
    const int64_t* tile = record + job.tile_at;
    task.array_offsets = record + job.offsets_at;
    task.parts = job.parts;
    task.blocks = job.blocks;
    for (int64_t box = first; box < last; ++box) {
      int64_t rest = box, part_stride = 1, block_stride = 1;
      task.part = task.block = 0;
      for (auto it = order.rbegin(); it != order.rend(); ++it) {
        const int axis = *it;
        task.begin[axis] = 0;
        if (tile[axis] < extents[axis]) {
          const int64_t count = (extents[axis] + tile[axis] - 1) / tile[axis];
          const int64_t position = rest % count;
          rest /= count;
          task.begin[axis] = position * tile[axis];
          const bool inner = axis >= plan.section->parallel;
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
      if (std::pair(check, box) < std::pair(run.failure.check, run.failure.box)) {
        run.failure = {check, box, task.value, task.size};
      }
    }
    if (plan.schedule.stream) FenceStreamingStores();
  }

  // Stores that bypass the cache are not ordered by the thread pool's own synchronization.
  static void FenceStreamingStores() {
#if defined(__x86_64__)
    __builtin_ia32_sfence();
#endif
  }

  const xf_host& host_;
  const Routines routines_;
  std::vector<int64_t> first_checks_;  // For each section.
  std::vector<uint32_t> fault_kinds_;  // For each check.
  std::unique_ptr<LinkedCode> code_;
  // For each routine.
  std::vector<Plan> plans_;
  std::vector<std::vector<PhaseFunction>> functions_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<plugin::Executable>> LoadExecutable(const xf_host& host,
                                                                   const Kernel& kernel,
                                                                   absl::string_view variant,
                                                                   absl::string_view object) {
  XF_ASSIGN_OR_RETURN(Routines routines, ApplyVariant(kernel, variant));
  auto executable = std::make_unique<CpuExecutable>(host, kernel, std::move(routines));
  XF_RETURN_IF_ERROR(executable->Load(object));
  return executable;
}

}  // namespace crossfuse::cpu
