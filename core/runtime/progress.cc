#include "crossfuse/internal/progress.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <system_error>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"

namespace crossfuse {
namespace {

using namespace std::chrono_literals;

std::atomic<bool> is_taken = false;

bool Is(const char* variable, absl::string_view value) {
  const char* text = std::getenv(variable);
  return text && value == text;
}

bool IsWatched() {
  if (!isatty(STDERR_FILENO) || Is("CROSSFUSE_PROGRESS", "0") || Is("TERM", "dumb")) return false;
  const pid_t foreground = tcgetpgrp(STDERR_FILENO);
  return foreground <= 0 || foreground == getpgrp();
}

// A line that wrapped could not be erased.
void Replace(std::string line) {
  winsize window = {};
  const bool known = ioctl(STDERR_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col > 0;
  line.resize(std::min<size_t>(line.size(), known ? window.ws_col - 1 : 79));
  std::ranges::replace_if(line, absl::ascii_iscntrl, ' ');
  line = absl::StrCat("\r", line, "\x1b[K");
  std::ignore = write(STDERR_FILENO, line.data(), line.size());
}

}  // namespace

Progress::Progress(std::string what, size_t steps) : what_(std::move(what)), steps_(steps) {
  if (!IsWatched() || is_taken.exchange(true)) return;
  try {
    ticker_ = std::thread(&Progress::Show, this);
  } catch (const std::system_error&) {
    is_taken = false;  // The process may have no more threads.
  }
}

Progress::~Progress() {
  if (!ticker_.joinable()) return;
  {
    const std::lock_guard lock(mutex_);
    ended_ = true;
  }
  ending_.notify_one();
  ticker_.join();
  is_taken = false;
}

void Progress::Show() {
  const auto start = std::chrono::steady_clock::now();
  std::unique_lock lock(mutex_);
  const auto ends_within = [&](auto time) {
    return ending_.wait_for(lock, time, [&] { return ended_; });
  };
  if (ends_within(1s)) return;
  do {
    const std::string count = steps_ ? absl::StrCat(", ", done_.load(), " of ", steps_) : "";
    const int64_t seconds = (std::chrono::steady_clock::now() - start) / 1s;
    Replace(absl::StrCat("crossfuse: ", what_, count, " (", seconds, " s)"));
  } while (!ends_within(200ms));
  Replace("");
}

}  // namespace crossfuse
