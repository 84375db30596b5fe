// A wgrad in a dgrad's epilogue. A box in registers is already the tensor cores' left operand, so
// its product with a narrow tensor, the factor, needs no pass over the wide one.
#pragma once

#include "conv/dense/boxes.cuh"
#include "conv/dense/gradients.h"

namespace fcb {

// For a box of channels and kBoxes of the factor's. It leaves the rows of a DenseWgrad's partials,
// with sums in their last columns only if kAddsUp.
template <int kBoxes, bool kAddsUp>
class FactorProduct {
 public:
  // `left` is zero outside the tensor. `meanwhile` may read it.
  template <class Box, class Meanwhile>
  __device__ __forceinline__ void add(const Box& box, PanelWords& left, Meanwhile meanwhile) {
    box.template multiply_by_factor<kAddsUp>(left, sums_, totals_, meanwhile);
  }

  // `partial` is the block's or the warpgroup's own.
  __device__ __forceinline__ void write(const DenseFactor& factor, int channels, int first,
                                        int64_t partial) const {
    static_assert(DenseWgrad::kSumColumn == 0 && DenseWgrad::kUnroundedSumColumn == 3);
    const int lane = threadIdx.x % 4, pitch = factor.channels + DenseWgrad::kExtraColumns;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int channel = first + own_box_channel() + 8 * r;
      if (channel >= channels) break;
      auto* const pairs =
          reinterpret_cast<float2*>(factor.partials + (partial * channels + channel) * pitch) +
          lane;
#pragma unroll
      for (int j = 0; j < 8 * kBoxes; ++j) {
        if (8 * j >= factor.channels) break;
        pairs[4 * j] = {sums_[4 * j + 2 * r], sums_[4 * j + 2 * r + 1]};
      }
      const float total = totals_[2 * r];
      pairs[factor.channels / 2] = {lane == 0 ? total : 0, lane == 1 ? total : 0};
    }
  }

 private:
  float sums_[32 * kBoxes] = {}, totals_[4] = {};
};

}  // namespace fcb
