// Picks the tiles of the wgrad in TF32, and lays them out in shared memory.
#include "conv/tf32_wgrad/tiling.h"

#include "conv/dense/params.h"
#include "conv/thin/params.h"

namespace fcb {
namespace {

using Wgrad = Tf32Wgrad;
using Window = Wgrad::Window;

constexpr int kBanks = 32, kVectorFloats = kVectorBytes / 4;
constexpr int kBlockColumns = Wgrad::kWarps * Wgrad::kManyColumns;

bool is_served(const LayerFacts& layer) {
  const ConvShape& shape = layer.shape;
  if (layer.dtype != DType::kFloat32 || !layer.allows_tf32 || !layer.is_2d || layer.groups > 1)
    return false;
  const int64_t taps = shape.taps();
  const bool has_vectors = layer.channels_last && shape.in_channels % kVectorFloats == 0;
  constexpr int64_t kMostChannels = 1 << 13;
  const int64_t pixels = std::max(shape.in_height * shape.in_width, shape.out_pixels());
  return (is_thin(shape) || (has_vectors && taps > 1)) && taps * kVectorFloats <= kBlockColumns &&
         shape.out_channels % kVectorFloats == 0 &&  // For the kernel that adds up the partials.
         std::max(shape.in_channels, shape.out_channels) <= kMostChannels &&
         std::max({pixels * shape.batch, taps * shape.in_channels * shape.out_channels,
                   shape.padding_height, shape.padding_width}) < kIndexLimit &&
         std::max({shape.stride_height, shape.stride_width, layer.dilation_height,
                   layer.dilation_width}) <= Wgrad::kTilePixels;
}

Window whole(int64_t channels, int64_t height, int64_t width, bool in_vectors) {
  Window window{int32_t(channels),
                int32_t(height),
                int32_t(width),
                {channels * height * width, in_vectors ? 1 : height * width, width, 1},
                in_vectors};
  window.leave_gap(0);
  return window;
}

// The fewest columns that hold a block's.
void share_columns(Wgrad& wgrad) {
  const int lanes = wgrad.input.in_vectors ? kVectorFloats : 1;
  const int most = std::min(kBlockColumns / wgrad.taps(), Wgrad::kTileChannels) / lanes * lanes;
  wgrad.grid_n = ceil_div(wgrad.input.channels, most);
  wgrad.input.tile_channels = round_up(ceil_div(wgrad.input.channels, wgrad.grid_n), lanes);
  wgrad.tap_channels = Divisor(wgrad.input.tile_channels);
  const int columns = wgrad.taps() * wgrad.input.tile_channels;
  wgrad.column_warps = 1;
  while (wgrad.column_warps * Wgrad::kManyColumns < columns) wgrad.column_warps *= 2;
  wgrad.pixel_warps = Wgrad::kWarps / wgrad.column_warps;
  wgrad.warp_columns =
      wgrad.column_warps * Wgrad::kFewColumns < columns ? Wgrad::kManyColumns : Wgrad::kFewColumns;
}

void lay_out_grad_y(int rows, int columns, Window& out) {
  out.tile_channels = Wgrad::kTileChannels, out.rows = rows, out.columns = Divisor(columns);
  out.pixels = round_up(rows * columns, 8);
  out.column_pitch = Wgrad::kPixelPitch, out.row_pitch = columns * out.column_pitch;
  out.floats = out.pixels * out.column_pitch;
}

// False if it would not fit. A warp reads 8 columns of 4 pixels at once, which the pitches put into
// other banks.
bool lay_out_input(const DeviceFacts& device, Wgrad& wgrad) {
  const auto reach = [](int64_t outputs, const Wgrad::Axis& axis) {
    return (outputs - 1) * axis.stride + (axis.kernel - 1) * axis.dilation + 1;
  };
  Window& in = wgrad.input;
  const int64_t rows = reach(wgrad.grad_y.rows, wgrad.height),
                columns = reach(wgrad.grad_y.columns.value, wgrad.width);
  if (rows * columns * in.tile_channels * 4 > device.shared_bytes) return false;
  in.rows = rows, in.columns = Divisor(columns), in.pixels = rows * columns;
  in.column_pitch = in.tile_channels;
  const int stride = wgrad.width.stride;
  if (3 * stride * in.column_pitch + 8 > kBanks && stride % 4 != 0) {
    in.column_pitch = round_up(in.column_pitch, kVectorFloats);
    while (stride * in.column_pitch % 16 != 8) in.column_pitch += kVectorFloats;
  }
  // A filter's rows follow each other through the banks where they are short, or else the tile's.
  const int run = in.in_vectors ? wgrad.grad_y.columns.value * stride : wgrad.width.kernel;
  in.row_pitch = columns * in.column_pitch;
  in.row_pitch += (run * in.column_pitch - in.row_pitch) & (kBanks - 1);
  in.floats = round_up(in.rows * in.row_pitch, kVectorFloats);
  return true;
}

// Of one warp's instructions.
double load_instructions(const Window& window) {
  const int channels = std::min(window.tile_channels, window.channels);
  const int lanes = 1 << window.lane_bits();
  return (22 + (window.in_vectors ? 0 : 4.0 * ceil_div(channels, lanes))) *
         ceil_div(window.pixels * lanes, Wgrad::kThreads);
}

// What a tile takes from the L2 cache. A plane's rows begin anywhere in a sector.
double load_bytes(const Window& window) {
  return std::min(window.tile_channels, window.channels) * window.rows *
         (4.0 * window.columns.value + (window.in_vectors ? 0 : kSectorBytes));
}

// Fitted to an H200.
double estimate_cycles(const LayerFacts& layer, const Wgrad& wgrad, const DeviceFacts& device) {
  constexpr double kBusyShare = 0.75, kLoadCycles = 2.4, kBytesPerCycle = 30;
  constexpr double kTileCycles = 300, kStartCycles = 24000;
  const int filters = wgrad.grad_y.channels > Wgrad::kTileChannels / 2 ? Wgrad::kTileChannels
                                                                       : Wgrad::kTileChannels / 2;
  const double products = 8.0 * ceil_div(wgrad.grad_y.pixels / 8, wgrad.pixel_warps) *
                          Wgrad::kWarps * filters * wgrad.warp_columns;
  const double tensor = 2 * products / (kBusyShare * mma_rate(device));
  const double loads =
      std::max(kLoadCycles * (load_instructions(wgrad.grad_y) + load_instructions(wgrad.input)),
               (load_bytes(wgrad.grad_y) + load_bytes(wgrad.input)) / kBytesPerCycle);
  const double busiest =
      (tensor + loads + kTileCycles) * ceil_div(wgrad.tiles, wgrad.split_k) *
      ceil_div(wgrad.grid_m * wgrad.grid_n * wgrad.split_k, device.multiprocessors);
  return kStartCycles +
         soft_maximum(busiest, memory_cycles(layer.input_bytes() + layer.output_bytes(), device)) +
         2 * memory_cycles(wgrad.partial_bytes(), device);
}

}  // namespace

std::optional<Choice<Tf32Wgrad>> plan_tf32_wgrad(const LayerFacts& layer,
                                                 const DeviceFacts& device) {
  if (!is_served(layer)) return std::nullopt;
  const ConvShape32 shape = narrow(layer.shape);
  Wgrad wgrad{
      whole(shape.out_channels, shape.out_height, shape.out_width, layer.channels_last),
      whole(shape.in_channels, shape.in_height, shape.in_width, !is_thin(layer.shape)),
      {shape.kernel_height, shape.stride_height, shape.padding_height,
       int32_t(layer.dilation_height)},
      {shape.kernel_width, shape.stride_width, shape.padding_width, int32_t(layer.dilation_width)},
      Divisor(shape.kernel_width)};
  wgrad.grid_m = ceil_div(shape.out_channels, Wgrad::kTileChannels);
  share_columns(wgrad);

  constexpr int kLeastTiles = 2;  // Of a block.
  std::optional<Choice<Wgrad>> best;
  for (int pixels = Wgrad::kTilePixels; pixels >= 32; pixels /= 2) {
    for (int most_columns = pixels; most_columns >= 8; most_columns /= 2) {
      wgrad.across = Divisor(ceil_div(shape.out_width, most_columns));
      const int columns = ceil_div(shape.out_width, wgrad.across.value);
      wgrad.down = Divisor(ceil_div(shape.out_height, pixels / columns));
      wgrad.tiles = shape.batch * wgrad.down.value * wgrad.across.value;
      lay_out_grad_y(ceil_div(shape.out_height, wgrad.down.value), columns, wgrad.grad_y);
      if (!lay_out_input(device, wgrad)) continue;
      wgrad.stages = std::min(device.shared_bytes / (4 * wgrad.stage_floats()), kMmaStages);
      if (wgrad.stages < 2) continue;
      wgrad.split_k = std::clamp(device.multiprocessors / (wgrad.grid_m * wgrad.grid_n), 1,
                                 ceil_div(wgrad.tiles, kLeastTiles));
      const double cycles = estimate_cycles(layer, wgrad, device);
      if (!best || cycles < best->cycles) best = {wgrad, cycles};
    }
  }
  return best;
}

}  // namespace fcb
