// A slab of 32 rows and 32 channels, as a warp moves and multiplies it.
//
// Lane 4 g + t moves the vector t of rows g, g + 8, g + 16 and g + 24, and has the same elements of
// a product: value 8 i + c is channel 8 t + c of row g + 8 i. For that, the filters of a slab of
// weights are in the order in which mma.sync hands out its columns.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "conv/dense/boxes.cuh"
#include "conv/resident/params.h"

namespace fcb::resident {

__device__ __forceinline__ int own_warp() { return uniform(threadIdx.x / 32); }
__device__ __forceinline__ int own_row() { return fresh_thread_index() % 32 / 4; }
__device__ __forceinline__ int own_channel() { return fresh_thread_index() % 4 * 8; }

// The filter in the lane's row i of a slab of weights.
__device__ __forceinline__ int own_filter(int i) {
  return own_row() / 2 * 8 + 2 * i + own_row() % 2;
}

// In shared memory.
class Slab {
 public:
  __device__ explicit Slab(uint32_t address) : address_(address) {}
  __device__ Slab operator+(int slabs) const { return Slab(address_ + slabs * kSlabBytes); }
  __device__ uint32_t address() const { return address_; }

  // Starts the copy from a matrix, with zeros for negative rows and for channels past the last.
  __device__ __forceinline__ void fetch(const void* matrix, const int (&rows)[4], int channel,
                                        int channels, int gap) const {
    channel += own_channel();
    const uint16_t* const first = static_cast<const uint16_t*>(matrix) + channel;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>::copy(
          *reinterpret_cast<const uint4*>(first + int64_t{rows[i]} * (channels + gap)), *own(i),
          rows[i] >= 0 && channel < channels);
    }
  }

  __device__ __forceinline__ void read(PanelWords& words) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) reinterpret_cast<uint4*>(words)[i] = *own(i);
  }

  __device__ __forceinline__ void write(const PanelWords& words) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) *own(i) = reinterpret_cast<const uint4*>(words)[i];
  }

  // As a left operand: four words for each 16 rows, and then for the second 16 channels.
  __device__ __forceinline__ void read_operand(PanelWords& words) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      load_matrices<false>(at(lane % 16, i / 2 * 2 + lane / 16) + i % 2 * 16 * 4, words + 4 * i);
  }

  // Adds the product of a left operand and these weights.
  template <class T>
  __device__ __forceinline__ void multiply(const PanelWords& left, BoxValues& sums) const {
    const int lane = threadIdx.x % 32;
    uint32_t right[4][4];
#pragma unroll
    for (int j = 0; j < 4; ++j) load_matrices<false>(at(lane % 8, lane / 8) + j * 8 * 4, right[j]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const uint32_t *a = left + 4 * i, *b = right[j] + i / 2 * 2;
        float* const d = sums + i % 2 * 16 + 2 * j;
        MmaSync<T>::fma(d[0], d[1], d[8], d[9], a[0], a[1], a[2], a[3], b[0], b[1], d[0], d[1],
                        d[8], d[9]);
      }
    }
  }

 private:
  // The swizzle repeats every 8 rows.
  __device__ uint4* at(int row, int vector) const {
    return reinterpret_cast<uint4*>(shared_at(address_)) + 4 * row + (vector ^ row / 2 % 4);
  }
  __device__ uint4* own(int i) const {
    return at(threadIdx.x % 32 / 4, threadIdx.x % 4) + i * 8 * 4;
  }

  uint32_t address_;
};

}  // namespace fcb::resident
