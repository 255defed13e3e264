// A forked child has only the thread that forked, so a lock that any other thread held stays locked
// for ever. Compiling takes many locks, some of them inside vendors' compilers.
#pragma once

namespace crossfuse {

// While one of these lives, a fork on any other thread waits.
class ForkGuard {
 public:
  // For a thread that works for one that has a guard.
  struct Helper {};

  // Call this after loading a library. Fork handlers run newest first, and the wait must come
  // before any handler that takes a lock which the compiling needs.
  static void WaitBeforeOtherHandlers();

  ForkGuard();
  explicit ForkGuard(Helper);
  ~ForkGuard();
  ForkGuard(const ForkGuard&) = delete;
  ForkGuard& operator=(const ForkGuard&) = delete;
};

}  // namespace crossfuse
