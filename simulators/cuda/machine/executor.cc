// Schedules the threads of a launch. The lanes of a warp that are at the same instruction form a
// path. The path at the lowest instruction runs first, so paths that split meet again, and an
// instruction that needs other lanes waits for them, so that no result depends on that order.

#include <algorithm>
#include <cfenv>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>

#include "machine/lanewise.h"
#include "machine/profiler.h"
#include "machine/races.h"
#include "machine/warp.h"

namespace crossfuse::cudasim {
namespace {

// A path gives way after this many backward branches, so that a spin lock's holder gets to run.
constexpr int kLoopsPerTurn = 4096;

// Threads that give way this many times in a row, with no register changed, will spin for ever.
constexpr int kIdleTurnsBeforeTimeout = 16;

// A sample has at least this many clusters.
constexpr uint64_t kLeastSample = 8;

// Visits each of `count` clusters once. The step is near the golden section of the count, so that
// the first few are spread evenly over the grid.
class ClusterOrder {
 public:
  ClusterOrder(uint64_t count, uint64_t seed) : count_(count) {
    if (seed == 0) return;
    std::mt19937_64 random(seed);
    next_ = random() % count;
    step_ = static_cast<uint64_t>(count * (random() % 2 ? 0.6180339887 : 0.3819660113));
    while (std::gcd(step_, count) != 1) ++step_;
  }
  uint64_t Next() { return std::exchange(next_, (next_ + step_) % count_); }

 private:
  uint64_t count_, next_ = 0, step_ = 1;
};

struct Path {
  enum State { kReady, kYielded, kAtCollective, kAtBarrier, kAtClusterBarrier };

  uint32_t pc;
  Mask lanes;
  State state = kReady;
  uint32_t barrier = 0;

  bool at_barrier() const { return state == kAtBarrier || state == kAtClusterBarrier; }
};

struct alignas(64) CacheLine {
  char bytes[64];
};

struct WarpState : Warp {
  std::vector<Path> paths;
};

struct Barrier {
  uint32_t arrived = 0;
  uint32_t expected = 0;  // Zero stands for all threads that have not exited.
  uint32_t votes = 0;
  const Instruction* first = nullptr;
};

// Runs the blocks that have to be resident together: one cluster, or a whole cooperative grid.
class Executor {
 public:
  explicit Executor(const Launch& launch)
      : launch_(launch),
        kernel_(*launch.kernel),
        threads_(Volume(launch.block)),
        warps_per_block_(launch.warps_per_block()),
        cluster_size_(Volume(launch.cluster)),
        blocks_(launch.cooperative ? Volume(launch.grid) : cluster_size_),
        barriers_(blocks_.size()),
        warps_(blocks_.size() * warps_per_block_),
        shared_bytes_(kernel_.static_shared_bytes + launch.dynamic_shared_bytes),
        shared_(blocks_.size() * (shared_bytes_ / sizeof(CacheLine) + 1)),
        recent_allocations_(kernel_.code.size()) {
    if (!launch.sanitize) return;
    races_ = std::make_unique<RaceDetector>(
        launch, blocks_.size(), std::span(shared_[0].bytes, shared_.size() * sizeof(CacheLine)));
    causality_ = &races_->causality();
  }

  void RunGrid() {
    const uint64_t clusters = Volume(launch_.grid) / cluster_size_;
    ClusterOrder order(clusters, launch_.seed);
    for (uint64_t turn = 0; turn < clusters && !HasSampled(turn);) {
      for (size_t first = 0; first < blocks_.size(); first += cluster_size_, ++turn) {
        const uint64_t cluster = order.Next();
        for (size_t i = 0; i < cluster_size_; ++i) {
          StartBlock(first + i, cluster * cluster_size_ + i, turn);
        }
      }
      for (bool progress = true; progress;) {
        progress = false;
        for (WarpState& warp : warps_) progress |= RunWarp(warp);
        if (const WarpState* spinner = std::exchange(yielded_, nullptr)) CheckForLivelock(*spinner);
      }
      for (const WarpState& warp : warps_) {
        if (warp.live != 0) ReportDeadlock(warp);
      }
    }
  }

 private:
  bool HasSampled(uint64_t clusters) const {
    return launch_.sample != 0 && clusters >= kLeastSample &&
           launch_.profiler->instructions() >= launch_.sample;
  }

  std::span<WarpState> WarpsOf(std::span<const Block> blocks) {
    return {&warps_[blocks[0].resident * warps_per_block_], blocks.size() * warps_per_block_};
  }

