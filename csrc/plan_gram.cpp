// Tiles the products of 1x1 layers, the Gram route's and the plain gradients.
#include <algorithm>

#include "gram.h"
#include "pointwise.h"

namespace fcb {
namespace {

// The estimates' constants are fitted to an H100.
constexpr double kSmallKernelCycles = 3700;

Choice<PixelProduct> plan_product(DType dtype, const Patches& left, const Patches& right,
                                  bool is_covariance, bool stores, const DeviceFacts& device) {
  PixelProduct product{dtype, left, right, is_covariance};
  product.left_groups = std::min(left.groups(), 2);
  product.left_tiles = ceil_div(left.groups(), product.left_groups);
  product.right_tiles = ceil_div(right.groups(), PixelProduct::kMaxRightGroups);
  product.right_groups = ceil_div(right.groups(), product.right_tiles);
  product.shares_boxes = is_covariance && product.right_tiles == 1;

  const int boxes = product.right_groups + (product.shares_boxes ? 0 : product.left_groups);
  product.stage_bytes = boxes * kBoxBytes + (is_covariance ? 0 : 2 * kBoxMaskBytes);
  const int blocks_per_sm =
      PixelProduct::blocks_per_sm(product.right_groups) * (product.left_groups == 1 ? 2 : 1);
  // Each block also costs a kilobyte of the system's.
  const int room = device.shared_bytes / blocks_per_sm - 1024 - 2 * kBarrierBytes;
  product.stages = std::min(room / product.stage_bytes, PixelProduct::kMaxStages);

  constexpr int kLeastSteps = 4;
  const int tiles = product.left_tiles * product.right_tiles;
  product.splits = std::clamp(blocks_per_sm * device.multiprocessors / tiles, 1,
                              ceil_div(left.chunks(), kLeastSteps));

  const double step = std::max(139.0 * product.left_groups * product.right_groups, 170.0 * boxes);
  const double compute = step * ceil_div(left.chunks(), product.splits) *
                         ceil_div(tiles * product.splits, device.multiprocessors);
  const double channels = right.channels + (is_covariance ? 0 : (1 + stores) * left.channels);
  const double memory = 1.14 * memory_cycles(2.0 * left.pixels() * channels, device);
  const double merge = 3.5 * memory_cycles(product.partial_bytes(), device);
  return {product, soft_maximum(compute, memory) + merge + 2 * kSmallKernelCycles};
}

// W S, or V.
double small_product_cycles(const GramAlgebra& algebra, const DeviceFacts& device) {
  constexpr double kProductsPerCycle = 132;
  return kSmallKernelCycles + 1.0 * algebra.out_channels * algebra.in_channels *
                                  algebra.in_channels /
                                  (kProductsPerCycle * device.multiprocessors);
}

bool too_large(const ConvShape& shape) {
  return shape.in_channels > 2048 || shape.out_channels > 1 << 16;
}

}  // namespace

const char* gram_obstacle(const Problem& problem) {
  const ConvShape& shape = problem.shape;
  if (shape.kernel_height * shape.kernel_width > 1 || shape.padding_height + shape.padding_width) {
    return "the Gram route needs a 1x1 convolution without padding";
  }
  if (!problem.batch_statistics) return "running statistics need no pass to gather them";
  if (problem.synchronized) return "the Gram route's formulas hold for one process alone";
  if (problem.has_sample_scale) return "the Gram route takes no scale for each sample";
  return too_large(shape) ? "the Gram route's matrices would be too large" : nullptr;
}

Choice<Gram> plan_gram(const Problem& problem, const DeviceFacts& device) {
  const DenseConv forward = describe_dense(problem);
  const Patches& input = forward.terms[0].patches;
  const Patches gradient = Patches::matrix(input.pixels(), forward.out_channels);

  GramAlgebra algebra{problem.dtype, input.pixels(), input.channels, forward.out_channels};
  const int tiles = algebra.column_tiles() * ceil_div(input.channels, GramAlgebra::kTileRows);
  algebra.curvature_splits =
      std::clamp(3 * device.multiprocessors / tiles, 1,
                 std::min(ceil_div(algebra.out_channels, 128), GramAlgebra::kMaxCurvatureSplits));
  const auto covariance = plan_product(problem.dtype, input, input, true, false, device);
  const auto product =
      plan_product(problem.dtype, gradient, input, false, gram_masks(problem.activation), device);
  const auto input_gradient = plan_dense({problem.dtype, input.channels, 2, {{gradient}, {input}}},
                                         DenseEpilogue::kPlain, device);

  double cycles = covariance.cycles + small_product_cycles(algebra, device);
  if (problem.needs_grad) cycles += product.cycles;
  if (problem.input_needs_grad) {
    cycles += small_product_cycles(algebra, device) + kSmallKernelCycles + input_gradient.cycles;
    if (!input.is_matrix) {
      cycles +=
          memory_cycles(problem.input_bytes() + 2.0 * input.pixels() * input.channels, device);
    }
  }
  return {{covariance.conv, product.conv, algebra, input_gradient.conv}, cycles};
}

void lay_out_gram(Gram& gram, Arena& statistics, Arena& forward, Arena& backward) {
  const int64_t in = gram.algebra.in_channels, out = gram.algebra.out_channels;
  gram.forward.input_mean = statistics.take(in * sizeof(float));
  gram.forward.weighted_covariance = statistics.take(out * in * sizeof(float));
  gram.forward.partials = forward.take(gram.covariance.partial_bytes());
  gram.forward.covariance = forward.take(in * gram.covariance.pitch() * sizeof(float));

  gram.backward.partials = backward.take(gram.gradient.partial_bytes());
  gram.backward.coefficients = backward.take(out * sizeof(GramCoefficients));
  gram.backward.curvature = backward.take(gram.algebra.curvature_splits * in * in * sizeof(float));
  gram.backward.of_gradient = backward.take(in * out * 2);
  gram.backward.of_input = backward.take(in * in * 2);
  gram.backward.statistics = backward.take(in * sizeof(Statistics));
  if (!gram.gradient.right.is_matrix)
    gram.backward.gathered = backward.take(gram.algebra.pixels * in * 2);
}

std::optional<Choice<PointwiseGradients>> plan_pointwise(const Problem& problem,
                                                         const DeviceFacts& device) {
  const DenseConv forward = describe_dense(problem);
  const Patches& input = forward.terms[0].patches;
  if (!input.is_matrix || too_large(problem.shape)) return std::nullopt;
  const Patches grad_y = Patches::matrix(input.pixels(), forward.out_channels);
  const auto of_weight = plan_product(problem.dtype, grad_y, input, false, false, device);
  const auto of_input =
      plan_dense({problem.dtype, input.channels, 1, {{grad_y}}}, DenseEpilogue::kMeasuring, device);
  double cycles = of_weight.cycles;
  if (problem.input_needs_grad) cycles += kSmallKernelCycles + of_input.cycles;
  // Beside cuDNN, these kernels lose where rows straddle cache lines, and where its tiles fit.
  if (straddles(input.channels)) cycles += 0.05 * memory_cycles(problem.input_bytes(), device);
  if (straddles(grad_y.channels)) cycles += 0.1 * memory_cycles(problem.output_bytes(), device);
  if (input.channels % kBoxSize == 0 && grad_y.channels % kBoxSize == 0) cycles += 13000;
  return {{{of_weight.conv, of_input.conv}, cycles}};
}

}  // namespace fcb
