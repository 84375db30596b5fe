// From X^T X to the moments of y. conv/gram/params.h has the formulas.
#include "common/launch.cuh"
#include "conv/gram/small_matrices.cuh"

namespace fcb {
namespace {

// One block a row. With p the pivots, it leaves (X - p)^T X / M and, in the sum's column, mu - p.
// So S[i][j] = covariance[i][j] - (mu - p)[i] mu[j], in which little cancels. Each
// row is divided by its unit.
template <bool kManyRows>
__global__ void __launch_bounds__(kAlgebraThreads)
    covariance_kernel(const __grid_constant__ DenseWgrad wgrad, const float* partials,
                      float* covariance, const __grid_constant__ GramAlgebra algebra) {
  extern __shared__ float sums[];
  wait_for_previous_kernel();
  add_up_row<kManyRows>(wgrad, partials, blockIdx.x, sums);
  const float count = wgrad.left.pixels();
  for (int column = threadIdx.x; column < wgrad.pitch(); column += kAlgebraThreads) {
    covariance[blockIdx.x * wgrad.pitch() + column] = sums[column] / count;
  }
  if (threadIdx.x != 0) return;
  const float* extra = sums + wgrad.right.channels;
  const float unit = extra[DenseWgrad::kUnitColumn];
  const float offset = extra[DenseWgrad::kSumColumn] / count;
  const float mean = fmaf(offset, unit, extra[DenseWgrad::kPivotColumn]);
  algebra.input_mean[blockIdx.x] = mean;
  algebra.input_unit[blockIdx.x] = unit;
  const float variance = fmaf(-offset, mean, sums[blockIdx.x] / count);
  algebra.input_deviation[blockIdx.x] = sqrtf(fmaxf(variance, 0)) * sqrtf(unit);
}

// One block a tile of W S, with S in two parts of 11 bits. Each gives its columns' share of the
// squares; the first of a row of tiles also gives count and mean.
template <class T>
__global__ void __launch_bounds__(SmallProduct::kThreads, 2)
    gram_moments_kernel(const __grid_constant__ GramAlgebra algebra, const float* covariance,
                        int pitch, Moments* moments) {
  using Product = SmallProduct;
  __shared__ float mean_parts[Product::kRows][4 * Product::kWarps + 1];
  const int size = algebra.in_channels, last_row = algebra.out_channels - 1;
  const int first_row = blockIdx.y * Product::kRows, first_column = blockIdx.x * Product::kColumns;
  // S is symmetric, so a column's entries are read along a row.
  const float* const columns = covariance + min(first_column + 4 * Product::g(), size - 4) * pitch;
  Product product;
  float means[8] = {};

  wait_for_previous_kernel();
#pragma unroll 1
  for (int first = Product::warp() * Product::kDepth; first < size;
       first += Product::kWarps * Product::kDepth) {
    const bool inside = first + 8 * Product::t() < size;
    const int k = inside ? first + 8 * Product::t() : 0;
    const Octet mu = Octet::at(algebra.input_mean + k);
    Weights<T> weights[8];
    Octet entries[4];
    float offsets[4];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int row = min(first_row + 8 * Product::g() + i, last_row);
      weights[i] = inside ? Weights<T>::at(algebra, row, k) : Weights<T>{};
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      entries[j] = Octet::at(columns + j * pitch + k);
      offsets[j] = columns[j * pitch + size + DenseWgrad::kSumColumn];
    }
#pragma unroll
    for (int pair = 0; pair < 8; pair += 2) {
      float rows[2][8], high[2][4], low[2][4];
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        rows[i % 2][i / 2] = weights[i / 2][pair + i % 2];
        means[i / 2] = fmaf(rows[i % 2][i / 2], mu.values[pair + i % 2], means[i / 2]);
      }
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const int place = pair + j % 2;
        const float entry = fmaf(-offsets[j / 2], mu.values[place], entries[j / 2].values[place]);
        high[j % 2][j / 2] = round_to_tf32(entry);
        low[j % 2][j / 2] = entry - high[j % 2][j / 2];
      }
      product.add(rows, low);
      product.add(rows, high);
    }
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    mean_parts[8 * Product::g() + i][4 * Product::warp() + Product::t()] = means[i];
  }

  product.finish([&](int row, int column, const Octet& weighted) {
    const int channel = first_row + row;
    float variance = 0, mean = 0;
    if (channel <= last_row && first_column + column < size) {
      const auto weights = Weights<T>::at(algebra, channel, first_column + column);
      const Octet units = Octet::at(algebra.input_unit + first_column + column);
      store_octet(algebra.weighted_covariance + channel * size + first_column + column, weighted);
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        variance = fmaf(weights[j] * units.values[j], weighted.values[j], variance);
      }
    }
    variance += __shfl_xor_sync(~0u, variance, 1);
    variance += __shfl_xor_sync(~0u, variance, 2);
    if (column != 0 || channel > last_row) return;
    for (int part = 0; part < 4 * Product::kWarps; ++part) mean += mean_parts[row][part];
    const float count = algebra.pixels;
    moments[blockIdx.x * algebra.out_channels + channel] = {blockIdx.x == 0 ? count : 0, mean, 0,
                                                            count * variance};
  });
}

}  // namespace

void launch_gram_moments(const Stream& stream, const GramAlgebra& algebra, const DenseWgrad& wgrad,
                         const float* partials, float* covariance, Moments* moments) {
  with_flag(algebra.in_channels > 256, [&](auto has_many_rows) {
    launch<covariance_kernel<has_many_rows()>>(stream, algebra.in_channels, kAlgebraThreads,
                                               wgrad.pitch() * sizeof(float), wgrad, partials,
                                               covariance, algebra);
  });
  const dim3 tiles(algebra.column_tiles(), ceil_div(algebra.out_channels, SmallProduct::kRows));
  with_type(algebra.dtype, [&](auto element) {
    launch<gram_moments_kernel<decltype(element)>>(stream, tiles, SmallProduct::kThreads, 0,
                                                   algebra, static_cast<const float*>(covariance),
                                                   wgrad.pitch(), moments);
  });
}

}  // namespace fcb
