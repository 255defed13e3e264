// Reading and writing the files that the command line names.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "commands.h"

namespace crossfuse::cli {

absl::StatusOr<std::string> ReadFile(const std::string& path, size_t max_mebibytes = 64);
// These two do nothing if the path is empty.
absl::Status CreateFolder(const std::string& path);
absl::Status WriteFile(const std::string& path, absl::string_view contents);

// Errors start with "PATH:LINE:COLUMN: ".
absl::StatusOr<std::vector<conformance::Case>> LoadCases(const std::string& path);
// Applies each NAME=VALUE to every round.
absl::Status SetSymbols(const std::vector<std::string>& assignments, conformance::Case& c);
// The file must hold one case.
absl::StatusOr<conformance::Case> LoadCase(const CaseOptions& options);

}  // namespace crossfuse::cli
