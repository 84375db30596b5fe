// Convolutions whose epilogue gathers the moments of y, and stores y or drops it.
#include "common/moments.cuh"
#include "conv/thin_loop.cuh"

namespace fcb {
namespace {

// `partials` is [warpgroups of the grid's row][out_channels].
template <class T, bool kWgmma, ThinPass kPass>
__global__ void __launch_bounds__(kThinThreads<kWgmma, kPass>, 1)
    thin_moments_kernel(const __grid_constant__ ThinConv conv, Moments* partials) {
  extern __shared__ __align__(128) uint4 shared[];
  ThinLoop<T, kWgmma, kPass> loop(conv, shared);
  auto writer = loop.writer();
  Moments moments[2] = {};
  const auto measure = [&](const ThinChunk& chunk, const Accumulators& y,
                           const float (&unscale)[2]) {
    const uint32_t mask = chunk.pixel_mask();
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (r < loop.channels.per_thread) moments[r] = add_values(moments[r], y[r], unscale[r], mask);
    }
  };

  wait_for_previous_kernel();
  loop.prepare();
  loop.run([&](const ThinChunk& chunk, Accumulators& y, const float (&unscale)[2]) {
    if constexpr (kPass != ThinPass::kMoments) {
      // The moments are those of y as it is stored, since that is what gets normalised.
#pragma unroll
      for (int i = 0; i < 2 * kPairs; ++i) {
        if constexpr (kSplit<T>) {
          y[0][i] *= unscale[0], y[1][i] *= unscale[1];
        } else {
          const float2 rounded = unpack_pair<T>(pack_pair<T>(y[0][i], y[1][i]));
          y[0][i] = rounded.x, y[1][i] = rounded.y;
        }
      }
      if (partials) measure(chunk, y, {1, 1});
      writer.write(chunk, y);
    } else {
      measure(chunk, y, unscale);
    }
  });

#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const Moments total = merge_quad(moments[r]);
    if (partials && loop.channels.has(r) && threadIdx.x % 4 == 0) {
      partials[int64_t{loop.worker()} * conv.shape.out_channels + loop.channels.index(r)] = total;
    }
  }
}

}  // namespace

void launch_conv_store(const Queue& queue, const ThinConv& conv, Moments* partials) {
  with_thin_variant(conv, [&](auto element, auto wgmma, auto channels_last) {
    using T = decltype(element);
    if (conv.output) {
      constexpr ThinPass kPass = forward_pass(/*writes=*/true, channels_last(), wgmma(), sizeof(T));
      launch_thin<thin_moments_kernel<T, wgmma(), kPass>>(queue, conv, partials);
    } else {
      launch_thin<thin_moments_kernel<T, wgmma(), ThinPass::kMoments>>(queue, conv, partials);
    }
  });
}

}  // namespace fcb
