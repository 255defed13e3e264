#include "torch_tensors.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <utility>

#include "absl/strings/str_join.h"
#include "crossfuse/device.h"
#include "crossfuse/device_api/status.h"

namespace crossfuse::python {
namespace {

// Also marks a Tensor's owner as being PyTorch's: a Python object, or else a handle.
struct Release {
  void operator()(void* owner) const {
    if (is_handle) ReleaseHandle()(static_cast<TorchTensor*>(owner));
    if (!owner || (is_handle && !view)) return;
    nb::gil_scoped_acquire lock;
    Py_XDECREF(view);
    if (!is_handle) Py_DECREF(static_cast<PyObject*>(owner));
  }

  bool is_handle = false;
  // The Tensor is a view of its owner. Its own object is made when it is first needed, since only
  // then is it known whether it escapes.
  bool is_view = false;
  bool view_escapes = false;
  PyObject* view = nullptr;
};

// The owners of lent objects all share this one's count. It has the mark and releases nothing.
const std::shared_ptr<void>& lender = *new std::shared_ptr<void>(nullptr, Release());

Release* MarkOf(const Tensor& tensor) { return std::get_deleter<Release>(tensor.owner); }

// Null if the owner is a handle, or is not PyTorch's.
nb::handle OwnerOf(const Tensor& tensor) {
  const Release* mark = MarkOf(tensor);
  return mark && !mark->is_handle ? static_cast<PyObject*>(tensor.owner.get()) : nullptr;
}

// What the stable interface tells of a tensor. The sizes and strides are the tensor's own memory.
struct Header {
  Header(const StableApi& api, TorchTensor* tensor) {
    int64_t rank = 0, *own_sizes = nullptr, *own_strides = nullptr;
    valid = !(api.rank(tensor, &rank) || api.sizes(tensor, &own_sizes) ||
              api.strides(tensor, &own_strides) || api.dtype(tensor, &dtype) ||
              api.address(tensor, &address));
    if (valid) sizes = absl::MakeSpan(own_sizes, rank), strides = absl::MakeSpan(own_strides, rank);
  }

