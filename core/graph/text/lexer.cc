#include "graph/text/lexer.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "crossfuse/internal/lines.h"

namespace crossfuse::text {
namespace {

bool IsWordPart(char c) { return absl::ascii_isalnum(c) || c == '_'; }

}  // namespace

bool IsWord(absl::string_view text) {
  return !text.empty() && !absl::ascii_isdigit(text[0]) &&
         std::all_of(text.begin(), text.end(), IsWordPart);
}

bool IsLiteralWord(absl::string_view text) {
  return text == "true" || text == "false" || text == "inf" || text == "nan";
}

Lexer::Lexer(absl::string_view text) : text_(absl::StripPrefix(text, kByteOrderMark)) {}

void Lexer::StartLine() {
  ++line_;
  line_start_ = position_ += LineBreakLength(text_.substr(position_));
}

bool Lexer::AtEndOfLine() const {
  return position_ == text_.size() || LineBreakLength(text_.substr(position_)) > 0;
}

void Lexer::SkipBlanks() {
  while (position_ < text_.size()) {
    const char c = text_[position_];
    if (AtEndOfLine()) {
      if (open_brackets_ <= 0) return;
      StartLine();
    } else if (c == ' ' || c == '\t') {
      ++position_;
    } else if (c == '#') {
      while (!AtEndOfLine()) ++position_;
    } else {
      return;
    }
  }
}

TokenKind Lexer::Scan() {
  const char first = text_[position_++];
  if (absl::ascii_isdigit(first) || (first == '.' && absl::ascii_isdigit(At(position_)))) {
    for (;; ++position_) {
      const char c = At(position_);
      const bool after_e = absl::ascii_tolower(text_[position_ - 1]) == 'e';
      if (!IsWordPart(c) && c != '.' && !(after_e && (c == '-' || c == '+'))) break;
    }
    return TokenKind::kNumber;
  }
  if (IsWordPart(first)) {
    while (IsWordPart(At(position_))) ++position_;
    return TokenKind::kWord;
  }
  if (first == '"') {
    while (!AtEndOfLine()) {
      const char c = text_[position_++];
      if (c == '"') return TokenKind::kString;
      if (c == '\\' && (At(position_) == '"' || At(position_) == '\\')) ++position_;
    }
    return TokenKind::kUnclosedString;
  }
  const absl::string_view pair = text_.substr(position_ - 1, 2);
  if (pair == "//" || pair == ">=" || pair == "<=") {
    ++position_;
    return TokenKind::kPunctuation;
  }
  if (first == '(' || first == '[') ++open_brackets_;
  if (first == ')' || first == ']') --open_brackets_;
  return absl::ascii_ispunct(first) ? TokenKind::kPunctuation : TokenKind::kStrayByte;
}

Token Lexer::Next() {
  SkipBlanks();
  const size_t start = position_;
  Token token{.line = line_, .column = static_cast<int>(start - line_start_) + 1};
  if (start == text_.size()) return token;
  if (AtEndOfLine()) {
    token.kind = TokenKind::kEndOfLine;
    StartLine();
    return token;
  }
  token.kind = Scan();
  token.text = text_.substr(start, position_ - start);
  return token;
}

}  // namespace crossfuse::text
