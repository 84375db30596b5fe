// From X^T X to the moments of y. gram.h has the formulas.
#include "common/launch.cuh"
#include "common/small_matrices.cuh"

namespace fcb {
namespace {

// One block a row. With p the pivots, it leaves (X - p)^T X / M and, in the sum's column, mu - p.
// So S[i][j] = covariance[i][j] - (mu - p)[i] mu[j], in which little cancels.
__global__ void __launch_bounds__(kAlgebraThreads)
    covariance_kernel(const __grid_constant__ PixelProduct product, const float* partials,
                      float* covariance, float* input_mean) {
  extern __shared__ float sums[];
  wait_for_previous_kernel();
  add_up_row(product, partials, blockIdx.x, sums);
  const float count = product.left.pixels();
  for (int column = threadIdx.x; column < product.pitch(); column += kAlgebraThreads) {
    covariance[blockIdx.x * product.pitch() + column] = sums[column] / count;
  }
  if (threadIdx.x != 0) return;
  const float* extra = sums + product.right.channels;
  input_mean[blockIdx.x] =
      extra[PixelProduct::kPivotColumn] + extra[PixelProduct::kSumColumn] / count;
}

// One block a tile of W S. Each gives its columns' share of the squares; the first of a row of
// tiles also gives count and mean.
template <class T>
__global__ void __launch_bounds__(kAlgebraThreads)
    gram_moments_kernel(const __grid_constant__ GramAlgebra algebra, const float* covariance,
                        int pitch, Moments* moments) {
  const int in_channels = algebra.in_channels;
  const int first_row = blockIdx.y * SmallTile::kSize, first_column = blockIdx.x * SmallTile::kSize;
  const int own_column = first_column + SmallTile::own_column();
  wait_for_previous_kernel();
  const Octet mu = own_column < in_channels ? Octet::at(algebra.input_mean + own_column) : Octet{};

  float mean[2] = {};
  const SmallTile& tile = multiply_small</*kTransposed=*/false, /*kSplitRight=*/true>(
      0, in_channels,
      [&](int k, int row, int column) {
        const Octet weights = weight_octet<T>(algebra, first_row + row, k + column);
        if (blockIdx.x == 0 && k + column < in_channels) {
          const Octet means = Octet::at(algebra.input_mean + k + column);
          float sum = 0;
#pragma unroll
          for (int i = 0; i < 8; ++i) sum = fmaf(weights.values[i], means.values[i], sum);
          (row < 32 ? mean[0] : mean[1]) += sum;
        }
        return weights;
      },
      [&](int k, int row, int) {
        if (k + row >= in_channels || own_column >= in_channels) return Octet{};
        const float* entries = covariance + (k + row) * pitch;
        const float offset = entries[in_channels + PixelProduct::kSumColumn];
        Octet octet = Octet::at(entries + own_column);
#pragma unroll
        for (int i = 0; i < 8; ++i) octet.values[i] = fmaf(-offset, mu.values[i], octet.values[i]);
        return octet;
      });
  store_tile(tile, algebra.weighted_covariance, first_row, algebra.out_channels, first_column,
             in_channels);

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = SmallTile::own_row() + 32 * half;
    const Octet weights = weight_octet<T>(algebra, first_row + row, own_column);
    float variance = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      variance = fmaf(weights.values[i], tile.rows[row][SmallTile::own_column() + i], variance);
    }
#pragma unroll
    for (int distance = 1; distance < 8; distance *= 2) {
      variance += __shfl_xor_sync(~0u, variance, distance);
      mean[half] += __shfl_xor_sync(~0u, mean[half], distance);
    }
    if (SmallTile::own_column() == 0 && first_row + row < algebra.out_channels) {
      const float count = algebra.pixels;
      moments[blockIdx.x * algebra.out_channels + first_row + row] = {
          blockIdx.x == 0 ? count : 0, mean[half], 0, count * variance};
    }
  }
}

}  // namespace

void launch_gram_moments(const Queue& queue, const GramAlgebra& algebra,
                         const PixelProduct& product, const float* partials, float* covariance,
                         Moments* moments) {
  launch<covariance_kernel>(queue, algebra.in_channels, kAlgebraThreads,
                            product.pitch() * sizeof(float), product, partials, covariance,
                            algebra.input_mean);
  const dim3 tiles(algebra.in_tiles(), ceil_div(algebra.out_channels, GramAlgebra::kTile));
  with_16_bit_type(algebra.dtype, [&](auto element) {
    launch<gram_moments_kernel<decltype(element)>>(queue, tiles, kAlgebraThreads, 0, algebra,
                                                   static_cast<const float*>(covariance),
                                                   product.pitch(), moments);
  });
}

}  // namespace fcb
