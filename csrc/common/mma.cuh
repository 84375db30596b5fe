// The tensor cores' instructions of sm_80, as every family uses them.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "common/elements.cuh"

namespace fcb {

// 16 x 8 sums, of operands that are 32 bytes deep. float32 is multiplied as TF32.
template <class T>
using MmaSync = std::conditional_t<
    kIsFloat32<T>, cute::SM80_16x8x8_F32TF32TF32F32_TN,
    std::conditional_t<std::is_same_v<T, __half>, cute::SM80_16x8x16_F32F16F16F32_TN,
                       cute::SM80_16x8x16_F32BF16BF16F32_TN>>;

// Lanes 8 i to 8 i + 7 name the rows of the 8 x 8 matrix i, in shared memory. A lane's word i gets
// two elements of a row of it, or with kTransposed of a column.
template <bool kTransposed>
__device__ __forceinline__ void load_matrices(const void* row, uint32_t* words) {
  using Load = std::conditional_t<kTransposed, cute::SM75_U16x8_LDSM_T, cute::SM75_U32x4_LDSM_N>;
  Load::copy(*static_cast<const cute::uint128_t*>(row), words[0], words[1], words[2], words[3]);
}

}  // namespace fcb
