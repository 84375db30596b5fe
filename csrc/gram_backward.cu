// From g^T X to the parameters' gradients and the weights that give dX. gram.h has the formulas.
#include <cub/block/block_reduce.cuh>

#include "common/launch.cuh"
#include "common/normalization.cuh"
#include "common/small_matrices.cuh"

namespace fcb {
namespace {

// Every thread gets the result. A kernel may call it once for each `Merge`.
template <class Merge>
__device__ __forceinline__ float reduce_block(float value, Merge merge) {
  using Reduce = cub::BlockReduce<float, kAlgebraThreads>;
  __shared__ typename Reduce::TempStorage space;
  __shared__ float result;
  value = Reduce(space).Reduce(value, merge);
  if (threadIdx.x == 0) result = value;
  __syncthreads();
  return result;
}

struct Add {
  __device__ float operator()(float a, float b) const { return a + b; }
};

struct Larger {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// One block an output channel.
template <class T>
__global__ void __launch_bounds__(kAlgebraThreads)
    gram_gradients_kernel(const __grid_constant__ GramAlgebra algebra,
                          const __grid_constant__ PixelProduct product, const float* partials,
                          const __grid_constant__ Backward backward, T* grad_weight,
                          GramCoefficients* coefficients) {
  extern __shared__ float row[];  // Of g^T X, and then of P.
  const int channel = blockIdx.x, first = channel * algebra.in_channels;
  const Normalization& norm = backward.norm;
  wait_for_previous_kernel();
  const float rstd = norm.statistics[channel].rstd, gain = channel_affine(norm, channel).gain;
  add_up_row(product, partials, channel, row);

  const float sum = row[algebra.in_channels + PixelProduct::kSumColumn];
  float weighted = 0;
  for (int j = threadIdx.x; j < algebra.in_channels; j += kAlgebraThreads) {
    row[j] = fmaf(-sum, algebra.input_mean[j], row[j]);
    weighted = fmaf(static_cast<const T*>(algebra.weight)[first + j], row[j], weighted);
  }
  weighted = rstd * reduce_block(weighted, Add{});
  const float total_slope = -gain * (rstd * weighted);

  for (int j = threadIdx.x; grad_weight && j < algebra.in_channels; j += kAlgebraThreads) {
    grad_weight[first + j] =
        fmaf(gain, row[j], total_slope * algebra.weighted_covariance[first + j]);
  }
  if (threadIdx.x != 0) return;
  store(backward.grad_bn_bias, channel, norm.scale * sum);
  store(backward.grad_bn_weight, channel, norm.scale * weighted);
  store(backward.grad_bias, channel, 0);
  coefficients[channel] = {gain, total_slope / algebra.pixels, sum / algebra.pixels};
}

// One block a tile of V and a range of the output channels.
template <class T>
__global__ void __launch_bounds__(kAlgebraThreads)
    gram_curvature_kernel(const __grid_constant__ GramAlgebra algebra,
                          const GramCoefficients* coefficients, float* curvature) {
  constexpr int kTile = SmallTile::kSize;
  const int size = algebra.in_channels;
  const int first_row = blockIdx.y * kTile, first_column = blockIdx.x * kTile;
  const int range = round_up(ceil_div(algebra.out_channels, algebra.curvature_splits), kTile);
  const int begin = blockIdx.z * range;
  wait_for_previous_kernel();
  const SmallTile& tile = multiply_small</*kTransposed=*/true, /*kSplitRight=*/false>(
      begin, min(begin + range, algebra.out_channels),
      [&](int k, int row, int column) {
        return weight_octet<T>(algebra, k + row, first_row + column);
      },
      [&](int k, int row, int column) {
        Octet octet = weight_octet<T>(algebra, k + row, first_column + column);
        const float slope = k + row < algebra.out_channels ? coefficients[k + row].slope : 0;
#pragma unroll
        for (float& value : octet.values) value *= slope;
        return octet;
      });
  store_tile(tile, curvature + blockIdx.z * size * size, first_row, size, first_column, size);
}

// One block an input channel. Its constant comes from U and V as they are rounded, so that the
// columns of dX still sum to zero.
template <class T>
__global__ void __launch_bounds__(kAlgebraThreads)
    gram_input_weights_kernel(const __grid_constant__ GramAlgebra algebra,
                              const GramCoefficients* coefficients, const float* curvature,
                              const GramInputWeights weights) {
  const int channel = blockIdx.x, size = algebra.in_channels;
  T* const of_gradient = static_cast<T*>(weights.of_gradient) + channel * algebra.out_channels;
  T* const of_input = static_cast<T*>(weights.of_input) + channel * size;
  // Calls `use(entry, its place, the mean of what it multiplies)`.
  const auto for_each_entry = [&](auto use) {
#pragma unroll 4
    for (int k = threadIdx.x; k < algebra.out_channels; k += kAlgebraThreads) {
      const float weight = static_cast<const T*>(algebra.weight)[k * size + channel];
      const GramCoefficients of_channel = coefficients[k];
      use(of_channel.gain * weight, of_gradient + k, of_channel.mean_gradient);
    }
    for (int k = threadIdx.x; k < size; k += kAlgebraThreads) {
      float entry = 0;
#pragma unroll 8
      for (int split = 0; split < algebra.curvature_splits; ++split) {
        entry += curvature[(split * size + channel) * size + k];
      }
      use(entry, of_input + k, algebra.input_mean[k]);
    }
  };

  wait_for_previous_kernel();
  int exponent = 0;
  if constexpr (std::is_same_v<T, __half>) {  // V would underflow: move the peak to [2^14, 2^15).
    float peak = 0;
    for_each_entry([&](float entry, T*, float) { peak = fmaxf(peak, fabsf(entry)); });
    exponent = min(14 + 127 - (__float_as_int(reduce_block(peak, Larger{})) >> 23), 100);
  }
  const float scale = ldexpf(1, exponent);
  float constant = 0;
  for_each_entry([&](float entry, T* place, float mean) {
    const T rounded = entry * scale;
    *place = rounded;
    constant = fmaf(rounded, mean, constant);
  });
  constant = reduce_block(constant, Add{});
  if (threadIdx.x == 0) weights.statistics[channel] = {constant, ldexpf(1, -exponent)};
}

// One block a row of the input at a time.
__global__ void spread_kernel(const __grid_constant__ Patches patches, Divisor vectors,
                              Divisor stride, const uint4* gathered, uint4* spread) {
  const int row_vectors = patches.width.size * vectors.value;
  wait_for_previous_kernel();
  for (int index = blockIdx.x; index < patches.batch * patches.height.size; index += gridDim.x) {
    const int sample = index / patches.height.size, row = index % patches.height.size;
    const bool row_is_seen = row % patches.height.stride == 0;
    const int first_pixel =
        sample * patches.out_pixels.value + row / patches.height.stride * patches.out_width.value;
#pragma unroll 4
    for (int i = threadIdx.x; i < row_vectors; i += blockDim.x) {
      const int column = vectors.divide(i), out_column = stride.divide(column);
      uint4 value{};
      if (row_is_seen && out_column * stride.value == column) {
        value = gathered[int64_t{first_pixel + out_column - column} * vectors.value + i];
      }
      spread[int64_t{index} * row_vectors + i] = value;
    }
  }
}

}  // namespace

void launch_gram_gradients(const Queue& queue, const GramAlgebra& algebra,
                           const PixelProduct& product, const float* partials,
                           const Backward& backward, void* grad_weight,
                           GramCoefficients* coefficients) {
  with_16_bit_type(algebra.dtype, [&](auto element) {
    using T = decltype(element);
    launch<gram_gradients_kernel<T>>(queue, algebra.out_channels, kAlgebraThreads,
                                     product.pitch() * sizeof(float), algebra, product, partials,
                                     backward, static_cast<T*>(grad_weight), coefficients);
  });
}

void launch_gram_input_weights(const Queue& queue, const GramAlgebra& algebra,
                               const GramCoefficients* coefficients, float* curvature,
                               const GramInputWeights& weights) {
  const dim3 tiles(algebra.in_tiles(), algebra.in_tiles(), algebra.curvature_splits);
  with_16_bit_type(algebra.dtype, [&](auto element) {
    using T = decltype(element);
    launch<gram_curvature_kernel<T>>(queue, tiles, kAlgebraThreads, 0, algebra, coefficients,
                                     curvature);
    launch<gram_input_weights_kernel<T>>(queue, algebra.in_channels, kAlgebraThreads, 0, algebra,
                                         coefficients, static_cast<const float*>(curvature),
                                         weights);
  });
}

void launch_spread(const Queue& queue, const Patches& patches, const void* gathered, void* spread) {
  constexpr int kThreads = 256, kMostBlocks = 1 << 20;
  launch<spread_kernel>(queue, std::min(patches.batch * patches.height.size, kMostBlocks), kThreads,
                        0, patches, Divisor(patches.channels / 8), Divisor(patches.width.stride),
                        static_cast<const uint4*>(gathered), static_cast<uint4*>(spread));
}

}  // namespace fcb
