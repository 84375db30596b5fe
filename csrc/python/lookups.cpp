#include "python/lookups.h"

#include <algorithm>

#include "python/graph.h"

namespace py = pybind11;

namespace fcb {
namespace {

// A number that no other dictionary has, nor this one after a change, or else 0. A model's
// dictionaries are seldom in the processor's caches, and this is one read where a lookup is five.
uint64_t version_of([[maybe_unused]] PyObject* dictionary) {
#if PY_VERSION_HEX < 0x030D0000  // From 3.13 on, setting an attribute may leave it as it is.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
  if (PyDict_CheckExact(dictionary)) {
    return reinterpret_cast<PyDictObject*>(dictionary)->ma_version_tag;
  }
#pragma GCC diagnostic pop
#endif
  return 0;
}

PyObject* verdict(bool passes) { return passes ? Py_NewRef(Py_None) : nullptr; }

// Takes the reference, which may be null.
bool has_truth(PyObject* value, bool truth) {
  const auto owner = py::reinterpret_steal<py::object>(value);
  return value && PyObject_IsTrue(value) == truth;
}

// Whether the object's own dictionary has the first say on an attribute.
bool is_own_attribute(PyTypeObject* type, PyObject* name) {
  static PyObject* const hook = PyUnicode_InternFromString("__getattribute__");
  static PyObject* const usual = _PyType_Lookup(&PyBaseObject_Type, hook);
  return type->tp_dictoffset && !_PyType_Lookup(type, name) && _PyType_Lookup(type, hook) == usual;
}

}  // namespace

Lookups::Lookups(size_t constants, size_t arguments, const Rows& rows, Results results)
    : constants_(constants), arguments_(arguments), results_(std::move(results)) {
  const auto require_known = [&](const Operands& operands) {
    for (const int32_t id : operands) {
      if (id < 0 ? size_t(~id) >= constants : size_t(id) >= arguments + rows_.size()) {
        throw py::index_error("a lookup has an operand that does not come before it");
      }
    }
  };
  for (auto [name, operands] : rows) {
    operands.resize(4, operands.at(0));
    require_known(operands);
    rows_.push_back(
        {named<Lookup>(kLookupNames, name), {operands[0], operands[1], operands[2], operands[3]}});
  }
  for (const auto& result : results_) require_known(result.first);
}

// A borrowed reference, or null.
PyObject* Lookups::Row::find(PyObject* dictionary, PyObject* key) {
  const uint64_t now = version_of(dictionary);
  if (!now || now != version) {
    answer = PyDict_GetItem(dictionary, key);
    version = now;
  }
  return answer;
}

PyObject* Lookups::Row::attribute(PyObject* owner, PyObject* name) {
  if (PyUnicode_CheckExact(name) && is_own_attribute(Py_TYPE(owner), name)) {
    const auto own = py::reinterpret_steal<py::object>(PyObject_GenericGetDict(owner, nullptr));
    if (!own) return nullptr;
    if (PyObject* const value = find(own.ptr(), name)) return Py_NewRef(value);
  }
  return PyObject_GetAttr(owner, name);
}

// A new reference, or null for a failure, with or without an exception.
PyObject* Lookups::Row::evaluate(PyObject* a, PyObject* b, PyObject* c, PyObject* d) {
  const auto is_plain = [&] { return PyDict_CheckExact(a) || PyODict_CheckExact(a); };
  const auto item = [&] { return is_plain() ? Py_XNewRef(find(a, b)) : PyObject_GetItem(a, b); };
  const auto contains = [&] { return is_plain() ? !!find(a, b) : PySequence_Contains(a, b); };
  switch (lookup) {
    case Lookup::kType:
      return Py_NewRef(Py_TYPE(a));
    case Lookup::kAttribute:
      return attribute(a, b);
    case Lookup::kItem:
      return item();
    case Lookup::kGet:
      if (!is_plain()) return PyObject_CallMethod(a, "get", "OO", b, c);
      return Py_NewRef(find(a, b) ? answer : c);
    case Lookup::kMember:
      if (is_plain()) return find(a, b) ? Py_NewRef(answer) : PyObject_GetAttr(c, b);
      if (const int found = contains()) return found > 0 ? item() : nullptr;
      return PyObject_GetAttr(c, b);
    case Lookup::kIs:
      return verdict(a == b);
    case Lookup::kLacks:
      return verdict(contains() == 0);
    case Lookup::kEmptyItem:
      return verdict(has_truth(item(), false));
    case Lookup::kHolds:
      if (const uint64_t now = version_of(a); !now || now != version || b != answer) {
        if (!has_truth(PyObject_CallFunctionObjArgs(d, b, c, nullptr), true)) return nullptr;
        version = now, answer = b;
      }
      return verdict(true);
  }
  return nullptr;
}

py::object Lookups::run(const py::tuple& constants, const py::tuple& arguments) {
  if (constants.size() != constants_ || arguments.size() != arguments_) {
    throw py::type_error("lookups got the wrong number of arguments");
  }
  // Owned, since a lookup may run Python code, and with it other threads.
  std::vector<py::object> values;
  values.reserve(arguments_ + rows_.size());
  for (const py::handle each : arguments)
    values.push_back(py::reinterpret_borrow<py::object>(each));
  const auto at = [&](int32_t id) {
    return id < 0 ? PyTuple_GET_ITEM(constants.ptr(), ~id) : values[id].ptr();
  };
  for (Row& row : rows_) {
    const auto [a, b, c, d] = row.operands;
    PyObject* const value = row.evaluate(at(a), at(b), at(c), at(d));
    if (!value) {
      if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) {
        throw py::error_already_set();
      }
      PyErr_Clear();
      return py::none();
    }
    values.push_back(py::reinterpret_steal<py::object>(value));
  }

  py::tuple results(results_.size());
  for (size_t index = 0; index < results_.size(); ++index) {
    const auto& [ids, drops_none] = results_[index];
    const auto is_kept = [&, drops = drops_none](int32_t id) {
      return !drops || at(id) != Py_None;
    };
    py::tuple result(std::count_if(ids.begin(), ids.end(), is_kept));
    Py_ssize_t size = 0;
    for (const int32_t id : ids) {
      if (is_kept(id)) PyTuple_SET_ITEM(result.ptr(), size++, Py_NewRef(at(id)));
    }
    PyTuple_SET_ITEM(results.ptr(), index, result.release().ptr());
  }
  return std::move(results);
}

}  // namespace fcb
