// The launchers of BatchNorm's passes, and of the small kernels between them.
#pragma once

#include "common/stream.h"
#include "functors/params.h"
#include "sweep/params.h"

namespace fcb {

// In vectors, after each pixel of a tensor that is some channels of a wider one.
struct Gaps {
  uint32_t y = 0, residual = 0, output = 0, grad_output = 0, second_share = 0;
};

struct RunningUpdate {
  float momentum;
  bool cumulative;  // The momentum is 1 / num_batches_tracked.
  int64_t* num_batches_tracked;
  // Unless it is null, it gets norm.bn_bias, which users may change before backward.
  float* saved_bn_bias;
};

// bn_stats.cu: fills norm.statistics from `partials` and updates the running statistics.
// `total_count`, unless it is null, gets the number of a channel's values.
void launch_merge(const Stream& stream, const Moments* partials, int32_t count, int32_t channels,
                  const Normalization& norm, const RunningUpdate& update,
                  float* total_count = nullptr);

// bn_stats.cu: the same from y. `partials` is [sweep.partials()][channels], unless that is one.
void launch_statistics(const Stream& stream, const Sweep& sweep, const void* y, uint32_t gap,
                       Moments* partials, const Normalization& norm, const RunningUpdate& update);

// bn_stats.cu: only fills `partials`, even if there is one for each channel.
void launch_moments(const Stream& stream, const Sweep& sweep, const void* y, Moments* partials);

// The moments of every process. Each fills its own row and zeros the others, so that the sum of all
// their tables is complete, and exact.
struct MomentsTable {
  Moments* rows;  // [ranks][channels]
  int32_t rank, ranks;
};

// bn_stats.cu: merges `partials` into this process's table.
void launch_fill_table(const Stream& stream, const Moments* partials, int32_t count,
                       int32_t channels, const MomentsTable& table);

// bn_stats.cu: fills norm.statistics from the running statistics, and `saved_bn_bias` as above.
void launch_freeze(const Stream& stream, int32_t channels, const Normalization& norm,
                   float* saved_bn_bias);

struct Apply {
  Sweep sweep;
  Normalization norm;
  const void* y;
  const void* residual;
  bool residual_after_activation;
  SavedActivation saved;
  void* saved_data;
  void* output;     // May be y.
  Tensor1d slopes;  // PReLU's. They take the place of norm.slope.
  Gaps gaps;
};

// bn_apply.cu
void launch_apply(const Stream& stream, const Apply& apply);

struct Backward {
  Sweep sweep;
  Normalization norm;
  bool batch_statistics;
  float inverse_count;  // Of a channel's values.
  bool centered;        // `y` holds y - mean.
  bool rounds_y;        // Forward normalised a stored y, so backward rounds the one it recomputes.
  const void* y;
  const void* grad_output;
  // Unless it is null, the first pass adds it to grad_output, with a mask, or the second to grad_y.
  const void* second_share;
  const void* gates;  // For the depthwise kernel. planner/edges.h defines them, under Gating.
  SavedActivation saved;
  const void* saved_data;
  void* corrections;  // [channels] pairs of floats.
  void* partials;     // [partials][channels] pairs of sums.
  // Each of these is null unless it is wanted.
  void* grad_y;  // May be y.
  void* grad_residual;
  void* output;  // The second pass makes it again, for a layer with an activation and no residual.
  Tensor1d grad_bias, grad_bn_weight, grad_bn_bias;
  // PReLU's. Its sums are like `partials`, and there may be one slope for all channels.
  Tensor1d slopes, grad_slopes;
  void* slope_partials;
  Gaps gaps;
};

// bn_backward.cu: gathers the sums, and finishes them as launch_merge_sums does. It can write
// grad_residual too.
void launch_sums(const Stream& stream, const Backward& backward);

// bn_backward.cu: turns the sums into the corrections and the gradients of the small tensors.
void launch_merge_sums(const Stream& stream, const Backward& backward, int32_t partials);

// bn_backward.cu: divides the corrections by `*total_count`.
void launch_average_corrections(const Stream& stream, const Backward& backward,
                                const float* total_count);

// bn_backward.cu: writes grad_y and grad_residual. Batch statistics need the corrections.
void launch_gradient(const Stream& stream, const Backward& backward);

}  // namespace fcb
