// One launch in progress: what its tasks share, and how they call generated code.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "crossfuse/xf_plugin.h"
#include "runtime/launch_table.h"
#include "runtime/task.h"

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

// A linked artifact.
struct Code {
  LaunchTable table;
  size_t buffers = 0;                                          // The kernel's own.
  std::vector<std::vector<PhaseFunction>> phases;              // For each routine.
  std::vector<std::vector<MicrokernelFunction>> microkernels;  // For each contraction and dot.
  std::vector<int64_t> first_checks;                           // For each section.
};

class Run {
 public:
  struct Failure {
    int64_t check = kNoCheck, tile = 0;
    int64_t value = 0, size = 0;
  };
  using Pointers = absl::InlinedVector<xf_pointer, 256>;

  Run(const xf_host& host, const Code& code, const xf_launch_args& args, int64_t scratch_bytes)
      : host(host), code(code), args(args), scratch_bytes_(scratch_bytes) {}

  template <typename T = int64_t>
  const T* At(int64_t place) const {
    return reinterpret_cast<const T*>(static_cast<const int64_t*>(args.record.data) + place);
  }
  char* workspace() const {
    return static_cast<char*>(args.workspace.base) + args.workspace.offset;
  }

  // Covers [0, count) with ranges, on the host's threads.
  void ParallelFor(int64_t count, absl::FunctionRef<void(int64_t begin, int64_t end)> body) const;
  // Fills in what is the same for all of this thread's tiles. False if there is no memory.
  bool Start(Task& task);
  // Buffers that are not the kernel's are the temporaries.
  xf_pointer Buffer(size_t number, const xf_pointer* temporaries) const {
    return number < code.buffers ? args.buffers[number] : temporaries[number - code.buffers];
  }
  Pointers Buffers(const table::CallT& call, const xf_pointer* temporaries) const;
  // Runs one tile of a section, whose number decides between several failures of one check.
  void Call(PhaseFunction function, Task& task, int64_t section, int64_t tile);

  bool lacks_scratch() const { return lacks_scratch_; }
  const Failure& failure() const { return failure_; }

  const xf_host& host;
  const Code& code;
  const xf_launch_args& args;

 private:
  const int64_t scratch_bytes_;
  std::atomic<bool> lacks_scratch_ = false;
  std::mutex mutex_;
  // The lowest check's first tile, so that the number of threads does not change the error.
  Failure failure_;
};

}  // namespace crossfuse::cpu
