// Convolutions whose epilogue gathers the moments of y, and stores y or drops it.
#include "conv/chained/loop.cuh"
#include "conv/dense/loops.cuh"
#include "conv/depthwise/loop.cuh"
#include "conv/depthwise/moments.cuh"
#include "conv/grouped/loop.cuh"
#include "conv/thin/loop.cuh"
#include "functors/moments.cuh"

namespace fcb {

// ---- Thin ----

namespace {

// `partials` is [teams of the grid's row][out_channels].
template <class Loop>
__device__ __forceinline__ void write_moments(const ThinConv& conv, const Loop& loop,
                                              const Moments (&moments)[2], Moments* partials) {
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const Moments total = merge_quad(moments[r]);
    if (partials && loop.channels.has(r) && threadIdx.x % 4 == 0) {
      partials[int64_t{loop.worker()} * conv.shape.out_channels + loop.channels.index(r)] = total;
    }
  }
}

template <class T, bool kWgmma, ThinPass kPass>
__global__ void __launch_bounds__(kThinThreads<kWgmma, kPass>, 1)
    thin_store_kernel(const __grid_constant__ ThinConv conv, Moments* partials) {
  extern __shared__ __align__(128) uint4 shared[];
  ThinLoop<T, kWgmma, kPass> loop(conv, shared);
  auto writer = loop.writer();
  Moments moments[2] = {};
  const auto add_moments = [&](const ThinChunk& chunk, const Accumulators& y,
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
      if constexpr (kSplit<T>) {
#pragma unroll
        for (int i = 0; i < 2 * kPairs; ++i) y[0][i] *= unscale[0], y[1][i] *= unscale[1];
      } else {
        round_to<T>(y);
      }
      if (partials) add_moments(chunk, y, {1, 1});
      writer.write(chunk, y);
    } else {
      add_moments(chunk, y, unscale);
    }
  });
  write_moments(conv, loop, moments, partials);
}

template <class T, bool kWgmma>
__global__ void __launch_bounds__(kThinThreads<kWgmma, ThinPass::kWinners>, 1)
    thin_winners_kernel(const __grid_constant__ ThinConv conv,
                        const __grid_constant__ Normalization norm, Moments* partials,
                        uint8_t* winners) {
  extern __shared__ __align__(128) uint4 shared[];
  ThinLoop<T, kWgmma, ThinPass::kWinners> loop(conv, shared);
  wait_for_previous_kernel();
  const auto gain = [&](int r) {  // But for rstd, which is positive.
    return loop.channels.has(r) ? norm.scale * load(norm.bn_weight, loop.channels.index(r), 1) : 0;
  };
  PoolWriter<T, /*kWinners=*/true> writer(conv, loop.channels, {{gain(0), gain(1)}, winners});
  Moments moments[2] = {};
  loop.prepare();
  loop.run([&](const PooledRow& row, Accumulators& y, auto&) {
    round_to<T>(y);
    const uint32_t mask = writer.pixel_mask(row);
#pragma unroll
    for (int r = 0; r < 2; ++r) moments[r] = add_values(moments[r], y[r], 1, mask);
    writer.write(row, y);
  });
  write_moments(conv, loop, moments, partials);
}

}  // namespace

void launch_thin_winners(const Stream& stream, const ThinConv& conv, const Normalization& norm,
                         Moments* partials, void* winners) {
  with_16_bit_variant(conv, [&](auto element, auto wgmma) {
    launch_thin<thin_winners_kernel<decltype(element), wgmma()>>(stream, conv, norm, partials,
                                                                 static_cast<uint8_t*>(winners));
  });
}

void launch_thin_store(const Stream& stream, const ThinConv& conv, Moments* partials) {
  const auto launch_variant = [&](auto element, auto wgmma, auto pass) {
    launch_thin<thin_store_kernel<decltype(element), wgmma(), pass()>>(stream, conv, partials);
  };
  if (conv.output) return with_writing_variant(conv, launch_variant);
  with_type(conv.dtype, [&](auto element) {
    with_flag(conv.wgmma, [&](auto wgmma) {
      launch_variant(element, wgmma, std::integral_constant<ThinPass, ThinPass::kMoments>{});
    });
  });
}

