// The small part of a squeeze-and-excitation block. One block takes one or two samples through both
// weights. It is short of nothing but loads in flight, so it has as many threads as a block may.
#include "common/elements.cuh"
#include "common/launch.cuh"
#include "functors/activation.cuh"
#include "ops/excitation.cuh"

namespace fcb {
namespace {

constexpr int kThreads = 1024, kInFlight = 8;

// The block's two samples. Where there is no second, the first stands in for it and writes again.
struct Samples {
  int64_t first, second;

  __device__ explicit Samples(int batch)
      : first(blockIdx.x), second(blockIdx.x + (blockIdx.x + gridDim.x < batch ? gridDim.x : 0)) {}

  // Of a table of [batch][width].
  __device__ float2 load(const float* table, int width, int column) const {
    return {table[first * width + column], table[second * width + column]};
  }
  __device__ void store(float* table, int width, int column, float2 pair) const {
    table[first * width + column] = pair.x, table[second * width + column] = pair.y;
  }
};

// In shared memory, with a pair for the samples in each entry.
struct Vectors {
  float2 *wide, *narrow, *scratch;

  __device__ explicit Vectors(const Excitation& excitation) {
    extern __shared__ float2 pairs[];
    wide = pairs, narrow = wide + excitation.channels,
    scratch = narrow + excitation.hidden_channels;
  }

