// Reading, making and viewing PyTorch's tensors, without linking libtorch.
#pragma once

#include <dlpack/dlpack.h>

#include <array>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "bindings.h"
#include "crossfuse/tensor.h"
#include "stable_api.h"

namespace crossfuse::python {

class TorchTensors;

// Asks once, and only if it has to, whether a run may call ops through the stable interface.
class Surroundings {
 public:
  bool AllowDirectCalls(const TorchTensors& torch);

 private:
  std::optional<bool> answer_;
};

// The tensors of one PyTorch device. Every method needs the interpreter's lock, and throws Python's
// exceptions.
class TorchTensors {
 public:
  // `device` is null for host memory. `allocate(sizes, strides, dtype)` makes a tensor, and
  // `dtypes` maps DType to PyTorch's. `view(tensor, sizes, strides, offset)` makes a view that
  // shares the tensor's version counter, and `reinterpret` is a quicker form that need not. Without
  // an `exchange_api` capsule, tensors are read through their attributes. `is_sole_owner(tensor)`
  // answers IsUnshared for the references that Python does not count.
  TorchTensors(Device* device, nb::object allocate, nb::object view, nb::object reinterpret,
               nb::dict dtypes, nb::handle exchange_api, nb::object has_private_format,
               nb::object is_sole_owner);

  // For PyTorch's own CPU and CUDA tensors, on the device of that name: lets the other methods
  // use the stable interface, if this PyTorch has it. A tensor that they make
  // has no Python object until it needs one. `plain_types` are the classes that override nothing,
  // and each of `observers()` is true while something else would see or change what the
  // interface does, as a dispatch mode would.
  void UseStableInterface(const std::string& device, std::vector<nb::object> plain_types,
                          std::vector<nb::object> observers);
  // `allocate` takes the place of the constructor's while `current()` gives this device's `index`,
  // or always if `current` is None.
  void UseQuickAllocator(nb::object allocate, nb::object current, nb::int_ index) {
    std::tie(quick_allocate_, current_device_, own_device_) = std::tie(allocate, current, index);
  }
  Device* device() const { return device_; }
  bool is_built_in() const { return !plain_types_.empty(); }
  bool IsPlain(nb::handle object) const;
  bool IsPlain(const Tensor& tensor) const;
  // These need the interface.
  Handle ToHandle(nb::handle object) const;
  Handle ToHandle(const Tensor& tensor, bool escapes, Surroundings& surroundings) const;
  nb::object ToObject(TorchTensor* tensor) const;
  Handle AllocateHandle(DType dtype, const Sizes& sizes, const Sizes& strides) const;  // Or null.
  // Gives `like` the memory of the tensor, or of a copy, as the other Conform would.
  void Conform(Handle tensor, Tensor& like) const;

  // Whether its memory is laid out otherwise than its strides say, so that only PyTorch can read
  // it.
  bool HasPrivateFormat(nb::handle object) const {
    return !has_private_format_.is_none() && nb::bool_(has_private_format_(object));
  }
  // The result keeps the object alive. If it is `lent`, the caller does, which is cheaper.
  Tensor Read(nb::handle object, bool lent = false) const;
  // The one element of a tensor in host memory.
  Literal ReadScalar(nb::handle object) const;
  // The object that `tensor` came from, or a view of it. If the user or autograd may come to hold
  // it, it `escapes`, and a write to either the view or its base must then count as one to both.
  nb::object Wrap(const Tensor& tensor, bool escapes, Surroundings* surroundings = nullptr) const;
  // The bytes that a strided tensor of any type occupies, on whichever device.
  Tensor BytesOf(nb::handle object) const;

  Tensor Allocate(DType dtype, const Sizes& sizes, const Sizes& strides) const;
  Tensor View(const Tensor& base, const Sizes& sizes, const Sizes& strides, int64_t offset) const;
  // The object itself if it has like's type, strides and device, and otherwise a copy that does.
  Tensor Conform(nb::handle object, const Tensor& like) const;
  // Whether `tensor` is the only way to its memory, and that memory is from PyTorch's allocator.
  bool IsUnshared(const Tensor& tensor) const;

 private:
  friend class Surroundings;

  // Fills in all but the owner and device, and returns whether the memory is the host's.
  bool Describe(nb::handle object, Tensor& tensor) const;
  bool DescribeByAttributes(nb::handle object, Tensor& tensor) const;
  // Null unless the tensor's owner is PyTorch's.
  nb::object ObjectOf(const Tensor& tensor) const;
  Handle MakeView(TorchTensor* base, const Tensor& view, bool escapes) const;
  nb::object MakeView(nb::handle owner, const Tensor& whole, const Tensor& view, bool escapes,
                      Surroundings* surroundings) const;
  void Adopt(Handle handle, Tensor& tensor) const;
  Tensor Copy(nb::handle object, const Tensor& like) const;
  void Adopt(nb::handle object, Tensor& tensor) const;

  Device* device_;
  nb::object allocate_, view_, reinterpret_, has_private_format_, is_sole_owner_;
  nb::object quick_allocate_, current_device_, own_device_;
  std::array<nb::object, 256> dtypes_;
  const DLPackExchangeAPI* api_ = nullptr;

  const StableApi* stable_ = nullptr;
  std::vector<nb::object> plain_types_, observers_;
  uint32_t device_type_ = 0;
  int32_t device_index_ = 0;
  std::array<int32_t, 256> dtype_codes_ = {};
};

// Whether the two address their elements alike: strides of dims of size 1 do not matter.
bool SameLayout(const Sizes& sizes, absl::Span<const int64_t> a, absl::Span<const int64_t> b);

// Makes plugins run on PyTorch's threads, and returns whether it has the functions for that.
bool ShareTorchThreads();

}  // namespace crossfuse::python
