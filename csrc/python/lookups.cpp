#include "python/lookups.h"

#include <algorithm>

#include "python/graph.h"

namespace py = pybind11;

namespace fcb {
namespace {

constexpr size_t kMostMemos = 256;

py::object owned(py::handle borrowed) { return py::reinterpret_borrow<py::object>(borrowed); }
py::object taken(PyObject* made) { return py::reinterpret_steal<py::object>(made); }
py::object verdict(bool passes) { return passes ? owned(Py_None) : py::object(); }

// Null for a failure, with or without an exception.
py::object evaluate(Lookup lookup, PyObject* a, PyObject* b, PyObject* c, PyObject* d,
                    Witnesses& witnesses) {
  const auto attribute = [&](PyObject* owner) {
    witnesses.watch_attribute(owner, b);
    return taken(PyObject_GetAttr(owner, b));
  };
  const auto contains = [&] { return witnesses.watch_items(a), PySequence_Contains(a, b); };
  const auto item = [&] { return witnesses.watch_items(a), taken(PyObject_GetItem(a, b)); };
  switch (lookup) {
    case Lookup::kType:
      witnesses.watch_type_of(a);
      return owned(py::type::handle_of(a));
    case Lookup::kAttribute:
      return attribute(a);
    case Lookup::kItem:
      return item();
    case Lookup::kGet: {
      witnesses.watch_items(a);
      if (!PyDict_CheckExact(a)) return taken(PyObject_CallMethod(a, "get", "OO", b, c));
      PyObject* const value = PyDict_GetItem(a, b);
      return owned(value ? value : c);
    }
    case Lookup::kMember: {
      const int found = contains();
      return found < 0 ? py::object() : found ? item() : attribute(c);
    }
    case Lookup::kIs:
      return verdict(a == b);
    case Lookup::kLacks:
      return verdict(contains() == 0);
    case Lookup::kEmptyItem: {
      const py::object value = item();
      if (value) witnesses.watch_items(value.ptr());
      return verdict(value && PyObject_IsTrue(value.ptr()) == 0);
    }
    case Lookup::kHolds: {
      PyDict_CheckExact(a) ? witnesses.watch_items(a) : witnesses.give_up();
      const py::object answer = taken(PyObject_CallFunctionObjArgs(d, b, c, nullptr));
      return verdict(answer && PyObject_IsTrue(answer.ptr()) == 1);
    }
  }
  return {};
}

}  // namespace

Lookups::Lookups(size_t constants, size_t arguments, const Rows& rows, Results results)
    : constants_(constants), arguments_(arguments), results_(std::move(results)) {
  if (!arguments) throw py::value_error("lookups need an argument");
  const auto require_known = [&](const Operands& operands) {
    for (const int32_t id : operands) {
      if (id < 0 ? size_t(~id) >= constants : size_t(id) >= arguments + rows_.size()) {
        throw py::index_error("a lookup has an operand that does not come before it");
      }
    }
  };
  for (auto [name, operands] : rows) {
    operands.resize(4);
    require_known(operands);
    rows_.push_back(
        {named<Lookup>(kLookupNames, name), {operands[0], operands[1], operands[2], operands[3]}});
  }
  for (const auto& result : results_) require_known(result.first);
}

py::object Lookups::run(const py::tuple& constants, const py::tuple& arguments) {
  if (constants.size() != constants_ || arguments.size() != arguments_) {
    throw py::type_error("lookups got the wrong number of arguments");
  }
  std::optional<Found> found = recall(arguments);
  if (!found) found = look_up(constants, arguments);
  if (!found) return py::none();
  // Making a tuple may start the garbage collector, so all is owned by now.
  py::tuple results(found->size());
  for (size_t index = 0; index < found->size(); ++index) {
    py::tuple result((*found)[index].size());
    Py_ssize_t size = 0;
    for (py::object& each : (*found)[index]) {
      PyTuple_SET_ITEM(result.ptr(), size++, each.release().ptr());
    }
    PyTuple_SET_ITEM(results.ptr(), index, result.release().ptr());
  }
  return results;
}

std::optional<Lookups::Found> Lookups::recall(const py::tuple& arguments) const {
  PyObject** const given = PySequence_Fast_ITEMS(arguments.ptr());
  const auto known = memos_.find(given[arguments_ - 1]);
  if (known == memos_.end()) return std::nullopt;
  const Memo& memo = known->second;
  if (!std::equal(given, given + arguments_, memo.arguments.begin())) return std::nullopt;
  if (!memo.witnesses.are_unchanged()) return std::nullopt;
  Found found(memo.found.size());
  for (size_t index = 0; index < found.size(); ++index) {
    found[index].reserve(memo.found[index].size());
    for (PyObject* const each : memo.found[index]) found[index].push_back(owned(each));
  }
  return found;
}

std::optional<Lookups::Found> Lookups::look_up(const py::tuple& constants,
                                               const py::tuple& arguments) {
  Memo memo;
  std::vector<py::object> values;  // Owned, since a lookup may run Python code.
  values.reserve(arguments_ + rows_.size());
  for (const py::handle each : arguments) {
    values.push_back(owned(each));
    memo.arguments.push_back(each.ptr());
    memo.witnesses.watch_type_of(each.ptr());  // Another object may come to have its address.
  }
  const auto at = [&](int32_t id) {
    return id < 0 ? PyTuple_GET_ITEM(constants.ptr(), ~id) : values[id].ptr();
  };
  for (const auto& [lookup, ids] : rows_) {
    values.push_back(
        evaluate(lookup, at(ids[0]), at(ids[1]), at(ids[2]), at(ids[3]), memo.witnesses));
    if (values.back()) continue;
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) throw py::error_already_set();
    PyErr_Clear();
    return std::nullopt;
  }

  Found found;
  for (const auto& [ids, drops_none] : results_) {
    found.emplace_back(), memo.found.emplace_back();
    for (const int32_t id : ids) {
      if (drops_none && at(id) == Py_None) continue;
      found.back().push_back(owned(at(id)));
      memo.found.back().push_back(at(id));
    }
  }
  if (memo.witnesses.are_complete()) {
    if (memos_.size() >= kMostMemos) memos_.clear();
    PyObject* const key = memo.arguments.back();
    memos_.insert_or_assign(key, std::move(memo));
  }
  return found;
}

}  // namespace fcb
