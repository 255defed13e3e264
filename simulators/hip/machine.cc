#include "machine.h"

#include <dlfcn.h>
#include <hip/hip_runtime_api.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "crossfuse/simulator/fault.h"
#include "matrix.h"

// Saves the caller's registers and stack in *from, and continues where `to` was saved.
extern "C" void SwitchStack(void** from, void* to);
asm(R"(
  .pushsection .text
SwitchStack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

namespace crossfuse::hipsim {
namespace {

using absl::StrFormat;
using simulator::Fail;
using simulator::Fault;
using simulator::Range;

constexpr size_t kStackBytes = 1 << 20;
constexpr size_t kPageBytes = 4096;
constexpr int kSavedRegisters = 6;

// Why a thread has stopped. The first five are numbered as in the prelude.
enum class Stop { kBarrier, kWaveBarrier, kShuffle, kShuffleXor, kBallot, kMultiply, kEnd, kNone };

struct Thread {
  Index index;
  Stop stop = Stop::kNone;
  uintptr_t place = 0;  // Identifies the call at which it has stopped.
  unsigned value = 0, argument = 0;
  uint64_t result = 0;
  const MatrixCall* matrix = nullptr;
  Range stack;  // Held only from its start to its end.
  void* saved = nullptr;
  void* first_frame = nullptr;
};

// The stacks that no thread holds. Those of threads that never wait are used again while still in
// the cache.
Range TakeStack(std::vector<Range>& idle) {
  if (!idle.empty()) {
    const Range stack = idle.back();
    idle.pop_back();
    return stack;
  }
  void* const pages = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
  if (pages == MAP_FAILED) Fail(hipErrorOutOfMemory, "there is no room for a thread's stack");
  mprotect(pages, kPageBytes, PROT_NONE);
  // Tops at different offsets fall in different sets of the cache.
  static size_t made = 0;
  return {static_cast<char*>(pages), kStackBytes - ++made * 832 % (16 * kPageBytes)};
}

class Machine {
 public:
  Machine(const Launch& launch, const simulator::Memory& memory)
      : launch_(launch), memory_(memory) {
    current = this;
  }
  ~Machine() {
    for (const Thread& thread : threads_) {
      if (thread.stack.begin != nullptr) idle_stacks_.push_back(thread.stack);
    }
  }

  // Each wave runs as far as it can before the next starts, so that a missing barrier shows.
  void RunBlock(Index block) {
    block_ = block;
    arrays_.clear();
    shared_used_ = shared_spread_ = 0;
    threads_.clear();
    for (unsigned z = 0; z < launch_.block.z; ++z) {
      for (unsigned y = 0; y < launch_.block.y; ++y) {
        for (unsigned x = 0; x < launch_.block.x; ++x) threads_.push_back({.index = {x, y, z}});
      }
    }
    const std::span<Thread> all = threads_;
    do {
      for (size_t first = 0; first < all.size(); first += launch_.wave_width) {
        RunWave(all.subspan(first, std::min<size_t>(launch_.wave_width, all.size() - first)));
      }
    } while (CommonStop(all, "block") != Stop::kEnd);
  }

  const Thread& thread() const { return *thread_; }
  Index block() const { return block_; }
  void Enter(void* frame) { thread_->first_frame = frame; }

  uint64_t Meet(Stop stop, unsigned value, unsigned argument, void* frame) {
    Thread& self = *thread_;
    self.stop = stop;
    self.value = value;
    self.argument = argument;
    self.place = 0;
    for (auto* link = static_cast<void**>(frame); link != self.first_frame;
         link = static_cast<void**>(link[0])) {
      self.place = self.place * 1000003 + reinterpret_cast<uintptr_t>(link[1]);
    }
    SwitchStack(&self.saved, scheduler_);
    return self.result;
  }

  void MeetToMultiply(const MatrixCall* call, void* frame) {
    thread_->matrix = call;
    Meet(Stop::kMultiply, 0, 0, frame);
  }

  // An array comes to be when the first thread reaches its declaration. Array -1 is the dynamic
  // one.
  void* Shared(int id, size_t bytes, size_t alignment) {
    for (const auto& [known, range] : arrays_) {
      if (known == id) return range.begin;
    }
    if (id < 0) bytes = launch_.dynamic_shared_bytes;
    if (id >= 0) shared_used_ += bytes;
    // Arrays lie apart, so that an overrun is in none, and are no more aligned than they ask to be.
    shared_spread_ = (shared_spread_ / kPageBytes + 2) * kPageBytes + alignment;
    if (shared_used_ + launch_.dynamic_shared_bytes > kSharedBytes ||
        shared_spread_ + bytes > sizeof(shared_)) {
      Abort(hipErrorLaunchOutOfResources, "more shared memory than a block has");
    }
    const Range range = {shared_ + shared_spread_, bytes};
    shared_spread_ += bytes;
    std::memset(range.begin, simulator::kPoison, bytes);
    arrays_.emplace_back(id, range);
    return range.begin;
  }

  void Check(const void* address, size_t bytes, size_t alignment, const char* verb) {
    if (thread_->stack.Holds(address, bytes)) return;
    if (!Reaches(address, bytes) && !IsOfModule(address)) {
      Refuse("out-of-bounds", address, bytes, verb);
    }
    if (reinterpret_cast<uintptr_t>(address) % alignment)
      Refuse("misaligned", address, bytes, verb);
  }

  [[noreturn]] void Trap() { Abort(hipErrorLaunchFailure, "trap"); }

  // A line is a format and then a string for each of its %s. Lengths count the final zero.
  uint64_t BeginLine() {
    lines_.emplace_back();
    return lines_.size() - 1;
  }
  void AppendToLine(uint64_t number, const char* text, size_t bytes, bool is_last) {
    Check(text, bytes, 1, "read");
    if (bytes == 0 || text[bytes - 1] != '\0') {
      Abort(hipErrorLaunchFailure, "a printed string does not end in a zero");
    }
    std::string& line = lines_.at(number);
    line.replace(std::min(line.find("%s"), line.size()), 2, text);
    if (is_last) std::fputs(line.c_str(), stderr);
  }

  static inline Machine* current = nullptr;

 private:
  // A module's own variables are in its library.
  bool IsOfModule(const void* address) const {
    Dl_info found, own;
    return dladdr(address, &found) != 0 &&
           dladdr(reinterpret_cast<const void*>(launch_.kernel.run), &own) != 0 &&
           found.dli_fbase == own.dli_fbase;
  }

  bool Reaches(const void* address, size_t bytes) {
    if (recent_.Holds(address, bytes)) return true;
    for (const auto& [id, range] : arrays_) {
      if (range.Holds(address, bytes)) return true;
    }
    const simulator::Allocation* found = memory_.Find(address);
    if (found == nullptr || (found->on_device() && found->owner != launch_.device)) {
      return false;
    }
    recent_ = *found;
    return recent_.Holds(address, bytes);
  }

  [[noreturn]] void Refuse(const char* what, const void* address, size_t bytes, const char* verb) {
    const bool shared = Range{shared_, sizeof(shared_)}.Holds(address, 1);
    Abort(hipErrorIllegalAddress,
          StrFormat("%s %s of %zu bytes %s%s", what, verb, bytes,
                    shared ? "in shared memory" : "at ", shared ? "" : memory_.Describe(address)));
  }

  // From a thread, which never runs again. An exception cannot cross from its stack.
  [[noreturn]] void Abort(hipError_t code, std::string message) {
    fault_ = Fault{code, std::move(message) + Where(*thread_)};
    SwitchStack(&thread_->saved, scheduler_);
    __builtin_unreachable();
  }

  std::string Where(const Thread& thread) const {
    return StrFormat(" in kernel %s, block (%u,%u,%u), thread (%u,%u,%u)", launch_.name, block_.x,
                     block_.y, block_.z, thread.index.x, thread.index.y, thread.index.z);
  }

  static void ThreadMain() {
    Machine& machine = *current;
    machine.launch_.kernel.run(machine.launch_.parameters.data());
    machine.thread_->stop = Stop::kEnd;
    machine.thread_->place = 0;
    SwitchStack(&machine.thread_->saved, machine.scheduler_);
  }

  void Resume(Thread& thread) {
    if (thread.stop == Stop::kNone) {
      // What SwitchStack pops, below an empty slot that aligns the stack as a call would.
      thread.stack = TakeStack(idle_stacks_);
      auto* top = reinterpret_cast<void**>(thread.stack.begin + thread.stack.size);
      top[-1] = nullptr;
      top[-2] = reinterpret_cast<void*>(&ThreadMain);
      thread.saved = top - 2 - kSavedRegisters;
    }
    thread_ = &thread;
    SwitchStack(&scheduler_, thread.saved);
    if (fault_) throw *fault_;
    if (thread.stop == Stop::kEnd) idle_stacks_.push_back(std::exchange(thread.stack, {}));
  }

  // Where all of these threads have stopped. Hardware lets some stay away, with no defined result.
  Stop CommonStop(std::span<Thread> threads, const char* group) const {
    for (const Thread& thread : threads) {
      if (thread.stop == threads[0].stop && thread.place == threads[0].place) continue;
      Fail(hipErrorLaunchFailure,
           "a barrier, shuffle or matrix instruction is not met by the whole %s%s", group,
           Where(thread));
    }
    return threads[0].stop;
  }

  void RunWave(std::span<Thread> wave) {
    for (;;) {
      for (Thread& thread : wave) Resume(thread);
      const Stop stop = CommonStop(wave, "wave");
      if (stop == Stop::kBarrier || stop == Stop::kEnd) return;
      if (stop == Stop::kMultiply) {
        std::vector<const MatrixCall*> calls;
        for (const Thread& thread : wave) calls.push_back(thread.matrix);
        Multiply(calls);
        continue;
      }
      uint64_t votes = 0;
      for (size_t lane = 0; lane < wave.size(); ++lane) {
        Thread& thread = wave[lane];
        const size_t source = stop == Stop::kShuffleXor ? lane ^ thread.argument : thread.argument;
        thread.result = source < wave.size() ? wave[source].value : ~0u;
        votes |= uint64_t{thread.value & 1} << lane;
      }
      if (stop != Stop::kBallot) continue;
      for (Thread& thread : wave) thread.result = votes;
    }
  }

  static inline std::vector<Range> idle_stacks_;
  alignas(kPageBytes) static inline char shared_[16 * kSharedBytes];

  const Launch& launch_;
  const simulator::Memory& memory_;
  Index block_ = {};
  std::vector<Thread> threads_;
  Thread* thread_ = nullptr;
  void* scheduler_ = nullptr;
  std::vector<std::pair<int, Range>> arrays_;
  size_t shared_used_ = 0, shared_spread_ = 0;
  Range recent_;
  std::optional<Fault> fault_;
  std::vector<std::string> lines_;
};

}  // namespace

// The last block runs first, since code that depends on the order mostly expects the other one.
void Run(const Launch& launch, const simulator::Memory& memory) {
  Machine machine(launch, memory);
  for (unsigned z = launch.grid.z; z-- > 0;) {
    for (unsigned y = launch.grid.y; y-- > 0;) {
      for (unsigned x = launch.grid.x; x-- > 0;) machine.RunBlock({x, y, z});
    }
  }
}

// What kernels call. They are compiled as if for ThreadSanitizer, which announces each access.
extern "C" {

Index __sim_thread() { return Machine::current->thread().index; }
Index __sim_block() { return Machine::current->block(); }
void __sim_enter(void* frame) { Machine::current->Enter(frame); }
void __sim_trap() { Machine::current->Trap(); }
uint64_t __sim_begin_line() { return Machine::current->BeginLine(); }
uint64_t __sim_append(uint64_t line, const char* text, uint64_t bytes, uint32_t is_last) {
  Machine::current->AppendToLine(line, text, bytes, is_last != 0);
  return line;
}
void* __sim_shared(int array, size_t bytes, size_t alignment) {
  return Machine::current->Shared(array, bytes, alignment);
}
uint64_t __sim_meet(int meeting, unsigned value, unsigned argument, void* frame) {
  return Machine::current->Meet(static_cast<Stop>(meeting), value, argument, frame);
}
void __sim_multiply(const MatrixCall* call, void* frame) {
  Machine::current->MeetToMultiply(call, frame);
}

void __tsan_init() {}
#define XF_ACCESS(verb, n)                                                          \
  void __tsan_##verb##n(const void* p) { Machine::current->Check(p, n, n, #verb); } \
  void __tsan_unaligned_##verb##n(const void* p) { Machine::current->Check(p, n, 1, #verb); }
#define XF_ACCESSES(n) XF_ACCESS(read, n) XF_ACCESS(write, n)
XF_ACCESSES(1);
XF_ACCESSES(2);
XF_ACCESSES(4);
XF_ACCESSES(8);
XF_ACCESSES(16);
void* __tsan_memcpy(void* to, const void* from, size_t bytes) {
  Machine::current->Check(from, bytes, 1, "read");
  Machine::current->Check(to, bytes, 1, "write");
  return std::memcpy(to, from, bytes);
}

}  // extern "C"

}  // namespace crossfuse::hipsim
