#include "graph/text/reader.h"

#include <limits>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "crossfuse/device_api/status.h"

namespace crossfuse::text {
namespace {

constexpr int kMaxDepth = 100;
// Products of sums are multiplied out, so a short text could otherwise ask for a huge expression.
constexpr int64_t kMaxAtoms = 512;
constexpr int64_t kMaxProductAtoms = 8 * kMaxAtoms;

int64_t CountAtoms(const Expr& e) {
  if (e.is_constant() || e.kind() == Expr::Kind::kVar) return 1;
  if (e.kind() != Expr::Kind::kSum) return 1 + CountAtoms(e.lhs()) + CountAtoms(e.rhs());
  int64_t count = 0;
  for (const Term& term : e.terms()) {
    for (const Expr& factor : term.factors) count += CountAtoms(factor);
  }
  return count;
}

std::string Describe(const Token& token) {
  switch (token.kind) {
    case TokenKind::kEndOfLine: return "the end of the line";
    case TokenKind::kEndOfText: return "the end of the text";
    case TokenKind::kUnclosedString: return "a string with no closing quote";
    case TokenKind::kStrayByte:
      return absl::StrCat("the byte 0x", absl::BytesToHexString(token.text));
    default: return absl::StrCat("'", absl::CHexEscape(token.text.substr(0, 40)), "'");
  }
}

}  // namespace

Reader::Nesting::Nesting(Reader& reader) : reader_(reader) {
  if (++reader.depth_ > kMaxDepth) {
    reader.Fail(reader.token_, absl::StrCat("nested more than ", kMaxDepth, " deep"));
  }
}

void Reader::Fail(const Token& where, absl::string_view problem) {
  if (!ok()) return;
  status_ = Invalid(where.line, ":", where.column, ": ", problem);
  lexer_ = Lexer("");
  token_ = Token();
}

void Reader::FailExpecting(absl::string_view what) {
  Fail(token_, absl::StrCat("expected ", what, ", found ", Describe(token_)));
}

Token Reader::Take() { return std::exchange(token_, lexer_.Next()); }

bool Reader::Accept(absl::string_view text) {
  if (token_.text != text) return false;
  Take();
  return true;
}

void Reader::Expect(absl::string_view text) {
  if (!Accept(text)) FailExpecting(absl::StrCat("'", text, "'"));
}

absl::string_view Reader::Word(absl::string_view what) {
  if (token_.kind != TokenKind::kWord) FailExpecting(what);
  return Take().text;
}

std::string Reader::String() {
  std::string value, problem;
  if (token_.kind != TokenKind::kString) {
    FailExpecting("a string");
  } else if (!absl::CUnescape(token_.text.substr(1, token_.text.size() - 2), &value, &problem)) {
    Fail(token_, absl::StrCat("bad string: ", problem));
  }
  Take();
  return value;
}

int64_t Reader::Integer() {
  const bool negative = Accept("-");
  int64_t value = 0;
  if (token_.kind != TokenKind::kNumber ||
      !absl::SimpleAtoi(absl::StrCat(negative ? "-" : "", token_.text), &value)) {
    FailExpecting("a 64-bit integer");
    return 0;
  }
  Take();
  return value;
}

int Reader::SmallInteger() {
  const Token where = token_;
  const int64_t value = Integer();
  if (value == static_cast<int>(value)) return static_cast<int>(value);
  Fail(where, absl::StrCat(value, " is out of range"));
  return 0;
}

DType Reader::Type() {
  const std::optional<DType> dtype = ParseDType(token_.text);
  if (!dtype) FailExpecting("a type such as f32");
  Take();
  return dtype.value_or(DType::kF32);
}

void Reader::DefineSymbol(const Token& name, const Expr& expr) { symbols_[name.text] = expr; }

Expr Reader::Bounded(const Token& where, Expr expr) {
  if (CountAtoms(expr) <= kMaxAtoms) return expr;
  Fail(where, "this size is too complex");
  return 0;
}

Expr Reader::Size() {
  Expr sum = Product();
  while (token_.text == "+" || token_.text == "-") {
    const Token op = Take();
    const Expr term = Product();
    sum = Bounded(op, op.text == "+" ? sum + term : sum - term);
  }
  return sum;
}

Expr Reader::Product() {
  Expr left = Factor();
  while (token_.text == "*" || token_.text == "//" || token_.text == "%") {
    const Token op = Take();
    const Expr right = Factor();
    int64_t product = 0;
    if (op.text != "*") {
      left = Bounded(op, op.text == "%" ? Mod(left, right) : FloorDiv(left, right));
    } else if (CountAtoms(left) * CountAtoms(right) > kMaxProductAtoms) {
      Fail(op, "this size is too complex");
    } else if (__builtin_mul_overflow(left.constant(), right.constant(), &product)) {
      Fail(op, "this size does not fit in 64 bits");
    } else {
      left = Bounded(op, left * right);
    }
  }
  return left;
}

Expr Reader::Factor() {
  const Nesting nesting(*this);
  if (token_.kind == TokenKind::kNumber ||
      (token_.text == "-" && Following().kind == TokenKind::kNumber)) {
    return Integer();
  }
  if (Accept("-")) return -Factor();
  if (Accept("(")) {
    Expr inner = Size();
    Expect(")");
    return inner;
  }
  const Token name = token_;
  Word("a size");
  if ((name.text == "min" || name.text == "max") && Accept("(")) {
    const Expr a = Size();
    Expect(",");
    const Expr b = Size();
    Expect(")");
    return Bounded(name, name.text == "min" ? Min(a, b) : Max(a, b));
  }
  if (const auto found = symbols_.find(name.text); found != symbols_.end()) return found->second;
  Fail(name, absl::StrCat("there is no symbol called '", name.text, "'"));
  return 0;
}

}  // namespace crossfuse::text
