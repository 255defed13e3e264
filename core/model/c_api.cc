#include <dlfcn.h>

#include <filesystem>
#include <mutex>
#include <new>

#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/dlpack_types.h"
#include "crossfuse/model.h"

#pragma GCC visibility push(default)
#include "crossfuse/xf_model.h"
#pragma GCC visibility pop

struct xf_model_error {
  std::string message;
};
struct xf_model {
  std::shared_ptr<const crossfuse::Model> model;
};
struct xf_model_state {
  std::shared_ptr<const crossfuse::Model> model;
  std::unique_ptr<crossfuse::ModelState> state;
};

namespace crossfuse {
namespace {

// It takes no memory to report that there is none.
xf_model_error* OutOfMemory() {
  static xf_model_error error{"out of memory"};
  return &error;
}

xf_model_error* Attempt(bool has_arguments, absl::FunctionRef<absl::Status()> work) {
  try {
    const absl::Status status = has_arguments ? work() : Invalid("an argument is NULL");
    return status.ok() ? nullptr : new xf_model_error{std::string(status.message())};
  } catch (const std::bad_alloc&) {
    return OutOfMemory();
  }
}

// They are installed beside this library.
void AddOwnPlugins() {
  Dl_info self = {};
  if (dladdr(reinterpret_cast<void*>(&AddOwnPlugins), &self) == 0) return;
  std::error_code error;
  const std::filesystem::path library = std::filesystem::canonical(self.dli_fname, error);
  if (!error) AddPluginDirectory(library.parent_path() / "crossfuse/plugins");
}

absl::StatusOr<Tensor> Import(const DLTensor& given, Device* device) {
  const std::optional<DType> dtype =
      FromDLPack(given.dtype.code, given.dtype.bits, given.dtype.lanes);
  if (!dtype) return Invalid("Crossfuse has no such type");
  XF_ASSIGN_OR_RETURN(Device* const home,
                      FindHome({given.device.device_type, given.device.device_id}, device));
  if (given.ndim < 0 || given.ndim > kMaxRank || (given.ndim > 0 && !given.shape)) {
    return Invalid("it has no valid shape");
  }
  Tensor tensor{.dtype = *dtype,
                .sizes = {given.shape, given.shape + given.ndim},
                .base = given.data,
                .offset = static_cast<int64_t>(given.byte_offset),
                .device = home};
  tensor.strides = given.strides ? Sizes(given.strides, given.strides + given.ndim)
                                 : RowMajorStrides(tensor.sizes);
  XF_RETURN_IF_ERROR(tensor.CheckLayout());
  if (!given.data && tensor.numel() > 0) return Invalid("its data is NULL");
  return tensor;
}

struct Exported {
  explicit Exported(Tensor result) : tensor(std::move(result)) {
    const auto bits = static_cast<uint8_t>(BitWidth(tensor.dtype));
    const DLPackPlace place = PlaceOf(tensor.device);
    managed = {
        .dl_tensor = {.data = tensor.data(),
                      .device = {static_cast<DLDeviceType>(place.type), place.index},
                      .ndim = tensor.rank(),
                      .dtype = {DLPackCode(tensor.dtype), bits, 1},
                      .shape = tensor.sizes.data(),
                      .strides = tensor.strides.data()},
        .manager_ctx = this,
        .deleter = [](DLManagedTensor* self) { delete static_cast<Exported*>(self->manager_ctx); }};
  }

  Tensor tensor;
  DLManagedTensor managed = {};
};

const EntryPoint::Port* FindPort(const xf_model* model, size_t entry, size_t port,
                                 std::vector<EntryPoint::Port> EntryPoint::* side) {
  if (!xf_model_entry_name(model, entry)) return nullptr;
  const std::vector<EntryPoint::Port>& ports = model->model->entries()[entry].*side;
  return port < ports.size() ? &ports[port] : nullptr;
}

absl::Status Run(xf_model_state& state, absl::string_view entry, absl::Span<const DLTensor> given,
                 absl::Span<DLManagedTensor*> outputs) {
  for (const EntryPoint& each : state.model->entries()) {
    if (!entry.empty() && entry != each.name) continue;
    if (each.outputs.size() == outputs.size()) break;
    return Invalid(each.name, " has ", each.outputs.size(), " outputs, not ", outputs.size());
  }
  std::vector<Tensor> inputs;
  for (const DLTensor& each : given) {
    absl::StatusOr<Tensor> input = Import(each, state.model->device());
    XF_RETURN_IF_ERROR(WithContext(input.status(), absl::StrCat("input ", inputs.size())));
    inputs.push_back(*std::move(input));
  }
  XF_ASSIGN_OR_RETURN(std::vector<Tensor> results, state.state->Run(entry, inputs));
  std::vector<std::unique_ptr<Exported>> exported;
  exported.reserve(results.size());
  for (Tensor& result : results) exported.push_back(std::make_unique<Exported>(std::move(result)));
  for (size_t i = 0; i < outputs.size(); ++i) outputs[i] = &exported[i].release()->managed;
  return absl::OkStatus();
}

}  // namespace
}  // namespace crossfuse

