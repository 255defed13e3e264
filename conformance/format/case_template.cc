#include "format/case_template.h"

#include <algorithm>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/functional/function_ref.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "crossfuse/device_api/dtype.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/lines.h"

namespace crossfuse::conformance {
namespace {

using absl::StrAppend;

constexpr size_t kMaxWords = 1 << 16;       // Of a directive.
constexpr size_t kMaxParameters = 256;      // Of a case.
constexpr size_t kMaxCombinations = 20000;  // Of a case.
constexpr size_t kMaxCases = 100000;
// Of all the cases, written out. A statement takes many times its length in memory; data does not.
constexpr int kMaxMebibytes = 256, kMaxStatementMebibytes = 64;

constexpr absl::string_view kDirectives[] = {"about", "abi",  "case",  "deterministic", "expect",
                                             "for",   "full", "input", "launches",      "let",
                                             "quick", "seed", "source"};

// Where the line's comment starts, or else its length. A '#' in a string starts none.
size_t CommentStart(absl::string_view line) {
  bool in_string = false;
  for (size_t i = 0; i < line.size(); ++i) {
    if (line[i] == '#' && !in_string) return i;
    in_string ^= line[i] == '"';
    i += in_string && line[i] == '\\';
  }
  return line.size();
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

size_t CountParts(absl::string_view word) { return absl::c_count(word, '/') + 1; }

// Passes on the text piece by piece, with the value of each $NAME that has one.
void Substitute(absl::string_view text, const CaseTemplate::Binding& binding,
                absl::FunctionRef<void(absl::string_view)> append) {
  for (size_t dollar = 0; !binding.empty() && (dollar = text.find('$')) != text.npos;) {
    size_t end = dollar + 1;
    while (end < text.size() && (absl::ascii_isalnum(text[end]) || text[end] == '_')) ++end;
    const auto found = binding.find(text.substr(dollar + 1, end - dollar - 1));
    append(text.substr(0, found == binding.end() ? end : dollar));
    if (found != binding.end()) append(found->second);
    text.remove_prefix(end);
  }
  append(text);
}

}  // namespace

absl::StatusOr<Words> DirectiveOf(absl::string_view line) {
  const size_t start = CommentStart(line);
  absl::string_view comment = absl::StripTrailingAsciiWhitespace(line.substr(start));
  Words words;
  if (!absl::ConsumePrefix(&comment, "#!")) return words;
  const bool follows_statement = !absl::StripAsciiWhitespace(line.substr(0, start)).empty();
  for (const absl::string_view word : SplitWords(comment)) {
    if (words.empty() && follows_statement && !absl::c_linear_search(kDirectives, word)) break;
    if (!words.empty() && words[0] != "about" && words[0] != "source") {
      if (word == "#") break;
      if (absl::StartsWith(word, "#!")) return Invalid("a line may have only one directive");
    }
    if (words.size() == kMaxWords)
      return Invalid("a directive has more than ", kMaxWords, " words");
    words.push_back(word);
  }
  return words;
}

absl::Status AtLine(int number, const absl::Status& status) {
  return status.ok() ? status : WithContext(status, absl::StrCat(number, ":1"));
}

absl::StatusOr<std::vector<CaseTemplate>> CaseTemplate::Split(absl::string_view text) {
  const absl::Status too_many = Invalid("the file has more than ", kMaxCases, " cases");
  std::vector<CaseTemplate> parts(1);
  parts[0].own_ = text;
  for (Lines lines(text); lines.Next();) {
    if (lines.line().find("#!") == text.npos) continue;
    const absl::StatusOr<Words> words = DirectiveOf(lines.line());
    XF_RETURN_IF_ERROR(AtLine(lines.number(), words.status()));
    if (words->empty() || words->front() != "case") continue;
    if (words->size() != 2) return AtLine(lines.number(), Invalid("'case' takes one name"));
    if (parts.size() > kMaxCases) return AtLine(lines.number(), too_many);
    // A statement before it on its line belongs to what came before.
    absl::string_view& before = parts.back().own_;
    before = before.substr(0, lines.line().data() + CommentStart(lines.line()) - before.data());
    CaseTemplate& part = parts.emplace_back();
    part.name_ = words->back();
    part.shared_ = parts[0].own_;
    part.own_ = lines.rest();
    part.own_line_ = lines.number() + 1;
  }
  if (parts.size() > 1) parts.erase(parts.begin());

  size_t cases = 0;
  Size total;
  for (CaseTemplate& part : parts) {
    XF_ASSIGN_OR_RETURN(const Size size, part.Measure());
    const int line = std::max(part.own_line_ - 1, 1);
    if ((cases += part.count_) > kMaxCases) return AtLine(line, too_many);
    if ((total.bytes += size.bytes) > (kMaxMebibytes << 20) ||
        (total.statement_bytes += size.statement_bytes) > (kMaxStatementMebibytes << 20)) {
      return AtLine(line, Invalid("written out, the cases would take more than ", kMaxMebibytes,
                                  " MiB, or their statements more than ", kMaxStatementMebibytes));
    }
  }
  return parts;
}

absl::Status CaseTemplate::AddLoop(const Words& words) {
  if (words.size() < 4 || words[2] != "in") return Invalid("expected 'for NAME in VALUE...'");
  size_t parameters = CountParts(words[1]);
  for (const Loop& loop : loops_) parameters += loop.names.size();
  if (parameters > kMaxParameters) return Invalid("more than ", kMaxParameters, " parameters");
  Loop loop{absl::StrSplit(words[1], '/'), ExpandGroups(absl::MakeSpan(words).subspan(3))};
  if ((count_ *= loop.values.size()) > kMaxCombinations) {
    return Invalid("more than ", kMaxCombinations, " combinations");
  }
  for (const absl::string_view value : loop.values) {
    if (CountParts(value) != loop.names.size()) {
      return Invalid("'", value.substr(0, 80), "' does not match '", words[1], "'");
    }
  }
  loops_.push_back(std::move(loop));
  return absl::OkStatus();
}

// Reads the loops, and bounds the size of all the combinations by that of the longest values.
absl::StatusOr<CaseTemplate::Size> CaseTemplate::Measure() {
  const Lines parts[] = {Lines(shared_), Lines(own_, own_line_)};
  for (Lines lines : parts) {
    while (lines.Next()) {
      if (lines.line().find("#!") == own_.npos) continue;
      XF_ASSIGN_OR_RETURN(const Words words, DirectiveOf(lines.line()));
      if (!words.empty() && words[0] == "for") {
        XF_RETURN_IF_ERROR(AtLine(lines.number(), AddLoop(words)));
      }
    }
  }
  Binding longest;
  for (const auto& [names, values] : loops_) {
    for (const absl::string_view value : values) {
      auto name = names.begin();
      for (const absl::string_view part : absl::StrSplit(value, '/')) {
        absl::string_view& known = longest[*name++];
        if (part.size() > known.size()) known = part;
      }
    }
  }
  const auto length = [&](absl::string_view text) {
    double bytes = 0;
    Substitute(text, longest, [&](absl::string_view piece) { bytes += piece.size(); });
    return bytes;
  };
  Size size;
  for (const auto& [name, value] : longest) size.bytes += name.size() + value.size();
  for (Lines lines : parts) {
    while (lines.Next()) {
      const absl::string_view statement = lines.line().substr(0, CommentStart(lines.line()));
      const double bytes = length(statement);
      size.statement_bytes += bytes;
      size.bytes += bytes + 1;
      if (statement.size() == lines.line().size()) continue;
      XF_ASSIGN_OR_RETURN(const Words words, DirectiveOf(lines.line()));
      size.bytes += length(lines.line().substr(statement.size()));
      if (words.size() < 3 || words[0] != "input") continue;
      // Each further input that it names gets a copy of the settings.
      double others = 0;
      Substitute(words[1], longest, [&](auto piece) { others += absl::c_count(piece, ','); });
      for (size_t i = 2; i < words.size(); ++i) size.bytes += length(words[i]) * others;
    }
  }
  const auto count = static_cast<double>(count_);
  return Size{size.bytes * count, size.statement_bytes * count};
}

std::vector<std::pair<absl::string_view, absl::string_view>> CaseTemplate::Pairs(
    size_t combination) const {
  std::vector<std::pair<absl::string_view, absl::string_view>> pairs;
  size_t period = count_;
  for (const auto& [names, values] : loops_) {
    period /= values.size();
    auto name = names.begin();
    for (const absl::string_view part :
         absl::StrSplit(values[combination / period % values.size()], '/')) {
      pairs.emplace_back(*name++, part);
    }
  }
  return pairs;
}

CaseTemplate::Binding CaseTemplate::Bind(size_t combination) const {
  const auto pairs = Pairs(combination);
  return {pairs.begin(), pairs.end()};
}

std::string CaseTemplate::NameSuffix(size_t combination) const {
  std::string suffix = name_.empty() ? "" : absl::StrCat("/", name_);
  for (const auto& [name, value] : Pairs(combination)) StrAppend(&suffix, ":", name, "=", value);
  return suffix;
}

std::string CaseTemplate::Text(const Binding& binding, bool as_in_file) const {
  std::string text;
  int number = 1;
  for (Lines lines : {Lines(shared_), Lines(own_, own_line_)}) {
    while (lines.Next()) {
      const int skipped = lines.number() - std::exchange(number, lines.number());
      text.append(as_in_file ? skipped : std::min(skipped, 1), '\n');
      Substitute(lines.line(), binding, [&](absl::string_view piece) { StrAppend(&text, piece); });
    }
  }
  return text;
}

}  // namespace crossfuse::conformance
