// The launchers. Each enqueues its kernels and throws std::runtime_error if CUDA refuses one.
#pragma once

#include <cstdint>

#include "params.h"

namespace fcb {

struct Queue {
  void* stream;
  int32_t device;
  bool dependent_launch;  // A kernel may be scheduled while the one before it drains.
};

// cast.cu: rounds `count` values to a 16-bit type.
void launch_cast(const Queue& queue, const float* from, void* to, DType dtype, int64_t count);

// conv_eval.cu: output = activation(scale * batch_norm(y)). `follows_merge` says that the last
// launch was launch_merge, on this convolution's moments.
void launch_conv_eval(const Queue& queue, const ThinConv& conv, const Normalization& norm,
                      bool follows_merge);

// conv_eval.cu: output = y - mean, which loses nothing to a large mean when it is rounded.
void launch_conv_centered(const Queue& queue, const ThinConv& conv, Statistics* statistics);

// conv_store.cu: writes y unless conv.output is null, and its moments unless `partials` is.
void launch_conv_store(const Queue& queue, const ThinConv& conv, Moments* partials);

struct RunningUpdate {
  float momentum;
  bool cumulative;  // The momentum is 1 / num_batches_tracked.
  int64_t* num_batches_tracked;
};

// bn_stats.cu: fills norm.statistics from `partials` and updates the running statistics.
// `total_count`, unless it is null, gets the number of a channel's values.
void launch_merge(const Queue& queue, const Moments* partials, int32_t count, int32_t channels,
                  const Normalization& norm, const RunningUpdate& update,
                  float* total_count = nullptr);

// bn_stats.cu: the same from y. `partials` is [sweep.partials()][channels], unless that is one.
void launch_statistics(const Queue& queue, const Sweep& sweep, const void* y, Moments* partials,
                       const Normalization& norm, const RunningUpdate& update);

// bn_stats.cu: only fills `partials`, even if there is one for each channel.
void launch_moments(const Queue& queue, const Sweep& sweep, const void* y, Moments* partials);

// The moments of every process. Each fills its own row and zeros the others, so that the sum of all
// their tables is complete, and exact.
struct MomentsTable {
  Moments* rows;  // [ranks][channels]
  int32_t rank, ranks;
};

// bn_stats.cu: merges `partials` into this process's table.
void launch_fill_table(const Queue& queue, const Moments* partials, int32_t count, int32_t channels,
                       const MomentsTable& table);

// bn_stats.cu: fills norm.statistics from the running statistics.
void launch_freeze(const Queue& queue, int32_t channels, const Normalization& norm);

struct Apply {
  Sweep sweep;
  Normalization norm;
  const void* y;
  const void* residual;
  bool residual_after_activation;
  Trace trace;
  void* trace_data;
  void* output;  // May be y.
};

// bn_apply.cu
void launch_apply(const Queue& queue, const Apply& apply);

struct Backward {
  Sweep sweep;
  Normalization norm;
  bool batch_statistics;
  float inverse_count;  // Of a channel's values.
  bool centered;        // `y` holds y - mean.
  const void* y;
  const void* grad_output;
  Trace trace;
  const void* trace_data;
  // [channels] corrections, then [partials][channels] sums; each is a pair of floats.
  void* workspace;
  // Each of these is null unless it is wanted.
  void* grad_y;  // May be y.
  void* grad_residual;
  Vector grad_bias, grad_bn_weight, grad_bn_bias;
};

// bn_backward.cu: gathers the sums, and finishes them as launch_merge_sums does.
void launch_sums(const Queue& queue, const Backward& backward);

// bn_backward.cu: turns the sums into the corrections and the gradients of the small tensors.
void launch_merge_sums(const Queue& queue, const Backward& backward, int32_t partials);

// bn_backward.cu: divides the corrections by `*total_count`.
void launch_average_corrections(const Queue& queue, const Backward& backward,
                                const float* total_count);

// bn_backward.cu: writes grad_y and grad_residual. Batch statistics need the corrections.
void launch_gradient(const Queue& queue, const Backward& backward);

// The results of our own convolutions' backward.
struct ConvGradients {
  void* input;    // Dense and channels_last. Null unless it is wanted,
  Vector weight;  // and so is this one's data.
  Strides weight_strides;
  void* workspace;
};

}  // namespace fcb
