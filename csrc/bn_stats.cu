// Batch statistics: gathering moments from y, merging partial ones, updating the running ones.
#include "common/launch.cuh"
#include "common/moments.cuh"
#include "common/normalization.cuh"
#include "common/partials.cuh"
#include "common/sweep.cuh"

namespace fcb {
namespace {

constexpr int kDepth = 2 * kRingDepth;

template <class T>
union MomentsShared {
  Ring<kDepth> ring;
  ReductionSpace<T, Moments> space;
};

// Each lane starts around its first value and moves to its mean every few steps.
template <class T, bool kGeneral>
__global__ void __launch_bounds__(Sweep::kThreads, 2 * Sweep::kBlocksPerSm)
    moments_kernel(const __grid_constant__ Sweep sweep, const void* y, Moments* partials) {
  constexpr int kRecenterSteps = 16;
  auto& shared = shared_as<MomentsShared<T>>();
  const Sweeper<T, kGeneral> sweeper(sweep);
  Moments moments[kLanes<T>] = {};
  bool all_started = false;
  int uncounted = 0;  // Values in each lane's sums that its count lacks.
  const auto add = [&](int lane, float value) {
    const float deviation = value - moments[lane].pivot;
    moments[lane].sum += deviation;
    moments[lane].squares = fmaf(deviation, deviation, moments[lane].squares);
  };
  const auto recenter = [&] {
#pragma unroll
    for (Moments& lane : moments) {
      lane.count += uncounted;
      lane = recentered(lane);
    }
    uncounted = 0;
  };

  const auto consume = [&](const Span<T>& span) {
    float values[kLanes<T>];
    shared.ring.read(span, values);
    if (all_started) {
      if (!span.whole()) {  // The pivot adds nothing to the sums.
#pragma unroll
        for (int lane = 0; lane < kLanes<T>; ++lane) {
          if (!span.has(lane)) values[lane] = moments[lane].pivot, moments[lane].count -= 1;
        }
      }
#pragma unroll
      for (int lane = 0; lane < kLanes<T>; ++lane) add(lane, values[lane]);
      if (++uncounted == kRecenterSteps) recenter();
      return;
    }
#pragma unroll
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      if (!span.has(lane)) continue;
      if (moments[lane].count == 0) moments[lane].pivot = values[lane];
      moments[lane].count += 1;
      add(lane, values[lane]);
    }
    all_started |= span.whole();
  };

  const auto fetch = [&](const Span<T>& span) { shared.ring.fetch(y, span); };
  auto walk = sweeper.template walk<kDepth, /*kBackwards=*/true>();
  walk.start(fetch);
  walk.finish(fetch, consume);
  recenter();
  sweeper.reduce(moments, MergeMoments{}, shared.space, partials);
}

// One block a channel.
__global__ void __launch_bounds__(kMergeThreads)
    merge_kernel(const Moments* partials, int count, const Normalization norm,
                 const RunningUpdate update) {
  const int channel = blockIdx.x;

  wait_for_previous_kernel();
  const float bias = load(norm.bias, channel);
  const float old_mean = load(norm.running_mean, channel);
  const float old_var = load(norm.running_var, channel);
  const Moments total = merge_partials(partials, count, MergeMoments{});
  if (threadIdx.x != 0) return;

  const float offset = total.sum / total.count;
  const float mean = total.pivot + offset;
  const float squares = max_or_nan(fmaf(-offset, total.sum, total.squares), 0);
  norm.statistics[channel] = {mean, reciprocal_deviation(squares / total.count, norm.eps)};

  const float momentum = update.cumulative ? 1.f / *update.num_batches_tracked : update.momentum;
  const auto blend = [&](float old, float now) {
    return fmaf(momentum, now, (1 - momentum) * old);
  };
  store(norm.running_mean, channel, blend(old_mean, mean + bias));
  store(norm.running_var, channel, blend(old_var, squares / (total.count - 1)));
  if (channel == 0 && update.num_batches_tracked && !update.cumulative) {
    ++*update.num_batches_tracked;
  }
}

// A cumulative average needs the new count in every block of the merge, so it is raised before.
__global__ void count_batch_kernel(int64_t* num_batches_tracked) {
  wait_for_previous_kernel();
  ++*num_batches_tracked;
}

__global__ void freeze_kernel(int channels, const Normalization norm) {
  wait_for_previous_kernel();
  const int channel = blockIdx.x * blockDim.x + threadIdx.x;
  if (channel < channels) norm.statistics[channel] = running_statistics(norm, channel);
}

}  // namespace

void launch_moments(const Queue& queue, const Sweep& sweep, const void* y, Moments* partials) {
  with_sweep_variant(sweep, false, [&](auto element, auto general) {
    using T = decltype(element);
    launch_sweep<moments_kernel<T, general()>>(queue, sweep, sizeof(MomentsShared<T>), sweep, y,
                                               partials);
  });
}

void launch_merge(const Queue& queue, const Moments* partials, int32_t count, int32_t channels,
                  const Normalization& norm, const RunningUpdate& update) {
  if (update.cumulative) launch<count_batch_kernel>(queue, 1, 1, 0, update.num_batches_tracked);
  launch<merge_kernel>(queue, channels, kMergeThreads, 0, partials, count, norm, update);
}

void launch_freeze(const Queue& queue, int32_t channels, const Normalization& norm) {
  constexpr int kThreads = 128;
  launch<freeze_kernel>(queue, ceil_div(channels, kThreads), kThreads, 0, channels, norm);
}

}  // namespace fcb
