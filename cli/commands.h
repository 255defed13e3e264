// The subcommands. main.cc fills their options from the command line.
// Each returns whether everything that it checked was right, or else why it could not run.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "crossfuse/conformance/fuzz.h"
#include "crossfuse/conformance/runner.h"

namespace crossfuse::cli {

// A .xf file, and what the command line changes about it.
struct CaseOptions {
  std::string file;
  std::vector<std::string> symbols;  // Each is NAME=VALUE.
  std::vector<std::string> inputs;   // Each is FILE or NAME=FILE.
  std::optional<uint64_t> seed;
};

struct DevicesOptions {
  std::string plugin, json;
};
absl::StatusOr<bool> Devices(const DevicesOptions& options);

struct RunOptions {
  CaseOptions source;
  conformance::RunnerOptions runner;
  int repeat = 10;
  std::string entry;  // These two are for a saved model.
  bool ignore_kernels = false;
  std::string output, json;
};
absl::StatusOr<bool> Run(const RunOptions& options);

struct BenchOptions {
  std::vector<std::string> files, symbols;
  conformance::RunnerOptions runner;
  double seconds = 0.5;
  int64_t width = 512;  // Of the built-in models.
  std::string json, html;
};
absl::StatusOr<bool> Bench(const BenchOptions& options);

// Whose compiler to use.
struct TargetOptions {
  conformance::RunnerOptions runner;
  std::string target;
  bool show_source = false;
};

struct ExplainOptions {
  CaseOptions source;
  TargetOptions target;
  std::string svg, json;
};
absl::StatusOr<bool> Explain(const ExplainOptions& options);

struct CompileOptions {
  CaseOptions source;
  TargetOptions target;
  std::string output, json;
};
absl::StatusOr<bool> Compile(const CompileOptions& options);

struct CacheOptions {
  bool clear = false;
  std::string json;
};
absl::StatusOr<bool> Cache(const CacheOptions& options);

struct ConformanceOptions {
  conformance::RunnerOptions runner;
  bool quick = false, full = false, list = false, print = false, all_code = false;
  std::vector<std::string> files, filters, names, merge;
  std::string shard = "1/1";
  bool models = false;
  std::string expectations, json, junit, html, save;
};
absl::StatusOr<bool> Conformance(const ConformanceOptions& options);

struct FuzzOptions {
  conformance::RunnerOptions runner;
  conformance::FuzzOptions graphs;
  uint64_t seed = 0;
  int64_t count = 100;
  int max_failures = 5;
  bool no_reduce = false, print = false;
  std::string save, json;
};
absl::StatusOr<bool> Fuzz(const FuzzOptions& options);

struct ReduceOptions {
  CaseOptions source;
  conformance::RunnerOptions runner;
  std::string output;
};
absl::StatusOr<bool> Reduce(const ReduceOptions& options);

}  // namespace crossfuse::cli
