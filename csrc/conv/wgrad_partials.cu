#include "conv/wgrad_partials.h"

#include <utility>

#include "common/elements.cuh"
#include "common/launch.cuh"

namespace fcb {
namespace {

constexpr int kThreads = 256, kInFlight = 4;

struct Reducing {
  WgradPartials partials;
  Divisor columns, filters, depth;
  int lines;  // Of one partial: a filter's depth at one tap.
  int teams;  // A block's threads form so many, which share the partials.
};

// A thread takes a vector of its team's partials. Then the block adds up the teams.
__global__ void __launch_bounds__(kThreads)
    reduce_wgrad_kernel(const __grid_constant__ Reducing reducing,
                        const __grid_constant__ ConvGradients gradients) {
  __shared__ float4 sums[kThreads];
  const auto& [partials, columns, filters, depth, lines, teams] = reducing;
  const int values = lines * depth.value, lanes = kThreads / teams;
  const int first = blockIdx.x * 4 * lanes, own = first + threadIdx.x % lanes * 4;
  const int64_t floats = int64_t{lines} * (depth.value + partials.gap);
  const float* const terms =
      static_cast<const float*>(gradients.workspace) + own + depth.divide(own) * partials.gap;

  wait_for_previous_kernel();
  float4 sum = {};
#pragma unroll 1
  for (int next = threadIdx.x / lanes; next < (own < values ? partials.count : 0);
       next += kInFlight * teams) {
    float4 loaded[kInFlight] = {};
#pragma unroll
    for (int k = 0, i = next; k < kInFlight; ++k, i += teams) {
      const float* const term = terms + i * floats + (i & partials.stack - 1) * depth.value;
      if (i < partials.count) loaded[k] = *reinterpret_cast<const float4*>(term);
    }
#pragma unroll
    for (const float4& term : loaded) sum = sum + term;
  }
  sums[threadIdx.x] = sum;
  __syncthreads();

  for (int i = threadIdx.x; i < min(4 * lanes, values - first); i += kThreads) {
    float total = 0;
#pragma unroll 8
    for (int team = 0; team < teams; ++team)
      total += reinterpret_cast<const float*>(sums + team * lanes)[i];
    const int line = depth.divide(first + i), tap = filters.divide(line), row = columns.divide(tap);
    const Strides& strides = gradients.weight_strides;
    const int64_t index = (line - tap * filters.value) * strides.outer +
                          (first + i - line * depth.value) * strides.channel + row * strides.row +
                          (tap - row * columns.value) * strides.column;
    store(gradients.weight, index, total);
  }
}

}  // namespace

void launch_reduce_wgrad(const Stream& stream, const WgradPartials& partials,
                         ConvGradients gradients) {
  if (partials.is_transposed)
    std::swap(gradients.weight_strides.outer, gradients.weight_strides.channel);
  int teams = 1;
  while (teams < 32 && 4 * teams < partials.count) teams *= 2;
  const Reducing reducing{partials,
                          Divisor(partials.columns),
                          Divisor(partials.filters),
                          Divisor(partials.depth),
                          partials.rows * partials.columns * partials.filters,
                          teams};
  launch<reduce_wgrad_kernel>(stream,
                              ceil_div(reducing.lines * partials.depth, 4 * kThreads / teams),
                              kThreads, 0, reducing, gradients);
}

}  // namespace fcb
