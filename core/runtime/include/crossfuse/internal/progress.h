// A line on the terminal that says what a long compilation is doing.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <string>
#include <thread>

namespace crossfuse {

// The line appears once the work has taken a second, and is erased when it ends:
//
//   crossfuse: compiling kernels for cpu:0, 37 of 120 (4 s)
//
// Nothing is written unless standard error is a terminal and the process is in its foreground.
// While one of these lives, those that are made later stay silent.
class Progress {
 public:
  // `steps` is 0 if the work cannot be counted.
  explicit Progress(std::string what, size_t steps = 0);
  ~Progress();
  Progress(const Progress&) = delete;

  void Step() { ++done_; }  // On any thread.

 private:
  void Show();

  const std::string what_;
  const size_t steps_;
  std::atomic<size_t> done_ = 0;
  std::mutex mutex_;
  std::condition_variable ending_;
  bool ended_ = false;
  std::thread ticker_;
};

}  // namespace crossfuse
