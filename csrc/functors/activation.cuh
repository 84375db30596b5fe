// Each activation's value and derivative. At kinks and on NaN they do what PyTorch's do.
#pragma once

#include "common/elements.cuh"
#include "functors/params.h"

namespace fcb {

constexpr float kLog2E = 1.4426950408889634f;

__device__ __forceinline__ float sigmoid(float z) {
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

// Either of those two, without a branch.
__device__ __forceinline__ float clamped(Activation activation, float z) {
  return min_or_nan(max_or_nan(z, 0), activation == Activation::kRelu6 ? 6 : INFINITY);
}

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

// With e = exp(z) and n = e (e + 2), tanh(softplus(z)) is n / (n + 2).
struct Mish {
  __device__ static float gate(float z) {
    const float e = quick_exp2(kLog2E * z), n = e * (e + 2);
    return z > 20 ? 1 : n * quick_reciprocal(n + 2);
  }
  __device__ float value(float z) const { return z * gate(z); }
  __device__ float gradient(float z, float g) const {
    const float t = gate(z);
    return g * fmaf(z * sigmoid(z), fmaf(-t, t, 1), t);
  }
};

struct Elu {
  float alpha;
  // Near zero, exp(z) - 1 would cancel, so its series stands in.
  __device__ float value(float z) const {
    const float series =
        z * fmaf(z, fmaf(z, fmaf(z, fmaf(z, 1.f / 120, 1.f / 24), 1.f / 6), .5f), 1);
    return z > 0 ? z : alpha * (z > -0.125f ? series : quick_exp2(kLog2E * z) - 1);
  }
  __device__ float gradient(float z, float g) const {
    return z <= 0 ? g * alpha * quick_exp2(kLog2E * z) : g;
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
  static_assert(static_cast<int>(Activation::kCount) == 10, "each activation needs a branch here");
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
  } else if (norm.activation == Activation::kGeluTanh) {
    function(GeluTanh{});
  } else if (norm.activation == Activation::kMish) {
    function(Mish{});
  } else {
    function(Elu{norm.slope});
  }
}

// Two values, activated and rounded to a 16-bit T. Clamping the pair takes fewer instructions.
template <class T, class Function>
__device__ __forceinline__ uint32_t pack_activated(Function activation, float first, float second) {
  if constexpr (std::is_same_v<Function, Relu>) {
    return pack_rectified<T>(first, second);
  } else if constexpr (std::is_same_v<Function, Relu6>) {
    // As bits, since the compiler would convert a 6 to bfloat16 anew each time.
    const auto sixes = bit_cast<PairOf<T>>(std::is_same_v<T, __half> ? 0x46004600u : 0x40c040c0u);
    const auto rectified = bit_cast<PairOf<T>>(pack_rectified<T>(first, second));
    return bit_cast<uint32_t>(__hmin2_nan(rectified, sixes));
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
