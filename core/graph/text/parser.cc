#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/text.h"
#include "graph/text/reader.h"

namespace crossfuse {
namespace {

using absl::StrCat;
using text::Token;
using text::TokenKind;

constexpr size_t kMaxTextBytes = size_t{64} << 20;
constexpr int kMaxNodes = 1 << 20;
constexpr int kMaxSymbols = 1 << 12;

// A value, or else a bare literal that has yet to take its type from its neighbours.
struct Operand {
  Value value;
  Token where;
  std::string literal;
};

class Parser : text::Reader {
 public:
  using Reader::Reader;

  absl::StatusOr<Graph> Parse() && {
    SkipEmptyLines();
    Version();
    while (token().kind != TokenKind::kEndOfText) {
      const Token start = token();
      graph_.SetLabel({.location = StrCat("line ", start.line)});
      Statement();
      CheckGraph(start);
      EndLine();
    }
    if (!ok()) return status();
    return std::move(graph_);
  }

 private:
  void SkipEmptyLines() {
    while (token().kind == TokenKind::kEndOfLine) Take();
  }

  void EndLine() {
    if (token().kind != TokenKind::kEndOfLine && token().kind != TokenKind::kEndOfText) {
      FailExpecting("the end of the line");
    }
    SkipEmptyLines();
  }

  void CheckGraph(const Token& where) {
    if (!graph_.status().ok()) Fail(where, graph_.status().message());
    if (graph_.size() > kMaxNodes) Fail(where, StrCat("more than ", kMaxNodes, " nodes"));
  }

  void Version() {
    if (!Accept("crossfuse")) FailExpecting(StrCat("the line 'crossfuse ", text::kVersion, "'"));
    const Token where = token();
    if (const int64_t version = Integer(); version != text::kVersion) {
      Fail(where, StrCat("the text has version ", version, ", but this Crossfuse reads version ",
                         text::kVersion));
    }
    EndLine();
  }

  void Statement() {
    // Keywords are not reserved: "output = ..." defines a value.
    if (Following().text == "=") return Definition();
    if (Accept("symbol")) return Symbol();
    if (Accept("require")) return Require();
    if (Accept("output")) {
      do {
        graph_.Output(Expression());
      } while (Accept(","));
    } else if (Accept("update")) {
      const Value input = Expression();
      Expect("=");
      graph_.Update(input, Expression());
    } else {
      Definition();
    }
  }

  void Symbol() {
    const Token name = token();
    Word("the symbol's name");
    const int64_t min = Accept(">=") ? Integer() : 0;
    const int64_t max = Accept("<=") ? Integer() : kNoUpperBound;
    if (graph_.symbols().size() >= kMaxSymbols) {
      Fail(name, StrCat("more than ", kMaxSymbols, " symbols"));
    }
    if (ok()) DefineSymbol(name, graph_.Symbol(name.text, min, max));
  }

  void Require() {
    Expr left = Size();
    const bool at_most = Accept("<=");
    if (!at_most) Expect(">=");
    Expr right = Size();
    if (at_most) std::swap(left, right);
    const std::string message =
        token().kind == TokenKind::kString
            ? String()
            : StrCat(graph_.Describe(left), " must be at least ", graph_.Describe(right));
    if (ok()) graph_.Require(left - right, message);
  }

  std::string ValueName() {
    if (!Accept("%")) return std::string(Word("a value's name"));
    return StrCat("%", Integer());
  }

  void Definition() {
    const Token where = token();
    const std::string name = ValueName();
    if (text::IsLiteralWord(name)) Fail(where, StrCat("'", name, "' cannot name a value"));
    if (values_.contains(name)) Fail(where, StrCat("'", name, "' is already defined"));
    Expect("=");
    const bool is_argument = (token().text == "input" || token().text == "scalar") &&
                             Following().kind == TokenKind::kWord;
    const Value value = is_argument ? Argument(where.text == "%" ? "" : name) : Expression();
    values_[name] = value;
  }

