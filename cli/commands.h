// The subcommands. main.cc fills their options from the command line, and each has its own file.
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
  std::optional<uint64_t> seed;
};

struct DevicesOptions {
  std::string json;
};
absl::StatusOr<bool> Devices(const DevicesOptions& options);

struct RunOptions {
  CaseOptions source;
  conformance::RunnerOptions runner;
  int repeat = 10;
  std::string json;
};
absl::StatusOr<bool> Run(const RunOptions& options);

struct ExplainOptions {
  CaseOptions source;
  std::string json;
};
absl::StatusOr<bool> Explain(const ExplainOptions& options);

struct CompileOptions {
  CaseOptions source;
  conformance::RunnerOptions runner;
  std::string target, output, json;
  bool show_source = false;
};
absl::StatusOr<bool> Compile(const CompileOptions& options);

struct ConformanceOptions {
  conformance::RunnerOptions runner;
  bool quick = false, full = false, list = false, print = false;
  std::vector<std::string> files, filters, names;
  std::string shard = "1/1";
  std::string expectations, json, junit;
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

struct Explanation;
// The launches of the case's first round.
absl::StatusOr<Explanation> Plan(const conformance::Case& c);

// A smaller case that ends as `c` did, with its own verdict's message as its description.
conformance::Case ReduceFailure(conformance::Runner& runner, const conformance::Case& c,
                                const conformance::Verdict& verdict);

}  // namespace crossfuse::cli
