// An input that the depthwise fprop computes for itself: a 1x1 layer on a tensor of few channels.
//
// The ring's stages hold rows of that narrow tensor. Each step first expands its rows on the tensor
// cores, 16 pixels by one sector of channels at a time, into the rows that the filter then reads.
// Their padding is zero from the start, and never written.
//
//   shared memory:  stages | expanded rows | weights | gains, shifts
#pragma once

#include "conv/depthwise/pointwise.cuh"
#include "functors/activation.cuh"

namespace fcb::depthwise {

template <class T, int kStride>
class ExpandedRows {
  static constexpr int kPixels = PointwiseFilters::kTilePixels;
  static constexpr int kChannels = Tiling::kSectorChannels;

 public:
  // As in StagedRows, run 0 starts on column `origin`, and only `columns` exist.
  __device__ ExpandedRows(const DepthwiseConv& conv, const Place& place, int origin,
                          Columns columns)
      : conv_(conv),
        tiling_(conv.fprop),
        of_(conv.expansion),
        first_(columns.first),
        count_(columns.last - columns.first),
        indent_(columns.first - origin),
        run_(pinned(start() + of_.rows_offset + place.run * kRun * kStride * of_.pitch +
                    place.pair * kPairBytes)) {}

  // Run by the whole block, before all else.
  __device__ void clear() const { clear_shared(0, of_.filters.affines_offset); }

  // They are ready after the next barrier.
  __device__ void load_layer() const {
    const int channels = tiling_.sectors * kChannels;
    load_filters(of_.filters, blockIdx.x * channels, channels, conv_.shape.out_channels);
  }

  // `row` counts through all samples. It goes `offset` bytes into shared memory.
  __device__ __forceinline__ void copy(const void* tensor, int row, int offset) const {
    const int vectors = of_.filters.vectors.value;
    const char* const source =
        advanced(static_cast<const char*>(tensor) + uint32_t(first_ * vectors * kVectorBytes), row,
                 conv_.shape.in_width * vectors * kVectorBytes);
#pragma unroll 1
    for (int index = fresh_thread_index(); index < count_ * vectors; index += blockDim.x) {
      const int pixel = of_.filters.vectors.divide(index);
      copy_vector_async(shared_memory() + offset + pixel * of_.filters.pitch +
                            (index - pixel * vectors) * kVectorBytes,
                        advanced(source, index, kVectorBytes));
    }
  }

  // Expands the stage's rows [first, last). Run by the whole block, and ends with its barrier.
  __device__ __forceinline__ void expand(int stage, int first, int last) const {
    with_activation(of_.filters.norm, [&](auto activation) {
      const uint32_t thread = fresh_thread_index(), warp = uniform(thread / 32);
      const int part = of_.sectors.divide(warp);
      if (part >= of_.parts) return;
#pragma unroll 1
      for (int sector = warp - part * tiling_.sectors; sector < tiling_.sectors;
           sector += blockDim.x / 32) {
        expand_sector(activation, stage, first, last, sector, part, thread % 32);
      }
    });
    __syncthreads();
  }

  // Reads this thread's channels of kCount columns of an expanded row, from the start of its run.
  template <int kCount>
  __device__ __forceinline__ void read(int row, float2 (&pairs)[kCount]) const {
    const uint32_t first = pinned(run_ + row * of_.row_bytes);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      pairs[i] = pinned(unpack_pair<T>(load_shared_word(first + i * of_.pitch)));
    }
  }

 private:
  __device__ static uint32_t start() { return shared_address(shared_memory()); }

  template <class Function>
  __device__ __forceinline__ void expand_sector(Function activation, int stage, int first, int last,
                                                int sector, int part, uint32_t lane) const {
    const SectorFilters<T> filters(of_.filters, sector, lane);
    const int first_pixel = part * kPixels, step = of_.parts * kPixels;
#pragma unroll 1
    for (int row = first; row < last; ++row) {
      uint32_t source = start() + stage + row * tiling_.in_row_bytes + lane / 16 * kVectorBytes +
                        (first_pixel + lane % 16) * of_.filters.pitch;
      uint32_t target = start() + of_.rows_offset + row * of_.row_bytes + sector * kSectorBytes +
                        (indent_ + first_pixel + lane / 4) * of_.pitch + lane % 4 * 8;
#pragma unroll 1
      for (int left = count_ - first_pixel; left > 0; left -= step) {
        float4 z[2];
        filters.apply(source, z);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const uint2 words = {pack_activated<T>(activation, z[i].x, z[i].y),
                               pack_activated<T>(activation, z[i].z, z[i].w)};
          store_shared_words_if(int(lane / 4) + 8 * i < left, target + 8 * i * of_.pitch, words);
        }
        source += step * of_.filters.pitch, target += step * of_.pitch;
      }
    }
  }

  const DepthwiseConv& conv_;
  const Tiling& tiling_;
  const DepthwiseExpansion& of_;
  const int first_, count_, indent_;  // Of the columns that exist.
  const uint32_t run_;
};

}  // namespace fcb::depthwise
