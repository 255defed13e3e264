// Reading the files that the command line names.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "commands.h"

namespace crossfuse::cli {

struct FileContents {
  absl::string_view bytes;
  std::shared_ptr<const void> owner;
};
// A regular file is mapped, so the parts that nothing looks at cost nothing.
absl::StatusOr<FileContents> ReadFile(const std::string& path, size_t max_mebibytes = 64);

// Errors start with "PATH:LINE:COLUMN: ".
absl::StatusOr<std::vector<conformance::Case>> LoadCases(const std::string& path);
// Applies each NAME=VALUE to every round.
absl::Status SetSymbols(const std::vector<std::string>& assignments, conformance::Case& c);

// Planning takes only the inputs' types and layouts.
enum class Purpose : uint8_t { kPlan, kRun };
// The file must hold one case.
absl::StatusOr<conformance::Case> LoadCase(const CaseOptions& options, Purpose purpose);

}  // namespace crossfuse::cli
