// The gradients of a 1x1 convolution y = X W^T, from grad_y in memory, on the Hopper kernels:
//
//   dW = grad_y^T X        dX = grad_y W
//
// They are about as fast as cuDNN's on the GPU, and cost the host a fraction of a call to it.
#pragma once

#include <optional>

#include "gram.h"

namespace fcb {

struct PointwiseGradients {
  PixelProduct of_weight;
  DenseConv of_input;

  // The workspace has the product's partials, and then W^T.
  int64_t transposed_offset() const { return round_up<int64_t>(of_weight.partial_bytes(), 128); }
  int64_t workspace_bytes() const {
    return transposed_offset() + int64_t{2} * of_weight.left.channels * of_weight.right.channels;
  }
};

// For a convolution that the dense kernels serve. Empty unless it is a plain matrix product.
std::optional<Choice<PointwiseGradients>> plan_pointwise(const Problem& problem,
                                                         const DeviceFacts& device);

void launch_pointwise_gradients(const Queue& queue, const PointwiseGradients& plan,
                                const void* grad_y, const void* input, const void* weight,
                                const ConvGradients& gradients);

}  // namespace fcb
