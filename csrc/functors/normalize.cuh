// A channel's BatchNorm and scale as three numbers, computed in float32 on each call.
#pragma once

#include "common/elements.cuh"
#include "functors/params.h"

namespace fcb {

// scale * batch_norm(y) = (y - mean) * gain + shift. Subtracting first keeps a large mean harmless.
struct Affine {
  float mean, gain, shift;

  // Every kernel must round alike here, or backward would find other masks than forward.
  __device__ float of_centered(float d) const { return fmaf(d, gain, shift); }
  __device__ float operator()(float y) const { return of_centered(y - mean); }
};

// With batch statistics. bn_backward.cu has the names.
__device__ __forceinline__ float gradient_of_y(float gain, float h, float2 correction, float d) {
  return fmaf(gain, h, -fmaf(correction.y, d, correction.x));
}

__device__ __forceinline__ float reciprocal_deviation(float variance, float eps) {
  return __frsqrt_rn(variance + eps);
}

// A layer without BatchNorm has none of the vectors and no eps, which leaves only its bias.
__device__ __forceinline__ Statistics running_statistics(const Normalization& norm, int channel) {
  return {load(norm.running_mean, channel) - load(norm.bias, channel),
          reciprocal_deviation(load(norm.running_var, channel, 1), norm.eps)};
}

__device__ __forceinline__ Affine channel_affine(const Normalization& norm, int channel,
                                                 bool has_statistics) {
  const float weight = load(norm.bn_weight, channel, 1);
  const float bias = load(norm.bn_bias, channel);
  const Statistics statistics =
      has_statistics ? norm.statistics[channel] : running_statistics(norm, channel);
  return {statistics.mean, norm.scale * (weight * statistics.rstd), norm.scale * bias};
}

__device__ __forceinline__ Affine channel_affine(const Normalization& norm, int channel) {
  return channel_affine(norm, channel, norm.statistics);
}

// With the mean in the shift: what that costs in float32 is far below the rounding of a 16-bit
// output, or of TF32 operands.
__device__ __forceinline__ float2 gain_and_shift(const Normalization& norm, int channel) {
  const Affine affine = channel_affine(norm, channel);
  return {affine.gain, fmaf(-affine.mean, affine.gain, affine.shift)};
}

// Has the caller's vectors on their way before the kernel may read them.
__device__ __forceinline__ void prefetch_vectors(const Normalization& norm, int channel) {
  prefetch(norm.bias, channel), prefetch(norm.bn_weight, channel), prefetch(norm.bn_bias, channel);
  prefetch(norm.running_mean, channel), prefetch(norm.running_var, channel);
}

// As channel_affine in less code, for a layer that backward follows: it has saved its statistics.
__device__ __forceinline__ Affine saved_affine(const Normalization& norm, int channel) {
  return channel_affine(norm, channel, true);
}

}  // namespace fcb
