// The thin wgrad: sums grad_y times the input over a warpgroup's chunks, for a block's filters.
//
// The product is [channel][position] x [position][slot of a tap]. Its left operand is a PackedChunk
// as it stands, and its right operand the cells that the convolution read, transposed. Of each tap,
// lane 4 g + t holds slots 2 t and 2 t + 1 of its two channels. The sums stay in registers, and
// move to the warpgroup's partials in global memory now and then: a float4 for each tap and thread.
#pragma once

#include "conv/thin/product.cuh"
#include "conv/thin/read_pixels.cuh"

namespace fcb {

template <class T, bool kWgmma>
class ThinWgrad {
 public:
  // `partials` is [channel tiles][workers][taps][threads of a warpgroup].
  __device__ ThinWgrad(const ThinTiling& tiling, float4* partials, int worker)
      : tiling_(tiling), partials_(partials), worker_(worker) {}

  // `grad_y` must be zero at the positions that are no pixels.
  __device__ __forceinline__ void add(const ThinChunk& chunk, PackedChunk& grad_y) {
    if (chunks_ == kMostChunks || !chunk.usable) flush();
    if (!chunk.usable) return add_plainly(chunk, grad_y);
    if constexpr (kWgmma) {
      add_wgmma(chunk.cells, grad_y);
    } else {
      add_mma(chunk.cells, grad_y);
    }
    ++chunks_;
  }

  __device__ __forceinline__ void flush() {
    float4* const partials = own_partials();
#pragma unroll
    for (int index = 0; index < kMaxRuns; ++index) {
      const ThinTiling::TapRun& run = tiling_.runs[index];
#pragma unroll
      for (int tap = 0; tap < kRunTaps; ++tap) {
        float* sums = sums_[index] + 4 * tap;
        if (tap < run.taps) {
          float4& partial = partials[(run.first_tap + tap) * kWarpgroupThreads];
          const float4 old = flushed_ ? partial : float4{};
          partial = {old.x + sums[0], old.y + sums[1], old.z + sums[2], old.w + sums[3]};
        }
        sums[0] = sums[1] = sums[2] = sums[3] = 0;
      }
    }
    chunks_ = 0, flushed_ = true;
  }

 private:
  static constexpr int kMaxRuns = ThinTiling::kMaxRuns, kRunTaps = ThinTiling::kRunTaps;
  static constexpr int kFewRuns = 3;
  static constexpr bool kHalf = std::is_same_v<T, __half>;
  // Tensor cores truncate as they accumulate. Over this many chunks, that loses at most 2^-13.
  static constexpr int kMostChunks = 128;
  using RunSums = float[4 * kRunTaps];

  __device__ float4* own_partials() const {
    const int64_t worker = blockIdx.y * tiling_.partials() + worker_;
    return partials_ + worker * tiling_.tap_count * kWarpgroupThreads +
           fresh_thread_index() % kWarpgroupThreads;
  }

  // Positions 8 j to 8 j + 15, for one run.
  template <int... kIndex>
  __device__ __forceinline__ static void wgmma(const PackedChunk& grad_y, int j, uint64_t input,
                                               RunSums& sums,
                                               std::integer_sequence<int, kIndex...>) {
    namespace gmma = cute::SM90::GMMA;
    using Instruction =
        std::conditional_t<kHalf, gmma::MMA_64x32x16_F32F16F16_RS<gmma::Major::K, gmma::Major::MN>,
                           gmma::MMA_64x32x16_F32BF16BF16_RS<gmma::Major::K, gmma::Major::MN>>;
    Instruction::fma(grad_y[0][j], grad_y[1][j], grad_y[0][j + 1], grad_y[1][j + 1], input,
                     sums[kIndex]...);
  }

