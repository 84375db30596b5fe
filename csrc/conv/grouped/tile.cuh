// What the grouped kernels share. A block keeps a few bundles of channels, and walks over tiles of
// the output: a rectangle, or a few whole small images. A tile's input is loaded once, with its
// halo. ldmatrix takes an address for each pixel, so a tap is only an offset, whatever the stride.
//
// Groups narrower than a chunk are multiplied together, with zeros between them in the weights.
#pragma once

#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "common/elements.cuh"
#include "common/launch.cuh"
#include "common/mma.cuh"
#include "conv/grouped/params.h"

namespace fcb::grouped {

using Tiling = GroupedTiling;
using Vector = cute::uint128_t;

__device__ __forceinline__ char* shared(int offset) {
  extern __shared__ __align__(128) char grouped_memory[];
  return grouped_memory + offset;
}

// `right` has two chunks of columns: both of their first halves, and then both second ones. With
// kDepth 8 only the first halves count.
template <class T, int kDepth = 16>
__device__ __forceinline__ void multiply(const uint32_t (&left)[4], const uint32_t (&right)[4],
                                         int chunk, float (&sums)[4]) {
  constexpr bool kHalf = std::is_same_v<T, __half>;
  auto& [a, b, c, d] = sums;
  if constexpr (kDepth == 16) {
    MmaSync<T>::fma(a, b, c, d, left[0], left[1], left[2], left[3], right[chunk], right[chunk + 2],
                    a, b, c, d);
  } else {
    std::conditional_t<kHalf, cute::SM80_16x8x8_F32F16F16F32_TN,
                       cute::SM80_16x8x8_F32BF16BF16F32_TN>::fma(a, b, c, d, left[0], left[1],
                                                                 right[chunk], a, b, c, d);
  }
}

// Calls `function` with tiling.column_chunks as a constant.
template <class Function>
__device__ __forceinline__ void with_column_chunks(const Tiling& tiling, Function function) {
  static_assert(Tiling::kMostColumnChunks == 4);
  if (tiling.column_chunks == 1) return function(std::integral_constant<int, 1>{});
  if (tiling.column_chunks == 2) return function(std::integral_constant<int, 2>{});
  if (tiling.column_chunks == 3) return function(std::integral_constant<int, 3>{});
  function(std::integral_constant<int, 4>{});
}

struct Pixel {
  int sample, row, column;

  __device__ static Pixel at(int index, const Divisor& height, const Divisor& width) {
    const int line = width.divide(index), sample = height.divide(line);
    return {sample, line - sample * height.value, index - line * width.value};
  }
};

// An entry of the table of a tile's pixels.
struct alignas(8) TilePixel {
  int in_halo;  // Bytes from the halo's start to the pixel's first tap.
  uint8_t sample, row;
  uint16_t column;
};

__device__ __forceinline__ const TilePixel& tile_pixel(int index) {
  return reinterpret_cast<const TilePixel*>(shared(0))[index];
}

// Pixels that only round the tile up lie in no image, and read its first.
__device__ __forceinline__ void fill_pixel_table(const GroupedConv& conv) {
  const Tiling& tiling = conv.tiling;
  for (int index = threadIdx.x; index < tiling.pixels; index += Tiling::kThreads) {
    const auto [sample, row, column] = Pixel::at(index, tiling.height, tiling.width);
    const int line = sample * tiling.halo_height.value + row * conv.height.stride;
    const int offset =
        (line * tiling.halo_width.value + column * conv.width.stride) * tiling.in_pitch;
    reinterpret_cast<TilePixel*>(shared(0))[index] =
        sample < tiling.samples ? TilePixel{offset, uint8_t(sample), uint8_t(row), uint16_t(column)}
                                : TilePixel{0, 0, 0, 0xffff};
  }
}

// Bytes in the halo from a pixel's first tap to a chunk of a bundle's filter.
__device__ __forceinline__ int chunk_in_halo(const GroupedConv& conv, int chunk) {
  const int tap = conv.in_chunks.divide(chunk), row = tap / conv.width.kernel;
  const int pixel = row * conv.height.dilation * conv.tiling.halo_width.value +
                    (tap - row * conv.width.kernel) * conv.width.dilation;
  return pixel * conv.tiling.in_pitch + (chunk - tap * conv.in_chunks.value) * kVectorBytes;
}

// For work on whole vectors. A thread keeps one of its block's, and takes every few pixels.
struct Lane {
  int first_pixel, pixel_step, vector, channel;
  bool is_busy;

