// The Gram route, for y = X W^T with X of M x in_channels. y is never in memory: its statistics
// follow from those of X, and so do BatchNorm's terms in the gradients.
//
//   mu = colmean(X)     S = X^T X / M - mu mu^T     mean = W mu     var = rowsum(W S . W)
//
// With g the output's gradient behind the activation, and gain = scale * bn_weight * rstd:
//
//   sum = colsum(g)     P = g^T X - sum mu^T
//   projection = -gain rstd^2 rowsum(W . P) / M
//   dW = diag(gain) P + M diag(projection) W S
//   dX = g U + X V - (sum / M) U - mu V     with U = diag(gain) W and V = W^T diag(projection) W
//
// S grows as X squared and V shrinks as that, so inputs wider than float16 could take both out of
// float32's range. Each input channel therefore has a unit, a power of two that is usually near its
// size. The rows of S and the columns of W S are kept divided by it, and the columns of U and V
// times it.
//
// Where a filter cancels a signal that its inputs share, X V cancels it too, but not in V's
// rounding error. If that would show in dX, V is taken in two parts. The device decides on
// each call.
#pragma once

#include "conv/dense/gradients.h"

namespace fcb {

// The small matrices. All are dense.
struct GramAlgebra {
  static constexpr int kTileRows = 64, kTileColumns = 32;
  static constexpr int kMaxVSplitK = 4;

  DType dtype;
  int32_t pixels, in_channels, out_channels;
  int32_t v_split_k;  // V is summed in so many parts.
  const void* weight;

  // Forward leaves these for backward.
  float* input_mean;  // mu
  float* input_unit;
  float* input_deviation;      // The root of S's diagonal.
  float* weighted_covariance;  // W S

  int32_t column_tiles() const { return ceil_div(in_channels, kTileColumns); }
};

// conv_wgrad.cu: X^T X. The weights help to choose the units. Unless `y` is null, the kernel writes
// `input` too, from the y that `pending` finishes. That needs DenseWgrad::can_finish_input().
void launch_covariance_product(const Stream& stream, const GramAlgebra& algebra,
                               const DenseWgrad& wgrad, void* input, const void* y,
                               const Normalization& pending, float* partials);

// conv/gram/forward.cu: from the covariance's partials to moments[column_tiles()][out_channels] of
// y. `covariance` is room for [in_channels][pitch()].
void launch_gram_moments(const Stream& stream, const GramAlgebra& algebra, const DenseWgrad& wgrad,
                         const float* partials, float* covariance, Moments* moments);

// The projection shrinks as y squared, so it is kept divided by the power of two below |gain|.
struct alignas(16) GramCoefficients {
  float gain, projection, mean_gradient;
  uint32_t cancels;  // So much that V needs two parts.
};

// conv/gram/backward.cu: from the partials of g^T X to the parameters' gradients and the
// coefficients. `g` may be null if dX is not wanted.
void launch_gram_wgrad(const Stream& stream, const GramAlgebra& algebra, const DenseWgrad& wgrad,
                       const float* partials, const void* g, const Backward& backward,
                       const Tensor1d& grad_weight, GramCoefficients* coefficients);

// What turns the dense dgrad of g and X into dX.
struct GramDgradWeights {
  void* of_gradient;       // U, and
  void* of_input;          // V, each column scaled by a power of two.
  Statistics* statistics;  // They subtract the constant rows and undo that scale.
  void* remainder;         // What rounding took from V. It is written only if a filter cancels.
  uint32_t* has_remainder;
};

// conv/gram/backward.cu. `v_partials` is room for [v_split_k][in_channels][in_channels].
void launch_gram_dgrad_weights(const Stream& stream, const GramAlgebra& algebra,
                               const GramCoefficients* coefficients, float* v_partials,
                               const GramDgradWeights& weights);

}  // namespace fcb
