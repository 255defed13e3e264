// The built-in cases, and what a plugin says to expect of them.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "crossfuse/conformance/judge.h"

namespace crossfuse::conformance {

// The cases of conformance/cases up to this tier, and then some seeded random ones.
absl::StatusOr<std::vector<Case>> BuiltInCases(Tier tier);

// Whether the pattern, in which * stands for any text, matches some part of the name.
bool MatchesPattern(absl::string_view name, absl::string_view pattern);

// A plugin's list of what it lacks and what it is known to get wrong. Each line is one of
//   unsupported FEATURE REASON
//   fail PATTERN REASON
class Expectations {
 public:
  static absl::StatusOr<Expectations> Parse(absl::string_view text);

  // The verdict on a case that needs a feature which the plugin lacks, and so is not run.
  std::optional<Verdict> Skip(const Case& c) const;
  // Turns a listed failure into an expected one, and a listed pass into an unexpected one.
  Verdict Apply(const Case& c, Verdict verdict) const;

 private:
  struct Entry {
    std::string subject, reason;
  };
  std::vector<Entry> unsupported_, failures_;
};

}  // namespace crossfuse::conformance