  __device__ Lane(const Divisor& vectors, int channels) {
    const int thread = fresh_thread_index();
    first_pixel = vectors.divide(thread), pixel_step = vectors.divide(Tiling::kThreads);
    vector = thread - first_pixel * vectors.value;
    channel = (blockIdx.x * vectors.value + vector) * 8;
    is_busy = first_pixel < pixel_step && channel < channels;
  }
};

class Tile {
 public:
  __device__ Tile(const GroupedConv& conv, int index)
      : conv_(conv), first_(Pixel::at(index, conv.tiling.tiles_down, conv.tiling.tiles_across)) {
    const Tiling& tiling = conv.tiling;
    first_ = {first_.sample * tiling.samples, first_.row * tiling.height.value,
              first_.column * tiling.width.value};
    columns_ = min(conv.width.out_size - first_.column, tiling.width.value);
  }

  __device__ bool has(const TilePixel& pixel) const {
    return pixel.column < columns_ && first_.row + pixel.row < conv_.height.out_size &&
           first_.sample + pixel.sample < conv_.batch;
  }

  __device__ Pixel place_of(const TilePixel& pixel) const {
    return {first_.sample + pixel.sample, first_.row + pixel.row, first_.column + pixel.column};
  }

  __device__ Vector* output_at(const TilePixel& pixel, int channel) const {
    const auto [sample, row, column] = place_of(pixel);
    const int index = (sample * conv_.height.out_size + row) * conv_.width.out_size + column;
    return static_cast<Vector*>(conv_.output) +
           (int64_t{index} * ((conv_.out_channels + conv_.output_gap) / 8) + channel / 8);
  }

  // Starts the copies, with zeros for the padding.
  __device__ __forceinline__ void fetch_halo(int offset) const {
    const Tiling& tiling = conv_.tiling;
    const GroupedConv::Axis &height = conv_.height, &width = conv_.width;
    const Lane lane(tiling.in_vectors, conv_.in_channels);
    if (!lane.is_busy) return;
    const int top = first_.row * height.stride - height.padding;
    const int left = first_.column * width.stride - width.padding;
    const Vector* const input = static_cast<const Vector*>(conv_.input) + lane.channel / 8;
    const int pitch = (conv_.in_channels + conv_.input_gap) / 8;
    offset += lane.vector * kVectorBytes;
#pragma unroll 2
    for (int index = lane.first_pixel; index < tiling.halo_pixels; index += lane.pixel_step) {
      const Pixel own = Pixel::at(index, tiling.halo_height, tiling.halo_width);
      const int sample = first_.sample + own.sample, y = top + own.row, x = left + own.column;
      const uint32_t row = y >> height.spread, column = x >> width.spread;
      const bool exists = !(y & height.spread) && !(x & width.spread) && row < height.size &&
                          column < width.size && sample < conv_.batch;
      const int pixel = exists ? (sample * height.size + row) * width.size + column : 0;
      fetch(input + int64_t{pixel} * pitch, offset + index * tiling.in_pitch, exists);
    }
  }

  __device__ static void fetch(const Vector* from, int offset, bool exists) {
    cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<Vector>::copy(
        *from, *reinterpret_cast<Vector*>(shared(offset)), exists);
  }

 private:
  const GroupedConv& conv_;
  Pixel first_;
  int columns_;
};

// Of the block's, which may be fewer in the last.
__device__ __forceinline__ int own_bundles(const GroupedConv& conv) {
  return min(conv.out_chunks.divide(conv.out_channels / 8) - int(blockIdx.x) * conv.tiling.bundles,
             conv.tiling.bundles);
}

template <auto kKernel, class... Args>
void launch_tiled(const Stream& stream, const GroupedConv& conv, const Args&... args) {
  const Tiling& tiling = conv.tiling;
  launch<kKernel>(stream, dim3(tiling.channel_tiles, tiling.blocks, tiling.part_blocks),
                  Tiling::kThreads, tiling.shared_bytes, conv, args...);
}

}  // namespace fcb::grouped
