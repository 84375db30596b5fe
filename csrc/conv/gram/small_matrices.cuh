// The Gram route's algebra: adding up a product's partials, and multiplying small float32 matrices.
#pragma once

#include <cute/arch/mma_sm80.hpp>

#include "common/elements.cuh"
#include "conv/gram/params.h"

namespace fcb {

constexpr int kAlgebraThreads = 256;

// Adds one row of the partials over the splits, in float64 and in a fixed order, into `sums`, which
// is pitch() floats of shared memory. Run by the whole block, and ends with its barrier. Many rows
// have few partials each, and need the registers for more blocks.
template <bool kManyRows>
__device__ __forceinline__ void add_up_row(const DenseWgrad& wgrad, const float* partials, int row,
                                           float* sums) {
  constexpr int kInFlight = kManyRows ? 6 : 20;
  __shared__ double parts[4][kAlgebraThreads];
  const int vectors = wgrad.pitch() / 4, width = min(vectors, kAlgebraThreads);
  const int teams = kAlgebraThreads / width, team = threadIdx.x / width;
  for (int first = 0; first < vectors; first += width) {
    const int vector = first + threadIdx.x % width;
    double own[4] = {};
    if (team < teams && vector < vectors) {
      const float4* column = reinterpret_cast<const float4*>(partials) + row * vectors + vector;
#pragma unroll 1
      for (int split = team; split < wgrad.split_k; split += kInFlight * teams) {
        float4 values[kInFlight] = {};
#pragma unroll
        for (int k = 0; k < kInFlight; ++k) {
          const int64_t other = split + k * teams;
          if (other < wgrad.split_k) values[k] = column[other * wgrad.left.channels * vectors];
        }
#pragma unroll
        for (int k = 0; k < kInFlight; ++k) {
          if (split + k * teams >= wgrad.split_k) break;
          own[0] += values[k].x, own[1] += values[k].y, own[2] += values[k].z,
              own[3] += values[k].w;
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) parts[i][threadIdx.x] = own[i];
    __syncthreads();
    for (int i = threadIdx.x; i < 4 * min(width, vectors - first); i += kAlgebraThreads) {
      double total = 0;
      for (int other = 0; other < teams; ++other) total += parts[i % 4][other * width + i / 4];
      sums[4 * first + i] = total;
    }
    __syncthreads();
  }
}

// Adjacent entries of W, as they are in memory.
template <class T, int kCount = 8>
struct alignas(kCount * sizeof(T) < kVectorBytes ? kCount * sizeof(T) : kVectorBytes) Weights {
  uint32_t words[kCount * sizeof(T) / 4];

  __device__ static Weights at(const GramAlgebra& algebra, int row, int column) {
    return static_cast<const Weights*>(
        algebra.weight)[(row * algebra.in_channels + column) / kCount];
  }

  // As the convolution multiplies it.
  __device__ float operator[](int i) const {
    if constexpr (kIsFloat32<T>) {
      return round_to_tf32(__uint_as_float(words[i]));
    } else {
      const float2 pair = unpack_pair<T>(words[i / 2]);
      return i % 2 ? pair.y : pair.x;
    }
  }
};

// Eight adjacent entries of a matrix.
struct Octet {
  float values[8];

  __device__ static Octet at(const float* address) {
    const float4* halves = reinterpret_cast<const float4*>(address);
    const float4 low = halves[0], high = halves[1];
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }
};

// A 64 x 32 tile of a product in TF32, which holds the convolution's operands exactly. The matrices
// are so small that latency is all: operands go from the L2 cache straight into registers, and a
// block's warps share out the sum. Lane 4 g + t brings rows 8 g + i and columns 4 g + j, at two
// places in the sum that depend on t alone.
class SmallProduct {
 public:
  static constexpr int kWarps = 4, kThreads = 32 * kWarps;
  static constexpr int kRows = GramAlgebra::kTileRows, kColumns = GramAlgebra::kTileColumns;
  static constexpr int kDepth = 32;  // Of a warp's turn at the sum.

  __device__ static int warp() { return threadIdx.x / 32; }
  __device__ static int g() { return threadIdx.x % 32 / 4; }
  __device__ static int t() { return threadIdx.x % 4; }

  __device__ __forceinline__ void add(const float (&rows)[2][8], const float (&columns)[2][4]) {
    const auto bits = [](float value) { return __float_as_uint(value); };
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        float &d0 = sums_[i][j], &d1 = sums_[i][j + 4];
        float &d2 = sums_[i + 1][j], &d3 = sums_[i + 1][j + 4];
        cute::SM80_16x8x8_F32TF32TF32F32_TN::fma(
            d0, d1, d2, d3, bits(rows[0][i]), bits(rows[0][i + 1]), bits(rows[1][i]),
            bits(rows[1][i + 1]), bits(columns[0][j]), bits(columns[1][j]), d0, d1, d2, d3);
      }
    }
  }

  // Adds up the warps, and calls `use(row, column, octet)` for two octets of the tile. The four
  // lanes of a quad have one row. Run by the whole block.
  template <class Use>
  __device__ __forceinline__ void finish(Use use) const {
    __shared__ float4 parts[kWarps][8][2][32];
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float* four = &sums_[i / 2][i % 2 * 4];
      parts[warp()][i / 2][i % 2][lane] = {four[0], four[1], four[2], four[3]};
    }
    __syncthreads();
#pragma unroll
    for (int i = warp(), turn = 0; turn < 2; ++turn, i += kWarps) {
      Octet total{};
#pragma unroll
      for (int part = 0; part < 2 * kWarps; ++part) {
        const float4 four = parts[part / 2][i][part % 2][lane];
        float* into = &total.values[part % 2 * 4];
        into[0] += four.x, into[1] += four.y, into[2] += four.z, into[3] += four.w;
      }
      use(8 * g() + i, 8 * t(), total);
    }
  }

 private:
  float sums_[8][8] = {};  // Rows 8 g + i, columns 8 t + j.
};

__device__ __forceinline__ void store_octet(float* address, const Octet& octet) {
  const float* v = octet.values;
  float4* halves = reinterpret_cast<float4*>(address);
  halves[0] = {v[0], v[1], v[2], v[3]}, halves[1] = {v[4], v[5], v[6], v[7]};
}

// Rounds the entries to operands of the dense family, and stores them.
template <class T>
__device__ __forceinline__ void store_operands(T* address, Octet& octet) {
  if constexpr (kIsFloat32<T>) {
#pragma unroll
    for (float& value : octet.values) value = round_to_tf32(value);
    store_octet(address, octet);
  } else {
    unpack<T>(*reinterpret_cast<uint4*>(address) = pack<T>(octet.values), octet.values);
  }
}

}  // namespace fcb
