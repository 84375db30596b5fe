// What the functors work on: the activation, moments, and BatchNorm's tensors.
#pragma once

#include "common/types.h"

namespace fcb {

enum class Activation : int32_t {
  kNone,
  kRelu,
  kRelu6,
  kLeakyRelu,
  kSilu,
  kHardswish,
  kGelu,
  kGeluTanh,
  kMish,
  kElu,
  kCount,
};

FCB_HOST_DEVICE constexpr bool clamps(Activation activation) {
  return activation == Activation::kRelu || activation == Activation::kRelu6;
}

// What forward leaves for backward to find the activation's derivative with.
enum class SavedActivation : int32_t {
  kNone,           // The activation's input follows from y alone.
  kMask,           // A bit per element: which linear piece of the activation it fell on.
  kPreActivation,  // The activation's input itself.
};

// Count, mean and variance of a set of values, kept as sums around a pivot near their mean.
struct alignas(16) Moments {
  float count;
  float pivot;
  float sum;      // of (value - pivot)
  float squares;  // of (value - pivot)^2
};

// What a channel is normalised with. Here and in every kernel, y excludes the convolution's bias.
struct alignas(8) Statistics {
  float mean;
  float rstd;
};

// Everything between y and the output, but for the residual.
struct Normalization {
  Statistics* statistics = nullptr;  // Null: derive them from the running statistics.
  Tensor1d bias;
  Tensor1d bn_weight;
  Tensor1d bn_bias;
  Tensor1d running_mean;
  Tensor1d running_var;
  Tensor1d sample_scale;
  float eps = 0;
  float scale = 1;
  Activation activation = Activation::kNone;
  float slope = 0;  // LeakyReLU's, or ELU's alpha.
};

}  // namespace fcb
