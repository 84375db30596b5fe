// The thin family, for at most 16 input channels: its parameters and launchers.
#pragma once

#include "conv/params.h"
#include "sweep/passes.h"

namespace fcb {

// A max pool of stride 2 behind the layer. Strips and workers' rows then count its output.
struct ThinPool {
  struct Axis {
    int32_t kernel, padding, out_size;
  };
  Axis rows, columns;
  int32_t strip_width;
};

// How the thin-input convolution is laid out in shared memory. conv/thin/loop.cuh has the picture.
struct ThinTiling {
  static constexpr int kMaxChannels = 16;
  static constexpr int kMaxKernel = 7;
  static constexpr int kSlots = 8;                                // 16-bit values in a cell.
  static constexpr int kMaxChannelPacks = kMaxChannels / kSlots;  // A pack is 8 input channels.
  static constexpr int kMaxTaps = kMaxChannelPacks * kMaxKernel * kMaxKernel;
  static constexpr int kMaxSteps = kMaxTaps + kMaxTaps / 2;
  static constexpr int kTileChannels = 64;  // The M of one wgmma.
  static constexpr int kChunk = 128;        // The N of one wgmma, in positions.
  static constexpr int kWarpgroupThreads = 128;
  static constexpr int kMaxWarpgroups = 4;
  static constexpr int kBlockFilters = 128;
  static constexpr int kHeaderBytes = 2816;
  static constexpr int kMapCells = 9;  // For each chunk of the position map.

  struct alignas(4) Tap {
    uint8_t channel_pack, row, column, plane;
  };

  // Its planes are [row's parity][column's parity]. A shift is 1 where there are two parities.
  struct ChannelPack {
    int32_t first_plane, column_shift;
    int32_t pixel_shift;  // log2 of the slots that a pixel takes.
    uint32_t slot_mask;
    int64_t slot_bytes[kSlots];  // In the input, from slot 0.
  };

  // One 64 x 128 x 16 product. Each word holds, in cells, where the operand's first 8 slots start
  // (low half) and how much further the other 8 do (high half): the low word of a wgmma descriptor.
  struct alignas(8) Step {
    uint32_t weights, input;
  };

  // Consecutive taps of one filter row, whose input is evenly spaced. Wgrad keeps 16 sums a thread
  // for each.
  static constexpr int kRunTaps = 4;
  static constexpr int kMaxRuns = 7;
  struct TapRun {
    int32_t first_tap, taps;
    uint32_t input, spacing;  // In cells.
  };

  int32_t blocks, channel_tiles;        // The grid is blocks x (channel_tiles / team_size).
  int32_t teams, team_size;             // In backward, a team is one warpgroup.
  int32_t worker_rows, longer_workers;  // All strips' rows, divided by a grid row's teams.
  int32_t tile_channels;
  int32_t thread_channels;  // 2, or 1 where tile_channels is at most 32.

  Divisor strips;
  Divisor height;  // Of the output.
  int32_t strip_width;
  int32_t tile_rows;
  Divisor pitch;        // Cells in a row of a plane; even.
  int32_t chunk_pitch;  // Cells from one chunk to the next.

  int32_t pack_count, row_shift;
  ChannelPack packs[kMaxChannelPacks];
  int32_t plane_count;
  int32_t halo_rows;
  int32_t plane_cells;

  int32_t map_chunks;    // Chunks of a tile whose output pixels lie differently.
  int32_t tap_cells;     // Of the weights of one tap.
  int32_t weight_cells;  // Of one channel tile.
  int32_t part_cells;    // Of one 16-bit part of the input tile.
  int32_t tile_cells;
  int32_t staging_cells;
  int32_t staging_pitch;  // In output elements.

  int32_t tap_count, first_pack_taps, step_count;
  Tap taps[kMaxTaps];
  Step steps[kMaxSteps];

  ThinPool pool;  // For the passes that pool.

  // In backward only.
  int32_t wgrad_rows;  // tile_rows of wgrad.
  int32_t run_count;
  TapRun runs[kMaxRuns];

