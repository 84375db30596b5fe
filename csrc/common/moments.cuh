// Arithmetic on Moments. The pivot follows the mean, so that squares never cancel.
#pragma once

#include "common/ptx.cuh"
#include "params.h"

namespace fcb {

// Exact but for the rounding of the sums: whatever `pivot` misses of the mean stays in `sum`.
__device__ __forceinline__ Moments around(const Moments& moments, float pivot) {
  const float shift = pivot - moments.pivot;
  const float sum = fmaf(-moments.count, shift, moments.sum);
  return {moments.count, pivot, sum, fmaf(-shift, moments.sum + sum, moments.squares)};
}

__device__ __forceinline__ Moments recentered(const Moments& moments) {
  const float weight = quick_reciprocal(fmaxf(moments.count, 1));
  return around(moments, fmaf(moments.sum, weight, moments.pivot));
}

struct MergeMoments {
  __device__ __forceinline__ Moments operator()(Moments a, Moments b) const {
    const float count = a.count + b.count, start = a.count == 0 ? b.pivot : a.pivot;
    const float sum = fmaf(b.count, b.pivot - start, a.sum + b.sum);
    const float pivot = fmaf(sum, quick_reciprocal(fmaxf(count, 1)), start);
    a = around(a, pivot);
    b = around(b, pivot);
    return {count, pivot, a.sum + b.sum, a.squares + b.squares};
  }
};

}  // namespace fcb
