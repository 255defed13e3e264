// Graph building from Python. A mistake raises at once and leaves the graph usable.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <functional>

#include "bindings.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/graph.h"
#include "crossfuse/internal/coverage.h"
#include "crossfuse/ops.h"
#include "crossfuse/text.h"

namespace crossfuse::python {
namespace {

using namespace nb::literals;

ops::Operand ToOperand(nb::handle object) {
  if (nb::isinstance<Value>(object)) return nb::cast<Value>(object);
  if (PyFloat_Check(object.ptr())) return PyFloat_AsDouble(object.ptr());
  if (!PyLong_Check(object.ptr())) Raise(Invalid("an operand is a value, an int or a float"));
  int overflow = 0;
  const int64_t number = PyLong_AsLongLongAndOverflow(object.ptr(), &overflow);
  if (overflow) Raise(Invalid("an integer operand does not fit in 64 bits"));
  return number;
}

// How Python passes a parameter of type T.
template <typename T>
struct Parameter {
  using Type = T;
  static T Convert(T value) { return std::forward<T>(value); }
};
template <>
struct Parameter<ops::Operand> {
  using Type = nb::handle;
  static ops::Operand Convert(nb::handle object) { return ToOperand(object); }
};
template <>
struct Parameter<absl::string_view> {
  using Type = const std::string&;
  static absl::string_view Convert(const std::string& text) { return text; }
};

template <typename Result, typename... Parameters, typename Function>
auto RaisingCall(Function function) {
  return [function](Graph& g, typename Parameter<Parameters>::Type... arguments) -> Result {
    auto check = [&g] {
      if (!g.status().ok()) Raise(g.TakeStatus());
    };
    if constexpr (std::is_void_v<Result>) {
      std::invoke(function, g, Parameter<Parameters>::Convert(arguments)...);
      check();
    } else {
      Result result = std::invoke(function, g, Parameter<Parameters>::Convert(arguments)...);
      check();
      return result;
    }
  };
}
template <typename Result, typename... Parameters>
auto Raising(Result (Graph::*method)(Parameters...)) {
  return RaisingCall<Result, Parameters...>(method);
}
template <typename Result, typename... Parameters>
auto Raising(Result (*function)(Graph&, Parameters...)) {
  return RaisingCall<Result, Parameters...>(function);
}

Value Apply(Graph& g, const std::string& name, nb::args arguments) {
  const std::optional<Op> op = ParseOp(name);
  if (!op) return g.Fail(name, "there is no such op");
  std::vector<ops::Operand> operands;
  for (nb::handle argument : arguments) operands.push_back(ToOperand(argument));
  return ops::Apply(g, *op, operands);
}

using Parts = std::pair<Value, Value>;

Parts ApplyComplex(Graph& g, const std::string& name, const std::vector<Parts>& pairs) {
  const std::optional<Op> op = ParseOp(name);
  if (!op) return {g.Fail(name, "there is no such op"), {}};
  std::vector<ops::Complex> operands;
  operands.reserve(pairs.size());
  for (const auto& [real, imag] : pairs) operands.push_back({real, imag});
  const auto [real, imag] = ops::ApplyComplex(g, *op, operands);
  return {real, imag};
}

using DimPairs = std::pair<Dims, Dims>;  // Of a, and of b.

Value Contract(Graph& g, Value a, Value b, DType dtype, DimPairs summed, DimPairs batch) {
  return g.Contract(a, b,
                    {std::move(batch.first), std::move(batch.second), std::move(summed.first),
                     std::move(summed.second)},
                    dtype);
}

std::pair<Value, Value> SoftmaxContract(Graph& g, Value scores, Value values, int batch,
                                        std::optional<Expr> diagonal) {
  const auto [output, log_sum_exp] = g.SoftmaxContract(scores, values, batch, diagonal);
  return {output, log_sum_exp};
}

std::pair<Value, Value> Attention(Graph& g, Value query, Value key, Value value,
                                  std::optional<Value> mask, std::optional<Expr> diagonal,
                                  std::optional<double> scale) {
  const auto [output, log_sum_exp] = ops::Attention(g, query, key, value, {mask, diagonal, scale});
  return {output, log_sum_exp};
}

std::vector<Value> AttentionBackward(Graph& g, Value gradient, Value query, Value key, Value value,
                                     Value output, Value log_sum_exp, std::optional<Value> mask,
                                     std::optional<Expr> diagonal, std::optional<double> scale) {
  const ops::AttentionGradients found = ops::AttentionBackward(
      g, gradient, query, key, value, {output, log_sum_exp}, {mask, diagonal, scale});
  return {found.query, found.key, found.value};
}

void BindExpr(nb::module_& m) {
  using E = const Expr&;
  nb::class_<Expr>(m, "Expr")
      .def(nb::init_implicit<int64_t>())
      .def_prop_ro("constant",
                   [](E e) { return e.is_constant() ? std::optional(e.constant()) : std::nullopt; })
      .def_prop_ro("lowest", &Expr::min)
      .def_prop_ro("highest", &Expr::max)
      .def("min", [](E a, E b) { return Min(a, b); })
      .def("max", [](E a, E b) { return Max(a, b); })
      .def("__add__", [](E a, E b) { return a + b; })
      .def("__radd__", [](E a, E b) { return b + a; })
      .def("__sub__", [](E a, E b) { return a - b; })
      .def("__rsub__", [](E a, E b) { return b - a; })
      .def("__mul__", [](E a, E b) { return a * b; })
      .def("__rmul__", [](E a, E b) { return b * a; })
      .def("__floordiv__", [](E a, E b) { return FloorDiv(a, b); })
      .def("__mod__", [](E a, E b) { return Mod(a, b); })
      .def("__neg__", [](E a) { return -a; })
      .def(
          "__eq__", [](E a, E b) { return a == b; }, nb::is_operator())
      .def("__hash__", [](E a) { return a.is_constant() ? a.constant() : a.hash() >> 1; })
      .def("__repr__", [](E a) { return ToString(a); });
}

void BindEnums(nb::module_& m) {
  nb::enum_<DType> dtype(m, "DType");
  for (DType value : kAllDTypes) dtype.value(std::string(Name(value)).c_str(), value);
  nb::enum_<ops::Float8>(m, "Float8")
      .value("e4m3fn", ops::Float8::kE4M3FN)
      .value("e5m2", ops::Float8::kE5M2)
      .value("e8m0fnu", ops::Float8::kE8M0FNU);
  nb::enum_<Reduction>(m, "Reduction")
      .value("sum", Reduction::kSum)
      .value("prod", Reduction::kProd)
      .value("min", Reduction::kMin)
      .value("max", Reduction::kMax)
      .value("argmin", Reduction::kArgMin)
      .value("argmax", Reduction::kArgMax);
}

void BindPrimitives(nb::class_<Graph>& graph) {
  graph.def(nb::init<>())
      .def("__str__", &PrintGraph)
      .def(
          "set_label",
          [](Graph& g, std::string op, std::string location, std::string message) {
            g.SetLabel({std::move(op), std::move(location), std::move(message)});
          },
          "op"_a, "location"_a = "", "message"_a = "")
      .def("node_count", &Graph::size)
      .def("dtype", &Graph::dtype)
      .def("shape", &Graph::shape)
      .def("fully_computed", &FindFullyComputed)
      .def("symbol", Raising(&Graph::Symbol))
      .def("require", Raising(&Graph::Require))
      .def("input", Raising(&Graph::Input))
      .def("scalar", Raising(&Graph::Scalar))
      .def("size", Raising(&Graph::Size))
      .def("iota", Raising(&Graph::Iota))
      .def("bitcast", Raising(&Graph::Bitcast))
      .def("scan", Raising(&Graph::Scan))
      .def("argsort", Raising(&Graph::ArgSort), "x"_a, "dim"_a, "descending"_a, "first"_a,
           "count"_a)
      .def("contract", Raising(&Contract), "a"_a, "b"_a, "dtype"_a, "summed"_a,
           "batch"_a = DimPairs())
      .def("softmax_contract", Raising(&SoftmaxContract), "scores"_a, "values"_a, "batch"_a,
           "diagonal"_a = nb::none())
      .def("reshape", Raising(&Graph::Reshape))
      .def("permute", Raising(&Graph::Permute))
      .def("broadcast", Raising(&Graph::Broadcast))
      .def("pad", Raising(&Graph::Pad))
      .def("cat", Raising(&Graph::Cat))
      .def("gather", Raising(&Graph::Gather))
      .def("scatter", Raising(&Graph::Scatter), "x"_a, "updates"_a, "indices"_a, "dims"_a,
           "combine"_a.none())
      .def("materialize", Raising(&Graph::Materialize))
      .def("alias", Raising(&Graph::Alias))
      .def("call",
           Raising(+[](Graph& g, absl::string_view name, std::vector<Value> operands, bool pure) {
             return g.Call(name, std::move(operands), {.pure = pure});
           }),
           nb::arg("name"), nb::arg("operands"), nb::arg("pure") = false)
      .def("result", Raising(&Graph::Result))
      .def("output", Raising(&Graph::Output))
      .def("update", Raising(&Graph::Update));
}

void BindComposites(nb::module_& m, nb::class_<Graph>& graph) {
  nb::class_<ops::Moments>(m, "Moments")
      .def_ro("variance", &ops::Moments::variance)
      .def_ro("mean", &ops::Moments::mean);
  nb::class_<ops::Normalized>(m, "Normalized")
      .def_ro("result", &ops::Normalized::result)
      .def_ro("mean", &ops::Normalized::mean)
      .def_ro("inverse_deviation", &ops::Normalized::inverse_deviation);

  nb::class_<ops::Maxima>(m, "Maxima")
      .def_ro("values", &ops::Maxima::values)
      .def_ro("positions", &ops::Maxima::positions);
  using Integers = std::vector<int64_t>;
  nb::class_<ops::Sliding>(m, "Sliding").def(nb::init<Integers, Integers, Integers, Shape>());
  nb::class_<ops::Divisor>(m, "Divisor")
      .def(nb::init<bool, std::optional<int64_t>>(), "counts_padding"_a, "fixed"_a.none());

  graph.def("apply", Raising(&Apply))
      .def("cast", Raising(&ops::Convert))
      .def("widen", Raising(&ops::Widen))
      .def("full", Raising(&ops::Full))
      .def("broadcast_to", Raising(&ops::BroadcastTo))
      .def("floor_divide", Raising(&ops::FloorDivide))
      .def("remainder", Raising(&ops::Remainder))
      .def("trunc_divide", Raising(&ops::TruncDivide))
      .def("power", Raising(&ops::Power))
      .def("isnan", Raising(&ops::IsNan))
      .def("isinf", Raising(&ops::IsInf))
      .def("signbit", Raising(&ops::SignBit))
      .def("sign", Raising(&ops::Sign))
      .def("lerp", Raising(&ops::Lerp))
      .def("next_after", Raising(&ops::NextAfter))
      .def("gcd", Raising(&ops::Gcd))
      .def("special", Raising(&ops::Special))
      .def("polygamma", Raising(&ops::Polygamma))
      .def("zeta", Raising(&ops::Zeta))
      .def("apply_complex", Raising(&ApplyComplex))
      .def("search_sorted", Raising(&ops::SearchSorted))
      .def("encode_float8", Raising(&ops::EncodeFloat8))
      .def("decode_float8", Raising(&ops::DecodeFloat8))
      .def("relu", Raising(&ops::Relu))
      .def("sigmoid", Raising(&ops::Sigmoid))
      .def("silu", Raising(&ops::Silu))
      .def("gelu", Raising(&ops::Gelu))
      .def("gelu_tanh", Raising(&ops::GeluTanh))
      .def("reduce", Raising(&ops::Reduce))
      .def("any", Raising(&ops::Any))
      .def("all", Raising(&ops::All))
      .def("mean", Raising(&ops::Mean))
      .def("var_mean", Raising(&ops::VarMean))
      .def("softmax", Raising(&ops::Softmax))
      .def("log_softmax", Raising(&ops::LogSoftmax))
      .def("normalize", Raising(&ops::Normalize), "x"_a, "dims"_a, "weight"_a.none(),
           "bias"_a.none(), "epsilon"_a)
      .def("attention", Raising(&Attention), "query"_a, "key"_a, "value"_a, "mask"_a.none(),
           "diagonal"_a.none(), "scale"_a.none())
      .def("attention_backward", Raising(&AttentionBackward), "gradient"_a, "query"_a, "key"_a,
           "value"_a, "output"_a, "log_sum_exp"_a, "mask"_a.none(), "diagonal"_a.none(),
           "scale"_a.none())
      .def("flip", Raising(&ops::Flip))
      .def("narrow", Raising(&ops::Narrow))
      .def("replace_slice", Raising(&ops::ReplaceSlice))
      .def("windows", Raising(&ops::Windows))
      .def("convolution", Raising(&ops::Convolution), "x"_a, "weight"_a, "bias"_a.none(),
           "sliding"_a, "groups"_a)
      .def("transposed_convolution", Raising(&ops::TransposedConvolution), "x"_a, "weight"_a,
           "bias"_a.none(), "sliding"_a, "groups"_a)
      .def("convolution_weight_gradient", Raising(&ops::ConvolutionWeightGradient))
      .def("max_pool", Raising(&ops::MaxPool))
      .def("average_pool", Raising(&ops::AveragePool))
      .def("average_pool_gradient", Raising(&ops::AveragePoolGradient))
      .def("uniform", Raising(&ops::Uniform))
      .def("normal", Raising(&ops::Normal));
}

}  // namespace

void BindGraph(nb::module_& m) {
  BindExpr(m);
  BindEnums(m);
  nb::class_<Value>(m, "Value").def(nb::init<>()).def_ro("id", &Value::id);
  nb::class_<Graph> graph(m, "Graph");
  BindPrimitives(graph);
  BindComposites(m, graph);
}

}  // namespace crossfuse::python
