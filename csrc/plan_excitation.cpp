#include <algorithm>

#include "excitation.h"

namespace fcb {

Excitation plan_excitation(const DeviceFacts& device, DType dtype, bool hard_gate, int32_t batch,
                           int32_t pixels, int32_t vectors) {
  // Slices fill the GPU, but a second one costs a launch to add them up.
  constexpr int kBlocksPerSm = 4, kLeastLoads = 32;
  const int tiles = ceil_div(vectors, Excitation::kMaxWidth), width = ceil_div(vectors, tiles);
  const int most_slices = std::max(1, pixels / (kLeastLoads * (Excitation::kThreads / width)));
  const int wanted =
      std::clamp(kBlocksPerSm * device.multiprocessors / (batch * tiles), 1, most_slices);
  const int slice_pixels = ceil_div(pixels, wanted);
  return {dtype,       hard_gate, batch, pixels,
          vectors,     tiles,     width, ceil_div(pixels, slice_pixels),
          slice_pixels};
}

}  // namespace fcb