  bool valid;
  int32_t dtype = -1;
  const void* address = nullptr;
  absl::Span<const int64_t> sizes, strides;
};

// The names in the stable interface's functions that give each type's code.
constexpr std::pair<DType, const char*> kTypeNames[] = {
    {DType::kBool, "bool"},     {DType::kU8, "uint8"},    {DType::kI8, "int8"},
    {DType::kI16, "int16"},     {DType::kI32, "int32"},   {DType::kI64, "int64"},
    {DType::kBF16, "bfloat16"}, {DType::kF16, "float16"}, {DType::kF32, "float32"},
    {DType::kF64, "float64"}};

// A tensor with no elements has no address.
int64_t ElementsFrom(const void* start, const Tensor& view) {
  const int64_t bytes = reinterpret_cast<int64_t>(view.data()) - reinterpret_cast<int64_t>(start);
  return start ? bytes / ByteSize(view.dtype) : 0;
}

Boxed BoxList(const StableApi& api, const Sizes& sizes) {
  void* list = nullptr;
  Require(api.new_list(sizes.size(), &list));
  for (int64_t size : sizes) Require(api.append(list, size));
  return reinterpret_cast<Boxed>(list);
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

void TorchTensors::UseStableInterface(const std::string& device,
                                      std::vector<nb::object> plain_types,
                                      std::vector<nb::object> observers) {
  plain_types_ = std::move(plain_types);
  observers_ = std::move(observers);
  const StableApi* api = StableApi::Get();
  if (!api || api->parse_device(device.c_str(), &device_type_, &device_index_) != 0) return;
  for (const auto& [dtype, name] : kTypeNames) {
    void* const code = FindInTorch(absl::StrCat("aoti_torch_dtype_", name).c_str());
    if (!code) return;
    dtype_codes_[static_cast<uint8_t>(dtype)] = reinterpret_cast<int32_t (*)()>(code)();
  }
  stable_ = api;
}

bool Surroundings::AllowDirectCalls(const TorchTensors& torch) {
  if (!answer_) {
    answer_ = torch.stable_ && std::ranges::none_of(torch.observers_, [](nb::handle observer) {
                return PyObject_IsTrue(Checked(PyObject_CallNoArgs(observer.ptr())).ptr());
              });
  }
  return *answer_;
}

bool TorchTensors::IsPlain(nb::handle object) const {
  return std::ranges::any_of(plain_types_, [&](nb::handle type) { return object.type().is(type); });
}

bool TorchTensors::IsPlain(const Tensor& tensor) const {
  const Release* mark = MarkOf(tensor);
  return mark && (mark->is_handle || IsPlain(static_cast<PyObject*>(tensor.owner.get())));
}

Handle TorchTensors::ToHandle(nb::handle object) const {
  TorchTensor* handle = nullptr;
  Require(stable_->from_object(object.ptr(), &handle));
  return Handle(handle);
}

nb::object TorchTensors::ToObject(TorchTensor* tensor) const {
  void* object = nullptr;
  Require(stable_->to_object(tensor, nullptr, &object));
  return Checked(static_cast<PyObject*>(object));
}

nb::object TorchTensors::ObjectOf(const Tensor& tensor) const {
  const Release* mark = MarkOf(tensor);
  if (mark && mark->is_handle) return ToObject(static_cast<TorchTensor*>(tensor.owner.get()));
  return nb::borrow(OwnerOf(tensor));
}

// Null on a failure, which Python's way will meet too.
Handle TorchTensors::MakeView(TorchTensor* base, const Tensor& view, bool escapes) const {
  const Header whole(*stable_, base);
  if (!whole.valid || whole.dtype != dtype_codes_[static_cast<uint8_t>(view.dtype)]) return nullptr;
  const int64_t offset = ElementsFrom(whole.address, view);
  TorchTensor* made = nullptr;
  if (!escapes) {
    stable_->reinterpret(base, view.rank(), view.sizes.data(), view.strides.data(), offset, &made);
    return Handle(made);
  }
  int64_t start = 0;
  Boxed* place = nullptr;
  Require(stable_->storage_offset(base, &start) || stable_->share(base, &made) ||
          stable_->new_optional(&place));
  *place = start + offset;
  Boxed stack[] = {reinterpret_cast<Boxed>(made), BoxList(*stable_, view.sizes),
                   BoxList(*stable_, view.strides), reinterpret_cast<Boxed>(place)};
  for (const char* op : {"aten::as_strided", "aten::detach"}) {
    if (stable_->call_dispatcher(op, "", stack, StableApi::kVersion) != 0) return nullptr;
  }
  return Handle(reinterpret_cast<TorchTensor*>(stack[0]));
}

Handle TorchTensors::ToHandle(const Tensor& tensor, bool escapes,
                              Surroundings& surroundings) const {
  const Release& mark = *MarkOf(tensor);
  auto* const own = mark.is_handle ? static_cast<TorchTensor*>(tensor.owner.get()) : nullptr;
  if (mark.is_view && !escapes) {
    const Handle borrowed = own ? nullptr : ToHandle(OwnerOf(tensor));
    if (Handle view = MakeView(own ? own : borrowed.get(), tensor, false)) return view;
  } else if (own && !mark.is_view) {
    TorchTensor* another = nullptr;
    Require(stable_->share(own, &another));
    return Handle(another);
  }
  return ToHandle(Wrap(tensor, escapes, &surroundings));
}

Handle TorchTensors::AllocateHandle(DType dtype, const Sizes& sizes, const Sizes& strides) const {
  TorchTensor* made = nullptr;
  stable_->empty_strided(std::ssize(sizes), sizes.data(), strides.data(),
                         dtype_codes_[static_cast<uint8_t>(dtype)],
                         static_cast<int32_t>(device_type_), device_index_, &made);
  return Handle(made);
}

void TorchTensors::Adopt(Handle handle, Tensor& tensor) const {
  const void* address = nullptr;
  Require(stable_->address(handle.get(), &address));
  tensor.base = const_cast<void*>(address);
  tensor.offset = 0;
  tensor.device = device_;
  tensor.owner = std::shared_ptr<void>(handle.release(), Release{.is_handle = true});
}

void TorchTensors::Conform(Handle tensor, Tensor& like) const {
  const Header header(*stable_, tensor.get());
  int32_t device_type = -1;
  int64_t offset = 0;
  stable_->device_type(tensor.get(), &device_type);
  stable_->storage_offset(tensor.get(), &offset);
  if (header.valid && header.dtype == dtype_codes_[static_cast<uint8_t>(like.dtype)] &&
      device_type == device_type_ && header.sizes == like.sizes &&
      SameLayout(like.sizes, header.strides, like.strides) &&
      reinterpret_cast<int64_t>(header.address) >
          offset * ByteSize(like.dtype)) {  // See LacksMemory.
    like.strides.assign(header.strides.begin(), header.strides.end());
    return Adopt(std::move(tensor), like);
  }
  const nb::object object = ToObject(tensor.get());
  tensor.reset();
  like = Conform(object, like);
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
  tensor.owner = std::shared_ptr<void>(object.inc_ref().ptr(), Release());
}

Tensor TorchTensors::Copy(nb::handle object, const Tensor& like) const {
  Tensor copy = Allocate(like.dtype, like.sizes, like.strides);
  // Dims of stride 0 are written once: PyTorch refuses to write to an address twice.
  nb::object to = ObjectOf(copy), from = nb::borrow(object);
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
                                  bool escapes, Surroundings* surroundings) const {
  if (escapes && surroundings && surroundings->AllowDirectCalls(*this) && IsPlain(owner)) {
    const Handle made = MakeView(ToHandle(owner).get(), view, escapes);
    if (made) return ToObject(made.get());
  }
  const int64_t offset = ElementsFrom(whole.base ? whole.data() : nullptr, view);
  const nb::object& make = escapes ? view_ : reinterpret_;
  return make(owner, ToTuple(view.sizes), ToTuple(view.strides), offset);
}

nb::object TorchTensors::Wrap(const Tensor& tensor, bool escapes,
                              Surroundings* surroundings) const {
  if (nb::object owner = ObjectOf(tensor)) {
    Release& held = *MarkOf(tensor);
    if (held.is_handle && !held.is_view) return owner;
    if (held.view && (held.view_escapes || !escapes)) return nb::borrow(held.view);
    Tensor whole;
    Describe(owner, whole);
    if (whole.dtype == tensor.dtype) {
      // Even a view of the whole is a new object, since autograd tells outputs apart by identity.
      const bool same = !held.is_view && whole.data() == tensor.data() &&
                        whole.sizes == tensor.sizes && whole.strides == tensor.strides;
      if (same) return owner;
      nb::object view = MakeView(owner, whole, tensor, escapes, surroundings);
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
  return ObjectOf(copy);
}

Tensor TorchTensors::Allocate(DType dtype, const Sizes& sizes, const Sizes& strides) const {
  // The interface does not tell why it failed, so Python's way is left to raise that.
  // For a GPU it goes through the dispatcher, which costs more than the quick allocator does.
  if (Handle handle = stable_ && !device_ ? AllocateHandle(dtype, sizes, strides) : nullptr) {
    Tensor tensor{dtype, sizes, strides};
    Adopt(std::move(handle), tensor);
    return tensor;
  }
  const bool quick =
      quick_allocate_ && (current_device_.is_none() || current_device_().equal(own_device_));
  nb::object object = (quick ? quick_allocate_ : allocate_)(ToTuple(sizes), ToTuple(strides),
                                                            dtypes_[static_cast<uint8_t>(dtype)]);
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
    view.owner = std::shared_ptr<void>(owner.inc_ref().ptr(), Release{.is_view = true});
  } else if (TorchTensor* another = nullptr; MarkOf(base)) {
    Require(stable_->share(static_cast<TorchTensor*>(base.owner.get()), &another));
    view.owner = std::shared_ptr<void>(another, Release{.is_handle = true, .is_view = true});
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

bool SameLayout(const Sizes& sizes, absl::Span<const int64_t> a, absl::Span<const int64_t> b) {
  if (a == b || std::ranges::find(sizes, 0) != sizes.end()) return true;
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] != 1 && a[i] != b[i]) return false;
  }
  return true;
}

bool ShareTorchThreads() {
  torch_parallel_for =
      reinterpret_cast<decltype(torch_parallel_for)>(FindInTorch("torch_parallel_for"));
  torch_get_num_threads =
      reinterpret_cast<decltype(torch_get_num_threads)>(FindInTorch("torch_get_num_threads"));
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
