// Reads a launch's arguments, in a fraction of the time of pybind11's casts.
#pragma once

#include <pybind11/pybind11.h>

#include "program/launcher.h"

namespace fcb {

template <class Number>
Number checked(Number number) {
  if (number == -1 && PyErr_Occurred()) throw pybind11::error_already_set();
  return number;
}

// Of None, or of an object with a data_ptr method.
inline uint64_t read_address(PyObject* tensor) {
  static PyObject* const method = PyUnicode_InternFromString("data_ptr");
  if (tensor == Py_None) return 0;
  // The class's method: looking among the tensor's own attributes first would take as long again.
  PyObject* const function = _PyType_Lookup(Py_TYPE(tensor), method);
  if (!function) throw pybind11::type_error("a launch takes only tensors");
  const auto address =
      pybind11::reinterpret_steal<pybind11::object>(PyObject_CallOneArg(function, tensor));
  if (!address) throw pybind11::error_already_set();
  return checked(PyLong_AsLongLong(address.ptr()));
}

// Of (eps, scale, slope, momentum).
inline Scalars read_scalars(PyObject* tuple) {
  if (!PyTuple_Check(tuple) || PyTuple_GET_SIZE(tuple) != 4) {
    throw pybind11::type_error("a node's scalars must be a tuple of four");
  }
  const auto number = [&](int index) -> float {
    return checked(PyFloat_AsDouble(PyTuple_GET_ITEM(tuple, index)));
  };
  const bool cumulative = PyTuple_GET_ITEM(tuple, 3) == Py_None;
  return {number(0), number(1), number(2), cumulative ? 0 : number(3), cumulative};
}

// Leaves the stream open.
inline Call read_call(const Launcher& launcher, const pybind11::list& tensors,
                      const pybind11::tuple& scalars) {
  if (tensors.size() != Pass::kFirstGivenBase + launcher.pass().given.size() ||
      scalars.size() != launcher.program().decisions.size()) {
    throw pybind11::type_error("a launch got the wrong number of arguments");
  }
  Call call{{}, std::vector<uint64_t>(tensors.size()), std::vector<Scalars>(scalars.size())};
  for (size_t index = 0; index < call.bases.size(); ++index) {
    call.bases[index] = read_address(PyList_GET_ITEM(tensors.ptr(), index));
  }
  for (size_t index = 0; index < call.scalars.size(); ++index) {
    call.scalars[index] = read_scalars(PyTuple_GET_ITEM(scalars.ptr(), index));
  }
  return call;
}

}  // namespace fcb
