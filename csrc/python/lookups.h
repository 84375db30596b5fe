// A list of lookups in Python's objects, and of checks on what they find: a trace's guards, or the
// tensors and settings of a layer's or region's modules. fused_conv_bn/_lookups.py writes such
// lists.
#pragma once

#include <pybind11/pybind11.h>

#include <array>
#include <string>
#include <vector>

#include "python/footprint.h"

namespace fcb {

// With a row's operands as a, b and c.
enum class Lookup : int32_t {
  kType,       // type(a)
  kAttribute,  // getattr(a, b)
  kItem,       // a[b]
  kGet,        // a.get(b, c)
  kMember,     // a[b] if b in a else getattr(c, b)
  kTuple,      // tuple(a)
  // The rest are checks.
  kIs,         // a is b
  kEquals,     // a == b
  kLacks,      // b not in a
  kEmptyItem,  // not a[b]
};
inline constexpr std::array kLookupNames{"type",  "attribute", "item",   "get",   "member",
                                         "tuple", "is",        "equals", "lacks", "empty_item"};

// It owns no Python object, so it hides no cycle from the garbage collector.
class Lookups {
 public:
  // An operand counts the arguments and then the rows, or is the complement of a constant's index.
  using Operands = std::vector<int32_t>;
  using Rows = std::vector<std::pair<std::string, Operands>>;
  using Results = std::vector<std::pair<Operands, bool>>;  // With whether to leave out each None.

  Lookups(size_t constants, size_t arguments, const Rows& rows, Results results);

  // A tuple for each result, or None if a check fails or a lookup raises. Every call must bring the
  // same constants.
  pybind11::object run(const pybind11::tuple& constants, const pybind11::tuple& arguments) const;

 private:
  const size_t constants_, arguments_;
  std::vector<std::pair<Lookup, std::array<int32_t, 3>>> rows_;
  const Results results_;
  mutable Footprint footprint_;  // Of an earlier call that passed.
  mutable size_t passed_calls_ = 0;
};

}  // namespace fcb
