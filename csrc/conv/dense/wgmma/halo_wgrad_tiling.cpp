// Picks the tiles of the 3x3 wgrad. The estimate's constants are fitted to an H200.
#include <algorithm>

#include "conv/dense/tiling.h"

namespace fcb {
namespace {

double estimate_cycles(const LayerFacts& layer, const HaloWgrad& wgrad, const DeviceFacts& device) {
  constexpr double kChannelCycles = 5.2, kLineCycles = 3.5, kStartCycles = 11000;
  constexpr double kWeightCycles = 0.8;  // Of the kernel that adds up the partials.
  const double products = 1.0 * ceil_div(wgrad.out_height, 2) / wgrad.down.value;  // Of a tile.
  const int lines = wgrad.tile_rows * HaloWgrad::kTileWidth + wgrad.halo_height * wgrad.halo_width;
  const double tile =
      std::max(products * wgrad.tile_channels * kChannelCycles, lines * kLineCycles);
  const double busiest =
      tile * ceil_div(wgrad.tiles, wgrad.split_k) *
      ceil_div(wgrad.grid_m * wgrad.grid_n * wgrad.split_k, device.multiprocessors);
  return kStartCycles +
         soft_maximum(busiest, memory_cycles(layer.input_bytes() + layer.output_bytes(), device)) +
         memory_cycles(wgrad.partial_bytes(), device) +
         kWeightCycles * wgrad.right.taps() * wgrad.left_channels * wgrad.right.channels /
             device.multiprocessors;
}

// `conv` is the layer's convolution or, if it is turned, its dgrad.
std::optional<Choice<HaloWgrad>> plan(const LayerFacts& layer, const DenseConv& conv,
                                      bool is_turned, const DeviceFacts& device) {
  constexpr int kMostRows = 16, kLeastTiles = 2, kLeastStages = 3, kLargestTmaBox = 256;
  const Patches& right = conv.terms[0].patches;
  HaloWgrad wgrad{conv.dtype, is_turned, right, conv.out_channels};
  const bool fills_boxes = ceil_div(right.channels, kBoxSize / 2) % 2 == 0;
  wgrad.tile_channels = fills_boxes ? kBoxSize : kBoxSize / 2;
  wgrad.grid_m = ceil_div(wgrad.left_channels, kBoxSize);
  wgrad.grid_n = ceil_div(right.channels, wgrad.tile_channels);

  wgrad.out_height = right.out_pixels.value / right.out_width.value;
  wgrad.down = Divisor(ceil_div(wgrad.out_height, kMostRows));
  wgrad.across = Divisor(ceil_div(right.out_width.value, HaloWgrad::kTileWidth));
  wgrad.tile_rows = round_up(ceil_div(wgrad.out_height, wgrad.down.value), 2);
  wgrad.tiles = right.batch * wgrad.down.value * wgrad.across.value;
  wgrad.halo_width = HaloWgrad::kTileWidth + (HaloWgrad::kFilter - 1) * right.width.dilation;
  wgrad.halo_height = wgrad.tile_rows + (HaloWgrad::kFilter - 1) * right.height.dilation;
  static_assert(kMostRows + 127 <= kLargestTmaBox, "dense_obstacle bounds the filter's reach");
  wgrad.stages =
      std::min((device.shared_bytes - kBarrierBytes) / wgrad.stage_bytes(), HaloWgrad::kMaxStages);
  if (wgrad.stages < kLeastStages) return std::nullopt;
  wgrad.split_k = std::clamp(device.multiprocessors / (wgrad.grid_m * wgrad.grid_n), 1,
                             ceil_div(wgrad.tiles, kLeastTiles));
  return {{wgrad, estimate_cycles(layer, wgrad, device)}};
}

}  // namespace

bool suits_halo_wgrad(const LayerFacts& layer, const DeviceFacts& device) {
  constexpr int64_t kMostChannels = 2048;  // The partials are counted in 32 bits.
  const ConvShape& shape = layer.shape;
  return layer.is_2d && takes_wgmma(layer.dtype, device) && !dense_obstacle(layer) &&
         shape.kernel_height == HaloWgrad::kFilter && shape.kernel_width == HaloWgrad::kFilter &&
         shape.stride_height * shape.stride_width == 1 &&
         std::max(shape.in_channels, shape.out_channels) <= kMostChannels;
}

std::optional<Choice<HaloWgrad>> plan_halo_wgrad(const LayerFacts& layer,
                                                 const DeviceFacts& device) {
  if (!suits_halo_wgrad(layer, device)) return std::nullopt;
  const auto straight = plan(layer, describe_dense(layer), false, device);
  const auto dgrad = describe_dense_dgrad(layer, device);
  const auto turned = dgrad ? plan(layer, *dgrad, true, device) : std::nullopt;
  return turned && (!straight || turned->cycles < straight->cycles) ? turned : straight;
}

}  // namespace fcb
