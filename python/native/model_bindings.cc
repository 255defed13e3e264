// Saved models: writing one, and running one on any arrays that speak DLPack.
#include <nanobind/ndarray.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <mutex>

#include "bindings.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/dlpack_types.h"
#include "crossfuse/internal/model_file.h"
#include "crossfuse/model.h"

namespace crossfuse::python {
namespace {

using Array = nb::ndarray<nb::ro>;

void Check(const absl::Status& status) {
  if (!status.ok()) Raise(status);
}

// The array owns the memory.
absl::StatusOr<Tensor> Import(const Array& array, Device* device = nullptr) {
  const nb::dlpack::dtype type = array.dtype();
  const std::optional<DType> dtype = FromDLPack(type.code, type.bits, type.lanes);
  if (!dtype) return Invalid("Crossfuse has no such type");
  XF_ASSIGN_OR_RETURN(Device* const home,
                      FindHome({array.device_type(), array.device_id()}, device));
  Tensor tensor{.dtype = *dtype, .base = const_cast<void*>(array.data()), .device = home};
  for (size_t d = 0; d < array.ndim(); ++d) {
    tensor.sizes.push_back(static_cast<int64_t>(array.shape(d)));
    tensor.strides.push_back(array.stride(d));
  }
  return tensor;
}

nb::object Export(Tensor result) {
  auto held = std::make_unique<Tensor>(std::move(result));
  const Tensor& tensor = *held;
  const nb::capsule owner(held.release(),
                          [](void* own) noexcept { delete static_cast<Tensor*>(own); });
  const std::vector<size_t> shape(tensor.sizes.begin(), tensor.sizes.end());
  const auto bits = static_cast<uint8_t>(BitWidth(tensor.dtype));
  const DLPackPlace place = PlaceOf(tensor.device);
  return nb::ndarray<nb::array_api>(tensor.data(), shape.size(), shape.data(), owner,
                                    tensor.strides.data(), {DLPackCode(tensor.dtype), bits, 1},
                                    place.type, place.index)
      .cast();
}

struct LoadedModel {
  std::shared_ptr<const Model> model;
};

// Python's threads may share one, and then take turns.
class LockedState {
 public:
  LockedState(std::unique_ptr<ModelState> state, Device* device)
      : device_(device), state_(std::move(state)) {}

  Device* device() const { return device_; }

  template <typename Work>
  auto Use(Work work) {
    const Unlocked unlocked;
    const std::lock_guard lock(mutex_);
    return work(*state_);
  }

