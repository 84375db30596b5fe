// A 1x1 layer in 16 bits and channels_last, as the resident and the chained family take it.
#pragma once

#include "conv/dense/params.h"

namespace fcb {

// output = activation(scale * batch_norm(input x weight) + residual)
struct PointwiseLayer {
  Patches patches;  // Of one tap.
  int32_t out_channels = 0;
  const void *input, *weight;
  Normalization norm;
  const void* residual;
  int32_t residual_gap;
  bool adds_last;  // The residual comes after the activation.
  void* output;
  int32_t output_gap;
};

}  // namespace fcb
