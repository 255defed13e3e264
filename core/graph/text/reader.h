// A cursor over tokens that reads the text form's small pieces: words, integers, types and sizes.
//
// The first error is kept, and from then on the text appears to have ended, so that every loop
// stops and callers need check only once.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "crossfuse/device_api/dtype.h"
#include "crossfuse/device_api/expr.h"
#include "graph/text/lexer.h"

namespace crossfuse::text {

class Reader {
 public:
  explicit Reader(absl::string_view text) : lexer_(text), token_(lexer_.Next()) {}

  const absl::Status& status() const { return status_; }
  bool ok() const { return status_.ok(); }
  void Fail(const Token& where, absl::string_view problem);
  void FailExpecting(absl::string_view what);

  const Token& token() const { return token_; }
  Token Following() const { return Lexer(lexer_).Next(); }
  Token Take();
  bool Accept(absl::string_view text);
  void Expect(absl::string_view text);

  absl::string_view Word(absl::string_view what);
  std::string String();
  int64_t Integer();
  int SmallInteger();
  DType Type();
  Expr Size();

  // Reads "[item, item]".
  template <typename Read>
  auto List(Read read) {
    std::vector<decltype(read())> items;
    Expect("[");
    while (ok() && token_.text != "]") {
      items.push_back(read());
      if (!Accept(",")) break;
    }
    Expect("]");
    return items;
  }

  void DefineSymbol(const Token& name, const Expr& expr);

  // Counts one level of nesting while it lives, so that no text can exhaust the stack.
  class Nesting {
   public:
    explicit Nesting(Reader& reader);
    ~Nesting() { --reader_.depth_; }

   private:
    Reader& reader_;
  };

 private:
  Expr Product();
  Expr Factor();
  Expr Bounded(const Token& where, Expr expr);

  Lexer lexer_;
  Token token_;
  absl::Status status_;
  int depth_ = 0;
  absl::flat_hash_map<absl::string_view, Expr> symbols_;
};

}  // namespace crossfuse::text
