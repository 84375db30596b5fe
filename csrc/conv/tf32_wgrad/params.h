// The wgrad in TF32, for filters of many taps and for thin inputs. loop.cuh has the picture.
#pragma once

#include "common/stream.h"
#include "conv/params.h"

namespace fcb {

// A block takes 64 filters, input.tile_channels of the input's channels with all their taps, and
// one in `split_k` of the tiles. It writes its parts of [partials()][taps][filters][channels].
struct Tf32Wgrad {
  static constexpr int kWarps = 8, kThreads = 32 * kWarps;
  static constexpr int kTilePixels = 128, kTileChannels = 64;
  // Of grad_y in shared memory. It puts the four pixels that a warp reads at once into other banks.
  static constexpr int kPixelPitch = kTileChannels + 8;
  static constexpr int kFewColumns = 40, kManyColumns = 72;  // Of a warp's sums.

  // A tensor, and the rectangle of it that a tile needs.
  struct Window {
    int32_t channels, height, width;
    Strides strides;
    bool in_vectors;  // It is channels_last, and aligned to 16 bytes.

    int32_t tile_channels, rows;
    Divisor columns;
    int32_t pixels;                   // Those past its rows are zeros.
    int32_t row_pitch, column_pitch;  // In shared memory, where the channels come last.
    int32_t floats;                   // Of room there.

    // log2 of the threads that share a pixel. Four spread a plane's copies over the banks.
    FCB_HOST_DEVICE int32_t lane_bits() const { return in_vectors ? 4 : tile_channels < 8 ? 0 : 2; }

    void leave_gap(int32_t gap) {
      if (!in_vectors) return;
      strides.column = channels + gap, strides.row = width * strides.column;
      strides.outer = height * strides.row;
    }
  };

  struct Axis {
    int32_t kernel, stride, padding, dilation;
  };

  Window grad_y, input;
  Axis height, width;
  Divisor row_taps, tap_channels;
  Divisor across, down;  // Tiles of an image.
  int32_t tiles;
  bool is_backwards;
  int32_t warp_columns;
  int32_t column_warps, pixel_warps;  // So many share out a block's columns, and a tile's pixels.
  int32_t grid_m, grid_n, split_k;
  int32_t stages;

  FCB_HOST_DEVICE int32_t taps() const { return height.kernel * width.kernel; }
  FCB_HOST_DEVICE int32_t stage_floats() const {
    return kTilePixels + grad_y.floats + input.floats;
  }
  int32_t shared_bytes() const { return stages * stage_floats() * 4; }
  int32_t partials() const { return split_k * pixel_warps; }
  int64_t partial_bytes() const {
    return int64_t{partials()} * taps() * grad_y.channels * input.channels * 4;
  }
};

// conv_wgrad.cu
void launch_tf32_wgrad(const Stream& stream, const Tf32Wgrad& wgrad, const float* grad_y,
                       const float* input, const ConvGradients& gradients);

}  // namespace fcb
