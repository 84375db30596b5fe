// BatchNorm's backward in two passes, with the activation's derivative inside both. With
//
//   d = y - mean      g = grad_output * activation'(z)      h = g * sample_scale
//
// the first pass gathers sum(h) and sum(h d), a small kernel turns them into the parameters'
// gradients and two corrections a channel, and the second pass writes
//
//   grad_residual = g      grad_y = gain h - correction.x - correction.y d
//
// The first pass may write g instead, which the second then takes for grad_output. For PReLU it
// also gathers the slopes' gradient, the sum of grad_output * z where z is not positive.
#include "common/launch.cuh"
#include "functors/activation.cuh"
#include "functors/normalize.cuh"
#include "sweep/loop.cuh"
#include "sweep/partials.cuh"

namespace fcb {
namespace {

struct BackwardPass : Backward {
  bool corrects;  // The corrections are ready, and apply.
};

__device__ float2* corrections_of(const Backward& params) {
  return static_cast<float2*>(params.corrections);
}
__device__ float2* partials_of(const Backward& params) {
  return static_cast<float2*>(params.partials);
}

// Turns a channel's sums into its corrections and gradients. What it loads can arrive meanwhile.
struct SumsFinisher {
  const Backward& params;
  const int channel;
  const float rstd, gain;

  __device__ SumsFinisher(const Backward& params, int channel)
      : params(params),
        channel(channel),
        rstd(params.norm.statistics ? params.norm.statistics[channel].rstd : 1),
        gain(channel_affine(params.norm, channel).gain) {}

  __device__ void finish(float2 sums) const {
    store(params.grad_bn_bias, channel, params.norm.scale * sums.x);
    store(params.grad_bn_weight, channel, params.norm.scale * (rstd * sums.y));
    // The batch's mean takes the convolution's bias out again.
    store(params.grad_bias, channel, params.batch_statistics ? 0 : gain * sums.x);
    corrections_of(params)[channel] = {gain * (sums.x * params.inverse_count),
                                       gain * (rstd * (rstd * sums.y * params.inverse_count))};
  }
};

// Only as much of the last member is allocated as the pass needs.
struct SharedInputs {
  ChannelTable means, gains, shifts, offsets, projections, slopes;
  Ring y, grad_output;
  union {
    struct {
      uint32_t words[kRingDepth][Sweep::kThreads];
      Ring second_share;
    } masked;
    Ring pre_activation;
  };
};

int shared_bytes(const Backward& backward) {
  const bool has_third_ring =
      backward.saved == SavedActivation::kPreActivation || backward.second_share;
  return sizeof(SharedInputs) - (has_third_ring ? 0 : sizeof(Ring));
}

// A launch fetches its kernel's code anew, which shows on small tensors. So the most common layers
// have a lean variant of each pass: it knows few activations, no gaps, and no extra tensors.
bool is_common(Activation activation) {
  return activation <= Activation::kRelu6 || activation == Activation::kSilu ||
         activation == Activation::kHardswish;
}

template <bool kIsCommon, class Function>
__device__ __forceinline__ void with_own_activation(const Normalization& norm, Function function) {
  if constexpr (!kIsCommon) {
    with_activation(norm, function);
  } else if (norm.activation <= Activation::kRelu) {
    norm.activation == Activation::kRelu ? function(Relu{}) : function(Identity{});
  } else if (norm.activation == Activation::kRelu6) {
    function(Relu6{});
  } else {
    norm.activation == Activation::kSilu ? function(Silu{}) : function(Hardswish{});
  }
}

// What both passes share: the walk, and turning its loads into d and g.
template <class T, bool kGeneral, bool kSloped, bool kLean, bool kIsFirst>
struct GradientReader {
  static constexpr int kWidth = kLanes<T>;
  const BackwardPass& params;
  const Sweeper<T, kGeneral>& sweeper;
  SharedInputs& shared;
  float mean[kWidth], gain[kWidth], shift[kWidth];
  float slope[kWidth], slope_sums[kWidth] = {};  // With kSloped.

