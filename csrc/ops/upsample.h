// Nearest and bilinear upsampling of a channels_last tensor whose pixels are whole vectors.
#pragma once

#include "common/stream.h"
#include "common/types.h"

namespace fcb {

enum class Interpolation : int32_t { kNearest, kLinear, kLinearFromCorners };

struct Upsampling {
  static constexpr int kThreads = 256;

  struct Axis {
    Divisor size, out_size;
    float scale;  // From the output's coordinates to the input's, as PyTorch has it.
  };

  DType dtype;
  Interpolation interpolation;
  int32_t batch;
  Divisor vectors;  // Of a pixel.
  Axis height, width;
  Divisor team_width;  // Backward's block writes so many vectors. Its other threads share the rows.
};

// A `gap` of so many vectors follows each pixel of the larger tensor.
void launch_upsample(const Stream& stream, const Upsampling& upsampling, const void* input,
                     void* output, int32_t gap);
void launch_upsample_backward(const Stream& stream, const Upsampling& upsampling,
                              const void* grad_output, int32_t gap, void* grad_input);

}  // namespace fcb
