// From g^T X to the parameters' gradients and the weights that give dX. gram.h has the formulas.
#include <cub/block/block_reduce.cuh>

#include "common/launch.cuh"
#include "common/normalization.cuh"
#include "common/small_matrices.cuh"

namespace fcb {
namespace {

// Every thread gets the result. A kernel may call it once for each `Merge`.
template <class Value, class Merge>
__device__ __forceinline__ Value reduce_block(Value value, Merge merge) {
  using Reduce = cub::BlockReduce<Value, kAlgebraThreads>;
  __shared__ typename Reduce::TempStorage space;
  __shared__ Value result;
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

template <class Merge>
struct EachOfOctet {
  __device__ Octet operator()(Octet a, const Octet& b) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) a.values[i] = Merge{}(a.values[i], b.values[i]);
    return a;
  }
};

// One block an output channel.
template <class T>
__global__ void __launch_bounds__(kAlgebraThreads)
    gram_gradients_kernel(const __grid_constant__ GramAlgebra algebra,
                          const __grid_constant__ PixelProduct product, const float* partials,
                          const __grid_constant__ Backward backward, const Vector grad_weight,
                          GramCoefficients* coefficients) {
  extern __shared__ float row[];  // Of g^T X, and then of P.
  const int channel = blockIdx.x, first = channel * algebra.in_channels;
  const Normalization& norm = backward.norm;
  wait_for_previous_kernel();
  for (int j = 8 * threadIdx.x; j < algebra.in_channels; j += 8 * kAlgebraThreads) {
    prefetch(static_cast<const T*>(algebra.weight) + first + j);
    prefetch(algebra.weighted_covariance + first + j);
  }
  add_up_row(product, partials, channel, row);
  const float rstd = norm.statistics[channel].rstd, gain = channel_affine(norm, channel).gain;

  const float sum = row[algebra.in_channels + PixelProduct::kSumColumn];
  float weighted = 0;
  for (int j = threadIdx.x; j < algebra.in_channels; j += kAlgebraThreads) {
    row[j] = fmaf(-sum, algebra.input_mean[j], row[j]);
    weighted = fmaf(static_cast<const T*>(algebra.weight)[first + j], row[j], weighted);
  }
  weighted = rstd * reduce_block(weighted, Add{});
  const float total_slope = -gain * (rstd * weighted);

  for (int j = threadIdx.x; grad_weight.data && j < algebra.in_channels; j += kAlgebraThreads) {
    store(grad_weight, first + j,
          fmaf(gain, row[j], total_slope * algebra.weighted_covariance[first + j]));
  }
  if (threadIdx.x != 0) return;
  store(backward.grad_bn_bias, channel, norm.scale * sum);
  store(backward.grad_bn_weight, channel, norm.scale * weighted);
  store(backward.grad_bias, channel, 0);
  coefficients[channel] = {gain, total_slope / algebra.pixels, sum / algebra.pixels};
}

// One block a tile of V and a share of the output channels.
template <class T>
__global__ void __launch_bounds__(SmallProduct::kThreads, 3)
    gram_curvature_kernel(const __grid_constant__ GramAlgebra algebra,
                          const GramCoefficients* coefficients, float* curvature) {
  using Product = SmallProduct;
  constexpr int kPlaces = Product::kDepth / 4;
  const int size = algebra.in_channels;
  const int first_row = blockIdx.y * Product::kRows, first_column = blockIdx.x * Product::kColumns;
  const int own_row = min(first_row + 8 * Product::g(), size - 8);
  const int own_column = min(first_column + 4 * Product::g(), size - 4);
  Product product;

  wait_for_previous_kernel();
#pragma unroll 1
  for (int first = (blockIdx.z * Product::kWarps + Product::warp()) * Product::kDepth;
       first < algebra.out_channels; first += gridDim.z * Product::kWarps * Product::kDepth) {
    uint4 of_rows[kPlaces];
    uint2 of_columns[kPlaces];
    float slopes[kPlaces];
#pragma unroll
    for (int place = 0; place < kPlaces; ++place) {
      const int k = first + 4 * place + Product::t(), channel = min(k, algebra.out_channels - 1);
      of_rows[place] = weight_vector(algebra, channel, own_row);
      of_columns[place] =
          static_cast<const uint2*>(algebra.weight)[(channel * size + own_column) / 4];
      slopes[place] = k == channel ? coefficients[channel].slope : 0;
    }
#pragma unroll
    for (int pair = 0; pair < kPlaces; pair += 2) {
      float rows[2][8], columns[2][4];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        unpack<T>(of_rows[pair + i], rows[i]);
        const Octet four = Octet::of<T>({of_columns[pair + i].x, of_columns[pair + i].y});
#pragma unroll
        for (int j = 0; j < 4; ++j)
          columns[i][j] = round_to_tf32(slopes[pair + i] * four.values[j]);
      }
      product.add(rows, columns);
    }
  }
  product.finish([&](int row, int column, const Octet& octet) {
    row += first_row, column += first_column;
    if (row >= size || column >= size) return;
    store_octet(curvature + (blockIdx.z * size + row) * size + column, octet);
  });
}