// ---- Dense and chained ----

namespace {

__device__ __forceinline__ void add_box_moments(const BoxValues& y, uint32_t held,
                                                Moments (&moments)[2]) {
  const auto add = [&](uint32_t mask) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float values[16];
#pragma unroll
      for (int i = 0; i < 16; ++i) values[i] = y[i / 2 * 4 + 2 * r + i % 2];
      moments[r] = add_values(moments[r], values, 1, mask);
    }
  };
  held == kAllHeld ? add(kAllHeld) : add(held);
}

// The moments are those of y as it is stored. `partials` is [tiling.partials()][out_channels].
template <class Loop>
__global__ void __launch_bounds__(Loop::kThreads, Loop::kBlocksPerSm)
    dense_store_kernel(const __grid_constant__ typename Loop::Params params, Moments* partials) {
  using T = typename Loop::Element;
  struct State {
    Moments moments[2];
  };
  const auto finish = [&](State& state, const auto& box, BoxValues& y) {
    BoxWords<T> words;
    pack_box<T>(y, words);
    box.write(words);
    if (!partials) return;
    unpack_box<T>(words, y);
    add_box_moments(y, box.held_pixels(), state.moments);
  };
  const auto end = [&](const State& state, int first, int64_t partial) {
    if (!partials) return;
    const int channels = params.conv.out_channels;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int channel = first + own_box_channel() + 8 * r;
      const Moments total = merge_quad(state.moments[r]);
      if (channel < channels && threadIdx.x % 4 == 0)
        partials[partial * channels + channel] = total;
    }
  };
  Loop::run(params, [](int) { return State{}; }, finish, end);
}

template <DenseMode kMode>
void launch_in_mode(const Stream& stream, const DenseConv& conv, const Normalization& pending,
                    Moments* partials) {
  with_dense_loop<kMode>(conv, [&](auto* loop) {
    using Loop = std::remove_pointer_t<decltype(loop)>;
    Loop::template launch<dense_store_kernel<Loop>>(stream, {conv, {}, pending}, partials);
  });
}

// The registers have no room for moments, so each tile's are merged into `partials` at once.
template <class Loop>
__global__ void __launch_bounds__(Loop::kThreads, 1)
    chained_store_kernel(const __grid_constant__ chained::Params params, Moments* partials) {
  int first_pixel = -1;  // Of the warpgroup's first tile.
  Loop::run(params, /*normalizes=*/false, [&](const auto&, auto& box, BoxValues& y) {
    write_values(box, y);
    if (!partials) return;
    if (first_pixel < 0) first_pixel = box.pixel;
    const int channels = params.layer.out_channels, first = box.channel + own_box_channel();
    Moments* const own = partials + (2 * blockIdx.x + threadIdx.x / 128) * channels + first;
    const auto has = [&](int r) { return first + 8 * r < channels && threadIdx.x % 4 == 0; };
    Moments moments[2] = {};
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (has(r) && box.pixel != first_pixel) moments[r] = own[8 * r];
    }
    PanelWords words;
    box.read_as_dense(words);
    unpack_box<typename Loop::Element>(words, y);
    add_box_moments(y, held_of_run(max(params.layer.patches.pixels() - box.pixel, 0)), moments);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Moments total = merge_quad(moments[r]);
      if (has(r)) own[8 * r] = total;
    }
  });
}

}  // namespace

void launch_chained_store(const Stream& stream, const ChainedConv& conv, Moments* partials) {
  chained::with_loop(conv, [&](auto* loop) {
    chained::launch<chained_store_kernel<std::remove_pointer_t<decltype(loop)>>>(stream, conv,
                                                                                 partials);
  });
}

void launch_dense_store(const Stream& stream, const DenseConv& conv, Moments* partials) {
  launch_in_mode<DenseMode::kFprop>(stream, conv, {}, partials);
}

