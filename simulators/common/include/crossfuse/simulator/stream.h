// A stream that runs its work in order, and as late as it may, so that a missing wait shows.
#pragma once

#include <deque>
#include <functional>
#include <utility>

namespace crossfuse::simulator {

// A real queue holds about this much work before the host blocks.
inline constexpr size_t kMaxQueued = 1024;

struct Stream {
  int device;
  std::deque<std::function<void()>> work;

  void Enqueue(std::function<void()> item) {
    work.push_back(std::move(item));
    Advance([&] { return work.size() <= kMaxQueued; });
  }

  // Runs work until `done`, or until there is none. A fault drops the rest.
  void Advance(const std::function<bool()>& done = [] { return false; }) {
    try {
      for (; !work.empty() && !done(); work.pop_front()) work.front()();
    } catch (...) {
      work.clear();
      throw;
    }
  }
};

}  // namespace crossfuse::simulator
