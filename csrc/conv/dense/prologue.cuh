// Turns a box of a pending value, the y of the layer before, into that layer's output.
#pragma once

#include "conv/dense/boxes.cuh"
#include "functors/normalize.cuh"

namespace fcb {

template <class T>
class BoxActivator {
 public:
  // For the box that starts at channel `first`. Channels past the tensor's stay zeros.
  __device__ __forceinline__ BoxActivator(const Normalization& norm, int channels, int first)
      : ceiling_(twice<T>(norm.activation == Activation::kRelu6 ? 6 : INFINITY)) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int channel = first + own_box_channel() + 8 * r;
      const Affine affine = saved_affine(norm, min(channel, channels - 1));
      affines_[r] = channel < channels ? affine : Affine{};
    }
  }

  // Clamping after the rounding gives the same values, two at a time.
  __device__ __forceinline__ void apply(BoxWords& words) const {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const auto [mean, gain, shift] = affines_[i % 2];
      const float2 y = unpack_pair<T>(words[i]);
      const auto z = bit_cast<PairOf<T>>(
          pack_pair<T>(fmaf(y.x - mean, gain, shift), fmaf(y.y - mean, gain, shift)));
      words[i] = bit_cast<uint32_t>(__hmin2_nan(__hmax2_nan(z, twice<T>(0)), ceiling_));
    }
  }

 private:
  Affine affines_[2];
  const PairOf<T> ceiling_;
};

}  // namespace fcb
