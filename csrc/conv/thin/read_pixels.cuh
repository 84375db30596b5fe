// Reads chunks of a 16-bit channels_last tensor of the output's shape, in the order of y.
//
// The warpgroup copies [pixel][channel] into its staging area, and ldmatrix transposes. Once a
// chunk is used, the copy of the one that most likely comes next starts.
#pragma once

#include "common/mma.cuh"
#include "conv/thin/chunk.cuh"

namespace fcb {

// [channel of the thread][j]: positions 8 j + 2 t and the next, in 16 bits each.
using PackedRow = uint32_t[kPairs];
using PackedChunk = PackedRow[2];

// From a thread's first channel to its second: each warp transposes 8 of the first 32.
constexpr int kTransposedGap = 32;

// Fills each half of a word with the top bit of one byte of `low` and of `high`.
__device__ __forceinline__ uint32_t spread_top_bits(uint32_t low, uint32_t high, int byte) {
  uint32_t word;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(low), "r"(high), "r"(0xcc88 + 0x1111 * byte));
  return word;
}

// Zeroes the positions that are no pixels.
__device__ __forceinline__ void keep_pixels(const ThinChunk& chunk, PackedChunk& words) {
  const uint32_t mask = chunk.pixel_mask();
#pragma unroll
  for (int j = 0; j < kPairs; ++j) {
    const int bit = 2 * j % 8;
    const uint32_t kept = spread_top_bits(mask << (7 - bit), mask << (6 - bit), 2 * j / 8);
    words[0][j] &= kept, words[1][j] &= kept;
  }
}

template <class T>
class PixelReader {
 public:
  __device__ PixelReader(const ThinConv& conv, const ThinChannels& channels, uint4* staging,
                         int warpgroup)
      : conv_(conv),
        channels_(channels),
        staging_(reinterpret_cast<T*>(staging)),
        warpgroup_(warpgroup) {}

  __device__ ~PixelReader() { wait_async_copies<0>(); }

  // Calls `use(r, words)` for each of the thread's channels. Positions that are no pixels, and
  // channels past the last, get arbitrary bits.
  template <class Use>
  __device__ __forceinline__ void read(const void* tensor, const ThinChunk& chunk, Use use) {
    const int pixel = chunk.sample * conv_.shape.out_pixels() + chunk.pixel;
    const int step = conv_.tiling.strips.value > 1 ? conv_.shape.out_width : chunk.count;
    wait_async_copies<0>();
    if (pixel != fetched_) {
      fetch(tensor, pixel);
      wait_async_copies<0>();
    }
    sync_warpgroup(warpgroup_);  // Every thread's copies have arrived.
    PackedRow words;
    transpose(chunk, 0, words);
    use(0, words);
    if (channels_.per_thread == 2) transpose(chunk, 1, words);
    sync_warpgroup(warpgroup_);  // Every warp has read them.
    if (channels_.per_thread == 2) use(1, words);
    fetch(tensor, pixel + step);  // Before `use`, it would hold up the registers of its addresses.
  }

 private:
  static constexpr int kChunk = ThinTiling::kChunk;

  // As many pixels from `first` on as a chunk may have. A pixel gets four threads.
  __device__ __forceinline__ void fetch(const void* tensor, int first) {
    const ConvShape32& shape = conv_.shape;
    const ThinTiling& tiling = conv_.tiling;
    const int most =
        min(tiling.strip_width * (tiling.strips.value > 1 ? 1 : tiling.tile_rows), kChunk);
    const int count = min(shape.batch * shape.out_pixels() - first, most);
    constexpr int kStride = kWarpgroupThreads / 4, kHalf = 4 * kLanes<T>;
    const int thread = fresh_thread_index() % kWarpgroupThreads;
    const int pixel = thread / 4, channel = thread % 4 * kLanes<T>;
    const T* from = static_cast<const T*>(tensor) + int64_t{first + pixel} * shape.out_channels +
                    (channels_.first + channel);
    T* to = staging_ + pixel * tiling.staging_pitch + channel;
#pragma unroll
    for (int k = 0; k < kChunk; k += kStride) {
      const int channels = pixel + k < count ? channels_.count : 0;
      if (channel < channels) copy_vector_async(to, from);
      if (channel + kHalf < channels) copy_vector_async(to + kHalf, from + kHalf);
      from += kStride * shape.out_channels, to += kStride * tiling.staging_pitch;
    }
    commit_async_copies();
    fetched_ = first;
  }

  // Lane l names the rows of positions l, 32 + l, 64 + l and 96 + l.
  __device__ __forceinline__ void transpose(const ThinChunk& chunk, int r, PackedRow& words) const {
    const int thread = fresh_thread_index() % kWarpgroupThreads, lane = thread % 32;
    const uint8_t* places = chunk.map.places[lane % 8 / 2] + lane / 8 * 2 + lane % 2;
    const T* first = staging_ + min(thread / 32 * 8 + r * kTransposedGap, channels_.count - 8);
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      load_matrices<true>(first + places[8 * quarter] * conv_.tiling.staging_pitch,
                          words + 4 * quarter);
    }
  }

  const ThinConv& conv_;
  const ThinChannels& channels_;
  T* const staging_;
  const int warpgroup_;
  int fetched_ = -1;  // The first pixel in the staging area, counted through the batch.
};

}  // namespace fcb
