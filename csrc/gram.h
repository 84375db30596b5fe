// The Gram route, for y = X W^T with X of M x in_channels. y is never in memory: its statistics
// follow from those of X, and so do BatchNorm's terms in the gradients.
//
//   mu = colmean(X)     S = X^T X / M - mu mu^T     mean = W mu     var = rowsum(W S . W)
//
// With g the output's gradient behind the activation, and gain = scale * bn_weight * rstd:
//
//   sum = colsum(g)     P = g^T X - sum mu^T        slope = -gain rstd^2 rowsum(W . P) / M
//   dW = diag(gain) P + M diag(slope) W S
//   dX = g U + X V - (sum / M) U - mu V     with U = diag(gain) W and V = W^T diag(slope) W
#pragma once

#include "dense.h"

namespace fcb {

// left^T right, summed over the pixels. A block takes a tile of the result and one in `splits` of
// the chunks, and writes its part of partials[splits][left.channels][pitch()].
struct PixelProduct {
  static constexpr int kMaxStages = 8, kMaxRightGroups = 4;
  // A row ends in its left channel's sum and its pivot, which was taken off before both.
  static constexpr int kSumColumn = 0, kPivotColumn = 1, kExtraColumns = 8;

  DType dtype;
  Patches left, right;
  bool is_covariance;                 // Left is right, and concentrated channels get a pivot.
  bool shares_boxes;                  // The left boxes are among the right ones.
  int32_t left_groups, right_groups;  // Of a tile. Each left group has a warpgroup.
  int32_t left_tiles, right_tiles, splits;
  int32_t stages, stage_bytes;

  FCB_HOST_DEVICE int32_t pitch() const { return right.channels + kExtraColumns; }
  int64_t partial_bytes() const { return int64_t{splits} * left.channels * pitch() * 4; }
  int32_t shared_bytes() const { return 2 * kBarrierBytes + stages * stage_bytes; }

  // As many as the registers allow.
  static constexpr int blocks_per_sm(int right_groups) { return right_groups == 1 ? 2 : 1; }
};

// gram_products.cu. A `mask` is applied to `left` first, and `masked` gets the result unless null.
void launch_pixel_product(const Queue& queue, const PixelProduct& product, const void* left,
                          const void* right, const void* mask, void* masked, float* partials);

// The small matrices. All are dense.
struct GramAlgebra {
  static constexpr int kTileRows = 64, kTileColumns = 32;
  static constexpr int kMaxCurvatureSplits = 4;

  DType dtype;
  int32_t pixels, in_channels, out_channels;
  int32_t curvature_splits;  // V is summed in so many parts.
  const void* weight;

  // Forward leaves these for backward.
  float* input_mean;           // mu
  float* weighted_covariance;  // W S

  int32_t column_tiles() const { return ceil_div(in_channels, kTileColumns); }
};

// gram_forward.cu: from the covariance's partials to moments[column_tiles()][out_channels] of y.
// `covariance` is room for [in_channels][pitch()].
void launch_gram_moments(const Queue& queue, const GramAlgebra& algebra,
                         const PixelProduct& product, const float* partials, float* covariance,
                         Moments* moments);

struct alignas(16) GramCoefficients {
  float gain, slope, mean_gradient;
};

// gram_backward.cu: from the partials of g^T X to the parameters' gradients and the coefficients.
void launch_gram_gradients(const Queue& queue, const GramAlgebra& algebra,
                           const PixelProduct& product, const float* partials,
                           const Backward& backward, const Vector& grad_weight,
                           GramCoefficients* coefficients);

// What turns the dense convolution of g and X into dX.
struct GramInputWeights {
  void* of_gradient;       // U^T, and
  void* of_input;          // V, each row scaled by a power of two.
  Statistics* statistics;  // They subtract the constant rows and undo that scale.
};

// gram_backward.cu. `curvature` is room for [curvature_splits][in_channels][in_channels].
void launch_gram_input_weights(const Queue& queue, const GramAlgebra& algebra,
                               const GramCoefficients* coefficients, float* curvature,
                               const GramInputWeights& weights);

// gram_backward.cu: spreads a gradient for each output pixel over a strided convolution's input.
void launch_spread(const Queue& queue, const Patches& patches, const void* gathered, void* spread);

struct Gram {
  PixelProduct covariance, gradient;  // X^T X and g^T X.
  GramAlgebra algebra;
  DenseConv input_gradient;

  // Offsets in bytes. Forward's first two are in what it leaves for backward, behind the
  // statistics.
  struct {
    int64_t input_mean, weighted_covariance, partials, covariance;
  } forward;
  struct {
    int64_t partials, coefficients, curvature, of_gradient, of_input, statistics, gathered;
  } backward;
};

// Why the route cannot serve a convolution that the dense kernels can, or null if it may.
const char* gram_obstacle(const Problem& problem);

// The cycles are those of all its kernels but forward's convolution.
Choice<Gram> plan_gram(const Problem& problem, const DeviceFacts& device);

void lay_out_gram(Gram& gram, Arena& statistics, Arena& forward, Arena& backward);

// Whether forward leaves the activation's derivative as bits.
constexpr bool gram_masks(Activation activation) {
  return activation == Activation::kRelu || activation == Activation::kRelu6;
}

}  // namespace fcb
