// Tensors as Python hands them over.
#pragma once

#include <cstdint>

#include "dense.h"

namespace fcb {

// A device address, or 0 for a tensor that is absent. Tensors of the output's size are dense, in
// the plan's layout and aligned to 16 bytes. So are input and weight, outside the thin family.
using Address = uintptr_t;

// The convolution's tensors, for a backward that convolves.
struct Operands {
  Address input, weight;
  Address grad_input, grad_weight;        // Where the plan fuses them.
  Strides input_strides, weight_strides;  // They need not be forward's.
  Strides grad_weight_strides;
  bool has_master_weight;  // Its gradient is float32.

  Vector weight_gradient(DType dtype) const {
    return {reinterpret_cast<void*>(grad_weight), 1, has_master_weight ? DType::kFloat32 : dtype};
  }
};

template <class T = void>
T* pointer(Address address) {
  return reinterpret_cast<T*>(address);
}

inline DenseConv at(DenseConv conv, Address input, Address weight, Address output) {
  conv.terms[0].input = pointer(input);
  conv.terms[0].weight = pointer(weight);
  conv.output = pointer(output);
  return conv;
}

}  // namespace fcb
