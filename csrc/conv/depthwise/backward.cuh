// The depthwise dgrad and wgrad, with BatchNorm's gradient before them, in one pass.
// conv/depthwise/tile.cuh has the layout, and bn_backward.cu the formula for grad_y.
//
// A step first turns a row of grad_output and y into grad_y, which goes into a ring of the last few
// rows in shared memory, as float32. Then each thread takes its run of the step's input rows. Both
// gradients pair an input pixel with the same window of grad_y, so one load serves the two:
//
//   grad_input[pixel] += weight[tap] grad_y[pixel - tap]
//   grad_weight[tap] += input[pixel] grad_y[pixel - tap]
//
// A strip is one of input columns here. Only grad_y is formed twice where two strips meet.
// conv_dgrad.cu has the kernel, and these are its parts.
#pragma once

#include "conv/depthwise/tile.cuh"
#include "functors/activation.cuh"
#include "functors/normalize.cuh"

namespace fcb::depthwise {

constexpr int kFloatSectorBytes = Tiling::kFloatSectorBytes;

// BatchNorm's and the activation's backward for a thread's two channels.
class GradientFormer {
 public:
  __device__ GradientFormer(const Backward& backward, int channel) : backward_(backward) {
    const auto* corrections = static_cast<const float2*>(backward.corrections);
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      affine_[c] = channel_affine(backward.norm, channel + c);
      correction_[c] = backward.batch_statistics ? corrections[channel + c] : float2{};
    }
  }

  // Before the sample's first run. Asking a step ahead hides the wait.
  __device__ __forceinline__ void load_gates(int sample, int channels, int channel) {
    if (!backward_.gates) return;
    gates_ =
        static_cast<const float4*>(backward_.gates)[(int64_t{sample} * channels + channel) / 2];
  }

  // Turns a run of grad_output into grad_y.
  __device__ __forceinline__ void form(int sample, const float2 (&y)[kRun],
                                       float2 (&gradient)[kRun]) const {
    const Normalization& norm = backward_.norm;
    float d[2 * kRun], z[2 * kRun], g[2 * kRun];
#pragma unroll
    for (int i = 0; i < 2 * kRun; ++i) {
      const Affine& affine = affine_[i % 2];
      g[i] = i % 2 ? gradient[i / 2].y : gradient[i / 2].x;
      d[i] = (i % 2 ? y[i / 2].y : y[i / 2].x) - affine.mean;
      z[i] = affine.of_centered(d[i]);
    }
    if (backward_.gates) {
#pragma unroll
      for (int i = 0; i < 2 * kRun; i += 2) {
        g[i] = fmaf(g[i], gates_.x, gates_.y), g[i + 1] = fmaf(g[i + 1], gates_.z, gates_.w);
      }
    }
    float gain[2] = {affine_[0].gain, affine_[1].gain};
    if (norm.sample_scale.data) {
      const float scale = load(norm.sample_scale, sample);
      gain[0] *= scale, gain[1] *= scale;
#pragma unroll
      for (float& value : z) value *= scale;
    }
    with_activation(norm, [&](auto activation) {
#pragma unroll
      for (int i = 0; i < 2 * kRun; ++i) g[i] = activation.gradient(z[i], g[i]);
    });
    if (backward_.batch_statistics) {
#pragma unroll
      for (int i = 0; i < 2 * kRun; ++i) {
        g[i] = gradient_of_y(gain[i % 2], g[i], correction_[i % 2], d[i]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < 2 * kRun; ++i) g[i] *= gain[i % 2];
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) gradient[i] = {g[2 * i], g[2 * i + 1]};
  }

 private:
  const Backward& backward_;
  Affine affine_[2];
  float2 correction_[2];
  float4 gates_;
};

// Where this thread's run starts in the first row of the ring of grad_y. A row is [16 channels]
// [column], so that a window's columns are a constant apart however wide the channel tile is.
__device__ __forceinline__ uint32_t gradient_address(const Tiling& tiling, const Place& place) {
  const int sector = Tiling::kMarginSectors +
                     place.pair / Tiling::kSectorPairs * tiling.gradient_pitch() + place.run * kRun;
  return shared_address(shared_memory()) + tiling.stages * tiling.stage_bytes +
         sector * kFloatSectorBytes + place.pair % Tiling::kSectorPairs * sizeof(float2);
}

// Adds one row of the filter's share to both gradients. `mask` marks the window's columns that
// exist. The others hold anything, and are left out rather than zeroed, as the input may be
// infinite.
template <int kSize, int kStride>
__device__ __forceinline__ void add_filter_row(uint32_t window, uint32_t mask,
                                               const float2 (&weights)[kSize],
                                               const float2 (&x)[kRun * kStride],
                                               float2 (&grad_weights)[kSize],
                                               float2 (&grad_x)[kRun * kStride]) {
  constexpr DepthwiseFilter kFilter{kSize, kStride};
#pragma unroll
  for (int column = 0; column < kRun + kFilter.overhang(); ++column) {
    const float2 grad_y = load_shared_pair(window + column * kFloatSectorBytes);
#pragma unroll
    for (int tap = 0; tap < kSize; ++tap) {
      const int i = column * kStride + tap + kFilter.parity() - (kSize - 1);
      if (i < 0 || i >= kRun * kStride) continue;
      add_product_if(mask, column, weights[tap].x, grad_y.x, grad_x[i].x);
      add_product_if(mask, column, x[i].x, grad_y.x, grad_weights[tap].x);
      add_product_if(mask, column, weights[tap].y, grad_y.y, grad_x[i].y);
      add_product_if(mask, column, x[i].y, grad_y.y, grad_weights[tap].y);
    }
  }
}

// Takes a gradient behind a ReLU or ReLU6, whose output `x` shows where it passes.
template <int kCount>
__device__ __forceinline__ void mask_by_output(Activation activation, const float2 (&x)[kCount],
                                               float2 (&grad_x)[kCount]) {
  const float ceiling = activation == Activation::kRelu6 ? 6 : NAN;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (x[i].x <= 0 || x[i].x >= ceiling) grad_x[i].x = 0;
    if (x[i].y <= 0 || x[i].y >= ceiling) grad_x[i].y = 0;
  }
}

// Adds up the block's runs in a fixed order. `partials` is [partial][tap][channel].
template <int kSize>
__device__ __forceinline__ void write_partial(const Place& place, int channels,
                                              const float2 (&grad_weights)[kSize][kSize],
                                              float* partials) {
  constexpr int kTaps = kSize * kSize;
  float2* space = reinterpret_cast<float2*>(shared_memory());  // [tap][run][pair]
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) {
    space[tap * blockDim.x + threadIdx.x] = grad_weights[tap / kSize][tap % kSize];
  }
  __syncthreads();
  if (place.channel() >= channels) return;
  for (int tap = place.run; tap < kTaps; tap += place.runs) {
    const float2* terms = space + tap * blockDim.x + place.pair;
    float2 sum = terms[0];
#pragma unroll 1
    for (int run = 1; run < place.runs; ++run) {
      sum.x += terms[run * place.pairs].x, sum.y += terms[run * place.pairs].y;
    }
    float* target = partials + (own_partial() * kTaps + tap) * channels + place.channel();
    *reinterpret_cast<float2*>(target) = sum;
  }
}

template <int kSize, int kStride>
constexpr int kBackwardThreads = DepthwiseFilter{kSize, kStride}.backward_threads();

}  // namespace fcb::depthwise
