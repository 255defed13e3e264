#include <charconv>
#include <cstdint>

#include "absl/strings/charconv.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/text.h"

namespace crossfuse {
namespace {

template <typename T>
bool ReadInteger(absl::string_view text, T& value, int base) {
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value, base);
  return error == std::errc() && end == text.end();
}

template <typename T>
absl::StatusOr<Literal> ReadFloat(DType dtype, absl::string_view text) {
  T value = 0;
  const auto [end, error] = absl::from_chars(text.begin(), text.end(), value);
  if (end != text.end() || error == std::errc::invalid_argument) {
    return Invalid("'", text, "' is not a number");
  }
  if (error != std::errc() && (value > 1 || value < -1)) {
    return Invalid(text, " is too large for ", Name(dtype), "; write inf for infinity");
  }
  return Literal::FromDouble(dtype, value);
}

}  // namespace

absl::StatusOr<Literal> ParseLiteral(DType dtype, absl::string_view text) {
  if (dtype == DType::kBool) {
    if (text == "true" || text == "1") return Literal{dtype, 1};
    if (text == "false" || text == "0") return Literal{dtype, 0};
    return Invalid("a bool is true or false, not '", text, "'");
  }
  if (absl::StartsWith(text, "0x")) {
    uint64_t bits = 0;
    if (!ReadInteger(text.substr(2), bits, 16) || (bits >> (BitWidth(dtype) - 1)) > 1) {
      return Invalid("'", text, "' is not a pattern of ", BitWidth(dtype), " bits");
    }
    return Literal{dtype, bits};
  }
  if (absl::StartsWith(text, "-0x")) return Invalid("a pattern of bits has no sign: ", text);
  if (dtype == DType::kF64) return ReadFloat<double>(dtype, text);
  if (IsFloat(dtype)) return ReadFloat<float>(dtype, text);
  int64_t value = 0;
  if (!ReadInteger(text, value, 10) || Literal::FromInt(dtype, value).AsInt() != value) {
    return Invalid("'", text, "' is not an integer that fits in ", Name(dtype));
  }
  return Literal::FromInt(dtype, value);
}

std::string PrintLiteral(Literal literal) {
  std::string text = literal.ToString();
  const absl::StatusOr<Literal> back = ParseLiteral(literal.dtype, text);
  return back.ok() && *back == literal ? text : absl::StrCat("0x", absl::Hex(literal.bits));
}

}  // namespace crossfuse