  Value Argument(std::string name) {
    const bool is_input = Take().text == "input";
    const DType dtype = Type();
    const Shape shape = is_input ? Sizes() : Shape();
    if (token().kind == TokenKind::kString) name = String();
    return is_input ? graph_.Input(dtype, shape, name) : graph_.Scalar(dtype, name);
  }

  Value Expression() {
    const Nesting nesting(*this);
    const Token where = token();
    if (where.kind == TokenKind::kWord && Following().text == "(") {
      Take();
      Take();
      const Value value = Apply(where);
      Expect(")");
      CheckGraph(where);
      return value;
    }
    if (AtLiteral()) Fail(where, "this literal needs a type, as in f32(1.5)");
    const std::string name = ValueName();
    if (const auto found = values_.find(name); found != values_.end()) return found->second;
    Fail(where, StrCat("there is no value called '", name, "'"));
    return {};
  }

  bool AtLiteral() const {
    return token().kind == TokenKind::kNumber || token().text == "-" ||
           text::IsLiteralWord(token().text);
  }

  Operand ReadOperand() {
    Operand operand{.where = token()};
    if (!AtLiteral()) {
      operand.value = Expression();
      return operand;
    }
    if (Accept("-")) operand.literal = "-";
    if (!AtLiteral()) FailExpecting("a number");
    absl::StrAppend(&operand.literal, Take().text);
    return operand;
  }

  Value Resolve(const Operand& operand, DType dtype) {
    if (operand.literal.empty()) return operand.value;
    const absl::StatusOr<Literal> literal = ParseLiteral(dtype, operand.literal);
    if (literal.ok()) return graph_.Constant(*literal);
    Fail(operand.where, literal.status().message());
    return {};
  }

  // Moves to the next argument, whose label may be left out.
  Parser& Next(absl::string_view label) {
    if (!Accept(",")) FailExpecting(StrCat("',' and then '", label, "'"));
    if (token().kind == TokenKind::kWord && Following().text == "=") {
      Expect(label);
      Take();
    }
    return *this;
  }

  bool More() const { return token().text == ","; }
  std::vector<Expr> Sizes() {
    return List([&] { return Size(); });
  }
  Dims DimList() {
    return List([&] { return SmallInteger(); });
  }
  std::vector<Value> Values() {
    return List([&] { return Expression(); });
  }

  Reduction ReductionName() {
    for (int i = 0; i <= static_cast<int>(Reduction::kM2); ++i) {
      if (Accept(Name(static_cast<Reduction>(i)))) return static_cast<Reduction>(i);
    }
    FailExpecting("a reduction such as sum");
    return Reduction::kSum;
  }

  // Reads what stands between a function's brackets.
  Value Apply(const Token& function) {
    const absl::string_view name = function.text;
    if (const std::optional<DType> dtype = ParseDType(name)) {
      if (!AtLiteral()) FailExpecting("a literal");
      return Resolve(ReadOperand(), *dtype);
    }
    if (const std::optional<Op> op = ParseOp(name)) return Pointwise(function, *op);
    static const auto& rules = *new absl::flat_hash_map<absl::string_view, Value (Parser::*)()>{
        {"size", &Parser::SizeValue},
        {"iota", &Parser::Iota},
        {"reduce", &Parser::Reduce},
        {"scan", &Parser::Scan},
        {"argsort", &Parser::ArgSort},
        {"matmul", &Parser::Matmul},
        {"reshape", &Parser::Reshape},
        {"permute", &Parser::Permute},
        {"broadcast", &Parser::Broadcast},
        {"slice", &Parser::Slice},
        {"pad", &Parser::Pad},
        {"cat", &Parser::Cat},
        {"gather", &Parser::Gather},
        {"scatter", &Parser::Scatter},
        {"materialize", &Parser::Materialize},
        {"alias", &Parser::Alias},
        {"call", &Parser::Call},
        {"result", &Parser::Result},
        {"contract", &Parser::Contract},
        {"window", &Parser::Window},
        {"softmax_contract", &Parser::SoftmaxResult<0>},
        {"softmax_log_sum_exp", &Parser::SoftmaxResult<1>}};
    if (const auto rule = rules.find(name); rule != rules.end()) return (this->*rule->second)();
    Fail(function, StrCat("there is no operation called '", name, "'"));
    return {};
  }

