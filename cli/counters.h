// What a simulator counts, which bench shows in place of times.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace crossfuse::cli {

// While it lives, a simulator that has counters appends them to its temporary file.
class CounterFile {
 public:
  static absl::StatusOr<std::unique_ptr<CounterFile>> Create();
  ~CounterFile();

  // A JSON object for each device kernel that has ended since the last call.
  absl::StatusOr<std::vector<std::string>> Take();

 private:
  explicit CounterFile(std::string path) : path_(std::move(path)) {}

  std::string path_;
};

void PrintCounterHeading();
absl::Status PrintCounters(const std::string& record, absl::string_view label);

}  // namespace crossfuse::cli
