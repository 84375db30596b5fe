// Plans the dense family's kernels.
#pragma once

#include <optional>

#include "conv/dense/gradients.h"
#include "planner/cost.h"
#include "planner/layer_facts.h"

namespace fcb {

// Why the dense kernels cannot serve the convolution, or null if they may.
const char* dense_obstacle(const LayerFacts& layer);

// Whether all of them run on wgmma. In TF32 that serves neither a wgrad nor a pending input.
bool takes_wgmma(DType dtype, const DeviceFacts& device);

// The layer's convolution, with no tiling yet.
DenseConv describe_dense(const LayerFacts& layer);

// The same for its dgrad, if the family can compute that. For a strided 1x1 layer, it gives only
// the gradients of the pixels that the layer sees.
std::optional<DenseConv> describe_dense_dgrad(const LayerFacts& layer, const DeviceFacts& device);

// What a kernel does besides convolving.
struct DenseWork {
  enum Epilogue { kPlain, kWithAddend, kWithShortcut, kStore } epilogue = kPlain;
  bool has_mask = false;
  bool has_pending_input = false;  // Of a dgrad, that is the factor, or else the second term's.
  bool is_dgrad = false;
  int32_t factor_channels = 0;  // For each of the layer's own pixels. See takes_factor.
};

// Whether a dgrad's epilogue can multiply by a factor of so many channels.
inline bool takes_factor(DType dtype, int32_t channels, const DeviceFacts& device) {
  return dtype != DType::kFloat32 &&
         channels <= (device.wgmma ? DenseTiling::kMaxFactorBoxes : 1) * kBoxSize;
}

Choice<DenseConv> plan_dense(DenseConv conv, const DenseWork& work, const DeviceFacts& device);

// What a wgrad does to its left operand.
enum class LeftOperand { kPlain, kMaskedAndStored, kCentered, kPending };

Choice<DenseWgrad> plan_dense_wgrad(DType dtype, const Patches& left, const Patches& right,
                                    LeftOperand operand, const DeviceFacts& device);

// Of writing a wgrad's partials and adding them up.
inline double reducing_cycles(int64_t partial_bytes, const DeviceFacts& device) {
  return 3.5 * memory_cycles(partial_bytes, device) + kSmallKernelCycles;
}

// Whether a 1x1 layer has too many channels for the kernels that add up a wgrad's partials.
inline bool too_wide_for_wgrad(const ConvShape& shape) {
  return shape.in_channels > 2048 || shape.out_channels > 1 << 16;
}

// Whether fprop can take a pending input through several taps, or with padding. Its table of
// Affines must leave room for the stages.
inline bool takes_pending_taps(const LayerFacts& layer, const DeviceFacts& device) {
  return takes_wgmma(layer.dtype, device) && layer.shape.taps() <= DenseTiling::kMaxPendingTaps &&
         !too_wide_for_wgrad(layer.shape);
}

// For a convolution that the dense kernels serve. Empty unless it is a plain matrix product, whose
// pending input may also be subsampled.
std::optional<Choice<DenseWgrad>> plan_matmul_wgrad(const LayerFacts& layer, bool has_pending_input,
                                                    const DeviceFacts& device);

// Whether it is a 3x3 convolution with no stride, which the loops on wgmma serve.
bool suits_halo_wgrad(const LayerFacts& layer, const DeviceFacts& device);
// Empty unless it is, and its halo fits.
std::optional<Choice<HaloWgrad>> plan_halo_wgrad(const LayerFacts& layer,
                                                 const DeviceFacts& device);

// ---- For the main loops' own tilings ----

// Into tiles, for so many blocks, once tile_m and grid_m are set.
void cut_pixels(int pixel_boxes, int most_tile_n, int blocks, DenseTiling& tiling);
void cut_channels(int most_tile_n, DenseWgrad& wgrad);
// Fills the GPU with split_k. A block takes `box_cycles` of its multiprocessor for 64 pixels.
Choice<DenseWgrad> split_pixels(DenseWgrad wgrad, LeftOperand operand, int blocks_per_sm,
                                double box_cycles, const DeviceFacts& device);

namespace wgmma {
Choice<DenseConv> plan(DenseConv conv, const DenseWork& work, const DeviceFacts& device);
Choice<DenseWgrad> plan(DenseWgrad wgrad, LeftOperand operand, const DeviceFacts& device);
}  // namespace wgmma

namespace mma {
Choice<DenseConv> plan(DenseConv conv, const DenseWork& work, const DeviceFacts& device);
Choice<DenseWgrad> plan(DenseWgrad wgrad, LeftOperand operand, const DeviceFacts& device);
}  // namespace mma

}  // namespace fcb
