// Picks the grouped kernels' tiles: of all that fit in shared memory, the one estimated fastest.
#include "conv/grouped/tiling.h"

#include <algorithm>
#include <numeric>
#include <vector>

namespace fcb {
namespace {

using Tiling = GroupedTiling;

int64_t groups_of_bundle(const LayerFacts& layer) {
  const ConvShape& shape = layer.shape;
  return 8 / std::gcd(std::gcd(shape.in_channels / layer.groups, shape.out_channels / layer.groups),
                      int64_t{8});
}

GroupedConv describe(const LayerFacts& layer, ConvPass pass) {
  const ConvShape32 shape = narrow(layer.shape);
  GroupedConv conv{layer.dtype, shape.batch, shape.in_channels, shape.out_channels};
  conv.height = {shape.in_height,
                 shape.out_height,
                 shape.kernel_height,
                 shape.stride_height,
                 static_cast<int32_t>(layer.dilation_height),
                 shape.padding_height};
  conv.width = {shape.in_width,
                shape.out_width,
                shape.kernel_width,
                shape.stride_width,
                static_cast<int32_t>(layer.dilation_width),
                shape.padding_width};
  if (pass == ConvPass::kDgrad) {
    std::swap(conv.in_channels, conv.out_channels);
    for (GroupedConv::Axis* const axis : {&conv.height, &conv.width}) {
      std::swap(axis->size, axis->out_size);
      axis->spread = axis->stride - 1, axis->stride = 1;
      axis->padding = (axis->kernel - 1) * axis->dilation - axis->padding;
    }
  }
  conv.group_in = Divisor(conv.in_channels / layer.groups),
  conv.group_out = Divisor(conv.out_channels / layer.groups);
  conv.in_chunks = Divisor(conv.group_in.value * groups_of_bundle(layer) / 8);
  conv.out_chunks = Divisor(conv.group_out.value * groups_of_bundle(layer) / 8);
  Tiling& tiling = conv.tiling;
  tiling.columns = ceil_div(conv.out_chunks.value, Tiling::kMostColumnChunks);
  tiling.column_chunks = ceil_div(conv.out_chunks.value, tiling.columns);
  tiling.filter_parts =
      pass == ConvPass::kWgrad ? ceil_div(conv.filter_chunks(), Tiling::kWarpChunks) : 1;
  return conv;
}

// Those that cut a length into nearly equal pieces, each at most so long.
std::vector<int> extents_of(int length, int most) {
  std::vector<int> extents;
  for (int extent = std::min(length, most); extent >= std::min(length, 2);
       extent = extent * 4 / 5) {
    extents.push_back(extent = ceil_div(length, ceil_div(length, extent)));
  }
  return extents;
}

int odd_pitch(int vectors) { return (vectors | 1) * kVectorBytes; }

class Search {
 public:
  Search(const LayerFacts& layer, ConvPass pass, const DeviceFacts& device)
      : conv_(describe(layer, pass)),
        tiling_(conv_.tiling),
        is_wgrad_(pass == ConvPass::kWgrad),
        device_(device),
        bandwidth_(bytes_per_sm_cycle(layer.input_bytes() + layer.output_bytes(), device)) {
    const int all = conv_.out_channels / 8 / conv_.out_chunks.value;
    const int widest = std::max(conv_.in_chunks.value, conv_.out_chunks.value);
    for (const int bundles : {1, 2, 3, 4, 6, 8}) {
      if (bundles == 1 || (bundles <= all && bundles * widest <= Tiling::kMostVectors))
        try_bundles(bundles, all, pass);
    }
  }

  std::optional<Choice<GroupedConv>> best;

