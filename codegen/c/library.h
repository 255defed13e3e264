// The definitions of the functions that one dialect's code can call: its own, and portable ones.
#pragma once

#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "c/ir.h"

namespace crossfuse::c {

class Library {
 public:
  struct Entry {
    std::string text;               // The whole definition, or the body of `function`.
    std::vector<std::string> uses;  // The names of those that must come before it.
    std::optional<Function> function;
  };

  // C's math functions end with `f32_suffix` for f32: "f" in CUDA, and nothing in OpenCL C.
  explicit Library(std::string f32_suffix = "") : f32_suffix_(std::move(f32_suffix)) {}

  // Both return false, and keep the first, if the name is already defined.
  bool Define(const Definition& definition);
  bool DefineText(std::string name, Entry entry);

  // The dialect's own definition, or else the portable one, or null.
  const Entry* Find(absl::string_view name) const;
  bool Has(const Function& function) const { return Find(function.name()) != nullptr; }
  // The name of a math function in C's own library.
  std::string StandardName(Op op, Type type) const;

  // Defines a dialect's whole table. The error names the first row that is repeated, has a type
  // that its function lacks or uses something undefined, or a required intrinsic that has no row.
  absl::Status DefineAll(absl::Span<const Definition> table);

 private:
  std::string f32_suffix_;
  absl::flat_hash_map<std::string, Entry> entries_;
};

// The functions that are written once, in plain C, for every dialect.
std::vector<Definition> PortableDefinitions();

}  // namespace crossfuse::c
