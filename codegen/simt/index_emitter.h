// Index arithmetic. It is unsigned, so that a thread beyond the grid computes a harmless index, and
// it divides by a run-time size with a multiplication.
#pragma once

#include <string>
#include <utility>

#include "absl/functional/function_ref.h"
#include "simt/code.h"

namespace crossfuse::simt {

class IndexEmitter {
 public:
  IndexEmitter(Code& code, Resources& resources, bool wide)
      : code_(code), resources_(resources), wide_(wide) {}

  absl::string_view type() const { return wide_ ? "u64" : "u32"; }
  std::string Signed(const std::string& value) const {
    return absl::StrCat(wide_ ? "(i64)" : "(i32)", value);
  }

  template <typename... Parts>
  std::string Let(const Parts&... parts) {
    return code_.Let(type(), parts...);
  }

  // A value made of symbols.
  std::string Uniform(const Expr& value) { return resources_.Value(value, wide_); }
  // The condition value < count, where values below `covered` occur.
  std::string Below(const std::string& value, const Expr& count, const Expr& covered) {
    if (count.is_constant() && count == covered) return "";
    return code_.Let("bool", value, " < ", Uniform(count));
  }
  // `name_of` is asked for axes and values.
  std::string Emit(const Expr& e, absl::FunctionRef<std::string(Var)> name_of);
  // The quotient and remainder of a value that is not negative, by one made of symbols.
  std::pair<std::string, std::string> DivMod(const std::string& value, const Expr& divisor);

 private:
  std::string Quotient(const std::string& value, const Expr& divisor);
  std::string EmitDivision(const Expr& e, absl::FunctionRef<std::string(Var)> name_of);

  Code& code_;
  Resources& resources_;
  bool wide_;
};

}  // namespace crossfuse::simt
