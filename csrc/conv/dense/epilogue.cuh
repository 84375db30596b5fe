// What the dense epilogues share.
#pragma once

#include "conv/dense/boxes.cuh"
#include "functors/normalize.cuh"

namespace fcb {

// BatchNorm and scale for a thread's two channels. The mean goes into the shift: what that costs in
// float32 is far below the rounding of a 16-bit output, or of TF32 operands.
class BoxNormalizer {
 public:
  __device__ BoxNormalizer(const Normalization& norm, const DenseConv& conv, int first) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int channel =
          layer_channel(first + own_box_channel() + 8 * r, conv.out_channels, conv.stack);
      const Affine affine = channel_affine(norm, channel);
      gain_[r] = affine.gain, shift_[r] = fmaf(-affine.mean, affine.gain, affine.shift);
    }
  }

  // With statistics alone. Without any it changes nothing.
  __device__ BoxNormalizer(const Statistics* statistics, const DenseConv& conv, int first) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int channel =
          layer_channel(first + own_box_channel() + 8 * r, conv.out_channels, conv.stack);
      const auto [mean, rstd] = statistics ? statistics[channel] : Statistics{0, 1};
      gain_[r] = rstd, shift_[r] = -mean * rstd;
    }
  }

  __device__ __forceinline__ void apply(BoxValues& y) const {
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      y[i] = fmaf(y[i], gain_[channel_of_value(i)], shift_[channel_of_value(i)]);
    }
  }

 private:
  float gain_[2], shift_[2];
};

template <class Box>
__device__ __forceinline__ void read_values(const Box& box, BoxValues& values) {
  BoxWords<typename Box::Element> words;
  box.read(words);
  unpack_box<typename Box::Element>(words, values);
}

template <class Box>
__device__ __forceinline__ void write_values(const Box& box, const BoxValues& values) {
  BoxWords<typename Box::Element> words;
  pack_box<typename Box::Element>(values, words);
  box.write(words);
}

}  // namespace fcb