void launch_dense_store_pending(const Stream& stream, const DenseConv& conv,
                                const Normalization& pending, Moments* partials) {
  if (conv.terms[0].patches.is_pointwise())
    return launch_in_mode<DenseMode::kPendingFprop>(stream, conv, pending, partials);
  with_16_bit_type(conv.dtype, [&](auto element) {
    with_flag(bool(conv.tiling.squares), [&](auto has_squares) {
      using Loop = wgmma::Loop<decltype(element), DenseMode::kPendingTaps, has_squares()>;
      Loop::template launch<dense_store_kernel<Loop>>(stream, {conv, {}, pending}, partials);
    });
  });
}

// ---- Depthwise ----

namespace depthwise {
namespace {

template <class T, int kSize, int kStride, DepthwiseInput kInput>
__global__ void __launch_bounds__(kFpropThreads<kSize, kStride, kInput>, 1)
    depthwise_store_kernel(const __grid_constant__ DepthwiseConv conv, Moments* partials) {
  FpropLoop<T, kSize, kStride, kInput> loop(conv);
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
}  // namespace depthwise

void launch_depthwise_store(const Stream& stream, const DepthwiseConv& conv, Moments* partials) {
  using namespace depthwise;
  with_variant<DepthwiseInput::kPending>(
      conv, [&](auto element, auto size, auto stride, auto input) {
        launch_tiled<depthwise_store_kernel<decltype(element), size(), stride(), input()>>(
            stream, conv.fprop, conv, partials);
      });
}

// ---- Grouped ----

namespace grouped {
namespace {

// `partials` is [tiling.partials()][out_channels].
template <class T>
__global__ void __launch_bounds__(Tiling::kThreads, Tiling::kBlocksPerSm)
    grouped_store_kernel(const __grid_constant__ GroupedConv conv, Moments* partials) {
  const Loop<T> loop(conv);
  Moments moments[8] = {};
  float count = 0;  // It stands for theirs.
  loop.run([&](auto each) {
  // After each tile the pivots are the means, to a rounding that 16 bits cannot show. So the sums
  // take no registers from the products.
#pragma unroll
    for (Moments& own : moments) own.sum = 0;
    each([&](uint4 stored) {
      float y[8];
      unpack<T>(stored, y);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (count == 0) moments[i].pivot = y[i];
        const float deviation = y[i] - moments[i].pivot;
        moments[i].sum += deviation,
            moments[i].squares = fmaf(deviation, deviation, moments[i].squares);
      }
      return ++count, stored;
    });
#pragma unroll
    for (Moments& own : moments) own = recentered({count, own.pivot, own.sum, own.squares});
  });
  if (!partials) return;

  __syncthreads();
  auto* const of_threads = reinterpret_cast<Moments*>(shared(0));
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    of_threads[8 * threadIdx.x + i] = {count, moments[i].pivot, 0, moments[i].squares};
  }
  const int channels = 8 * conv.tiling.out_vectors.value,
            channel = blockIdx.x * channels + threadIdx.x;
  for (int rows = loop.lane().pixel_step; rows > 1; rows = (rows + 1) / 2) {
    __syncthreads();
    const int kept = (rows + 1) / 2 * channels;
    for (int i = threadIdx.x; i < rows * channels - kept; i += Tiling::kThreads) {
      of_threads[i] = MergeMoments{}(of_threads[i], of_threads[i + kept]);
    }
  }
  if (threadIdx.x < channels && channel < conv.out_channels) {
    partials[int64_t{blockIdx.y} * conv.out_channels + channel] = of_threads[threadIdx.x];
  }
}

}  // namespace
}  // namespace grouped

void launch_grouped_store(const Stream& stream, const GroupedConv& conv, Moments* partials) {
  with_16_bit_type(conv.dtype, [&](auto element) {
    grouped::launch_tiled<grouped::grouped_store_kernel<decltype(element)>>(stream, conv, partials);
  });
}

}  // namespace fcb