 private:
  void try_bundles(int bundles, int all, ConvPass pass) {
    tiling_.bundles = bundles, tiling_.channel_tiles = ceil_div(all, bundles);
    tiling_.in_vectors = Divisor(bundles * conv_.in_chunks.value);
    tiling_.out_vectors = Divisor(bundles * conv_.out_chunks.value);
    tiling_.in_pitch = odd_pitch(tiling_.in_vectors.value),
    tiling_.out_pitch = odd_pitch(tiling_.out_vectors.value);
    const bool is_dgrad = pass == ConvPass::kDgrad;
    tiling_.weight_pitch =
        odd_pitch(conv_.taps() * (is_dgrad ? conv_.out_chunks : conv_.in_chunks).value);
    weight_bytes_ = is_wgrad_ ? 0
                              : 8 * (is_dgrad ? tiling_.in_vectors : tiling_.out_vectors).value *
                                    tiling_.weight_pitch;
    const int parts = bundles * tiling_.columns * tiling_.filter_parts;
    tiling_.part_blocks = is_wgrad_ ? ceil_div(parts, Tiling::kWarps) : 1;
    tiling_.teams = is_wgrad_ ? std::max(Tiling::kWarps / parts, 1) : 1;

    constexpr int kMostPixels = 1024, kMostRows = 128;
    const int height = conv_.height.out_size, width = conv_.width.out_size;
    for (const int columns : extents_of(width, height == 1 ? kMostPixels : 64)) {
      if (columns < std::min(width, 7)) break;
      for (const int rows : extents_of(height, std::min(kMostPixels / columns, kMostRows)))
        try_tile(1, rows, columns);
    }
    if (int64_t{height} * width > kMostPixels / 2 || height > kMostRows) return;
    for (const int samples :
         extents_of(conv_.batch, std::min(kMostPixels / (height * width), kMostRows))) {
      try_tile(samples, height, width);
    }
  }

  void try_tile(int samples, int rows, int columns) {
    const auto reach = [](const GroupedConv::Axis& axis, int extent) {
      return int64_t{extent - 1} * axis.stride + (axis.kernel - 1) * axis.dilation + 1;
    };
    const int64_t halo_height = reach(conv_.height, rows), halo_width = reach(conv_.width, columns);
    const int64_t halo_pixels = samples * halo_height * halo_width;
    const int room = device_.shared_bytes / Tiling::kBlocksPerSm -
                     2048;  // Less the system's and the epilogue's.
    if (halo_pixels * tiling_.in_pitch > room) return;
    tiling_.samples = samples, tiling_.halo_pixels = halo_pixels;
    tiling_.pixels = round_up(samples * rows * columns, is_wgrad_ ? 16 : Tiling::kWarpPixels);
    tiling_.chunk_table = 8 * tiling_.pixels;
    tiling_.weights = tiling_.chunk_table + round_up(8 * (conv_.filter_chunks() + 1), 128);
    tiling_.halo = tiling_.weights + weight_bytes_;
    tiling_.results = tiling_.halo + halo_pixels * tiling_.in_pitch;
    tiling_.stage_bytes = tiling_.results - tiling_.halo + tiling_.pixels * tiling_.out_pitch;
    // In the end, a block merges its threads' moments there.
    tiling_.shared_bytes = std::max<int>(tiling_.halo + (1 + is_wgrad_) * tiling_.stage_bytes,
                                         8 * Tiling::kThreads * sizeof(Moments));
    if (tiling_.shared_bytes > room) return;

    const int down = ceil_div(conv_.height.out_size, rows),
              across = ceil_div(conv_.width.out_size, columns);
    tiling_.tiles = ceil_div(conv_.batch, samples) * down * across;
    const int resident = Tiling::kBlocksPerSm * device_.multiprocessors;
    tiling_.blocks =
        std::clamp(resident / (tiling_.channel_tiles * tiling_.part_blocks), 1, tiling_.tiles);
    tiling_.blocks = ceil_div(tiling_.tiles, ceil_div(tiling_.tiles, tiling_.blocks));
    const double cycles = estimate_cycles(samples * rows * columns);
    if (best && cycles >= best->cycles) return;
    tiling_.height = Divisor(rows), tiling_.width = Divisor(columns);
    tiling_.halo_height = Divisor(halo_height), tiling_.halo_width = Divisor(halo_width);
    tiling_.tiles_down = Divisor(down), tiling_.tiles_across = Divisor(across);
    best = {conv_, cycles};
  }

