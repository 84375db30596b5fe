// The dense convolution for Hopper: 16-bit, channels_last. conv/dense_loop.cuh has the picture.
#pragma once

#include "kernels.h"
#include "problem.h"

namespace fcb {

// What one TMA copy moves: 64 pixels, or filters, of 64 channels.
constexpr int kBoxSize = 64;
constexpr int kBoxBytes = kBoxSize * kBoxSize * 2;

// Rows that straddle cache lines take the L2 cache longer.
constexpr bool straddles(int channels) {
  return channels % kBoxSize != 0 && kBoxSize % channels != 0;
}

// Room for a kernel's barriers, in front of boxes that start on the swizzle's period.
constexpr int kBarrierBytes = 1024;

// A dense channels_last tensor as a convolution sees it: a row of taps for each output pixel.
struct Patches {
  struct Axis {
    int32_t size = 1, kernel = 1, stride = 1, padding = 0, dilation = 1;
  };

  int32_t batch, channels;
  Axis height, width;
  Divisor out_pixels, out_width;
  bool is_matrix = true;  // Each output pixel sees its own input pixel, and nothing else.

  FCB_HOST_DEVICE int32_t pixels() const { return batch * out_pixels.value; }
  FCB_HOST_DEVICE int32_t chunks() const { return ceil_div(pixels(), kBoxSize); }
  FCB_HOST_DEVICE int32_t groups() const { return ceil_div(channels, kBoxSize); }
  FCB_HOST_DEVICE int32_t taps() const { return height.kernel * width.kernel; }

  static Patches matrix(int32_t pixels, int32_t channels) { return {pixels, channels}; }
};

struct DenseTiling {
  static constexpr int kMaxChunks = 4;  // Of a tile; they fill 128 registers of a thread.
  static constexpr int kMaxStages = 8;
  static constexpr int kMaxBuffers = 8;

  int32_t tile_groups;  // Of 64 output channels: 2, or 1 where the warpgroups share out the pixels.
  int32_t bands;        // The grid's width. A block keeps to one tile's output channels.
  int32_t slices;       // The grid's height. A column's blocks take turns along the pixels.

  int32_t tiles;
  int32_t tile_chunks, longer_tiles;  // The first tiles have one chunk more.

  int32_t steps;  // Of a tile's product.
  int32_t stages, stage_bytes;
  bool keeps_weights;  // Each stage always gets the same weights, so they are loaded once.
  int32_t buffers;     // Of each warpgroup, for its output.

  int32_t partials() const { return slices * (2 / tile_groups); }
  int32_t shared_bytes() const {
    return kBarrierBytes + stages * stage_bytes + 2 * buffers * kBoxBytes;
  }
};

// The sum of one or two convolutions. Weights are [out_channels][taps][in_channels], and dense.
struct DenseConv {
  struct Term {
    Patches patches;
    const void* input;
    const void* weight;
  };

  DType dtype;
  int32_t out_channels;
  int32_t term_count;
  Term terms[2];
  DenseTiling tiling;
  void* output;
};

// Why the dense kernels cannot serve the convolution, or null if they may.
const char* dense_obstacle(const Problem& problem, const DeviceFacts& device);

// The problem's convolution, with no tiling yet.
DenseConv describe_dense(const Problem& problem);

enum class DenseEpilogue { kPlain, kWithAddend, kMeasuring };

Choice<DenseConv> plan_dense(DenseConv conv, DenseEpilogue epilogue, const DeviceFacts& device);

// A bit for each element, in the threads' own order: [chunk][group][thread of a warpgroup] words.
constexpr int kBoxMaskBytes = kBoxSize * kBoxSize / 8;

struct DenseResidual {
  const void* data = nullptr;
  bool after_activation = false;
};

// dense_conv.cu: output = activation(scale * batch_norm(y) + residual). Unless `mask` is null, it
// gets a bit wherever the activation, ReLU or ReLU6, has a slope of 1.
void launch_dense_eval(const Queue& queue, const DenseConv& conv, const Normalization& norm,
                       const DenseResidual& residual, void* mask);

// dense_conv.cu: writes y, and its moments unless `partials` is null.
void launch_dense_store(const Queue& queue, const DenseConv& conv, Moments* partials);

// dense_conv.cu: output = grad_output * activation'(scale * batch_norm(y)).
void launch_dense_derivative(const Queue& queue, const DenseConv& conv, const Normalization& norm,
                             const void* grad_output);

}  // namespace fcb
