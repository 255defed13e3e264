// Autotuning: timing a plugin's candidate variants of a kernel, and remembering the fastest.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "compiler/plan.h"
#include "runtime/prepared_launch.h"

namespace crossfuse {

// Whether a kernel can be timed by running it over and over, and may run as any of its variants.
bool IsTunable(const Kernel& kernel);

// For each buffer, whether running the kernel again would change it again.
std::vector<bool> UpdatedBuffers(const Kernel& kernel);

// The plugin's candidates, its default first. Empty if it offers none.
absl::StatusOr<std::vector<std::string>> CandidateVariants(const Device& device,
                                                           absl::string_view kernel,
                                                           absl::Span<const int64_t> symbols,
                                                           absl::Span<const int32_t> alignments);

// One choice among candidates. All programs and processes share it, and so do all sizes that have
// the same candidates and lie between the same powers of two.
class TuningChoice {
 public:
  static absl::StatusOr<TuningChoice> For(const Device& device, absl::string_view kernel,
                                          absl::Span<const int64_t> symbols,
                                          absl::Span<const std::string> candidates);

  // The variant that won, if one has.
  std::optional<std::string> Recall() const;
  void Remember(const std::string& variant) const;

 private:
  explicit TuningChoice(std::string key) : key_(std::move(key)) {}
  std::string key_;
};

// The candidates for one launch, until a call lends the memory to time them on. Thread-safe.
class Tuner {
 public:
  Tuner(TuningChoice choice, const Launch& launch, absl::Span<const int64_t> symbols,
        std::vector<PreparedLaunch> candidates);

  // Null until Tune has succeeded.
  const PreparedLaunch* winner() const { return winner_.load(std::memory_order_acquire); }
  // The most that any candidate needs.
  int64_t workspace_size() const { return workspace_size_; }

  // Runs each candidate many times, and waits for the stream. In `operands`, each of the kernel's
  // UpdatedBuffers must be a copy.
  absl::Status Tune(const LaunchOperands& operands);

 private:
  absl::StatusOr<size_t> Race(const LaunchOperands& operands) const;

  const TuningChoice choice_;
  std::string title_;
  int64_t workspace_size_ = 0;
  std::vector<PreparedLaunch> candidates_;  // Only the winner is left after tuning.
  std::atomic<const PreparedLaunch*> winner_ = nullptr;
};

}  // namespace crossfuse
