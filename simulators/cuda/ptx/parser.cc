#include <algorithm>
#include <bit>
#include <cctype>
#include <charconv>
#include <string>
#include <utility>

#include "fault.h"
#include "ptx/syntax.h"

namespace crossfuse::cudasim {
namespace {

bool IsDigit(char c) { return c >= '0' && c <= '9'; }
bool IsWordCharacter(char c) {
  return IsDigit(c) || ((c | 32) >= 'a' && (c | 32) <= 'z') || c == '_' || c == '$' || c == '%' ||
         c == '.';
}

// The text has been through ptxas, so the parser checks only what it needs in order to go on.
class Parser {
 public:
  explicit Parser(std::string_view text) : text_(text) { Next(); }

  Syntax ParseModule() {
    Syntax syntax;
    while (!token_.empty()) {
      if (Accept(".version")) {
        syntax.version = Next();
      } else if (Accept(".address_size")) {
        Next();
      } else if (Accept(".target")) {
        syntax.target = Next();
        while (Accept(",")) Next();
      } else if (Accept(".section")) {
        SkipPast("}");
      } else if (Accept(".pragma")) {
        SkipPast(";");
      } else {
        ParseDefinition(syntax);
      }
    }
    return syntax;
  }

 private:
  [[noreturn]] void Unexpected(const char* wanted) const {
    Fail(CUDA_ERROR_INVALID_PTX, "PTX line %d: expected %s, but found '%s'", line_, wanted, token_);
  }

  size_t Find(std::string_view what, size_t from) const {
    return std::min(text_.find(what, from), text_.size());
  }

  void SkipSpace() {
    while (at_ < text_.size()) {
      const std::string_view rest = text_.substr(at_);
      size_t end = at_ + 1;
      if (rest.starts_with("//")) {
        end = Find("\n", at_);
      } else if (rest.starts_with("/*")) {
        end = std::min(Find("*/", at_) + 2, text_.size());
      } else if (rest[0] > ' ') {
        return;
      }
      for (; at_ < end; ++at_) line_ += text_[at_] == '\n';
    }
  }

  // Returns the current token and moves to the next, which is empty at the end of the text.
  std::string_view Next() {
    const std::string_view previous = token_;
    for (;;) {
      SkipSpace();
      const size_t start = at_;
      while (at_ < text_.size()) {
        if (IsWordCharacter(text_[at_])) {
          ++at_;
        } else if (text_.substr(at_).starts_with("::")) {
          at_ += 2;
        } else {
          break;
        }
      }
      if (at_ == start && at_ < text_.size()) {
        at_ = std::min((text_[at_] == '"' ? Find("\"", at_ + 1) : at_) + 1, text_.size());
      }
      token_ = text_.substr(start, at_ - start);
      if (token_ != ".loc" && token_ != ".file") return previous;
      at_ = Find("\n", at_);
    }
  }

  bool Accept(std::string_view token) {
    if (token_ != token) return false;
    Next();
    return true;
  }

  void Expect(const char* token) {
    if (!Accept(token)) Unexpected(token);
  }

  void SkipPast(const char* token) {
    while (!token_.empty() && token_ != token) Next();
    Expect(token);
  }

  std::string_view ParseName() {
    if (token_.empty() || !IsWordCharacter(token_[0])) Unexpected("a name");
    return Next();
  }

  Operand ParseNumber() {
    const bool negative = Accept("-");
    std::string_view digits = token_;
    if (digits.ends_with('U')) digits.remove_suffix(1);
    Operand number{.kind = Operand::kInteger};
    const char* end = digits.data() + digits.size();
    std::from_chars_result result;
    if (digits.find('.') != std::string_view::npos) {
      double value = 0;
      result = std::from_chars(digits.data(), end, value);
      number = {.kind = Operand::kFloat64, .value = std::bit_cast<uint64_t>(value)};
    } else {
      int base = 10;
      if (digits.size() > 1 && digits[0] == '0') {
        const int prefix = std::tolower(digits[1]);
        if (prefix == 'f') number.kind = Operand::kFloat32;
        if (prefix == 'd') number.kind = Operand::kFloat64;
        base = IsDigit(digits[1]) ? 8 : prefix == 'b' ? 2 : 16;
        if (base != 8) digits.remove_prefix(2);
      }
      result = std::from_chars(digits.data(), end, number.value, base);
    }
    if (result.ec != std::errc() || result.ptr != end) Unexpected("a number");
    Next();
    if (negative && number.kind == Operand::kInteger) number.value = -number.value;
    if (negative && number.kind == Operand::kFloat32) number.value ^= uint64_t{1} << 31;
    if (negative && number.kind == Operand::kFloat64) number.value ^= uint64_t{1} << 63;
    return number;
  }