  Value Pointwise(const Token& function, Op op) {
    if (op == Op::kCast || op == Op::kBitcast) {
      const Value x = Expression();
      const DType dtype = Next("type").Type();
      return op == Op::kCast ? graph_.Cast(x, dtype) : graph_.Bitcast(x, dtype);
    }
    std::vector<Operand> operands;
    do {
      operands.push_back(ReadOperand());
    } while (Accept(","));
    if (token().text != ")") FailExpecting("',' or ')'");
    if (operands.size() != Info(op).arity) {
      Fail(function, StrCat(function.text, " takes ", Info(op).arity, " operand",
                            Info(op).arity == 1 ? "" : "s", ", not ", operands.size()));
    }
    const auto is_condition = [&](size_t i) { return op == Op::kSelect && i == 0; };
    std::optional<DType> dtype;
    Shape shape;
    for (size_t i = 0; i < operands.size(); ++i) {
      if (!operands[i].literal.empty()) continue;
      if (!dtype && !is_condition(i)) dtype = graph_.dtype(operands[i].value);
      if (shape.empty()) shape = graph_.shape(operands[i].value);
    }
    if (!dtype) Fail(function, "one of these literals needs a type, as in f32(1.5)");
    std::vector<Value> values;
    for (size_t i = 0; i < operands.size() && ok(); ++i) {
      const Value x = Resolve(operands[i], is_condition(i) ? DType::kBool : *dtype);
      values.push_back(graph_.rank(x) == 0 && !shape.empty() ? graph_.Broadcast(x, shape, {}) : x);
    }
    return graph_.Pointwise(op, values);
  }

  Value SizeValue() { return graph_.Size(Size()); }

  Value Iota() {
    const Shape shape = Sizes();
    return graph_.Iota(shape, Next("dim").SmallInteger());
  }

  Value Reduce() {
    const Reduction reduction = ReductionName();
    const Value x = Next("x").Expression();
    return graph_.Reduce(reduction, x, Next("dims").DimList());
  }

  Value Scan() {
    const Reduction reduction = ReductionName();
    const Value x = Next("x").Expression();
    return graph_.Scan(reduction, x, Next("dim").SmallInteger());
  }

  Value ArgSort() {
    const bool descending = Accept("descending");
    if (!descending && !Accept("ascending")) FailExpecting("'ascending' or 'descending'");
    const Value x = Next("x").Expression();
    const int dim = Next("dim").SmallInteger();
    const Expr first = Next("first").Size();
    return graph_.ArgSort(x, dim, descending, first, Next("count").Size());
  }

  Value Matmul() {
    const Value a = Expression();
    return graph_.Matmul(a, Next("b").Expression());
  }

  // Reads "[[a's dims], [b's dims]]".
  void PairedDims(Dims& a, Dims& b) {
    Expect("[");
    a = DimList();
    Expect(",");
    b = DimList();
    Expect("]");
  }

  Value Contract() {
    const Value a = Expression();
    const Value b = Next("b").Expression();
    const DType dtype = Next("type").Type();
    ContractDims dims;
    Next("summed").PairedDims(dims.a_summed, dims.b_summed);
    if (More()) Next("batch").PairedDims(dims.a_batch, dims.b_batch);
    return graph_.Contract(a, b, std::move(dims), dtype);
  }

  template <int kResult>
  Value SoftmaxResult() {
    Node node = {.kind = NodeKind::kSoftmaxContract, .operands = {Expression()}, .ref = kResult};
    node.operands.push_back(Next("values").Expression());
    if (More()) node.sizes = {Next("diagonal").Size()};
    return graph_.Add(node);
  }

