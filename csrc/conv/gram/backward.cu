// From g^T X to the parameters' gradients and the weights that give dX. conv/gram/params.h has the
// formulas.
#include <cub/block/block_reduce.cuh>

#include "common/launch.cuh"
#include "conv/dense/sampling.cuh"
#include "conv/gram/small_matrices.cuh"
#include "functors/normalize.cuh"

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

// What a block adds up for its filter.
struct FilterSums {
  float weighted;       // rowsum(W . P)
  float uncancelled;    // The variance that normalised y would have if the inputs were independent.
  float gradient_size;  // The mean distance of g from its mean, in a sample.

  __device__ FilterSums operator+(const FilterSums& other) const {
    return {weighted + other.weighted, uncancelled + other.uncancelled,
            gradient_size + other.gradient_size};
  }
};

// V's rounding error in dX, over that of dX itself, is about the root of `uncancelled` times the
// correlation of g and y. That is at most 1, so the sample is ignored where little cancels.
__device__ __forceinline__ bool needs_two_parts(const FilterSums& sums, float covariance) {
  constexpr float kHarmless = 1.5f * 1.5f;
  return sums.uncancelled > kHarmless &&
         fabsf(covariance) > sums.gradient_size * rsqrtf(sums.uncancelled);
}

// One block an output channel.
template <class T, bool kManyRows>
__global__ void __launch_bounds__(kAlgebraThreads, !kManyRows     ? 1
                                                   : kIsBlackwell ? 3
                                                                  : 5)
    gram_wgrad_kernel(const __grid_constant__ GramAlgebra algebra,
                      const __grid_constant__ DenseWgrad wgrad, const float* partials, const T* g,
                      const __grid_constant__ Backward backward, const Tensor1d grad_weight,
                      GramCoefficients* coefficients) {
  extern __shared__ float row[];  // Of g^T X, and then of P.
  const int channel = blockIdx.x, first = channel * algebra.in_channels;
  const Normalization& norm = backward.norm;
  wait_for_previous_kernel();
  for (int j = 8 * threadIdx.x; j < algebra.in_channels; j += 8 * kAlgebraThreads) {
    prefetch(static_cast<const T*>(algebra.weight) + first + j);
    prefetch(algebra.weighted_covariance + first + j);
  }
  constexpr int kSamples = 32;
  const bool samples = g && threadIdx.x < kSamples;
  const int64_t pixel = sample_place(threadIdx.x, algebra.pixels);
  const T sample = samples ? g[pixel * algebra.out_channels + channel] : T{};
  const float rstd = norm.statistics[channel].rstd, gain = saved_affine(norm, channel).gain;
  for (int j = 32 * threadIdx.x; j < algebra.in_channels; j += 32 * kAlgebraThreads) {
    prefetch(algebra.input_mean + j), prefetch(algebra.input_deviation + j);
    prefetch(algebra.input_unit + j);
  }
  add_up_row<kManyRows>(wgrad, partials, channel, row);

  const float sum = row[algebra.in_channels + DenseWgrad::kSumColumn];
  FilterSums sums{};
  for (int j = threadIdx.x; j < algebra.in_channels; j += kAlgebraThreads) {
    row[j] = fmaf(-sum, algebra.input_mean[j], row[j]);
    const float weight = as_operand(static_cast<const T*>(algebra.weight)[first + j]);
    const float term = weight * algebra.input_deviation[j] * rstd;
    // A constant channel's P is zero but for the tensor cores' truncation, which rstd would
    // magnify. A weight of zero still lets a NaN through.
    const bool is_constant = algebra.input_deviation[j] == 0;
    sums.weighted = fmaf(is_constant ? 0 : weight, row[j], sums.weighted);
    sums.uncancelled = fmaf(term, term, sums.uncancelled);
  }
  if (samples) sums.gradient_size = fabsf(float{sample} - sum / algebra.pixels) / kSamples;
  sums = reduce_block(sums, Add{});
  const float weighted = rstd * sums.weighted;
  const float gain_size = power_of_two_below(gain);
  const float total_projection = -gain * quick_reciprocal(gain_size) * (rstd * weighted);

  for (int j = threadIdx.x; grad_weight.data && j < algebra.in_channels; j += kAlgebraThreads) {
    const float covariance =
        algebra.weighted_covariance[first + j] * gain_size * algebra.input_unit[j];
    store(grad_weight, first + j, fmaf(gain, row[j], total_projection * covariance));
  }
  if (threadIdx.x != 0) return;
  store(backward.grad_bn_bias, channel,
        norm.scale * row[algebra.in_channels + DenseWgrad::kUnroundedSumColumn]);
  store(backward.grad_bn_weight, channel, norm.scale * weighted);
  store(backward.grad_bias, channel, 0);
  coefficients[channel] = {gain, total_projection / algebra.pixels, sum / algebra.pixels,
                           needs_two_parts(sums, weighted / algebra.pixels)};
}