  // Calls `set_up()` once the tables are filled, then `use(span, d, g)` for each step. Each
  // activation has a loop of its own.
  template <class SetUp, class Use>
  __device__ __forceinline__ void run(SetUp set_up, Use use) {
    auto walk = sweeper.walk();
    walk.start([&](const Span<T>& span) { fetch(span, params.saved); });
    fill_tables();
    set_up();
    const auto loop = [&](SavedActivation saved, auto activation_backward) {
      walk.finish(
          [&](const Span<T>& span) { fetch(span, saved); },
          [&](const Span<T>& span) {
            float d[kWidth], g[kWidth];
            shared.y.read(span, d);
            shared.grad_output.read(span, g);
#pragma unroll
            for (int i = 0; i < kWidth; ++i) d[i] -= mean[i];
            activation_backward(span, d, g);
            if (kIsFirst && (!kLean || saved == SavedActivation::kMask) && params.grad_residual)
              store_rounded(span, g);
            use(span, d, g);
          });
    };
    if constexpr (kSloped) {
      loop(params.saved, [&](auto& span, auto& d, auto& g) { apply_slopes(span, d, g); });
    } else if ((kIsFirst || !kLean) && params.saved == SavedActivation::kMask) {
      with_masking_activation(params.norm, [&](auto activation) {
        loop(SavedActivation::kMask, [&](auto& span, auto&, auto& g) {
          if (kIsFirst && params.second_share) add_second_share(span, g);
          apply_mask(activation, span, g);
        });
      });
    } else {
      const SavedActivation saved = kGeneral ? params.saved : SavedActivation::kNone;
      with_own_activation<kLean>(params.norm, [&](auto activation) {
        loop(saved,
             [&](auto& span, auto& d, auto& g) { apply_derivative(activation, span, d, g); });
      });
    }
  }

  __device__ void scale_by_sample(const Span<T>& span, float (&values)[kWidth]) const {
    const Tensor1d& scales = params.norm.sample_scale;
    if (kGeneral && scales.data) sweeper.scale_by_sample(scales, span, values);
  }

  __device__ __forceinline__ void fetch(const Span<T>& span, SavedActivation saved) const {
    const Gaps gaps = kLean ? Gaps{} : params.gaps;
    if (params.y) shared.y.fetch(params.y, span, gaps.y);
    shared.grad_output.fetch(params.grad_output, span, gaps.grad_output);
    if ((kIsFirst ? saved == SavedActivation::kMask : !kLean) && params.second_share) {
      shared.masked.second_share.fetch(params.second_share, span, gaps.second_share);
    }
    if (saved == SavedActivation::kMask) {
      const auto* words = static_cast<const uint32_t*>(params.saved_data);
      copy_word_async(&shared.masked.words[span.slot][threadIdx.x],
                      words + sweeper.mask_index(span.step) / 4);
    } else if (kGeneral && saved == SavedActivation::kPreActivation) {
      shared.pre_activation.fetch(params.saved_data, span);
    }
  }

  __device__ __forceinline__ void fill_tables() {
    if (sweeper.keeps_channel()) {
      const int channel = sweeper.kept_channel();
      const float2 correction = params.corrects ? corrections_of(params)[channel] : float2{};
      const Affine affine = channel_affine(params.norm, channel);
      shared.means[threadIdx.x] = params.centered ? 0 : affine.mean;
      shared.gains[threadIdx.x] = affine.gain;
      shared.shifts[threadIdx.x] = affine.shift;
      shared.offsets[threadIdx.x] = correction.x;
      shared.projections[threadIdx.x] = correction.y;
      if (kSloped) shared.slopes[threadIdx.x] = load(params.slopes, channel);
    }
    __syncthreads();
    sweeper.for_each_lane([&](int lane, int channel, int) {
      mean[lane] = shared.means[channel];
      gain[lane] = shared.gains[channel];
      shift[lane] = shared.shifts[channel];
      if (kSloped) slope[lane] = shared.slopes[channel];
    });
  }

  __device__ __forceinline__ void add_second_share(const Span<T>& span, float (&g)[kWidth]) const {
    float share[kWidth];
    shared.masked.second_share.read(span, share);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) g[i] += share[i];
  }

  // The sums must be those of the values that the second pass reads.
  __device__ __forceinline__ void store_rounded(const Span<T>& span, float (&g)[kWidth]) const {
    span.store(params.grad_residual, g);
    unpack<T>(pack<T>(g), g);
  }

  template <class Masking>
  __device__ __forceinline__ void apply_mask(Masking activation, const Span<T>& span,
                                             float (&g)[kWidth]) const {
    const uint32_t bits = shared.masked.words[span.slot][threadIdx.x] >> (threadIdx.x % 4 * 8);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) g[i] = bits & 1u << i ? g[i] : activation.blocked(g[i]);
  }

