// Boxes in shared memory on Hopper: TMA moves them, and wgmma multiplies them.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/mma_sm90.hpp>
#include <utility>

#include "conv/dense/boxes.cuh"
#include "conv/dense/tiles.cuh"
#include "conv/dense/wgmma/tensor_map.cuh"

// The kernels over these are empty on other architectures, which leaves their parts unused.
#ifndef CUTE_ARCH_MMA_SM90A_ENABLED
#pragma nv_diag_suppress declared_but_not_referenced
#endif

namespace fcb::wgmma {

using Barrier = cutlass::arch::ClusterTransactionBarrier;

// The thread's pixels in a square's first rows and columns, as held_of_run has them.
__device__ __forceinline__ uint32_t held_of_square(int rows, int columns) {
  const uint32_t pair = (1u << min(max(columns - 2 * int(threadIdx.x % 4), 0), 2)) - 1;
  return pair * 0x5555u & ((1u << 2 * min(rows, Squares::kSide)) - 1);
}

// A place in a ring of barriers, and the phase to wait for there, which flips each time round.
struct PipelineState {
  int slot = 0;
  uint32_t phase = 0;

  __device__ void advance(int slots) {
    if (++slot == slots) slot = 0, phase ^= 1;
  }
};

// One arrival for the warp, once all its lanes have come.
__device__ __forceinline__ void arrive_as_warp(Barrier& barrier, bool is_wanted = true) {
  __syncwarp();
  if (is_wanted && threadIdx.x % 32 == 0) barrier.arrive();
}

// A square's first pixel.
struct Square {
  int sample, row, column;

  __device__ Square(int sample, int row, int column) : sample(sample), row(row), column(column) {}
  __device__ Square(const Squares& squares, int pixel_box) {
    const int strip = squares.down.divide(pixel_box);
    sample = squares.across.divide(strip);
    row = (pixel_box - strip * squares.down.value) * Squares::kSide;
    column = (strip - sample * squares.across.value) * Squares::kSide;
  }
};

// A box's first pixel, in the map of its phase.
struct Cell : Corner {
  __device__ Cell(const Patches& patches, int pixel) : Corner(patches, pixel) {
    row += patches.height.padding, column += patches.width.padding;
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

__device__ __forceinline__ void load_box(const CUtensorMap& map, const Cell& cell, int channel,
                                         void* box, Barrier& full) {
  cute::SM90_TMA_LOAD_IM2COL_4D::copy(&map, word_of(full), box, channel, cell.column, cell.row,
                                      cell.sample, 0, 0);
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

__device__ __forceinline__ void store_box(const CUtensorMap& map, const Cell& cell, int channel,
                                          const void* box) {
  cute::SM90_TMA_STORE_IM2COL_4D::copy(&map, box, channel, cell.column, cell.row, cell.sample);
  cute::tma_store_arrive();
}

__device__ __forceinline__ void store_bytes(const void* shared, void* global, int bytes) {
  cute::SM90_BULK_COPY_S2G::copy(shared, global, bytes);
  cute::tma_store_arrive();
}

__device__ __forceinline__ void wait_for_stores() { cute::tma_store_wait<0>(); }

// Into the L2 cache. Both the address and the size are multiples of 16 bytes.
__device__ __forceinline__ void prefetch_bytes(const void* global, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
}

// To that place in the first block of the cluster, whose barrier counts the bytes.
__device__ __forceinline__ void send_to_first_block(const float* values, float4* shared,
                                                    Barrier& arrived) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(cute::set_block_rank(shared_address(shared), 0)),
      "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]),
      "r"(cute::set_block_rank(shared_address(&arrived), 0))
      : "memory");
}

__device__ __forceinline__ void store_matrices(cute::uint128_t* row, const uint32_t* words) {
  cute::SM90_U16x8_STSM_T::copy(words[0], words[1], words[2], words[3], *row);
}

// TMA may read the words after the next barrier.
__device__ __forceinline__ void write_box(char* box, const PanelWords& words) {
#pragma unroll
  for (int i = 0; i < 16; i += 4)
    store_matrices(own_vector(box, own_box_pixel()) + i * 32, words + i);
  fence_async_proxy();
}

// In float32 a box is two panels here, each with half of the channels. This is the thread's channel
// r, in a row whose last three bits are `phase`.
__device__ __forceinline__ uint32_t* own_channel(char* row, uint32_t phase, int r) {
  const uint32_t channel = own_box_channel(), vector = channel % 32 / 4 ^ phase;
  return reinterpret_cast<uint32_t*>(row + channel / 32 * kPanelBytes + channel % 4 * 4 +
                                     (vector ^ 2 * r) * kVectorBytes);
}

__device__ __forceinline__ uint32_t* own_value(char* box, int index) {
  const uint32_t row = threadIdx.x % 4 * 2 + index % 2;
  return own_channel(box + row * kRowBytes, row, channel_of_value(index)) +
         index / 4 * 8 * kRowBytes / 4;
}

__device__ __forceinline__ void write_box(char* box, const BoxWords<float>& words) {
#pragma unroll
  for (int i = 0; i < 32; ++i) *own_value(box, i) = words[i];
  fence_async_proxy();
}

// wgmma counts shared memory in places of 16 bytes.
constexpr int kRowPlaces = kRowBytes / kVectorBytes;

__device__ __forceinline__ uint32_t place_of(const void* shared) {
  return shared_address(shared) / kVectorBytes % (1 << 14);
}

// Its description of swizzled rows of `kPlaces` each, from `place` on. Each 8 rows begin `pitch`
// rows after the last, and the next box of channels `box_pitch` rows further. The swizzle goes by
// the address, so they may begin at any row.
template <int kPlaces = kRowPlaces>
__device__ __forceinline__ uint64_t describe_boxes(uint32_t place, uint32_t pitch = 8,
                                                   uint32_t box_pitch = kBoxSize) {
  constexpr uint32_t kSwizzle = uint32_t{kRowPlaces / kPlaces} << 30;
  return bit_cast<uint64_t>(uint2{place + (box_pitch * kPlaces << 16), kSwizzle + pitch * kPlaces});
}

template <class T>
using CuteElement = std::conditional_t<
    kIsFloat32<T>, cute::tfloat32_t,
    std::conditional_t<std::is_same_v<T, __half>, cute::half_t, cute::bfloat16_t>>;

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
// channels, or 8 in TF32.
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

// The same with the left rows in four words.
template <class T, int kSize>
__device__ __forceinline__ void multiply_over_channels(const uint32_t* left, uint64_t right,
                                                       float (&sums)[kSize]) {
  using Instruction = decltype(cute::SM90::GMMA::rs_op_selector<CuteElement<T>, CuteElement<T>,
                                                                float, ProductShape<2 * kSize>>());
  issue_wgmma<Instruction>(std::make_integer_sequence<int, kSize>{}, sums, left[0], left[1],
                           left[2], left[3], right);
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

// The same with the left channels in shared memory.
template <class T, int kSize>
__device__ __forceinline__ void multiply_over_pixels(uint64_t left, uint64_t right,
                                                     float (&sums)[kSize]) {
  using cute::SM90::GMMA::Major;
  using Instruction =
      decltype(cute::SM90::GMMA::ss_op_selector<CuteElement<T>, CuteElement<T>, float,
                                                ProductShape<2 * kSize>, Major::MN, Major::MN>());
  issue_wgmma<Instruction>(std::make_integer_sequence<int, kSize>{}, sums, left, right);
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
  for (int i = 0; i < kSize; ++i) cute::warpgroup_fence_operand(registers[i]);
}

}  // namespace fcb::wgmma
