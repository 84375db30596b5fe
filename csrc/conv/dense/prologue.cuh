// Turns a box of a pending value, the y of the layer before, into that layer's output.
#pragma once

#include "conv/dense/clamp.cuh"
#include "functors/normalize.cuh"

namespace fcb {

// Channels past the tensor's stay zeros.
__device__ __forceinline__ Affine pending_affine(const Normalization& norm, int channel,
                                                 int channels, int stack) {
  const Affine affine = saved_affine(norm, layer_channel(channel, channels, stack));
  return channel < channels ? affine : Affine{};
}

template <class T>
class BoxActivator {
 public:
  // `affine_of` takes a channel of the box.
  template <class AffineOf>
  __device__ __forceinline__ BoxActivator(Activation activation, AffineOf affine_of)
      : affines_{affine_of(own_box_channel()), affine_of(own_box_channel() + 8)},
        activation_(activation) {}

  // For the box that starts at channel `first`.
  __device__ __forceinline__ BoxActivator(const Normalization& norm, int channels, int first,
                                          int stack = 1)
      : BoxActivator(norm.activation, [&](int channel) {
          return pending_affine(norm, first + channel, channels, stack);
        }) {}

  __device__ __forceinline__ void apply(PanelWords& words) const {
    constexpr int kValues = sizeof(words) / sizeof(T);
    float z[kValues];
    unpack_box<T>(words, z);
#pragma unroll
    for (int i = 0; i < kValues; ++i) z[i] = affines_[channel_of_value(i)](z[i]);
    pack_clamped<T>(activation_, z, words);
  }

  // Of one y of the thread's channel r.
  __device__ float value_of(int r, float y) const {
    return static_cast<T>(clamped(activation_, affines_[r](y)));
  }

 private:
  Affine affines_[2];
  const Activation activation_;
};

}  // namespace fcb
