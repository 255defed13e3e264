// What `run`, `bench`, `explain` and `compile` do with a saved model.
#pragma once

#include <string>

#include "commands.h"

namespace crossfuse::cli {

// By its first bytes, or else by its name.
bool IsModel(const std::string& path);

absl::StatusOr<bool> RunModel(const RunOptions& options);
absl::StatusOr<bool> BenchModels(const BenchOptions& options);
absl::StatusOr<bool> ExplainModel(const ExplainOptions& options);
// Adds kernels for the target to the file.
absl::StatusOr<bool> CompileModel(const CompileOptions& options, const Plugin& plugin,
                                  const std::string& target);

}  // namespace crossfuse::cli
