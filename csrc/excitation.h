// The passes of a squeeze-and-excitation block, over dense channels_last tensors:
//
//   output = input * gate(logits)      logits = f(means)      means = mean of input over pixels
//
// Python computes f. Means, logits and their gradients are float32, [batch][channels].
#pragma once

#include "kernels.h"
#include "problem.h"

namespace fcb {

// A block takes one sample, a tile of its channels and a slice of its pixels.
struct Excitation {
  static constexpr int kThreads = 256;
  static constexpr int kMaxWidth = 32;  // So that a thread can finish each of a tile's channels.

  DType dtype;
  bool hard_gate;  // Hardsigmoid, or else sigmoid.
  int32_t batch, pixels;
  int32_t vectors;       // Of a pixel. A tensor has fewer than 2^30.
  int32_t tiles, width;  // In vectors.
  int32_t slices, slice_pixels;

  int32_t blocks() const { return batch * slices * tiles; }
};

Excitation plan_excitation(const DeviceFacts& device, DType dtype, bool hard_gate, int32_t batch,
                           int32_t pixels, int32_t vectors);

// Fills `sums`, [slices][batch][channels], with each slice's share of the means. With `grad_output`
// and `logits`, it is their share of the logits' gradient.
void launch_squeeze(const Queue& queue, const Excitation& excitation, const void* input,
                    const void* grad_output, const float* logits, float* sums);

// Writes the output. Given the output's gradient and `grad_means`, it writes the input's gradient.
void launch_excite(const Queue& queue, const Excitation& excitation, const void* input,
                   const float* logits, const float* grad_means, void* output);

}  // namespace fcb
