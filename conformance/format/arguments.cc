#include "crossfuse/conformance/arguments.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <numbers>
#include <numeric>

#include "absl/strings/str_split.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/planning.h"
#include "crossfuse/internal/reference_parts.h"
#include "crossfuse/text.h"
#include "format/random.h"

namespace crossfuse::conformance {
namespace {

using reference::FromDouble;
using reference::FromInt;

// Gives the element at a row-major position.
using Generator = std::function<uint64_t(int64_t position, Random& random)>;

constexpr int64_t kDefaultSymbol = 64;
constexpr int64_t kSpecials = 32;

// The values at which implementations go wrong; there are kSpecials of them.
std::vector<uint64_t> SpecialValues(DType dtype) {
  std::vector<uint64_t> values;
  const uint64_t top = uint64_t{1} << (BitWidth(dtype) - 1);
  if (!IsFloat(dtype)) {
    for (const int64_t v : {0,  1,  -1, 2,   -2,  3,   -3,  7,   8,   15,   16,    31,
                            32, 63, 64, -64, 100, 128, 255, 256, 257, 2049, 65520, (1 << 24) + 1}) {
      values.push_back(FromInt(dtype, v));
    }
    for (const uint64_t v : {top, top + 1, top - 1, top - 2, top / 2, top / 2 + (top >> 25) + 1,
                             0x5555555555555555UL, 0xAAAAAAAAAAAAAAAAUL}) {
      values.push_back(FromInt(dtype, static_cast<int64_t>(v)));
    }
    return values;
  }
  const uint64_t infinity = FromDouble(dtype, INFINITY), one = FromDouble(dtype, 1);
  const uint64_t least_normal = infinity & -infinity;
  for (const uint64_t bits :
       {uint64_t{0}, uint64_t{1}, least_normal, infinity - 1, infinity, one, FromDouble(dtype, 0.5),
        FromDouble(dtype, 2.5), FromDouble(dtype, 3), FromDouble(dtype, 0x1p31)}) {
    values.insert(values.end(), {bits, bits | top});
  }
  values.insert(values.end(), {least_normal - 1, one - 1, one + 1});
  for (const double v :
       {double{NAN}, 1.5, 2.0, std::numbers::pi, 88.75, -100.0, 257.0, 65520.0, 0x1p63}) {
    values.push_back(FromDouble(dtype, v));
  }
  return values;
}

uint64_t RandomBits(DType dtype, Random& random) {
  return random.Bits() >> (dtype == DType::kBool ? 63 : 64 - BitWidth(dtype));
}

// Mostly of moderate size, and otherwise anything.
uint64_t WideValue(DType dtype, Random& random) {
  if (random.Percent(25) || dtype == DType::kBool) return RandomBits(dtype, random);
  if (!IsFloat(dtype)) return FromInt(dtype, random.Between(-70, 70));
  const double unit = 2 * random.Unit() - 1;
  return FromDouble(dtype, std::ldexp(unit, random.Below(12) - 4));
}

absl::StatusOr<Generator> ParseFill(DType dtype, absl::string_view fill) {
  if (fill.empty()) fill = IsFloat(dtype) ? "normal:0:1" : "bits";
  const std::vector<absl::string_view> words = absl::StrSplit(fill, ':');
  const absl::string_view kind = words[0];
  DType parameter_type = dtype;
  if (kind == "normal" || kind == "uniform") parameter_type = DType::kF64;
  if (kind == "integers" || kind == "special") parameter_type = DType::kI64;
  std::vector<Literal> p;
  for (size_t i = 1; i < words.size(); ++i) {
    XF_ASSIGN_OR_RETURN(p.emplace_back(), ParseLiteral(parameter_type, words[i]));
  }
  if (kind == "normal" && p.size() == 2) {
    return [=, mean = p[0].AsDouble(), deviation = p[1].AsDouble()](int64_t, Random& random) {
      const double radius = std::sqrt(-2 * std::log(1 - random.Unit()));
      const double angle = 2 * std::numbers::pi * random.Unit();
      return FromDouble(dtype, mean + deviation * radius * std::cos(angle));
    };
  }
  if (kind == "uniform" && p.size() == 2) {
    return [=, low = p[0].AsDouble(), high = p[1].AsDouble()](int64_t, Random& random) {
      return FromDouble(dtype, low + (high - low) * random.Unit());
    };
  }
  if (kind == "integers" && p.size() == 2 && p[0].AsInt() <= p[1].AsInt()) {
    return [=, low = p[0].AsInt(), high = p[1].AsInt()](int64_t, Random& random) {
      return FromInt(dtype, random.Between(low, high));
    };
  }
  if (kind == "values" && !p.empty()) {
    return [=](int64_t position, Random&) { return p[position % p.size()].bits; };
  }
  if (kind == "choice" && !p.empty()) {
    return [=](int64_t, Random& random) { return random.Pick(p).bits; };
  }
  if (kind == "bits" && p.empty()) {
    return [=](int64_t, Random& random) { return RandomBits(dtype, random); };
  }
  if (kind == "special" && p.size() <= 1) {
    const int64_t operand = p.empty() ? -1 : p[0].AsInt();
    return [=, values = SpecialValues(dtype)](int64_t position, Random& random) {
      if (operand < 0) return random.Percent(25) ? random.Pick(values) : WideValue(dtype, random);
      if (position >= kSpecials * kSpecials) return WideValue(dtype, random);
      if (operand > 1) return random.Pick(values);
      return values[operand == 0 ? position % kSpecials : position / kSpecials];
    };
  }
  return Invalid("the fill '", fill,
                 "' is not one of normal:MEAN:DEVIATION, uniform:LOW:HIGH, integers:LOW:HIGH, "
                 "values:A:B..., choice:A:B..., bits and special[:OPERAND]");
}

absl::StatusOr<Generator> FromData(DType dtype, absl::string_view data) {
  const int bytes = ByteSize(dtype);
  if (data.size() % bytes != 0) return Invalid("its data is not a whole number of elements");
  if (dtype == DType::kBool && std::ranges::any_of(data, [](uint8_t byte) { return byte > 1; })) {
    return Invalid("its data has a bool that is neither 0 nor 1");
  }
  return [=](int64_t position, Random&) {
    return reference::LoadBits(data.data(), bytes, position % (std::ssize(data) / bytes));
  };
}

// The tensor without the repeats along its dims of stride 0.
Tensor Distinct(Tensor tensor) {
  for (int d = 0; d < tensor.rank(); ++d) {
    if (tensor.strides[d] == 0) tensor.sizes[d] = std::min<int64_t>(tensor.sizes[d], 1);
  }
  return tensor;
}

absl::StatusOr<Sizes> StridesFor(const InputSpec& spec, const Sizes& sizes) {
  for (const auto* list : {&spec.order, &spec.steps, &spec.gaps, &spec.strides}) {
    if (!list->empty() && list->size() != sizes.size()) {
      return Invalid("its layout needs ", sizes.size(), " entries, not ", list->size());
    }
  }
  if (!spec.strides.empty()) return Sizes(spec.strides.begin(), spec.strides.end());
  std::vector<int64_t> order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  if (!spec.order.empty()) {
    if (!std::is_permutation(order.begin(), order.end(), spec.order.begin())) {
      return Invalid("its order must name each dim once");
    }
    order = spec.order;
  }
  Sizes strides(sizes.size(), 0);
  int64_t extent = 1;
  for (auto d = order.rbegin(); d != order.rend(); ++d) {
    const int64_t step = spec.steps.empty() ? 1 : spec.steps[*d];
    if (step == 0) continue;
    if (__builtin_mul_overflow(extent, step, &strides[*d]) ||
        __builtin_mul_overflow(strides[*d], std::max<int64_t>(sizes[*d], 1), &extent) ||
        __builtin_add_overflow(extent, spec.gaps.empty() ? 0 : spec.gaps[*d], &extent)) {
      return Invalid("its size does not fit in 64 bits");
    }
  }
  return strides;
}

absl::StatusOr<Tensor> MakeTensor(const Case& c, const Node& node,
                                  absl::Span<const int64_t> symbols, bool elements) {
  static const InputSpec& kDefault = *new InputSpec;
  const auto found = c.inputs.find(node.name);
  const InputSpec& spec = found == c.inputs.end() ? kDefault : found->second;
  XF_ASSIGN_OR_RETURN(const Generator generate, spec.data.empty()
                                                    ? ParseFill(node.dtype, spec.fill)
                                                    : FromData(node.dtype, spec.data));
  Sizes sizes;
  for (const Expr& size : node.shape) {
    if (sizes.emplace_back(Evaluate(size, symbols)) < 0) {
      return Invalid("its size ", c.graph.Describe(size), " is ", sizes.back());
    }
  }
  XF_ASSIGN_OR_RETURN(const Sizes strides, StridesFor(spec, sizes));
  // An extra dim of two elements reserves the room before the first.
  Sizes padded_sizes = sizes, padded_strides = strides;
  padded_sizes.push_back(2);
  padded_strides.push_back(spec.offset);
  Tensor tensor{.dtype = node.dtype, .sizes = padded_sizes, .strides = padded_strides};
  XF_RETURN_IF_ERROR(tensor.CheckLayout());
  if (elements) {
    XF_ASSIGN_OR_RETURN(tensor, Tensor::Empty(node.dtype, padded_sizes, padded_strides));
    const int poison = IsFloat(node.dtype) ? 0xFF : node.dtype == DType::kBool ? 1 : 0xA5;
    std::memset(tensor.data(), poison, tensor.span_bytes());
  }
  const int bytes = ByteSize(node.dtype);
  if (tensor.numel() > 0) tensor.offset += spec.offset * bytes;
  tensor.sizes = sizes;
  tensor.strides = strides;
  if (!elements) return tensor;

  // Seeded by name, an input keeps its values while the graph around it is reduced.
  uint64_t seed = c.seed;
  for (const char letter : node.name) seed = Random(seed + letter).Bits();
  // A scalar differs from round to round, which shows one that was baked into a kernel.
  for (const int64_t value : node.kind == NodeKind::kScalar ? symbols : symbols.first(0)) {
    seed = Random(seed + value).Bits();
  }
  Random random(node.name.empty() ? seed + node.ref : seed);
  const Tensor distinct = Distinct(tensor);
  XF_ASSIGN_OR_RETURN(const Tensor dense, reference::RowMajor(distinct));
  const uint64_t one = FromInt(node.dtype, 1);
  for (int64_t i = 0, count = dense.numel(); i < count; ++i) {
    const uint64_t bits = generate(i, random);
    reference::StoreBits(dense.data(), bytes, i, spec.nonzero && bits == 0 ? one : bits);
  }
  if (dense.base != tensor.base) reference::Copy(dense, distinct);
  return tensor;
}

absl::StatusOr<CaseArguments> ArgumentsOf(const Case& c, const Round& round, bool elements) {
  CaseArguments arguments;
  for (const SymbolInfo& symbol : c.graph.symbols()) {
    const auto given = round.find(symbol.name);
    const int64_t value = given != round.end()
                              ? given->second
                              : std::clamp(kDefaultSymbol, symbol.expr.min(), symbol.expr.max());
    if (value < symbol.expr.min() || value > symbol.expr.max()) {
      return Invalid(symbol.name, " is ", value, ", but must be at ",
                     value < symbol.expr.min() ? "least " : "most ",
                     std::clamp(value, symbol.expr.min(), symbol.expr.max()));
    }
    arguments.symbols.push_back(value);
    arguments.given_symbols.emplace_back(value);
  }
  for (int id = 0; id < c.graph.size(); ++id) {
    const Node& node = c.graph.node(id);
    if (node.kind != NodeKind::kInput && node.kind != NodeKind::kScalar) continue;
    const absl::StatusOr<Tensor> tensor =
        MakeTensor(c, node, arguments.symbols, elements || node.kind == NodeKind::kScalar);
    XF_RETURN_IF_ERROR(WithContext(tensor.status(), absl::StrCat("input '", node.name, "'")));
    if (node.kind == NodeKind::kInput) {
      arguments.inputs.push_back(*tensor);
    } else {
      arguments.scalars.push_back(
          {node.dtype, reference::LoadBits(tensor->data(), ByteSize(node.dtype), 0)});
    }
  }
  XF_RETURN_IF_ERROR(BindSymbols(c.graph, arguments.View()).status());
  return arguments;
}

}  // namespace

absl::StatusOr<std::string> DataOf(const Tensor& tensor) {
  XF_ASSIGN_OR_RETURN(const Tensor dense, reference::RowMajor(Distinct(tensor)));
  return std::string(static_cast<const char*>(dense.data()), dense.span_bytes());
}

absl::StatusOr<CaseArguments> MakeArguments(const Case& c, const Round& round) {
  return ArgumentsOf(c, round, /*elements=*/true);
}

absl::StatusOr<CaseArguments> LayOutArguments(const Case& c, const Round& round) {
  return ArgumentsOf(c, round, /*elements=*/false);
}

}  // namespace crossfuse::conformance
