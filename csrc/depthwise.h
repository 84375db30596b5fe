// Depthwise 3x3 and 5x5 convolutions on 16-bit channels_last tensors: their plan and launchers.
#pragma once

#include "kernels.h"
#include "problem.h"

namespace fcb {

// How one kernel shares out the tensors. conv/depthwise_tile.cuh has the layout.
struct DepthwiseTiling {
  static constexpr int kRun = 7;  // The widths of ImageNet's feature maps are multiples of it.
  static constexpr int kCopiedRun = 8;      // Output columns that a run's threads can copy.
  static constexpr int kCellChannels = 16;  // One sector.
  static constexpr int kCellPairs = kCellChannels / 2;
  static constexpr int kLineBytes = 128;  // Of the caches, and of all banks of shared memory.

  // The ring of grad_y, which is float32.
  static constexpr int kFloatCellBytes = kCellChannels * sizeof(float);
  static constexpr int kMarginCells = 4;  // At either end, for windows that reach past it.

  int32_t slices, strips, workers;  // The grid.
  int32_t cells, runs;              // The block: cells of a slice, runs of a strip.
  int32_t strip_width;              // Of the output in forward, of the input in backward.
  int32_t sample_steps;
  int32_t worker_steps, longer_workers;  // All samples' steps, divided by the workers.

  // In shared memory.
  int32_t in_row_bytes, out_row_bytes;
  int32_t stages;  // Of the ring of copies: 2 or 3.
  int32_t stage_bytes;
  int32_t shared_bytes;

  FCB_HOST_DEVICE int32_t threads() const { return kCellPairs * cells * runs; }
  FCB_HOST_DEVICE int32_t pixel_bytes() const { return cells * kSectorBytes; }
  FCB_HOST_DEVICE int32_t partials() const { return strips * workers; }

  // A row of grad_y is [cell][column]. Its pitch is odd, since two cells fill the banks.
  FCB_HOST_DEVICE int32_t gradient_pitch() const { return kRun * runs | 1; }
  FCB_HOST_DEVICE int32_t gradient_row_bytes() const {
    return cells * gradient_pitch() * kFloatCellBytes;
  }
};

// What follows from the filter's size and stride, for the planner and the kernels alike.
struct DepthwiseFilter {
  int32_t size, stride;

  FCB_HOST_DEVICE constexpr int taps() const { return size * size; }

  // Further output rows that an input row reaches, beyond the first.
  FCB_HOST_DEVICE constexpr int halo() const { return (size - 1) / stride; }

  // Input columns under so many output columns.
  FCB_HOST_DEVICE constexpr int span(int columns) const { return (columns - 1) * stride + size; }

  // Steps of a sample that forward takes before the one that completes its first row.
  FCB_HOST_DEVICE constexpr int lead(int padding) const { return (size - 1 - padding) / stride; }

  // In backward a run starts on a column of the padded input that is `phase` past a multiple of the
  // stride. The usual padding puts column 0 there; another may leave `indent` columns unused.
  FCB_HOST_DEVICE constexpr int phase() const { return size / 2 % stride; }
  FCB_HOST_DEVICE constexpr int indent(int padding) const { return (padding + phase()) % stride; }

  // Further output columns that a run of input columns reaches, beyond kRun.
  FCB_HOST_DEVICE constexpr int overhang() const { return (stride + size - 2 - phase()) / stride; }

  // Threads that a multiprocessor has registers for.
  FCB_HOST_DEVICE constexpr int forward_threads() const { return size == 3 ? 512 : 384; }
  FCB_HOST_DEVICE constexpr int backward_threads() const { return size == 3 ? 384 : 256; }
};

using DepthwiseShape = BasicConvShape<int32_t>;

struct DepthwiseConv {
  DType dtype;
  DepthwiseShape shape;  // Its weight strides may change between launches.
  DepthwiseTiling forward, backward;
  const void* input;
  const void* weight;
  void* output;

  DepthwiseFilter filter() const { return {shape.kernel_height, shape.stride_height}; }
  int32_t partials() const { return forward.partials(); }

  // For ConvGradients::workspace, which must be aligned to 16 bytes.
  int64_t backward_workspace_bytes() const {
    return int64_t{backward.partials()} * filter().taps() * shape.out_channels * sizeof(float);
  }
};

// Why the depthwise kernels cannot serve the convolution, or null if they may. They also need every
// tensor but the weight to be dense, channels_last and aligned to 16 bytes.
const char* depthwise_obstacle(const Problem& problem);

DepthwiseConv plan_depthwise(const Problem& problem, const DeviceFacts& device);

// depthwise_forward.cu: output = activation(scale * batch_norm(y)).
void launch_depthwise_eval(const Queue& queue, const DepthwiseConv& conv,
                           const Normalization& norm);

// depthwise_forward.cu: writes y, and unless `partials` is null, its moments as
// [conv.partials()][channels].
void launch_depthwise_store(const Queue& queue, const DepthwiseConv& conv, Moments* partials);

// depthwise_backward.cu: with batch statistics, it needs the corrections that launch_sums leaves.
void launch_depthwise_backward(const Queue& queue, const DepthwiseConv& conv,
                               const Backward& backward, const ConvGradients& gradients);

}  // namespace fcb
