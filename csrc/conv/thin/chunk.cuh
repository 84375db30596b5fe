// A chunk: the 128 positions of a tile that one product covers, and who holds which.
//
// Positions run along the tile's rows, halo columns included, so some are not output pixels. Those
// that are make one run of consecutive pixels. Lane 4 g + t of a warp holds positions 8 j + 2 t and
// the next, for j < 16, of its one or two channels.
#pragma once

#include "conv/thin/input.cuh"

namespace fcb {

constexpr int kPairs = ThinTiling::kChunk / 8;

// [channel of the thread][2 j + (0 or 1)]
using Accumulators = float[2][2 * kPairs];

// To the 16-bit values that storing them would leave.
template <class T>
__device__ __forceinline__ void round_to(Accumulators& y) {
#pragma unroll
  for (int i = 0; i < 2 * kPairs; ++i) {
    const float2 rounded = unpack_pair<T>(pack_pair<T>(y[0][i], y[1][i]));
    y[0][i] = rounded.x, y[1][i] = rounded.y;
  }
}

// What a thread needs to know of its 32 positions in a chunk.
struct PositionMap {
  // Each position's pixel in the run. The others get the places behind it, so that all may be
  // stored.
  uint8_t places[4][2 * kPairs];
  uint32_t is_pixel[4];
};
static_assert(sizeof(PositionMap) == ThinTiling::kMapCells * kVectorBytes);

// The output pixels that come before a position of a tile.
__device__ __forceinline__ int pixels_before(const ThinTiling& tiling, int position) {
  const int row = tiling.pitch.divide(position);
  return row * tiling.strip_width + min(position - row * tiling.pitch.value, tiling.strip_width);
}

// Run by the whole block. All tiles share the maps; one with fewer rows just ends sooner.
__device__ __forceinline__ void build_position_maps(const ThinTiling& tiling, PositionMap* maps) {
  constexpr int kChunk = ThinTiling::kChunk;
  const int lane = threadIdx.x / 32 % 4, held = threadIdx.x % 32;
  const int position = held / 2 * 8 + lane * 2 + held % 2;
  for (int chunk = threadIdx.x / kChunk; chunk < tiling.map_chunks; chunk += tiling.warpgroups()) {
    const int before = pixels_before(tiling, chunk * kChunk + position);
    const bool is_pixel = pixels_before(tiling, chunk * kChunk + position + 1) > before;
    const int place = before - pixels_before(tiling, chunk * kChunk);
    // Where pixels come in aligned pairs, so do the other places.
    const int spare = (kChunk - 1 - (position - place)) ^ (1 - tiling.strip_width % 2);
    maps[chunk].places[lane][held] = is_pixel ? place : spare;
    const uint32_t votes = __ballot_sync(~0u, is_pixel);
    if (held == 0) maps[chunk].is_pixel[lane] = votes;
  }
}

// A thread's row of PositionMap::places, in registers.
struct alignas(16) Places {
  uint32_t words[kPairs / 2];
  __device__ int operator[](int i) const { return __byte_perm(words[i / 4], 0, 0x4440 + i % 4); }
  // first + place * factor, in one instruction. The factor is below 256.
  __device__ uint32_t scaled(int i, uint32_t factor, uint32_t first) const {
    return __dp4a(words[i / 4], factor << 8 * (i % 4), first);
  }
};

// How many of its own positions the lane of a quad has before this one.
__device__ __forceinline__ int held_before(int position, int lane) {
  return (position >> 3) * 2 + min(max((position & 7) - 2 * lane, 0), 2);
}

struct ThinChunk {
  const PositionMap& map;
  int positions;  // From here on, none is a pixel.
  int sample;
  int pixel;  // The run's first, in its sample.
  int count;
  // The warpgroup's chunks join up until a sample or a strip's row ends.
  int earlier;         // Pixels that it has handed over without a gap before these.
  bool ends_run;       // Its next chunk does not start where this one ends.
  const uint4* cells;  // The input of position 0, in the first plane.
  bool usable;         // As in StagedTile.

  // Bit i says whether the thread's position i is a pixel.
  __device__ uint32_t pixel_mask() const {
    const int lane = threadIdx.x % 4;
    return map.is_pixel[lane] & ~__funnelshift_lc(0, ~0u, held_before(positions, lane));
  }

  __device__ Places places() const {
    return reinterpret_cast<const Places*>(map.places)[fresh_thread_index() % 4];
  }
};

// A block's filters are [member of a team][32 * thread_channels].
struct FilterPlace {
  int member, channel;
};

__device__ __forceinline__ FilterPlace place_of_filter(const ThinTiling& tiling, int filter) {
  return {filter >> (4 + tiling.thread_channels), filter & (32 * tiling.thread_channels - 1)};
}

__device__ __forceinline__ int first_channel(const ThinTiling& tiling, int member) {
  return (blockIdx.y * tiling.team_size + member) * tiling.tile_channels;
}

// At least out_channels if the filter has no channel.
__device__ __forceinline__ int channel_of_filter(const ThinConv& conv, int filter) {
  const auto [member, channel] = place_of_filter(conv.tiling, filter);
  return channel < conv.tiling.tile_channels ? first_channel(conv.tiling, member) + channel
                                             : conv.shape.out_channels;
}

// The output channels of this warpgroup and this thread.
struct ThinChannels {
  int first;  // Of the warpgroup.
  int count;
  int own;  // The thread's first, counted from the warpgroup's.
  int per_thread;
  int gap;  // From the thread's first to its second.

  __device__ ThinChannels(const ThinConv& conv, int member, int gap)
      : first(first_channel(conv.tiling, member)),
        count(min(conv.tiling.tile_channels, conv.shape.out_channels - first)),
        own(threadIdx.x % kWarpgroupThreads / 4 * (gap == 1 ? conv.tiling.thread_channels : 1)),
        per_thread(conv.tiling.thread_channels),
        gap(gap) {}

  __device__ int in_tile(int r) const { return own + r * gap; }
  __device__ bool has(int r) const { return r < per_thread && in_tile(r) < count; }
  __device__ int index(int r) const { return first + in_tile(r); }
};

}  // namespace fcb
