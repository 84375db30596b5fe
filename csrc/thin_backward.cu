// The two passes of bn_backward.cu, as epilogues of the thin-input convolution. With
//
//   d = y - mean      h = grad_output * activation'(z) * sample_scale
//
// the first gathers sum(h) and sum(h d). The second forms, in registers,
//
//   grad_y = gain h - correction.x - correction.y d
//
// and multiplies it by the input that is still in shared memory, which gives the weight gradient.
#include "thin_backward.h"

#include "common/activation.cuh"
#include "conv/thin_loop.cuh"
#include "conv/thin_weight_gradient.cuh"

namespace fcb {
namespace {

// Calls `use(j, d, g)` for each pair of positions, with g = grad_output * activation'(z). z is the
// forward's, bit for bit. Taking only `kPiece` pairs at once keeps the smooth activations from
// spilling.
template <class T, int kPiece, class Use>
__device__ __forceinline__ void differentiate(const Normalization& norm, const Affine& affine,
                                              const float (&y)[2 * kPairs],
                                              const PackedRow& grad_output, Use use) {
  const auto in_pieces = [&](auto choose_activation) {
#pragma unroll
    for (int first = 0; first < kPairs; first += kPiece) {
      float2 d[kPiece], g[kPiece];
#pragma unroll
      for (int j = 0; j < kPiece; ++j) {
        d[j] = {y[2 * (first + j)] - affine.mean, y[2 * (first + j) + 1] - affine.mean};
        g[j] = unpack_pair<T>(grad_output[first + j]);
      }
      choose_activation([&](auto activation) {
#pragma unroll
        for (int j = 0; j < kPiece; ++j) {
          g[j] = {activation.gradient(fmaf(d[j].x, affine.gain, affine.shift), g[j].x),
                  activation.gradient(fmaf(d[j].y, affine.gain, affine.shift), g[j].y)};
        }
      });
#pragma unroll
      for (int j = 0; j < kPiece; ++j) use(first + j, d[j], g[j]);
    }
  };
  // The commonest one gets code without branches, in which the pieces overlap.
  if (norm.activation == Activation::kRelu) {
    in_pieces([](auto function) { function(Relu{}); });
  } else {
    in_pieces([&](auto function) { with_activation(norm, function); });
  }
}

template <class T, bool kWgmma>
__global__ void __launch_bounds__(kThinThreads<kWgmma, ThinPass::kSums>, 1)
    thin_sums_kernel(const __grid_constant__ ThinConv conv,
                     const __grid_constant__ Backward backward) {
  extern __shared__ __align__(128) uint4 shared[];
  const Normalization& norm = backward.norm;
  ThinLoop<T, kWgmma, ThinPass::kSums> loop(conv, shared);
  auto reader = loop.reader();
  float2 totals[2] = {};

  wait_for_previous_kernel();
  loop.prepare();
  loop.load_affines(norm);
  loop.run([&](const ThinChunk& chunk, const Accumulators& y, auto&) {
    const float sample_scale = sample_scale_of(norm, chunk);
    const uint32_t mask = chunk.pixel_mask();
    reader.read(backward.grad_output, chunk, [&](int r, const PackedRow& grad_output) {
      const Affine affine = loop.affine(r, sample_scale);
      float2 sums[2] = {};  // Two chains hide the adder's latency.
      differentiate<T, 8>(norm, affine, y[r], grad_output, [&](int j, float2 d, float2 g) {
        if (mask & 1u << 2 * j) sums[0] = {sums[0].x + g.x, fmaf(g.x, d.x, sums[0].y)};
        if (mask & 2u << 2 * j) sums[1] = {sums[1].x + g.y, fmaf(g.y, d.y, sums[1].y)};
      });
      totals[r].x = fmaf(sums[0].x + sums[1].x, sample_scale, totals[r].x);
      totals[r].y = fmaf(sums[0].y + sums[1].y, sample_scale, totals[r].y);
    });
  });

  // The sums follow the corrections in the workspace.
  float2* partials = static_cast<float2*>(backward.workspace) +
                     int64_t{1 + loop.worker()} * conv.shape.out_channels;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
#pragma unroll
    for (int distance = 1; distance < 4; distance *= 2) {
      totals[r].x += __shfl_down_sync(~0u, totals[r].x, distance);
      totals[r].y += __shfl_down_sync(~0u, totals[r].y, distance);
    }
    if (loop.channels.has(r) && threadIdx.x % 4 == 0) partials[loop.channels.index(r)] = totals[r];
  }
}

template <class T, bool kWgmma>
__global__ void __launch_bounds__(kThinThreads<kWgmma, ThinPass::kWeightGradient>, 1)
    thin_weight_gradient_kernel(const __grid_constant__ ThinConv conv,
                                const __grid_constant__ Backward backward, float4* partials) {
  extern __shared__ __align__(128) uint4 shared[];
  const Normalization& norm = backward.norm;
  ThinLoop<T, kWgmma, ThinPass::kWeightGradient> loop(conv, shared);
  auto reader = loop.reader();
  // The most that does not spill.
  constexpr int kPiece = kWgmma && std::is_same_v<T, __nv_bfloat16> ? 8 : 4;
  WeightGradient<T, kWgmma> gradient(conv.tiling, partials, loop.worker());

  // Batch statistics put the first pass before this one, so the weights are complete.
  if (!backward.batch_statistics) wait_for_previous_kernel();
  loop.prepare();
  if (backward.batch_statistics) wait_for_previous_kernel();
  float2* const corrections = loop.header().corrections;
  if (threadIdx.x < ThinTiling::kTileChannels) {
    const auto* merged = static_cast<const float2*>(backward.workspace) + loop.channels.first;
    const bool corrects = backward.batch_statistics && threadIdx.x < loop.channels.count;
    corrections[threadIdx.x] = corrects ? merged[threadIdx.x] : float2{};
  }
  loop.load_affines(norm);
  loop.run([&](const ThinChunk& chunk, const Accumulators& y, auto&) {
    const float sample_scale = sample_scale_of(norm, chunk);
    PackedChunk grad_y;
    reader.read(backward.grad_output, chunk, [&](int r, const PackedRow& grad_output) {
      const Affine affine = loop.affine(r, sample_scale);
      const float2 correction = corrections[loop.channels.in_block(r)];
      const auto correct = [&](float d, float g) {
        const float value = fmaf(affine.gain, g, -correction.x);
        // Without batch statistics, an infinite d must not meet the zero.
        return backward.batch_statistics ? fmaf(-correction.y, d, value) : value;
      };
      differentiate<T, kPiece>(norm, affine, y[r], grad_output, [&](int j, float2 d, float2 g) {
        grad_y[r][j] = pack_pair<T>(correct(d.x, g.x), correct(d.y, g.y));
      });
    });
    if (loop.channels.per_thread == 1) {
#pragma unroll
      for (uint32_t& word : grad_y[1]) word = 0;
    }
    keep_pixels(chunk, grad_y);
    gradient.add(chunk, grad_y);
  });
  gradient.flush();
}

constexpr int kMergeWarps = 16;

// A block adds up what one warp of every worker holds of one tap. Its own warps share the workers.
__global__ void __launch_bounds__(32 * kMergeWarps)
    merge_weight_gradient_kernel(const __grid_constant__ ThinConv conv,
                                 const ConvGradients gradients) {
  __shared__ float4 warp_sums[kMergeWarps][32];
  const ThinShape& shape = conv.shape;
  const ThinTiling& tiling = conv.tiling;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int workers = tiling.blocks * tiling.warpgroups;
  const int64_t worker_vectors = tiling.tap_count * kWarpgroupThreads;
  const float4* partials = static_cast<const float4*>(gradients.workspace) +
                           blockIdx.y * workers * worker_vectors + blockIdx.x * 32 + lane;

  wait_for_previous_kernel();
  float4 sum{};
#pragma unroll 8
  for (int worker = warp; worker < workers; worker += kMergeWarps) {
    const float4 partial = partials[worker * worker_vectors];
    sum = {sum.x + partial.x, sum.y + partial.y, sum.z + partial.z, sum.w + partial.w};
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
  const int column = tap.column + pixel_of_slot(tiling, slot);
  const int in_channel = channel_of_slot(tiling, tap.group, slot);
  if (in_block < tiling.tile_channels && channel < shape.out_channels &&
      column < shape.kernel_width && in_channel < shape.in_channels) {
    const Strides& strides = gradients.weight_strides;
    store(gradients.weight,
          channel * strides.outer + in_channel * strides.channel + tap.row * strides.row +
              column * strides.column,
          total);
  }
}

// Calls `function(T{}, wgmma)`, with the flag as std::bool_constant.
template <class Function>
void with_backward_variant(const ThinConv& conv, Function function) {
  with_flag(conv.wgmma, [&](auto wgmma) {
    conv.dtype == DType::kFloat16 ? function(__half{}, wgmma) : function(__nv_bfloat16{}, wgmma);
  });
}

}  // namespace

void launch_thin_sums(const Queue& queue, const ThinConv& conv, const Backward& backward) {
  with_backward_variant(conv, [&](auto element, auto wgmma) {
    launch_thin<thin_sums_kernel<decltype(element), wgmma()>>(queue, conv, backward);
  });
  launch_merge_sums(queue, backward, conv.tiling.partials());
}

void launch_thin_weight_gradient(const Queue& queue, const ThinConv& planned,
                                 const Backward& backward, const ConvGradients& gradients) {
  const ThinConv conv = for_weight_gradient(planned);
  with_backward_variant(conv, [&](auto element, auto wgmma) {
    using T = decltype(element);
    launch_thin<thin_weight_gradient_kernel<T, wgmma()>>(queue, conv, backward,
                                                         static_cast<float4*>(gradients.workspace));
    const dim3 grid(4 * conv.tiling.tap_count, conv.tiling.channel_tiles);
    launch<merge_weight_gradient_kernel>(queue, grid, 32 * kMergeWarps, 0, conv, gradients);
  });
}

}  // namespace fcb
