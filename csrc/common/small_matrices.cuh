// The Gram route's algebra: adding up a product's partials, and multiplying small float32 matrices.
#pragma once

#include <mma.h>

#include "common/elements.cuh"
#include "gram.h"

namespace fcb {

constexpr int kAlgebraThreads = 256;

// Adds one row of the partials over the splits, in float64 and in a fixed order, into `sums`, which
// is pitch() floats of shared memory. Run by the whole block, and ends with its barrier.
__device__ __forceinline__ void add_up_row(const PixelProduct& product, const float* partials,
                                           int row, float* sums) {
  __shared__ double parts[4][kAlgebraThreads];
  const int vectors = product.pitch() / 4, width = min(vectors, kAlgebraThreads);
  const int teams = kAlgebraThreads / width, team = threadIdx.x / width;
  for (int first = 0; first < vectors; first += width) {
    const int vector = first + threadIdx.x % width;
    double own[4] = {};
    if (team < teams && vector < vectors) {
      const float4* column = reinterpret_cast<const float4*>(partials) + row * vectors + vector;
#pragma unroll 8
      for (int split = team; split < product.splits; split += teams) {
        const float4 value = column[int64_t{split} * product.left.channels * vectors];
        own[0] += value.x, own[1] += value.y, own[2] += value.z, own[3] += value.w;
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

// Eight adjacent entries of a matrix.
struct Octet {
  float values[8] = {};

  template <class T>
  __device__ static Octet at(const T* address) {
    Octet octet;
    if constexpr (std::is_same_v<T, float>) {
      const float4* halves = reinterpret_cast<const float4*>(address);
      const float4 low = halves[0], high = halves[1];
      return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
    } else {
      unpack<T>(*reinterpret_cast<const uint4*>(address), octet.values);
    }
    return octet;
  }
};

struct alignas(32) SmallTile {
  static constexpr int kSize = GramAlgebra::kTile;
  static constexpr int kPitch = kSize + 4;
  float rows[kSize][kPitch];

  // A thread's octets are rows own_row() and own_row() + 32, from own_column().
  __device__ static int own_row() { return threadIdx.x / 8; }
  __device__ static int own_column() { return threadIdx.x % 8 * 8; }

  __device__ void put(int row, const Octet& octet) {
    const float* v = octet.values;
    auto* halves = reinterpret_cast<float4*>(&rows[row][own_column()]);
    halves[0] = {v[0], v[1], v[2], v[3]}, halves[1] = {v[4], v[5], v[6], v[7]};
  }
};

// One tile of left x right over k in [begin, end), in TF32, which holds a 16-bit left side exactly.
// With kSplitRight, the right side is taken in two parts and keeps 21 bits. `left(k, row, column)`
// and `right(k, row, column)` give an octet of the operand's tile that starts at k; the left one's
// rows run along k if kTransposed. Run by the whole block, and ends with its barrier.
template <bool kTransposed, bool kSplitRight, class Left, class Right>
__device__ __forceinline__ const SmallTile& multiply_small(int begin, int end, Left left,
                                                           Right right) {
  namespace wmma = nvcuda::wmma;
  using LeftLayout = std::conditional_t<kTransposed, wmma::col_major, wmma::row_major>;
  using Tf32 = wmma::precision::tf32;
  __shared__ SmallTile a, b;
  const int row = threadIdx.x / 64 * 16, column = threadIdx.x / 32 % 2 * 32;  // The warp's.
  wmma::fragment<wmma::accumulator, 16, 16, 8, float> sums[2];
  for (auto& fragment : sums) wmma::fill_fragment(fragment, 0);

  Octet next_a[2], next_b[2];
  const auto fetch = [&](int k) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      next_a[i] = left(k, SmallTile::own_row() + 32 * i, SmallTile::own_column());
      next_b[i] = right(k, SmallTile::own_row() + 32 * i, SmallTile::own_column());
    }
  };
  fetch(begin);
  for (int first = begin; first < end; first += SmallTile::kSize) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      a.put(SmallTile::own_row() + 32 * i, next_a[i]);
      b.put(SmallTile::own_row() + 32 * i, next_b[i]);
    }
    __syncthreads();
    if (first + SmallTile::kSize < end) fetch(first + SmallTile::kSize);
#pragma unroll
    for (int k = 0; k < SmallTile::kSize; k += 8) {
      wmma::fragment<wmma::matrix_a, 16, 16, 8, Tf32, LeftLayout> of_a;
      wmma::load_matrix_sync(of_a, kTransposed ? &a.rows[k][row] : &a.rows[row][k],
                             SmallTile::kPitch);
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        wmma::fragment<wmma::matrix_b, 16, 16, 8, Tf32, wmma::row_major> high, low;
        wmma::load_matrix_sync(low, &b.rows[k][column + 16 * j], SmallTile::kPitch);
#pragma unroll
        for (int i = 0; i < high.num_elements; ++i) {
          high.x[i] = wmma::__float_to_tf32(low.x[i]);
          low.x[i] -= high.x[i];
        }
        if constexpr (kSplitRight) wmma::mma_sync(sums[j], of_a, low, sums[j]);
        wmma::mma_sync(sums[j], of_a, high, sums[j]);
      }
    }
    __syncthreads();
  }
#pragma unroll
  for (int j = 0; j < 2; ++j) {
    wmma::store_matrix_sync(&a.rows[row][column + 16 * j], sums[j], SmallTile::kPitch,
                            wmma::mem_row_major);
  }
  __syncthreads();
  return a;
}

// Copies the part of a tile that lies inside a dense matrix to its place there.
__device__ __forceinline__ void store_tile(const SmallTile& tile, float* matrix, int first_row,
                                           int rows, int first_column, int columns) {
  const int column = threadIdx.x % 16 * 4;
  if (first_column + column >= columns) return;
  for (int row = threadIdx.x / 16; row < min(SmallTile::kSize, rows - first_row); row += 16) {
    *reinterpret_cast<float4*>(matrix + (first_row + row) * columns + first_column + column) =
        *reinterpret_cast<const float4*>(&tile.rows[row][column]);
  }
}

// W's octet, or zeros outside it.
template <class T>
__device__ __forceinline__ Octet weight_octet(const GramAlgebra& algebra, int row, int column) {
  if (row >= algebra.out_channels || column >= algebra.in_channels) return {};
  return Octet::at(static_cast<const T*>(algebra.weight) + row * algebra.in_channels + column);
}

}  // namespace fcb
