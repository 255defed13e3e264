#include "crossfuse/conformance/suite.h"

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "crossfuse/conformance/fuzz.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/lines.h"
#include "models/composites.h"
#include "run/case_files.h"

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
  for (Case& c : CompositeCases(tier)) cases.push_back(std::move(c));
  const int random_cases = tier == Tier::kQuick ? 20 : tier == Tier::kDefault ? 300 : 2000;
  for (int seed = 0; seed < random_cases; ++seed) {
    cases.push_back(RandomCase(seed, {.contractions = 0}));
  }
  for (int seed = 0; seed < random_cases / 5; ++seed) {
    const int64_t elements = seed < 4 ? 2000 : FuzzOptions().max_elements;  // Those are quick.
    cases.push_back(RandomCase(
        seed, {.max_elements = elements, .contractions = 100, .attention = 0, .convolutions = 0}));
    cases.back().name = absl::StrCat("fuzz/contract/", seed);
    cases.push_back(RandomCase(seed, {.max_elements = std::min<int64_t>(elements, 30000),
                                      .contractions = 100,
                                      .attention = 100}));
    cases.back().name = absl::StrCat("fuzz/attention/", seed);
    cases.push_back(RandomCase(seed, {.max_elements = std::min<int64_t>(elements, 30000),
                                      .contractions = 100,
                                      .attention = 0,
                                      .convolutions = 100}));
    cases.back().name = absl::StrCat("fuzz/convolution/", seed);
  }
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
  if (absl::StartsWith(text, "\xFF\xFE") || absl::StartsWith(text, "\xFE\xFF")) {
    return Invalid("1:1: the text is in UTF-16; save it as UTF-8");
  }
  for (Lines lines(text); lines.Next();) {
    const int number = lines.number();
    std::vector<std::string> words;  // The third is the whole reason.
    for (const absl::string_view word : SplitWords(lines.line())) {
      if (words.size() < 3) {
        words.emplace_back(word);
      } else {
        absl::StrAppend(&words.back(), " ", word);
      }
    }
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
        .push_back({words[1], words[2]});
  }
  return expectations;
}

std::optional<Verdict> Expectations::Skip(const Case& c) const {
  const std::vector<absl::string_view> features = FeaturesOf(c.graph);
  for (const auto& [feature, reason] : unsupported_) {
    if (absl::c_linear_search(features, feature)) {
      return Verdict{Outcome::kUnsupported, absl::StrCat(feature, ": ", reason)};
    }
  }
  return std::nullopt;
}

Verdict Expectations::Apply(const Case& c, Verdict verdict) const {
  const auto entry =
      absl::c_find_if(failures_, [&](const Entry& e) { return MatchesPattern(c.name, e.subject); });
  if (entry == failures_.end() || IsUnjudged(verdict.outcome)) return verdict;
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
