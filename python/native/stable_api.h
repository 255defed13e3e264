// PyTorch's stable C interface, found in the library that Python has loaded.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace crossfuse::python {

struct TorchTensor;      // What a handle points to. Each handle is one reference to a tensor.
using Boxed = uint64_t;  // An argument or a result, in the form that its type in the schema gives.

// Every function that returns an int32_t gives 0 on success, and never throws.
struct StableApi {
  // Null if this PyTorch lacks something that is required, as those before 2.14 do.
  static const StableApi* Get();

  int32_t (*call_dispatcher)(const char* name, const char* overload, Boxed* stack,
                             uint64_t version);
  int32_t (*from_object)(void* object, TorchTensor** tensor);
  int32_t (*to_object)(TorchTensor* tensor, void* type, void** object);
  int32_t (*share)(TorchTensor* tensor, TorchTensor** another);
  int32_t (*release)(TorchTensor* tensor);
  int32_t (*empty_strided)(int64_t rank, const int64_t* sizes, const int64_t* strides,
                           int32_t dtype, int32_t device_type, int32_t device_index,
                           TorchTensor** tensor);
  // The offset counts elements from the first of `base`. Autograd does not see the result as a
  // view.
  int32_t (*reinterpret)(TorchTensor* base, int64_t rank, const int64_t* sizes,
                         const int64_t* strides, int64_t offset, TorchTensor** tensor);

  int32_t (*rank)(TorchTensor*, int64_t*);
  int32_t (*sizes)(TorchTensor*, int64_t**);
  int32_t (*strides)(TorchTensor*, int64_t**);
  int32_t (*storage_offset)(TorchTensor*, int64_t*);
  int32_t (*dtype)(TorchTensor*, int32_t*);
  int32_t (*device_type)(TorchTensor*, int32_t*);
  int32_t (*address)(TorchTensor*, const void**);

  int32_t (*new_optional)(Boxed** content);
  int32_t (*new_list)(size_t capacity, void** list);
  int32_t (*append)(void* list, Boxed item);
  int32_t (*new_string)(const char* text, size_t size, void** string);
  int32_t (*parse_device)(const char* text, uint32_t* type, int32_t* index);

  // These may be null.
  int32_t (*dtype_of)(void* object, int32_t* code);
  int32_t (*layout_of)(void* object, int32_t* code);
  int32_t (*memory_format_of)(void* object, int32_t* code);
  int32_t (*addmm_out)(TorchTensor* out, TorchTensor* bias, TorchTensor* a, TorchTensor* b,
                       float beta, float alpha);

  // The release whose conventions for a stack are followed here.
  static constexpr uint64_t kVersion = uint64_t{2} << 56 | uint64_t{14} << 48;
};

struct ReleaseHandle {
  void operator()(TorchTensor* tensor) const { StableApi::Get()->release(tensor); }
};
using Handle = std::unique_ptr<TorchTensor, ReleaseHandle>;

// For the functions that can fail only for want of memory. Throws std::bad_alloc.
void Require(int32_t result);

// A symbol of PyTorch's main library, or null.
void* FindInTorch(const char* symbol);

}  // namespace crossfuse::python