  // Blocks are numbered cluster by cluster.
  void StartBlock(size_t resident, uint64_t number, uint64_t turn) {
    Block& block = blocks_[resident] = {.resident = static_cast<uint32_t>(resident),
                                        .turn = static_cast<uint32_t>(turn)};
    Extent clusters;
    for (int i = 0; i < 3; ++i) clusters[i] = launch_.grid[i] / launch_.cluster[i];
    const Extent cluster = Unflatten(number / cluster_size_, clusters);
    block.index = Unflatten(number % cluster_size_, launch_.cluster);
    for (int i = 0; i < 3; ++i) block.index[i] += cluster[i] * launch_.cluster[i];
    block.launch = &launch_;
    block.cluster = {&blocks_[resident - resident % cluster_size_], cluster_size_};
    block.shared = {shared_[shared_.size() / blocks_.size() * resident].bytes, shared_bytes_};
    std::ranges::fill(block.shared, static_cast<char>(kPoison));
    block.live_threads = threads_;
    barriers_[resident] = {};
    idle_turns_ = 0;
    uint32_t thread = 0;
    for (WarpState& warp : WarpsOf({&block, 1})) {
      warp.block = &block;
      warp.first_thread = thread;
      warp.live = kAllLanes >> (kLanes - std::min<uint32_t>(kLanes, threads_ - thread));
      warp.recent_allocations = recent_allocations_.data();
      warp.resident = &warp - warps_.data();
      warp.arrived_at_cluster = warp.cluster_phases_awaited = 0;
      warp.ahead_of_previous_grid = launch_.starts_early ? kAllLanes : 0;
      warp.races = races_.get();
      warp.profiler = launch_.profiler;
      warp.paths.assign(1, {0, warp.live});
      thread += kLanes;
    }
    if (races_) races_->StartBlock(block);
    if (launch_.profiler) launch_.profiler->StartBlock(block);
  }

  // The lanes' local memory follows their registers.
  size_t FileBytes() const {
    return kernel_.register_file_bytes + size_t{kLanes} * kernel_.local_bytes;
  }

  char* NewRegisterFile() {
    const size_t bytes = FileBytes();
    register_files_.emplace_back(new CacheLine[bytes / sizeof(CacheLine) + 1]);
    const Warp file{.registers = register_files_.back()[0].bytes};
    std::memset(file.registers, kPoison, bytes);
    file.predicate(kTrue) = kAllLanes;
    file.predicate(kFalse) = 0;
    for (const Uniform& uniform : kernel_.uniforms) {
      uint64_t value = uniform.value;
      if (uniform.is_parameter) {
        const int unused = 64 - uniform.type.bits;
        value = 0;
        std::memcpy(&value, &launch_.parameters[uniform.value], uniform.type.bytes());
        if (uniform.type.kind == Type::kSigned) {
          value = static_cast<int64_t>(value << unused) >> unused;
        }
      }
      if (uniform.type.bits == 64) {
        std::fill_n(file.lanes<uint64_t>(uniform.reg), kLanes, value);
      } else {
        std::fill_n(file.lanes<uint32_t>(uniform.reg), kLanes, value);
      }
    }
    return file.registers;
  }

  // A warp holds a register file only while it runs, so a kernel with no barrier needs just one,
  // which stays in the host's cache.
  void StartWarp(Warp& warp) {
    if (free_register_files_.empty()) free_register_files_.push_back(NewRegisterFile());
    warp.registers = free_register_files_.back();
    free_register_files_.pop_back();
    warp.async_copies.clear();
    warp.local = warp.registers + kernel_.register_file_bytes;
    std::memset(warp.local, kPoison, size_t{kLanes} * kernel_.local_bytes);
    for (const SpecialRegister& special : kernel_.special_registers) {
      special.fill(warp, special.axis, warp.lanes<uint32_t>(special.reg));
    }
  }

  static void AddPath(WarpState& warp, Path path) {
    if (path.lanes == 0) return;
    for (Path& other : warp.paths) {
      if (other.pc == path.pc && !other.at_barrier() && !path.at_barrier()) {
        other.lanes |= path.lanes;
        other.state = path.state == Path::kYielded ? Path::kYielded : Path::kReady;
        return;
      }
    }
    warp.paths.push_back(path);
  }

  static void Wake(WarpState& warp, Path::State state) {
    for (Path& path : warp.paths) {
      if (path.state == state) path.state = Path::kReady;
    }
  }

