// Convolutions whose epilogue normalises, scales and activates: y never reaches memory.
#include "common/activation.cuh"
#include "conv/thin_loop.cuh"

namespace fcb {
namespace {

struct EvalOptions {
  bool follows_merge;
  bool only_center;
};

template <class T, bool kWgmma, ThinPass kPass>
__global__ void __launch_bounds__(kThinThreads<kWgmma, kPass>, 1)
    thin_eval_kernel(const __grid_constant__ ThinConv conv,
                     const __grid_constant__ Normalization norm, EvalOptions options) {
  extern __shared__ __align__(128) uint4 shared[];
  ThinLoop<T, kWgmma, kPass> loop(conv, shared);
  auto writer = loop.writer();

  // A merge never writes the weights, and all that came before it is complete.
  if (!options.follows_merge) wait_for_previous_kernel();
  loop.prepare();
  if (options.follows_merge) wait_for_previous_kernel();
  loop.load_affines(norm, options.only_center);

  loop.run([&](const ThinChunk& chunk, Accumulators& y, const float (&unscale)[2]) {
    const float sample_scale = sample_scale_of(norm, chunk);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (r >= loop.channels.per_thread) break;
      const auto [mean, gain, shift] = loop.affine(r, sample_scale);
#pragma unroll
      for (float& value : y[r]) value = fmaf(fmaf(value, unscale[r], -mean), gain, shift);
      activate(norm, y[r]);
    }
    writer.write(chunk, y);
  });
}

void launch_thin_eval(const Queue& queue, const ThinConv& conv, const Normalization& norm,
                      EvalOptions options) {
  with_thin_variant(conv, [&](auto element, auto wgmma, auto channels_last) {
    using T = decltype(element);
    constexpr ThinPass kPass = forward_pass(/*writes=*/true, channels_last(), wgmma(), sizeof(T));
    launch_thin<thin_eval_kernel<T, wgmma(), kPass>>(queue, conv, norm, options);
  });
}

}  // namespace

void launch_conv_eval(const Queue& queue, const ThinConv& conv, const Normalization& norm,
                      bool follows_merge) {
  launch_thin_eval(queue, conv, norm, {follows_merge, false});
}

void launch_conv_centered(const Queue& queue, const ThinConv& conv, Statistics* statistics) {
  launch_thin_eval(queue, conv, Normalization{statistics}, {false, true});
}

}  // namespace fcb