  static int bytes(const Excitation& excitation) {
    return (excitation.channels + excitation.hidden_channels + kThreads) * sizeof(float2);
  }
};

// The sum of matrix[i * stride] * vector[i], for i from `first` to below `end` in steps of `step`.
template <class W>
__device__ __forceinline__ float2 dot(const W* matrix, int stride, const float2* vector, int first,
                                      int end, int step) {
  float2 sum{};
#pragma unroll 1
  for (; first < end; first += kInFlight * step) {
    W entries[kInFlight];
#pragma unroll
    for (int k = 0; k < kInFlight; ++k)
      entries[k] = matrix[min(first + k * step, end - 1) * stride];
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      if (first + k * step >= end) continue;
      const float2 pair = vector[first + k * step];
      sum = {fmaf(entries[k], pair.x, sum.x), fmaf(entries[k], pair.y, sum.y)};
    }
  }
  return sum;
}

// Calls `use(row, its entry of matrix * vector)`. A team of lanes reads along each row.
template <class W, class Use>
__device__ __forceinline__ void multiply(const W* matrix, int rows, int columns,
                                         const float2* vector, Use use) {
  const int team = columns > 16 * kInFlight ? 32 : 8, lane = threadIdx.x % team;
  for (int first = 0; first < rows; first += kThreads / team) {
    const int row = first + threadIdx.x / team;
    float2 sum = dot(matrix + row * columns, 1, vector, lane, row < rows ? columns : 0, team);
    for (int distance = 1; distance < team; distance *= 2) {
      sum = sum +
            float2{__shfl_xor_sync(~0u, sum.x, distance), __shfl_xor_sync(~0u, sum.y, distance)};
    }
    if (row < rows && lane == 0) use(row, sum);
  }
}

// Calls `use(column, its entry of matrix^T * vector)`. Teams as wide as the matrix share its rows.
template <class W, class Use>
__device__ __forceinline__ void multiply_transposed(const W* matrix, int rows, int columns,
                                                    const float2* vector, float2* scratch,
                                                    Use use) {
  const int width = ceil_div(columns, ceil_div(columns, kThreads));
  const int teams = min(kThreads / width, ceil_div(rows, kInFlight)), team = threadIdx.x / width;
  for (int first = 0; first < columns; first += width) {
    const int column = first + threadIdx.x % width;
    const bool busy = team < teams && column < columns;
    scratch[threadIdx.x] = dot(matrix + column, columns, vector, team, busy ? rows : 0, teams);
    __syncthreads();
    if (busy && team == 0) {
      float2 sum{};
      for (int other = 0; other < teams; ++other) sum = sum + scratch[other * width + threadIdx.x];
      use(column, sum);
    }
    __syncthreads();
  }
}

// The passes before have pushed the weights out of the L2 cache. The grid fetches them once.
template <class W>
__device__ __forceinline__ void prefetch_weights(const Excitation& excitation,
                                                 const ExcitationParameters& parameters) {
  constexpr int kLine = 128 / sizeof(W);
  const int lines = ceil_div(excitation.channels * excitation.hidden_channels, kLine);
  for (int64_t i = int64_t{threadIdx.x} * gridDim.x + blockIdx.x; i < lines;
       i += int64_t{kThreads} * gridDim.x) {
    prefetch(static_cast<const W*>(parameters.reduce_weight) + i * kLine);
    prefetch(static_cast<const W*>(parameters.expand_weight) + i * kLine);
  }
}

// Adds up each sample's shares, into the first of them and into `wide`.
__device__ __forceinline__ void add_up_splits(const Excitation& excitation, const Samples& samples,
                                              float* shares, float2* wide) {
  const int channels = excitation.channels;
  const int64_t pitch = int64_t{excitation.batch} * channels;
  for (int channel = threadIdx.x; channel < channels; channel += kThreads) {
    float2 sum{};
#pragma unroll 4
    for (int split = 0; split < excitation.splits; ++split) {
      sum = sum + samples.load(shares + split * pitch, channels, channel);
    }
    samples.store(shares, channels, channel, wide[channel] = sum);
  }
  __syncthreads();
}

template <class Function>
__device__ __forceinline__ void with_hidden_activation(const Excitation& excitation,
                                                       Function function) {
  Normalization norm;
  norm.activation = excitation.activation, norm.slope = excitation.slope;
  with_activation(norm, function);
}

template <class W>
__global__ void __launch_bounds__(kThreads, 1)
    gate_kernel(const __grid_constant__ Excitation excitation,
                const __grid_constant__ ExcitationParameters parameters,
                const __grid_constant__ ExcitationState state) {
  const Vectors vectors(excitation);
  float2 *const wide = vectors.wide, *const narrow = vectors.narrow;
  const int channels = excitation.channels, hidden = excitation.hidden_channels;
  const Samples samples(excitation.batch);
  const auto biased = [&](float2 pair, void* data, int channel) {
    const float bias = load(Tensor1d{data, 1, excitation.parameter_dtype}, channel);
    return pair + float2{bias, bias};
  };
  wait_for_previous_kernel();
  prefetch_weights<W>(excitation, parameters);
  add_up_splits(excitation, samples, state.squeezed, wide);
  multiply(static_cast<const W*>(parameters.reduce_weight), hidden, channels, wide,
           [&](int row, float2 sum) { narrow[row] = sum; });
  __syncthreads();
  for (int i = threadIdx.x; i < hidden; i += kThreads) {
    const float2 z = biased(narrow[i], parameters.reduce_bias, i);
    float2 activated;
    with_hidden_activation(excitation, [&](auto activation) {
      activated = {activation.value(z.x), activation.value(z.y)};
    });
    samples.store(state.hidden, hidden, i, z);
    samples.store(state.activated, hidden, i, narrow[i] = activated);
  }
  __syncthreads();
  multiply(static_cast<const W*>(parameters.expand_weight), channels, hidden, narrow,
           [&](int row, float2 sum) { wide[row] = sum; });
  __syncthreads();
  for (int i = threadIdx.x; i < channels; i += kThreads) {
    samples.store(state.exciting, channels, i, biased(wide[i], parameters.expand_bias, i));
  }
}

// `index` is that of a sample's channel.
__device__ __forceinline__ void finish_pending_sums(const Excitation& excitation, int64_t index,
                                                    float logit, float grad_mean,
                                                    const PendingSums& sums) {
  const int64_t pitch = int64_t{excitation.batch} * excitation.channels;
  float4 total{};
#pragma unroll 4
  for (int split = 0; split < excitation.splits; ++split) {
    const float4 own = static_cast<const float4*>(sums.of_splits)[split * pitch + index];
    total = total + own;
  }
  const float factor = gate(excitation.hard_gate, logit),
              addend = grad_mean * (1.0f / excitation.pixels);
  if (sums.gates) static_cast<float2*>(sums.gates)[index] = {factor, addend};
  if (!sums.partials) return;
  static_cast<float2*>(sums.partials)[index] = {fmaf(factor, total.x, addend * total.z),
                                                fmaf(factor, total.y, addend * total.w)};
}

template <class W>
__global__ void __launch_bounds__(kThreads, 1)
    gate_backward_kernel(const __grid_constant__ Excitation excitation,
                         const __grid_constant__ ExcitationParameters parameters,
                         const __grid_constant__ ExcitationState state,
                         const __grid_constant__ ExcitationState gradients,
                         const PendingSums sums) {
  const Vectors vectors(excitation);
  const int channels = excitation.channels, hidden = excitation.hidden_channels;
  const Samples samples(excitation.batch);
  wait_for_previous_kernel();
  prefetch_weights<W>(excitation, parameters);
  add_up_splits(excitation, samples, gradients.squeezed, vectors.wide);
  multiply_transposed(static_cast<const W*>(parameters.expand_weight), channels, hidden,
                      vectors.wide, vectors.scratch, [&](int i, float2 sum) {
                        const float2 z = samples.load(state.hidden, hidden, i);
                        with_hidden_activation(excitation, [&](auto activation) {
                          sum = {activation.gradient(z.x, sum.x), activation.gradient(z.y, sum.y)};
                        });
                        samples.store(gradients.hidden, hidden, i, vectors.narrow[i] = sum);
                      });
  multiply_transposed(static_cast<const W*>(parameters.reduce_weight), hidden, channels,
                      vectors.narrow, vectors.scratch, [&](int i, float2 sum) {
                        samples.store(gradients.exciting, channels, i, vectors.wide[i] = sum);
                      });
  for (int i = threadIdx.x; sums.of_splits && i < 2 * channels; i += kThreads) {
    const int64_t index = (i % 2 ? samples.second : samples.first) * channels + i / 2;
    const float grad_mean = reinterpret_cast<const float*>(vectors.wide)[i];
    finish_pending_sums(excitation, index, state.exciting[index], grad_mean, sums);
  }
}

constexpr int kWarps = 16, kTileNarrow = 8;

// A weight's gradient is a sum over the batch of wide x narrow products, and its bias's is one more
// row or column, where the other factor is 1. blockIdx.z picks the convolution. A lane keeps one
// wide channel and kTileNarrow narrow ones, and the warps share the samples.
__global__ void __launch_bounds__(32 * kWarps)
    gate_parameters_kernel(const __grid_constant__ Excitation excitation,
                           const __grid_constant__ ExcitationState state,
                           const __grid_constant__ ExcitationState gradients,
                           const __grid_constant__ ExcitationParameters results) {
  __shared__ float of_warps[kWarps][kTileNarrow][32];
  const bool expands = blockIdx.z;
  const float* const wide = expands ? gradients.squeezed : state.squeezed;
  const float* const narrow = expands ? state.activated : gradients.hidden;
  const int channels = excitation.channels, hidden = excitation.hidden_channels;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int channel = blockIdx.x * 32 + lane, first = blockIdx.y * kTileNarrow;

  float sums[kTileNarrow] = {};
  wait_for_previous_kernel();
#pragma unroll 4
  for (int64_t sample = warp; sample < excitation.batch; sample += kWarps) {
    const float loaded = wide[sample * channels + min(channel, channels - 1)];
#pragma unroll
    for (int k = 0; k < kTileNarrow; ++k) {
      const float other = narrow[sample * hidden + min(first + k, hidden - 1)];
      sums[k] = fmaf(channel < channels ? loaded : 1, first + k < hidden ? other : 1, sums[k]);
    }
  }
#pragma unroll
  for (int k = 0; k < kTileNarrow; ++k) of_warps[warp][k][lane] = sums[k];
  __syncthreads();

  if (warp >= kTileNarrow) return;
  float total = 0;
  for (const auto& of_warp : of_warps) total += of_warp[warp][lane];
  const auto write = [&](void* data, int index) {
    store(Tensor1d{data, 1, excitation.parameter_dtype}, index, total);
  };
  const int own = first + warp;
  if (channel < channels && own < hidden) {
    expands ? write(results.expand_weight, channel * hidden + own)
            : write(results.reduce_weight, own * channels + channel);
  } else if (expands && channel < channels && own == hidden) {
    write(results.expand_bias, channel);
  } else if (!expands && channel == channels && own < hidden) {
    write(results.reduce_bias, own);
  }
}

}  // namespace

