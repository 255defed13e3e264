// Writes the C IR as text, and refuses what is ill-typed or calls a function with no definition.
//
// The text assumes a preamble with the types that it uses, out of i8 to i64, u8 to u64, f32, f64,
// u32x2 and u32x4 (whose lanes are x, y, z and w); and with these macros:
//
//   XF_FUNCTION           what precedes an inline device function
//   XF_GLOBAL, XF_SHARED  the address spaces of pointers
//   XF_RESTRICT           marks a pointer that has no alias
//   XF_NO_UNROLL          what precedes a loop that should stay as it is
#pragma once

#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "c/code.h"
#include "c/library.h"

namespace crossfuse::c {

std::string ToString(Type type);

struct EntryPoint {
  std::string prefix;  // The dialect's text before the name, which has the result's type.
  std::string name;
  std::vector<Value> parameters;          // Names. A pointer to global memory has no alias.
  std::vector<std::string> declarations;  // The dialect's, such as of arrays in shared memory.
  Block body;
};

class Printer {
 public:
  explicit Printer(const Library& library) : library_(library) {}

  void Add(const EntryPoint& entry_point);
  // Includes a definition of the library even if nothing calls it.
  void Require(const std::string& name);
  // The functions that are needed, each before its callers, and then the entry points.
  absl::StatusOr<std::string> Finish() const;

 private:
  void Print(const Block& block, int depth);
  void Print(const Statement& statement, int depth);
  void Print(const Value& value);
  void PrintOperand(const Value& value, bool bare = false);
  void PrintCall(const Value& call);
  void PrintConstant(const Value& constant);
  template <typename... Parts>
  void Write(const Parts&... parts);
  // Refuses what has been written since `start`, unless it is `well_typed`.
  void Check(bool well_typed, size_t start) {
    if (!well_typed) Refuse(start);
  }
  void Refuse(size_t start);

  const Library& library_;
  absl::flat_hash_set<std::string> required_;
  std::string definitions_, text_;
  absl::Status status_;
};

}  // namespace crossfuse::c
