#include "planner/library_costs.h"

#include <algorithm>

#include "conv/cudnn/convolution.h"
#include "conv/dense/tiling.h"
#include "conv/thin/tiling.h"
#include "planner/cost.h"

namespace fcb {
namespace {

// `memory` is the time of its bytes alone.
double grouped_cycles(const LayerFacts& layer, ConvPass pass, double memory,
                      const DeviceFacts& device) {
  const ConvShape& shape = layer.shape;
  if (layer.dtype == DType::kFloat32) return 2 * memory;
  // Its kernels for 16 bits are at their best on groups of a power of two, from 16 channels up.
  const int64_t width = shape.in_channels / layer.groups;
  const bool is_square = shape.in_channels == shape.out_channels && shape.taps() > 1 &&
                         width >= 4 && (width & (width - 1)) == 0;
  if (!is_square) return 8 * memory;
  const double slowdown = width >= 16 ? 2 : 3;
  if (pass == ConvPass::kWgrad) return slowdown * memory;
  // Whatever the stride, those kernels' time goes by the image that they write.
  const double written = pass == ConvPass::kFprop ? layer.output_bytes() : layer.input_bytes();
  return std::max(1.25 * memory, slowdown * memory_cycles(2 * written, device));
}

double product_cycles(const LayerFacts& layer, ConvPass pass, const DeviceFacts& device,
                      double rate) {
  if (layer.unfolded_channels) {
    LayerFacts unfolded = layer;
    ConvShape& shape = unfolded.shape;
    shape.in_channels = std::exchange(unfolded.unfolded_channels, 0);
    shape.in_width = shape.out_width, shape.kernel_width = shape.stride_width = 1;
    return product_cycles(unfolded, pass, device, rate);
  }
  const ConvShape& shape = layer.shape;
  const int64_t taps = shape.taps();
  const double seen = std::min(1.0, 1.0 * taps / (shape.stride_height * shape.stride_width));
  const double memory = memory_cycles(layer.output_bytes() + seen * layer.input_bytes(), device);
  if (layer.groups > 1) return grouped_cycles(layer, pass, memory, device);

  // It has no fast kernels for thin inputs, least of all where it must pad a pixel to a vector.
  const int lanes = kVectorBytes / element_bytes(layer.dtype);
  const bool pads = lanes == 8 && shape.in_channels < 8;
  // On Hopper, a tap of few channels takes it almost as long as one of 64.
  const int64_t least_depth =
      device.wgmma && lanes == 8 && taps > 1 && !is_thin(layer.shape) ? 56 : 0;
  const double products =
      1.0 * layer.values_per_channel() * taps *
      round_up<int64_t>(shape.out_channels, is_thin(layer.shape) && !pads ? 32 : 64) *
      std::max(round_up<int64_t>(shape.in_channels, lanes), least_depth);
  const double best = 3300 * rate / 2048;
  const double bytes_per_cycle = std::min(best, pads                               ? 350
                                                : is_thin(layer.shape) && taps > 1 ? 1024
                                                                                   : best);
  const double compute =
      products * element_bytes(layer.dtype) / (bytes_per_cycle * device.multiprocessors);
  // In NCHW it also transposes the input and the output.
  return soft_maximum(1.23 * memory, compute) + (layer.channels_last ? 0 : memory);
}

// Of a filter of several taps, on Hopper. Its best tiles have 128 channels each way.
double tiled_wgrad_cycles(const LayerFacts& layer, const DeviceFacts& device) {
  const ConvShape& shape = layer.shape;
  const int64_t in = round_up<int64_t>(shape.in_channels, 64),
                out = round_up<int64_t>(shape.out_channels, 64);
  const bool is_tf32 = layer.dtype == DType::kFloat32;
  const double start = is_tf32 ? 38000 : 22000, products_per_cycle = is_tf32 ? 430 : 1750;
  const bool is_narrow = out == 64 && (is_tf32 || in == 64);
  const double slowdown = is_narrow ? (is_tf32 ? 1.85 : 1.55) : in % 128 || out % 128 ? 1.2 : 1.04;
  return start + slowdown * shape.taps() * in * out * layer.values_per_channel() /
                     (products_per_cycle * device.multiprocessors);
}

// Of fprop or dgrad.
double call_cycles(const LayerFacts& layer, ConvPass pass, const DeviceFacts& device) {
  constexpr double kStartCycles = 4900;
  // On a small problem the host is the limit, and a call costs it more than one of our launches.
  constexpr double kHostCycles = 12000;
  constexpr double kCyclesOfDepth = 3.5;  // However few the pixels are.
  const ConvShape& shape = layer.shape;
  const double depth = shape.taps() * shape.in_channels / layer.groups;
  const double cycles =
      std::max(product_cycles(layer, pass, device, tensor_rate(device)), kCyclesOfDepth * depth) +
      kStartCycles;
  return is_thin(layer.shape) ? cycles + kHostCycles : std::max(cycles, kHostCycles);
}

}  // namespace

double library_fprop_cycles(const LayerFacts& layer, const DeviceFacts& device) {
  return call_cycles(layer, ConvPass::kFprop, device);
}

double library_wgrad_cycles(const LayerFacts& layer, const DeviceFacts& device) {
  const bool is_tf32 = layer.dtype == DType::kFloat32 && layer.allows_tf32;
  // wgmma cannot transpose TF32 operands, so on Hopper this takes over twice as long.
  const bool is_slow = is_tf32 && device.architecture == 90;
  const bool has_taps = layer.shape.taps() > 1 && layer.groups == 1;
  if (suits_halo_wgrad(layer, device) ||
      (is_slow && has_taps && layer.channels_last && !is_thin(layer.shape)))
    return tiled_wgrad_cycles(layer, device);
  constexpr double kStartCycles = 44000;
  const double rate = tensor_rate(device) * (is_slow ? 0.39 : 1);
  const double share = is_tf32 && has_taps && is_thin(layer.shape) ? 2.4 : 0.81;
  // It transposes nothing for a plain matrix product.
  LayerFacts read = layer;
  read.channels_last |=
      layer.shape.taps() * layer.shape.stride_height * layer.shape.stride_width == 1;
  return share * product_cycles(read, ConvPass::kWgrad, device, rate) + kStartCycles;
}

double library_dgrad_cycles(const LayerFacts& layer, const DeviceFacts& device) {
  const double written = memory_cycles(layer.input_bytes() + layer.output_bytes(), device);
  // Its tiles have at least 64 of the input's channels, and on Hopper they are all multiplied.
  const ConvShape& shape = layer.shape;
  const bool wastes_tiles = suits_halo_wgrad(layer, device) && !is_thin(layer.shape) &&
                            2 * shape.in_channels <= std::min<int64_t>(shape.out_channels, 64);
  const bool has_phases =
      layer.groups == 1 && shape.taps() > 1 && shape.stride_height * shape.stride_width > 1;
  const double product = call_cycles(layer, ConvPass::kDgrad, device) * (wastes_tiles ? 1.5 : 1);
  return (has_phases ? 1.25 : 1) * std::max(product, 1.5 * written);
}

// cuDNN's fast grouped kernels need a power of two. On other widths it is up to four times slower,
// which pays for copying input and output unless the padding is large or the tensors are small.
int32_t padded_group_channels(const LayerFacts& layer) {
  const ConvShape& shape = layer.shape;
  if (!layer.has_convolution || !layer.is_2d || layer.groups == 1 ||
      layer.dtype == DType::kFloat32 || !layer.channels_last ||
      shape.in_channels != shape.out_channels || shape.taps() == 1 ||
      layer.output_bytes() < (4 << 20)) {
    return 0;
  }
  const int64_t channels = shape.in_channels / layer.groups;
  int32_t padded = 16;
  while (padded < std::min<int64_t>(channels, 128)) padded *= 2;
  return channels < padded && 4 * channels >= 3 * padded ? padded : 0;
}

// For an input that the thin family would take but for its filter. Its gradient would have to be
// folded again, and the copy must stay near the output's size.
int32_t unfolded_channels(const LayerFacts& layer) {
  const ConvShape& shape = layer.shape;
  if (shape.in_channels >= 8 || shape.kernel_width == 1 || layer.groups > 1 ||
      !layer.channels_last || layer.input_needs_grad || (layer.is_2d && !thin_obstacle(layer))) {
    return 0;
  }
  const int64_t taps = shape.kernel_width * shape.in_channels;
  const int64_t channels = taps <= 8 ? 8 : round_up<int64_t>(taps, 16);
  const bool fits = channels * std::max(shape.in_width, shape.out_width) < kIndexLimit;
  return fits && channels * shape.in_height <= 2 * shape.out_channels * shape.out_height ? channels
                                                                                         : 0;
}

}  // namespace fcb
