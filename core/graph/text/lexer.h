// Splits the text form into tokens.
#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/strings/string_view.h"

namespace crossfuse::text {

inline constexpr int kVersion = 1;

enum class TokenKind : uint8_t {
  kWord,
  kNumber,  // Without a sign.
  kString,  // With its quotes and escapes.
  kPunctuation,
  kEndOfLine,  // Lines do not end inside brackets.
  kEndOfText,
  kUnclosedString,
  kStrayByte,
};

struct Token {
  TokenKind kind = TokenKind::kEndOfText;
  absl::string_view text;
  int line = 1;
  int column = 1;
};

// Cheap to copy, which is how the parser looks ahead.
class Lexer {
 public:
  explicit Lexer(absl::string_view text);
  Token Next();

 private:
  char At(size_t position) const { return position < text_.size() ? text_[position] : '\0'; }
  bool AtEndOfLine() const;
  void SkipBlanks();
  void StartLine();
  TokenKind Scan();

  absl::string_view text_;
  size_t position_ = 0;
  size_t line_start_ = 0;
  int line_ = 1;
  int open_brackets_ = 0;
};

bool IsWord(absl::string_view text);
// Words that cannot name a value, because they are literals.
bool IsLiteralWord(absl::string_view text);

}  // namespace crossfuse::text
