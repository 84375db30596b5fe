// Reads the named tuples of fused_conv_bn/_graph.py.
#pragma once

#include <pybind11/pybind11.h>

#include "program/graph.h"

namespace fcb {

// In the order of the enums.
inline constexpr std::array kDTypeNames{"float32", "float16", "bfloat16"};
inline constexpr std::array kActivationNames{"none",      "relu", "relu6",     "leaky_relu", "silu",
                                             "hardswish", "gelu", "gelu_tanh", "mish",       "elu"};
static_assert(kActivationNames.size() == static_cast<size_t>(Activation::kCount));

template <class Enum, size_t kCount>
Enum named(const std::array<const char*, kCount>& names, const std::string& name) {
  for (size_t index = 0; index < kCount; ++index) {
    if (name == names[index]) return static_cast<Enum>(index);
  }
  throw pybind11::value_error("the binary module does not know " + name);
}

Graph read_graph(pybind11::handle graph);

}  // namespace fcb
