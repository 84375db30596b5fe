#include "python/lookups.h"

#include <algorithm>

#include "python/graph.h"

namespace py = pybind11;

namespace fcb {
namespace {

// In cache lines. A model's guards read fewer for each row, so the prefetches stay ahead.
constexpr size_t kPrefetchedFirst = 64, kPrefetchedPerRow = 2;
// Noting one adds a quarter to a call whose objects are still cached, as they are in inference.
constexpr size_t kCallsPerFootprint = 64;

py::object owned(py::handle borrowed) { return py::reinterpret_borrow<py::object>(borrowed); }
py::object taken(PyObject* made) { return py::reinterpret_steal<py::object>(made); }
py::object verdict(bool passes) { return passes ? owned(Py_None) : py::object(); }

py::object item(PyObject* container, PyObject* key) {
  return PyDict_CheckExact(container) ? owned(PyDict_GetItemWithError(container, key))
                                      : taken(PyObject_GetItem(container, key));
}

// Null for a failure, with or without an exception.
py::object evaluate(Lookup lookup, PyObject* a, PyObject* b, PyObject* c) {
  switch (lookup) {
    case Lookup::kType:
      return owned(py::type::handle_of(a));
    case Lookup::kAttribute:
      return taken(PyObject_GetAttr(a, b));
    case Lookup::kItem:
      return item(a, b);
    case Lookup::kGet: {
      if (!PyDict_CheckExact(a)) return taken(PyObject_CallMethod(a, "get", "OO", b, c));
      py::object value = item(a, b);
      return value || PyErr_Occurred() ? std::move(value) : owned(c);
    }
    case Lookup::kMember: {
      // Another mapping may make up what it lacks.
      const bool may_have = PyDict_CheckExact(a) || PySequence_Contains(a, b) > 0;
      py::object value = may_have ? item(a, b) : py::object();
      return value || PyErr_Occurred() ? std::move(value) : taken(PyObject_GetAttr(c, b));
    }
    case Lookup::kTuple:
      return taken(PySequence_Tuple(a));
    case Lookup::kIs:
      return verdict(a == b);
    case Lookup::kEquals: {
      const py::object result = taken(PyObject_RichCompare(a, b, Py_EQ));
      return verdict(result && PyObject_IsTrue(result.ptr()) == 1);
    }
    case Lookup::kLacks:
      return verdict(PySequence_Contains(a, b) == 0);
    case Lookup::kEmptyItem: {
      py::object value = item(a, b);  // As the row's value, it joins the footprint.
      return value && PyObject_IsTrue(value.ptr()) == 0 ? std::move(value) : py::object();
    }
  }
  return {};
}

}  // namespace

Lookups::Lookups(size_t constants, size_t arguments, const Rows& rows, Results results)
    : constants_(constants), arguments_(arguments), results_(std::move(results)) {
  if (!arguments && !rows.empty()) throw py::value_error("lookups need an argument");
  const auto require_known = [&](const Operands& operands) {
    for (const int32_t id : operands) {
      if (id < 0 ? size_t(~id) >= constants : size_t(id) >= arguments + rows_.size()) {
        throw py::index_error("a lookup has an operand that does not come before it");
      }
    }
  };
  for (auto [name, operands] : rows) {
    operands.resize(3);
    require_known(operands);
    rows_.push_back({named<Lookup>(kLookupNames, name), {operands[0], operands[1], operands[2]}});
  }
  for (const auto& result : results_) require_known(result.first);
}

py::object Lookups::run(const py::tuple& constants, const py::tuple& arguments) const {
  if (constants.size() != constants_ || arguments.size() != arguments_) {
    throw py::type_error("lookups got the wrong number of arguments");
  }
  std::vector<py::object> values;  // Owned, since a lookup may run Python code.
  values.reserve(arguments_ + rows_.size());
  for (const py::handle each : arguments) values.push_back(owned(each));
  const auto at = [&](int32_t id) {
    return id < 0 ? PyTuple_GET_ITEM(constants.ptr(), ~id) : values[id].ptr();
  };
  size_t fetched = footprint_.prefetch(0, kPrefetchedFirst);
  for (const auto& [lookup, ids] : rows_) {
    fetched = footprint_.prefetch(fetched, kPrefetchedPerRow);
    if (values.emplace_back(evaluate(lookup, at(ids[0]), at(ids[1]), at(ids[2])))) continue;
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) throw py::error_already_set();
    PyErr_Clear();
    return py::none();
  }
  if (passed_calls_++ % kCallsPerFootprint == 0) {
    footprint_.clear();
    for (const py::object& value : values) footprint_.add(value.ptr());
  }

  py::tuple results(results_.size());
  size_t index = 0;
  for (const auto& [ids, drops_none] : results_) {
    const auto is_kept = [&, all = !drops_none](int32_t id) { return all || at(id) != Py_None; };
    py::tuple found(std::count_if(ids.begin(), ids.end(), is_kept));
    size_t count = 0;
    for (const int32_t id : ids) {
      if (is_kept(id)) PyTuple_SET_ITEM(found.ptr(), count++, Py_NewRef(at(id)));
    }
    results[index++] = found;
  }
  return results;
}

}  // namespace fcb