  FCB_HOST_DEVICE int32_t warpgroups() const { return teams * team_size; }
  FCB_HOST_DEVICE int32_t partials() const { return blocks * teams; }
  // The rows of a block's products, with those that no channel has.
  FCB_HOST_DEVICE int32_t block_filters() const { return team_size * 32 * thread_channels; }
  int32_t chunks(int32_t rows) const {
    return ceil_div((rows - 1) * pitch.value + strip_width, chunk_pitch);
  }
  int32_t shared_bytes() const {
    // compute-sanitizer takes wgmma's right operand for one block of two chunks' cells. What
    // follows the last tile has to be that large.
    const int32_t tail = map_chunks * kMapCells + (staging_cells < kChunk ? kChunk : 0);
    return kHeaderBytes + kVectorBytes * (team_size * weight_cells + teams * tile_cells +
                                          warpgroups() * staging_cells + tail);
  }
};

inline bool is_thin(const ConvShape& shape) {
  return shape.in_channels <= ThinTiling::kMaxChannels;
}

// What becomes of a convolved chunk.
enum class ThinPass : int32_t {
  kMoments,  // Fprop gathers its moments and writes nothing.
  kPixels,   // Fprop writes it in channels_last.
  kPooled,   // Fprop writes its max pool in channels_last.
  kPlanes,   // Fprop writes it in NCHW.
  kBursts,   // Fprop writes it in NCHW, in aligned bursts.
  kWinners,  // Fprop gathers its moments, and writes the y that win a max pool, and their taps.
  kSums,     // Backward's first pass gathers BatchNorm's sums.
  kWgrad,    // Backward's second pass.
};

FCB_HOST_DEVICE constexpr bool pools(ThinPass pass) {
  return pass == ThinPass::kPooled || pass == ThinPass::kWinners;
}

// As many as the registers allow: 128 a thread with four, 168 with three, 255 with two.
FCB_HOST_DEVICE constexpr int most_warpgroups(ThinPass pass, bool wgmma) {
  if (pass == ThinPass::kWgrad) return 2;
  return wgmma && pass <= ThinPass::kPlanes ? ThinTiling::kMaxWarpgroups : 3;
}

// Cells, one above the other, that a thread loads at once. Fewer warpgroups hide fewer waits.
FCB_HOST_DEVICE constexpr int rows_in_flight(ThinPass pass) {
  return pass == ThinPass::kWgrad ? 8 : pass == ThinPass::kSums ? 6 : 4;
}

struct ThinConv {
  DType dtype;
  bool wgmma;
  ThinPass pass;  // That the tiling is for.
  ConvShape32 shape;
  ThinTiling tiling;
  const void* input;
  const void* weight;
  void* output;
  bool casts_input;  // As in LayerFacts.

  // Of the convolution, for each row that the tiling counts.
  int32_t rows_per_output() const { return pools(pass) ? 2 : 1; }
};

// conv_eval.cu: output = activation(scale * batch_norm(y)). `follows_merge` says that the last
// launch was launch_merge, on this convolution's moments.
void launch_thin_eval(const Stream& stream, const ThinConv& conv, const Normalization& norm,
                      bool follows_merge);

// conv_eval.cu: output = y - mean, which loses nothing to a large mean when it is rounded.
void launch_thin_centered(const Stream& stream, const ThinConv& conv, Statistics* statistics);

// conv_store.cu: writes y unless conv.output is null, and its moments unless `partials` is.
void launch_thin_store(const Stream& stream, const ThinConv& conv, Moments* partials);

// conv_store.cu: writes the moments of y, and of a max pool behind `norm` what MaxPoolResults calls
// winning_y, into conv.output, and the winners.
void launch_thin_winners(const Stream& stream, const ThinConv& conv, const Normalization& norm,
                         Moments* partials, void* winners);

// The backward of a layer whose input needs no gradient convolves again instead of reading y, and
// writes nothing of the output's size. Both of its passes read conv.input, conv.weight and
// backward.grad_output. The last must be dense, channels_last and aligned to 16 bytes.

// conv_recompute.cu: gathers BatchNorm's sums, then calls launch_merge_sums.
void launch_thin_sums(const Stream& stream, const ThinConv& conv, const Backward& backward);

// conv_wgrad.cu: writes gradients.weight, with the tiling of for_wgrad. Batch statistics need
// launch_thin_sums first.
void launch_thin_wgrad(const Stream& stream, const ThinConv& conv, const Backward& backward,
                       const ConvGradients& gradients);

}  // namespace fcb
