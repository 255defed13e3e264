#include "runtime/fork_guard.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>

namespace crossfuse {
namespace {

// A vendor's compiler might fork from a thread of its own, and would then wait for itself.
constexpr std::chrono::seconds kLongestWait(30);

std::mutex entrance;  // Held across a fork.
std::atomic<int> guards = 0;
thread_local int own_guards = 0;
thread_local int handlers_entered = 0;  // Only the outermost of a fork's handlers acts.

void BeforeFork() {
  if (handlers_entered++ > 0 || own_guards > 0) return;
  entrance.lock();
  const auto until = std::chrono::steady_clock::now() + kLongestWait;
  while (guards > 0 && std::chrono::steady_clock::now() < until) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void AfterFork() {
  if (--handlers_entered == 0 && own_guards == 0) entrance.unlock();
}

void InChild() {
  guards = own_guards;
  AfterFork();
}

}  // namespace

void ForkGuard::WaitBeforeOtherHandlers() { pthread_atfork(BeforeFork, AfterFork, InChild); }

ForkGuard::ForkGuard() {
  std::unique_lock lock(entrance, std::defer_lock);
  if (own_guards++ == 0) lock.lock();
  ++guards;
}

ForkGuard::ForkGuard(Helper) {
  ++own_guards;
  ++guards;
}

ForkGuard::~ForkGuard() {
  --own_guards;
  --guards;
}

}  // namespace crossfuse
