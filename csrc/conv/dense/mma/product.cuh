// mma.sync on slices of panels. A slice is 32 bytes deep: 16 values of 16 bits, or 8 of TF32.
#pragma once

#include "conv/dense/mma/panels.cuh"

namespace fcb::mma {

// 16 rows of a slice, in the order of the left operand. Words r and 2 + r are also the right
// operand for the rows from 8 r on.
template <class T>
struct Fragment {
  uint32_t words[4];

  // From a slice of a wide panel. In TF32 that takes the pixels in the order 0, 2, 4, 6, 1, 3,
  // 5, 7.
  __device__ __forceinline__ static Fragment of_slice(const uint32_t* words) {
    if constexpr (kIsFloat32<T>)
      return Fragment{{words[0], words[2], words[1], words[3]}}.rounded();
    return {{words[0], words[1], words[2], words[3]}};
  }

  // For the right operand, ldmatrix swaps the middle two of its matrices. That leaves each pair of
  // words in adjacent registers.
  template <bool kIsRight>
  __device__ __forceinline__ static Fragment of_wide(uint32_t stage, int panel, int slab,
                                                     int slice) {
    uint32_t words[4];
    if constexpr (kIsRight && !kIsFloat32<T>) {
      const uint32_t lane = threadIdx.x % 32;
      load_matrices<true>(Lines<T>::vector_at(stage, panel, 16 * slice, lane % 16, slab, lane / 16),
                          words);
      return {{words[0], words[2], words[1], words[3]}};
    }
    read_slice<T>(shared_at(stage) + panel * kPanelBytes, slab, slice, words);
    return of_slice(words);
  }

  template <bool kIsRight>
  __device__ __forceinline__ static Fragment of_deep(uint32_t stage, int panel, int slab,
                                                     int slice) {
    const uint32_t lane = threadIdx.x % 32;
    const uint32_t row = kIsRight ? own_box_pixel() : lane % 16;
    const uint32_t own = kIsRight ? lane / 8 % 2 : lane / 16;
    Fragment fragment;
    uint32_t* const to = fragment.words;
    cute::SM75_U32x4_LDSM_N::copy(*Lines<T>::vector_at(stage, panel, 16 * slab, row, slice, own),
                                  to[0], to[kIsRight ? 2 : 1], to[kIsRight ? 1 : 2], to[3]);
    return fragment.rounded();
  }

  // The tensor cores would truncate.
  __device__ __forceinline__ Fragment rounded() const {
    Fragment result = *this;
#pragma unroll
    for (int i = 0; i < 4 * kIsFloat32<T>; ++i) {
      result.words[i] = __float_as_uint(round_to_tf32(__uint_as_float(words[i])));
    }
    return result;
  }

  // Adds this times 8 rows of the right operand to four sums.
  __device__ __forceinline__ void multiply(uint32_t first, uint32_t second, float* sums) const {
    MmaSync<T>::fma(sums[0], sums[1], sums[2], sums[3], words[0], words[1], words[2], words[3],
                    first, second, sums[0], sums[1], sums[2], sums[3]);
  }

  // The same with 16 rows, and eight sums.
  __device__ __forceinline__ void multiply(const Fragment& right, float* sums) const {
    multiply(right.words[0], right.words[2], sums);
    multiply(right.words[1], right.words[3], sums + 4);
  }
};

// Adds up a 16-bit box's pixels, by a column of ones. Values 0 and 2 get the thread's two channels.
template <class T>
__device__ __forceinline__ void add_up_pixels(const PanelWords& words, float (&totals)[4]) {
  const uint32_t ones = pack_pair<T>(1, 1);
#pragma unroll
  for (int i = 0; i < 16; i += 4) Fragment<T>::of_slice(words + i).multiply(ones, ones, totals);
}

}  // namespace fcb::mma
