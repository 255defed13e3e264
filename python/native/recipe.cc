#include "recipe.h"

#include <algorithm>

namespace crossfuse::python {

Recipe::Recipe(nb::handle pattern) : constant_(nb::borrow(pattern)) {
  if (nb::isinstance<TensorRef>(pattern)) {
    kind_ = Kind::kTensor;
    index_ = nb::cast<TensorRef>(pattern).index;
  } else if (nb::isinstance<SlotRef>(pattern)) {
    kind_ = Kind::kSlot;
    index_ = nb::cast<SlotRef>(pattern).index;
  } else if (nb::isinstance<Expr>(pattern)) {
    kind_ = Kind::kSize;
    size_ = nb::cast<Expr>(pattern);
  } else if (PyList_Check(pattern.ptr()) || PyTuple_Check(pattern.ptr())) {
    for (nb::handle item : pattern) items_.emplace_back(item);
    const bool varies =
        std::ranges::any_of(items_, [](const Recipe& r) { return r.kind_ != Kind::kConstant; });
    if (varies) kind_ = PyList_Check(pattern.ptr()) ? Kind::kList : Kind::kTuple;
  } else if (PyDict_Check(pattern.ptr())) {
    kind_ = Kind::kDict;
    for (auto [key, value] : nb::borrow<nb::dict>(pattern)) {
      items_.emplace_back(key);
      items_.emplace_back(value);
    }
  }
}

void Recipe::ListSlots(std::vector<int>& slots) const {
  if (kind_ == Kind::kSlot) slots.push_back(static_cast<int>(index_));
  for (const Recipe& item : items_) item.ListSlots(slots);
}

nb::object Recipe::Build(const Ingredients& from) const {
  switch (kind_) {
    case Kind::kConstant: return constant_;
    case Kind::kTensor:
      if (index_ >= from.tensors.size()) break;
      return from.torch.Wrap(from.tensors[index_], from.escapes, &from.surroundings);
    case Kind::kSlot:
      if (index_ >= from.slots.size() || !from.slots[index_]) break;
      return from.slots[index_];
    case Kind::kSize: return Checked(PyLong_FromLongLong(Evaluate(size_, from.symbols)));
    case Kind::kList:
    case Kind::kTuple: {
      const bool list = kind_ == Kind::kList;
      nb::object sequence = Checked(list ? PyList_New(items_.size()) : PyTuple_New(items_.size()));
      for (size_t i = 0; i < items_.size(); ++i) {
        PySequence_Fast_ITEMS(sequence.ptr())[i] = items_[i].Build(from).release().ptr();
      }
      return sequence;
    }
    case Kind::kDict: {
      nb::dict dict;
      for (size_t i = 0; i < items_.size(); i += 2) {
        dict[items_[i].Build(from)] = items_[i + 1].Build(from);
      }
      return dict;
    }
  }
  Raise(absl::InternalError("the graph refers to an object that does not exist yet or any more"));
}

}  // namespace crossfuse::python
