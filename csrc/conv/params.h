// What every family of convolution kernels shares: the shape, and where the gradients go.
#pragma once

#include "common/types.h"

namespace fcb {

struct Strides {
  int64_t outer, channel, row, column;
};

template <class Size>
struct BasicConvShape {
  Size batch, in_channels, in_height, in_width;
  Size out_channels, out_height, out_width;
  Size kernel_height, kernel_width;
  Size stride_height, stride_width;
  Size padding_height, padding_width;
  Strides input, weight;

  FCB_HOST_DEVICE Size taps() const { return kernel_height * kernel_width; }
  FCB_HOST_DEVICE Size out_pixels() const { return out_height * out_width; }
};

using ConvShape = BasicConvShape<int64_t>;
using ConvShape32 = BasicConvShape<int32_t>;

// For a shape that a family has found small enough.
inline ConvShape32 narrow(const ConvShape& shape) {
  const auto size = [](int64_t value) { return static_cast<int32_t>(value); };
  return {size(shape.batch),
          size(shape.in_channels),
          size(shape.in_height),
          size(shape.in_width),
          size(shape.out_channels),
          size(shape.out_height),
          size(shape.out_width),
          size(shape.kernel_height),
          size(shape.kernel_width),
          size(shape.stride_height),
          size(shape.stride_width),
          size(shape.padding_height),
          size(shape.padding_width),
          shape.input,
          shape.weight};
}

// The results of our own convolutions' backward.
struct ConvGradients {
  void* input;      // From dgrad: dense and channels_last. Null unless it is wanted.
  Tensor1d weight;  // From wgrad. Its data is null unless it is wanted.
  Strides weight_strides;
  void* workspace;
};

}  // namespace fcb
