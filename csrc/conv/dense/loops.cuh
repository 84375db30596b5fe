// Sends a dense convolution to the main loop that it was planned for.
#pragma once

#include "conv/dense/mma/loop.cuh"
#include "conv/dense/wgmma/loop.cuh"

namespace fcb {

// Calls `function` with a null pointer to the loop. Squares have one of their own, since a launch
// takes longer the more code its kernel has.
template <DenseMode kMode, bool kHasTaps = kMode == DenseMode::kFprop || kMode == DenseMode::kDgrad,
          class Function>
void with_dense_loop(const DenseConv& conv, Function function) {
  with_type(conv.dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (kHasTaps) {
      if (conv.tiling.squares) return function(static_cast<wgmma::Loop<T, kMode, true>*>(nullptr));
    }
    if constexpr (!kIsFloat32<T> || kMode != DenseMode::kPendingFprop) {
      if (conv.tiling.wgmma) return function(static_cast<wgmma::Loop<T, kMode>*>(nullptr));
    }
    function(static_cast<mma::Loop<T, kMode>*>(nullptr));
  });
}

}  // namespace fcb
