// How to build a Python object during a run: an argument of a call, or an output.
#pragma once

#include <vector>

#include "absl/types/span.h"
#include "bindings.h"
#include "crossfuse/device_api/expr.h"
#include "torch_tensors.h"

namespace crossfuse::python {

// Stands for one of a call's operands, or one of the program's outputs.
struct TensorRef {
  int index;
};

// Stands for an object that only PyTorch understands: an argument, a constant or a call's result.
struct SlotRef {
  int index;
};

struct Ingredients {
  const TorchTensors& torch;
  absl::Span<const Tensor> tensors;
  absl::Span<const nb::object> slots;
  absl::Span<const int64_t> symbols;
  bool escapes;  // See TorchTensors::Wrap.
  Surroundings& surroundings;
};

class Recipe {
 public:
  // From nested lists, tuples and dicts whose leaves are references, Exprs and constants.
  explicit Recipe(nb::handle pattern);

  nb::object Build(const Ingredients& from) const;
  // Appends each slot that Build reads.
  void ListSlots(std::vector<int>& slots) const;

 private:
  enum class Kind : uint8_t { kConstant, kTensor, kSlot, kSize, kList, kTuple, kDict };

  Kind kind_ = Kind::kConstant;
  nb::object constant_;
  size_t index_ = 0;
  Expr size_;
  std::vector<Recipe> items_;  // A dict's keys and values alternate.
};

}  // namespace crossfuse::python
