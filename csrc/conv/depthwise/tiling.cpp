// Lays the depthwise kernels out in shared memory and picks their tiles.
#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>

#include "conv/depthwise/tiling.h"

namespace fcb {
namespace {

using Tiling = DepthwiseTiling;
constexpr int kRun = Tiling::kRun, kTilePixels = PointwiseFilters::kTilePixels;
constexpr int kWarpThreads = 32;
constexpr int kMaxBlocksPerSm = 16;
constexpr int kSharedGranule = 128;
constexpr int kMaxStrips = 65535;
constexpr int64_t kExtentLimit = int64_t{1} << 20;

// One of the two kernels, on one layer.
struct Task {
  ConvShape32 shape;
  DepthwiseFilter filter;
  DeviceFacts device;
  bool backward;
  DepthwiseInput input = DepthwiseInput::kWritten;
  int narrow_channels = 0;    // Of an expansion's input.
  int tile_instructions = 0;  // On a 1x1 layer's tile, once it is multiplied.
  int projected_channels = 0;

  int max_threads() const {
    return backward ? filter.backward_threads() : filter.fprop_threads(input);
  }
};

// In shared memory, with room to start the copied columns on a line.
int row_bytes(const Tiling& tiling, int columns) {
  return round_up(columns * tiling.pixel_bytes(), Tiling::kLineBytes) + Tiling::kLineBytes;
}

// Cuts `width` into the fewest even strips of at most `limit` columns.
void cut_strips(int width, int limit, int multiple, Tiling& tiling) {
  tiling.strips = ceil_div(width, limit);
  tiling.strip_width = round_up(ceil_div(width, tiling.strips), multiple);
}

void lay_out_fprop(const Task& task, Tiling& tiling) {
  const ConvShape32& shape = task.shape;
  const DepthwiseFilter& filter = task.filter;
  int limit = kRun * tiling.runs;
  const int copied = Tiling::kCopiedRun * filter.stride * tiling.runs;
  while (std::min(filter.span(limit), shape.in_width) > copied) --limit;
  cut_strips(shape.out_width, limit, 1, tiling);
  tiling.sample_steps = filter.lead(shape.padding_height) + shape.out_height;

  tiling.in_row_bytes = row_bytes(tiling, filter.span(kRun * tiling.runs));
  tiling.stage_bytes = filter.stride * tiling.in_row_bytes;
  tiling.shared_bytes = tiling.stages * tiling.stage_bytes;
}

int warps(const Tiling& tiling) { return ceil_div(tiling.threads(), kWarpThreads); }

// Of a strip's row.
int expanded_tiles(const Task& task, const Tiling& tiling) {
  const int columns = std::min(task.filter.span(tiling.strip_width), task.shape.in_width);
  return ceil_div(columns, kTilePixels);
}

// The odd pitch spreads ldmatrix's rows over the banks.
PointwiseFilters filters_over(int channels) {
  return {Divisor(channels / 8), (round_up(channels / 8, 2) + 1) * kVectorBytes};
}

// So many sectors of them, from that offset on. Returns their end.
int place(PointwiseFilters& filters, int sectors, int offset) {
  const int count = sectors * Tiling::kSectorChannels;
  filters.weights_offset = offset, filters.affines_offset = offset + count * filters.pitch;
  return filters.affines_offset + 2 * count * sizeof(float);
}

// The odd pitch spreads a half warp's stores over the banks.
DepthwiseExpansion lay_out_expansion(const Task& task, Tiling& tiling) {
  const DepthwiseFilter& filter = task.filter;
  cut_strips(task.shape.out_width, kRun * tiling.runs, 1, tiling);
  tiling.sample_steps = filter.lead(task.shape.padding_height) + task.shape.out_height;

  DepthwiseExpansion expansion{filters_over(task.narrow_channels), Divisor(tiling.sectors),
                               std::max(warps(tiling) / tiling.sectors, 1)};
  expansion.pitch = (tiling.sectors | 1) * kSectorBytes;
  expansion.row_bytes = filter.span(kRun * tiling.runs) * expansion.pitch;
  tiling.in_row_bytes = expanded_tiles(task, tiling) * kTilePixels * expansion.filters.pitch;
  tiling.stage_bytes = filter.stride * tiling.in_row_bytes;
  expansion.rows_offset = tiling.stages * tiling.stage_bytes;
  tiling.shared_bytes = place(expansion.filters, tiling.sectors,
                              expansion.rows_offset + filter.stride * expansion.row_bytes);
  return expansion;
}

DepthwiseProjection lay_out_projection(const Task& task, Tiling& tiling) {
  lay_out_fprop(task, tiling);
  const int sectors = ceil_div(task.projected_channels, Tiling::kSectorChannels);
  DepthwiseProjection projection{filters_over(task.shape.out_channels), task.projected_channels,
                                 Divisor(sectors)};
  projection.row_bytes = round_up(tiling.strip_width, kTilePixels) * projection.filters.pitch;
  projection.rows_offset = tiling.shared_bytes;
  tiling.shared_bytes =
      place(projection.filters, sectors, projection.rows_offset + 2 * projection.row_bytes);
  return projection;
}

void lay_out_backward(const Task& task, Tiling& tiling) {
  const ConvShape32& shape = task.shape;
  const DepthwiseFilter& filter = task.filter;
  // The runs also form all of grad_y that the strip reaches.
  const int columns = kRun * tiling.runs;
  const int limit = shape.out_width <= columns ? columns : columns - filter.overhang();
  cut_strips(shape.in_width + filter.indent(shape.padding_width), limit * filter.stride,
             filter.stride, tiling);
  tiling.sample_steps = ceil_div(shape.in_height + shape.padding_height, filter.stride);

  tiling.in_row_bytes = row_bytes(tiling, columns * filter.stride);
  tiling.out_row_bytes = row_bytes(tiling, columns);
  tiling.stage_bytes = filter.stride * tiling.in_row_bytes + 2 * tiling.out_row_bytes;
  // The partial weight gradients, which take the place of all this at the end, are smaller.
  tiling.shared_bytes = tiling.stages * tiling.stage_bytes +
                        (filter.halo() + 1) * tiling.gradient_row_bytes() +
                        2 * Tiling::kMarginSectors * Tiling::kFloatSectorBytes;
}

// Whether every channel tile of every pixel starts and ends on a multiple of so many channels.
bool channel_tiles_align(const Task& task, const Tiling& tiling, int channels) {
  return task.shape.out_channels % channels == 0 &&
         tiling.sectors * Tiling::kSectorChannels % channels == 0;
}

int choose_stages(const Task& task, const Tiling& tiling) {
  if (task.narrow_channels) return 3;
  if (task.filter.stride == 2) return 2;  // Its steps are large enough to keep memory busy.
  // Where channel tiles share device memory's 64-byte accesses, reading further ahead slows down a
  // backward that is bound by memory.
  const bool shares_accesses = tiling.channel_tiles > 1 && !channel_tiles_align(task, tiling, 32);
  return task.backward && task.filter.size == 3 && shares_accesses ? 2 : 3;
}

// Empty if a block of that shape does not fit.
std::optional<Tiling> lay_out(const Task& task, int sectors, int runs) {
  Tiling tiling{};
  tiling.sectors = sectors;
  tiling.runs = runs;
  tiling.channel_tiles = ceil_div(task.shape.out_channels, sectors * Tiling::kSectorChannels);
  tiling.stages = choose_stages(task, tiling);
  if (task.narrow_channels) {
    if (tiling.threads() % kWarpThreads != 0) return std::nullopt;
    lay_out_expansion(task, tiling);
  } else if (task.projected_channels) {
    if (tiling.channel_tiles > 1 || tiling.threads() < kWarpThreads) return std::nullopt;
    lay_out_projection(task, tiling);
  } else {
    task.backward ? lay_out_backward(task, tiling) : lay_out_fprop(task, tiling);
  }
  if (task.input == DepthwiseInput::kPending) {
    tiling.pending_offset = tiling.shared_bytes;
    tiling.shared_bytes += tiling.threads() * DepthwisePending::kThreadBytes;
  }

  const int sm_bytes = task.device.shared_bytes + kReservedSharedBytes;
  const int resident =
      std::min({task.max_threads() / kWarpThreads / warps(tiling), kMaxBlocksPerSm,
                sm_bytes / (round_up(tiling.shared_bytes, kSharedGranule) + kReservedSharedBytes)});
  if (resident == 0 || tiling.strips > kMaxStrips) return std::nullopt;

  const int steps = task.shape.batch * tiling.sample_steps;
  const int64_t tiles = int64_t{tiling.channel_tiles} * tiling.strips;
  const int most_workers = std::max(steps / (task.filter.halo() + 1), 1);
  tiling.workers =
      std::clamp<int64_t>(resident * task.device.multiprocessors / tiles, 1, most_workers);
  tiling.worker_steps = steps / tiling.workers;
  tiling.longer_workers = steps % tiling.workers;
  // Claims so much that no further block fits, for the reason given at Sweep::least_shared_bytes.
  tiling.shared_bytes = std::max(tiling.shared_bytes,
                                 sm_bytes / (resident + 1) - kReservedSharedBytes + kSharedGranule);
  return tiling;
}

// The two estimates' constants are fitted to an H100.

// Of a warp, in a step.
int expansion_instructions(const Task& task, const Tiling& tiling) {
  if (!task.narrow_channels) return 0;
  const int parts = std::max(warps(tiling) / tiling.sectors, 1);
  const int of_tile = task.tile_instructions + 12 * ceil_div(task.narrow_channels, 16);
  const int of_row = 12 + ceil_div(expanded_tiles(task, tiling), parts) * of_tile;
  const int vectors = task.filter.span(tiling.strip_width) * task.narrow_channels / 8;
  const int copies = task.filter.stride * ceil_div(vectors, tiling.threads());
  return 30 + 14 * copies +
         ceil_div(tiling.sectors, warps(tiling)) * (20 + task.filter.stride * of_row);
}

// The same for a projection. The block waits for the busiest warp, while others can fill in.
int projection_instructions(const Task& task, const Tiling& tiling) {
  if (!task.projected_channels) return 0;
  const double tiles = ceil_div(tiling.strip_width, kTilePixels) *
                       ceil_div(task.projected_channels, Tiling::kSectorChannels);
  const double own =
      (tiles / warps(tiling) + std::ceil(tiles / (tiling.threads() / kWarpThreads))) / 2;
  return 20 + own * (task.tile_instructions + 22 * tiling.sectors);
}

// Cycles that the busiest warp scheduler takes over its instructions.
double issue_cycles(const Task& task, const Tiling& tiling) {
  constexpr int kSchedulers = 4;
  constexpr double kStalledWarps = 0.8;  // Latency costs as much as so many more warps would,
  constexpr double kBarrierCost = 0.03;  // and barriers this share whenever a block doubles.
  const DepthwiseFilter& filter = task.filter;
  const int products = 2 * kRun * filter.taps(), in_pixels = filter.stride * filter.stride;
  const int row_instructions = task.backward ? 2 * products + 300 + 90 * in_pixels
                                             : products + 120 + 45 * in_pixels +
                                                   expansion_instructions(task, tiling) +
                                                   projection_instructions(task, tiling);
  const double rows =
      (tiling.worker_steps + filter.halo()) * (1.0 * task.shape.out_height) / tiling.sample_steps;
  const int64_t blocks = ceil_div<int64_t>(int64_t{tiling.channel_tiles} * tiling.partials(),
                                           task.device.multiprocessors);
  return rows * row_instructions *
         (ceil_div<int64_t>(blocks * warps(tiling), kSchedulers) + kStalledWarps) *
         (1 + kBarrierCost * std::log2(warps(tiling)));
}

// Cycles that device memory takes. It likes long pieces: whole rows, or at least whole lines.
double memory_cycles(const Task& task, const Tiling& tiling) {
  constexpr int kLineChannels = 64;
  const ConvShape32& shape = task.shape;
  const double read = task.narrow_channels ? 1.0 * task.narrow_channels / shape.out_channels : 1;
  const double written =
      task.projected_channels ? 1.0 * task.projected_channels / shape.out_channels : 1;
  const double pixels =
      read * shape.in_height * shape.in_width + written * shape.out_height * shape.out_width;
  const double bytes = pixels * shape.batch * shape.out_channels * 2 * (task.backward ? 2 : 1);
  double cost = 1 + 0.03 / warps(tiling);
  if (tiling.channel_tiles > 1)
    cost += (channel_tiles_align(task, tiling, kLineChannels) ? 0.08 : 0.45) / tiling.sectors;
  if (tiling.strips > 1) cost += 0.1 * task.filter.halo() * tiling.strips / shape.out_width;
  return cost * fcb::memory_cycles(bytes, task.device);
}

Choice<Tiling> choose_tiling(const Task& task) {
  const int all_sectors = ceil_div(task.shape.out_channels, Tiling::kSectorChannels);
  // An expansion needs whole warps, which have four runs of one sector.
  const int all_runs = std::max(std::max(task.shape.in_width, task.shape.out_width) / kRun + 2,
                                task.narrow_channels ? 4 : 0);
  const int most = task.max_threads() / Tiling::kSectorPairs;
  Tiling best{};
  double least = std::numeric_limits<double>::infinity();
  for (int sectors = 1; sectors <= std::min(all_sectors, most); ++sectors) {
    for (int runs = 1; runs <= std::min(all_runs, most / sectors); ++runs) {
      const auto tiling = lay_out(task, sectors, runs);
      if (!tiling) continue;
      const double cycles = soft_maximum(issue_cycles(task, *tiling), memory_cycles(task, *tiling));
      if (cycles < least) least = cycles, best = *tiling;
    }
  }
  return {best, least};
}

// For a kernel that computes a 1x1 layer too.
int tile_instructions(Activation activation) {
  return activation <= Activation::kLeakyRelu ? 30 : 80;
}
double with_stalls(double cycles) { return 8000 + 1.42 * cycles; }

}  // namespace

bool suits_depthwise(const LayerFacts& layer) {
  if (!layer.is_depthwise()) return false;
  const ConvShape& shape = layer.shape;
  const int64_t size = shape.kernel_height;
  const bool has_format =
      layer.dtype != DType::kFloat32 && layer.channels_last && shape.out_channels % 8 == 0;
  const bool has_window = shape.kernel_width == size && (size == 3 || size == 5) &&
                          !layer.dilated() && shape.stride_height == shape.stride_width &&
                          shape.stride_height <= 2 &&
                          std::max(shape.padding_height, shape.padding_width) < size;
  const bool fits_indices =
      std::max({shape.out_channels, shape.in_height, shape.in_width}) <= kExtentLimit &&
      shape.batch <= kIndexLimit / (shape.in_height + size) &&
      (shape.in_width + size) * shape.out_channels <= kIndexLimit / 2;
  return has_format && has_window && fits_indices;
}

DepthwiseConv plan_depthwise(const LayerFacts& layer, DepthwiseInput input,
                             const DeviceFacts& device) {
  DepthwiseConv conv{};
  conv.dtype = layer.dtype, conv.kind = input;
  conv.shape = narrow(layer.shape);
  conv.fprop = choose_tiling({conv.shape, conv.filter(), device, /*backward=*/false, input}).conv;
  if (!layer.needs_grad) return conv;
  conv.backward = choose_tiling({conv.shape, conv.filter(), device, /*backward=*/true, input}).conv;
  return conv;
}

std::optional<Choice<DepthwiseConv>> plan_expanding(DepthwiseConv conv, int64_t narrow_channels,
                                                    Activation activation,
                                                    const DeviceFacts& device) {
  if (narrow_channels % 8 != 0 || narrow_channels > 256) return std::nullopt;
  const Task task{conv.shape,
                  conv.filter(),
                  device,
                  /*backward=*/false,
                  DepthwiseInput::kNarrow,
                  static_cast<int>(narrow_channels),
                  tile_instructions(activation)};
  const auto [tiling, cycles] = choose_tiling(task);
  if (!std::isfinite(cycles)) return std::nullopt;
  Tiling laid_out = conv.fprop = tiling;
  conv.kind = task.input, conv.expansion = lay_out_expansion(task, laid_out);
  return {{conv, with_stalls(cycles)}};
}

std::optional<Choice<Projecting>> plan_projecting(DepthwiseConv conv, int64_t out_channels,
                                                  Activation activation,
                                                  const DeviceFacts& device) {
  if (conv.filter().size != 3 || out_channels > 256 || activation > Activation::kLeakyRelu)
    return std::nullopt;
  Task task{conv.shape, conv.filter(), device, /*backward=*/false};
  task.tile_instructions = 50 + tile_instructions(activation),
  task.projected_channels = out_channels;
  const auto [tiling, cycles] = choose_tiling(task);
  if (!std::isfinite(cycles)) return std::nullopt;
  Tiling laid_out = conv.fprop = tiling;
  return {{{conv, lay_out_projection(task, laid_out)}, with_stalls(cycles)}};
}

std::optional<Choice<DirectDepthwise>> plan_direct_depthwise(const LayerFacts& layer, bool is_dgrad,
                                                             const DeviceFacts& device) {
  const ConvShape& shape = layer.shape;
  if (!layer.is_2d || !layer.is_depthwise() || layer.dtype != DType::kFloat32 ||
      !layer.channels_last)
    return {};
  const int32_t lanes = shape.out_channels % 4 == 0 ? 4 : 1;
  const double vector_bytes = lanes * sizeof(float);
  // With the rows that the last threads have to spare.
  const auto reach = [](double size, double stride, double padding) {
    return size + DirectDepthwise::kRows * stride + 2 * padding;
  };
  if (std::max({layer.input_bytes() / vector_bytes, layer.output_bytes() / vector_bytes,
                1.0 * shape.out_channels * shape.taps(),
                reach(shape.in_height, shape.stride_height, shape.padding_height),
                reach(shape.in_width, shape.stride_width, shape.padding_width),
                1.0 * layer.dilation_height, 1.0 * layer.dilation_width}) >= kIndexLimit) {
    return {};
  }
  const auto axis = [&](int32_t in, int32_t out, int32_t kernel, int32_t dilation, int32_t padding,
                        int32_t stride) {
    return DirectDepthwise::Axis{
        is_dgrad ? out : in, is_dgrad ? in : out, kernel, dilation, padding, Divisor(stride)};
  };
  DirectDepthwise conv{is_dgrad, lanes};
  conv.rows = axis(shape.in_height, shape.out_height, shape.kernel_height, layer.dilation_height,
                   shape.padding_height, shape.stride_height);
  conv.columns = axis(shape.in_width, shape.out_width, shape.kernel_width, layer.dilation_width,
                      shape.padding_width, shape.stride_width);
  conv.vectors = Divisor(shape.out_channels / lanes);
  conv.width = Divisor(conv.columns.to_size);
  conv.row_groups = Divisor(ceil_div(conv.rows.to_size, DirectDepthwise::kRows));
  conv.threads = shape.batch * conv.row_groups.value * conv.width.value * conv.vectors.value;
  return {{conv, kSmallKernelCycles +
                     2 * memory_cycles(layer.input_bytes() + layer.output_bytes(), device)}};
}

}  // namespace fcb
