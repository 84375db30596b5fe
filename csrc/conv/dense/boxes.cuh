// Boxes in shared memory on Hopper: TMA moves them, wgmma multiplies them, a warpgroup edits them.
//
// In registers a box is transposed. Lane 4 g + t of warp w holds channels 16 w + g and 16 w + g + 8
// of pixels 8 j + 2 t and the next, for j < 8. Value 4 j + 2 r + i is pixel i of channel r, and
// word 2 j + r is that pair. This is both wgmma's result and its left operand.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/mma_sm90.hpp>
#include <utility>

#include "common/elements.cuh"
#include "conv/dense/tensor_map.cuh"

// The kernels over these are empty on other architectures, which leaves their parts unused.
#ifndef CUTE_ARCH_MMA_SM90A_ENABLED
#pragma nv_diag_suppress declared_but_not_referenced
#endif

namespace fcb {

using Barrier = cutlass::arch::ClusterTransactionBarrier;
using BoxValues = float[32];
using BoxWords = uint32_t[16];

// The thread's first channel in a box.
__device__ __forceinline__ int own_box_channel() {
  return threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
}

// Which of the thread's two channels a value belongs to.
constexpr __device__ int channel_of_value(int index) { return index / 2 % 2; }

// The first of a box's words in a tensor's mask. In a word, value 2 k + i has bit k + 16 i.
__device__ __forceinline__ int64_t mask_index(int pixel_box, int channel, int channels) {
  return (int64_t{pixel_box} * ceil_div(channels, kBoxSize) + channel / kBoxSize) * 128;
}

// The mask word of a box's first pixels, which are fewer than all.
__device__ __forceinline__ uint32_t mask_of_pixels(int pixels) {
  const auto words = [&](int pixel) { return (1u << 2 * ((max(pixels - pixel, 0) + 7) / 8)) - 1; };
  const int first = 2 * (threadIdx.x % 4);
  return words(first) | words(first + 1) << 16;
}

__device__ __forceinline__ void apply_mask(uint32_t bits, BoxWords& words) {
#pragma unroll
  for (int i = 0; i < 16; ++i) words[i] &= (bits >> i & 0x10001u) * 0xffffu;
}

// The thread's pixels that lie inside the tensor: bit 2 j + i is for pixel 8 j + 2 t + i.
constexpr uint32_t kAllHeld = 0xffff;

// Of a box's first pixels.
__device__ __forceinline__ uint32_t held_of_run(int pixels) {
  if (pixels >= kBoxSize) return kAllHeld;
  return (1u << (pixels / 8 * 2 + min(max(pixels % 8 - 2 * int(threadIdx.x % 4), 0), 2))) - 1;
}

// Of a square's first rows and columns.
__device__ __forceinline__ uint32_t held_of_square(int rows, int columns) {
  const uint32_t pair = (1u << min(max(columns - 2 * int(threadIdx.x % 4), 0), 2)) - 1;
  return pair * 0x5555u & ((1u << 2 * min(rows, Squares::kSide)) - 1);
}

constexpr __device__ uint32_t held_bit(int index) { return 1u << (index / 4 * 2 + index % 2); }

// A place in a ring of barriers, and the phase to wait for there, which flips each time round.
struct PipelineState {
  int slot = 0;
  uint32_t phase = 0;

  __device__ void advance(int slots) {
    if (++slot == slots) slot = 0, phase ^= 1;
  }
};

// One arrival for the warp, once all its lanes have come.
__device__ __forceinline__ void arrive_as_warp(Barrier& barrier) {
  __syncwarp();
  if (threadIdx.x % 32 == 0) barrier.arrive();
}

// The input pixel that the first tap of an output pixel sees. In a matrix, `sample` is the row.
struct Corner {
  int sample, row, column;

  Corner() = default;
  __device__ Corner(const Patches& patches, int pixel) : sample(pixel), row(0), column(0) {
    if (patches.is_matrix) return;
    sample = patches.out_pixels.divide(pixel);
    pixel -= sample * patches.out_pixels.value;
    const int out_row = patches.out_width.divide(pixel);
    row = out_row * patches.height.stride - patches.height.padding;
    column =
        (pixel - out_row * patches.out_width.value) * patches.width.stride - patches.width.padding;
  }
};

// A square's first pixel.
struct Square {
  int sample, row, column;

