#include "operator.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include <algorithm>
#include <bit>

#include "absl/container/fixed_array.h"

namespace crossfuse::python {
namespace {

std::optional<Boxed> AsInteger(nb::handle value) {
  int64_t integer = 0;
  if (!PyLong_CheckExact(value.ptr()) || !nb::try_cast(value, integer)) return std::nullopt;
  return static_cast<Boxed>(integer);
}

// A schema's defaults hold these as the numbers that they are inside PyTorch.
std::optional<Boxed> AsCode(int32_t (*read)(void*, int32_t*), nb::handle value) {
  if (PyLong_CheckExact(value.ptr())) return AsInteger(value);
  int32_t code = 0;
  if (!read || read(value.ptr(), &code) != 0) return std::nullopt;
  return static_cast<uint32_t>(code);
}

TorchTensor* Unbox(Boxed tensor) { return reinterpret_cast<TorchTensor*>(tensor); }

}  // namespace

std::optional<Boxed> Operator::ParseConstant(char type, nb::handle value) {
  const StableApi& api = *StableApi::Get();
  switch (type) {
    case 'i': return AsInteger(value);
    case 'f':
      if (!PyFloat_CheckExact(value.ptr()) && !AsInteger(value)) return std::nullopt;
      return std::bit_cast<Boxed>(PyFloat_AsDouble(value.ptr()));
    case 'b':
      return PyBool_Check(value.ptr()) ? std::optional<Boxed>(value.is(Py_True)) : std::nullopt;
    case 'd': return AsCode(api.dtype_of, value);
    case 'l': return AsCode(api.layout_of, value);
    case 'm': return AsCode(api.memory_format_of, value);
    case 'D': {
      uint32_t device = 0;
      int32_t index = 0;
      if (api.parse_device(nb::str(value).c_str(), &device, &index) != 0) return std::nullopt;
      return Boxed{device} << 32 | static_cast<uint32_t>(index);
    }
    default: return std::nullopt;
  }
}

std::optional<Operator::Argument> Operator::Parse(absl::string_view type, nb::handle pattern) {
  using enum Argument::Kind;
  if (type.empty()) return std::nullopt;
  if (type[0] == '?' && pattern.is_none()) return Argument{};
  if (type[0] == '?' || type[0] == '[') {
    const bool list = type[0] == '[';
    if (list && !PyList_Check(pattern.ptr()) && !PyTuple_Check(pattern.ptr())) return std::nullopt;
    Argument argument{list ? kList : kOptional};
    for (nb::handle item : list ? nb::tuple(pattern) : nb::make_tuple(pattern)) {
      std::optional<Argument> parsed = Parse(type.substr(1), item);
      if (!parsed) return std::nullopt;
      argument.items.push_back(*std::move(parsed));
    }
    return argument;
  }
  if (nb::isinstance<SlotRef>(pattern)) {
    if (type != "T" && type != "i") return std::nullopt;
    return Argument{type == "T" ? kTensorInSlot : kIntegerInSlot,
                    static_cast<Boxed>(nb::cast<SlotRef>(pattern).index)};
  }
  if (type == "T" && nb::isinstance<TensorRef>(pattern)) {
    return Argument{kTensor, static_cast<Boxed>(nb::cast<TensorRef>(pattern).index)};
  }
  if (type == "i" && nb::isinstance<Expr>(pattern)) {
    return Argument{.kind = kSize, .size = nb::cast<Expr>(pattern)};
  }
  if (type == "s" && PyUnicode_Check(pattern.ptr())) {
    return Argument{.kind = kString, .text = nb::cast<std::string>(pattern)};
  }
  const std::optional<Boxed> bits = ParseConstant(type[0], pattern);
  if (!bits) return std::nullopt;
  return Argument{kConstant, *bits};
}

std::optional<Operator> Operator::Make(std::string name, std::string overload, nb::list arguments,
                                       std::string results) {
  const StableApi* api = StableApi::Get();
  if (!api || results.find_first_not_of("Ti") != results.npos) return std::nullopt;
  Operator made;
  // The interface has no form for a Scalar, but it has a function of its own for this operator.
  made.is_addmm_ = name == "aten::addmm" && overload.empty() && api->addmm_out;
  for (nb::handle argument : arguments) {
    const auto [type, pattern] = nb::cast<std::pair<std::string, nb::object>>(argument);
    if (made.is_addmm_ && made.arguments_.size() == 3 && AsInteger(pattern) == 1) continue;
    std::optional<Argument> parsed = Parse(type, pattern);
    if (!parsed) return std::nullopt;
    made.arguments_.push_back(*std::move(parsed));
  }
  made.name_ = std::move(name);
  made.overload_ = std::move(overload);
  made.results_ = std::move(results);
  return made;
}

bool Operator::Accepts(const Argument& argument, const Ingredients& from) {
  const size_t index = argument.bits;
  switch (argument.kind) {
    using enum Argument::Kind;
    case kTensor: return index < from.tensors.size() && from.torch.IsPlain(from.tensors[index]);
    case kTensorInSlot: return from.slots[index] && from.torch.IsPlain(from.slots[index]);
    case kIntegerInSlot: return from.slots[index] && AsInteger(from.slots[index]);
    default:
      return std::ranges::all_of(argument.items,
                                 [&](const Argument& x) { return Accepts(x, from); });
  }
}

bool Operator::Accepts(const Ingredients& from) const {
  return std::ranges::all_of(arguments_, [&](const Argument& x) { return Accepts(x, from); });
}

// The operator takes over all that this makes.
Boxed Operator::Box(const Argument& argument, const Ingredients& from) {
  const StableApi& api = *StableApi::Get();
  void* made = nullptr;
  switch (argument.kind) {
    using enum Argument::Kind;
    case kConstant: return argument.bits;
    case kSize: return Evaluate(argument.size, from.symbols);
    case kIntegerInSlot: return nb::cast<int64_t>(from.slots[argument.bits]);
    case kString: Require(api.new_string(argument.text.data(), argument.text.size(), &made)); break;
    case kTensor:
      made = from.torch.ToHandle(from.tensors[argument.bits], from.escapes, from.surroundings)
                 .release();
      break;
    case kTensorInSlot: made = from.torch.ToHandle(from.slots[argument.bits]).release(); break;
    case kOptional: {
      Boxed* content = nullptr;
      Require(api.new_optional(&content));
      *content = Box(argument.items[0], from);
      made = content;
      break;
    }
    case kList:
      Require(api.new_list(argument.items.size(), &made));
      for (const Argument& item : argument.items) Require(api.append(made, Box(item, from)));
  }
  return reinterpret_cast<Boxed>(made);
}

bool Operator::RunAddmm(const Ingredients& from, absl::Span<const Tensor> wanted,
                        Results& results) const {
  if (wanted.empty() || !IsFloat(wanted[0].dtype) || wanted[0].rank() != 2) return false;
  Handle out = from.torch.AllocateHandle(wanted[0].dtype, wanted[0].sizes, wanted[0].strides);
  if (!out) return false;
  const auto operand = [&](int i) { return Handle(Unbox(Box(arguments_[i], from))); };
  const Handle bias = operand(0), a = operand(1), b = operand(2);
  const Unlocked unlocked;
  if (StableApi::Get()->addmm_out(out.get(), bias.get(), a.get(), b.get(), 1, 1) != 0) return false;
  results.push_back({std::move(out)});
  return true;
}

bool Operator::Run(const Ingredients& from, absl::Span<const Tensor> wanted,
                   Results& results) const {
  if (is_addmm_) return RunAddmm(from, wanted, results);
  absl::FixedArray<Boxed, 24> stack(std::max(arguments_.size(), results_.size()));
  for (size_t i = 0; i < arguments_.size(); ++i) stack[i] = Box(arguments_[i], from);
  const Unlocked unlocked;
  if (StableApi::Get()->call_dispatcher(name_.c_str(), overload_.c_str(), stack.data(),
                                        StableApi::kVersion) != 0) {
    return false;
  }
  for (size_t i = 0; i < results_.size(); ++i) {
    results.push_back(results_[i] == 'T' ? Result{Handle(Unbox(stack[i]))}
                                         : Result{.integer = static_cast<int64_t>(stack[i])});
  }
  return true;
}

}  // namespace crossfuse::python
