// Three ways to convolve a chunk. They leave the same values in the same registers.
#pragma once

#include <cute/arch/mma_sm90.hpp>
#include <utility>

#include "common/mma.cuh"
#include "conv/thin/chunk.cuh"

namespace fcb {

// Cells from one core matrix of the weights to the next.
__device__ __forceinline__ int core_pitch(const ThinTiling& tiling) {
  return tiling.tap_cells >> 3;
}

template <class T, int... kIndex>
__device__ __forceinline__ void issue_wgmma(uint64_t weights, uint64_t input, bool accumulate,
                                            Accumulators& y,
                                            std::integer_sequence<int, kIndex...>) {
  namespace gmma = cute::SM90::GMMA;
  constexpr auto kMajor = gmma::Major::K;
  using Instruction = std::conditional_t<std::is_same_v<Operand<T>, __half>,
                                         gmma::MMA_64x128x16_F32F16F16_SS<kMajor, kMajor>,
                                         gmma::MMA_64x128x16_F32BF16BF16_SS<kMajor, kMajor>>;
  Instruction::fma(weights, input, y[kIndex / 2 % 2][kIndex / 4 * 2 + kIndex % 2]...,
                   accumulate ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
}

// Hopper. Cells are the rows of wgmma's unswizzled core matrices.
template <class T>
__device__ __forceinline__ void multiply_wgmma(const ThinTiling& tiling, const uint4* weights,
                                               const uint4* input, Accumulators& y) {
#ifdef CUTE_ARCH_MMA_SM90A_ENABLED
  const uint32_t weight_cell = uniform(shared_address(weights) / kVectorBytes);
  const uint32_t input_cell = uniform(shared_address(input) / kVectorBytes);
  const auto descriptor = [](uint32_t low, uint64_t core_cells) { return low | core_cells << 32; };
  // Each step is a batch of its own, since ptxas ends a batch wherever a loop may branch.
  const auto issue = [&](int index, bool accumulate) {
    const ThinTiling::Step step = tiling.steps[index];
    cute::warpgroup_arrive();
    issue_wgmma<T>(descriptor(weight_cell + step.weights, core_pitch(tiling)),
                   descriptor(input_cell + step.input, 8), accumulate, y,
                   std::make_integer_sequence<int, 4 * kPairs>{});
    cute::warpgroup_commit_batch();
  };
  issue(0, false);
#pragma unroll 4
  for (int index = 1; index < tiling.step_count; ++index) issue(index, true);
  cute::warpgroup_wait<0>();
#pragma unroll
  for (int i = 0; i < 4 * kPairs; ++i) cute::warpgroup_fence_operand(y[i % 2][i / 2]);
#endif
}

// sm_80 and later. Cells are the rows of ldmatrix's matrices; a lane names one row of one of four.
template <class T>
__device__ __forceinline__ void multiply_mma(const ThinTiling& tiling, const uint4* weights,
                                             const uint4* input, Accumulators& y) {
  const uint32_t thread = fresh_thread_index();
  const int warp = thread / 32 % 4, matrix = thread % 32 / 8, row = thread % 8;
  weights += (2 * warp + matrix % 2) * core_pitch(tiling) + row;
  input += matrix / 2 * 8 + row;

#pragma unroll
  for (int i = 0; i < 4 * kPairs; ++i) y[i % 2][i / 2] = 0;
#pragma unroll 1
  for (int index = 0; index < tiling.step_count; ++index) {
    const ThinTiling::Step step = tiling.steps[index];
    uint32_t a[4], b[4];
    load_matrices<false>(weights + (step.weights & 0xffff) + matrix / 2 * (step.weights >> 16), a);
    const uint4* cells = input + (step.input & 0xffff) + matrix % 2 * (step.input >> 16);
#pragma unroll
    for (int j = 0; j < kPairs; ++j) {
      if (j % 2 == 0) load_matrices<false>(cells + 8 * j, b);
      float &d0 = y[0][2 * j], &d1 = y[0][2 * j + 1], &d2 = y[1][2 * j], &d3 = y[1][2 * j + 1];
      MmaSync<Operand<T>>::fma(d0, d1, d2, d3, a[0], a[1], a[2], a[3], b[j % 2 * 2],
                               b[j % 2 * 2 + 1], d0, d1, d2, d3);
    }
  }
}

// One output value in float32 multiply-adds, from global memory.
template <class T>
__device__ __forceinline__ float convolve_one(const ThinConv& conv, int sample, int channel,
                                              int out_row, int out_column) {
  const ConvShape32& shape = conv.shape;
  const T* input = static_cast<const T*>(conv.input) + sample * shape.input.outer;
  const T* filter = static_cast<const T*>(conv.weight) + channel * shape.weight.outer;
  float sum = 0;
#pragma unroll 1
  for (int tap = 0; tap < shape.taps(); ++tap) {
    const int row = tap / shape.kernel_width;
    const int column = tap - row * shape.kernel_width;
    const int y = out_row * shape.stride_height - shape.padding_height + row;
    const int x = out_column * shape.stride_width - shape.padding_width + column;
    const bool inside = y >= 0 && y < shape.in_height && x >= 0 && x < shape.in_width;
    const T* value = input + y * shape.input.row + x * shape.input.column;
    const T* weight = filter + row * shape.weight.row + column * shape.weight.column;
    float tap_sum = 0;
#pragma unroll 1
    for (int c = 0; c < shape.in_channels; ++c) {
      T element{};
      if (inside) {
        const bool casts = !kSplit<T> && conv.casts_input;
        element = casts ? static_cast<T>(*reinterpret_cast<const float*>(value)) : *value;
      }
      tap_sum = fmaf(*weight, element, tap_sum);
      value += shape.input.channel, weight += shape.weight.channel;
    }
    sum += tap_sum;
  }
  return sum;
}

// For the tiles that the tensor cores would get wrong: slow, and exact on infinities, NaN and any
// range. Results enter the accumulators at the end and move up, which keeps the code small.
template <class T>
__device__ __forceinline__ void multiply_plainly(const ThinConv& conv, const ThinChannels& channels,
                                                 const ThinTile& tile, int first_position,
                                                 Accumulators& y) {
  constexpr int kLength = 2 * kPairs;
#pragma unroll
  for (int i = 0; i < 2 * kLength; ++i) y[i / kLength][i % kLength] = 0;
#pragma unroll 1
  for (int i = 0; i < 2 * kLength; ++i) {
    const int position =
        first_position + i % kLength / 2 * 8 + fresh_thread_index() % 4 * 2 + i % 2;
    const int row = conv.tiling.pitch.divide(position);
    const int column = position - row * conv.tiling.pitch.value;
    float value = 0;
    if (channels.has(i / kLength) && row < tile.rows && column < tile.width) {
      value = convolve_one<T>(conv, tile.sample, channels.index(i / kLength), tile.row + row,
                              tile.column + column);
    }
#pragma unroll
    for (int k = 1; k < 2 * kLength; ++k) {
      y[(k - 1) / kLength][(k - 1) % kLength] = y[k / kLength][k % kLength];
    }
    y[1][kLength - 1] = value;
  }
}

}  // namespace fcb