  __device__ Square(const Squares& squares, int pixel_box) {
    const int strip = squares.down.divide(pixel_box);
    sample = squares.across.divide(strip);
    row = (pixel_box - strip * squares.down.value) * Squares::kSide;
    column = (strip - sample * squares.across.value) * Squares::kSide;
  }
};

constexpr auto kEvictNormal = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);

__device__ __forceinline__ uint64_t* word_of(Barrier& barrier) {
  return reinterpret_cast<uint64_t*>(&barrier);
}

__device__ __forceinline__ void load_box(const CUtensorMap& map, int pixel, int channel, void* box,
                                         Barrier& full) {
  cute::SM90_TMA_LOAD_2D::copy(&map, word_of(full), kEvictNormal, box, channel, pixel);
}

// `down` and `right` are the tap's distance from the corner.
__device__ __forceinline__ void load_box(const CUtensorMap& map, const Patches& patches,
                                         const Corner& corner, int down, int right, int channel,
                                         void* box, Barrier& full) {
  if (patches.is_matrix) return load_box(map, corner.sample, channel, box, full);
  cute::SM90_TMA_LOAD_IM2COL_4D::copy(&map, word_of(full), box, channel, corner.column, corner.row,
                                      corner.sample, right, down);
}

__device__ __forceinline__ void load_box(const CUtensorMap& map, const Square& square, int channel,
                                         void* box, Barrier& full) {
  cute::SM90_TMA_LOAD_4D::copy(&map, word_of(full), kEvictNormal, box, channel, square.column,
                               square.row, square.sample);
}

// Returns at once. After `wait_for_stores`, the box may be overwritten.
__device__ __forceinline__ void store_box(const CUtensorMap& map, int pixel, int channel,
                                          const void* box) {
  cute::SM90_TMA_STORE_2D::copy(&map, box, channel, pixel);
  cute::tma_store_arrive();
}

__device__ __forceinline__ void store_box(const CUtensorMap& map, const Square& square, int channel,
                                          const void* box) {
  cute::SM90_TMA_STORE_4D::copy(&map, box, channel, square.column, square.row, square.sample);
  cute::tma_store_arrive();
}

__device__ __forceinline__ void wait_for_stores() { cute::tma_store_wait<0>(); }

// The pixel that this lane names to ldmatrix and stmatrix, among each 16 of a box.
__device__ __forceinline__ int own_box_pixel() {
  return threadIdx.x % 32 / 16 * 8 + threadIdx.x % 8;
}

// The 16 bytes of a pixel that it names. No other warp names them, whatever its pixels are.
__device__ __forceinline__ cute::uint128_t* own_vector(char* box, uint32_t pixel) {
  const uint32_t column = threadIdx.x / 32 % 4 * 2 + threadIdx.x / 8 % 2;
  return reinterpret_cast<cute::uint128_t*>(box) + pixel * 8 + (column ^ pixel % 8);
}

// `vector_of(n)` is the lane's vector among the nth 16 pixels.
template <class VectorOf>
__device__ __forceinline__ void read_vectors(VectorOf vector_of, BoxWords& words) {
#pragma unroll
  for (int i = 0; i < 16; i += 4) {
    cute::SM75_U16x8_LDSM_T::copy(*vector_of(i / 4), words[i], words[i + 1], words[i + 2],
                                  words[i + 3]);
  }
}

__device__ __forceinline__ void read_box(char* box, BoxWords& words) {
  read_vectors([&](int n) { return own_vector(box, own_box_pixel()) + n * 128; }, words);
}

// TMA may read the words after the next barrier.
__device__ __forceinline__ void write_box(char* box, const BoxWords& words) {
#pragma unroll
  for (int i = 0; i < 16; i += 4) {
    cute::SM90_U16x8_STSM_T::copy(words[i], words[i + 1], words[i + 2], words[i + 3],
                                  own_vector(box, own_box_pixel())[i * 32]);
  }
  fence_async_proxy();
}

