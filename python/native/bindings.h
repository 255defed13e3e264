// The parts of the extension module, and how statuses become exceptions.
#pragma once

#include <nanobind/nanobind.h>

#include <string>
#include <utility>

#include "absl/status/statusor.h"

namespace crossfuse::python {

namespace nb = nanobind;

void BindGraph(nb::module_& m);
void BindDevices(nb::module_& m);
void BindRunner(nb::module_& m);
void BindGate(nb::module_& m);
void BindRaces(nb::module_& m);
void BindModel(nb::module_& m);
void BindTracing(nb::module_& m);

// While it is set, this thread's runs are only being timed, and no profile records them.
inline thread_local bool is_racing = false;

// The function that takes each run's launches and fallbacks while a profile is open, or null.
PyObject* Recorder();

// For a PyMethodDef with METH_FASTCALL.
inline PyCFunction AsMethod(PyObject* (*function)(PyObject*, PyObject* const*, Py_ssize_t)) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

// Throws the class of crossfuse.errors that has this name, or else the one that fits the status.
[[noreturn]] void Raise(const absl::Status& status, const char* name = nullptr);

template <typename T>
T ValueOrRaise(absl::StatusOr<T> result) {
  if (!result.ok()) Raise(result.status());
  return *std::move(result);
}

// Lets other threads run Python until the end of a scope.
class Unlocked {
 public:
  Unlocked() : state_(PyEval_SaveThread()) {}
  ~Unlocked();
  Unlocked(const Unlocked&) = delete;

 private:
  PyThreadState* state_;
};

// Takes over a new reference from the C API, or throws the exception that null stands for.
inline nb::object Checked(PyObject* result) {
  if (!result) nb::raise_python_error();
  return nb::steal(result);
}

}  // namespace crossfuse::python