  // Runs until every path has ended, waits or has given way. Returns whether any ran.
  bool RunWarp(WarpState& warp) {
    if (warp.live == 0) return false;
    if (warp.registers == nullptr) StartWarp(warp);
    Wake(warp, Path::kYielded);
    int loops_left = kLoopsPerTurn;
    bool progress = false;
    for (;; progress = true) {
      Path* lowest = nullptr;
      for (Path& path : warp.paths) {
        if (path.state == Path::kReady && (!lowest || path.pc < lowest->pc)) lowest = &path;
      }
      if (lowest == nullptr) break;
      const Path path = *lowest;
      *lowest = warp.paths.back();
      warp.paths.pop_back();
      RunPath(warp, path.pc, path.lanes, loops_left);
    }
    if (warp.live == 0) free_register_files_.push_back(std::exchange(warp.registers, nullptr));
    return progress;
  }

  // Runs until the path ends, splits or waits, or may have met another.
  void RunPath(WarpState& warp, uint32_t start, Mask active, int& loops_left) {
    const Instruction* const code = kernel_.code.data();
    const Instruction* meeting = code + kernel_.code.size();
    for (const Path& other : warp.paths) {
      if (other.pc > start) meeting = std::min(meeting, code + other.pc);
    }
    Profiler* const profiler = warp.profiler;
    for (const Instruction* at = code + start;;) {
      const Instruction& instruction = *at++;
      if (profiler != nullptr) [[unlikely]]
        profiler->Step(warp, instruction);
      const Mask lanes = active & (warp.predicate(instruction.guard) ^ instruction.guard_flip);
      if (instruction.flow == Flow::kNext) [[likely]] {
        if (lanes != 0) instruction.handler(warp, instruction, lanes);
      } else if (lanes != 0) {
        const uint32_t pc = &instruction - code;
        if (instruction.flow == Flow::kBranch) {
          Path taken{static_cast<uint32_t>(instruction.immediate), lanes};
          if (taken.pc <= pc && --loops_left == 0) {
            loops_left = kLoopsPerTurn;
            taken.state = Path::kYielded;
            yielded_ = &warp;
          } else if (lanes == active && warp.paths.empty()) {
            at = code + taken.pc;
            continue;
          }
          AddPath(warp, taken);
          AddPath(warp, {pc + 1, active & ~lanes});
        } else {
          AddPath(warp, {pc + 1, active & ~lanes});
          Synchronize(warp, pc, lanes);
        }
        return;
      }
      if (at == meeting) return AddPath(warp, {static_cast<uint32_t>(at - code), active});
    }
  }

  void Synchronize(WarpState& warp, uint32_t pc, Mask lanes) {
    switch (kernel_.code[pc].flow) {
      case Flow::kCollective: return Collective(warp, pc, lanes);
      case Flow::kBarrier: return Arrive(warp, pc, lanes);
      case Flow::kClusterArrive:
        warp.arrived_at_cluster |= lanes;
        if (causality_) causality_->ArriveAtCluster(warp, !(kernel_.code[pc].ordering & kRelease));
        AddPath(warp, {pc + 1, lanes});
        return ReleaseCluster(*warp.block);
      case Flow::kClusterWait:
        if (lanes & ~warp.arrived_at_cluster) LeaveCluster(warp);
        AddPath(warp, {pc, lanes & warp.arrived_at_cluster, Path::kAtClusterBarrier});
        return AddPath(warp, {pc + 1, lanes & ~warp.arrived_at_cluster});
      default: return Exit(warp, pc, lanes);
    }
  }

  // As on a GPU, nothing waits for threads that have exited.
  void Exit(WarpState& warp, uint32_t pc, Mask lanes) {
    warp.live &= ~lanes;
    Block& block = *warp.block;
    block.live_threads -= std::popcount(lanes);
    if (block.live_threads == 0 && block.cluster_phases_awaited < block.cluster_phases_needed) {
      FailAt(warp, kernel_.code[pc], std::countr_zero(lanes), CUDA_ERROR_ILLEGAL_ADDRESS,
             "a block of the cluster has exited with no barrier after others used its memory");
    }
    if (causality_ && warp.live == 0) causality_->Exit(warp);
    Wake(warp, Path::kAtCollective);
    for (int id = 0; id < barriers_used_; ++id) Release(*warp.block, id);
    if (cluster_size_ > 1 || warp.arrived_at_cluster != 0) ReleaseCluster(*warp.block);
  }

