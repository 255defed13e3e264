// Schedules as text. A variant key is a list of entries, each a name and the fields of one struct
// that differ from their defaults:
//
//   struct RowSchedule {
//     static constexpr absl::string_view kName = "rows";
//     int lanes = 1;
//     bool peel = false;
//     void VisitFields(FieldVisitor visit) {
//       visit("lanes", &lanes, PowersOfTwo(1, 16));
//       visit("peel", &peel);
//     }
//   };
//
//   rows lanes=4 peel; rows lanes=2
//
// Reading checks the form and each field's range. Whether the values suit the kernel and each other
// is for the scheduler to check.
#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace crossfuse {

// What a number, or each number of a list, may be.
struct FieldRange {
  int64_t min = INT64_MIN, max = INT64_MAX;
  bool powers_of_two = false;
};
constexpr FieldRange PowersOfTwo(int64_t min, int64_t max) { return {min, max, true}; }

using Field = std::variant<bool*, int*, int64_t*, uint64_t*, std::vector<int>*>;

struct FieldVisitor {
  void operator()(absl::string_view name, Field field, FieldRange range = {}) const {
    visit(name, field, range);
  }
  absl::FunctionRef<void(absl::string_view, Field, FieldRange)> visit;
};
using FieldList = absl::FunctionRef<void(FieldVisitor)>;

class KeyWriter {
 public:
  template <typename S>
  void Write(S entry, absl::string_view name = S::kName) {
    WriteEntry(
        name, [&](FieldVisitor visit) { entry.VisitFields(visit); },
        [](FieldVisitor visit) { S().VisitFields(visit); });
  }
  template <typename... S>
  void Write(const std::variant<S...>& entry) {
    std::visit([&](const auto& alternative) { Write(alternative); }, entry);
  }

  const std::string& key() const { return key_; }

 private:
  void WriteEntry(absl::string_view name, FieldList fields, FieldList defaults);

  std::string key_;
};

class KeyReader {
 public:
  explicit KeyReader(absl::string_view key);  // The text must outlive the reader.

  // Takes the next entry if it has this name and is well formed. Otherwise changes nothing.
  template <typename S>
  bool Read(S& entry, absl::string_view name = S::kName) {
    S read;
    if (!ReadEntry(name, [&](FieldVisitor visit) { read.VisitFields(visit); })) return false;
    entry = std::move(read);
    return true;
  }
  template <typename... S>
  bool Read(std::variant<S...>& entry) {
    const auto read_as = [&](auto alternative) {
      if (!Read(alternative)) return false;
      entry = std::move(alternative);
      return true;
    };
    return (read_as(S()) || ...);
  }

  // Refuses the key unless the caller found it `valid` and has taken every entry.
  absl::Status Finish(bool valid) const;

 private:
  bool ReadEntry(absl::string_view name, FieldList fields);

  absl::string_view key_;
  std::vector<absl::string_view> entries_;
  size_t next_ = 0;
};

}  // namespace crossfuse
