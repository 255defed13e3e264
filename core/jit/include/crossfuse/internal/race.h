// Timing ways to do the same work against each other, and remembering which has won.
#pragma once

#include <functional>
#include <limits>
#include <optional>
#include <string>

#include "crossfuse/device.h"

namespace crossfuse {

struct Contestant {
  // Puts the work on the stream once. `turn` counts the runs of all contestants, for choosing among
  // copies of the operands.
  std::function<absl::Status(int turn)> run;
  double seconds = std::numeric_limits<double>::infinity();  // Out: its best time for one run.
  absl::Status problem;                                      // Out: why it has dropped out.
};

// The position of the fastest. The first keeps its place against a gain that could be noise, and
// its failure is the race's. So is any contestant's failed check. All work has ended on return.
absl::StatusOr<size_t> Race(Device& device, xf_stream stream, absl::Span<Contestant> contestants);

// How many copies of operands of `own_bytes` must take turns, for them to be as far out of the
// device's cache as they are in a run that reads `run_bytes` of inputs. It is at least 1.
int ColdCopies(const Device& device, int64_t own_bytes, int64_t run_bytes);

// The answer to one question about a model of device. All programs and processes share it.
class StoredChoice {
 public:
  static absl::StatusOr<StoredChoice> For(const Device& device, absl::string_view question);

  std::optional<std::string> Recall() const;
  void Remember(const std::string& answer) const;

 private:
  explicit StoredChoice(std::string key) : key_(std::move(key)) {}

  std::string key_;
};

}  // namespace crossfuse