  Operand ParseOperands(Operand::Kind kind, const char* closer) {
    Operand list{.kind = kind};
    while (!Accept(closer)) {
      if (!list.parts.empty()) Expect(",");
      list.parts.push_back(ParseOperand());
    }
    return list;
  }

  Operand ParseOperand() {
    constexpr int kDeepest = 32;
    if (++nesting_ > kDeepest) Unexpected("an operand that is nested less deeply");
    Operand operand = ParseOperandParts();
    --nesting_;
    return operand;
  }

  Operand ParseOperandParts() {
    if (Accept("{")) return ParseOperands(Operand::kVector, "}");
    if (Accept("(")) return ParseOperands(Operand::kList, ")");
    if (Accept("[")) {
      Operand address = ParseOperand();
      address.kind = Operand::kAddress;
      // Texture instructions have more here. The decoder refuses them by name.
      while (Accept(",")) address.parts.push_back(ParseOperand());
      Expect("]");
      return address;
    }
    if (token_ == "-" || (!token_.empty() && IsDigit(token_[0]))) return ParseNumber();
    Operand operand;
    operand.negated = Accept("!");
    operand.name = ParseName();
    if (operand.name == "generic" && Accept("(")) {  // A global's address is already generic.
      operand.name = ParseName();
      Expect(")");
    }
    if (Accept("+") || token_ == "-") operand.value = ParseNumber().value;
    if (Accept("|")) return {.kind = Operand::kPair, .parts = {operand, ParseOperand()}};
    return operand;
  }

  // Parses everything before a variable's name. Inline assembly often leaves out the spaces
  // between these words, as in ".reg.b32".
  Variable ParseVariableKind() {
    Variable variable;
    uint32_t alignment = 1;
    bool has_type = false, is_pointer = false;
    while (token_.starts_with('.')) {
      for (std::string_view words = Next(); !words.empty();) {
        const std::string_view word = words.substr(1, words.find('.', 1) - 1);
        words.remove_prefix(word.size() + 1);
        if (word == "align") {
          const uint64_t value = ParseNumber().value;
          if (!is_pointer) alignment = value;
        } else if (word == "ptr") {
          is_pointer = true;  // What follows describes the memory that it points to.
        } else if (const auto space = ParseSpace(word)) {
          if (!is_pointer) variable.space = *space;
        } else if (const auto type = ParseType(word)) {
          variable.type = *type;
          has_type = true;
        } else {
          Fail(CUDA_ERROR_INVALID_PTX, "PTX line %d: unknown directive '.%s'", line_, word);
        }
      }
    }
    if (!has_type) Unexpected("a declaration");
    variable.bytes = variable.type.bytes();
    variable.alignment = std::max<uint32_t>(alignment, variable.bytes);
    return variable;
  }

  Variable ParseVariable(Variable variable) {
    variable.name = ParseName();
    if (Accept("<")) {
      variable.is_family = true;
      SkipPast(">");
    }
    while (Accept("[")) {
      variable.bytes *= token_ == "]" ? 0 : ParseNumber().value;
      Expect("]");
    }
    if (Accept("=")) {
      Operand value = ParseOperand();
      variable.initializer =
          value.kind == Operand::kVector ? std::move(value.parts) : std::vector{value};
      variable.bytes =
          std::max<uint64_t>(variable.bytes, variable.initializer.size() * variable.type.bytes());
    }
    return variable;
  }

  std::vector<Variable> ParseDeclaration(bool is_extern) {
    Variable kind = ParseVariableKind();
    kind.is_extern = is_extern;
    std::vector<Variable> variables;
    do variables.push_back(ParseVariable(kind));
    while (Accept(","));
    Expect(";");
    return variables;
  }

  std::vector<Variable> ParseParameters() {
    std::vector<Variable> parameters;
    if (!Accept("(")) return parameters;
    while (!Accept(")")) {
      if (!parameters.empty()) Expect(",");
      parameters.push_back(ParseVariable(ParseVariableKind()));
    }
    return parameters;
  }

  Extent ParseExtent() {
    Extent extent = {1, 1, 1};
    for (uint32_t& size : extent) {
      size = ParseNumber().value;
      if (!Accept(",")) break;
    }
    return extent;
  }