  Value Reshape() {
    const Value x = Expression();
    return graph_.Reshape(x, Next("shape").Sizes());
  }

  Value Permute() {
    const Value x = Expression();
    return graph_.Permute(x, Next("dims").DimList());
  }

  Value Broadcast() {
    const Value x = Expression();
    const Shape shape = Next("shape").Sizes();
    if (More()) return graph_.Broadcast(x, shape, Next("dims").DimList());
    Dims last;
    for (int d = graph_.rank(x); d > 0; --d) last.push_back(static_cast<int>(shape.size()) - d);
    return graph_.Broadcast(x, shape, last);
  }

  Value Slice() {
    const Value x = Expression();
    const std::vector<Expr> starts = Next("starts").Sizes();
    const std::vector<int64_t> steps = Next("steps").List([&] { return Integer(); });
    return graph_.Slice(x, starts, steps, Next("shape").Sizes());
  }

  Value Window() {
    const Value x = Expression();
    const int dim = Next("dim").SmallInteger();
    const Expr count = Next("count").Size();
    const Expr size = Next("size").Size();
    const int64_t step = More() ? Next("step").Integer() : 1;
    return graph_.Window(x, dim, count, size, step, More() ? Next("dilation").Integer() : 1);
  }

  Value Pad() {
    const Value x = Expression();
    const Value fill = Resolve(Next("fill").ReadOperand(), graph_.dtype(x));
    const std::vector<Expr> low = Next("low").Sizes();
    return graph_.Pad(x, fill, low, Next("high").Sizes());
  }

  Value Cat() {
    const std::vector<Value> parts = Values();
    return graph_.Cat(parts, Next("dim").SmallInteger());
  }

  Value Gather() {
    const Value x = Expression();
    const std::vector<Value> indices = Next("indices").Values();
    return graph_.Gather(x, indices, Next("dims").DimList());
  }

  Value Scatter() {
    const Value x = Expression();
    const Value updates = Next("updates").Expression();
    const std::vector<Value> indices = Next("indices").Values();
    const Dims dims = Next("dims").DimList();
    std::optional<Reduction> combine;
    if (More()) combine = Next("combine").ReductionName();
    return graph_.Scatter(x, updates, indices, dims, combine);
  }

  Value Materialize() {
    const Value x = Expression();
    return graph_.Materialize(x, Next("strides").Sizes());
  }

  Value Alias() {
    const Value x = Expression();
    const Shape shape = Next("shape").Sizes();
    const std::vector<Expr> strides = Next("strides").Sizes();
    return graph_.Alias(x, shape, strides, More() ? Next("offset").Size() : Expr(0));
  }

  Value Call() {
    const std::string name = String();
    const std::vector<Value> operands = Next("operands").Values();
    const bool pure = More();
    if (pure) Next("traits").Expect("pure");
    return graph_.Call(name, operands, {.pure = pure});
  }

  Value Result() {
    const Value call = Expression();
    const int index = Next("index").SmallInteger();
    const DType dtype = Next("type").Type();
    const Shape shape = Sizes();
    return graph_.Result(call, index, dtype, shape,
                         More() ? Next("strides").Sizes() : RowMajorStrides(shape));
  }

  Graph graph_;
  absl::flat_hash_map<std::string, Value> values_;
};

}  // namespace

absl::StatusOr<Graph> ParseGraph(absl::string_view text) {
  if (text.size() > kMaxTextBytes) {
    return Invalid("1:1: the text is longer than ", kMaxTextBytes >> 20, " MiB");
  }
  if (absl::StartsWith(text, "\xFF\xFE") || absl::StartsWith(text, "\xFE\xFF")) {
    return Invalid("1:1: the text is in UTF-16; save it as UTF-8");
  }
  return Parser(text).Parse();
}

}  // namespace crossfuse
