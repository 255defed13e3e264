#include "crossfuse/conformance/case.h"

#include <algorithm>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/lines.h"
#include "crossfuse/text.h"
#include "format/case_template.h"

namespace crossfuse::conformance {
namespace {

using absl::StrAppend;
using absl::StrCat;
using Binding = CaseTemplate::Binding;
using Names = absl::flat_hash_set<absl::string_view>;

// Whether every one of the conditions, such as T=f32, holds.
absl::StatusOr<bool> Matches(const Binding& binding, const Words& conditions) {
  bool all = true;
  for (const absl::string_view condition : conditions) {
    const std::pair<std::string, std::string> pair =
        absl::StrSplit(condition, absl::MaxSplits('=', 1));
    const auto found = binding.find(pair.first);
    if (found == binding.end()) return Invalid("there is no parameter called '", pair.first, "'");
    all = all && found->second == pair.second;
  }
  return all;
}

template <typename T>
absl::Status ReadCount(absl::string_view text, T& value) {
  if (absl::SimpleAtoi(text, &value) && !absl::StartsWith(text, "-")) return absl::OkStatus();
  return Invalid("expected an integer that is not negative, found '", text, "'");
}

constexpr std::pair<absl::string_view, std::vector<int64_t> InputSpec::*> kLists[] = {
    {"order", &InputSpec::order},
    {"steps", &InputSpec::steps},
    {"gaps", &InputSpec::gaps},
    {"strides", &InputSpec::strides}};

absl::Status ReadSetting(absl::string_view word, InputSpec& spec) {
  if (word == "nonzero") {
    spec.nonzero = true;
  } else if (absl::ConsumePrefix(&word, "fill=")) {
    spec.fill = std::string(word);
  } else if (absl::ConsumePrefix(&word, "data=")) {
    if (!absl::Base64Unescape(word, &spec.data)) return Invalid("the data is not in base 64");
  } else if (absl::ConsumePrefix(&word, "offset=")) {
    return ReadCount(word, spec.offset);
  } else {
    const auto list = absl::c_find_if(
        kLists, [&](auto& entry) { return absl::ConsumePrefix(&word, StrCat(entry.first, "=")); });
    if (list == std::end(kLists)) return Invalid("an input has no setting '", word, "'");
    std::vector<int64_t>& values = spec.*(list->second);
    values.clear();
    for (const absl::string_view item : absl::StrSplit(word, ',')) {
      if (values.size() == kMaxRank)
        return Invalid(list->first, " has more than ", kMaxRank, " entries");
      XF_RETURN_IF_ERROR(ReadCount(item, values.emplace_back()));
    }
  }
  return absl::OkStatus();
}

absl::Status ReadInput(const Words& words, const Names& inputs, Case& c) {
  if (words.empty()) return Invalid("'input' needs a name");
  for (const absl::string_view name : absl::StrSplit(words[0], ',')) {
    if (!inputs.contains(name)) {
      return Invalid("there is no input or scalar called '", name, "'");
    }
    for (size_t i = 1; i < words.size(); ++i) {
      XF_RETURN_IF_ERROR(ReadSetting(words[i], c.inputs[std::string(name)]));
    }
  }
  return absl::OkStatus();
}

absl::Status ReadDirective(absl::string_view key, const Words& words, const Binding& binding,
                           const Names& inputs, Case& c) {
  if (key == "input") return ReadInput(words, inputs, c);
  const std::string rest = absl::StrJoin(words, " ");
  if (key == "seed") return ReadCount(rest, c.seed);
  if (key == "launches") return ReadCount(rest, c.max_launches.emplace());
  if (key == "about") {
    StrAppend(&c.about, c.about.empty() ? "" : " ", rest);
  } else if (key == "source") {
    c.source = rest;
  } else if (key == "abi") {
    c.abi_check = rest;
  } else if (key == "deterministic") {
    c.deterministic = true;
  } else if (key == "expect") {
    if (rest != "fault") return Invalid("only 'fault' can be expected, not '", rest, "'");
    c.expect_fault = true;
  } else if (key == "let") {
    Round& round = c.rounds.emplace_back();
    for (const absl::string_view word : words) {
      XF_RETURN_IF_ERROR(ParseSymbolValue(c.graph, word, round));
    }
  } else if (key == "quick" || key == "full") {
    XF_ASSIGN_OR_RETURN(const bool matches, Matches(binding, words));
    if (matches) c.tier = key == "quick" ? Tier::kQuick : Tier::kFull;
  } else if (key != "for") {
    return Invalid("there is no directive called '", key, "'");
  }
  return absl::OkStatus();
}

absl::StatusOr<Case> ReadCase(absl::string_view text, const Binding& binding) {
  Case c{.rounds = {}};
  XF_ASSIGN_OR_RETURN(c.graph, ParseGraph(text));
  Names inputs;
  for (const Value x : c.graph.inputs()) inputs.insert(c.graph.node(x).name);
  for (const Value x : c.graph.scalars()) inputs.insert(c.graph.node(x).name);
  for (Lines lines(text); lines.Next();) {
    const absl::StatusOr<Words> words = DirectiveOf(lines.line());
    XF_RETURN_IF_ERROR(AtLine(lines.number(), words.status()));
    if (words->empty()) continue;
    const Words rest(words->begin() + 1, words->end());
    XF_RETURN_IF_ERROR(
        AtLine(lines.number(), ReadDirective(words->front(), rest, binding, inputs, c)));
  }
  if (c.rounds.empty()) c.rounds.emplace_back();
  return c;
}

}  // namespace

absl::Status ParseSymbolValue(const Graph& graph, absl::string_view text, Round& round) {
  const std::pair<std::string, std::string> pair = absl::StrSplit(text, absl::MaxSplits('=', 1));
  int64_t value = 0;
  if (!absl::SimpleAtoi(pair.second, &value)) {
    return Invalid("expected NAME=INTEGER, found '", text, "'");
  }
  if (absl::c_none_of(graph.symbols(), [&](auto& symbol) { return symbol.name == pair.first; })) {
    return Invalid("there is no symbol called '", pair.first, "'");
  }
  round[pair.first] = value;
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Case>> ParseCases(absl::string_view text, absl::string_view name) {
  XF_ASSIGN_OR_RETURN(const std::vector<CaseTemplate> templates, CaseTemplate::Split(text));
  std::vector<Case> cases;
  for (const CaseTemplate& each : templates) {
    for (size_t i = 0; i < each.count(); ++i) {
      const Binding binding = each.Bind(i);
      absl::StatusOr<Case> c = ReadCase(each.Text(binding, /*as_in_file=*/false), binding);
      // Once more, for an error that points into the file.
      if (!c.ok()) return ReadCase(each.Text(binding, /*as_in_file=*/true), binding).status();
      c->name = StrCat(name, each.NameSuffix(i));
      cases.push_back(*std::move(c));
    }
  }
  return cases;
}

absl::StatusOr<size_t> CountCases(absl::string_view text) {
  XF_ASSIGN_OR_RETURN(const std::vector<CaseTemplate> templates, CaseTemplate::Split(text));
  size_t count = 0;
  for (const CaseTemplate& each : templates) count += each.count();
  return count;
}

std::string PrintCase(const Case& c) {
  std::string out = PrintGraph(c.graph);
  const auto directive = [&](const auto&... parts) { StrAppend(&out, "#! ", parts..., "\n"); };
  if (!c.about.empty()) directive("about ", c.about);
  if (!c.source.empty()) directive("source ", c.source);
  if (c.seed != 0) directive("seed ", c.seed);
  for (const Round& round : c.rounds) {
    if (round.empty() && c.rounds.size() == 1) break;
    directive("let ", absl::StrJoin(round, " ", absl::PairFormatter("=")));
  }
  for (const auto& [name, spec] : c.inputs) {
    std::string settings;
    if (!spec.fill.empty()) StrAppend(&settings, " fill=", spec.fill);
    if (spec.nonzero) StrAppend(&settings, " nonzero");
    for (const auto& [key, list] : kLists) {
      if (!(spec.*list).empty())
        StrAppend(&settings, " ", key, "=", absl::StrJoin(spec.*list, ","));
    }
    if (spec.offset != 0) StrAppend(&settings, " offset=", spec.offset);
    if (!spec.data.empty()) StrAppend(&settings, " data=", absl::Base64Escape(spec.data));
    if (!settings.empty()) directive("input ", name, settings);
  }
  if (c.deterministic) directive("deterministic");
  if (c.max_launches) directive("launches ", *c.max_launches);
  if (c.expect_fault) directive("expect fault");
  if (!c.abi_check.empty()) directive("abi ", c.abi_check);
  return out;
}

std::vector<absl::string_view> FeaturesOf(const Graph& graph) {
  std::vector<absl::string_view> features;
  const auto note = [&](bool used, absl::string_view feature) {
    if (used && !absl::c_linear_search(features, feature)) features.push_back(feature);
  };
  for (int id = 0; id < graph.size(); ++id) {
    const Node& node = graph.node(id);
    note(node.dtype == DType::kF64, "f64");
    // Where a device has no sort, that is done by scatters.
    note(node.kind == NodeKind::kScatter || node.kind == NodeKind::kArgSort, "scatter");
    note(node.kind == NodeKind::kScan, "scan");
    note(node.kind == NodeKind::kPointwise && node.op == Op::kPhilox, "philox");
  }
  return features;
}

}  // namespace crossfuse::conformance