  void Collective(WarpState& warp, uint32_t pc, Mask lanes) {
    const Instruction& instruction = kernel_.code[pc];
    const Mask* const members = warp.lanes<Mask>(instruction.operands[kMemberOperand]);
    // Only a plain warp barrier can be met by lanes that are at another instruction.
    const auto is_partner = [&](const Path& path) {
      return instruction.handler == nullptr && path.state == Path::kAtCollective &&
             kernel_.code[path.pc].handler == nullptr;
    };
    Mask present = lanes;
    for (const Path& path : warp.paths) present |= is_partner(path) ? path.lanes : 0;
    const Mask absent = warp.live & ~present;
    Mask ready = 0, named = 0;
    for (int i = 0; i < kLanes; ++i) {
      ready |= Mask{(members[i] & absent) == 0} << i;
      named |= members[i] & (Mask{1} << i);
    }
    if (lanes & ~named) {
      FailAt(warp, instruction, std::countr_zero(lanes & ~named), CUDA_ERROR_ILLEGAL_INSTRUCTION,
             "a thread is missing from its own member mask");
    }
    ready &= lanes;
    if (ready != 0 && instruction.handler != nullptr) instruction.handler(warp, instruction, ready);
    if (causality_ && instruction.handler == nullptr) {
      for (Mask left = ready; left != 0; left &= ~members[std::countr_zero(left)]) {
        causality_->MeetInWarp(warp, members[std::countr_zero(left)]);
      }
    }
    if (present != lanes) {
      Mask met = 0;
      ForEachLane(ready, [&](int lane) { met |= members[lane]; });
      for (const Path& path : std::exchange(warp.paths, {})) {
        const Mask released = is_partner(path) ? path.lanes & met : 0;
        AddPath(warp, {path.pc, path.lanes & ~released, path.state, path.barrier});
        AddPath(warp, {path.pc + 1, released});
      }
    }
    AddPath(warp, {pc, lanes & ~ready, Path::kAtCollective});
    AddPath(warp, {pc + 1, ready});
  }

  void Arrive(WarpState& warp, uint32_t pc, Mask lanes) {
    const Instruction& instruction = kernel_.code[pc];
    const int lane = std::countr_zero(lanes);
    const uint32_t id = warp.lanes<uint32_t>(instruction.operands[1])[lane];
    const uint32_t expected = warp.lanes<uint32_t>(instruction.operands[2])[lane];
    if (id >= kBarriersPerBlock || expected % kLanes != 0) {
      FailAt(warp, instruction, lane, CUDA_ERROR_ILLEGAL_INSTRUCTION,
             StrFormat("there is no barrier %u of %u threads", id, expected));
    }
    barriers_used_ = std::max<int>(barriers_used_, id + 1);
    Barrier& barrier = barriers_[warp.block->resident][id];
    if (barrier.arrived == 0) barrier = {.expected = expected, .first = &instruction};
    if (expected != barrier.expected || (expected == 0 && barrier.first != &instruction &&
                                         (instruction.immediate & kBarrierAligned))) {
      FailAt(
          warp, instruction, lane, CUDA_ERROR_LAUNCH_FAILED,
          StrFormat("divergent barrier (other threads wait at PTX line %d)", barrier.first->line));
    }
    // A barrier with a thread count counts whole warps, even a last one that is short of threads.
    const bool whole_warp = expected != 0 && lanes == warp.live;
    barrier.arrived += whole_warp ? kLanes : std::popcount(lanes);
    if (causality_) causality_->Arrive(warp, id);
    barrier.votes += std::popcount(lanes & warp.predicate(instruction.operands[3]));
    AddPath(warp, instruction.immediate & kBarrierArriveOnly
                      ? Path{pc + 1, lanes}
                      : Path{pc, lanes, Path::kAtBarrier, id});
    Release(*warp.block, id);
  }

  // Moves on the paths that wait in this state, after calling `leave` on each.
  template <typename Leave>
  static void Resume(WarpState& warp, Path::State state, uint32_t barrier, Leave leave) {
    for (size_t i = warp.paths.size(); i-- > 0;) {
      const Path path = warp.paths[i];
      if (path.state != state || path.barrier != barrier) continue;
      warp.paths.erase(warp.paths.begin() + i);
      leave(path);
      AddPath(warp, {path.pc + 1, path.lanes});
    }
  }