// One block a tile of V and a share of the output channels. The left operand takes the
// powers of two, which leaves it exact and near 1.
template <class T>
__global__ void __launch_bounds__(SmallProduct::kThreads, kIsFloat32<T> || kIsBlackwell ? 2 : 3)
    gram_v_kernel(const __grid_constant__ GramAlgebra algebra, const GramCoefficients* coefficients,
                  float* v_partials) {
  using Product = SmallProduct;
  constexpr int kPlaces = Product::kDepth / 4;
  const int size = algebra.in_channels;
  const int first_row = blockIdx.y * Product::kRows, first_column = blockIdx.x * Product::kColumns;
  const int own_row = min(first_row + 8 * Product::g(), size - 8);
  const int own_column = min(first_column + 4 * Product::g(), size - 4);
  Product product;

  wait_for_previous_kernel();
  const Octet units = Octet::at(algebra.input_unit + own_row);
#pragma unroll 1
  for (int first = (blockIdx.z * Product::kWarps + Product::warp()) * Product::kDepth;
       first < algebra.out_channels; first += gridDim.z * Product::kWarps * Product::kDepth) {
    Weights<T> of_rows[kPlaces];
    Weights<T, 4> of_columns[kPlaces];
    float2 gains_and_projections[kPlaces];
    uint32_t cancels = 0;
#pragma unroll
    for (int place = 0; place < kPlaces; ++place) {
      const int k = first + 4 * place + Product::t(), channel = min(k, algebra.out_channels - 1);
      of_rows[place] = Weights<T>::at(algebra, channel, own_row);
      of_columns[place] = Weights<T, 4>::at(algebra, channel, own_column);
      const GramCoefficients of_channel = coefficients[channel];
      gains_and_projections[place] = {of_channel.gain, k == channel ? of_channel.projection : 0};
      cancels |= of_channel.cancels;
    }
    cancels = uniform(cancels);
#pragma unroll
    for (int pair = 0; pair < kPlaces; pair += 2) {
      float rows[2][8], high[2][4], low[2][4];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const auto [gain, projection] = gains_and_projections[pair + i];
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          rows[i][j] = of_rows[pair + i][j] * units.values[j] * power_of_two_below(gain);
        }
        const Weights<T, 4>& four = of_columns[pair + i];
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          high[i][j] = round_to_tf32(projection * four[j]);
          low[i][j] = fmaf(projection, four[j], -high[i][j]);
        }
      }
      if (cancels) product.add(rows, low);
      product.add(rows, high);
    }
  }
  product.finish([&](int row, int column, const Octet& octet) {
    row += first_row, column += first_column;
    if (row >= size || column >= size) return;
    store_octet(v_partials + (blockIdx.z * size + row) * size + column, octet);
  });
}

