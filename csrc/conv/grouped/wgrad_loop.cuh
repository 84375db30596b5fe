// The main loop of grouped wgrad: input^T grad_y, over the pixels. A warp keeps the sums of one
// column and ten chunks of its filter for all of the block's tiles, which arrive in two stages.
#pragma once

#include "conv/grouped/tile.cuh"

namespace fcb::grouped {

template <class T, int kChunks>
class WgradLoop {
  static constexpr int kRows = Tiling::kWarpChunks / 2, kPairs = ceil_div(kChunks, 2);

  // A warp's part of the work. It is worked out again for the end, to spare registers.
  struct Role {
    int team, bundle, first_out, first_chunk;
    bool is_busy;

    __device__ explicit Role(const GroupedConv& conv) {
      const Tiling& tiling = conv.tiling;
      const int of_bundle = tiling.columns * tiling.filter_parts,
                parts = tiling.bundles * of_bundle;
      const int warp = blockIdx.z * Tiling::kWarps + fresh_thread_index() / 32, part = warp % parts;
      team = warp / parts, bundle = part / of_bundle;
      first_out = part % of_bundle / tiling.filter_parts * kChunks;
      first_chunk = part % tiling.filter_parts * Tiling::kWarpChunks;
      is_busy = team < tiling.teams && bundle < own_bundles(conv);
    }
  };

 public:
  __device__ explicit WgradLoop(const GroupedConv& conv) : conv_(conv), tiling_(conv.tiling) {}

  // Run by the whole block.
  __device__ __forceinline__ void run() {
    const Role role(conv_);
    const int matrix = threadIdx.x / 8 % 4;
    int inputs[kRows], gradients[kPairs];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      inputs[r] = chunk_in_halo(conv_, min(role.first_chunk + 2 * r + matrix % 2,
                                           conv_.filter_chunks() - 1)) +
                  role.bundle * conv_.in_chunks.value * kVectorBytes;
    }
#pragma unroll
    for (int p = 0; p < kPairs; ++p) {
      const int chunk = min(role.first_out + 2 * p + matrix % 2, conv_.out_chunks.value - 1);
      gradients[p] =
          tiling_.results + (role.bundle * conv_.out_chunks.value + chunk) * kVectorBytes;
    }
    fill_pixel_table(conv_);
    if (threadIdx.x == 0) *reinterpret_cast<uint4*>(shared(zeros())) = {};
    __syncthreads();
    wait_for_previous_kernel();
    fetch(blockIdx.y, 0);

    // The tile's pixels are a multiple of 16, so a warp leaves the loop as one.
    const int first =
        role.is_busy ? 16 * role.team + matrix / 2 * 8 + threadIdx.x % 8 : tiling_.pixels;
    int stage = 0;
    for (int index = blockIdx.y; index < tiling_.tiles; index += tiling_.blocks) {
      wait_async_copies<0>();
      __syncthreads();  // This stage is here, and the other has been read.
      if (index + tiling_.blocks < tiling_.tiles)
        fetch(index + tiling_.blocks, tiling_.stage_bytes - stage);
      const Tile tile(conv_, index);
      for (int at = first; at < tiling_.pixels; at += 16 * tiling_.teams) {
        const TilePixel pixel = tile_pixel(at);
        const bool exists = tile.has(pixel);  // If not, a zero must not meet an infinity.
        uint32_t right[kPairs][4], left[4];
#pragma unroll
        for (int p = 0; p < kPairs; ++p)
          load_matrices<true>(shared(stage + gradients[p] + at * tiling_.out_pitch), right[p]);
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          load_matrices<true>(
              shared(exists ? stage + tiling_.halo + pixel.in_halo + inputs[r] : zeros()), left);
#pragma unroll
          for (int c = 0; c < kChunks; ++c) multiply<T>(left, right[c / 2], c % 2, sums_[r][c]);
        }
      }
      stage = tiling_.stage_bytes - stage;
    }
  }

  // `partials` is [tiling.partials()][taps][out_channels][a group's input channels].
  __device__ __forceinline__ void write(float* partials) const {
    const Role role(conv_);
    if (!role.is_busy) return;
    const int depth = conv_.group_in.value, lane = threadIdx.x % 32;
    const int first_filter =
        (blockIdx.x * tiling_.bundles + role.bundle) * 8 * conv_.out_chunks.value;
    partials +=
        (int64_t{blockIdx.y * tiling_.teams + role.team} * conv_.taps() * conv_.out_channels +
         first_filter) *
        depth;
#pragma unroll
    for (int h = 0; h < 2 * kRows; ++h) {
      const int chunk = role.first_chunk + h, tap = conv_.in_chunks.divide(chunk);
      const int channel = (chunk - tap * conv_.in_chunks.value) * 8 + lane / 4,
                group = conv_.group_in.divide(channel);
      if (tap >= conv_.taps()) break;
#pragma unroll
      for (int i = 0; i < 2 * kChunks; ++i) {
        const int filter = (role.first_out + i / 2) * 8 + lane % 4 * 2 + i % 2;
        if (conv_.group_out.divide(filter) != group) continue;
        partials[(tap * conv_.out_channels + filter - group) * depth + channel] =
            sums_[h / 2][i / 2][h % 2 * 2 + i % 2];
      }
    }
  }

 private:
  __device__ int zeros() const { return tiling_.chunk_table; }

  __device__ __forceinline__ void fetch(int index, int stage) const {
    const Tile tile(conv_, index);
    tile.fetch_halo(stage + tiling_.halo);
    const Lane lane(tiling_.out_vectors, conv_.out_channels);
    const int offset = stage + tiling_.results + lane.vector * kVectorBytes;
    for (int at = lane.first_pixel; lane.is_busy && at < tiling_.pixels; at += lane.pixel_step) {
      const TilePixel pixel = tile_pixel(at);
      const bool exists = tile.has(pixel);
      Tile::fetch(tile.output_at(exists ? pixel : TilePixel{}, lane.channel),
                  offset + at * tiling_.out_pitch, exists);
    }
    commit_async_copies();
  }

  const GroupedConv& conv_;
  const Tiling& tiling_;
  float sums_[kRows][kChunks][4] = {};
};

}  // namespace fcb::grouped
