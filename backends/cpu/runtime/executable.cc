#include "runtime/executable.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "crossfuse/device_api/analysis.h"
#include "crossfuse/device_api/status.h"
#include "runtime/attention.h"
#include "runtime/contraction.h"
#include "runtime/pieces.h"
#include "runtime/run.h"
#include "runtime/sort.h"

namespace crossfuse::cpu {
namespace {

// The end of a launch record.
struct Footer {
  Needs needs;
  int64_t contractions_at, attention_at, sorts_at, jobs_at, jobs;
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
  int64_t temporaries_at, temporaries;  // Their places in the workspace.
};

// Stores that bypass the cache are not ordered by the thread pool's own synchronization.
void FenceStreamingStores() {
#if defined(__x86_64__)
  __builtin_ia32_sfence();
#endif
}

void RunTiles(Run& run, const Job& job, int64_t first, int64_t last, Task& task) {
  const table::CallT& call = *run.code.table.calls[job.section];
  const table::RoutineT& routine = *run.code.table.routines[call.routine];
  absl::InlinedVector<xf_pointer, 16> temporaries;
  for (int64_t offset : absl::MakeSpan(run.At(job.temporaries_at), job.temporaries)) {
    temporaries.push_back({task.workspace, offset});
  }
  const Run::Pointers buffers = run.Buffers(call.buffers, temporaries.data());
  task.buffers = buffers.data();
  const int64_t* extents = run.At(job.extents_at);
  const int64_t* tile = run.At(job.tile_at);
  task.array_offsets = run.At(job.offsets_at);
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
    run.Call(run.code.phases[call.routine][job.phase], task, job.section, number);
  }
  if (routine.streams) FenceStreamingStores();
}

void RunTasks(Run& run, absl::Span<const Job> jobs, int64_t begin, int64_t end) {
  Task task;
  if (!run.Start(task)) return;
  for (const Job* job = jobs.begin(); job != jobs.end();) {
    const int64_t first = job->first_task, tasks = job->end_task - first;
    const Job* const next =
        std::find_if(job, jobs.end(), [&](const Job& j) { return j.first_task != first; });
    const int64_t stop = std::min(end - first, tasks), step = next - job > 1 ? 1 : tasks;
    for (int64_t from = std::max<int64_t>(begin - first, 0); from < stop; from += step) {
      for (const Job* turn = job; turn != next; ++turn) {
        const auto tile = [&](__int128 at) {
          return static_cast<int64_t>(at * turn->tiles / tasks);
        };
        RunTiles(run, *turn, tile(from), tile(std::min(from + step, stop)), task);
      }
    }
    job = next;
  }
}

// Gives the job tasks of its own, or those of the jobs before it that are in its group.
void AddJob(const LaunchTable& table, std::vector<Job>& jobs, Job job) {
  const auto group = [&](const Job& j) { return table.calls[j.section]->group; };
  const Job last = jobs.empty() ? Job{} : jobs.back();
  const bool joins = !jobs.empty() && !job.serial && !last.serial && group(job) == group(last);
  job.first_task = joins ? last.first_task : last.end_task;
  job.end_task = std::max(job.first_task + (job.serial ? 1 : job.tiles), last.end_task);
  jobs.push_back(job);
  for (Job& other : jobs) {
    if (other.first_task == job.first_task) other.end_task = job.end_task;
  }
}

const Footer& FooterOf(const xf_launch_args& args) {
  return reinterpret_cast<const Footer*>(static_cast<const char*>(args.record.data) +
                                         args.record.size)[-1];
}

void RunSteps(Run& run) {
  const Footer& footer = FooterOf(run.args);
  if (!run.code.table.contractions.empty()) RunContractions(run, footer.contractions_at);
  RunAttention(run, footer.attention_at, footer.contractions_at);
  RunSorts(run, footer.sorts_at);
  absl::Span<const Job> jobs(run.At<Job>(footer.jobs_at), footer.jobs);
  while (!jobs.empty()) {
    const auto phase = jobs.first(std::ranges::count(jobs, jobs[0].phase, &Job::phase));
    const auto run_tasks = [&](int64_t begin, int64_t end) { RunTasks(run, phase, begin, end); };
    run.Cover(phase.back().end_task, phase[0].threaded, run_tasks);
    jobs.remove_prefix(phase.size());
  }
}

}  // namespace

Executable::Executable(const xf_host& host, const Kernel& kernel, std::unique_ptr<Library> library,
                       LaunchTable table)
    : host_(host),
      library_(std::move(library)),
      code_{std::move(table), kernel.buffers.size()},
      scalar_count_(kernel.scalars.size()) {
  for (const Section& section : kernel.sections) {
    code_.first_checks.push_back(std::ssize(fault_kinds_));
    for (const Instr& instr : section.body) {
      if (!IsCheck(instr)) continue;
      fault_kinds_.push_back(instr.kind == Instr::Kind::kCheckIndex ? plugin::kFaultIndex
                                                                    : plugin::kFaultDivision);
    }
  }
}

