#include "tile/frame.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "simt/scalar_ops.h"

namespace crossfuse::tile {
namespace {

using absl::StrCat;
using simt::Call;

std::string Number(int64_t value) {
  return std::in_range<int32_t>(value) ? StrCat("(i64)", value)
                                       : StrCat("(i64)", static_cast<uint64_t>(value), "u");
}

std::string Position(const Shape& shape) {
  if (shape.lane_axis < 0) return "0";
  if (shape.line_axis < 0) return StrCat("j", shape.lane_axis);
  return StrCat("j", shape.line_axis, " * ", shape.pitch, " + j", shape.lane_axis);
}

}  // namespace

// The scalar unit has no math library, so each function is a wrapper of its soft form.
std::string ScalarDialect::MathFunction(absl::string_view name, DType dtype) const {
  return StrCat("xf_", Name(dtype), "_", name);
}

std::optional<std::string> ScalarDialect::Function(absl::string_view name) const {
  if (std::optional<std::string> text = dialect_.Function(name)) return text;
  absl::string_view function = name;
  if (!absl::ConsumePrefix(&function, "xf_f32_") && !absl::ConsumePrefix(&function, "xf_f64_")) {
    return std::nullopt;
  }
  const absl::string_view type = name.substr(3, 3);
  return StrCat("template <typename... T>\nXF_FUNCTION ", type, " ", name,
                "(T... x) { return xf_round_to_", type, "(xf_soft_", function, "(xf_soft_from_",
                type, "(x)...)); }");
}

std::string IndexText(const Expr& e, absl::FunctionRef<std::string(Var)> variable) {
  if (e.is_constant()) return Number(e.constant());
  if (e.kind() == Expr::Kind::kVar) {
    return e.var().kind == VarKind::kSymbol ? StrCat("s", e.var().index) : variable(e.var());
  }
  if (e.kind() == Expr::Kind::kSum) {
    std::vector<std::string> terms;
    for (const Term& term : e.terms()) {
      std::vector<std::string> factors;
      for (const Expr& factor : term.factors) factors.push_back(IndexText(factor, variable));
      if (term.coefficient != 1) factors.push_back(Number(term.coefficient));
      terms.push_back(absl::StrJoin(factors, " * "));
    }
    if (e.constant() != 0) terms.push_back(Number(e.constant()));
    return StrCat("(", absl::StrJoin(terms, " + "), ")");
  }
  const char* function = e.kind() == Expr::Kind::kFloorDiv ? "xf_floor_div"
                         : e.kind() == Expr::Kind::kMod    ? "xf_floor_mod"
                         : e.kind() == Expr::Kind::kMin    ? "xf_min_i64"
                                                           : "xf_max_i64";
  return Call(function, IndexText(e.lhs(), variable), IndexText(e.rhs(), variable));
}

Frame::Frame(const Phase& phase, const Context& context)
    : section(phase.section),
      tiling(phase.tiling),
      context(context),
      scalar_dialect(context.dialect),
      dependence(AnalyzeDependence(section)) {}

Shape Frame::ShapeOf(uint64_t axes) const {
  const bool lines = axes & Bit(tiling.line_axis), lanes = axes & Bit(tiling.lane_axis);
  const int words = context.device.alignment / 4;
  if (lines && lanes) return {tiling.line_axis, tiling.lane_axis, tiling.lines, tiling.lanes};
  if (lanes) return {.lane_axis = tiling.lane_axis, .pitch = tiling.lanes};
  return {.lane_axis = lines ? tiling.line_axis : -1,
          .pitch = static_cast<int>(RoundUp(lines ? tiling.lines : 1, words))};
}

std::string Frame::Granules(const Shape& shape) const {
  const int granule = context.device.granule;
  if (shape.size() <= granule) return StrCat(granule);
  if (shape.line_axis >= 0 && shape.pitch % granule == 0) return shape.Elements();
  return StrCat("(", shape.Elements(), " + ", granule - 1, ") / ", granule, " * ", granule);
}

Slot Frame::Allocate(int64_t elements, int element_bytes, Region region) {
  const int64_t bytes = RoundUp(elements, context.device.granule) * element_bytes;
  const int r = static_cast<int>(region);
  if (region != Region::kTemporary) {
    const int64_t start = std::exchange(used_[r], used_[r] + bytes);
    peak_[r] = std::max(peak_[r], used_[r]);
    return std::make_shared<std::string>(
        StrCat(region == Region::kInput ? "in + " : "out + ", start));
  }
  int64_t start = 0;
  for (const auto& [begin, end] : taken_) {
    if (begin - start >= bytes) break;
    start = end;
  }
  taken_[start] = start + bytes;
  peak_[r] = std::max(peak_[r], start + bytes);
  return Slot(new std::string(StrCat(start)), [this, start](const std::string* address) {
    taken_.erase(start);
    delete address;
  });
}

Value Frame::New(DType dtype, const Shape& shape, Region region) {
  return {.dtype = dtype,
          .shape = shape,
          .slot = Allocate(shape.size(), ByteSize(Held(dtype)), region),
          .transient = region == Region::kInput};
}

std::string Frame::Table(int lines, int pitch, int line_step, int lane_step) {
  const auto [entry, is_new] =
      tables_.try_emplace({lines, pitch, lines == 1 ? 0 : line_step, lane_step}, table_bytes_);
  if (is_new) table_bytes_ += RoundUp(int64_t{lines} * pitch, context.device.granule) * 4;
  return StrCat("tables + ", entry->second);
}

void Frame::Use(Unit unit) {
  if (std::exchange(unit_, unit) == unit) return;
  code.Line(unit == Unit::kScalar ? "xf_vector_to_scalar();" : "xf_scalar_to_vector();");
}

void Frame::BeginStep() {
  Use(Unit::kVector);
  used_ = {};
  code.Line("xf_before_loads(side);");
}

void Frame::EndStep() {
  code.Line("xf_after_stores(side);");
  code.Line("side ^= 1, in = inputs + side * input_bytes, out = outputs + side * output_bytes;");
}

bool Frame::Has(const std::string& function) const {
  return context.dialect.Function(function).has_value();
}

void Frame::Vector(const std::string& function, std::vector<std::string> arguments,
                   const Shape& shape) {
  Use(Unit::kVector);
  arguments.push_back(Granules(shape));
  const std::string definition = context.dialect.Function(function).value_or("");
  const size_t parameters = 1 + std::ranges::count(definition.substr(0, definition.find(')')), ',');
  std::vector<Slot> temporaries;
  while (arguments.size() < parameters) {
    arguments.push_back(*temporaries.emplace_back(Allocate(shape.size(), 4)));
  }
  code.Line(Call(function, absl::StrJoin(arguments, ", ")), ";");
}

void Frame::ForEach(const Shape& shape, absl::FunctionRef<void()> body) {
  Use(Unit::kScalar);
  scalar_loops += shape.lane_axis >= 0;
  std::string header;
  for (const int i : {shape.line_axis, shape.lane_axis}) {
    if (i < 0) continue;
    absl::StrAppend(&header, header.empty() ? "" : " ", "for (i32 j", i, " = 0; j", i, " < n", i,
                    "; ++j", i, ")");
  }
  code.Open(header);
  body();
  code.Close();
}

std::string Frame::Read(const Value& value, std::string position) const {
  if (!value.slot) return value.scalar;
  if (position.empty()) position = Position(value.shape);
  const std::string get = StrCat("xf_get<", Unsigned(Held(value.dtype)), ">");
  return simt::FromBits(value.dtype, Call(get, *value.slot, position));
}

void Frame::Write(const Value& value, const std::string& scalar, std::string position) {
  if (position.empty()) position = Position(value.shape);
  const DType held = Held(value.dtype);
  code.Line(Call(StrCat("xf_set<", Unsigned(held), ">"), *value.slot, position,
                 simt::ToBits(held, scalar)),
            ";");
}

std::string Frame::Index(const Expr& e, uint64_t looped) const {
  return IndexText(e, [&](Var var) {
    const int i = var.index;
    if (var.kind == VarKind::kValue) return Read(known.at(i));
    return looped & Bit(i) ? StrCat("(a", i, " + j", i, ")") : StrCat("a", i);
  });
}

std::string Frame::Holds(const Guard& guard, uint64_t looped) const {
  std::string all;
  for (const Expr& condition : guard) {
    all = simt::Both(all, StrCat("(", Index(condition, looped), " >= 0)"));
  }
  return all;
}

void Frame::Fill(const Value& value, const std::string& scalar, const std::string& count) {
  const DType held = Held(value.dtype);
  if (ByteSize(held) == 8) {
    Use(Unit::kScalar);
    code.Open(StrCat("for (i32 e = 0; e < ", count, "; ++e)"));
    Write(value, scalar, "e");
    return code.Close();
  }
  Use(Unit::kVector);
  code.Line(
      Call(StrCat("xf_fill<", Unsigned(held), ">"), *value.slot, simt::ToBits(held, scalar), count),
      ";");
}

Value Frame::Expand(const Value& value, const Shape& shape) {
  return value.slot && value.shape.axes() == shape.axes() ? value : Copy(value, shape);
}

Value Frame::Copy(const Value& value, const Shape& shape, Region region) {
  const Value copy = New(value.dtype, shape, region);
  const int bytes = ByteSize(Held(value.dtype));
  if (!value.slot) {
    Fill(copy, value.scalar, shape.Elements());
  } else if (value.shape.axes() == shape.axes()) {
    Use(Unit::kVector);
    code.Line(Call("xf_copy", *copy.slot, *value.slot, StrCat(Granules(shape), " * ", bytes)), ";");
  } else if (bytes == 8) {
    ForEach(shape, [&] { Write(copy, Read(value)); });
  } else {
    const std::string offsets =
        Table(shape.lines, shape.pitch, value.shape.stride(shape.line_axis) * bytes,
              value.shape.stride(shape.lane_axis) * bytes);
    Use(Unit::kVector);
    code.Line(Call(StrCat("xf_gather<u", bytes * 8, ">"), *copy.slot, *value.slot, offsets,
                   shape.Elements()),
              ";");
  }
  return copy;
}

std::string Frame::Declarations() const {
  const auto [temporaries, input, output] = peak_;
  simt::Code start;
  start.Line("const u32 tables = ", temporaries, ", inputs = tables + ", table_bytes_,
             ", input_bytes = ", input, ";");
  start.Line("const u32 outputs = inputs + 2 * input_bytes, output_bytes = ", output, ";");
  start.Line("u32 side = 0, in = inputs, out = outputs;");
  start.Line("xf_begin();");
  for (const auto& [table, offset] : tables_) {
    start.Line(Call("xf_ramp", StrCat("tables + ", offset), absl::StrJoin(table, ", "),
                    context.device.alignment / 4),
               ";");
  }
  return start.text();
}

int64_t Frame::scratch_bytes() const { return peak_[0] + table_bytes_ + 2 * (peak_[1] + peak_[2]); }

}  // namespace crossfuse::tile
