#include "c/printer.h"

#include <bit>
#include <type_traits>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace crossfuse::c {
namespace {

using Kind = Value::Kind;

// Of a binary operator, and else null.
const char* Symbol(Kind kind) {
#define XF_CASE(name, symbol) \
  if (kind == Kind::name) return " " #symbol " ";
  XF_C_OPERATORS(XF_CASE)
#undef XF_CASE
  return nullptr;
}

// Only precedence that every reader knows is relied on: products, sums, and then comparisons.
int Precedence(const Value& value) {
  const Kind kind = value->kind;
  if (kind == Kind::kMul || kind == Kind::kDiv || kind == Kind::kRem) return 3;
  if (kind == Kind::kAdd || kind == Kind::kSub) return 2;
  const bool bitwise = kind == Kind::kAnd || kind == Kind::kOr || kind == Kind::kXor;
  return value.type() == kBool && !bitwise && kind != Kind::kSelect ? 1 : 0;
}

}  // namespace

std::string ToString(Type type) {
  constexpr absl::string_view kKinds[] = {"void", "bool", "i", "u", "f", "const char*"};
  std::string name(kKinds[static_cast<int>(type.kind)]);
  if (name.size() == 1) name += std::to_string(type.bits);
  if (type.lanes > 1) name += "x" + std::to_string(type.lanes);
  if (!type.is_pointer()) return name;
  return absl::StrCat(type.space == Type::Space::kGlobal ? "XF_GLOBAL " : "XF_SHARED ",
                      type.read_only ? "const " : "", name, "*");
}

template <typename... Parts>
void Printer::Write(const Parts&... parts) {
  const auto write = [&]<typename Part>(const Part& part) {
    if constexpr (std::is_same_v<Part, Value>) {
      Print(part);
    } else {
      text_ += part;
    }
  };
  (write(parts), ...);
}

void Printer::Refuse(size_t start) {
  status_.Update(absl::InternalError("the generated code is ill-typed: " + text_.substr(start)));
}

void Printer::Require(const std::string& name) {
  if (!required_.insert(name).second) return;
  const Library::Entry* entry = library_.Find(name);
  if (entry == nullptr)
    return status_.Update(absl::UnimplementedError("the dialect has no " + name));
  for (const std::string& used : entry->uses) Require(used);
  if (!entry->function) return absl::StrAppend(&definitions_, entry->text);
  const Signature signature = SignatureOf(*entry->function);
  const auto declare = [](std::string* out, const Signature::Parameter& parameter) {
    absl::StrAppend(out, ToString(parameter.type), " ", parameter.name);
  };
  const bool lines = entry->text.starts_with('\n');
  absl::StrAppend(&definitions_, "XF_FUNCTION ", ToString(signature.result), " ", name, "(",
                  absl::StrJoin(signature.parameters, ", ", declare), lines ? ") {" : ") { ",
                  entry->text, lines ? "\n}\n" : " }\n");
}

void Printer::PrintConstant(const Value& constant) {
  const Type type = constant.type();
  const uint64_t bits = constant->bits;
  if (type == kBool) {
    Write(bits != 0 ? "true" : "false");
  } else if (type == kF32) {
    absl::StrAppendFormat(&text_, "(%af)", std::bit_cast<float>(static_cast<uint32_t>(bits)));
  } else if (type == kF64) {
    absl::StrAppendFormat(&text_, "(%a)", std::bit_cast<double>(bits));
  } else if (const auto n = static_cast<int64_t>(bits); n > INT32_MIN && n <= INT32_MAX) {
    if (type != kI32 && type != kU32) Write("(", ToString(type), ")");
    absl::StrAppend(&text_, n, type == kU32 ? "u" : "");
  } else {
    absl::StrAppendFormat(&text_, "(%s)0x%xu", ToString(type), bits);
  }
}

void Printer::PrintCall(const Value& call) {
  if (call->bits != 0 && call.type().is_float() && library_.Find(call->name) == nullptr) {
    Write(library_.StandardName(static_cast<Op>(call->bits), call.type()));
  } else {
    Require(call->name);
    Write(call->name);
  }
  if (call->template_argument != kVoid) Write("<", ToString(call->template_argument), ">");
  Write("(");
  for (const Value& argument : call->operands) {
    Write(&argument == call->operands.data() ? "" : ", ", argument);
  }
  Write(")");
}

void Printer::PrintOperand(const Value& value, bool bare) {
  const bool compound = value->kind == Kind::kSelect || Symbol(value->kind) != nullptr;
  compound && !bare ? Write("(", value, ")") : Print(value);
}

