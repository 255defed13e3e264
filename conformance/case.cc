#include "crossfuse/conformance/case.h"

#include <algorithm>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/text.h"
#include "lines.h"

namespace crossfuse::conformance {
namespace {

using absl::StrAppend;
using absl::StrCat;
using Words = std::vector<absl::string_view>;
using Binding = std::vector<std::pair<std::string, std::string>>;

constexpr size_t kMaxExpandedBytes = size_t{256} << 20;
constexpr size_t kMaxExpansions = 20000;

struct Line {
  int number;
  absl::string_view text;
};

struct Section {
  std::string name;
  std::vector<Line> lines;  // Those before the file's first case, and then its own.
};

// The words after "#!", or none if the line is not a directive.
Words Directive(absl::string_view line) {
  line = absl::StripAsciiWhitespace(line);
  if (!absl::ConsumePrefix(&line, "#!")) return {};
  return absl::StrSplit(line, absl::ByAnyChar(" \t"), absl::SkipEmpty());
}

absl::Status AtLine(int number, const absl::Status& status) {
  return WithContext(status, StrCat(number, ":1"));
}

absl::StatusOr<std::vector<Section>> SplitSections(absl::string_view text, absl::string_view name) {
  std::vector<Section> sections = {{.name = std::string(name)}};
  int number = 0;
  for (const absl::string_view line : SplitLines(text)) {
    ++number;
    const Words words = Directive(line);
    if (words.empty() || words[0] != "case") {
      sections.back().lines.push_back({number, line});
    } else if (words.size() != 2) {
      return AtLine(number, Invalid("'case' takes one name"));
    } else if (sections.size() * text.size() > kMaxExpandedBytes) {
      return AtLine(number, Invalid("the file has too many cases"));
    } else {
      sections.push_back({StrCat(name, "/", words[1]), sections[0].lines});
    }
  }
  if (sections.size() > 1) sections.erase(sections.begin());
  return sections;
}

// Replaces a group such as @floats by its members.
Words ExpandGroups(absl::Span<const absl::string_view> words) {
  Words values;
  for (const absl::string_view word : words) {
    const size_t before = values.size();
    for (const DType dtype : kAllDTypes) {
      if (word == "@all" || (word == "@numbers" && dtype != DType::kBool) ||
          (word == "@floats" && IsFloat(dtype)) || (word == "@integers" && IsInteger(dtype))) {
        values.push_back(Name(dtype));
      }
    }
    if (values.size() == before) values.push_back(word);
  }
  return values;
}

absl::StatusOr<std::vector<Binding>> Bindings(const Section& section) {
  std::vector<Binding> bindings = {{}};
  for (const Line& line : section.lines) {
    const Words words = Directive(line.text);
    if (words.empty() || words[0] != "for") continue;
    if (words.size() < 4 || words[2] != "in") {
      return AtLine(line.number, Invalid("expected 'for NAME in VALUE...'"));
    }
    const Words names = absl::StrSplit(words[1], '/');
    const Words values = ExpandGroups(absl::MakeSpan(words).subspan(3));
    if (bindings.size() * values.size() > kMaxExpansions) {
      return AtLine(line.number, Invalid("more than ", kMaxExpansions, " combinations"));
    }
    std::vector<Binding> longer;
    for (const Binding& binding : bindings) {
      for (const absl::string_view value : values) {
        const Words parts = absl::StrSplit(value, '/');
        if (parts.size() != names.size()) {
          return AtLine(line.number, Invalid("'", value, "' does not match '", words[1], "'"));
        }
        longer.push_back(binding);
        for (size_t i = 0; i < names.size(); ++i) longer.back().emplace_back(names[i], parts[i]);
      }
    }
    bindings = std::move(longer);
  }
  return bindings;
}

std::string Substitute(absl::string_view text, const Binding& binding) {
  std::string out;
  while (!text.empty()) {
    const size_t dollar = std::min(text.find('$'), text.size());
    StrAppend(&out, text.substr(0, dollar));
    text.remove_prefix(dollar);
    if (!absl::ConsumePrefix(&text, "$")) break;
    size_t length = 0;
    while (length < text.size() && (absl::ascii_isalnum(text[length]) || text[length] == '_')) {
      ++length;
    }
    const absl::string_view name = text.substr(0, length);
    const auto found = absl::c_find_if(binding, [&](const auto& p) { return p.first == name; });
    StrAppend(&out, found == binding.end() ? StrCat("$", name) : found->second);
    text.remove_prefix(length);
  }
  return out;
}

// Whether every one of the conditions, such as T=f32, holds.
absl::StatusOr<bool> Matches(const Binding& binding, const Words& conditions) {
  bool all = true;
  for (const absl::string_view condition : conditions) {
    const std::pair<std::string, std::string> pair =
        absl::StrSplit(condition, absl::MaxSplits('=', 1));
    const auto found = absl::c_find_if(binding, [&](auto& p) { return p.first == pair.first; });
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
      XF_RETURN_IF_ERROR(ReadCount(item, values.emplace_back()));
    }
  }
  return absl::OkStatus();
}

absl::Status ReadInput(const Words& words, Case& c) {
  if (words.empty()) return Invalid("'input' needs a name");
  for (const absl::string_view name : absl::StrSplit(words[0], ',')) {
    const auto is_named = [&](Value x) { return c.graph.node(x).name == name; };
    if (absl::c_none_of(c.graph.inputs(), is_named) &&
        absl::c_none_of(c.graph.scalars(), is_named)) {
      return Invalid("there is no input or scalar called '", name, "'");
    }
    for (size_t i = 1; i < words.size(); ++i) {
      XF_RETURN_IF_ERROR(ReadSetting(words[i], c.inputs[std::string(name)]));
    }
  }
  return absl::OkStatus();
}

absl::Status ReadDirective(absl::string_view key, const Words& words, const Binding& binding,
                           Case& c) {
  const std::string rest = absl::StrJoin(words, " ");
  if (key == "input") return ReadInput(words, c);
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

absl::StatusOr<Case> Expand(const Section& section, const Binding& binding) {
  // Lines keep their numbers, so that errors point into the file.
  std::string text;
  int number = 1;
  for (const Line& line : section.lines) {
    text.append(line.number - std::exchange(number, line.number), '\n');
    text += Substitute(line.text, binding);
  }
  Case c{.name = section.name, .rounds = {}};
  if (!binding.empty()) {
    StrAppend(&c.name, ":", absl::StrJoin(binding, ":", absl::PairFormatter("=")));
  }
  XF_ASSIGN_OR_RETURN(c.graph, ParseGraph(text));
  for (const Line& line : section.lines) {
    const std::string expanded = Substitute(line.text, binding);
    const Words words = Directive(expanded);
    if (words.empty()) continue;
    XF_RETURN_IF_ERROR(
        AtLine(line.number, ReadDirective(words[0], {words.begin() + 1, words.end()}, binding, c)));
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
  XF_ASSIGN_OR_RETURN(const std::vector<Section> sections, SplitSections(text, name));
  std::vector<Case> cases;
  size_t bytes = 0;
  for (const Section& section : sections) {
    XF_ASSIGN_OR_RETURN(const std::vector<Binding> bindings, Bindings(section));
    for (const Line& line : section.lines) bytes += (line.text.size() + 1) * bindings.size();
    if (bytes > kMaxExpandedBytes) return Invalid("1:1: the file expands to too many cases");
    for (const Binding& binding : bindings) {
      XF_ASSIGN_OR_RETURN(cases.emplace_back(), Expand(section, binding));
    }
  }
  return cases;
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
    note(node.kind == NodeKind::kScatter, "scatter");
    note(node.kind == NodeKind::kScan, "scan");
    note(node.kind == NodeKind::kPointwise && node.op == Op::kPhilox, "philox");
  }
  return features;
}

}  // namespace crossfuse::conformance
