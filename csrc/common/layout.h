// How a tensor lies in memory, and how a window moves over it.
#pragma once

#include <array>

#include "common/types.h"

namespace fcb {

// An image is (batch, channels, depth, height, width), and a weight is (out_channels, in_channels
// of a group, depth, height, width). A tensor of lower rank has size 1 in the dimensions it lacks.
constexpr int kRank = 5, kAxes = 3;
using Extents = std::array<int64_t, kRank>;

struct Layout {
  DType dtype;
  Extents shape;
  Extents strides;  // In elements. In channels_last, the last is the pitch of a pixel.

  static Layout dense(DType dtype, const Extents& shape, bool channels_last) {
    Layout layout{dtype, shape, {}};
    int64_t stride = 1;
    for (const int dimension : channels_last ? Extents{1, 4, 3, 2, 0} : Extents{4, 3, 2, 1, 0}) {
      layout.strides[dimension] = stride;
      stride *= shape[dimension];
    }
    return layout;
  }

  // Dense and channels_last, with channels of zeros that make a pixel whole vectors.
  Layout padded() const {
    Extents wide = shape;
    wide[1] = round_up<int64_t>(shape[1], lanes());
    return dense(dtype, wide, true);
  }

  int64_t lanes() const { return kVectorBytes / element_bytes(dtype); }
  int64_t elements() const { return shape[0] * shape[1] * shape[2] * shape[3] * shape[4]; }
  int64_t bytes() const { return elements() * element_bytes(dtype); }

  // Whether they differ in nothing but the strides of dimensions of size 1.
  bool agrees_with(const Layout& other) const {
    for (int dimension = 0; dimension < kRank; ++dimension) {
      if (shape[dimension] != 1 && strides[dimension] != other.strides[dimension]) return false;
    }
    return dtype == other.dtype && shape == other.shape;
  }
};

// A convolution's or a pool's window along depth, height or width.
struct Axis {
  int64_t kernel = 1, stride = 1, dilation = 1, pad_before = 0, pad_after = 0;
};
using Axes = std::array<Axis, kAxes>;

}  // namespace fcb