template <class T>
__device__ __forceinline__ void pack_box(const BoxValues& values, BoxWords& words) {
#pragma unroll
  for (int i = 0; i < 16; ++i) words[i] = pack_pair<T>(values[2 * i], values[2 * i + 1]);
}

template <class T>
__device__ __forceinline__ void unpack_box(const BoxWords& words, BoxValues& values) {
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const float2 pair = unpack_pair<T>(words[i]);
    values[2 * i] = pair.x, values[2 * i + 1] = pair.y;
  }
}

// wgmma's description of consecutive boxes, from `address` in shared memory, in which each 8 rows
// begin `pitch` rows after the last. The swizzle goes by the address, so they may begin at any row.
__device__ __forceinline__ uint64_t describe_boxes(uint32_t address, uint32_t pitch = 8) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  return kSwizzle128 | uint64_t{pitch * (kBoxBytes / kBoxSize / 16)} << 32 |
         (kBoxBytes / 16 << 16 | address / 16);
}

template <class T>
using CuteElement = std::conditional_t<std::is_same_v<T, __half>, cute::half_t, cute::bfloat16_t>;

template <int kWidth>
using ProductShape = cute::Shape<cute::_64, cute::Int<kWidth>, cute::_16>;

template <class Instruction, int kSize, int... kIndex, class... Operands>
__device__ __forceinline__ void issue_wgmma(std::integer_sequence<int, kIndex...>,
                                            float (&sums)[kSize], Operands... operands) {
  Instruction::fma(operands..., sums[kIndex]...);
}

// What moves a description on by 16 of a box's columns, and by 16 of its rows.
constexpr int kSixteenColumns = 2, kSixteenRows = kBoxBytes / 4 / 16;

// Adds [64 rows of `left`, or columns if it is transposed] x [2 kSize rows of `right`], over 16
// channels.
template <class T, bool kTransposed, int kSize>
__device__ __forceinline__ void multiply_over_channels(uint64_t left, uint64_t right,
                                                       float (&sums)[kSize]) {
  using cute::SM90::GMMA::Major;
  using Instruction =
      decltype(cute::SM90::GMMA::ss_op_selector<CuteElement<T>, CuteElement<T>, float,
                                                ProductShape<2 * kSize>,
                                                (kTransposed ? Major::MN : Major::K), Major::K>());
  issue_wgmma<Instruction>(std::make_integer_sequence<int, kSize>{}, sums, left, right);
}

// Adds [64 channels in four words] x [2 kSize channels of `right`], over 16 pixels.
template <class T, int kSize>
__device__ __forceinline__ void multiply_over_pixels(const uint32_t* left, uint64_t right,
                                                     float (&sums)[kSize]) {
  using cute::SM90::GMMA::Major;
  using Instruction =
      decltype(cute::SM90::GMMA::rs_op_selector<CuteElement<T>, CuteElement<T>, float,
                                                ProductShape<2 * kSize>, Major::K, Major::MN>());
  issue_wgmma<Instruction>(std::make_integer_sequence<int, kSize>{}, sums, left[0], left[1],
                           left[2], left[3], right);
}

// The sums of 64 channels over 16 pixels, as a product with 256 bytes of ones. Values 0 and 2 get
// the thread's two.
template <class T>
__device__ __forceinline__ void add_up_pixels(const uint32_t* left, const void* ones,
                                              float (&sums)[4]) {
  using Instruction = decltype(cute::SM90::GMMA::rs_op_selector<CuteElement<T>, CuteElement<T>,
                                                                float, ProductShape<8>>());
  constexpr uint64_t kUnswizzledCores = 128 / 16 << 16;
  issue_wgmma<Instruction>(std::make_integer_sequence<int, 4>{}, sums, left[0], left[1], left[2],
                           left[3], kUnswizzledCores | shared_address(ones) / 16);
}

// Keeps the compiler from moving a use of the registers across a wgmma's start or end.
template <class Value, int kSize>
__device__ __forceinline__ void pin(Value (&registers)[kSize]) {
#pragma unroll
  for (Value& value : registers) cute::warpgroup_fence_operand(value);
}

}  // namespace fcb