  // Of shared memory, or of the tensor cores, with the warps that wait for the busiest.
  double product_cycles() const {
    const int chunks = tiling_.column_chunks,
              rows = is_wgrad_ ? Tiling::kWarpChunks / 2 : Tiling::kWarpPixels / 16;
    const double step = std::max(4.0 * (rows * conv_.width.stride + ceil_div(chunks, 2)) + 2,
                                 mma_slowdown(device_) * rows * chunks);
    if (is_wgrad_) return Tiling::kWarps * step * ceil_div(tiling_.pixels / 16, tiling_.teams);
    const int items = tiling_.bundles * tiling_.columns * tiling_.pixels / Tiling::kWarpPixels;
    return (items + round_up(items, Tiling::kWarps)) / 2.0 *
           (step * ceil_div(conv_.filter_chunks(), 2) + 8 * chunks + 12);
  }

  double estimate_cycles(int pixels) const {
    constexpr double kStartCycles = 6000, kTileCycles = 500, kStalls = 1.25;  // Fitted to an H100.
    // DRAM moves 64 bytes at once, and is at its best with longer runs. Halos meet in the L2 cache.
    const auto run_bytes = [](const Divisor& vectors) {
      return kVectorBytes * (vectors.value + 1.5 + vectors.value % 2);
    };
    const double own = 1.0 * pixels * conv_.height.stride * conv_.width.stride;
    const double read = (own + 0.3 * (tiling_.halo_pixels - own)) /
                        (1 << (conv_.height.spread + conv_.width.spread));
    const double memory =
        (read * run_bytes(tiling_.in_vectors) + pixels * run_bytes(tiling_.out_vectors)) /
        bandwidth_;
    const double vectors = 0.25 * tiling_.halo_pixels * tiling_.in_vectors.value +
                           0.4 * tiling_.pixels * tiling_.out_vectors.value;
    const double tile = soft_maximum(0.85 * memory, product_cycles() + vectors + kTileCycles);
    const int grid = tiling_.channel_tiles * tiling_.part_blocks * tiling_.blocks;
    const double sharing = std::max(1.0 * ceil_div(grid, device_.multiprocessors), 1.5);
    const double ends = is_wgrad_
                            ? kSmallKernelCycles + memory_cycles(conv_.workspace_bytes(), device_)
                            : sharing * weight_bytes_ / 30;
    return kStalls *
           (kStartCycles + ends + sharing * ceil_div(tiling_.tiles, tiling_.blocks) * tile);
  }

  GroupedConv conv_;
  Tiling& tiling_;
  const bool is_wgrad_;
  const DeviceFacts& device_;
  const double bandwidth_;
  int weight_bytes_ = 0;
};

}  // namespace

const char* grouped_obstacle(const LayerFacts& layer) {
  constexpr int64_t kWidestBundle = 64, kMostTaps = 169, kLongestWindow = 1 << 10;
  const ConvShape& shape = layer.shape;
  if (layer.dtype == DType::kFloat32) return "the grouped kernels need a 16-bit type";
  if (!layer.channels_last) return "the grouped kernels need channels_last";
  if (layer.groups % groups_of_bundle(layer) != 0)
    return "the grouped kernels need multiples of 8 channels";
  if (std::max(shape.in_channels, shape.out_channels) / layer.groups * groups_of_bundle(layer) >
      kWidestBundle) {
    return "the groups are too wide for the grouped kernels";
  }
  const int64_t taps = shape.taps();
  if (std::max(shape.stride_height, shape.stride_width) > 2 || taps > kMostTaps ||
      std::max({shape.kernel_height * layer.dilation_height,
                shape.kernel_width * layer.dilation_width, shape.padding_height,
                shape.padding_width}) > kLongestWindow) {
    return "the grouped kernels need a stride of 1 or 2, and a filter of at most 169 taps";
  }
  if (std::max({layer.values_per_channel(), shape.batch * shape.in_height * shape.in_width,
                shape.out_channels * taps * kWidestBundle}) >= kIndexLimit) {
    return "the tensors are too large for the grouped kernels' 32-bit indices";
  }
  return nullptr;
}

std::optional<Choice<GroupedConv>> plan_grouped(const LayerFacts& layer, ConvPass pass,
                                                const DeviceFacts& device) {
  return Search(layer, pass, device).best;
}

}  // namespace fcb