 private:
  Device* device_;
  std::mutex mutex_;
  std::unique_ptr<ModelState> state_;
};

nb::tuple Run(LockedState& locked, const std::string& entry, const nb::tuple& arguments) {
  std::vector<Array> arrays(arguments.size());
  std::vector<Tensor> inputs;
  for (size_t i = 0; i < arrays.size(); ++i) {
    if (!nb::try_cast(arguments[i], arrays[i], /*convert=*/false)) {
      Raise(Invalid("input ", i, " is a ", nb::inst_name(arguments[i]).c_str(),
                    " that gives no DLPack tensor"));
    }
    absl::StatusOr<Tensor> input = Import(arrays[i], locked.device());
    if (input.ok() && input->device && nb::hasattr(arguments[i], "__dlpack__")) {
      // Only when it is told a stream does PyTorch make that wait. None is the default one.
      arrays[i] = nb::cast<Array>(arguments[i].attr("__dlpack__")(nb::arg("stream") = nb::none()));
      input = Import(arrays[i], locked.device());
    }
    Check(WithContext(input.status(), absl::StrCat("input ", i)));
    inputs.push_back(*std::move(input));
  }
  std::vector<LaunchInfo> launches;
  std::vector<LaunchInfo>* const recorded = Recorder() ? &launches : nullptr;
  absl::StatusOr<std::vector<Tensor>> results =
      locked.Use([&](ModelState& state) { return state.Run(entry, inputs, recorded); });
  if (recorded && Recorder()) nb::borrow(Recorder())(launches, nb::tuple());
  nb::list outputs;
  for (Tensor& result : ValueOrRaise(std::move(results))) outputs.append(Export(std::move(result)));
  return nb::tuple(outputs);
}

using TensorToSave = std::tuple<std::string, Array, bool>;
using EntryToSave =
    std::tuple<std::string, Graph, std::vector<uint32_t>, std::vector<int64_t>, uint32_t, int32_t>;
using Numbers = std::vector<uint32_t>;
using StepToSave = std::tuple<uint8_t, Numbers, Numbers, Numbers, uint32_t>;
using RoutineToSave = std::tuple<uint32_t, std::vector<StepToSave>, Numbers>;

void Save(const std::string& path, const std::vector<TensorToSave>& tensors,
          const std::vector<EntryToSave>& entries, const std::vector<RoutineToSave>& routines,
          const std::vector<Device*>& devices, Device* host) {
  ModelContents model;
  for (const auto& [name, array, is_state] : tensors) {
    model.tensors.push_back({name, ValueOrRaise(Import(array)), is_state});
  }
  for (const auto& [name, graph, numbers, example, results, routine] : entries) {
    model.entries.push_back({name, graph, numbers, example, results, routine});
  }
  for (const auto& [arguments, steps, results] : routines) {
    model.routines.push_back({arguments, {}, results});
    for (const auto& [kind, callees, operands, symbols, carried] : steps) {
      model.routines.back().steps.push_back(
          {static_cast<SavedStep::Kind>(kind), callees, operands, symbols, carried});
    }
  }
  Check([&] {
    const Unlocked unlocked;
    XF_RETURN_IF_ERROR(FoldWeights(model, host));
    for (const Device* device : devices) {
      XF_RETURN_IF_ERROR(AddTarget(model, device->plugin(), device->target()));
    }
    return WriteModel(model, path);
  }());
}

}  // namespace

void BindModel(nb::module_& m) {
  m.def("save_model", &Save);
  m.def("identify_plugin", [](const Device& device) {
    const Plugin& plugin = device.plugin();
    return absl::StrCat(absl::Hex(ValueOrRaise(ChecksumOfFile(plugin.path()))), " ",
                        ValueOrRaise(plugin.Fingerprint()));
  });
  nb::class_<LoadedModel>(m, "Model")
      .def("__init__",
           [](LoadedModel* self, const std::string& path, Device* device, bool use_kernels,
              bool check_weights) {
             auto model = ValueOrRaise([&] {
               const Unlocked unlocked;
               return Model::Load(path, device, {use_kernels, check_weights});
             }());
             new (self) LoadedModel{std::move(model)};
           })
      .def_prop_ro("entries",
                   [](const LoadedModel& self) {
                     nb::dict entries;
                     for (const auto& [name, inputs, outputs] : self.model->entries()) {
                       nb::list taken, given;
                       for (const auto& port : inputs)
                         taken.append(nb::make_tuple(port.name, port.type));
                       for (const auto& port : outputs) given.append(port.type);
                       entries[nb::cast(name)] = nb::make_tuple(taken, given);
                     }
                     return entries;
                   })
      .def("new_state", [](const LoadedModel& self) {
        return std::make_unique<LockedState>(ValueOrRaise(ModelState::Create(self.model)),
                                             self.model->device());
      });
  nb::class_<LockedState>(m, "ModelState")
      .def("run", &Run)
      .def("reset",
           [](LockedState& self) {
             Check(self.Use([](ModelState& state) { return state.Reset(); }));
           })
      .def("copy", [](LockedState& self) {
        return std::make_unique<LockedState>(
            ValueOrRaise(self.Use([](ModelState& state) { return state.Copy(); })), self.device());
      });
}

}  // namespace crossfuse::python
