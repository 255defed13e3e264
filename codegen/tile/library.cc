#include "tile/library.h"

#include <algorithm>
#include <bit>
#include <map>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "absl/strings/substitute.h"
#include "crossfuse/device_api/status.h"

namespace crossfuse::tile {
namespace {

using absl::StrCat;

constexpr absl::string_view kPortable =
#include "tile/portable.inc"
    ;
constexpr absl::string_view kSoftFloat =
#include "tile/soft_float.inc"
    ;
constexpr absl::string_view kSoftMath =
#include "tile/soft_math.inc"
    ;

struct Prototype {
  absl::string_view name;
  c::Type result;
  absl::InlinedVector<c::Signature::Parameter, 7> parameters;
};

Prototype PrototypeOf(Primitive primitive, c::Type T) {
  constexpr c::Type Void = c::kVoid, I32 = c::kI32, I64 = c::kI64, U32 = c::kU32, F32 = c::kF32;
  constexpr c::Type Address = c::kU32, Memory = c::Global(c::kU8);
  switch (primitive) {
#define XF_CASE(primitive, name, result, ...) \
  case Primitive::primitive: return {name, result, {__VA_ARGS__}};
    XF_TILE_PRIMITIVES(XF_CASE)
    XF_TILE_MATRIX_PRIMITIVES(XF_CASE)
#undef XF_CASE
  }
  return {};
}

std::string NameAt(absl::string_view text, size_t start) {
  const auto ends = [](char c) { return !absl::ascii_isalnum(c) && c != '_'; };
  return {text.begin() + start, std::find_if(text.begin() + start, text.end(), ends)};
}

// The first definition of a name stays, so a vendor can replace any of the scheduler's.
void Define(const std::string& text, Dialect::Library& library) {
  // The name is the last before the parameters or the body, since a result's type may be one too.
  const size_t open = text.find_first_of("({"), start = text.rfind("xf_", open);
  if (start == text.npos) return absl::StrAppend(&library.preamble, text);
  c::Library::Entry entry{text};
  for (size_t at = 0; (at = text.find("xf_", at)) != text.npos; at += entry.uses.back().size()) {
    entry.uses.push_back(NameAt(text, at));
  }
  const std::string list = open == text.npos ? "" : text.substr(open, text.find(')') - open);
  library.parameters.try_emplace(NameAt(text, start),
                                 list.size() <= 1 ? 0 : 1 + std::ranges::count(list, ','));
  library.functions.DefineText(NameAt(text, start), std::move(entry));
}

void Read(absl::string_view text, Dialect::Library& library) {
  std::string definition;
  int64_t depth = 0;
  for (absl::string_view line : absl::StrSplit(text, '\n')) {
    line = absl::StripTrailingAsciiWhitespace(line.substr(0, line.find("//")));
    if (line.empty()) continue;
    absl::StrAppend(&definition, line, "\n");
    depth += std::ranges::count(line, '{') - std::ranges::count(line, '}');
    if (depth > 0 || (line[0] != '#' && line.back() != '}' && line.back() != ';')) continue;
    Define(std::exchange(definition, ""), library);
  }
}

// The scalar unit has no math library, so each function is a wrapper of its form in soft_math.inc.
void DefineMathFunctions(Dialect::Library& library) {
  for (const OpInfo& op : AllOps()) {
    if (!library.parameters.contains(StrCat("xf_soft_", op.name))) continue;
    for (DType dtype : {DType::kF32, DType::kF64}) {
      Define(absl::Substitute("template <typename... T>\nXF_FUNCTION $0 $1(T... x) "
                              "{ return xf_round_to_$0(xf_soft_$2(xf_soft_from_$0(x)...)); }\n",
                              Name(dtype), c::Function{op.op, dtype}.name(), op.name),
             library);
    }
  }
}

struct Rule {
  int parameters;
  bool takes_temporaries = false, required = false;
};
using Rules = std::map<std::string, Rule>;

#define XF_RULE(primitive, name, ...) \
  rules[NameAt(name, 0)] = {          \
      static_cast<int>(PrototypeOf(Primitive::primitive, {}).parameters.size()), false, true};

absl::Status Enforce(const Rules& rules, const Dialect::Library& library) {
  for (const auto& [name, rule] : rules) {
    const auto found = library.parameters.find(name);
    if (found == library.parameters.end()) {
      if (rule.required) return Invalid("it has no ", name);
      continue;
    }
    const int count = found->second, wanted = rule.parameters;
    if (count < wanted || (count > wanted && !rule.takes_temporaries)) {
      return Invalid(name, " has ", count, " parameters, and is called with ", wanted);
    }
  }
  return absl::OkStatus();
}

absl::Status Check(const Dialect::Library& library) {
  Rules rules;
  for (const OpInfo& op : AllOps()) {
    const bool combines = std::ranges::count(AllCombiners(), op.op, &CombinerInfo::op) > 0;
    for (DType dtype : kAllDTypes) {
      for (DType result : kAllDTypes) {
        rules[VectorFunction("v", op.op, dtype, result)] = {op.arity + 2, !combines};
        if (op.op != Op::kCast) break;
      }
      if (op.arity == 2) rules[VectorFunction("vs", op.op, dtype)] = {4, true};
      if (combines) rules[VectorFunction("v_fold", op.op, dtype)] = {5};
    }
  }
  for (const char* action : {"widen", "narrow", "wrap"}) {
    for (DType dtype : {DType::kI8, DType::kU8, DType::kI16}) {
      rules[NarrowFunction(action, dtype)] = {3, true, true};
    }
  }
  XF_TILE_PRIMITIVES(XF_RULE)
  XF_RETURN_IF_ERROR(Enforce(rules, library));
  for (const auto& [name, count] : library.parameters) {
    if (!rules.contains(name) && (name.starts_with("xf_v_") || name.starts_with("xf_vs_"))) {
      return Invalid(name, " names no op on a type that a tile holds");
    }
  }
  return absl::OkStatus();
}

bool IsSound(const MatrixUnit& unit, int alignment) {
  const auto& [a, b, sums] = std::tie(unit.a, unit.b, unit.sums);
  const auto is_one_block_wide = [&](const FractalLayout& layout) {
    const int width = layout.elements == Order::kRowMajor ? layout.columns : layout.rows;
    return width * ByteSize(unit.operands) == alignment;
  };
  return DotType(unit.operands, unit.operands) && is_one_block_wide(a) && is_one_block_wide(b) &&
         std::has_single_bit<unsigned>(a.rows) && std::has_single_bit<unsigned>(a.columns) &&
         a.rows == sums.rows && a.columns == b.rows && b.columns == sums.columns &&
         sums.rows == sums.columns && sums.elements == Order::kRowMajor;
}

}  // namespace

Dialect::Dialect(absl::string_view library) {
  const auto read = std::make_shared<Library>();
  for (absl::string_view text : {library, kPortable, kSoftFloat, kSoftMath}) Read(text, *read);
  DefineMathFunctions(*read);
  read->status = WithContext(Check(*read), "the tile dialect");
  library_ = read;
}

absl::Status Dialect::status() const { return library_->status; }

Value Call(Primitive primitive, absl::Span<const Value> arguments, DType element) {
  const c::Type type = c::Unsigned(BitWidth(element));
  auto [name, result, parameters] = PrototypeOf(primitive, type);
  const bool is_template = absl::ConsumeSuffix(&name, "<T>");
  return Value({.kind = Value::Kind::kCall,
                .type = result,
                .well_typed = std::ranges::equal(arguments, parameters, c::Converts, {},
                                                 &c::Signature::Parameter::type),
                .operands = {arguments.begin(), arguments.end()},
                .name = std::string(name),
                .pure = false,
                .template_argument = is_template ? type : c::kVoid});
}

std::string VectorFunction(absl::string_view form, Op op, DType dtype, DType result) {
  std::string name = StrCat("xf_", form, "_", Info(op).name, "_", Name(Held(dtype)));
  return op == Op::kCast ? StrCat(name, "_", Name(Held(result))) : name;
}

std::string NarrowFunction(absl::string_view action, DType dtype) {
  return StrCat("xf_v_", action, "_", Name(dtype == DType::kBool ? DType::kU8 : dtype));
}

std::string MultiplyFunction(DType operands) { return StrCat("xf_multiply_", Name(operands)); }

std::string StoreSumsFunction(DType from, DType to) {
  return StrCat("xf_store_sums_", Name(from), "_", Name(to));
}

absl::Status CheckMatrixUnits(const DeviceProperties& device, const Dialect::Library& library) {
  if (device.matrix.units.empty()) return absl::OkStatus();
  if (device.matrix.count < 1) return Invalid("the device has matrix units, and no matrix cores");
  Rules rules;
  XF_TILE_MATRIX_PRIMITIVES(XF_RULE)
  for (const MatrixUnit& unit : device.matrix.units) {
    if (!IsSound(unit, device.alignment)) {
      return Invalid("the fractals of the matrix unit for ", Name(unit.operands), " do not fit");
    }
    const DType sums = DotType(unit.operands, unit.operands).value();
    rules[MultiplyFunction(unit.operands)] =
        rules[StoreSumsFunction(sums, sums)] = {7, false, true};
  }
  return WithContext(Enforce(rules, library), "the tile dialect");
}

#undef XF_RULE

}  // namespace crossfuse::tile
