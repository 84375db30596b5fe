// Wgrad, the gradient of a convolution's weight. Blocks share out the pixels, and a second kernel
// adds up their partial sums in a fixed order.
#include "conv/dense/mma/wgrad_loop.cuh"
#include "conv/dense/wgmma/halo_wgrad_loop.cuh"
#include "conv/dense/wgmma/wgrad_loop.cuh"
#include "conv/gram/params.h"
#include "conv/grouped/wgrad_loop.cuh"
#include "conv/tf32_wgrad/loop.cuh"
#include "conv/thin/backward.cuh"
#include "conv/thin/wgrad.cuh"
#include "conv/wgrad_partials.h"

namespace fcb {

// ---- Thin. conv/thin/backward.cuh has the formulas ----

namespace {

template <class T, bool kWgmma>
__global__ void __launch_bounds__(kThinThreads<kWgmma, ThinPass::kWgrad>, 1)
    thin_wgrad_kernel(const __grid_constant__ ThinConv conv,
                      const __grid_constant__ Backward backward, float4* partials) {
  extern __shared__ __align__(128) uint4 shared[];
  const Normalization& norm = backward.norm;
  ThinLoop<T, kWgmma, ThinPass::kWgrad> loop(conv, shared);
  auto reader = loop.reader();
  // The most that does not spill.
  constexpr int kPiece = kWgmma && std::is_same_v<T, __nv_bfloat16> ? 8 : 4;
  ThinWgrad<T, kWgmma> wgrad(conv.tiling, partials, loop.worker());

  // Batch statistics put the first pass before this one, so the weights are complete.
  if (!backward.batch_statistics) wait_for_previous_kernel();
  loop.prepare();
  if (backward.batch_statistics) wait_for_previous_kernel();
  float2* const corrections = loop.header().corrections;
  if (threadIdx.x < ThinTiling::kTileChannels) {
    const auto* merged = static_cast<const float2*>(backward.corrections) + loop.channels.first;
    const bool corrects = backward.batch_statistics && threadIdx.x < loop.channels.count;
    corrections[threadIdx.x] = corrects ? merged[threadIdx.x] : float2{};
  }
  loop.load_affines(norm);
  loop.run([&](const ThinChunk& chunk, Accumulators& y, auto&) {
    if (backward.rounds_y) round_to<T>(y);
    const float sample_scale = sample_scale_of(norm, chunk);
    PackedChunk grad_y;
    reader.read(backward.grad_output, chunk, [&](int r, const PackedRow& grad_output) {
      const Affine affine = loop.affine(r, sample_scale);
      const float2 correction = corrections[loop.channels.in_tile(r)];
      const auto correct = [&](float d, float g) {
        // Without batch statistics, an infinite d must not meet the zero.
        return gradient_of_y(affine.gain, g, correction, backward.batch_statistics ? d : 0);
      };
      activation_backward<T, kPiece>(
          norm, affine, y[r], grad_output, [&](int j, float2 d, float2 g) {
            grad_y[r][j] = pack_pair<T>(correct(d.x, g.x), correct(d.y, g.y));
          });
    });
    if (loop.channels.per_thread == 1) {
#pragma unroll
      for (uint32_t& word : grad_y[1]) word = 0;
    }
    keep_pixels(chunk, grad_y);
    wgrad.add(chunk, grad_y);
  });
  wgrad.flush();
}

constexpr int kMergeWarps = 16;

// A block adds up what one warp of every worker holds of one tap. Its own warps share the workers.
__global__ void __launch_bounds__(32 * kMergeWarps)
    reduce_thin_wgrad_kernel(const __grid_constant__ ThinConv conv, const ConvGradients gradients) {
  __shared__ float4 warp_sums[kMergeWarps][32];
  const ConvShape32& shape = conv.shape;
  const ThinTiling& tiling = conv.tiling;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int workers = tiling.partials();
  const int64_t worker_vectors = tiling.tap_count * kWarpgroupThreads;
  const float4* partials = static_cast<const float4*>(gradients.workspace) +
                           blockIdx.y * workers * worker_vectors + blockIdx.x * 32 + lane;

  wait_for_previous_kernel();
  float4 sum{};
#pragma unroll 8
  for (int worker = warp; worker < workers; worker += kMergeWarps) {
    const float4 partial = partials[worker * worker_vectors];
    sum = sum + partial;
  }
  warp_sums[warp][lane] = sum;
  __syncthreads();
  if (warp >= 4) return;

  // Warp k finishes component k of the vectors.
  float total = 0;
  for (const auto& sums : warp_sums) total += reinterpret_cast<const float*>(&sums[lane])[warp];
  const ThinTiling::Tap tap = tiling.taps[blockIdx.x / 4];
  const int in_block = blockIdx.x % 4 * 8 + lane / 4 + warp / 2 * kTransposedGap;
  const int channel = blockIdx.y * tiling.tile_channels + in_block;
  const int slot = lane % 4 * 2 + warp % 2;
  const int column = tap.column + pixel_of_slot(tiling, tap.channel_pack, slot);
  const int in_channel = channel_of_slot(tiling, tap.channel_pack, slot);
  if (in_block < tiling.tile_channels && channel < shape.out_channels &&
      column < shape.kernel_width && in_channel < shape.in_channels) {
    const Strides& strides = gradients.weight_strides;
    store(gradients.weight,
          channel * strides.outer + in_channel * strides.channel + tap.row * strides.row +
              column * strides.column,
          total);
  }
}

}  // namespace

void launch_thin_wgrad(const Stream& stream, const ThinConv& conv, const Backward& backward,
                       const ConvGradients& gradients) {
  with_16_bit_variant(conv, [&](auto element, auto wgmma) {
    using T = decltype(element);
    launch_thin<thin_wgrad_kernel<T, wgmma()>>(stream, conv, backward,
                                               static_cast<float4*>(gradients.workspace));
    const dim3 grid(4 * conv.tiling.tap_count, conv.tiling.channel_tiles);
    launch<reduce_thin_wgrad_kernel>(stream, grid, 32 * kMergeWarps, 0, conv, gradients);
  });
}

// ---- Dense, 1x1. The Gram route adds up its own partials, in conv/gram/ ----

namespace {

using wgmma::wgrad::producer_threads;

template <class T, int kTileN, WgradMode kMode>
__global__ void __launch_bounds__(2 * 128 + producer_threads(kTileN),
                                  DenseWgrad::blocks_per_sm(kTileN))
    dense_wgrad_kernel(const __grid_constant__ wgmma::wgrad::Params params) {
  wgmma::wgrad::run<T, kTileN, kMode>(params);
}

template <class T, WgradMode kMode>
__global__ void __launch_bounds__(128, kMmaBlocksPerSm)
    dense_mma_wgrad_kernel(const __grid_constant__ WgradParams params) {
  wait_for_previous_kernel();
  mma::WgradLoop<T, kMode>(params).run();
}

dim3 grid_of(const DenseWgrad& wgrad) { return dim3(wgrad.grid_n, wgrad.grid_m, wgrad.split_k); }

template <class T, WgradMode kMode,
          int kTileN = kMode == WgradMode::kFinishing ? 2 : DenseWgrad::kMaxTileN>
void launch_with_tile_n(const Stream& stream, const WgradParams& params) {
  const DenseWgrad& wgrad = params.wgrad;
  if constexpr (kTileN > 1) {
    if (wgrad.tile_n < kTileN) return launch_with_tile_n<T, kMode, kTileN - 1>(stream, params);
  }
  launch<dense_wgrad_kernel<T, kTileN, kMode>>(
      stream, grid_of(wgrad), wgrad.tile_m * 128 + producer_threads(kTileN), wgrad.shared_bytes(),
      wgmma::wgrad::with_maps(params));
}

template <WgradMode kMode = WgradMode::kPlain>
void launch_product(const Stream& stream, const WgradParams& params) {
  const DenseWgrad& wgrad = params.wgrad;
  if (wgrad.wgmma) {
    return with_16_bit_type(wgrad.dtype, [&](auto element) {
      launch_with_tile_n<decltype(element), kMode>(stream, params);
    });
  }
  with_type(wgrad.dtype, [&](auto element) {
    launch<dense_mma_wgrad_kernel<decltype(element), kMode>>(stream, grid_of(wgrad), 128,
                                                             wgrad.shared_bytes(), params);
  });
}

}  // namespace

void launch_dense_wgrad(const Stream& stream, const DenseWgrad& wgrad, const void* left,
                        const void* right, const void* mask, void* masked, float* partials) {
  launch_product(stream, {wgrad, left, right, partials, mask, masked});
}

void launch_covariance_product(const Stream& stream, const GramAlgebra& algebra,
                               const DenseWgrad& wgrad, void* input, const void* y,
                               const Normalization& pending, float* partials) {
  WgradParams params{wgrad, input, input, partials};
  params.weight = algebra.weight, params.out_channels = algebra.out_channels;
  if (!y) return launch_product(stream, params);
  params.left = params.right = y, params.masked = input, params.pending = pending;
  launch_product<WgradMode::kFinishing>(stream, params);
}

void launch_matmul_wgrad(const Stream& stream, const DenseWgrad& wgrad, const void* grad_y,
                         const void* input, const Normalization* pending,
                         const ConvGradients& gradients) {
  auto* const partials = static_cast<float*>(gradients.workspace);
  if (pending) {
    WgradParams params{wgrad, input, grad_y, partials};
    params.pending = *pending;
    launch_product<WgradMode::kPending>(stream, params);
  } else {
    launch_product(stream, {wgrad, grad_y, input, partials});
  }
  launch_reduce_wgrad(stream,
                      {wgrad.split_k, 1, 1, wgrad.left.channels, wgrad.right.channels,
                       /*is_transposed=*/pending != nullptr, DenseWgrad::kExtraColumns},
                      gradients);
}

// ---- Filters of several taps. The depthwise wgrad is in conv_dgrad.cu ----

namespace {

template <class T>
__global__ void __launch_bounds__(GroupedTiling::kThreads, GroupedTiling::kBlocksPerSm)
    grouped_wgrad_kernel(const __grid_constant__ GroupedConv conv, float* partials) {
  grouped::with_column_chunks(conv.tiling, [&](auto chunks) {
    grouped::WgradLoop<T, chunks()> loop(conv);
    loop.run();
    loop.write(partials);
  });
}

template <class T, int kChannels>
__global__ void __launch_bounds__(wgmma::kHaloWgradThreads, 1)
    halo_wgrad_kernel(const __grid_constant__ wgmma::HaloWgradParams params) {
  wgmma::HaloWgradLoop<T, kChannels>::run(params);
}

template <int kColumns>
__global__ void __launch_bounds__(Tf32Wgrad::kThreads, 1)
    tf32_wgrad_kernel(const __grid_constant__ Tf32Wgrad wgrad, const float* grad_y,
                      const float* input, float* partials) {
  Tf32WgradLoop<kColumns> loop(wgrad, grad_y, input);
  wait_for_previous_kernel();
  loop.run();
  loop.write(partials);
}

}  // namespace

void launch_tf32_wgrad(const Stream& stream, const Tf32Wgrad& wgrad, const float* grad_y,
                       const float* input, const ConvGradients& gradients) {
  with_flag(wgrad.warp_columns == Tf32Wgrad::kManyColumns, [&](auto has_many) {
    launch<tf32_wgrad_kernel<has_many() ? Tf32Wgrad::kManyColumns : Tf32Wgrad::kFewColumns>>(
        stream, dim3(wgrad.grid_n, wgrad.grid_m, wgrad.split_k), Tf32Wgrad::kThreads,
        wgrad.shared_bytes(), wgrad, grad_y, input, static_cast<float*>(gradients.workspace));
  });
  launch_reduce_wgrad(stream,
                      {wgrad.partials(), wgrad.height.kernel, wgrad.width.kernel,
                       wgrad.grad_y.channels, wgrad.input.channels},
                      gradients);
}

void launch_halo_wgrad(const Stream& stream, const HaloWgrad& wgrad, const void* left,
                       const void* right, const ConvGradients& gradients) {
  const wgmma::HaloWgradParams params(wgrad, left, right, static_cast<float*>(gradients.workspace));
  with_16_bit_type(wgrad.dtype, [&](auto element) {
    with_flag(wgrad.tile_channels == kBoxSize, [&](auto is_wide) {
      launch<halo_wgrad_kernel<decltype(element), is_wide() ? kBoxSize : kBoxSize / 2>>(
          stream, dim3(wgrad.grid_n, wgrad.grid_m, wgrad.split_k), wgmma::kHaloWgradThreads,
          wgrad.shared_bytes(), params);
    });
  });
  launch_reduce_wgrad(stream,
                      {wgrad.split_k, HaloWgrad::kFilter, HaloWgrad::kFilter, wgrad.left_channels,
                       wgrad.right.channels, wgrad.is_turned},
                      gradients);
}

void launch_grouped_wgrad(const Stream& stream, const GroupedConv& conv,
                          const ConvGradients& gradients) {
  with_16_bit_type(conv.dtype, [&](auto element) {
    grouped::launch_tiled<grouped_wgrad_kernel<decltype(element)>>(
        stream, conv, static_cast<float*>(gradients.workspace));
  });
  launch_reduce_wgrad(stream,
                      {conv.tiling.partials(), conv.height.kernel, conv.width.kernel,
                       conv.out_channels, conv.group_in.value},
                      gradients);
}

}  // namespace fcb
