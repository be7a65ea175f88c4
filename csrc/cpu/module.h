// The Python module around the kernels, built once for each instruction set under the name SDC_MODULE.
// It uses the stable ABI and nothing of torch, so one binary serves every Python and torch version.
#pragma once

#include <Python.h>

#include "call.h"
#include "mask.h"

#define SDC_JOIN(a, b) a##b
#define SDC_INIT(name) SDC_JOIN(PyInit_, name)

namespace {

constexpr const char* kPlanCapsule = "sdc_fast.cpu.plan";

// Reads the fields of a record that holds only integers. Each argument is one of them, or a tuple with the strides of an
// `Operand`. Those of a 1-D or 2-D tensor get zeros for the axes that it lacks.
template <class Record>
bool parse(PyObject* const* arguments, Py_ssize_t count, Record& record) {
  constexpr Py_ssize_t kFields = sizeof(Record) / sizeof(sdc::Index), kStrides = 5;
  sdc::Index fields[kFields] = {};
  Py_ssize_t found = 0;
  const auto take = [&](PyObject* number) {
    if (found < kFields) fields[found] = PyLong_AsLongLong(number);
    ++found;
  };
  for (Py_ssize_t i = 0; i < count; ++i) {
    if (!PyTuple_CheckExact(arguments[i])) {
      take(arguments[i]);
      continue;
    }
    for (Py_ssize_t j = 0, size = PyTuple_Size(arguments[i]); j < size; ++j) {
      if (j == 2) found += std::max<Py_ssize_t>(kStrides - size, 0);
      take(PyTuple_GetItem(arguments[i], j));
    }
  }
  if (found != kFields)
    PyErr_Format(PyExc_TypeError, "expected %zd integers, got %zd: rebuild sdc_fast", kFields, found);
  if (PyErr_Occurred()) return false;
  record = sdc::load<Record>(fields);
  return true;
}

PyObject* out_of_memory() {
  return PyErr_Format(PyExc_MemoryError, "the cpu backend could not allocate its scratch memory");
}

void release(PyObject* capsule) { delete static_cast<sdc::BoundPlan*>(PyCapsule_GetPointer(capsule, kPlanCapsule)); }

PyObject* plan(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  sdc::Layer layer;
  if (!parse(arguments + 1, count - 1, layer)) return nullptr;
  const char* algorithm = PyUnicode_AsUTF8AndSize(arguments[0], nullptr);
  if (!algorithm) return nullptr;
  try {
    auto bound = std::make_unique<sdc::BoundPlan>(algorithm, layer);
    PyObject* capsule = PyCapsule_New(bound.get(), kPlanCapsule, release);
    if (capsule) bound.release();
    return capsule;
  } catch (const std::bad_alloc&) {
    return out_of_memory();
  } catch (const std::invalid_argument&) {
    return PyErr_Format(PyExc_ValueError, "the cpu backend has no algorithm '%s' for this layer", algorithm);
  }
}

// Runs a kernel while other Python threads go on, and returns its flag.
template <class Kernel>
PyObject* launch(Kernel kernel) {
  bool allocated = true, flag = false;
  PyThreadState* state = PyEval_SaveThread();
  try {
    flag = kernel();
  } catch (const std::bad_alloc&) {
    allocated = false;
  }
  PyEval_RestoreThread(state);
  return allocated ? PyBool_FromLong(flag) : out_of_memory();
}

template <class Call>
PyObject* run(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  Call call;
  if (!parse(arguments + 1, count - 1, call)) return nullptr;
  const auto* bound = static_cast<const sdc::BoundPlan*>(PyCapsule_GetPointer(arguments[0], kPlanCapsule));
  return bound ? launch([&] { return bound->run(call); }) : nullptr;
}

PyObject* mask(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  sdc::MaskCall call;
  if (!parse(arguments, count, call)) return nullptr;
  return launch([&] { return sdc::mask(call), false; });
}

PyMethodDef method(const char* name, PyObject* (*function)(PyObject*, PyObject* const*, Py_ssize_t), const char* doc) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function)), METH_FASTCALL, doc};
}

PyMethodDef methods[] = {
    method("plan", plan, "plan(algorithm, *fields of sdc::Layer)"),
    method("forward", run<sdc::ForwardCall>, "forward(plan, *fields of sdc::ForwardCall) -> overflowed"),
    method("backward", run<sdc::BackwardCall>, "backward(plan, *fields of sdc::BackwardCall) -> overflowed"),
    method("mask", mask, "mask(*fields of sdc::MaskCall)"),
    {},
};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "sdc_fast CPU kernels", nullptr, 0, methods, {}, {}, {}, {}};

}  // namespace

PyMODINIT_FUNC SDC_INIT(SDC_MODULE)() { return PyModule_Create(&definition); }