  __device__ __forceinline__ void find_pre_activation(const Span<T>& span, const float (&d)[kWidth],
                                                      float (&z)[kWidth]) const {
    if (kGeneral && params.saved == SavedActivation::kPreActivation) {
      return shared.pre_activation.read(span, z);
    }
#pragma unroll
    for (int i = 0; i < kWidth; ++i) z[i] = fmaf(d[i], gain[i], shift[i]);
    scale_by_sample(span, z);
  }

  __device__ __forceinline__ void apply_slopes(const Span<T>& span, const float (&d)[kWidth],
                                               float (&g)[kWidth]) {
    float z[kWidth];
    find_pre_activation(span, d, z);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const LeakyRelu activation{slope[i]};
      if (kIsFirst && span.has(i) && !activation.passes(z[i])) slope_sums[i] += g[i] * z[i];
      g[i] = activation.gradient(z[i], g[i]);
    }
  }

  template <class Function>
  __device__ __forceinline__ void apply_derivative(Function activation, const Span<T>& span,
                                                   const float (&d)[kWidth],
                                                   float (&g)[kWidth]) const {
    if constexpr (!std::is_same_v<Function, Identity>) {
      float z[kWidth];
      find_pre_activation(span, d, z);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) g[i] = activation.gradient(z[i], g[i]);
      if (!kIsFirst && params.output) {
#pragma unroll
        for (int i = 0; i < kWidth; ++i) z[i] = activation.value(z[i]);
        span.store(params.output, z);
      }
    }
  }
};

template <class T, bool kGeneral, bool kSloped, bool kLean>
__global__ void __launch_bounds__(Sweep::kThreads, Sweep::kBlocksPerSm)
    sums_kernel(const __grid_constant__ BackwardPass params) {
  constexpr int kWidth = kLanes<T>;
  const Sweeper<T, kGeneral> sweeper(params.sweep);
  GradientReader<T, kGeneral, kSloped, kLean, /*kIsFirst=*/true> reader{params, sweeper,
                                                                        shared_as<SharedInputs>()};
  float2 sums[kWidth] = {};

  const auto add = [&](const Span<T>& span, float (&d)[kWidth], float (&h)[kWidth]) {
    reader.scale_by_sample(span, h);
    if (!span.whole()) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        if (!span.has(i)) d[i] = h[i] = 0;
      }
    }
#pragma unroll
    for (int i = 0; i < kWidth; ++i) sums[i] = {sums[i].x + h[i], fmaf(h[i], d[i], sums[i].y)};
  };

  reader.run([] {}, add);
  sweeper.reduce(sums, Add{}, shared_as<ReductionSpace<T, float2>>(),
                 [&](int64_t index, float2 total) {
                   if (params.sweep.partials() > 1) {
                     partials_of(params)[index] = total;
                   } else {
                     SumsFinisher(params, index).finish(total);
                   }
                 });
  if (!kSloped || !params.grad_slopes.data) return;
  sweeper.reduce(reader.slope_sums, Add{}, shared_as<ReductionSpace<T, float>>(),
                 [&](int64_t index, float total) {
                   static_cast<float*>(params.slope_partials)[index] = total;
                 });
}

// One block a slope.
__global__ void __launch_bounds__(kMergeThreads)
    merge_slopes_kernel(const float* partials, int count, const Tensor1d grad_slopes) {
  wait_for_previous_kernel();
  const float total = merge_partials(partials, count, Add{});
  if (threadIdx.x == 0) store(grad_slopes, blockIdx.x, total);
}

// One block a channel.
__global__ void __launch_bounds__(kMergeThreads)
    merge_sums_kernel(const __grid_constant__ Backward params, int partials) {
  wait_for_previous_kernel();
  const SumsFinisher finisher(params, blockIdx.x);
  const float2 sums = merge_partials(partials_of(params), partials, Add{});
  if (threadIdx.x == 0) finisher.finish(sums);
}

__global__ void average_corrections_kernel(float* corrections, int size, const float* total_count) {
  wait_for_previous_kernel();
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < size) corrections[index] /= *total_count;
}

