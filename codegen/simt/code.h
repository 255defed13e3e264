// The text of a block of generated statements, and the state that a whole program shares.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "crossfuse/codegen/simt/program.h"

namespace crossfuse::simt {

// A name for each lane of a vector, or one name if all lanes are equal.
using Lanes = std::vector<std::string>;
inline const std::string& At(const Lanes& lanes, int lane) {
  return lanes[lanes.size() == 1 ? 0 : lane];
}

// Conditions are C expressions, and the empty one always holds.
std::string Both(const std::string& a, const std::string& b);
std::string Choose(const std::string& condition, const std::string& yes, const std::string& no);

// "function(a, b)"
template <typename First, typename... Rest>
std::string Call(absl::string_view function, const First& first, const Rest&... rest) {
  std::string text = absl::StrCat(function, "(", first);
  (absl::StrAppend(&text, ", ", rest), ...);
  return text + ")";
}

class Code {
 public:
  Code() : scopes_(1) {}

  template <typename... Parts>
  void Line(const Parts&... parts) {
    Append(absl::StrCat(parts...));
  }
  // A statement that runs only where `condition` holds.
  void When(const std::string& condition, const std::string& statement);

  // Starts a nested block, such as "if (x)". Its names end with it.
  void Open(const std::string& header);
  void OpenIf(const std::string& condition);
  void OpenLoop(const std::string& header);
  void Close();
  bool in_loop() const;

  // Names an expression of constants. An expression that has a name in scope is not repeated.
  template <typename... Parts>
  std::string Let(absl::string_view type, const Parts&... parts) {
    return Intern(type, absl::StrCat(parts...));
  }
  // Names the present value of an expression that reads memory, a variable or another thread.
  std::string Read(absl::string_view type, const std::string& expression);
  // Declares a variable. Use it through Read.
  std::string Variable(absl::string_view type, const std::string& initial);
  std::string NewName();

  // A table whose entries end with the block that they were made in.
  const Lanes* Find(const std::string& key) const;
  const Lanes& Remember(const std::string& key, Lanes lanes);

  // A pointer into the block's shared memory, which everything in one Code takes turns to use.
  std::string Shared(absl::string_view type, int64_t offset, int64_t bytes);
  int64_t shared_bytes() const { return shared_bytes_; }

  const std::string& text() const { return text_; }

 private:
  struct Scope {
    bool loop = false;
    std::map<std::string, Lanes> table;
  };

  void Append(const std::string& line);
  std::string Intern(absl::string_view type, const std::string& expression);

  std::string text_;
  std::vector<Scope> scopes_;
  int names_ = 0;
  int64_t shared_bytes_ = 0;
};

// The parameters and the workspace that the parts of a program ask for as they are written.
class Resources {
 public:
  // A literal, or the name of a parameter, that holds a value made of symbols.
  std::string Value(const Expr& value, bool wide);
  std::string Parameter(const Uniform& uniform);
  // An expression for a pointer to fresh workspace.
  std::string Allocate(absl::string_view type, int element_bytes, const Expr& count);

  // Notes a check that threads keep track of, with an expression for its size.
  void AddCheck(uint32_t code, const std::string& size) { checks_[code] = size; }

  const std::map<uint32_t, std::string>& checks() const { return checks_; }
  const std::vector<Uniform>& uniforms() const { return uniforms_; }
  const Expr& workspace_bytes() const { return workspace_bytes_; }

 private:
  std::vector<Uniform> uniforms_;
  Expr workspace_bytes_;
  std::map<uint32_t, std::string> checks_;
};

}  // namespace crossfuse::simt
