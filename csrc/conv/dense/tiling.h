// Plans the dense family's kernels.
#pragma once

#include <optional>

#include "conv/dense/gradients.h"
#include "planner/cost.h"
#include "planner/layer_facts.h"

namespace fcb {

// Why the dense kernels cannot serve the convolution, or null if they may.
const char* dense_obstacle(const LayerFacts& layer, const DeviceFacts& device);

// The layer's convolution, with no tiling yet.
DenseConv describe_dense(const LayerFacts& layer);

// The same for its dgrad, unless that is no convolution. For a strided 1x1 layer, it gives only the
// gradients of the pixels that the layer sees.
std::optional<DenseConv> describe_dense_dgrad(const LayerFacts& layer);

// What a kernel does besides convolving.
struct DenseWork {
  enum Epilogue { kPlain, kWithAddend, kWithShortcut, kStore } epilogue = kPlain;
  bool reads_mask = false, has_pending_input = false;
};

Choice<DenseConv> plan_dense(DenseConv conv, const DenseWork& work, const DeviceFacts& device);

// What a wgrad does to its left operand.
enum class LeftOperand { kPlain, kMaskedAndStored, kCentered, kPending };

Choice<DenseWgrad> plan_dense_wgrad(DType dtype, const Patches& left, const Patches& right,
                                    LeftOperand operand, const DeviceFacts& device);

// Whether a 1x1 layer has too many channels for the kernels that add up a wgrad's partials.
inline bool too_wide_for_wgrad(const ConvShape& shape) {
  return shape.in_channels > 2048 || shape.out_channels > 1 << 16;
}

// For a convolution that the dense kernels serve. Empty unless it is a plain matrix product.
std::optional<Choice<DenseWgrad>> plan_matmul_wgrad(const LayerFacts& layer, bool has_pending_input,
                                                    const DeviceFacts& device);

}  // namespace fcb
