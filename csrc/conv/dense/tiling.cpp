// Which convolutions the dense family serves, and what the tilings of its main loops share.
#include "conv/dense/tiling.h"

#include <algorithm>

namespace fcb {
namespace {

// The width of the fields of an im2col tensor map.
bool tma_can_walk(int64_t kernel, int64_t stride, int64_t padding, int64_t dilation) {
  return stride <= 8 && padding <= 127 && dilation <= 127 && (kernel - 1) * dilation <= 127;
}

// Whether every phase has a tap, and as many pixels as the others.
bool suits_phases(const LayerFacts& layer) {
  const ConvShape& shape = layer.shape;
  const auto suits = [](int64_t size, int64_t kernel, int64_t stride) {
    return stride <= std::min<int64_t>(kernel, Phases::kMaxStride) && size % stride == 0;
  };
  return !layer.dilated() && suits(shape.in_height, shape.kernel_height, shape.stride_height) &&
         suits(shape.in_width, shape.kernel_width, shape.stride_width);
}

}  // namespace

bool takes_wgmma(DType dtype, const DeviceFacts& device) {
  return device.wgmma && dtype != DType::kFloat32;
}

const char* dense_obstacle(const LayerFacts& layer) {
  const ConvShape& shape = layer.shape;
  if (layer.dtype == DType::kFloat32 && !layer.allows_tf32) {
    return "the dense kernels need a 16-bit type, or TF32";
  }
  if (!layer.channels_last) return "the dense kernels need channels_last";
  if (layer.groups != 1) return "the convolution is grouped";
  if (shape.in_channels % 8 != 0 || shape.out_channels % 8 != 0) {
    return "the dense kernels need multiples of 8 channels";
  }
  if (!tma_can_walk(shape.kernel_height, shape.stride_height, shape.padding_height,
                    layer.dilation_height) ||
      !tma_can_walk(shape.kernel_width, shape.stride_width, shape.padding_width,
                    layer.dilation_width)) {
    return "the dense kernels need a stride of at most 8, and a filter and padding below 128";
  }
  const int64_t depth = shape.in_channels * shape.taps();
  if (std::max({layer.values_per_channel(), shape.batch * shape.in_height * shape.in_width,
                depth}) >= kIndexLimit) {
    return "the tensors are too large for the dense kernels' 32-bit indices";
  }
  return nullptr;
}

DenseConv describe_dense(const LayerFacts& layer) {
  const ConvShape& shape = layer.shape;
  const auto axis = [](auto... values) { return Patches::Axis{static_cast<int32_t>(values)...}; };
  DenseConv conv{layer.dtype, static_cast<int32_t>(shape.out_channels), 1};
  Patches& patches = conv.terms[0].patches;
  patches.batch = shape.batch, patches.channels = shape.in_channels;
  patches.height = axis(shape.in_height, shape.kernel_height, shape.stride_height,
                        shape.padding_height, layer.dilation_height);
  patches.width = axis(shape.in_width, shape.kernel_width, shape.stride_width, shape.padding_width,
                       layer.dilation_width);
  patches.out_pixels = Divisor(shape.out_pixels()), patches.out_width = Divisor(shape.out_width);
  patches.row_taps = Divisor(shape.kernel_width);
  patches.is_matrix = patches.taps() == 1 && shape.stride_height * shape.stride_width == 1 &&
                      shape.padding_height + shape.padding_width == 0;
  return conv;
}

std::optional<DenseConv> describe_dense_dgrad(const LayerFacts& layer, const DeviceFacts& device) {
  LayerFacts reverse = layer;
  const ConvShape& shape = layer.shape;
  ConvShape& turned = reverse.shape;
  std::swap(turned.in_channels, turned.out_channels);
  turned.in_height = shape.out_height, turned.in_width = shape.out_width;
  turned.stride_height = turned.stride_width = 1;
  turned.padding_height = (shape.kernel_height - 1) * layer.dilation_height - shape.padding_height;
  turned.padding_width = (shape.kernel_width - 1) * layer.dilation_width - shape.padding_width;
  const int64_t depth = turned.in_channels * shape.taps();
  if (std::min(turned.padding_height, turned.padding_width) < 0 || depth >= kIndexLimit) {
    return std::nullopt;
  }
  if (shape.taps() == 1) return describe_dense(reverse);
  const bool is_strided = shape.stride_height * shape.stride_width > 1;
  if (is_strided && !(takes_wgmma(layer.dtype, device) && suits_phases(layer))) return std::nullopt;
  // The padding's whole cells stay padding.
  const auto split = [](int32_t stride, int64_t& padding) {
    return Phases::Axis{stride, int32_t(std::exchange(padding, padding / stride) % stride)};
  };
  const Phases phases{split(shape.stride_height, turned.padding_height),
                      split(shape.stride_width, turned.padding_width)};
  turned.out_height = shape.in_height / shape.stride_height;
  turned.out_width = shape.in_width / shape.stride_width;
  DenseConv conv = describe_dense(reverse);
  conv.phases = phases;
  return conv;
}

Choice<DenseConv> plan_dense(DenseConv conv, const DenseWork& work, const DeviceFacts& device) {
  const bool on_wgmma = work.has_pending_input ? takes_wgmma(conv.dtype, device) : device.wgmma;
  return on_wgmma ? wgmma::plan(conv, work, device) : mma::plan(conv, work, device);
}

Choice<DenseWgrad> plan_dense_wgrad(DType dtype, const Patches& left, const Patches& right,
                                    LeftOperand operand, const DeviceFacts& device) {
  DenseWgrad wgrad{dtype, left, right, operand == LeftOperand::kCentered};
  wgrad.wgmma = takes_wgmma(dtype, device);
  return wgrad.wgmma ? wgmma::plan(wgrad, operand, device) : mma::plan(wgrad, operand, device);
}

std::optional<Choice<DenseWgrad>> plan_matmul_wgrad(const LayerFacts& layer, bool has_pending_input,
                                                    const DeviceFacts& device) {
  const DenseConv forward = describe_dense(layer);
  const Patches& input = forward.terms[0].patches;
  const bool is_served = has_pending_input ? input.is_pointwise() : input.is_matrix;
  if (!is_served || too_wide_for_wgrad(layer.shape)) return std::nullopt;
  const Patches grad_y = Patches::matrix(input.pixels(), forward.out_channels);
  auto [wgrad, cycles] =
      has_pending_input
          ? plan_dense_wgrad(layer.dtype, input, grad_y, LeftOperand::kPending, device)
          : plan_dense_wgrad(layer.dtype, grad_y, input, LeftOperand::kPlain, device);
  wgrad.adds_up_left = false;
  if (!wgrad.wgmma) return {{wgrad, cycles}};
  // Beside cuDNN, our gradients lose where rows straddle cache lines, where its tiles fit, and
  // where weights far outnumber pixels, unless those are so few that the host is the limit.
  if (straddles(input.channels)) cycles += 0.05 * memory_cycles(layer.input_bytes(), device);
  if (straddles(grad_y.channels)) cycles += 0.1 * memory_cycles(layer.output_bytes(), device);
  const bool tiles_fit = input.channels % kBoxSize == 0 && grad_y.channels % kBoxSize == 0;
  const bool is_wide = int64_t{input.channels} * grad_y.channels / 4 > input.pixels() &&
                       input.pixel_boxes() >= device.multiprocessors;
  if (tiles_fit || is_wide) cycles += 13000;
  return {{wgrad, cycles}};
}

void cut_pixels(int pixel_boxes, int most_tile_n, int blocks, DenseTiling& tiling) {
  tiling.grid_n = std::clamp(blocks / tiling.grid_m, 1, pixel_boxes);
  tiling.tiles =
      std::min(pixel_boxes, tiling.grid_n * ceil_div(pixel_boxes, tiling.grid_n * most_tile_n));
  tiling.tile_n = pixel_boxes / tiling.tiles;
  tiling.longer_tiles = pixel_boxes % tiling.tiles;
}

void cut_channels(int most_tile_n, DenseWgrad& wgrad) {
  wgrad.tile_m = std::min(wgrad.left.channel_boxes(), 2);
  wgrad.grid_m = ceil_div(wgrad.left.channel_boxes(), wgrad.tile_m);
  wgrad.grid_n = ceil_div(wgrad.right.channel_boxes(), most_tile_n);
  wgrad.tile_n = ceil_div(wgrad.right.channel_boxes(), wgrad.grid_n);
  wgrad.shares_boxes = wgrad.is_covariance && wgrad.grid_n == 1;
}

Choice<DenseWgrad> split_pixels(DenseWgrad wgrad, LeftOperand operand, int blocks_per_sm,
                                double box_cycles, const DeviceFacts& device) {
  constexpr int kLeastBoxes = 4, kMostGridDepth = 65535;
  const Patches &left = wgrad.left, &right = wgrad.right;
  const int tiles = wgrad.grid_m * wgrad.grid_n;
  wgrad.split_k = std::clamp(blocks_per_sm * device.multiprocessors / tiles, 1,
                             std::min(ceil_div(left.pixel_boxes(), kLeastBoxes), kMostGridDepth));
  const double compute = box_cycles * ceil_div(left.pixel_boxes(), wgrad.split_k) *
                         ceil_div(tiles * wgrad.split_k, device.multiprocessors);
  const int left_passes = wgrad.is_covariance ? 0 : 1 + (operand == LeftOperand::kMaskedAndStored);
  const double channels = right.channels + left_passes * left.channels;
  const double memory =
      1.14 * memory_cycles(channels * left.pixels() * element_bytes(wgrad.dtype), device);
  return {wgrad, kSmallKernelCycles + soft_maximum(compute, memory) +
                     reducing_cycles(wgrad.partial_bytes(), device)};
}

}  // namespace fcb
