// Words of the interpreter's memory that show, while they keep their values, that some lookups
// would find the same again. A model's objects are seldom in the processor's caches, and these
// reads are fewer than the lookups' and need not wait for each other.
#pragma once

#include <Python.h>

#include <cstdint>
#include <vector>

namespace fcb {

// It owns no object. Whatever is watched must outlive it, or have been found by a lookup that is
// watched already: the words are read in order, so each vouches for the memory of the later ones.
class Witnesses {
 public:
  // From Python 3.13 on, setting an attribute need not change the version of the dictionary.
  static constexpr bool kArePossible = PY_VERSION_HEX < 0x030D0000;

  bool are_complete() const { return are_complete_; }
  bool are_unchanged() const;

  void give_up() { are_complete_ = false; }
  void watch_type_of(PyObject* object);
  void watch_items(PyObject* mapping);  // But not an OrderedDict's order.
  void watch_attribute(PyObject* owner, PyObject* name);

 private:
  struct Word {
    const void* address;
    uint64_t value;
    bool is_wide;
  };

  template <class T>
  void watch(const T& word);
  PyObject* watch_in_class(PyTypeObject* type, PyObject* name);

  std::vector<Word> words_;
  bool are_complete_ = kArePossible;
};

}  // namespace fcb
