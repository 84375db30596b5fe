// The dense family's wgrads, of 1x1 and 3x3 convolutions, and its dgrad.
#pragma once

#include "conv/dense/params.h"

namespace fcb {

// left^T right, summed over the pixels. M is the left channels and N the right ones. A block takes
// a tile of the result and one in `split_k` of the pixel boxes, and writes its part of
// partials[split_k][left.channels][pitch()].
struct DenseWgrad {
  static constexpr int kMaxStages = 8, kMaxTileN = 4;
  // A row ends in its left channel's sum, pivot and unit. The products and the sum are those of
  // (left - pivot) / unit, rounded to an operand. A fourth column has the sum without that
  // rounding.
  static constexpr int kSumColumn = 0, kPivotColumn = 1, kUnitColumn = 2, kUnroundedSumColumn = 3;
  static constexpr int kExtraColumns = 8;

  DType dtype;
  Patches left, right;
  bool is_covariance;        // Left is right, and its channels get pivots and units.
  bool adds_up_left = true;  // Otherwise the sum's column may hold anything.
  bool wgmma;                // Which main loop it is for.
  bool is_backwards;         // It goes through the pixels from the last to the first.
  bool shares_boxes;         // The left boxes are among the right ones.
  int32_t tile_m, tile_n;    // In boxes.
  int32_t grid_m, grid_n, split_k;
  int32_t stages, stage_bytes;

  FCB_HOST_DEVICE int32_t pitch() const { return right.channels + kExtraColumns; }
  int64_t partial_bytes() const { return int64_t{split_k} * left.channels * pitch() * 4; }
  // Each block must have all the channels of its pixels, on both sides.
  bool can_finish_input() const { return shares_boxes && grid_m == 1 && left.is_matrix; }
  int32_t shared_bytes() const { return wgmma * 2 * kBarrierBytes + stages * stage_bytes; }

  // As many as the registers allow, with wgmma.
  static constexpr int blocks_per_sm(int tile_n) { return tile_n == 1 ? 2 : 1; }
};

// conv_wgrad.cu. A `mask` is applied to `left` first, and `masked` gets the result unless null.
void launch_dense_wgrad(const Stream& stream, const DenseWgrad& wgrad, const void* left,
                        const void* right, const void* mask, void* masked, float* partials);

// conv_wgrad.cu: dW = grad_y^T X, for a 1x1 convolution. It is about as
// fast as cuDNN's on the GPU, and costs the host a fraction of a call to it. Unless `pending` is
// null, X is the left operand, and `input` the y that `pending` finishes.
void launch_matmul_wgrad(const Stream& stream, const DenseWgrad& wgrad, const void* grad_y,
                         const void* input, const Normalization* pending,
                         const ConvGradients& gradients);

// The wgrad of a 3x3 filter with no stride, on wgmma. The left operand is grad_y and the right one
// the input, whose halo is loaded once for all taps. A block takes 64 left channels,
// `tile_channels` right ones and one in `split_k` of the tiles, and writes its part of
// partials[split_k][taps][left_channels][right.channels].
struct HaloWgrad {
  static constexpr int kFilter = 3, kTileWidth = 8, kMaxStages = 8;

  DType dtype;
  bool is_turned;  // The operands change places, and `right` is as the dgrad sees it.
  Patches right;
  int32_t left_channels, left_gap;
  bool is_backwards;
  int32_t tile_channels;  // 32 or 64.
  int32_t tile_rows;      // Even.
  int32_t out_height;
  Divisor across, down;  // Tiles of an image.
  int32_t tiles;
  int32_t halo_width, halo_height;
  int32_t grid_m, grid_n, split_k;
  int32_t stages;

  FCB_HOST_DEVICE int32_t left_bytes() const { return tile_rows * kTileWidth * kBoxSize * 2; }
  FCB_HOST_DEVICE int32_t halo_bytes() const {
    return halo_height * halo_width * tile_channels * 2;
  }
  FCB_HOST_DEVICE int32_t stage_bytes() const {
    // compute-sanitizer takes a product's 3 x 16 pixels for consecutive ones. They start at least
    // two rows before the halo's end.
    constexpr int kSparePixels = kFilter * 16 - 2 * (kTileWidth + kFilter - 1);
    return left_bytes() + round_up(halo_bytes() + kSparePixels * tile_channels * 2, 1024);
  }
  int32_t shared_bytes() const { return kBarrierBytes + stages * stage_bytes(); }
  int64_t partial_bytes() const {
    return int64_t{split_k} * right.taps() * left_channels * right.channels * 4;
  }
};

// conv_wgrad.cu
void launch_halo_wgrad(const Stream& stream, const HaloWgrad& wgrad, const void* left,
                       const void* right, const ConvGradients& gradients);

// What a dgrad does to its product, in this order. Each pointer may be null.
struct DgradEpilogue {
  const Statistics* correction;  // It takes off the mean and multiplies by rstd.
  // The gradient that the input's later readers gave it.
  const void* addend;
  Subsampling subsampling;
  // Of the layer that wrote the input: its mask, or else, with no addend, its y. With y the kernel
  // gathers the sums of bn_backward.cu into [tiling.partials()][channels] pairs.
  const void* mask;
  const void* y;
  Normalization norm;
  void* partials;
  int32_t gap;  // Of the addend or of y, as in Patches.
  // Multiplies the masked gradient, or else the value that y and `norm` give, which must clamp.
  DenseFactor factor;
  // Finishes the factor if that is pending. Or else, with y, the second term's input if that is y.
  Normalization pending;
};

// conv_dgrad.cu
void launch_dense_dgrad(const Stream& stream, const DenseConv& conv, const DgradEpilogue& epilogue);

// conv_dgrad.cu: scatters the gradient at each output pixel over a strided convolution's input.
void launch_scatter_dgrad(const Stream& stream, DType dtype, const Patches& patches,
                          const void* gathered, void* grad_input);

}  // namespace fcb
