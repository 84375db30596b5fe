// Shares a tensor out among the blocks of the BatchNorm passes.
#include <algorithm>
#include <limits>
#include <numeric>

#include "sweep/tiling.h"

namespace fcb {
namespace {

constexpr int64_t kThreads = Sweep::kThreads;
constexpr int64_t kMinSteps = 4;       // Fewer, and a block is all set-up and reduction.
constexpr int64_t kWideVectors = 16;   // Runs of 256 bytes keep DRAM at full speed.
constexpr int64_t kPlaneVectors = 32;  // From here on a warp reads one plane at a time.

struct Tile {
  int64_t channels = 0;
  int64_t width = 0;
};

// The tile of whole channels that keeps the most threads busy. It is empty if none fits in a block.
Tile choose_columns(int64_t row_channels, int64_t inner, int64_t lanes) {
  Tile best;
  double best_score = 0;
  for (int64_t channels = 1; channels <= std::min(row_channels, kThreads); ++channels) {
    const int64_t width = channels * inner / lanes;
    if (width > kThreads) break;
    if (channels * inner % lanes != 0) continue;
    const int64_t tiles = ceil_div(row_channels, channels);
    double score = 1.0 * row_channels / (tiles * channels) * (kThreads / width * width);
    if (tiles > 1) {
      if (width % 2 != 0) score *= 0.7;   // Two blocks would share a sector,
      if (width % 4 != 0) score *= 0.99;  // the 64 bytes that DRAM moves at once,
      if (width % 8 != 0) score *= 0.9;   // or a cache line.
      if (width < kWideVectors) score *= 0.5 + 0.5 * width / kWideVectors;
    }
    if (score > best_score) best_score = score, best = {channels, width};
  }
  return best;
}

// The blocks per tile that finish soonest, given that `resident` blocks run at once.
int64_t choose_splits(int64_t tiles, int64_t tile_steps, int64_t resident) {
  const int64_t most = std::max<int64_t>(1, tile_steps / kMinSteps);
  int64_t best = 1;
  double best_cost = std::numeric_limits<double>::infinity();
  for (int64_t waves = 1; waves <= 16; ++waves) {
    const int64_t splits = std::clamp<int64_t>(waves * resident / tiles, 1, most);
    const double cost =
        1.0 * ceil_div(tiles * splits, resident) * (ceil_div(tile_steps, splits) + 2 * kMinSteps);
    if (cost < best_cost) best_cost = cost, best = splits;
  }
  return best;
}

}  // namespace

std::optional<Sweep> plan_sweep(const LayerFacts& layer, const DeviceFacts& device) {
  const int64_t lanes = kVectorBytes / element_bytes(layer.dtype);
  const int64_t channels = layer.shape.out_channels;
  const int64_t inner = layer.channels_last || channels == 1 ? 1 : layer.shape.out_pixels();
  const int64_t elements = channels * layer.values_per_channel();
  const int64_t row_channels = channels * (lanes / std::gcd(channels * inner, lanes));
  const int64_t rows = ceil_div(elements, row_channels * inner);

  const bool long_planes = inner % (2 * lanes) == 0 && inner >= kPlaneVectors * lanes;
  Tile tile = long_planes ? Tile{} : choose_columns(row_channels, inner, lanes);
  const bool by_plane = tile.channels == 0;
  // A plane may begin as far as the last lane of a vector that its length can reach.
  if (by_plane) tile = {1, ceil_div(inner + lanes - std::gcd(inner, lanes), lanes)};
  if (std::max({row_channels, inner, rows * tile.width, elements / lanes / 2}) >= kIndexLimit) {
    return std::nullopt;
  }

  Sweep sweep{};
  sweep.dtype = layer.dtype;
  sweep.by_plane = by_plane;
  sweep.ragged = (by_plane ? inner : elements) % lanes != 0;
  sweep.channels = Divisor(channels);
  sweep.inner = Divisor(inner);
  sweep.sample_elements = channels * layer.shape.out_pixels();
  sweep.sample_reciprocal = std::numeric_limits<uint64_t>::max() / sweep.sample_elements;
  sweep.last_vector = (elements - 1) / lanes;
  sweep.last_lanes = (elements - 1) % lanes + 1;
  sweep.rows = rows;
  sweep.row_channels = row_channels;
  sweep.row_vectors = row_channels * inner / lanes;
  sweep.last_row_elements = elements - (rows - 1) * row_channels * inner;
  sweep.tiles = Divisor(ceil_div(row_channels, tile.channels));
  sweep.tile_channels = tile.channels;
  sweep.width = Divisor(tile.width);
  sweep.busy_threads = by_plane ? kThreads : kThreads / tile.width * tile.width;

  constexpr int32_t kBlockSharedBytes = 60 << 10;
  const int64_t blocks_per_sm =
      std::clamp(device.shared_bytes / kBlockSharedBytes, 1, Sweep::kBlocksPerSm);
  const int64_t tile_steps = ceil_div<int64_t>(rows * tile.width, sweep.busy_threads);
  sweep.splits =
      choose_splits(sweep.tiles.value, tile_steps, blocks_per_sm * device.multiprocessors);
  sweep.steps = ceil_div<int64_t>(tile_steps, sweep.splits);
  sweep.stride = Divisor(sweep.splits * sweep.busy_threads);
  sweep.stride_columns = sweep.stride.value % tile.width;
  sweep.stride_rows = sweep.stride.value / tile.width;
  sweep.stride_vectors = sweep.stride_rows * sweep.row_vectors + sweep.stride_columns;
  sweep.least_shared_bytes = device.shared_bytes / (Sweep::kBlocksPerSm + 1) + 1024;
  return sweep;
}

}  // namespace fcb
