// Convolutions whose epilogue normalises, scales and activates: y never reaches memory, but where
// the thin family centres it for backward.
#include "conv/chained/loop.cuh"
#include "conv/dense/epilogue.cuh"
#include "conv/dense/loops.cuh"
#include "conv/depthwise/loop.cuh"
#include "conv/depthwise/projection.cuh"
#include "conv/grouped/loop.cuh"
#include "conv/resident/loop.cuh"
#include "conv/thin/loop.cuh"
#include "functors/activation.cuh"
#include "functors/normalize.cuh"

namespace fcb {

// ---- Thin ----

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

  loop.run([&](const auto& chunk, Accumulators& y, const float (&unscale)[2]) {
    // The other writers' warps write on their own, and the last ones may have no channel.
    if (kPass != ThinPass::kPixels && !__any_sync(~0u, loop.channels.has(0))) return;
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

void launch_with_options(const Stream& stream, const ThinConv& conv, const Normalization& norm,
                         EvalOptions options) {
  const auto launch_variant = [&](auto element, auto wgmma, auto pass) {
    launch_thin<thin_eval_kernel<decltype(element), wgmma(), pass()>>(stream, conv, norm, options);
  };
  if (conv.pass != ThinPass::kPooled) return with_writing_variant(conv, launch_variant);
  with_16_bit_variant(conv, [&](auto element, auto wgmma) {
    launch_variant(element, wgmma, std::integral_constant<ThinPass, ThinPass::kPooled>{});
  });
}

}  // namespace

void launch_thin_eval(const Stream& stream, const ThinConv& conv, const Normalization& norm,
                      bool follows_merge) {
  launch_with_options(stream, conv, norm, {follows_merge, false});
}

void launch_thin_centered(const Stream& stream, const ThinConv& conv, Statistics* statistics) {
  launch_with_options(stream, conv, Normalization{statistics}, {false, true});
}

// ---- Dense, resident and chained ----

namespace {

template <class Loop, bool kHasShortcut>
__global__ void __launch_bounds__(Loop::kThreads, Loop::kBlocksPerSm)
    dense_eval_kernel(const __grid_constant__ typename Loop::Params params,
                      const __grid_constant__ Normalization norm,
                      const __grid_constant__ DenseResidual residual) {
  const DenseConv& conv = params.conv;
  const int tile_channels = conv.tiling.tile_m * kBoxSize;
  if (threadIdx.x < tile_channels) {
    prefetch_vectors(norm, blockIdx.x * tile_channels + threadIdx.x);
  }
  const bool adds = kHasShortcut || residual.data, adds_last = adds && residual.after_activation;
  const auto finish = [&](const BoxNormalizer& normalizer, const auto& box, BoxValues& z) {
    finish_box(norm, adds, adds_last, params.mask, normalizer, box, z);
  };
  if constexpr (kHasShortcut) {
    struct Normalizers : BoxNormalizer {
      BoxNormalizer of_shortcut;
    };
    const auto start = [&](int channel) {
      return Normalizers{{norm, conv, channel}, {residual.of_shortcut, conv, channel}};
    };
    Loop::run(params, start, finish, NoEnd{}, [](auto& state, const auto& box, BoxValues& y) {
      state.of_shortcut.apply(y);
      write_values(box, y);
    });
  } else {
    Loop::run(params, [&](int channel) { return BoxNormalizer(norm, conv, channel); }, finish);
  }
}

template <bool kHasShortcut>
void launch_with_loop(const Stream& stream, const DenseConv& conv, const Normalization& norm,
                      const DenseResidual& residual, void* mask) {
  constexpr DenseMode kMode = kHasShortcut ? DenseMode::kWithShortcut : DenseMode::kFprop;
  with_dense_loop<kMode>(conv, [&](auto* loop) {
    using Loop = std::remove_pointer_t<decltype(loop)>;
    Loop::template launch<dense_eval_kernel<Loop, kHasShortcut>>(
        stream, {conv, {residual.data, residual.gap}, {}, static_cast<uint32_t*>(mask)}, norm,
        residual);
  });
}

template <class Loop>
__global__ void __launch_bounds__(Loop::kThreads, 1)
    resident_eval_kernel(const __grid_constant__ resident::Params params) {
  Loop::run(params, [](auto clamps, const PointwiseLayer& layer, bool adds, const auto& normalizer,
                       const auto& box, BoxValues& z) {
    finish_box<clamps()>(layer.norm, adds, layer.adds_last, false, normalizer, box, z);
  });
}

template <class Loop>
__global__ void __launch_bounds__(Loop::kThreads, 1)
    chained_eval_kernel(const __grid_constant__ chained::Params params) {
  const PointwiseLayer& layer = params.layer;
  Loop::run(params, /*normalizes=*/true, [&](const auto& normalizer, auto& box, BoxValues& z) {
    finish_box(layer.norm, layer.residual, layer.adds_last, false, normalizer, box, z);
  });
}

}  // namespace

void launch_chained_eval(const Stream& stream, const ChainedConv& conv) {
  chained::with_loop(conv, [&](auto* loop) {
    chained::launch<chained_eval_kernel<std::remove_pointer_t<decltype(loop)>>>(stream, conv);
  });
}

void launch_resident_eval(const Stream& stream, const ResidentConv& conv) {
  const ResidentTiling& tiling = conv.tiling;
  resident::with_loop(conv, [&](auto* loop) {
    launch<resident_eval_kernel<std::remove_pointer_t<decltype(loop)>>>(
        stream, dim3(tiling.blocks, tiling.grid_m), 32 * tiling.warps, tiling.shared_bytes,
        resident::Params(conv));
  });
}

void launch_dense_eval(const Stream& stream, const DenseConv& conv, const Normalization& norm,
                       const DenseResidual& residual, void* mask) {
  (conv.term_count == 2 ? launch_with_loop<true> : launch_with_loop<false>)(stream, conv, norm,
                                                                            residual, mask);
}

// ---- Depthwise ----

namespace depthwise {
namespace {

template <class T>
__device__ __forceinline__ auto eval_epilogue(const DepthwiseConv& conv, const Normalization& norm,
                                              const Place& place) {
  const int channel = min(place.channel(), conv.shape.out_channels - 2);
  const float2 affine[2] = {gain_and_shift(norm, channel), gain_and_shift(norm, channel + 1)};

  return [&norm, affine](int sample, const float2(&y)[kRun], uint32_t (&words)[kRun]) {
    float z[2 * kRun];
#pragma unroll
    for (int i = 0; i < 2 * kRun; ++i) {
      z[i] = fmaf(i % 2 ? y[i / 2].y : y[i / 2].x, affine[i % 2].x, affine[i % 2].y);
    }
    if (norm.sample_scale.data) {
      const float scale = load(norm.sample_scale, sample);
#pragma unroll
      for (float& value : z) value *= scale;
    }
    with_activation(norm, [&](auto activation) {
#pragma unroll
      for (int i = 0; i < kRun; ++i)
        words[i] = pack_activated<T>(activation, z[2 * i], z[2 * i + 1]);
    });
  };
}

template <class T, int kSize, int kStride, DepthwiseInput kInput>
__global__ void __launch_bounds__(kFpropThreads<kSize, kStride, kInput>, 1)
    depthwise_eval_kernel(const __grid_constant__ DepthwiseConv conv,
                          const __grid_constant__ Normalization norm) {
  FpropLoop<T, kSize, kStride, kInput> loop(conv);
  loop.start();
  loop.run(eval_epilogue<T>(conv, norm, loop.place()));
}

template <class T, int kStride>
__global__ void __launch_bounds__(kFpropThreads<3, kStride, DepthwiseInput::kWritten>, 1)
    depthwise_projecting_kernel(const __grid_constant__ DepthwiseConv conv,
                                const __grid_constant__ Normalization norm,
                                const __grid_constant__ DepthwiseProjection projection) {
  FpropLoop<T, 3, kStride, DepthwiseInput::kWritten> loop(conv);
  Projector<T> projector(conv, projection, loop.place(), loop.mask());
  loop.start();
  projector.load_layer();
  loop.run(eval_epilogue<T>(conv, norm, loop.place()), projector);
}

}  // namespace
}  // namespace depthwise

void launch_depthwise_eval(const Stream& stream, const DepthwiseConv& conv,
                           const Normalization& norm) {
  using namespace depthwise;
  with_variant<DepthwiseInput::kNarrow>(
      conv, [&](auto element, auto size, auto stride, auto input) {
        launch_tiled<depthwise_eval_kernel<decltype(element), size(), stride(), input()>>(
            stream, conv.fprop, conv, norm);
      });
}

void launch_depthwise_projecting(const Stream& stream, const DepthwiseConv& conv,
                                 const Normalization& norm, const DepthwiseProjection& projection) {
  using namespace depthwise;
  with_16_bit_type(conv.dtype, [&](auto element) {
    with_flag(conv.filter().stride == 1, [&](auto dense) {
      launch_tiled<depthwise_projecting_kernel<decltype(element), dense() ? 1 : 2>>(
          stream, conv.fprop, conv, norm, projection);
    });
  });
}

// ---- Grouped ----

namespace grouped {
namespace {

template <class T>
__global__ void __launch_bounds__(Tiling::kThreads, Tiling::kBlocksPerSm)
    grouped_eval_kernel(const __grid_constant__ GroupedConv conv,
                        const __grid_constant__ Normalization norm) {
  __shared__ float2 affines[8][Tiling::kMostVectors];  // Gain and shift.
  const Loop<T> loop(conv);
  if (const int channel = blockIdx.x * 8 * conv.tiling.out_vectors.value + threadIdx.x;
      threadIdx.x < 8 * conv.tiling.out_vectors.value && channel < conv.out_channels) {
    affines[threadIdx.x % 8][threadIdx.x / 8] = gain_and_shift(norm, channel);
  }
  loop.run([&](auto each) {
    float2 own[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) own[i] = affines[i][loop.lane().vector];
    each([&](uint4 y) {
      float z[8];
      unpack<T>(y, z);
#pragma unroll
      for (int i = 0; i < 8; ++i) z[i] = fmaf(z[i], own[i].x, own[i].y);
      activate(norm, z);
      return pack<T>(z);
    });
  });
}

}  // namespace
}  // namespace grouped

void launch_grouped_eval(const Stream& stream, const GroupedConv& conv, const Normalization& norm) {
  with_16_bit_type(conv.dtype, [&](auto element) {
    grouped::launch_tiled<grouped::grouped_eval_kernel<decltype(element)>>(stream, conv, norm);
  });
}

}  // namespace fcb