template <class T, bool kGeneral, bool kSloped, bool kLean>
__global__ void __launch_bounds__(Sweep::kThreads, Sweep::kBlocksPerSm)
    gradient_kernel(const __grid_constant__ BackwardPass params) {
  constexpr int kWidth = kLanes<T>;
  SharedInputs& shared = shared_as<SharedInputs>();
  const Sweeper<T, kGeneral> sweeper(params.sweep);
  GradientReader<T, kGeneral, kSloped, kLean, /*kIsFirst=*/false> reader{params, sweeper, shared};
  float offset[kWidth], projection[kWidth];

  const auto set_up = [&] {
    sweeper.for_each_lane([&](int lane, int channel, int) {
      offset[lane] = shared.offsets[channel], projection[lane] = shared.projections[channel];
    });
  };

  const auto write = [&](const Span<T>& span, float (&d)[kWidth], float (&gradient)[kWidth]) {
    if (!kLean && params.grad_residual) span.store(params.grad_residual, gradient);
    if (!kLean && !params.grad_y) return;
    reader.scale_by_sample(span, gradient);
    if (params.corrects) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        gradient[i] = gradient_of_y(reader.gain[i], gradient[i], {offset[i], projection[i]}, d[i]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) gradient[i] *= reader.gain[i];
    }
    if (!kLean && params.second_share) reader.add_second_share(span, gradient);
    span.store(params.grad_y, gradient);
  };

  reader.run(set_up, write);
}

// Calls `function(T{}, kGeneral, kSloped, kLean)`, the last three as std::bool_constant.
template <class Function>
void with_variant(const Backward& backward, bool has_extras, Function function) {
  const Normalization& norm = backward.norm;
  const Gaps& gaps = backward.gaps;
  const bool is_general =
      norm.sample_scale.data || backward.saved == SavedActivation::kPreActivation;
  const bool is_lean =
      !has_extras && is_common(norm.activation) && !(gaps.y | gaps.grad_output | gaps.second_share);
  with_sweep_variant(backward.sweep, is_general, backward.slopes,
                     [&](auto element, auto general, auto sloped) {
                       if constexpr (!general()) {
                         if (is_lean) return function(element, general, sloped, std::true_type{});
                       }
                       function(element, general, sloped, std::false_type{});
                     });
}

}  // namespace

void launch_sums(const Stream& stream, const Backward& backward) {
  const bool has_extras = backward.grad_residual && backward.saved != SavedActivation::kMask;
  with_variant(backward, has_extras, [&](auto element, auto general, auto sloped, auto lean) {
    launch_sweep<sums_kernel<decltype(element), general(), sloped(), lean()>>(
        stream, backward.sweep, shared_bytes(backward), BackwardPass{backward, false});
  });
  const int partials = backward.sweep.partials(), channels = backward.sweep.channels.value;
  if (partials > 1) launch_merge_sums(stream, backward, partials);
  if (!backward.grad_slopes.data) return;
  const bool is_shared = backward.grad_slopes.size == 1;
  launch<merge_slopes_kernel>(stream, is_shared ? 1 : channels, kMergeThreads, 0,
                              static_cast<const float*>(backward.slope_partials),
                              is_shared ? partials * channels : partials, backward.grad_slopes);
}

void launch_merge_sums(const Stream& stream, const Backward& backward, int32_t partials) {
  launch<merge_sums_kernel>(stream, backward.sweep.channels.value, kMergeThreads, 0, backward,
                            partials);
}

void launch_average_corrections(const Stream& stream, const Backward& backward,
                                const float* total_count) {
  constexpr int kThreads = 128;
  const int size = 2 * backward.sweep.channels.value;
  launch<average_corrections_kernel>(stream, ceil_div(size, kThreads), kThreads, 0,
                                     static_cast<float*>(backward.corrections), size, total_count);
}

void launch_gradient(const Stream& stream, const Backward& backward) {
  BackwardPass pass{backward, backward.batch_statistics && backward.grad_y};
  const bool derives_from_y =
      backward.saved == SavedActivation::kNone && backward.norm.activation != Activation::kNone;
  if (!pass.corrects && !derives_from_y) pass.y = nullptr;
  const bool has_extras = backward.second_share || backward.grad_residual || !backward.grad_y ||
                          backward.saved == SavedActivation::kMask;
  with_variant(backward, has_extras, [&](auto element, auto general, auto sloped, auto lean) {
    launch_sweep<gradient_kernel<decltype(element), general(), sloped(), lean()>>(
        stream, backward.sweep, shared_bytes(backward), pass);
  });
}

}  // namespace fcb
