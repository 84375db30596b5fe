// Reads a launch's arguments from a Python tuple, in a fraction of the time of pybind11's casts.
#pragma once

#include <pybind11/pybind11.h>

#include <initializer_list>
#include <optional>

#include "addresses.h"

namespace fcb {

class Arguments {
 public:
  explicit Arguments(const pybind11::tuple& tuple) : tuple_(tuple.ptr()) {}

  bool done() const { return index_ == PyTuple_GET_SIZE(tuple_); }
  int64_t integer() { return checked(PyLong_AsLongLong(next())); }
  float number() { return checked(PyFloat_AsDouble(next())); }

  std::optional<float> optional_number() {
    PyObject* const item = next();
    if (item == Py_None) return std::nullopt;
    return checked(PyFloat_AsDouble(item));
  }

  // Of None, or of an object with a data_ptr method.
  Address address() {
    static PyObject* const method = PyUnicode_InternFromString("data_ptr");
    PyObject* const item = next();
    if (item == Py_None) return 0;
    const auto result =
        pybind11::reinterpret_steal<pybind11::object>(PyObject_CallMethodNoArgs(item, method));
    if (!result) throw pybind11::error_already_set();
    return checked(PyLong_AsLongLong(result.ptr()));
  }

  void addresses(std::initializer_list<Address*> targets) {
    for (Address* target : targets) *target = address();
  }

 private:
  PyObject* next() {
    if (done()) throw pybind11::type_error("a launch got too few arguments");
    return PyTuple_GET_ITEM(tuple_, index_++);
  }

  template <class Value>
  static Value checked(Value value) {
    if (value == -1 && PyErr_Occurred()) throw pybind11::error_already_set();
    return value;
  }

  PyObject* const tuple_;
  Py_ssize_t index_ = 0;
};

}  // namespace fcb