using crossfuse::Attempt;
using crossfuse::EntryPoint;
using crossfuse::FindPort;

const char* xf_model_error_message(const xf_model_error* error) {
  return error ? error->message.c_str() : "";
}

void xf_model_error_free(xf_model_error* error) {
  if (error != crossfuse::OutOfMemory()) delete error;
}

xf_model_error* xf_model_load(const char* path, const char* device, uint32_t flags,
                              xf_model** model) {
  return Attempt(path && model, [&]() -> absl::Status {
    if (flags & ~uint32_t{XF_MODEL_IGNORE_KERNELS | XF_MODEL_TRUST_WEIGHTS}) {
      return crossfuse::Invalid("the flags ", flags, " are unknown");
    }
    static std::once_flag once;
    std::call_once(once, crossfuse::AddOwnPlugins);
    XF_ASSIGN_OR_RETURN(crossfuse::Device* const found,
                        crossfuse::FindDevice(device ? device : "cpu"));
    const crossfuse::LoadOptions options{.use_kernels = !(flags & XF_MODEL_IGNORE_KERNELS),
                                         .check_weights = !(flags & XF_MODEL_TRUST_WEIGHTS)};
    XF_ASSIGN_OR_RETURN(auto loaded, crossfuse::Model::Load(path, found, options));
    *model = new xf_model{std::move(loaded)};
    return absl::OkStatus();
  });
}

void xf_model_free(xf_model* model) { delete model; }

const char* xf_model_entry_name(const xf_model* model, size_t entry) {
  if (!model || entry >= model->model->entries().size()) return nullptr;
  return model->model->entries()[entry].name.c_str();
}

const char* xf_model_input_name(const xf_model* model, size_t entry, size_t input) {
  const EntryPoint::Port* port = FindPort(model, entry, input, &EntryPoint::inputs);
  return port ? port->name.c_str() : nullptr;
}

const char* xf_model_input_type(const xf_model* model, size_t entry, size_t input) {
  const EntryPoint::Port* port = FindPort(model, entry, input, &EntryPoint::inputs);
  return port ? port->type.c_str() : nullptr;
}

const char* xf_model_output_type(const xf_model* model, size_t entry, size_t output) {
  const EntryPoint::Port* port = FindPort(model, entry, output, &EntryPoint::outputs);
  return port ? port->type.c_str() : nullptr;
}

xf_model_error* xf_model_state_create(const xf_model* model, xf_model_state** state) {
  return Attempt(model && state, [&]() -> absl::Status {
    XF_ASSIGN_OR_RETURN(auto made, crossfuse::ModelState::Create(model->model));
    *state = new xf_model_state{model->model, std::move(made)};
    return absl::OkStatus();
  });
}

xf_model_error* xf_model_state_reset(xf_model_state* state) {
  return Attempt(state, [&] { return state->state->Reset(); });
}

xf_model_error* xf_model_state_copy(const xf_model_state* state, xf_model_state** copy) {
  return Attempt(state && copy, [&]() -> absl::Status {
    XF_ASSIGN_OR_RETURN(auto made, state->state->Copy());
    *copy = new xf_model_state{state->model, std::move(made)};
    return absl::OkStatus();
  });
}

void xf_model_state_free(xf_model_state* state) { delete state; }

xf_model_error* xf_model_run(xf_model_state* state, const char* entry, const DLTensor* inputs,
                             size_t input_count, DLManagedTensor** outputs, size_t output_count) {
  return Attempt(state && (inputs || input_count == 0) && (outputs || output_count == 0), [&] {
    return crossfuse::Run(*state, entry ? entry : "", {inputs, input_count},
                          {outputs, output_count});
  });
}
