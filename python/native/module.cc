// The extension module crossfuse._native: its entry point, errors and devices.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include "bindings.h"
#include "crossfuse/device.h"
#include "crossfuse/internal/kernel_cache.h"
#include "crossfuse/internal/products.h"

namespace crossfuse::python {
namespace {

const char* ErrorClass(absl::StatusCode code) {
  switch (code) {
    case absl::StatusCode::kInvalidArgument: return "InvalidArgumentError";
    case absl::StatusCode::kOutOfRange: return "OutOfRangeError";
    case absl::StatusCode::kResourceExhausted: return "OutOfMemoryError";
    case absl::StatusCode::kUnimplemented: return "UnsupportedError";
    case absl::StatusCode::kNotFound:
    case absl::StatusCode::kUnavailable: return "UnavailableError";
    default: return "Error";
  }
}

std::vector<Device*> LoadPluginDevices(const std::string& path) {
  absl::StatusOr<std::vector<Device*>> devices = ValueOrRaise(LoadPlugin(path))->Devices();
  // A plugin whose driver is missing has loaded all the same. FindDevice gives the reason.
  return devices.ok() ? *std::move(devices) : std::vector<Device*>();
}

}  // namespace

void Raise(const absl::Status& status, const char* name) {
  nb::object type =
      nb::module_::import_("crossfuse.errors").attr(name ? name : ErrorClass(status.code()));
  const absl::string_view message = status.message();
  PyErr_SetObject(type.ptr(),
                  Checked(PyUnicode_DecodeUTF8(message.data(), message.size(), "replace")).ptr());
  nb::raise_python_error();
}

Unlocked::~Unlocked() {
  try {
    PyEval_RestoreThread(state_);
  } catch (...) {
    // An exiting Python before 3.14 ends a daemon thread by unwinding it, which would abort the
    // process at the first destructor. The thread waits here for the process to end.
    for (;;) pause();
  }
}

void BindDevices(nb::module_& m) {
  nb::class_<Device>(m, "Device", "A device that a plugin has opened.")
      .def_prop_ro("id", &Device::id, "PLUGIN:INDEX, as the `device` option takes it.")
      .def_prop_ro("name", &Device::name)
      .def_prop_ro("target", &Device::target)
      .def_prop_ro("simulated", &Device::simulated)
      .def_prop_ro("_host_memory", &Device::host_memory)
      .def("_query", [](const Device& device,
                        const std::string& key) { return ValueOrRaise(device.Query(key.c_str())); })
      .def("__str__", &Device::id)
      .def("__repr__", [](const Device& device) {
        return "<Device " + device.id() + ": " + device.name() +
               (device.simulated() ? ", simulated>" : ">");
      });

  // Devices live until the process ends.
  m.def("devices", &Devices, nb::rv_policy::reference);
  m.def("load_plugin", &LoadPluginDevices, nb::rv_policy::reference);
  m.def(
      "find_device", [](const std::string& id) { return ValueOrRaise(FindDevice(id)); },
      nb::rv_policy::reference);
  m.def("add_plugin_directory", &AddPluginDirectory);
  m.def(
      "choose_product",
      [](const Device& device, DType dtype, int64_t m, int64_t n, bool tuned, bool gradient,
         bool convolution, bool dequantized, bool scores) {
        ProductChoice choice =
            ChooseProduct(device.capabilities(),
                          {dtype, m, n, tuned, gradient, convolution, dequantized, scores});
        return std::pair(choice.generate, std::move(choice.reason));
      },
      nb::arg("device"), nb::arg("operands"), nb::arg("m"), nb::arg("n"), nb::arg("tuned"),
      nb::arg("convolution_gradient") = false, nb::arg("convolution") = false,
      nb::arg("dequantized") = false, nb::arg("scores") = false);
  m.def("kernels_compiled", [] { return GetKernelCacheStats().compiled; });
}

}  // namespace crossfuse::python

NB_MODULE(_native, m) {
  // PyTorch's caches hold compiled graphs until the process ends.
  nanobind::set_leak_warnings(false);
  m.attr("__version__") = CROSSFUSE_VERSION;
  crossfuse::python::BindGraph(m);
  crossfuse::python::BindDevices(m);
  crossfuse::python::BindRunner(m);
  crossfuse::python::BindGate(m);
  crossfuse::python::BindRaces(m);
  crossfuse::python::BindModel(m);
  crossfuse::python::BindTracing(m);
}
