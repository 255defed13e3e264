// One launch in progress: what its tasks share, and how they call generated code.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <mutex>
#include <vector>

#include "absl/container/fixed_array.h"
#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "crossfuse/xf_plugin.h"
#include "runtime/launch_table.h"
#include "runtime/task.h"
#include "runtime/team.h"

namespace crossfuse::cpu {

// A launch record is an array of int64_t that starts with the symbols. Structs of int64_t and lists
// follow, which name each other by their places.
template <typename T>
int64_t Append(std::vector<int64_t>& record, const std::vector<T>& items) {
  const auto at = static_cast<int64_t>(record.size());
  const auto* words = reinterpret_cast<const int64_t*>(items.data());
  record.insert(record.end(), words, words + items.size() * (sizeof(T) / 8));
  return at;
}

// What a call of a piece needs of the launch table, in a few neighbouring cache lines. A model's
// weights push them out of the cache between one call and the next.
struct alignas(kCacheLineBytes) LinkedPiece {
  struct Role {
    uint32_t tile;
    uint8_t first, count;  // Of `axes`.
  };

  PhaseFunction function;
  uint32_t k_unit, rank;
  std::array<Role, kRoles> roles;
  absl::InlinedVector<uint8_t, 16> axes;
  absl::InlinedVector<uint32_t, 12> buffers;
};

// A linked artifact.
struct Code {
  LaunchTable table;
  size_t buffers = 0;                                          // The kernel's own.
  std::vector<std::vector<PhaseFunction>> phases;              // For each routine.
  std::vector<std::vector<MicrokernelFunction>> microkernels;  // For each contraction and dot.
  std::vector<LinkedPiece> pieces;
  std::vector<int64_t> first_checks;  // For each section.
};

// How a launch uses threads.
enum class Threads : int64_t {
  kOne,
  kShared,  // Its steps follow from its sizes, so each member of a team can find them.
  kLed,     // They follow from its data, so one thread must hand them out.
};

struct Needs {
  Threads threads = Threads::kOne;
  int64_t scratch_bytes = 0;  // For each thread.
  int64_t tallies = 0;
};

// What the threads of a launch, or of a team's launches, write besides its buffers.
class Outcome {
 public:
  struct Failure {
    int64_t check = kNoCheck, tile = 0;
    int64_t value = 0, size = 0;
  };

  explicit Outcome(int64_t tallies) : tallies_(tallies) {}

  // Counts one of `count` tasks, and says whether it was the last. The tally is then free again.
  bool IsLast(int64_t tally, int64_t count);
  void Fail(int32_t launch, const Failure& failure);
  int32_t failed_launch() const { return failed_launch_.load(std::memory_order_relaxed); }
  const Failure& failure() const { return failure_; }

 private:
  struct alignas(kCacheLineBytes) Tally {
    std::atomic<int64_t> ended = 0;
  };

  absl::FixedArray<Tally, 0> tallies_;
  std::atomic<int32_t> failed_launch_ = INT32_MAX;
  std::mutex mutex_;
  // The lowest check's first tile, so that the number of threads does not change the error.
  Failure failure_;
};

using RangeBody = absl::FunctionRef<void(int64_t begin, int64_t end)>;

// Covers [0, count) with ranges, on the host's threads.
void ParallelFor(const xf_host& host, int64_t count, RangeBody body);
// Makes sure of so much for the calling thread. False if there is no memory.
bool ReserveScratch(int64_t bytes);

// In a team, each member has a Run of its own for the launch at that position.
class Run {
 public:
  using Pointers = absl::FixedArray<xf_pointer, 256>;

  Run(const xf_host& host, const Code& code, const xf_launch_args& args, int64_t scratch_bytes,
      Outcome& outcome, int32_t position = 0, Member* member = nullptr)
      : host(host),
        code(code),
        args(args),
        outcome(outcome),
        member(member),
        scratch_bytes_(scratch_bytes),
        position_(position) {}

  template <typename T = int64_t>
  const T* At(int64_t place) const {
    return reinterpret_cast<const T*>(static_cast<const int64_t*>(args.record.data) + place);
  }
  char* workspace() const {
    return static_cast<char*>(args.workspace.base) + args.workspace.offset;
  }

  int64_t thread_count() const { return member ? member->size() : host.thread_count(); }
  // A step that covers [0, count) with ranges, or with one unless it is `threaded`.
  void Cover(int64_t count, bool threaded, RangeBody body) const;
  // Fills in what is the same for all of this thread's tiles. False if there is no memory.
  bool Start(Task& task);
  // Buffers that are not the kernel's are the temporaries.
  xf_pointer Buffer(size_t number, const xf_pointer* temporaries) const {
    return number < code.buffers ? args.buffers[number] : temporaries[number - code.buffers];
  }
  Pointers Buffers(absl::Span<const uint32_t> numbers, const xf_pointer* temporaries) const;
  // Runs one tile of a section, whose number decides between several failures of one check.
  void Call(PhaseFunction function, Task& task, int64_t section, int64_t tile);

  bool lacks_scratch() const { return lacks_scratch_; }

  const xf_host& host;
  const Code& code;
  const xf_launch_args& args;
  Outcome& outcome;
  Member* const member;

 private:
  const int64_t scratch_bytes_;
  const int32_t position_;
  std::atomic<bool> lacks_scratch_ = false;
};

}  // namespace crossfuse::cpu
