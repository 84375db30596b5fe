// Convolutions with narrow groups: 16-bit, channels_last. conv/grouped/tile.cuh has the picture.
#pragma once

#include "conv/params.h"
#include "sweep/passes.h"

namespace fcb {

// A chunk is the 8 channels of a vector. A bundle is the fewest groups that are whole chunks.
struct GroupedTiling {
  static constexpr int kThreads = 256, kWarps = kThreads / 32, kBlocksPerSm = 2;
  static constexpr int kMostVectors = 16;      // Of a block's pixel.
  static constexpr int kMostColumnChunks = 4;  // A warp's part of a bundle's output is a column.
  static constexpr int kWarpPixels = 64;       // Of a column, in fprop and dgrad.
  static constexpr int kWarpChunks = 10;       // Of a filter, in wgrad.

  int32_t bundles, channel_tiles;   // Of a block, and of the grid.
  int32_t columns, column_chunks;   // Of a bundle, and of each of those.
  Divisor in_vectors, out_vectors;  // Of a block's pixel.

  // A tile's extents in the output and in the input. Its pixels are rounded up for the warps.
  int32_t samples, pixels, halo_pixels;
  Divisor height, width, halo_height, halo_width;
  Divisor tiles_down, tiles_across;
  int32_t tiles, blocks;  // So many blocks take turns along the tiles.

  // Of wgrad: the warps that share a column's filter, the blocks that those of all columns fill,
  // and the teams of warps that take turns along a tile's pixels.
  int32_t filter_parts, part_blocks, teams;

  // Shared memory, in bytes. Pitches are odd in vectors, so that 8 pixels lie in all banks.
  int32_t in_pitch, out_pitch, weight_pitch;
  int32_t chunk_table, weights, halo, results, shared_bytes;  // The table of pixels comes first.
  int32_t stage_bytes;  // Of the halo and the results. Wgrad has two stages, of input and grad_y.

  int32_t partials() const { return blocks * teams; }
};

// A dgrad is the convolution of grad_y, spread out by the layer's stride, with the filter reversed.
// Its "in" and "out" are its own, not the layer's.
struct GroupedConv {
  struct Axis {
    int32_t size, out_size, kernel, stride, dilation, padding;
    int32_t spread;  // 1 where a zero stands between each two pixels of the input, else 0.
  };

  DType dtype;
  int32_t batch, in_channels, out_channels;
  Axis height, width;
  Divisor group_in, group_out;    // Channels.
  Divisor in_chunks, out_chunks;  // Of a bundle.
  GroupedTiling tiling;

  const void* input;
  const void* weight;             // The layer's, dense and channels_last.
  void* output;                   // In wgrad it is grad_y, and only read.
  int32_t input_gap, output_gap;  // Elements after each pixel.

  FCB_HOST_DEVICE int32_t taps() const { return height.kernel * width.kernel; }
  FCB_HOST_DEVICE int32_t filter_chunks() const { return taps() * in_chunks.value; }
  FCB_HOST_DEVICE bool merges_groups() const { return group_in.value != 8 * in_chunks.value; }
  int64_t workspace_bytes() const {
    return int64_t{4} * tiling.partials() * out_channels * taps() * group_in.value;
  }
};

// conv_eval.cu: output = activation(scale * batch_norm(y)).
void launch_grouped_eval(const Stream& stream, const GroupedConv& conv, const Normalization& norm);

// conv_store.cu: writes y, and its moments unless `partials` is null.
void launch_grouped_store(const Stream& stream, const GroupedConv& conv, Moments* partials);

// conv_dgrad.cu
void launch_grouped_dgrad(const Stream& stream, const GroupedConv& conv);

// conv_wgrad.cu
void launch_grouped_wgrad(const Stream& stream, const GroupedConv& conv,
                          const ConvGradients& gradients);

}  // namespace fcb
