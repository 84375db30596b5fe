// Plain structs that the planner fills and the kernels read. No CUDA or torch header is needed.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define FCB_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define FCB_HOST_DEVICE inline
#endif

namespace fcb {

enum class DType : int32_t { kFloat32, kFloat16, kBFloat16 };

constexpr int element_bytes(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

enum class Activation : int32_t {
  kNone,
  kRelu,
  kRelu6,
  kLeakyRelu,
  kSilu,
  kHardswish,
  kGelu,
  kGeluTanh,
};

// What forward leaves for backward to find the activation's derivative with.
enum class Trace : int32_t {
  kNone,           // The activation's input follows from y alone.
  kMask,           // A bit per element: which linear piece of the activation it fell on.
  kPreActivation,  // The activation's input itself.
};

constexpr int kVectorBytes = 16;  // The widest access of one thread.
constexpr int kSectorBytes = 32;  // A write to part of a sector makes the L2 read the rest.

template <class T>
FCB_HOST_DEVICE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
FCB_HOST_DEVICE constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

// Division of numbers in [0, 2^31) by a run-time constant, as a multiplication and a shift.
struct Divisor {
  int32_t value = 1;
  uint32_t multiplier = 1;
  uint32_t shift = 0;

  Divisor() = default;
  explicit Divisor(int32_t divisor) : value(divisor) {
    while ((int64_t{1} << shift) < divisor) ++shift;
    multiplier = static_cast<uint32_t>((((uint64_t{1} << shift) - divisor) << 32) / divisor + 1);
  }

  FCB_HOST_DEVICE int32_t divide(int32_t dividend) const {
    const auto n = static_cast<uint32_t>(dividend);
    const auto high = static_cast<uint32_t>(static_cast<uint64_t>(n) * multiplier >> 32);
    return static_cast<int32_t>((high + n) >> shift);
  }
};

// A one-dimensional tensor of any float type. `data` is null where the user passed None.
struct Vector {
  void* data = nullptr;
  int64_t stride = 1;
  DType dtype = DType::kFloat32;
};

// Count, mean and variance of a set of values, kept as sums around a pivot near their mean.
struct alignas(16) Moments {
  float count;
  float pivot;
  float sum;      // of (value - pivot)
  float squares;  // of (value - pivot)^2
};

// What a channel is normalised with. Here and in every kernel, y excludes the convolution's bias.
struct alignas(8) Statistics {
  float mean;
  float rstd;
};

// Everything between y and the output, but for the residual.
struct Normalization {
  Statistics* statistics = nullptr;  // Null: derive them from the running statistics.
  Vector bias;
  Vector bn_weight;
  Vector bn_bias;
  Vector running_mean;
  Vector running_var;
  Vector sample_scale;
  float eps = 0;
  float scale = 1;
  Activation activation = Activation::kNone;
  float slope = 0;
};

// How the BatchNorm passes share out a dense tensor. common/sweep.cuh has the picture.
struct Sweep {
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerSm = 2;  // Three would spill registers in backward.

  DType dtype;
  bool by_plane;
  bool ragged;

  // The tensor,
  Divisor channels;
  Divisor inner;  // Consecutive elements of one channel: 1 in channels_last.
  int64_t sample_elements;
  uint64_t sample_reciprocal;  // floor((2^64 - 1) / sample_elements)
  uint32_t last_vector;
  int32_t last_lanes;

  // as a matrix,
  int32_t rows;
  int32_t row_channels;  // A multiple of `channels`.
  uint32_t row_vectors;
  int64_t last_row_elements;

  // cut into tiles,
  Divisor tiles;
  int32_t tile_channels;  // At most kThreads.
  Divisor width;          // In vectors.

  // each of which `slices` blocks walk.
  int32_t slices;
  int32_t busy_threads;
  int32_t steps;
  Divisor stride;           // slices * busy_threads,
  uint32_t stride_vectors;  // what that comes to in the tensor,
  uint32_t stride_columns;  // and in the tile's columns.

  // A block claims so much that no more than kBlocksPerSm fit, which is what `slices` counts on.
  // With more, a long grid ends in a thin wave, and a short one, placed while the last kernel
  // drains, crowds onto the multiprocessors that finish first.
  int32_t least_shared_bytes;

  int32_t blocks() const { return tiles.value * slices; }
  // Results that a channel has after a pass. If it is one, the pass finishes them itself.
  FCB_HOST_DEVICE int32_t partials() const { return slices * (row_channels / channels.value); }
};

struct Strides {
  int64_t outer, channel, row, column;
};

template <class Size>
struct BasicConvShape {
  Size batch, in_channels, in_height, in_width;
  Size out_channels, out_height, out_width;
  Size kernel_height, kernel_width;
  Size stride_height, stride_width;
  Size padding_height, padding_width;
  Strides input, weight;

  FCB_HOST_DEVICE Size out_pixels() const { return out_height * out_width; }
};

using ConvShape = BasicConvShape<int64_t>;
using ThinShape = BasicConvShape<int32_t>;

// How the thin-input convolution is laid out in shared memory. conv/thin_loop.cuh has the picture.
struct ThinTiling {
  static constexpr int kMaxChannels = 16;
  static constexpr int kMaxKernel = 7;
  static constexpr int kSlots = 8;  // 16-bit values in a cell.
  static constexpr int kMaxGroups = kMaxChannels / kSlots;
  static constexpr int kMaxTaps = kMaxGroups * kMaxKernel * kMaxKernel;
  static constexpr int kMaxSteps = kMaxTaps + kMaxTaps / 2;
  static constexpr int kTileChannels = 64;  // The M of one wgmma,
  static constexpr int kChunk = 128;        // and its N.
  static constexpr int kWarpgroupThreads = 128;
  static constexpr int kMaxWarpgroups = 4;
  static constexpr int kHeaderBytes = 1792;
  static constexpr int kMapCells = 9;  // For each chunk of the position map.

  struct alignas(4) Tap {
    uint8_t group, row, column, plane;
  };

  // One 64 x 128 x 16 product. Each word holds, in cells, where the operand's first 8 slots start
  // (low half) and how much further the other 8 do (high half): the low word of a wgmma descriptor.
  struct alignas(8) Step {
    uint32_t weights, input;
  };

  // Consecutive taps of one filter row, whose input is evenly spaced. The weight gradient keeps
  // 16 sums a thread for each.
  static constexpr int kRunTaps = 4;
  static constexpr int kMaxRuns = 7;
  struct TapRun {
    int32_t first_tap, taps;
    uint32_t input, spacing;  // In cells.
  };

  int32_t blocks, channel_tiles;  // The grid.
  int32_t warpgroups;
  int32_t worker_rows, longer_workers;  // All strips' rows, divided by a grid row's warpgroups.
  int32_t tile_channels;
  int32_t thread_channels;  // 2, or 1 where tile_channels is at most 32.

  Divisor strips;
  Divisor height;  // Of the output.
  int32_t strip_width;
  int32_t tile_rows;
  Divisor pitch;        // Cells in a row of a plane; even.
  int32_t chunk_pitch;  // Cells from one chunk to the next.

  int32_t plane_count;
  Tap planes[kMaxGroups * 4];  // The first tap that reads each.
  int32_t halo_rows;
  int32_t plane_cells;
  int32_t pixel_shift;  // log2 of the slots that a pixel takes.
  uint32_t slot_mask[kMaxGroups];
  int64_t slot_bytes[kSlots];  // In the input, from slot 0.

  int32_t map_chunks;  // Chunks of a tile whose output pixels lie differently.
  int32_t tap_cells;   // Of the weights of one tap.
  int32_t weight_cells;
  int32_t part_cells;  // Of one 16-bit part of the input tile.
  int32_t tile_cells;
  int32_t staging_cells;
  int32_t staging_pitch;  // In output elements.

  int32_t tap_count, step_count;
  Tap taps[kMaxTaps];
  Step steps[kMaxSteps];

  // In backward only.
  int32_t gradient_rows;  // tile_rows of the second pass.
  int32_t run_count;
  TapRun runs[kMaxRuns];

  int32_t partials() const { return blocks * warpgroups; }
  int32_t shared_bytes() const {
    // compute-sanitizer takes wgmma's right operand for one block of two chunks' cells. What
    // follows the last tile has to be that large.
    const int32_t tail = map_chunks * kMapCells + (staging_cells < kChunk ? kChunk : 0);
    return kHeaderBytes +
           kVectorBytes * (weight_cells + warpgroups * (tile_cells + staging_cells) + tail);
  }
};

// What becomes of a convolved chunk.
enum class ThinPass : int32_t {
  kMoments,  // Forward measures it,
  kPixels,   // writes it in channels_last,
  kPlanes,   // in NCHW,
  kBursts,   // or in NCHW and aligned bursts.
  kSums,     // Backward's first pass,
  kWeightGradient,
};

// Bursts cost registers and instructions, and pay where memory sets the pace.
FCB_HOST_DEVICE constexpr ThinPass forward_pass(bool writes, bool channels_last, bool wgmma,
                                                int element_bytes) {
  if (!writes) return ThinPass::kMoments;
  if (channels_last) return ThinPass::kPixels;
  return wgmma && element_bytes == 4 ? ThinPass::kBursts : ThinPass::kPlanes;
}

// As many as the registers allow: 128 a thread with four, 168 with three, 255 with two.
FCB_HOST_DEVICE constexpr int most_warpgroups(ThinPass pass, bool wgmma) {
  if (pass == ThinPass::kWeightGradient) return 2;
  return wgmma && pass <= ThinPass::kPlanes ? ThinTiling::kMaxWarpgroups : 3;
}

// Cells, one above the other, that a thread loads at once. Fewer warpgroups hide fewer waits.
FCB_HOST_DEVICE constexpr int rows_in_flight(ThinPass pass) {
  return pass == ThinPass::kWeightGradient ? 8 : pass == ThinPass::kSums ? 6 : 4;
}

struct ThinConv {
  DType dtype;
  bool wgmma;
  bool channels_last;  // Of the output.
  ThinShape shape;
  ThinTiling tiling;
  const void* input;
  const void* weight;
  void* output;
};

}  // namespace fcb
