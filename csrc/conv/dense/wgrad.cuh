// What the dense wgrad's two main loops share. They compute left^T right, summed over the pixels:
// grad_y^T X for a 1x1 convolution, and X^T X and g^T X on the Gram route.
//
// The warps take a left box into registers, where they mask it, activate it or take a pivot off.
// Then they multiply it by the right boxes, and add up its pixels.
#pragma once

#include "conv/dense/gradients.h"
#include "conv/dense/prologue.cuh"
#include "conv/dense/sampling.cuh"
#include "conv/dense/tiles.cuh"

namespace fcb {

enum class WgradMode {
  kPlain,
  kPending,    // The left operand is.
  kFinishing,  // A covariance's input is pending. Its boxes are finished in place, and stored.
};

struct WgradParams {
  DenseWgrad wgrad;
  const void *left, *right;
  float* partials;
  const void* mask;
  void* masked;        // Or finished.
  const void* weight;  // The covariance samples it.
  int32_t out_channels;
  Normalization pending;  // Of the left operand.
};

// A block's part of the result, and of the pixels.
struct WgradTile {
  const DenseWgrad& wgrad;
  int first_box_m, tile_m;  // The last tile may have fewer.
  int right_channel;

  __device__ explicit WgradTile(const DenseWgrad& wgrad)
      : wgrad(wgrad),
        first_box_m(blockIdx.y * wgrad.tile_m),
        tile_m(min(wgrad.tile_m, wgrad.left.channel_boxes() - first_box_m)),
        right_channel(blockIdx.x * wgrad.tile_n * kBoxSize) {}

  __device__ int left_channel(int box) const { return (first_box_m + box) * kBoxSize; }

  __device__ int pixel_boxes() const {
    return ceil_div<int>(wgrad.left.pixel_boxes() - blockIdx.z, wgrad.split_k);
  }
  __device__ int pixel_box(int turn) const {
    const int index = blockIdx.z + turn * wgrad.split_k;
    return wgrad.is_backwards ? wgrad.left.pixel_boxes() - 1 - index : index;
  }
};

// Turns a thread's two channels into (value - pivot) * factor, exactly. Every block chooses alike.
template <class T>
struct Centering {
  float pivots[2] = {}, factors[2] = {1, 1};

  // A channel whose mean is many deviations would lose its variance among the squares. If its
  // sample is that concentrated, the sample's mean is the pivot: an operand then holds the
  // differences. `finished(r, entry)` gives the value that an entry of the input stands for.
  template <class Finished>
  __device__ __forceinline__ void choose(const WgradParams& params, int first_channel,
                                         Finished finished) {
    const Patches& patches = params.wgrad.left;
    const auto entry = [&](const void* matrix, int64_t row, int r) -> float {
      const int channel = min(first_channel + 8 * r, patches.channels - 1);
      return static_cast<const T*>(matrix)[row * patches.channels + channel];
    };
    const auto of_input = [&](int r) {
      return Sample(patches.pixels(), [&](int place) {
        const Corner at(patches, place);
        int64_t pixel = at.sample;
        if (!patches.is_matrix) {
          pixel = (pixel * patches.height.size + at.row) * patches.width.size + at.column;
        }
        return finished(r, entry(params.left, pixel, r));
      });
    };
    const auto of_weight = [&](int r) {
      return Sample(params.out_channels, [&](int row) { return entry(params.weight, row, r); });
    };
    Sample inputs[] = {of_input(0), of_input(1)}, weights[] = {of_weight(0), of_weight(1)};
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      inputs[r].merge_lanes();
      const float mean = as_operand(static_cast<T>(inputs[r].sum / Sample::kSize));
      pivots[r] = inputs[r].most - inputs[r].least < fabsf(mean) ? mean : 0;
      if constexpr (std::is_same_v<T, __half>) {
        factors[r] = pivots[r] == 0 ? 1 : 0.5f;  // Or a difference could overflow.
      } else {
        weights[r].merge_lanes();
        factors[r] = choose_factor(inputs[r].peak(), weights[r].peak());
      }
    }
  }

  __device__ __forceinline__ void apply(PanelWords& words) const {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      if constexpr (kIsFloat32<T>) {  // The sum must be that of the values which are multiplied.
        const int r = channel_of_value(i);
        const float value = round_to_tf32(__uint_as_float(words[i]));
        words[i] = __float_as_uint(round_to_tf32(fmaf(value, factors[r], -factors[r] * pivots[r])));
      } else {
        const int r = i % 2;
        words[i] = bit_cast<uint32_t>(__hfma2(bit_cast<PairOf<T>>(words[i]), twice<T>(factors[r]),
                                              twice<T>(-factors[r] * pivots[r])));
      }
    }
  }
};

