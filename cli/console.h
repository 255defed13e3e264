// What the subcommands print for people.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "reports.h"

namespace crossfuse::cli {

// Such as "cuda:0 (simulated): NVIDIA H100".
std::string Describe(const conformance::DeviceSummary& device);
std::string Describe(const conformance::Coverage& coverage);
std::string Plural(int64_t count, absl::string_view noun);
std::string FormatBytes(int64_t bytes);
std::string FormatSeconds(double seconds);

// The word, quoted if a shell would change it.
std::string ShellWord(absl::string_view word);
// The start of a command line that runs the subcommand on this device again.
std::string RerunCommand(absl::string_view subcommand, const conformance::RunnerOptions& options,
                         const conformance::DeviceSummary& device);

// Prints failures as they come, below which a terminal shows a bar.
class Progress {
 public:
  explicit Progress(int64_t total);
  void Add(const CaseResult& result);
  void Clear() const;

 private:
  int64_t total_, done_ = 0, failed_ = 0;
  bool terminal_;
};

// Ends with the line "N passed, N failed, N skipped", and returns whether none failed. It is an
// error if some could not be judged and the device got no other wrong.
absl::StatusOr<bool> PrintTotals(const std::vector<CaseResult>& results);

}  // namespace crossfuse::cli
