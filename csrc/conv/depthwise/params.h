// Depthwise 3x3 and 5x5 convolutions on 16-bit channels_last tensors: parameters and launchers.
#pragma once

#include "conv/params.h"
#include "sweep/passes.h"

namespace fcb {

// How one kernel shares out the tensors. conv/depthwise/tile.cuh has the layout.
struct DepthwiseTiling {
  static constexpr int kRun = 7;  // The widths of ImageNet's feature maps are multiples of it.
  static constexpr int kCopiedRun = 8;        // Output columns that a run's threads can copy.
  static constexpr int kSectorChannels = 16;  // 16-bit values in kSectorBytes.
  static constexpr int kSectorPairs = kSectorChannels / 2;
  static constexpr int kLineBytes = 128;  // Of the caches, and of all banks of shared memory.

  // The ring of grad_y, in which a sector's channels stand as float32.
  static constexpr int kFloatSectorBytes = kSectorChannels * sizeof(float);
  static constexpr int kMarginSectors = 4;  // At either end, for windows that reach past it.

  int32_t channel_tiles, strips, workers;  // The grid.
  int32_t sectors, runs;                   // The block: sectors of a pixel, runs of a strip.
  int32_t strip_width;                     // Of the output in fprop, of the input in backward.
  int32_t sample_steps;
  int32_t worker_steps, longer_workers;  // All samples' steps, divided by the workers.

  // In shared memory.
  int32_t in_row_bytes, out_row_bytes;
  int32_t stages;  // Of the ring of copies: 2 or 3.
  int32_t stage_bytes;
  int32_t pending_offset;
  int32_t shared_bytes;

  FCB_HOST_DEVICE int32_t threads() const { return kSectorPairs * sectors * runs; }
  FCB_HOST_DEVICE int32_t pixel_bytes() const { return sectors * kSectorBytes; }
  FCB_HOST_DEVICE int32_t partials() const { return strips * workers; }

  // A row of grad_y is [sector][column]. Its pitch is odd, since two sectors fill the banks.
  FCB_HOST_DEVICE int32_t gradient_pitch() const { return kRun * runs | 1; }
  FCB_HOST_DEVICE int32_t gradient_row_bytes() const {
    return sectors * gradient_pitch() * kFloatSectorBytes;
  }
};

// What a kernel finds in the input's place.
enum class DepthwiseInput { kWritten, kPending, kNarrow };

// What follows from the filter's size and stride, for the planner and the kernels alike.
struct DepthwiseFilter {
  int32_t size, stride;

  FCB_HOST_DEVICE constexpr int taps() const { return size * size; }

  // Further output rows that an input row reaches, beyond the first.
  FCB_HOST_DEVICE constexpr int halo() const { return (size - 1) / stride; }

  // Input columns under so many output columns.
  FCB_HOST_DEVICE constexpr int span(int columns) const { return (columns - 1) * stride + size; }

  // Steps of a sample that fprop takes before the one that completes its first row.
  FCB_HOST_DEVICE constexpr int lead(int padding) const { return (size - 1 - padding) / stride; }

  // In backward a run starts on a column of the padded input that is `parity` past a multiple of
  // the stride. The usual padding puts column 0 there; another may leave `indent` columns unused.
  FCB_HOST_DEVICE constexpr int parity() const { return size / 2 % stride; }
  FCB_HOST_DEVICE constexpr int indent(int padding) const { return (padding + parity()) % stride; }

  // Further output columns that a run of input columns reaches, beyond kRun.
  FCB_HOST_DEVICE constexpr int overhang() const { return (stride + size - 2 - parity()) / stride; }

  // Threads that a multiprocessor has registers for.
  FCB_HOST_DEVICE constexpr int fprop_threads(DepthwiseInput input) const {
    return size == 3 ? 512 : input == DepthwiseInput::kWritten ? 384 : 256;
  }
  FCB_HOST_DEVICE constexpr int backward_threads() const { return size == 3 ? 384 : 256; }
};

// Of a 1x1 layer that fprop computes too. conv/depthwise/pointwise.cuh multiplies by them.
struct PointwiseFilters {
  static constexpr int kTilePixels = 16;

  Divisor vectors;  // Of a pixel of the layer's input.
  int32_t pitch;    // The bytes of such a pixel, or of a filter, in shared memory.
  int32_t weights_offset, affines_offset;

  const void* weight;
  Normalization norm;
};

// The layer that makes the input. conv/depthwise/expansion.cuh has the layout.
struct DepthwiseExpansion {
  PointwiseFilters filters;
  Divisor sectors;
  int32_t parts;                          // So many warps share a sector's pixels.
  int32_t pitch, row_bytes, rows_offset;  // Of its output, in shared memory.
};

// The layer that reads the output, with no smooth activation. conv/depthwise/projection.cuh has the
// layout.
struct DepthwiseProjection {
  PointwiseFilters filters;
  int32_t out_channels;
  Divisor sectors;                 // Of those.
  int32_t row_bytes, rows_offset;  // Of its input, in shared memory.

  const void* residual;
  bool adds_last;  // The residual comes after the activation.
  void* output;
};

// conv/depthwise/prologue.cuh. It needs backward to follow.
struct DepthwisePending {
  static constexpr int kThreadBytes = 48;  // In shared memory.

  // The input's place has the y that `norm` finishes, or else the input of its activation. Backward
  // then takes the input's gradient behind the activation.
  bool normalizes;
  Normalization norm;
  void*
      partials;  // Unless it is null, backward gathers [backward.partials()][channels] sums for y.
};

struct DepthwiseConv {
  DType dtype;
  ConvShape32 shape;                // The planner sets its weight strides to a dense weight's.
  DepthwiseTiling fprop, backward;  // Backward is dgrad and wgrad in one kernel.
  const void* input;
  const void* weight;
  void* output;
  DepthwiseInput kind;
  DepthwisePending pending;
  DepthwiseExpansion expansion;  // With one, `input` is that layer's.

  DepthwiseFilter filter() const { return {shape.kernel_height, shape.stride_height}; }
  int32_t partials() const { return fprop.partials(); }

  // For ConvGradients::workspace, which must be aligned to 16 bytes.
  int64_t backward_workspace_bytes() const {
    return int64_t{backward.partials()} * filter().taps() * shape.out_channels * sizeof(float);
  }
};

// conv_eval.cu: output = activation(scale * batch_norm(y)).
void launch_depthwise_eval(const Stream& stream, const DepthwiseConv& conv,
                           const Normalization& norm);

// conv_eval.cu: the same for a 3x3 filter on a written input, but only the projection is written.
void launch_depthwise_projecting(const Stream& stream, const DepthwiseConv& conv,
                                 const Normalization& norm, const DepthwiseProjection& projection);

// conv_store.cu: writes y, and unless `partials` is null, its moments as
// [conv.partials()][channels].
void launch_depthwise_store(const Stream& stream, const DepthwiseConv& conv, Moments* partials);

// conv_dgrad.cu: with batch statistics, it needs the corrections that launch_sums leaves.
// `of_input` is none, or the ReLU or ReLU6 that made the input, whose mask the gradient then gets.
void launch_depthwise_dgrad_wgrad(const Stream& stream, const DepthwiseConv& conv,
                                  const Backward& backward, const ConvGradients& gradients,
                                  Activation of_input);

}  // namespace fcb
