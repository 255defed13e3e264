#include "crossfuse/section/variant_key.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "crossfuse/device_api/status.h"

namespace crossfuse {
namespace {

// What follows a field's name. A flag that is set is only its name.
std::string Print(const bool* flag) { return *flag ? "" : "=0"; }
std::string Print(const std::vector<int>* list) { return "=" + absl::StrJoin(*list, ","); }
std::string Print(const auto* number) { return absl::StrCat("=", *number); }

bool Parse(absl::string_view text, auto* number, FieldRange range) {
  return absl::SimpleAtoi(text, number) && std::cmp_greater_equal(*number, range.min) &&
         std::cmp_less_equal(*number, range.max) &&
         (!range.powers_of_two || std::has_single_bit<uint64_t>(*number));
}
bool Parse(absl::string_view text, bool* flag, FieldRange) {
  return absl::SimpleAtob(text.empty() ? "1" : text, flag);
}
bool Parse(absl::string_view text, std::vector<int>* list, FieldRange range) {
  list->clear();
  for (absl::string_view item : absl::StrSplit(text, ',', absl::SkipEmpty())) {
    if (!Parse(item, &list->emplace_back(), range)) return false;
  }
  return true;
}

std::vector<std::string> Words(FieldList fields) {
  std::vector<std::string> words;
  fields({[&](absl::string_view name, Field field, FieldRange) {
    words.push_back(
        absl::StrCat(name, std::visit([](auto* value) { return Print(value); }, field)));
  }});
  return words;
}

}  // namespace

void KeyWriter::WriteEntry(absl::string_view name, FieldList fields, FieldList defaults) {
  absl::StrAppend(&key_, key_.empty() ? "" : "; ", name);
  const std::vector<std::string> omitted = Words(defaults);
  for (const std::string& word : Words(fields)) {
    if (std::ranges::count(omitted, word) == 0) absl::StrAppend(&key_, " ", word);
  }
}

KeyReader::KeyReader(absl::string_view key)
    : key_(key), entries_(absl::StrSplit(key, "; ", absl::SkipEmpty())) {}

bool KeyReader::ReadEntry(absl::string_view name, FieldList fields) {
  if (next_ == entries_.size()) return false;
  const std::vector<absl::string_view> words = absl::StrSplit(entries_[next_], ' ');
  if (words[0] != name) return false;
  for (size_t i = 1; i < words.size(); ++i) {
    const std::pair<absl::string_view, absl::string_view> word =
        absl::StrSplit(words[i], absl::MaxSplits('=', 1));
    bool parsed = false;
    fields({[&](absl::string_view field_name, Field field, FieldRange range) {
      if (field_name != word.first) return;
      parsed = std::visit([&](auto* value) { return Parse(word.second, value, range); }, field);
    }});
    if (!parsed) return false;
  }
  ++next_;
  return true;
}

absl::Status KeyReader::Finish(bool valid) const {
  if (valid && next_ == entries_.size()) return absl::OkStatus();
  return Invalid("\"", key_, "\" is not a variant of this kernel");
}

}  // namespace crossfuse
