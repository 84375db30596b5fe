// The depthwise convolution with its two epilogues: normalise and activate, or store and measure.
#include "common/activation.cuh"
#include "common/moments.cuh"
#include "common/normalization.cuh"
#include "conv/depthwise_loop.cuh"

namespace fcb {
namespace {

using namespace depthwise;

template <int kSize, int kStride>
constexpr int kMaxThreads = DepthwiseFilter{kSize, kStride}.forward_threads();

template <class T, int kSize, int kStride>
__global__ void __launch_bounds__(kMaxThreads<kSize, kStride>, 1)
    depthwise_eval_kernel(const __grid_constant__ DepthwiseConv conv,
                          const __grid_constant__ Normalization norm) {
  ForwardLoop<T, kSize, kStride> loop(conv);
  loop.start();
  const int channel = min(loop.place().channel(), conv.shape.out_channels - 2);
  const Affine affine[2] = {channel_affine(norm, channel), channel_affine(norm, channel + 1)};

  loop.run([&](int sample, const float2(&y)[kRun], uint32_t (&words)[kRun]) {
    float z[2 * kRun];
#pragma unroll
    for (int i = 0; i < 2 * kRun; ++i) {
      const Affine& own = affine[i % 2];
      z[i] = fmaf((i % 2 ? y[i / 2].y : y[i / 2].x) - own.mean, own.gain, own.shift);
    }
    if (norm.sample_scale.data) {
      const float scale = load(norm.sample_scale, sample);
#pragma unroll
      for (float& value : z) value *= scale;
    }
    activate(norm, z);
#pragma unroll
    for (int i = 0; i < kRun; ++i) words[i] = pack_pair<T>(z[2 * i], z[2 * i + 1]);
  });
}

// The moments of a thread's two channels. They start around its first values, and move to the mean
// after the first row and then every few.
template <class T>
struct PairMoments {
  static constexpr int kRecenterRows = 4;
  Moments channels[2] = {};
  int rows = 0;

  __device__ __forceinline__ void add_row(const uint32_t (&words)[kRun], uint32_t mask) {
    if (rows == 0 && mask) {
      const float2 first = unpack_pair<T>(words[0]);
      channels[0].pivot = first.x, channels[1].pivot = first.y;
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const float2 pair = unpack_pair<T>(words[i]);
      add(channels[0], pair.x, mask, i);
      add(channels[1], pair.y, mask, i);
    }
    if (rows++ % kRecenterRows == 0) recenter(mask);
  }

  __device__ __forceinline__ void recenter(uint32_t mask) {
#pragma unroll
    for (Moments& moments : channels) {
      moments.count = static_cast<float>(rows) * __popc(mask);
      moments = recentered(moments);
    }
  }

  __device__ __forceinline__ static void add(Moments& moments, float value, uint32_t mask,
                                             int column) {
    const float deviation = value - moments.pivot;
    add_product_if(mask, column, deviation, 1, moments.sum);
    add_product_if(mask, column, deviation, deviation, moments.squares);
  }
};

// Merges the moments of the block's runs in a fixed order. Run 0 gets the result.
__device__ __forceinline__ void merge_runs(const Place& place, Moments (&moments)[2]) {
  Moments* own = reinterpret_cast<Moments*>(shared_memory()) + 2 * threadIdx.x;
  for (int runs = place.runs; runs > 1;) {
    const int kept = (runs + 1) / 2;
    if (place.run >= kept && place.run < runs) own[0] = moments[0], own[1] = moments[1];
    __syncthreads();
    if (place.run + kept < runs) {
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        moments[c] = MergeMoments{}(moments[c], own[2 * kept * place.pairs + c]);
      }
    }
    runs = kept;
  }
}

template <class T, int kSize, int kStride>
__global__ void __launch_bounds__(kMaxThreads<kSize, kStride>, 1)
    depthwise_store_kernel(const __grid_constant__ DepthwiseConv conv, Moments* partials) {
  ForwardLoop<T, kSize, kStride> loop(conv);
  loop.start();
  PairMoments<T> moments;

  loop.run([&](int, const float2(&y)[kRun], uint32_t (&words)[kRun]) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) words[i] = pack_pair<T>(y[i].x, y[i].y);
    // The moments are those of y as it is stored, since that is what gets normalised.
    moments.add_row(words, loop.mask());
  });
  if (!partials) return;

  const Place& place = loop.place();
  moments.recenter(loop.mask());
  merge_runs(place, moments.channels);
  if (place.run == 0 && place.channel() < conv.shape.out_channels) {
    Moments* own = partials + own_partial() * conv.shape.out_channels + place.channel();
    own[0] = moments.channels[0], own[1] = moments.channels[1];
  }
}

}  // namespace

void launch_depthwise_eval(const Queue& queue, const DepthwiseConv& conv,
                           const Normalization& norm) {
  with_variant(conv, [&](auto element, auto size, auto stride) {
    launch_tiled<depthwise_eval_kernel<decltype(element), size(), stride()>>(queue, conv.forward,
                                                                             conv, norm);
  });
}

void launch_depthwise_store(const Queue& queue, const DepthwiseConv& conv, Moments* partials) {
  with_variant(conv, [&](auto element, auto size, auto stride) {
    launch_tiled<depthwise_store_kernel<decltype(element), size(), stride()>>(queue, conv.forward,
                                                                              conv, partials);
  });
}

}  // namespace fcb
