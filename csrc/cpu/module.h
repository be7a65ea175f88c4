// The Python module around the kernels, built once for each instruction set under the name SDC_MODULE.
// It uses the stable ABI and nothing of torch, so one binary serves every Python and torch version.
#pragma once

#include <Python.h>

#include "call.h"

#define SDC_JOIN(a, b) a##b
#define SDC_INIT(name) SDC_JOIN(PyInit_, name)

namespace {

PyObject* run(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  sdc::Index fields[sizeof(sdc::Call) / sizeof(sdc::Index)];
  if (count != static_cast<Py_ssize_t>(std::size(fields))) {
    return PyErr_Format(PyExc_TypeError, "a call has %zu fields, got %zd: rebuild sdc_fast", std::size(fields), count);
  }
  for (Py_ssize_t i = 0; i < count; ++i) fields[i] = PyLong_AsLongLong(arguments[i]);
  if (PyErr_Occurred()) return nullptr;
  bool allocated = true;
  PyThreadState* state = PyEval_SaveThread();
  try {
    sdc::run(sdc::load<sdc::Call>(fields));
  } catch (const std::bad_alloc&) {
    allocated = false;
  }
  PyEval_RestoreThread(state);
  if (!allocated) return PyErr_Format(PyExc_MemoryError, "the cpu backend could not allocate its scratch memory");
  Py_RETURN_NONE;
}

PyMethodDef methods[] = {
    {"run", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(run)), METH_FASTCALL, "Run one sdc::Call."},
    {},
};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "sdc_fast CPU kernels", nullptr, 0, methods, {}, {}, {}, {}};

}  // namespace

PyMODINIT_FUNC SDC_INIT(SDC_MODULE)() { return PyModule_Create(&definition); }
