// A thread's place in ChannelTiles, and what a block does for all of its tile's channels.
#pragma once

#include "functors/normalize.cuh"
#include "ops/channel_tiles.h"

namespace fcb {

template <class T>
struct TilePlace {
  int row, column;
  int vector;    // Of a pixel.
  bool is_busy;  // It has a vector.
  int channel;   // The thread's own among the tile's, for work on single channels, or else -1.

  __device__ TilePlace(const ChannelTiles& tiles, int tile, uint32_t thread = fresh_thread_index())
      : row(thread / tiles.width),
        column(thread % tiles.width),
        vector(tile * tiles.width + column),
        is_busy(row < tiles.rows() && vector < tiles.vectors),
        channel(tile * tiles.width * kLanes<T> + thread) {
    if (thread >= tiles.width * kLanes<T> || channel >= tiles.vectors * kLanes<T>) channel = -1;
  }
};

// In shared memory: the BatchNorm of a pending input.
template <class T>
struct alignas(kVectorBytes) TileAffines {
  using Table = float[ChannelTiles::kMaxWidth][kLanes<T>];
  Table means, gains, shifts;

  // Run by the whole block.
  __device__ __forceinline__ void fill(const Normalization& norm, const TilePlace<T>& place) {
    if (place.channel >= 0) {
      const Affine affine = saved_affine(norm, place.channel);
      const int column = threadIdx.x / kLanes<T>, lane = threadIdx.x % kLanes<T>;
      means[column][lane] = affine.mean, gains[column][lane] = affine.gain;
      shifts[column][lane] = affine.shift;
    }
    __syncthreads();
  }

  __device__ __forceinline__ void read(const TilePlace<T>& place, Affine (&own)[kLanes<T>]) const {
#pragma unroll
    for (int i = 0; i < kLanes<T>; ++i) {
      own[i] = {means[place.column][i], gains[place.column][i], shifts[place.column][i]};
    }
  }
};

// Adds up kSums sums for each channel over the block's rows. A thread with a channel gets its
// totals. Run by the whole block, once.
template <class T, int kSums>
__device__ __forceinline__ void add_up_rows(const ChannelTiles& tiles, const TilePlace<T>& place,
                                            const float (&sums)[kSums][kLanes<T>],
                                            float (&totals)[kSums]) {
  __shared__ __align__(kVectorBytes) float of_threads[kSums][ChannelTiles::kThreads * kLanes<T>];
#pragma unroll
  for (int k = 0; k < kSums; ++k) {
    totals[k] = 0;
#pragma unroll
    for (int i = 0; i < kLanes<T>; ++i) of_threads[k][threadIdx.x * kLanes<T> + i] = sums[k][i];
  }
  __syncthreads();
  if (place.channel < 0) return;
  for (int row = 0; row < tiles.rows(); ++row) {
#pragma unroll
    for (int k = 0; k < kSums; ++k) {
      totals[k] += of_threads[k][row * tiles.width * kLanes<T> + threadIdx.x];
    }
  }
}

}  // namespace fcb