void Printer::Print(const Value& value) {
  const size_t start = text_.size();
  const absl::Span<const Value> x = value->operands;
  switch (value->kind) {
    case Kind::kConstant: PrintConstant(value); break;
    case Kind::kName: Write(value->name); break;
    case Kind::kCall: PrintCall(value); break;
    case Kind::kCast: Write("(", ToString(value.type()), ")"), PrintOperand(x[0]); break;
    case Kind::kNeg: Write("-(", x[0], ")"); break;
    case Kind::kNot: Write(value.type() == kBool ? "!" : "~"), PrintOperand(x[0]); break;
    case Kind::kLane:
      x[0]->kind == Kind::kName ? Print(x[0]) : Write("(", x[0], ")");
      Write(".", "xyzw"[value->bits % 4]);
      break;
    case Kind::kLoad:
      if (x[0]->kind == Kind::kAdd && x[0]->operands[0]->kind == Kind::kName) {
        Write(x[0]->operands[0], "[", x[0]->operands[1], "]");
        Check(x[0]->well_typed, start);
      } else {
        Write("*"), PrintOperand(x[0]);
      }
      break;
    case Kind::kSelect:
      PrintOperand(x[0]), Write(" ? "), PrintOperand(x[1]), Write(" : "), PrintOperand(x[2]);
      break;
    default:
      if (value->kind == Kind::kDiv && value.type() == kF32 &&
          library_.Has({Op::kDiv, DType::kF32})) {
        PrintCall(Call({Op::kDiv, DType::kF32}, x));
        break;
      }
      const int own = Precedence(value);
      PrintOperand(x[0], own > 0 && Precedence(x[0]) >= std::max(own, 2));
      Write(Symbol(value->kind));
      PrintOperand(x[1], own > 0 && Precedence(x[1]) > own);
  }
  Check(value->well_typed, start);
}

void Printer::Print(const Statement& statement, int depth) {
  using enum Statement::Kind;
  const size_t start = text_.size();
  const absl::Span<const Value> x = statement.operands;
  switch (statement.kind) {
    case kDeclare:
      return Write(ToString(x[0].type()), x[0]->pure ? " const " : " ", x[0], " = ", x[1], ";");
    case kAssign:
      Write(x[0], " = ", x[1], ";");
      return Check(Converts(x[1], x[0].type()) &&
                       (x[0]->kind == Kind::kLoad ? !x[0]->operands[0].type().read_only
                                                  : x[0]->kind == Kind::kName && !x[0]->pure),
                   start);
    case kCall: return Write(x[0], ";");
    case kBreak: return Write("break;");
    case kFor:
      Write("XF_NO_UNROLL for (", ToString(x[0].type()), " ", x[0], " = ", x[1], "; ", x[0] < x[2],
            "; ", x[0], " += ", x[3], ") ");
      Check(Converts(x[3], x[0].type()), start);
      return Print(statement.body, depth);
    case kWhile:
      Write("XF_NO_UNROLL while (", x[0], ") ");
      Check(x[0].type() == kBool, start);
      return Print(statement.body, depth);
    case kIf:
      if (!x[0].is_true()) Write("if (", x[0], ") ");
      Check(x[0].type() == kBool, start);
      const Block &body = statement.body, &otherwise = statement.otherwise;
      const bool one_line =
          body.size() == 1 && otherwise.empty() && body[0].body.empty() && body[0].kind != kDeclare;
      one_line ? Print(body[0], depth) : Print(body, depth);
      if (otherwise.empty() || x[0].is_true()) return;
      Write(" else ");
      const bool chains = otherwise.size() == 1 && otherwise[0].kind == kIf;
      return chains ? Print(otherwise[0], depth) : Print(otherwise, depth);
  }
}

void Printer::Print(const Block& block, int depth) {
  Write("{\n");
  for (const Statement& statement : block) {
    text_.append(2 * depth + 2, ' ');
    Print(statement, depth + 1);
    Write("\n");
  }
  text_.append(2 * static_cast<size_t>(depth), ' ') += "}";
}

void Printer::Add(const EntryPoint& entry_point) {
  Write("\n", entry_point.prefix, " ", entry_point.name, "(");
  for (const Value& parameter : entry_point.parameters) {
    Write(&parameter == entry_point.parameters.data() ? "\n    " : ",\n    ",
          ToString(parameter.type()),
          parameter.type().space == Type::Space::kGlobal ? " XF_RESTRICT " : " ", parameter);
  }
  Write(") {\n");
  for (const std::string& declaration : entry_point.declarations) Write("  ", declaration, "\n");
  for (const Statement& statement : entry_point.body) Write("  "), Print(statement, 1), Write("\n");
  Write("}\n");
}

absl::StatusOr<std::string> Printer::Finish() const {
  if (!status_.ok()) return status_;
  return definitions_ + text_;
}

}  // namespace crossfuse::c
