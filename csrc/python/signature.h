// Writes down a call's arguments for the cache of plans, several times as fast as Python would.
#pragma once

#include <pybind11/pybind11.h>

#include <vector>

namespace fcb {

// The type of each of `arguments`, and then `values`. A tuple or list among those gives its length,
// and its entries with their types, since 1.0 and True equal 1 and PyTorch refuses them as sizes.
inline pybind11::tuple signature(const pybind11::tuple& arguments, const pybind11::tuple& values) {
  std::vector<pybind11::object> found;
  found.reserve(arguments.size() + 7 * values.size());
  const auto add = [&](pybind11::handle each) {
    found.push_back(pybind11::reinterpret_borrow<pybind11::object>(each));
  };
  for (const auto argument : arguments) add(pybind11::type::handle_of(argument));
  for (const auto value : values) {
    if (!PyTuple_Check(value.ptr()) && !PyList_Check(value.ptr())) {
      add(value);
      continue;
    }
    const Py_ssize_t length = PySequence_Fast_GET_SIZE(value.ptr());
    add(pybind11::int_(length));
    for (Py_ssize_t index = 0; index < length; ++index) {
      const pybind11::handle entry = PySequence_Fast_GET_ITEM(value.ptr(), index);
      add(entry), add(pybind11::type::handle_of(entry));
    }
  }
  pybind11::tuple result(found.size());
  for (size_t index = 0; index < found.size(); ++index) {
    PyTuple_SET_ITEM(result.ptr(), index, found[index].release().ptr());
  }
  return result;
}

}  // namespace fcb
