#include "crossfuse/conformance/suite.h"

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "case_files.h"
#include "crossfuse/conformance/fuzz.h"
#include "crossfuse/device_api/status.h"
#include "lines.h"

namespace crossfuse::conformance {

absl::StatusOr<std::vector<Case>> BuiltInCases(Tier tier) {
  std::vector<Case> cases;
  for (const auto& [name, text] : CaseFiles()) {
    absl::StatusOr<std::vector<Case>> parsed = ParseCases(text, name);
    XF_RETURN_IF_ERROR(WithContext(parsed.status(), name));
    for (Case& c : *parsed) {
      if (c.tier <= tier) cases.push_back(std::move(c));
    }
  }
  const int random_cases = tier == Tier::kQuick ? 20 : tier == Tier::kDefault ? 300 : 2000;
  for (int seed = 0; seed < random_cases; ++seed) cases.push_back(RandomCase(seed));
  return cases;
}

bool MatchesPattern(absl::string_view name, absl::string_view pattern) {
  for (const absl::string_view part : absl::StrSplit(pattern, '*')) {
    const size_t found = name.find(part);
    if (found == absl::string_view::npos) return false;
    name.remove_prefix(found + part.size());
  }
  return true;
}

absl::StatusOr<Expectations> Expectations::Parse(absl::string_view text) {
  Expectations expectations;
  int number = 0;
  for (const absl::string_view line : SplitLines(text)) {
    ++number;
    const std::vector<std::string> words =
        absl::StrSplit(line, absl::ByAnyChar(" \t"), absl::SkipEmpty());
    if (words.empty() || words[0][0] == '#') continue;
    if (words.size() < 3 || (words[0] != "unsupported" && words[0] != "fail")) {
      return Invalid(number, ":1: expected 'unsupported FEATURE REASON' or 'fail PATTERN REASON'");
    }
    if (words[0] == "unsupported" && !absl::c_linear_search(kOptionalFeatures, words[1])) {
      return Invalid(number, ":1: '", words[1],
                     "' cannot be unsupported; the optional features are ",
                     absl::StrJoin(kOptionalFeatures, ", "));
    }
    (words[0] == "fail" ? expectations.failures_ : expectations.unsupported_)
        .push_back({words[1], absl::StrJoin(words.begin() + 2, words.end(), " ")});
  }
  return expectations;
}

std::optional<Verdict> Expectations::Skip(const Case& c) const {
  for (const auto& [feature, reason] : unsupported_) {
    if (absl::c_linear_search(FeaturesOf(c.graph), feature)) {
      return Verdict{Outcome::kUnsupported, absl::StrCat(feature, ": ", reason)};
    }
  }
  return std::nullopt;
}

Verdict Expectations::Apply(const Case& c, Verdict verdict) const {
  const auto entry =
      absl::c_find_if(failures_, [&](const Entry& e) { return MatchesPattern(c.name, e.subject); });
  if (entry == failures_.end() || verdict.outcome == Outcome::kInvalid) return verdict;
  if (verdict.outcome == Outcome::kPass) {
    verdict.outcome = Outcome::kUnexpectedPass;
    verdict.message = absl::StrCat("it is listed as failing: ", entry->reason);
  } else {
    verdict.outcome = Outcome::kExpectedFailure;
    verdict.message = absl::StrCat(entry->reason, " (", verdict.message, ")");
  }
  return verdict;
}

}  // namespace crossfuse::conformance
