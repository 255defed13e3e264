#include "torch_tensors.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <utility>

#include "absl/strings/str_join.h"
#include "crossfuse/device.h"
#include "crossfuse/device_api/status.h"

namespace crossfuse::python {
namespace {

// Also marks a Tensor's owner as being a Python object.
struct ReleaseObject {
  void operator()(void* object) const {
    if (!object) return;
    nb::gil_scoped_acquire lock;
    Py_XDECREF(view);
    Py_DECREF(static_cast<PyObject*>(object));
  }

  // The Tensor is a view of the object. Its own object is made when it is first needed, since only
  // then is it known whether it escapes.
  bool is_view = false;
  bool view_escapes = false;
  PyObject* view = nullptr;
};

// The owners of lent objects all share this one's count. It has the mark and releases nothing.
const std::shared_ptr<void>& lender = *new std::shared_ptr<void>(nullptr, ReleaseObject());

nb::handle OwnerOf(const Tensor& tensor) {
  if (!std::get_deleter<ReleaseObject>(tensor.owner)) return {};
  return static_cast<PyObject*>(tensor.owner.get());
}

std::optional<DType> ToDType(DLDataType type) {
  if (type.lanes != 1) return std::nullopt;
  switch (type.code << 8 | type.bits) {
    case kDLBool << 8 | 8: return DType::kBool;
    case kDLUInt << 8 | 8: return DType::kU8;
    case kDLInt << 8 | 8: return DType::kI8;
    case kDLInt << 8 | 16: return DType::kI16;
    case kDLInt << 8 | 32: return DType::kI32;
    case kDLInt << 8 | 64: return DType::kI64;
    case kDLBfloat << 8 | 16: return DType::kBF16;
    case kDLFloat << 8 | 16: return DType::kF16;
    case kDLFloat << 8 | 32: return DType::kF32;
    case kDLFloat << 8 | 64: return DType::kF64;
    default: return std::nullopt;
  }
}

// Autograd makes tensors of zeros that have no memory. A view of one has its offset for an address.
bool LacksMemory(nb::handle object, const Tensor& tensor) {
  constexpr int64_t kLargestOffset = int64_t{1} << 40;  // Real memory seldom lies below.
  const int64_t address = reinterpret_cast<int64_t>(tensor.base) + tensor.offset;
  return address < kLargestOffset && tensor.numel() > 0 &&
         address == nb::cast<int64_t>(object.attr("storage_offset")()) * ByteSize(tensor.dtype);
}

[[noreturn]] void RaiseForType(nb::handle object) {
  Raise(Invalid("cannot read a tensor of ", nb::str(nb::getattr(object, "dtype")).c_str()));
}

nb::object ToTuple(const Sizes& sizes) {
  nb::object tuple = Checked(PyTuple_New(sizes.size()));
  for (size_t i = 0; i < sizes.size(); ++i) {
    PyTuple_SET_ITEM(tuple.ptr(), i, Checked(PyLong_FromLongLong(sizes[i])).release().ptr());
  }
  return tuple;
}

Sizes FromTuple(nb::handle tuple) {
  Sizes sizes;
  for (nb::handle size : tuple) sizes.push_back(nb::cast<int64_t>(size));
  return sizes;
}

using Body = void (*)(int64_t, int64_t, void*);
int32_t (*torch_parallel_for)(int64_t begin, int64_t end, int64_t grain, Body, void*) = nullptr;
int32_t (*torch_get_num_threads)(uint32_t*) = nullptr;

}  // namespace

TorchTensors::TorchTensors(Device* device, nb::object allocate, nb::object view,
                           nb::object reinterpret, nb::dict dtypes, nb::handle exchange_api,
                           nb::object has_private_format, nb::object is_sole_owner)
    : device_(device),
      allocate_(std::move(allocate)),
      view_(std::move(view)),
      reinterpret_(std::move(reinterpret)),
      has_private_format_(std::move(has_private_format)),
      is_sole_owner_(std::move(is_sole_owner)) {
  for (DType dtype : kAllDTypes) dtypes_[static_cast<uint8_t>(dtype)] = dtypes[nb::cast(dtype)];
  constexpr char kCapsuleName[] = "dlpack_exchange_api";
  if (!PyCapsule_IsValid(exchange_api.ptr(), kCapsuleName)) return;
  const auto* header = static_cast<const DLPackExchangeAPIHeader*>(
      PyCapsule_GetPointer(exchange_api.ptr(), kCapsuleName));
  while (header && header->version.major != DLPACK_MAJOR_VERSION) header = header->prev_api;
  api_ = reinterpret_cast<const DLPackExchangeAPI*>(header);
  if (api_ && !api_->dltensor_from_py_object_no_sync) api_ = nullptr;
}

bool TorchTensors::Describe(nb::handle object, Tensor& tensor) const {
  if (!api_) return DescribeByAttributes(object, tensor);
  DLTensor view;
  if (api_->dltensor_from_py_object_no_sync(object.ptr(), &view) != 0) {
    // DLPack has no number for some vendors' devices.
    PyErr_Clear();
    return DescribeByAttributes(object, tensor);
  }
  const std::optional<DType> dtype = ToDType(view.dtype);
  if (!dtype) RaiseForType(object);
  tensor.dtype = *dtype;
  tensor.sizes.assign(view.shape, view.shape + view.ndim);
  if (view.strides) {
    tensor.strides.assign(view.strides, view.strides + view.ndim);
  } else {
    tensor.strides = RowMajorStrides(tensor.sizes);
  }
  tensor.base = view.data;
  tensor.offset = static_cast<int64_t>(view.byte_offset);
  return view.device.device_type == kDLCPU || view.device.device_type == kDLCUDAHost;
}

bool TorchTensors::DescribeByAttributes(nb::handle object, Tensor& tensor) const {
  nb::object dtype = object.attr("dtype");
  const auto* known = std::ranges::find_if(kAllDTypes, [&](DType candidate) {
    return dtypes_[static_cast<uint8_t>(candidate)].is(dtype);
  });
  if (known == std::end(kAllDTypes)) RaiseForType(object);
  tensor.dtype = *known;
  tensor.sizes = FromTuple(object.attr("shape"));
  tensor.strides = FromTuple(object.attr("stride")());
  tensor.base = PyLong_AsVoidPtr(object.attr("data_ptr")().ptr());
  tensor.offset = 0;
  return nb::cast<bool>(object.attr("is_cpu"));
}

void TorchTensors::Adopt(nb::handle object, Tensor& tensor) const {
  tensor.device = device_;
  tensor.owner = std::shared_ptr<void>(object.inc_ref().ptr(), ReleaseObject());
}

Tensor TorchTensors::Copy(nb::handle object, const Tensor& like) const {
  Tensor copy = Allocate(like.dtype, like.sizes, like.strides);
  // Dims of stride 0 are written once: PyTorch refuses to write to an address twice.
  nb::object to = nb::borrow(OwnerOf(copy)), from = nb::borrow(object);
  for (int dim = 0; dim < like.rank(); ++dim) {
    if (like.strides[dim] != 0 || like.sizes[dim] <= 1) continue;
    to = to.attr("narrow")(dim, 0, 1);
    from = from.attr("narrow")(dim, 0, 1);
  }
  to.attr("copy_")(from.attr("detach")());
  return copy;
}

Tensor TorchTensors::Read(nb::handle object, bool lent) const {
  Tensor tensor;
  if (Describe(object, tensor) != (device_ == nullptr)) {
    Raise(Invalid("a tensor is on ", nb::str(nb::getattr(object, "device")).c_str(),
                  ", but the graph was compiled for ", device_ ? device_->id() : "the CPU"));
  }
  if (LacksMemory(object, tensor)) return Copy(object, tensor);
  if (lent) {
    tensor.device = device_;
    tensor.owner = std::shared_ptr<void>(lender, object.ptr());
  } else {
    Adopt(object, tensor);
  }
  return tensor;
}

Literal TorchTensors::ReadScalar(nb::handle object) const {
  Tensor tensor;
  if (!Describe(object, tensor) || tensor.numel() != 1) {
    Raise(Invalid("a tensor that is passed by value must be one element on the CPU"));
  }
  Literal literal{tensor.dtype, 0};
  if (!LacksMemory(object, tensor))
    std::memcpy(&literal.bits, tensor.data(), ByteSize(tensor.dtype));
  return literal;
}

Tensor TorchTensors::BytesOf(nb::handle object) const {
  Tensor bytes{.dtype = DType::kU8};
  int64_t width = 0;
  if (DLTensor view;
      api_ && api_->dltensor_from_py_object_no_sync(object.ptr(), &view) == 0 && view.strides) {
    width = (view.dtype.bits * view.dtype.lanes + 7) / 8;
    bytes.sizes.assign(view.shape, view.shape + view.ndim);
    bytes.strides.assign(view.strides, view.strides + view.ndim);
    bytes.base = view.data;
    bytes.offset = static_cast<int64_t>(view.byte_offset);
  } else {
    PyErr_Clear();
    width = nb::cast<int64_t>(object.attr("element_size")());
    bytes.sizes = FromTuple(object.attr("shape"));
    bytes.strides = FromTuple(object.attr("stride")());
    bytes.base = PyLong_AsVoidPtr(object.attr("data_ptr")().ptr());
  }
  for (int64_t& stride : bytes.strides) stride *= width;
  bytes.sizes.push_back(bytes.base ? width : 0);
  bytes.strides.push_back(1);
  return bytes;
}

nb::object TorchTensors::MakeView(nb::handle owner, const Tensor& whole, const Tensor& view,
                                  bool escapes) const {
  const auto address = [](const Tensor& t) { return reinterpret_cast<int64_t>(t.base) + t.offset; };
  // A tensor with no elements has no address.
  const int64_t offset = whole.base ? (address(view) - address(whole)) / ByteSize(view.dtype) : 0;
  const nb::object& make = escapes ? view_ : reinterpret_;
  return make(owner, ToTuple(view.sizes), ToTuple(view.strides), offset);
}

nb::object TorchTensors::Wrap(const Tensor& tensor, bool escapes) const {
  if (nb::handle owner = OwnerOf(tensor)) {
    ReleaseObject& held = *std::get_deleter<ReleaseObject>(tensor.owner);
    if (held.view && (held.view_escapes || !escapes)) return nb::borrow(held.view);
    Tensor whole;
    Describe(owner, whole);
    if (whole.dtype == tensor.dtype) {
      // Even a view of the whole is a new object, since autograd tells outputs apart by identity.
      const bool same = !held.is_view && whole.data() == tensor.data() &&
                        whole.sizes == tensor.sizes && whole.strides == tensor.strides;
      if (same) return nb::borrow(owner);
      nb::object view = MakeView(owner, whole, tensor, escapes);
      if (held.is_view) {
        Py_XDECREF(std::exchange(held.view, view.inc_ref().ptr()));
        held.view_escapes = escapes;
      }
      return view;
    }
  }
  if (tensor.device || device_) {
    Raise(absl::InternalError("a tensor for PyTorch is in memory that PyTorch does not own"));
  }
  const Tensor copy = Allocate(tensor.dtype, tensor.sizes, tensor.strides);
  if (tensor.numel() > 0) std::memcpy(copy.data(), tensor.data(), tensor.span_bytes());
  return nb::borrow(OwnerOf(copy));
}

Tensor TorchTensors::Allocate(DType dtype, const Sizes& sizes, const Sizes& strides) const {
  nb::object object =
      allocate_(ToTuple(sizes), ToTuple(strides), dtypes_[static_cast<uint8_t>(dtype)]);
  Tensor tensor;
  if (Describe(object, tensor) != (device_ == nullptr) || tensor.dtype != dtype ||
      tensor.sizes != sizes || !SameLayout(sizes, tensor.strides, strides)) {
    Raise(Invalid("the device's allocator gave a tensor other than the one asked for"));
  }
  Adopt(object, tensor);
  return tensor;
}

Tensor TorchTensors::View(const Tensor& base, const Sizes& sizes, const Sizes& strides,
                          int64_t offset) const {
  Tensor view = base;
  view.sizes = sizes;
  view.strides = strides;
  view.offset += offset * ByteSize(base.dtype);
  if (nb::handle owner = OwnerOf(base)) {
    view.owner = std::shared_ptr<void>(owner.inc_ref().ptr(), ReleaseObject{.is_view = true});
  }
  return view;
}

Tensor TorchTensors::Conform(nb::handle object, const Tensor& like) const {
  Tensor tensor;
  const bool in_place = Describe(object, tensor) == (device_ == nullptr);
  if (tensor.sizes != like.sizes) {
    Raise(Invalid("a tensor has the sizes [", absl::StrJoin(tensor.sizes, ", "),
                  "], but PyTorch traced it with [", absl::StrJoin(like.sizes, ", "), "]"));
  }
  if (!in_place || tensor.dtype != like.dtype || LacksMemory(object, tensor) ||
      !SameLayout(like.sizes, tensor.strides, like.strides) || HasPrivateFormat(object)) {
    return Copy(object, like);
  }
  Adopt(object, tensor);
  return tensor;
}

bool TorchTensors::IsUnshared(const Tensor& tensor) const {
  const nb::handle object = OwnerOf(tensor);
  return object && tensor.owner.use_count() == 1 && Py_REFCNT(object.ptr()) == 1 &&
         nb::cast<bool>(is_sole_owner_(object));
}

bool SameLayout(const Sizes& sizes, const Sizes& a, const Sizes& b) {
  if (a == b || std::ranges::find(sizes, 0) != sizes.end()) return true;
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] != 1 && a[i] != b[i]) return false;
  }
  return true;
}

bool ShareTorchThreads() {
  // The library is loaded already, but its symbols are not global.
  void* library = dlopen("libtorch_cpu.so", RTLD_NOW | RTLD_NOLOAD);
  if (!library) return false;
  torch_parallel_for =
      reinterpret_cast<decltype(torch_parallel_for)>(dlsym(library, "torch_parallel_for"));
  torch_get_num_threads =
      reinterpret_cast<decltype(torch_get_num_threads)>(dlsym(library, "torch_get_num_threads"));
  if (!torch_parallel_for || !torch_get_num_threads) return false;
  SetThreadPool(
      [] {
        uint32_t count = 1;
        torch_get_num_threads(&count);
        return static_cast<int32_t>(count);
      },
      [](int64_t count, Body body, void* context) {
        torch_parallel_for(0, count, 1, body, context);
      });
  return true;
}

}  // namespace crossfuse::python