// One block for 8 input channels. Their constants come from U and V as they are rounded, so that
// the columns of dX still sum to zero.
template <class T>
__global__ void __launch_bounds__(kAlgebraThreads)
    gram_dgrad_weights_kernel(const __grid_constant__ GramAlgebra algebra,
                              const GramCoefficients* coefficients, const float* v_partials,
                              const GramDgradWeights weights) {
  const int first = 8 * blockIdx.x, size = algebra.in_channels;
  wait_for_previous_kernel();
  const Octet units = Octet::at(algebra.input_unit + first);
  // These call `use(a row's 8 entries, the row, its operand's mean)`. The first returns
  // whether one of the thread's filters cancels.
  const auto for_each_of_gradient = [&](auto use) {
    uint32_t cancels = 0;
    constexpr int kInFlight = 4;
    for (int k = threadIdx.x; k < algebra.out_channels; k += kInFlight * kAlgebraThreads) {
      Weights<T> rows[kInFlight];
      GramCoefficients of_channels[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int channel = min(k + i * kAlgebraThreads, algebra.out_channels - 1);
        rows[i] = Weights<T>::at(algebra, channel, first), of_channels[i] = coefficients[channel];
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (k + i * kAlgebraThreads >= algebra.out_channels) break;
        Octet entries;
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          entries.values[j] = rows[i][j] * units.values[j] * of_channels[i].gain;
        }
        use(entries, k + i * kAlgebraThreads, of_channels[i].mean_gradient);
        cancels |= of_channels[i].cancels;
      }
    }
    return cancels;
  };
  const auto for_each_of_input = [&](auto use) {
    for (int k = threadIdx.x; k < size; k += kAlgebraThreads) {
      Octet entries{};
#pragma unroll
      for (int split = 0; split < GramAlgebra::kMaxVSplitK; ++split) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const float* entry = v_partials + (split * size + first + i) * size + k;
          entries.values[i] += split < algebra.v_split_k ? *entry : 0;
        }
      }
      use(entries, k, algebra.input_mean[k]);
    }
  };

  Octet scales{{1, 1, 1, 1, 1, 1, 1, 1}}, constants{};
  if constexpr (std::is_same_v<T, __half>) {  // V would underflow: move each peak to [2^14, 2^15).
    Octet peaks{};
    const auto measure = [&](const Octet& entries, auto...) {
#pragma unroll
      for (int i = 0; i < 8; ++i)
        peaks.values[i] = fmaxf(peaks.values[i], fabsf(entries.values[i]));
    };
    for_each_of_gradient(measure), for_each_of_input(measure);
    peaks = reduce_block(peaks, EachOfOctet<Larger>{});
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      scales.values[i] = ldexpf(1, min(14 + 127 - (__float_as_int(peaks.values[i]) >> 23), 100));
    }
  }
  // Returns what the rounding took.
  const auto write = [&](void* matrix, Octet entries, int row, float mean) {
    Octet rounded;
#pragma unroll
    for (int i = 0; i < 8; ++i) rounded.values[i] = entries.values[i] * scales.values[i];
    store_operands(static_cast<T*>(matrix) + row * size + first, rounded);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      constants.values[i] = fmaf(rounded.values[i], mean, constants.values[i]);
      entries.values[i] -= rounded.values[i] * quick_reciprocal(scales.values[i]);
    }
    return entries;
  };
  const bool has_remainder = __syncthreads_or(
      for_each_of_gradient([&](auto... row) { write(weights.of_gradient, row...); }));
  for_each_of_input([&](const Octet& entries, int row, float mean) {
    const Octet remainder = write(weights.of_input, entries, row, mean);
    if (has_remainder) write(weights.remainder, remainder, row, mean);
  });
  constants = reduce_block(constants, EachOfOctet<Add>{});
  if (threadIdx.x != 0) return;
  if (blockIdx.x == 0) *weights.has_remainder = has_remainder;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    weights.statistics[first + i] = {constants.values[i],
                                     quick_reciprocal(scales.values[i] * units.values[i])};
  }
}

}  // namespace

void launch_gram_wgrad(const Stream& stream, const GramAlgebra& algebra, const DenseWgrad& wgrad,
                       const float* partials, const void* g, const Backward& backward,
                       const Tensor1d& grad_weight, GramCoefficients* coefficients) {
  with_type(algebra.dtype, [&](auto element) {
    using T = decltype(element);
    with_flag(algebra.out_channels > 128, [&](auto has_many_rows) {
      launch<gram_wgrad_kernel<T, has_many_rows()>>(
          stream, algebra.out_channels, kAlgebraThreads, wgrad.pitch() * sizeof(float), algebra,
          wgrad, partials, static_cast<const T*>(g), backward, grad_weight, coefficients);
    });
  });
}

void launch_gram_dgrad_weights(const Stream& stream, const GramAlgebra& algebra,
                               const GramCoefficients* coefficients, float* v_partials,
                               const GramDgradWeights& weights) {
  const dim3 tiles(algebra.column_tiles(), ceil_div(algebra.in_channels, SmallProduct::kRows),
                   algebra.v_split_k);
  with_type(algebra.dtype, [&](auto element) {
    using T = decltype(element);
    launch<gram_v_kernel<T>>(stream, tiles, SmallProduct::kThreads, 0, algebra, coefficients,
                             v_partials);
    launch<gram_dgrad_weights_kernel<T>>(stream, algebra.in_channels / 8, kAlgebraThreads, 0,
                                         algebra, coefficients,
                                         static_cast<const float*>(v_partials), weights);
  });
}

}  // namespace fcb