  // Eight cells are a transposed core matrix. The sums of absent taps and runs are never used.
  __device__ __forceinline__ void add_wgmma(const uint4* cells, PackedChunk& grad_y) {
#ifdef CUTE_ARCH_MMA_SM90A_ENABLED
    const uint32_t first = uniform(shared_address(cells) / kVectorBytes) | 8 << 16;
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i) cute::warpgroup_fence_operand(grad_y[i % 2][i / 2]);
    // Runs take turns, since a product waits for the last one into the same sums. A branch among
    // them would make ptxas serialise them all.
    const auto multiply = [&](auto runs) {
      cute::warpgroup_arrive();
#pragma unroll
      for (int j = 0; j < kPairs; j += 2) {
#pragma unroll
        for (int index = 0; index < runs; ++index) {
          const ThinTiling::TapRun& run = tiling_.runs[index];
          wgmma(grad_y, j, (first + run.input + 8 * j) | uint64_t{run.spacing} << 32, sums_[index],
                std::make_integer_sequence<int, 4 * kRunTaps>{});
        }
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<0>();
    };
    if (tiling_.run_count <= kFewRuns) {
      multiply(std::integral_constant<int, kFewRuns>{});
    } else {
      multiply(std::integral_constant<int, kMaxRuns>{});
    }
#pragma unroll
    for (int i = 0; i < kMaxRuns * 4 * kRunTaps; ++i) {
      cute::warpgroup_fence_operand(sums_[i % kMaxRuns][i / kMaxRuns]);
    }
#endif
  }

  // One ldmatrix brings 16 positions of two taps.
  __device__ __forceinline__ void add_mma(const uint4* cells, const PackedChunk& grad_y) {
    const int lane = fresh_thread_index() % 32;
#pragma unroll
    for (int index = 0; index < kMaxRuns; ++index) {
      const ThinTiling::TapRun& run = tiling_.runs[index];
#pragma unroll
      for (int tap = 0; tap < kRunTaps; tap += 2) {
        if (tap >= run.taps) break;
        const uint4* rows = cells + run.input + (tap + lane / 16) * run.spacing + lane % 16;
#pragma unroll
        for (int j = 0; j < kPairs; j += 2) {
          uint32_t b[4];
          load_matrices<true>(rows + 8 * j, b);
#pragma unroll
          for (int k = 0; k < 2; ++k) {
            float* d = sums_[index] + 4 * (tap + k);
            MmaSync<T>::fma(d[0], d[1], d[2], d[3], grad_y[0][j], grad_y[1][j], grad_y[0][j + 1],
                            grad_y[1][j + 1], b[2 * k], b[2 * k + 1], d[0], d[1], d[2], d[3]);
          }
        }
      }
    }
  }

  // For tiles with infinities or NaN, which must not meet the zeros of positions that are no
  // pixels. Slow: each lane goes through the positions of its whole quad.
  __device__ __forceinline__ void add_plainly(const ThinChunk& chunk, const PackedChunk& grad_y) {
    const uint32_t own_mask = chunk.pixel_mask();
#pragma unroll 1
    for (int i = 0; i < tiling_.run_count * kRunTaps * 4; ++i) {
      const ThinTiling::TapRun& run = tiling_.runs[i / 4 / kRunTaps];
      const int tap = i / 4 % kRunTaps, source = i % 4;
      if (tap >= run.taps) continue;
      const uint4* cells = chunk.cells + run.input + tap * run.spacing + 2 * source;
      const uint32_t mask = __shfl_sync(~0u, own_mask, source, 4);
      float4& partial = own_partials()[(run.first_tap + tap) * kWarpgroupThreads];
      float4 sum = partial;
#pragma unroll
      for (int j = 0; j < kPairs; ++j) {
        const float2 first = unpack_pair<T>(__shfl_sync(~0u, grad_y[0][j], source, 4));
        const float2 second = unpack_pair<T>(__shfl_sync(~0u, grad_y[1][j], source, 4));
        const auto add_position = [&](int k, float a, float b) {
          const uint32_t word =
              reinterpret_cast<const uint32_t*>(cells + 8 * j + k)[threadIdx.x % 4];
          const float2 x = unpack_pair<T>(mask & 1u << (2 * j + k) ? word : 0);
          sum = {fmaf(a, x.x, sum.x), fmaf(a, x.y, sum.y), fmaf(b, x.x, sum.z),
                 fmaf(b, x.y, sum.w)};
        };
        add_position(0, first.x, second.x);
        add_position(1, first.y, second.y);
      }
      partial = sum;
    }
  }

  const ThinTiling& tiling_;
  float4* const partials_;
  const int worker_;
  RunSums sums_[kMaxRuns] = {};
  int chunks_ = 0;  // In `sums_`.
  bool flushed_ = false;
};

}  // namespace fcb
