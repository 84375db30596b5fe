// A training step pushes a model's Python objects out of the core's caches, and lookups that follow
// one pointer after another then wait for memory most of the time. The same objects come back on
// the next step, so their addresses are noted and prefetched.
#pragma once

#include <Python.h>

#include <algorithm>
#include <cstdint>
#include <vector>

namespace fcb {

// Its addresses are only ever prefetched, so the objects may have changed or gone.
class Footprint {
 public:
  // Counts cache lines in the order in which they were added. Returns where the next call starts.
  size_t prefetch(size_t first, size_t count) const {
    for (size_t line = first; line < first + count && line < addresses_.size(); ++line) {
      __builtin_prefetch(addresses_[line]);
    }
    return first + count;
  }

  void clear() { addresses_.clear(); }

  // The object, and a dictionary's table.
  void add(PyObject* object) {
    if (object == Py_None) return;
    addresses_.push_back(object);
    if (!PyDict_CheckExact(object)) return;
    const auto* dict = reinterpret_cast<PyDictObject*>(object);
    const size_t entries = std::min<size_t>(dict->ma_used, kMostEntries);
    if (dict->ma_values) {  // An instance's, which shares its keys with the others of its class.
      add_lines(dict->ma_values, entries * sizeof(PyObject*));
    } else {
      add_lines(dict->ma_keys, kLine + entries * 2 * sizeof(PyObject*));
    }
  }

 private:
  static constexpr size_t kLine = 64;
  static constexpr size_t kMostEntries = 64;  // Few of a Python module's globals are read.

  void add_lines(const void* start, size_t bytes) {
    const auto first = reinterpret_cast<uintptr_t>(start);
    for (uintptr_t line = first / kLine * kLine; line < first + bytes; line += kLine) {
      addresses_.push_back(reinterpret_cast<const void*>(line));
    }
  }

  std::vector<const void*> addresses_;
};

}  // namespace fcb