// A box of the left operand's channels, as one thread has it.
template <class T, WgradMode kMode>
class LeftChannels {
 public:
  __device__ __forceinline__ LeftChannels(const WgradParams& params, int first)
      : channel_(first + own_box_channel()), activator_(activator(params, first)) {
    if (kMode == WgradMode::kPending || !params.wgrad.is_covariance) return;
    centering_.choose(params, channel_, [&](int r, float entry) {
      if constexpr (kMode == WgradMode::kFinishing) entry = activator_.value_of(r, entry);
      return entry;
    });
  }

  // For a panel of y that starts at `pixel`.
  __device__ __forceinline__ void finish(const WgradParams& params, int pixel,
                                         PanelWords& words) const {
    // On Blackwell, a finishing kernel has no registers to keep the affines in.
    const bool reloads = kIsBlackwell && kMode == WgradMode::kFinishing;
    (reloads ? activator(params, channel_ - own_box_channel()) : activator_).apply(words);
    const int pixels = params.wgrad.left.pixels() - pixel;
    if (pixels < kPanelRows<T>) apply_mask<T>(mask_of_pixels(pixels), words);
  }

  // For a panel that starts at `pixel`. `mask()` gives the thread's bits for it.
  template <class Mask>
  __device__ __forceinline__ void edit(const WgradParams& params, int pixel, Mask mask,
                                       PanelWords& words) const {
    if constexpr (kMode == WgradMode::kPending) {
      finish(params, pixel, words);
    } else if (params.wgrad.is_covariance) {
      centering_.apply(words);
    } else if (params.mask) {
      apply_mask<T>(mask(), words);
    }
  }

  // In a quad's first lane, `totals` 0 and 2 are the sums of its two channels. In TF32, 1 and 3 are
  // those before rounding.
  template <int kTileN>
  __device__ __forceinline__ void write(const WgradParams& params, const WgradTile& tile,
                                        const float* sums, const float (&totals)[4]) const {
    const DenseWgrad& wgrad = params.wgrad;
    const int lane = threadIdx.x % 4;
    const int end = min(tile.right_channel + wgrad.tile_n * kBoxSize, wgrad.right.channels);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (channel_ + 8 * r >= wgrad.left.channels) break;
      const int64_t row = int64_t{blockIdx.z} * wgrad.left.channels + channel_ + 8 * r;
      float* const columns = params.partials + row * wgrad.pitch() + 2 * lane;
#pragma unroll
      for (int j = 0; j < 8 * kTileN; ++j) {
        if (tile.right_channel + 8 * j >= end) break;
        *reinterpret_cast<float2*>(columns + tile.right_channel + 8 * j) = {
            sums[4 * j + 2 * r], sums[4 * j + 2 * r + 1]};
      }
      if (blockIdx.x > 0) continue;
      // The first split brings the pivot and the unit. The last pixel box has rows of zeros, which
      // lost the pivot too.
      const float factor = centering_.factors[r], pivot = centering_.pivots[r];
      const int boxes = wgrad.left.pixel_boxes();
      const bool has_last =
          max(tile.pixel_box(0), tile.pixel_box(tile.pixel_boxes() - 1)) == boxes - 1;
      const int padding = has_last ? boxes * kBoxSize - wgrad.left.pixels() : 0;
      const float4 extra{fmaf(padding, factor * pivot, totals[2 * r]), blockIdx.z ? 0 : pivot,
                         blockIdx.z ? 0 : quick_reciprocal(factor), totals[2 * r + kIsFloat32<T>]};
      if (lane > 0) continue;
      float4* const to = reinterpret_cast<float4*>(columns + wgrad.right.channels);
      to[0] = extra, to[1] = {};
    }
  }

 private:
  __device__ __forceinline__ static auto activator(const WgradParams& params, int first) {
    if constexpr (kMode != WgradMode::kPlain) {
      return BoxActivator<T>(params.pending, params.wgrad.left.channels, first);
    } else {
      return nullptr;
    }
  }

  const int channel_;
  const std::conditional_t<kMode != WgradMode::kPlain, BoxActivator<T>, std::nullptr_t> activator_;
  Centering<T> centering_;
};

}  // namespace fcb