  void ParseDefinition(Syntax& syntax) {
    const bool is_extern = Accept(".extern");
    if (token_ == ".visible" || token_ == ".weak" || token_ == ".common") Next();
    if (token_ != ".entry" && token_ != ".func") {
      for (Variable& v : ParseDeclaration(is_extern)) syntax.variables.push_back(std::move(v));
      return;
    }
    Function function;
    function.is_kernel = Next() == ".entry";
    function.results = ParseParameters();
    function.name = ParseName();
    function.parameters = ParseParameters();
    while (token_ != "{") {
      if (Accept(";")) return;
      if (Accept(".maxntid")) {
        function.max_threads = ParseExtent();
      } else if (Accept(".reqntid")) {
        function.required_threads = ParseExtent();
      } else if (Accept(".reqnctapercluster")) {
        function.required_cluster = ParseExtent();
      } else if (Accept(".minnctapersm") || Accept(".maxnreg") || Accept(".maxclusterrank")) {
        ParseNumber();
      } else if (Accept(".pragma")) {
        SkipPast(";");
      } else if (!Accept(".noreturn") && !Accept(".explicitcluster")) {
        Unexpected("a function's body");
      }
    }
    ParseBody(function.body);
    syntax.functions.push_back(std::move(function));
  }

  void ParseBody(std::vector<Statement>& body) {
    int depth = 0;
    do {
      Statement statement{.line = line_};
      if (Accept(";")) continue;
      if (Accept(".pragma")) {
        SkipPast(";");
        continue;
      }
      if (token_.starts_with('.')) {
        for (Variable& v : ParseDeclaration(false)) {
          body.push_back(
              {.kind = Statement::kDeclaration, .line = line_, .variable = std::move(v)});
        }
        continue;
      }
      if (Accept("{")) {
        statement.kind = Statement::kOpenScope;
        ++depth;
      } else if (Accept("}")) {
        statement.kind = Statement::kCloseScope;
        --depth;
      } else {
        if (Accept("@")) statement.guard = ParseOperand();
        statement.name = ParseName();
        if (Accept(":")) {
          statement.kind = Statement::kLabel;
          if (Accept(".branchtargets")) {
            statement.operands = ParseOperands(Operand::kList, ";").parts;
          }
        } else {
          statement.operands = ParseOperands(Operand::kList, ";").parts;
        }
      }
      body.push_back(std::move(statement));
    } while (depth > 0);
  }

  std::string_view text_;
  std::string_view token_;
  size_t at_ = 0;
  int line_ = 1;
  int nesting_ = 0;
};

}  // namespace

std::optional<Type> ParseType(std::string_view name) {
  static constexpr std::pair<std::string_view, Type> kTypes[] = {{"b32", kB32},
                                                                 {"f32", kF32},
                                                                 {"b64", kB64},
                                                                 {"f64", kF64},
                                                                 {"pred", kPred},
                                                                 {"s32", {Type::kSigned, 32}},
                                                                 {"u32", {Type::kUnsigned, 32}},
                                                                 {"s64", {Type::kSigned, 64}},
                                                                 {"u64", {Type::kUnsigned, 64}},
                                                                 {"b16", {Type::kBits, 16}},
                                                                 {"s16", {Type::kSigned, 16}},
                                                                 {"u16", {Type::kUnsigned, 16}},
                                                                 {"b8", {Type::kBits, 8}},
                                                                 {"s8", {Type::kSigned, 8}},
                                                                 {"u8", {Type::kUnsigned, 8}},
                                                                 {"f16", {Type::kHalf, 16}},
                                                                 {"f16x2", {Type::kHalf, 32}},
                                                                 {"bf16", {Type::kBfloat, 16}},
                                                                 {"bf16x2", {Type::kBfloat, 32}}};
  for (const auto& [spelling, type] : kTypes) {
    if (spelling == name) return type;
  }
  return std::nullopt;
}

std::optional<Space> ParseSpace(std::string_view name) {
  if (name == "reg") return Space::kRegister;
  if (name == "global") return Space::kGlobal;
  if (name == "const") return Space::kConst;
  if (name == "local") return Space::kLocal;
  if (name == "shared" || name == "shared::cta" || name == "shared::cluster") return Space::kShared;
  if (name == "param" || name == "param::entry" || name == "param::func") return Space::kParam;
  return std::nullopt;
}

Syntax ParsePtx(std::string_view text) { return Parser(text).ParseModule(); }

uint64_t LiteralBits(const Operand& literal, Type type) {
  if (type.kind != Type::kFloat) return literal.value;
  if (literal.kind == (type == kF32 ? Operand::kFloat32 : Operand::kFloat64)) return literal.value;
  double value = static_cast<double>(static_cast<int64_t>(literal.value));
  if (literal.kind == Operand::kFloat32) value = std::bit_cast<float, uint32_t>(literal.value);
  if (literal.kind == Operand::kFloat64) value = std::bit_cast<double>(literal.value);
  return type == kF32 ? std::bit_cast<uint32_t>(static_cast<float>(value))
                      : std::bit_cast<uint64_t>(value);
}

}  // namespace crossfuse::cudasim