// One block for 8 input channels. Their constants come from U and V as they are rounded, so that
// the columns of dX still sum to zero.
template <class T>
__global__ void __launch_bounds__(kAlgebraThreads)
    gram_input_weights_kernel(const __grid_constant__ GramAlgebra algebra,
                              const GramCoefficients* coefficients, const float* curvature,
                              const GramInputWeights weights) {
  const int first = 8 * blockIdx.x, size = algebra.in_channels;
  // Calls `use(a column's 8 entries, their matrix, its width, the column, its operand's mean)`.
  const auto for_each_column = [&](auto use) {
    constexpr int kInFlight = 4;
    for (int k = threadIdx.x; k < algebra.out_channels; k += kInFlight * kAlgebraThreads) {
      uint4 vectors[kInFlight];
      GramCoefficients of_channels[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int channel = min(k + i * kAlgebraThreads, algebra.out_channels - 1);
        vectors[i] = weight_vector(algebra, channel, first), of_channels[i] = coefficients[channel];
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (k + i * kAlgebraThreads >= algebra.out_channels) break;
        Octet entries = Octet::of<T>(vectors[i]);
#pragma unroll
        for (float& entry : entries.values) entry *= of_channels[i].gain;
        use(entries, weights.of_gradient, algebra.out_channels, k + i * kAlgebraThreads,
            of_channels[i].mean_gradient);
      }
    }
    for (int k = threadIdx.x; k < size; k += kAlgebraThreads) {
      Octet entries{};
#pragma unroll
      for (int split = 0; split < GramAlgebra::kMaxCurvatureSplits; ++split) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const float* entry = curvature + (split * size + first + i) * size + k;
          entries.values[i] += split < algebra.curvature_splits ? *entry : 0;
        }
      }
      use(entries, weights.of_input, size, k, algebra.input_mean[k]);
    }
  };

  wait_for_previous_kernel();
  Octet scales{{1, 1, 1, 1, 1, 1, 1, 1}}, constants{};
  if constexpr (std::is_same_v<T, __half>) {  // V would underflow: move each peak to [2^14, 2^15).
    Octet peaks{};
    for_each_column([&](const Octet& entries, auto...) {
#pragma unroll
      for (int i = 0; i < 8; ++i)
        peaks.values[i] = fmaxf(peaks.values[i], fabsf(entries.values[i]));
    });
    peaks = reduce_block(peaks, EachOfOctet<Larger>{});
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      scales.values[i] = ldexpf(1, min(14 + 127 - (__float_as_int(peaks.values[i]) >> 23), 100));
    }
  }
  for_each_column([&](const Octet& entries, void* matrix, int width, int column, float mean) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const T rounded = entries.values[i] * scales.values[i];
      static_cast<T*>(matrix)[(first + i) * width + column] = rounded;
      constants.values[i] = fmaf(rounded, mean, constants.values[i]);
    }
  });
  constants = reduce_block(constants, EachOfOctet<Add>{});
  if (threadIdx.x != 0) return;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    weights.statistics[first + i] = {constants.values[i], quick_reciprocal(scales.values[i])};
  }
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
                           const Backward& backward, const Vector& grad_weight,
                           GramCoefficients* coefficients) {
  with_16_bit_type(algebra.dtype, [&](auto element) {
    using T = decltype(element);
    launch<gram_gradients_kernel<T>>(queue, algebra.out_channels, kAlgebraThreads,
                                     product.pitch() * sizeof(float), algebra, product, partials,
                                     backward, grad_weight, coefficients);
  });
}

void launch_gram_input_weights(const Queue& queue, const GramAlgebra& algebra,
                               const GramCoefficients* coefficients, float* curvature,
                               const GramInputWeights& weights) {
  const dim3 tiles(algebra.column_tiles(), ceil_div(algebra.in_channels, SmallProduct::kRows),
                   algebra.curvature_splits);
  with_16_bit_type(algebra.dtype, [&](auto element) {
    using T = decltype(element);
    launch<gram_curvature_kernel<T>>(queue, tiles, SmallProduct::kThreads, 0, algebra, coefficients,
                                     curvature);
    launch<gram_input_weights_kernel<T>>(queue, algebra.in_channels / 8, kAlgebraThreads, 0,
                                         algebra, coefficients,
                                         static_cast<const float*>(curvature), weights);
  });
}

void launch_spread(const Queue& queue, const Patches& patches, const void* gathered, void* spread) {
  constexpr int kThreads = 256, kMostBlocks = 1 << 20;
  launch<spread_kernel>(queue, std::min(patches.batch * patches.height.size, kMostBlocks), kThreads,
                        0, patches, Divisor(patches.channels / 8), Divisor(patches.width.stride),
                        static_cast<const uint4*>(gathered), static_cast<uint4*>(spread));
}

}  // namespace fcb
