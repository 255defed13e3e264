#include "stable_api.h"

#include <dlfcn.h>

#include <new>
#include <optional>

namespace crossfuse::python {
namespace {

template <typename Function>
bool Bind(Function& function, const char* symbol) {
  function = reinterpret_cast<Function>(FindInTorch(symbol));
  return function != nullptr;
}

std::optional<StableApi> Find() {
  StableApi api = {};
  Bind(api.dtype_of, "torch_dtype_from_pyobject");
  Bind(api.layout_of, "torch_layout_from_pyobject");
  Bind(api.memory_format_of, "torch_memory_format_from_pyobject");
  Bind(api.addmm_out, "aoti_torch_addmm_out");
  const bool complete =
      Bind(api.call_dispatcher, "torch_call_dispatcher") &&
      Bind(api.from_object, "torch_tensor_from_pyobject") &&
      Bind(api.to_object, "torch_tensor_to_pyobject") &&
      Bind(api.share, "aoti_torch_new_tensor_handle") &&
      Bind(api.release, "aoti_torch_delete_tensor_object") &&
      Bind(api.empty_strided, "aoti_torch_empty_strided") &&
      Bind(api.reinterpret, "aoti_torch__reinterpret_tensor") &&
      Bind(api.rank, "aoti_torch_get_dim") && Bind(api.sizes, "aoti_torch_get_sizes") &&
      Bind(api.strides, "aoti_torch_get_strides") &&
      Bind(api.storage_offset, "aoti_torch_get_storage_offset") &&
      Bind(api.dtype, "aoti_torch_get_dtype") &&
      Bind(api.device_type, "aoti_torch_get_device_type") &&
      Bind(api.address, "torch_get_const_data_ptr") &&
      Bind(api.new_optional, "torch_new_stable_ivalue") &&
      Bind(api.new_list, "torch_new_list_reserve_size") &&
      Bind(api.append, "torch_list_push_back") && Bind(api.new_string, "torch_new_string_handle") &&
      Bind(api.parse_device, "torch_parse_device_string");
  return complete ? std::optional(api) : std::nullopt;
}

}  // namespace

const StableApi* StableApi::Get() {
  static const std::optional<StableApi> api = Find();
  return api ? &*api : nullptr;
}

void Require(int32_t result) {
  if (result != 0) throw std::bad_alloc();
}

void* FindInTorch(const char* symbol) {
  // The library is loaded already, but its symbols are not global.
  void* const library = dlopen("libtorch_cpu.so", RTLD_NOW | RTLD_NOLOAD);
  return library ? dlsym(library, symbol) : nullptr;
}

}  // namespace crossfuse::python