absl::Status Executable::FindFunctions() {
  for (const auto& routine : table_.routines) {
    code_.phases.emplace_back();
    for (const auto& phase : routine->phases) {
      XF_ASSIGN_OR_RETURN(void* address, library_->Find(phase->function));
      code_.phases.back().push_back(reinterpret_cast<PhaseFunction>(address));
    }
  }
  for (const auto& piece : table_.pieces) code_.pieces.push_back(LinkPiece(code_, *piece));
  for (const auto& contraction : table_.contractions) {
    code_.microkernels.emplace_back();
    for (const auto& dot : contraction->dots) {
      void* address = nullptr;
      if (dot->piece < 0) {
        XF_ASSIGN_OR_RETURN(address, library_->Find(dot->microkernel));
      }
      code_.microkernels.back().push_back(reinterpret_cast<MicrokernelFunction>(address));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<plugin::Prepared> Executable::Prepare(absl::Span<const int64_t> symbols) const {
  std::vector<int64_t> record(symbols.begin(), symbols.end());
  PreparedContractions products = PrepareContractions(table_, symbols, record);
  const int64_t attention_at = PrepareAttention(table_, symbols, record, products);
  const int64_t sorts_at = PrepareSorts(table_, symbols, record, products);
  plugin::Prepared prepared{.workspace_size = products.workspace_bytes};
  Footer footer{products.needs, products.place, attention_at, sorts_at};
  std::vector<std::vector<Job>> jobs;
  std::vector<double> work;
  for (int section = 0; section < code_.first_checks.size(); ++section) {
    if (std::ranges::count(table_.attentions, section, &table::AttentionT::section) > 0) continue;
    if (std::ranges::count(table_.sorts, section, &table::SortT::section) > 0) continue;
    Job job{section};
    const auto& all = table_.contractions;
    if (const auto own = std::ranges::find(all, section, &table::ContractionT::section);
        own != all.end()) {
      if ((*own)->epilogue >= 0 || (*own)->output) continue;
      job.temporaries_at = Append(record, products.temporaries[own - all.begin()]);
      job.temporaries = std::ssize(record) - job.temporaries_at;
    }
    const table::RoutineT& routine = *table_.routines[table_.calls[section]->routine];
    jobs.resize(std::max(jobs.size(), routine.phases.size()));
    work.resize(jobs.size());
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
        footer.needs.scratch_bytes = std::max(footer.needs.scratch_bytes, scratch_bytes);
      }
      job.tiles = tiling.tiles;
      job.serial = tiling.serial;
      job.tile_at = Append(record, tiling.tile);
      if (job.tiles > 0) AddJob(table_, jobs[job.phase], job);
      work[job.phase] += tiling.work;
    }
  }
  footer.jobs_at = std::ssize(record);
  for (size_t phase = 0; phase < jobs.size(); ++phase) {
    const bool threaded = work[phase] >= table_.threaded_work;
    if (threaded) footer.needs.threads = std::max(footer.needs.threads, Threads::kShared);
    for (Job& job : jobs[phase]) job.threaded = threaded;
    Append(record, jobs[phase]);
    footer.jobs += std::ssize(jobs[phase]);
  }
  Append(record, std::vector{footer});
  prepared.record.assign(reinterpret_cast<const char*>(record.data()), record.size() * 8);
  return prepared;
}

const Needs& Executable::NeedsOf(const xf_launch_args& args) { return FooterOf(args).needs; }

absl::Status Executable::Launch(const xf_launch_args& args) const {
  const Needs& needs = NeedsOf(args);
  Outcome outcome(needs.tallies);
  Run run(host_, code_, args, needs.scratch_bytes, outcome);
  RunSteps(run);
  if (run.lacks_scratch()) return NoScratch(needs.scratch_bytes);
  return outcome.failure().check == kNoCheck ? absl::OkStatus() : Report(args, outcome);
}

void Executable::TakePart(const xf_launch_args& args, int32_t position, Outcome& outcome,
                          Member& member) const {
  const Needs& needs = NeedsOf(args);
  const bool shared = needs.threads == Threads::kShared;
  Run run(host_, code_, args, needs.scratch_bytes, outcome, position, shared ? &member : nullptr);
  shared ? RunSteps(run) : member.Alone([&] { RunSteps(run); });
}

Streams Executable::FirstStreams(const xf_launch_args& args, Outcome& outcome,
                                 Member& member) const {
  const Footer& footer = FooterOf(args);
  Run run(host_, code_, args, 0, outcome, 0, &member);
  return table_.attentions.empty()
             ? FirstProductStreams(run, footer.contractions_at)
             : FirstAttentionStreams(run, footer.attention_at, footer.contractions_at);
}

absl::Status Executable::Report(const xf_launch_args& args, const Outcome& outcome) const {
  const Outcome::Failure& failure = outcome.failure();
  if (char* const base = static_cast<char*>(args.checks.base)) {
    xf_check& check = reinterpret_cast<xf_check*>(base + args.checks.offset)[failure.check];
    check.size = failure.size;
    check.value = failure.value;
  }
  return plugin::FaultStatus(fault_kinds_[failure.check]);
}

absl::StatusOr<std::unique_ptr<Executable>> Executable::Load(const xf_host& host,
                                                             const Kernel& kernel,
                                                             std::unique_ptr<Library> library,
                                                             LaunchTable table) {
  auto executable =
      std::make_unique<Executable>(host, kernel, std::move(library), std::move(table));
  XF_RETURN_IF_ERROR(executable->FindFunctions());
  return executable;
}

absl::Status NoScratch(int64_t bytes) {
  return absl::ResourceExhaustedError(
      absl::StrCat("cannot allocate ", bytes, " bytes of scratch memory"));
}

}  // namespace crossfuse::cpu