void launch_gate(const Stream& stream, const Excitation& excitation,
                 const ExcitationParameters& parameters, const ExcitationState& state) {
  with_type(excitation.parameter_dtype, [&](auto element) {
    launch<gate_kernel<decltype(element)>>(stream, excitation.gate_blocks, kThreads,
                                           Vectors::bytes(excitation), excitation, parameters,
                                           state);
  });
}

void launch_gate_backward(const Stream& stream, const Excitation& excitation,
                          const ExcitationParameters& parameters, const ExcitationState& state,
                          const ExcitationState& gradients, const PendingSums& sums,
                          const ExcitationParameters& results) {
  with_type(excitation.parameter_dtype, [&](auto element) {
    launch<gate_backward_kernel<decltype(element)>>(stream, excitation.gate_blocks, kThreads,
                                                    Vectors::bytes(excitation), excitation,
                                                    parameters, state, gradients, sums);
  });
  if (results.reduce_weight || results.reduce_bias || results.expand_weight ||
      results.expand_bias) {
    const dim3 grid(excitation.channels / 32 + 1, excitation.hidden_channels / kTileNarrow + 1, 2);
    launch<gate_parameters_kernel>(stream, grid, 32 * kWarps, 0, excitation, state, gradients,
                                   results);
  }
}

}  // namespace fcb
