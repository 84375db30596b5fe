// The two passes of bn_backward.cu, as epilogues of the thin-input convolution. With
//
//   d = y - mean      h = grad_output * activation'(z) * sample_scale
//
// the first gathers sum(h) and sum(h d). The second forms, in registers,
//
//   grad_y = gain h - correction.x - correction.y d
//
// and multiplies it by the input that is still in shared memory, which is the wgrad.
// conv_recompute.cu has the first kernel and conv_wgrad.cu the second. This is what they share.
#pragma once

#include "conv/thin/loop.cuh"
#include "functors/activation.cuh"

namespace fcb {

// Calls `use(j, d, g)` for each pair of positions, with g = grad_output * activation'(z). z is the
// forward's, bit for bit. Taking only `kPiece` pairs at once keeps the smooth activations from
// spilling.
template <class T, int kPiece, class Use>
__device__ __forceinline__ void activation_backward(const Normalization& norm, const Affine& affine,
                                                    const float (&y)[2 * kPairs],
                                                    const PackedRow& grad_output, Use use) {
  const auto in_pieces = [&](auto choose_activation) {
#pragma unroll
    for (int first = 0; first < kPairs; first += kPiece) {
      float2 d[kPiece], g[kPiece];
#pragma unroll
      for (int j = 0; j < kPiece; ++j) {
        d[j] = {y[2 * (first + j)] - affine.mean, y[2 * (first + j) + 1] - affine.mean};
        g[j] = unpack_pair<T>(grad_output[first + j]);
      }
      choose_activation([&](auto activation) {
#pragma unroll
        for (int j = 0; j < kPiece; ++j) {
          g[j] = {activation.gradient(affine.of_centered(d[j].x), g[j].x),
                  activation.gradient(affine.of_centered(d[j].y), g[j].y)};
        }
      });
#pragma unroll
      for (int j = 0; j < kPiece; ++j) use(first + j, d[j], g[j]);
    }
  };
  // The commonest one gets code without branches, in which the pieces overlap.
  if (norm.activation == Activation::kRelu) {
    in_pieces([](auto function) { function(Relu{}); });
  } else {
    in_pieces([&](auto function) { with_activation(norm, function); });
  }
}

}  // namespace fcb
