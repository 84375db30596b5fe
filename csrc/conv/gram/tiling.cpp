// Picks the tiles of the Gram route's products, and estimates their time.
#include <algorithm>

#include "conv/dense/tiling.h"
#include "conv/gram/tiling.h"

namespace fcb {
namespace {

// W S, or V. Fitted to an H100.
double small_product_cycles(const GramAlgebra& algebra, const DeviceFacts& device) {
  constexpr double kProductsPerCycle = 132;
  return kSmallKernelCycles + 1.0 * algebra.out_channels * algebra.in_channels *
                                  algebra.in_channels /
                                  (kProductsPerCycle * device.multiprocessors);
}

}  // namespace

const char* gram_obstacle(const LayerFacts& layer) {
  const ConvShape& shape = layer.shape;
  if (shape.taps() > 1 || shape.padding_height + shape.padding_width) {
    return "the Gram route needs a 1x1 convolution without padding";
  }
  if (!layer.batch_statistics) return "running statistics need no pass to gather them";
  if (layer.synchronized) return "the Gram route's formulas hold for one process alone";
  if (layer.has_slopes) return "only the passes take a slope for each channel";
  if (layer.has_sample_scale) return "the Gram route takes no scale for each sample";
  return too_wide_for_wgrad(shape) ? "the Gram route's matrices would be too large" : nullptr;
}

Gram plan_gram(const LayerFacts& layer, const DeviceFacts& device) {
  const DenseConv forward = describe_dense(layer);
  const Patches& input = forward.terms[0].patches;
  const Patches gradient = Patches::matrix(input.pixels(), forward.out_channels);

  GramAlgebra algebra{layer.dtype, input.pixels(), input.channels, forward.out_channels};
  const int tiles = algebra.column_tiles() * ceil_div(input.channels, GramAlgebra::kTileRows);
  algebra.v_split_k =
      std::clamp(3 * device.multiprocessors / tiles, 1,
                 std::min(ceil_div(algebra.out_channels, 128), GramAlgebra::kMaxVSplitK));
  auto covariance = plan_dense_wgrad(layer.dtype, input, input, LeftOperand::kCentered, device);
  covariance.cycles += small_product_cycles(algebra, device);
  const auto left = clamps(layer.activation) ? LeftOperand::kMaskedAndStored : LeftOperand::kPlain;
  return {algebra,
          covariance,
          plan_dense_wgrad(layer.dtype, gradient, input, left, device),
          {layer.dtype, input.channels, 2, {{gradient}, {input}}},
          small_product_cycles(algebra, device) + kSmallKernelCycles};
}

}  // namespace fcb
