#include "python/witnesses.h"

#include <algorithm>
#include <cstring>

// For a dictionary's version, which Python 3.12 deprecates but still keeps.
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

namespace fcb {
namespace {

uint64_t read(const void* address, bool is_wide) {
  uint64_t wide;
  if (!is_wide) return *static_cast<const uint32_t*>(address);
  std::memcpy(&wide, address, sizeof(wide));
  return wide;
}

bool is_data(PyObject* value) { return !Py_TYPE(value)->tp_descr_get; }

// Whether reading it from its class gives the same object each time.
bool is_fixed_in_class(PyObject* value) {
  const PyTypeObject* const type = Py_TYPE(value);
  return is_data(value) || type == &PyFunction_Type || type == &PyStaticMethod_Type ||
         type == &PyProperty_Type || type == &PyWrapperDescr_Type;
}

}  // namespace

bool Witnesses::are_unchanged() const {
  return std::all_of(words_.begin(), words_.end(), [](const Word& word) {
    return read(word.address, word.is_wide) == word.value;
  });
}

template <class T>
void Witnesses::watch(const T& word) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8);
  if (!are_complete_) return;
  // The lookups in one object come together.
  const auto recent = words_.end() - std::min<size_t>(words_.size(), 8);
  if (std::none_of(recent, words_.end(), [&](const Word& each) { return each.address == &word; })) {
    words_.push_back({&word, read(&word, sizeof(T) == 8), sizeof(T) == 8});
  }
}

void Witnesses::watch_type_of(PyObject* object) { watch(object->ob_type); }

void Witnesses::watch_items(PyObject* mapping) {
  if (!PyDict_CheckExact(mapping) && !PyODict_CheckExact(mapping)) return give_up();
#if PY_VERSION_HEX < 0x030D0000
  watch(reinterpret_cast<PyDictObject*>(mapping)->ma_version_tag);  // No two states share one.
#endif
}

// What the class or one of its bases has under that name, or null.
PyObject* Witnesses::watch_in_class(PyTypeObject* type, PyObject* name) {
  PyObject* const found = _PyType_Lookup(type, name);  // Which also gives the class a version.
  if (!PyType_HasFeature(type, Py_TPFLAGS_VALID_VERSION_TAG)) give_up();
  watch(type->tp_version_tag);
  return found;
}

// Gives up wherever code would compute the attribute.
void Witnesses::watch_attribute(PyObject* owner, PyObject* name) {
  static PyObject* const getattribute = PyUnicode_InternFromString("__getattribute__");
  if (!are_complete_) return;
  const auto is_named = [&](const char* text) {
    return PyUnicode_CompareWithASCIIString(name, text) == 0;
  };
  if (PyFunction_Check(owner) && is_named("__code__")) {
    return watch(reinterpret_cast<PyFunctionObject*>(owner)->func_code);
  }
  watch_type_of(owner);
  PyTypeObject* const type = Py_TYPE(owner);
  PyTypeObject* const usual = PyType_Check(owner)     ? &PyType_Type
                              : PyModule_Check(owner) ? &PyModule_Type
                                                      : &PyBaseObject_Type;
  if (_PyType_Lookup(type, getattribute) != _PyType_Lookup(usual, getattribute)) return give_up();
  PyObject* const in_class = watch_in_class(type, name);

  if (PyType_Check(owner)) {
    PyObject* const own = watch_in_class(reinterpret_cast<PyTypeObject*>(owner), name);
    if (!own || !is_fixed_in_class(own) || (in_class && Py_TYPE(in_class)->tp_descr_set)) give_up();
    return;
  }
  PyObject** const attributes = _PyObject_GetDictPtr(owner);
  if (!attributes || !*attributes) return give_up();
  watch(*attributes);
  if (in_class && Py_IS_TYPE(in_class, &PyGetSetDescr_Type) && is_named("__dict__")) return;
  watch_items(*attributes);
  if (in_class ? !is_data(in_class) : !PyDict_GetItem(*attributes, name)) give_up();
}

}  // namespace fcb
