// The entry of a compiled graph, without a Python frame in the usual case.
#include "bindings.h"

namespace crossfuse::python {
namespace {

// `parts` is the tuple that make_gate built.
PyObject* Enter(PyObject* parts, PyObject* const* arguments, Py_ssize_t count) {
  const auto part = [&](int i) { return PyTuple_GET_ITEM(parts, i); };
  PyObject* const level = PyObject_CallNoArgs(part(1));
  if (!level) return nullptr;
  const bool usual = PyLong_AsLong(level) < 0;
  Py_DECREF(level);
  if (usual) {
    PyObject* const result = PyObject_Vectorcall(part(0), arguments, count, nullptr);
    if (result || !PyErr_ExceptionMatches(part(2))) return result;
    PyErr_Clear();
  }
  return PyObject_Vectorcall(part(3), arguments, count, nullptr);
}

}  // namespace

void BindGate(nb::module_& m) {
  m.def(
      "make_gate",
      [](nb::object usual, nb::object level, nb::object error, nb::object otherwise) {
        static PyMethodDef method = {"call", AsMethod(Enter), METH_FASTCALL, nullptr};
        return Checked(
            PyCFunction_New(&method, nb::make_tuple(usual, level, error, otherwise).ptr()));
      },
      "A function that calls `usual`, or `otherwise` if `level()` is not negative or `usual` "
      "raises "
      "`error`.");
}

}  // namespace crossfuse::python
