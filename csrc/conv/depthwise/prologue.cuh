// A pending input of the depthwise kernels. A thread finishes its own window of each row in
// registers, so padding is zero after the activation only where it says so.
#pragma once

#include "conv/depthwise/tile.cuh"
#include "functors/activation.cuh"
#include "functors/normalize.cuh"

namespace fcb::depthwise {

template <class T>
class InputFinisher {
 public:
  __device__ InputFinisher(const DepthwisePending& pending, const Tiling& tiling)
      : pending_(pending), tiling_(tiling) {}

  // After the wait for the previous kernel. `exist` marks the window's columns that are no padding.
  __device__ __forceinline__ void start(const Place& place, int channels, uint32_t exist) const {
    if (!pending_.normalizes) return;
    own_sums() = {};
    const int channel = min(place.channel(), channels - 2);
    own_constants() = {saved_affine(pending_.norm, channel),
                       saved_affine(pending_.norm, channel + 1), exist};
  }

  // Every activation keeps a zero as it is.
  template <int kCount>
  __device__ __forceinline__ void finish(float2 (&x)[kCount]) const {
    if (pending_.normalizes) {
      const Constants own = own_constants();
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        x[i] = own.exist & 1u << i ? own.normalized(own.centered(x[i])) : float2{};
    }
    with_activation(pending_.norm, [&](auto activation) {
#pragma unroll
      for (float2& pair : x) {
        // Readers of a written ReLU or ReLU6 would see these very bits.
        pair = kClamps<decltype(activation)>
                   ? unpack_pair<T>(pack_activated<T>(activation, pair.x, pair.y))
                   : float2{activation.value(pair.x), activation.value(pair.y)};
      }
    });
  }

  // Takes the input's gradient behind the activation, whose own input `z` was read.
  template <int kCount>
  __device__ __forceinline__ void derive(const float2 (&z)[kCount],
                                         float2 (&gradient)[kCount]) const {
    with_activation(pending_.norm, [&](auto activation) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) gradient[i] = derived(activation, z[i], gradient[i]);
    });
  }

  // The sums of bn_backward.cu, from the y that was read and the input's gradient as it is stored.
  template <int kCount>
  __device__ __forceinline__ void add_sums(const float2 (&y)[kCount],
                                           const uint32_t (&words)[kCount]) const {
    const Constants own = own_constants();
    const uint32_t exist = own.exist;
    float4 sums{};
    with_activation(pending_.norm, [&](auto activation) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const float2 d = own.centered(y[i]);
        const float2 g = derived(activation, own.normalized(d), unpack_pair<T>(words[i]));
        add_product_if(exist, i, g.x, 1, sums.x), add_product_if(exist, i, g.x, d.x, sums.y);
        add_product_if(exist, i, g.y, 1, sums.z), add_product_if(exist, i, g.y, d.y, sums.w);
      }
    });
    own_sums() = own_sums() + sums;
  }

  // Adds up the block's runs in a fixed order, once a barrier has followed the last of them.
  __device__ __forceinline__ void write_sums(const Place& place, int channels) const {
    if (place.run > 0 || place.channel() >= channels) return;
    float4 total{};
#pragma unroll 1
    for (int run = 0; run < place.runs; ++run) total = total + (&own_sums())[run * place.pairs];
    static_cast<float4*>(pending_.partials)[(own_partial() * channels + place.channel()) / 2] =
        total;
  }

 private:
  struct alignas(16) Constants {
    Affine first, second;
    uint32_t exist;

    __device__ float2 centered(float2 y) const { return {y.x - first.mean, y.y - second.mean}; }
    __device__ float2 normalized(float2 d) const {
      return {first.of_centered(d.x), second.of_centered(d.y)};
    }
  };
  static_assert(sizeof(float4) + sizeof(Constants) == DepthwisePending::kThreadBytes);

  template <class Function>
  static constexpr bool kClamps = std::is_same_v<Function, Relu> || std::is_same_v<Function, Relu6>;

  template <class Function>
  __device__ static float2 derived(Function activation, float2 z, float2 gradient) {
    return {activation.gradient(z.x, gradient.x), activation.gradient(z.y, gradient.y)};
  }

  // There are no registers to spare for these. The sums are the first channel's, then the second's.
  __device__ float4* table() const {
    return reinterpret_cast<float4*>(shared_memory() + tiling_.pending_offset);
  }
  __device__ float4& own_sums() const { return table()[fresh_thread_index()]; }
  __device__ Constants& own_constants() const {
    return reinterpret_cast<Constants*>(table() + blockDim.x)[fresh_thread_index()];
  }

  const DepthwisePending& pending_;
  const Tiling& tiling_;
};

}  // namespace fcb::depthwise
