// Lays the depthwise kernels out in shared memory and picks their tiles.
#include <algorithm>
#include <cmath>
#include <limits>

#include "depthwise.h"

namespace fcb {
namespace {

using Tiling = DepthwiseTiling;
constexpr int kRun = Tiling::kRun;
constexpr int kWarpThreads = 32;
constexpr int kWarpCells = kWarpThreads / Tiling::kCellPairs;  // They also fill the banks once.
constexpr int kMaxBlocksPerSm = 16;
constexpr int kReservedSharedBytes = 1024;  // By the driver, for each block.
constexpr int kMaxStrips = 65535;
constexpr int64_t kIndexLimit = int64_t{1} << 30;
constexpr int64_t kExtentLimit = int64_t{1} << 20;

// One of the two kernels, on one problem.
struct Task {
  DepthwiseShape shape;
  DepthwiseFilter filter;
  DeviceFacts device;
  bool backward;

  int max_threads() const {
    return backward ? filter.backward_threads() : filter.forward_threads();
  }
};

DepthwiseShape narrow(const ConvShape& shape) {
  const auto size = [](int64_t value) { return static_cast<int32_t>(value); };
  return {size(shape.batch),
          size(shape.in_channels),
          size(shape.in_height),
          size(shape.in_width),
          size(shape.out_channels),
          size(shape.out_height),
          size(shape.out_width),
          size(shape.kernel_height),
          size(shape.kernel_width),
          size(shape.stride_height),
          size(shape.stride_width),
          size(shape.padding_height),
          size(shape.padding_width),
          shape.input,
          shape.weight};
}

// The pitch, of at least `cells`, at which the fewest of a warp's cells share their banks.
int choose_pitch(const Tiling& tiling, int cells, int run_cells) {
  const auto conflicts = [&](int pitch) {
    int count = 0, taken = 0;
    for (int i = 0; i < tiling.planes * tiling.runs; ++i) {
      if (i % kWarpCells == 0) taken = 0;
      const int cell = i % tiling.planes * pitch + i / tiling.planes * run_cells;
      count += taken >> cell % kWarpCells & 1;
      taken |= 1 << cell % kWarpCells;
    }
    return count;
  };
  int best = cells;
  for (int pitch = cells + 1; pitch < cells + kWarpCells; ++pitch) {
    if (conflicts(pitch) < conflicts(best)) best = pitch;
  }
  return best;
}

// Cuts `width` into the fewest even strips of at most `limit` columns.
void cut_strips(int width, int limit, int multiple, Tiling& tiling) {
  tiling.strips = ceil_div(width, limit);
  tiling.strip_width = round_up(ceil_div(width, tiling.strips), multiple);
}

void lay_out_forward(const Task& task, Tiling& tiling) {
  const DepthwiseShape& shape = task.shape;
  const DepthwiseFilter& filter = task.filter;
  int limit = kRun * tiling.runs;
  const int copied = Tiling::kCopiedRun * filter.stride * tiling.runs;
  while (std::min(filter.span(limit), shape.in_width) > copied) --limit;
  cut_strips(shape.out_width, limit, 1, tiling);
  tiling.sample_steps = filter.lead(shape.padding_height) + shape.out_height;

  tiling.input_pitch = choose_pitch(tiling, filter.span(kRun * tiling.runs), kRun * filter.stride);
  tiling.stages = filter.stride == 1 ? 3 : 2;
  tiling.stage_bytes = filter.stride * tiling.row_bytes(tiling.input_pitch);
  tiling.shared_bytes = tiling.stages * tiling.stage_bytes;
}

void lay_out_backward(const Task& task, Tiling& tiling) {
  const DepthwiseShape& shape = task.shape;
  const DepthwiseFilter& filter = task.filter;
  // The runs also form all of grad_y that the strip reaches.
  const int columns = kRun * tiling.runs;
  const int limit = shape.out_width <= columns ? columns : columns - filter.overhang();
  cut_strips(shape.in_width + filter.indent(shape.padding_width), limit * filter.stride,
             filter.stride, tiling);
  tiling.sample_steps = ceil_div(shape.in_height + shape.padding_height, filter.stride);

  tiling.input_pitch = choose_pitch(tiling, columns * filter.stride, kRun * filter.stride);
  tiling.output_pitch = choose_pitch(tiling, columns, kRun);
  tiling.gradient_pitch = columns | 1;  // Its cells are twice as large: two fill the banks.
  tiling.stages = filter.stride == 1 ? 3 : 2;
  tiling.stage_bytes = filter.stride * tiling.row_bytes(tiling.input_pitch) +
                       2 * tiling.row_bytes(tiling.output_pitch);
  const int gradient_bytes = 2 * ((filter.halo() + 1) * tiling.row_bytes(tiling.gradient_pitch) +
                                  2 * Tiling::kMarginCells * Tiling::kCellBytes);
  tiling.shared_bytes = tiling.stages * tiling.stage_bytes + gradient_bytes;
}

int warps(const Tiling& tiling) { return ceil_div(tiling.threads(), kWarpThreads); }

// Empty if a block of that shape does not fit.
std::optional<Tiling> lay_out(const Task& task, int planes, int runs) {
  Tiling tiling{};
  tiling.planes = planes;
  tiling.runs = runs;
  tiling.slices = ceil_div(task.shape.out_channels, planes * Tiling::kCellChannels);
  task.backward ? lay_out_backward(task, tiling) : lay_out_forward(task, tiling);

  const int sm_bytes = task.device.shared_bytes + kReservedSharedBytes;
  const int resident =
      std::min({task.max_threads() / kWarpThreads / warps(tiling), kMaxBlocksPerSm,
                sm_bytes / (round_up(tiling.shared_bytes, 128) + kReservedSharedBytes)});
  if (resident == 0 || tiling.strips > kMaxStrips) return std::nullopt;

  const int steps = task.shape.batch * tiling.sample_steps;
  const int64_t tiles = int64_t{tiling.slices} * tiling.strips;
  const int most_workers = std::max(steps / (task.filter.halo() + 1), 1);
  tiling.workers =
      std::clamp<int64_t>(resident * task.device.multiprocessors / tiles, 1, most_workers);
  tiling.worker_steps = steps / tiling.workers;
  tiling.longer_workers = steps % tiling.workers;
  // Claims so much that no further block fits, for the reason given at Sweep::least_shared_bytes.
  tiling.shared_bytes = std::max(tiling.shared_bytes, sm_bytes / (resident + 1));
  return tiling;
}

double estimate_cycles(const Task& task, const Tiling& tiling) {
  const double blocks =
      std::ceil(1.0 * tiling.slices * tiling.partials() / task.device.multiprocessors);
  const double w = blocks * warps(tiling);
  return (tiling.worker_steps + task.filter.halo()) * (w + 4) * (1 + 0.3 / tiling.planes) *
         (1 + 0.005 * warps(tiling));
}

Tiling choose_tiling(const Task& task) {
  const int all_planes = ceil_div(task.shape.out_channels, Tiling::kCellChannels);
  const int all_runs = std::max(task.shape.in_width, task.shape.out_width) / kRun + 2;
  const int most_cells = task.max_threads() / Tiling::kCellPairs;
  Tiling best{};
  double least = std::numeric_limits<double>::infinity();
  for (int planes = 1; planes <= std::min(all_planes, most_cells); ++planes) {
    for (int runs = 1; runs <= std::min(all_runs, most_cells / planes); ++runs) {
      const auto tiling = lay_out(task, planes, runs);
      if (!tiling) continue;
      const double cycles = estimate_cycles(task, *tiling);
      if (cycles < least) least = cycles, best = *tiling;
    }
  }
  return best;
}

}  // namespace

const char* depthwise_obstacle(const Problem& problem) {
  const ConvShape& shape = problem.shape;
  if (!problem.has_convolution) return "there is no convolution";
  if (problem.groups != shape.in_channels || problem.groups != shape.out_channels) {
    return "the depthwise kernels need one input and one output channel in each group";
  }
  if (problem.dtype == DType::kFloat32) return "the depthwise kernels need a 16-bit type";
  if (!problem.channels_last) return "the depthwise kernels need channels_last";
  if (shape.out_channels % 8 != 0) return "the depthwise kernels need a multiple of 8 channels";
  const int64_t size = shape.kernel_height;
  if (shape.kernel_width != size || (size != 3 && size != 5) || problem.dilated) {
    return "the depthwise kernels need a 3x3 or 5x5 filter without dilation";
  }
  if (shape.stride_height != shape.stride_width || shape.stride_height > 2) {
    return "the depthwise kernels need a stride of 1 or 2, the same both ways";
  }
  if (problem.uneven_padding || std::max(shape.padding_height, shape.padding_width) >= size) {
    return "the depthwise kernels need even padding that is smaller than the filter";
  }
  if (std::min({shape.batch, shape.out_channels, shape.in_height, shape.in_width}) == 0) {
    return "the input is empty";
  }
  if (std::max({shape.out_channels, shape.in_height, shape.in_width}) > kExtentLimit ||
      shape.batch > kIndexLimit / (shape.in_height + size) ||
      (shape.in_width + size) * shape.out_channels >= kIndexLimit) {
    return "the tensor has too many rows, or too long ones, for the depthwise kernels";
  }
  return nullptr;
}

DepthwiseConv plan_depthwise(const Problem& problem, const DeviceFacts& device) {
  DepthwiseConv conv{};
  conv.dtype = problem.dtype;
  conv.shape = narrow(problem.shape);
  conv.forward = choose_tiling({conv.shape, conv.filter(), device, /*backward=*/false});
  conv.backward = choose_tiling({conv.shape, conv.filter(), device, /*backward=*/true});
  return conv;
}

}  // namespace fcb