  void Release(const Block& block, uint32_t id) {
    Barrier& barrier = barriers_[block.resident][id];
    const uint32_t needed = barrier.expected != 0 ? barrier.expected : block.live_threads;
    if (barrier.arrived == 0 || barrier.arrived < needed) return;
    for (WarpState& warp : WarpsOf({&block, 1})) {
      Resume(warp, Path::kAtBarrier, id, [&](const Path& path) {
        if (causality_) causality_->Leave(warp, id, barrier.expected == 0);
        const Instruction& instruction = kernel_.code[path.pc];
        if (!(instruction.immediate & kBarrierCounts)) return;
        uint32_t* const result = warp.lanes<uint32_t>(instruction.operands[0]);
        ForEachLane(path.lanes, [&](int lane) { result[lane] = barrier.votes; });
      });
    }
    barrier = {};
  }

  void ReleaseCluster(const Block& block) {
    const std::span<WarpState> warps = WarpsOf(block.cluster);
    for (const WarpState& warp : warps) {
      if (warp.live & ~warp.arrived_at_cluster) return;
    }
    for (Block& member : block.cluster) ++member.cluster_phases;
    if (causality_) causality_->CompleteCluster(block);
    for (WarpState& warp : warps) {
      warp.arrived_at_cluster = 0;
      Resume(warp, Path::kAtClusterBarrier, 0, [&](const Path&) { LeaveCluster(warp); });
    }
  }

  void LeaveCluster(Warp& warp) {
    warp.cluster_phases_awaited = warp.block->cluster_phases_awaited = warp.block->cluster_phases;
    if (causality_) causality_->LeaveCluster(warp);
  }

  void CheckForLivelock(const WarpState& spinner) {
    size_t state = 0;
    for (const WarpState& warp : warps_) {
      if (warp.registers == nullptr) continue;
      state = state * 31 + std::hash<std::string_view>()({warp.registers, FileBytes()});
    }
    idle_turns_ = state == std::exchange(last_state_, state) ? idle_turns_ + 1 : 0;
    if (idle_turns_ < kIdleTurnsBeforeTimeout) return;
    for (const Path& path : spinner.paths) {
      if (path.state != Path::kYielded) continue;
      FailAt(spinner, kernel_.code[path.pc], std::countr_zero(path.lanes),
             CUDA_ERROR_LAUNCH_TIMEOUT,
             "endless loop (only a cluster or a cooperative launch may wait for another block)");
    }
  }

  [[noreturn]] void ReportDeadlock(const WarpState& warp) const {
    const Path& path = warp.paths.front();
    FailAt(warp, kernel_.code[path.pc], std::countr_zero(path.lanes), CUDA_ERROR_LAUNCH_FAILED,
           path.state == Path::kAtCollective
               ? "deadlock (lanes in the member mask never reach this instruction)"
               : "deadlock (some threads never reach this barrier)");
  }

  const Launch& launch_;
  const Kernel& kernel_;
  const uint32_t threads_;
  const size_t warps_per_block_;
  const size_t cluster_size_;
  std::vector<Block> blocks_;
  std::vector<std::array<Barrier, kBarriersPerBlock>> barriers_;
  int barriers_used_ = 0;
  std::vector<WarpState> warps_;
  const size_t shared_bytes_;
  std::vector<CacheLine> shared_;
  std::vector<const Allocation*> recent_allocations_;
  std::unique_ptr<RaceDetector> races_;
  Causality* causality_ = nullptr;
  std::vector<std::unique_ptr<CacheLine[]>> register_files_;
  std::vector<char*> free_register_files_;
  const WarpState* yielded_ = nullptr;
  size_t last_state_ = 0;
  int idle_turns_ = 0;
};

// The calling thread may flush subnormals or round another way, which must not reach the kernel.
class DefaultFloatEnvironment {
 public:
  DefaultFloatEnvironment() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatEnvironment() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};

}  // namespace

void FailAt(const Warp& warp, const Instruction& instruction, int lane, CUresult code,
            const std::string& what) {
  const Kernel& kernel = *warp.launch().kernel;
  const Extent& block = warp.block->index;
  const Extent thread = Unflatten(warp.first_thread + lane, warp.launch().block);
  Fail(code, "%s in kernel %s, block (%u,%u,%u), thread (%u,%u,%u), %s", what, kernel.name,
       block[0], block[1], block[2], thread[0], thread[1], thread[2],
       QuoteLine(kernel.ptx, instruction.line));
}

void Execute(const Launch& launch) {
  const DefaultFloatEnvironment environment;
  Executor(launch).RunGrid();
}

}  // namespace crossfuse::cudasim
