// What the dense epilogues share.
#pragma once

#include "conv/dense/boxes.cuh"
#include "conv/dense/clamp.cuh"
#include "functors/normalize.cuh"

namespace fcb {

// BatchNorm and scale for a thread's two channels.
class BoxNormalizer {
 public:
  __device__ BoxNormalizer(const Normalization& norm, const DenseConv& conv, int first) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int channel =
          layer_channel(first + own_box_channel() + 8 * r, conv.out_channels, conv.stack);
      const auto [gain, shift] = gain_and_shift(norm, channel);
      gain_[r] = gain, shift_[r] = shift;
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
__device__ __forceinline__ void write_values(Box& box, const BoxValues& values) {
  BoxWords<typename Box::Element> words;
  pack_box<typename Box::Element>(values, words);
  box.write(words);
}

// If it `adds`, the box has the residual.
template <bool kSurelyClamps = false, class Normalizer, class Box>
__device__ __forceinline__ void finish_box(const Normalization& norm, bool adds, bool adds_last,
                                           bool writes_mask, const Normalizer& normalizer, Box& box,
                                           BoxValues& z) {
  using T = typename Box::Element;
  const auto add_residual = [&] {
    BoxValues addend;
    read_values(box, addend);
#pragma unroll
    for (int i = 0; i < 32; ++i) z[i] += addend[i];
  };
  normalizer.apply(z);
  if (adds && !adds_last) add_residual();
  if (!kSurelyClamps && __builtin_expect(!clamps(norm.activation), 0)) {
    activate(norm, z);
    if (adds_last) add_residual();
    return write_values(box, z);
  }
  BoxWords<T> words;
  pack_clamped<T>(norm.activation, z, words);
  if (writes_mask) box.write_mask(passing_bits<T>(norm.activation, words));
  if (adds_last) {
    unpack_box<T>(words, z);
    add_residual();
    write_values(box, z);
  } else {
    box.write(words);
  }
}

}  // namespace fcb
