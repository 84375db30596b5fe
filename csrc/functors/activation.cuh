// Each activation's value and derivative. At kinks and on NaN they do what PyTorch's do.
#pragma once

#include "common/elements.cuh"
#include "functors/params.h"

namespace fcb {

__device__ __forceinline__ float sigmoid(float z) {
  constexpr float kLog2E = 1.4426950408889634f;
  return quick_reciprocal(1 + quick_exp2(-kLog2E * z));
}

// `gradient(z, g)` is g times the derivative at z. Where that takes two values only, `passes(z)`
// says whether it is 1, and `blocked(g)` is the gradient where it is not.

struct Identity {
  __device__ float value(float z) const { return z; }
  __device__ float gradient(float, float g) const { return g; }
};

struct Relu {
  __device__ float value(float z) const { return max_or_nan(z, 0); }
  __device__ bool passes(float z) const { return !(z <= 0); }
  __device__ float blocked(float) const { return 0; }
  __device__ float gradient(float z, float g) const { return passes(z) ? g : 0; }
};

struct Relu6 {
  __device__ float value(float z) const { return min_or_nan(max_or_nan(z, 0), 6); }
  __device__ bool passes(float z) const { return !(z <= 0 || z >= 6); }
  __device__ float blocked(float) const { return 0; }
  __device__ float gradient(float z, float g) const { return passes(z) ? g : 0; }
};

struct LeakyRelu {
  float slope;
  __device__ float value(float z) const { return passes(z) ? z : z * slope; }
  __device__ bool passes(float z) const { return z > 0; }
  __device__ float blocked(float g) const { return g * slope; }
  __device__ float gradient(float z, float g) const { return passes(z) ? g : blocked(g); }
};

struct Silu {
  __device__ float value(float z) const { return z * sigmoid(z); }
  __device__ float gradient(float z, float g) const {
    const float s = sigmoid(z);
    return g * s * fmaf(z, 1 - s, 1);
  }
};

struct Hardswish {
  __device__ float value(float z) const { return z * __saturatef((z + 3) * (1.f / 6)); }
  __device__ float gradient(float z, float g) const {
    const float scaled = g * (z < 3 ? fmaf(z, 1.f / 3, 0.5f) : 1);
    return z <= -3 ? 0 : scaled;
  }
};

struct Gelu {
  __device__ static float cdf(float z) { return fmaf(0.5f, erff(z * 0.7071067811865476f), 0.5f); }
  __device__ float value(float z) const { return z * cdf(z); }
  __device__ float gradient(float z, float g) const {
    const float density = 0.3989422804014327f * quick_exp2(-0.7213475204444817f * z * z);
    return g * fmaf(z, density, cdf(z));
  }
};

// (1 + tanh(u)) / 2 is sigmoid(2 u), and 2 u = z (kLinear + kCubic z^2).
struct GeluTanh {
  static constexpr float kLinear = 1.5957691216057308f;
  static constexpr float kCubic = kLinear * 0.044715f;
  __device__ static float gate(float z) { return sigmoid(z * fmaf(kCubic, z * z, kLinear)); }
  __device__ float value(float z) const { return z * gate(z); }
  __device__ float gradient(float z, float g) const {
    const float s = gate(z);
    return g * s * fmaf(z * (1 - s), fmaf(3 * kCubic, z * z, kLinear), 1);
  }
};

// Calls `function` with the activation, which must be one that a mask can describe.
template <class Function>
__device__ __forceinline__ void with_masking_activation(const Normalization& norm,
                                                        Function function) {
  if (norm.activation == Activation::kRelu) {
    function(Relu{});
  } else if (norm.activation == Activation::kRelu6) {
    function(Relu6{});
  } else {
    function(LeakyRelu{norm.slope});
  }
}

// Calls `function` with the activation.
template <class Function>
__device__ __forceinline__ void with_activation(const Normalization& norm, Function function) {
  static_assert(static_cast<int>(Activation::kCount) == 8, "each activation needs a branch here");
  if (norm.activation == Activation::kNone) {
    function(Identity{});
  } else if (norm.activation <= Activation::kLeakyRelu) {
    with_masking_activation(norm, function);
  } else if (norm.activation == Activation::kSilu) {
    function(Silu{});
  } else if (norm.activation == Activation::kHardswish) {
    function(Hardswish{});
  } else if (norm.activation == Activation::kGelu) {
    function(Gelu{});
  } else {
    function(GeluTanh{});
  }
}

// Two values, activated and rounded to a 16-bit T. Clamping the pair takes fewer instructions.
template <class T, class Function>
__device__ __forceinline__ uint32_t pack_activated(Function activation, float first, float second) {
  if constexpr (std::is_same_v<Function, Relu>) {
    return pack_rectified<T>(first, second);
  } else if constexpr (std::is_same_v<Function, Relu6>) {
    const auto rectified = bit_cast<PairOf<T>>(pack_rectified<T>(first, second));
    return bit_cast<uint32_t>(__hmin2_nan(rectified, twice<T>(6)));
  } else {
    return pack_pair<T>(activation.value(first), activation.value(second));
  }
}

template <int kCount>
__device__ __forceinline__ void activate(const Normalization& norm, float (&values)[kCount]) {
  with_activation(norm, [&](auto activation) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = activation.value(values[i]);
  });
}

}  // namespace fcb
