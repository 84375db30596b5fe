// Picks the tiles of the dense wgrad. The estimates' constants are fitted to an H100.
#include <algorithm>

#include "conv/dense/tiling.h"

namespace fcb {

Choice<DenseWgrad> plan_dense_wgrad(DType dtype, const Patches& left, const Patches& right,
                                    LeftOperand operand, const DeviceFacts& device) {
  const bool is_covariance = operand == LeftOperand::kCentered;
  const bool stores = operand == LeftOperand::kMaskedAndStored;
  DenseWgrad wgrad{dtype, left, right, is_covariance};
  wgrad.tile_m = std::min(left.channel_boxes(), 2);
  wgrad.grid_m = ceil_div(left.channel_boxes(), wgrad.tile_m);
  wgrad.grid_n = ceil_div(right.channel_boxes(), DenseWgrad::kMaxTileN);
  wgrad.tile_n = ceil_div(right.channel_boxes(), wgrad.grid_n);
  wgrad.shares_boxes = is_covariance && wgrad.grid_n == 1;

  const int boxes = wgrad.tile_n + (wgrad.shares_boxes ? 0 : wgrad.tile_m);
  wgrad.stage_bytes = boxes * kBoxBytes + (is_covariance ? 0 : 2 * kBoxMaskBytes);
  const int blocks_per_sm = DenseWgrad::blocks_per_sm(wgrad.tile_n) * (wgrad.tile_m == 1 ? 2 : 1);
  // Each block also costs a kilobyte of the system's.
  const int room = device.shared_bytes / blocks_per_sm - 1024 - 2 * kBarrierBytes;
  wgrad.stages = std::min(room / wgrad.stage_bytes, DenseWgrad::kMaxStages);

  constexpr int kLeastSteps = 4;
  const int tiles = wgrad.grid_m * wgrad.grid_n;
  wgrad.split_k = std::clamp(blocks_per_sm * device.multiprocessors / tiles, 1,
                             ceil_div(left.pixel_boxes(), kLeastSteps));

  const double prologue = operand == LeftOperand::kPending ? 100.0 * wgrad.tile_m : 0;
  const double step = std::max(139.0 * wgrad.tile_m * wgrad.tile_n + prologue, 170.0 * boxes);
  const double compute = step * ceil_div(left.pixel_boxes(), wgrad.split_k) *
                         ceil_div(tiles * wgrad.split_k, device.multiprocessors);
  const double channels = right.channels + (is_covariance ? 0 : (1 + stores) * left.channels);
  const double memory = 1.14 * memory_cycles(2.0 * left.pixels() * channels, device);
  const double merge = 3.5 * memory_cycles(wgrad.partial_bytes(), device);
  return {wgrad, soft_maximum(compute, memory) + merge + 2 * kSmallKernelCycles};
}

std::optional<Choice<DenseWgrad>> plan_matmul_wgrad(const LayerFacts& layer, bool has_pending_input,
                                                    const DeviceFacts& device) {
  const DenseConv forward = describe_dense(layer);
  const Patches& input = forward.terms[0].patches;
  if (!input.is_matrix || too_wide_for_wgrad(layer.shape)) return std::nullopt;
  const Patches grad_y = Patches::matrix(input.pixels(), forward.out_channels);
  auto [wgrad, cycles] =
      has_pending_input
          ? plan_dense_wgrad(layer.dtype, input, grad_y, LeftOperand::kPending, device)
          : plan_dense_wgrad(layer.dtype, grad_y, input, LeftOperand::kPlain, device);
  // Beside cuDNN, our gradients lose where rows straddle cache lines, and where its tiles fit.
  if (straddles(input.channels)) cycles += 0.05 * memory_cycles(layer.input_bytes(), device);
  if (straddles(grad_y.channels)) cycles += 0.1 * memory_cycles(layer.output_bytes(), device);
  if (input.channels % kBoxSize == 0 && grad_y.channels % kBoxSize == 0) cycles += 13000;
  return {{wgrad, cycles}};
}

}  // namespace fcb
