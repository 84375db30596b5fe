// An output that the depthwise fprop never writes: it computes the 1x1 layer that reads it.
//
// A block has all the channels of its strip. Each row of the output goes into shared memory, and is
// multiplied after the next step's barrier, while the next row goes into a second place.
//
//   shared memory:  stages | two rows | weights | gains, shifts
#pragma once

#include "conv/depthwise/pointwise.cuh"
#include "functors/activation.cuh"

namespace fcb::depthwise {

// It stands in for the loop's RunWriter.
template <class T>
class Projector {
  static constexpr uint32_t kPixels = PointwiseFilters::kTilePixels;

 public:
  // Run by the whole block. `mask` has the columns that the thread writes.
  __device__ Projector(const DepthwiseConv& conv, const DepthwiseProjection& of, const Place& place,
                       uint32_t mask)
      : conv_(conv),
        of_(of),
        mask_(mask),
        run_(pinned(rows() + place.run * kRun * of.filters.pitch + place.pair * kPairBytes)) {
    clear_shared(of.rows_offset, of.filters.affines_offset);
  }

  __device__ void load_layer() const {
    load_filters(of_.filters, 0, of_.sectors.value * Tiling::kSectorChannels, of_.out_channels);
  }

  // `row` counts through all samples.
  __device__ __forceinline__ void write(int row, const uint32_t (&words)[kRun]) {
    const uint32_t first = run_ + row % 2u * of_.row_bytes;
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      store_shared_word_if(mask_, i, first + i * of_.filters.pitch, words[i]);
    row_ = row;
    if (!of_.residual) return;
    const uint32_t offset = fresh_thread_index() * Tiling::kLineBytes;
    if (offset < columns() * pixel_bytes())
      prefetch(row_of(static_cast<const char*>(of_.residual)) + offset);
  }

  // Projects the row that was written before the barrier, if any was. Only whole warps take part.
  __device__ __forceinline__ void flush() {
    if (row_ < 0) return;
    const uint32_t thread = fresh_thread_index(), warp = uniform(thread / 32),
                   warps = blockDim.x / 32;
    const uint32_t tiles = warp < warps ? ceil_div(columns(), kPixels) * of_.sectors.value : 0;
#pragma unroll 1
    for (uint32_t tile = warp; tile < tiles; tile += warps) {
      const uint32_t place = of_.sectors.divide(tile);
      project(place * kPixels, tile - place * of_.sectors.value, thread % 32);
    }
    row_ = -1;
  }

 private:
  __device__ uint32_t rows() const { return shared_address(shared_memory()) + of_.rows_offset; }
  __device__ uint32_t pixel_bytes() const { return of_.out_channels * kElementBytes; }
  __device__ uint32_t columns() const { return own_strip(conv_).last - own_strip(conv_).first; }

  // The strip's part of it, in a tensor of the projection's size.
  template <class Byte>
  __device__ Byte* row_of(Byte* tensor) const {
    return advanced(tensor + own_strip(conv_).first * pixel_bytes(), row_,
                    conv_.shape.out_width * pixel_bytes());
  }

  // A tile, from the strip's `first` column on.
  __device__ __forceinline__ void project(uint32_t first, uint32_t sector, uint32_t lane) const {
    const uint32_t column = first + lane / 4,
                   byte = sector * kSectorBytes + lane % 4 * sizeof(uint2);
    const auto has = [&](int i) { return column + 8 * i < columns() && byte < pixel_bytes(); };
    const auto offset = [&](int i) { return (column + 8 * i) * pixel_bytes() + byte; };
    uint2 residual[2] = {};
    if (of_.residual) {
      const char* const row = row_of(static_cast<const char*>(of_.residual));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (has(i)) residual[i] = *reinterpret_cast<const uint2*>(row + offset(i));
      }
    }
    float4 quads[2];
    SectorFilters<T>(of_.filters, sector, lane)
        .apply(rows() + row_ % 2u * of_.row_bytes + (first + lane % 16) * of_.filters.pitch +
                   lane / 16 * kVectorBytes,
               quads);
    auto& z = reinterpret_cast<float (&)[8]>(quads);
    const auto add_residual = [&] {
      float values[8];
      unpack<T>({residual[0].x, residual[0].y, residual[1].x, residual[1].y}, values);
#pragma unroll
      for (int i = 0; i < 8; ++i) z[i] += values[i];
    };
    if (of_.residual && !of_.adds_last) add_residual();
    if (of_.filters.norm.activation != Activation::kNone) {
      with_masking_activation(of_.filters.norm, [&](auto activation) {
#pragma unroll
        for (float& value : z) value = activation.value(value);
      });
    }
    if (of_.adds_last) add_residual();
    const uint4 words = pack<T>(z);
    char* const row = row_of(static_cast<char*>(of_.output));
    store_words_if(has(0), row + offset(0), {words.x, words.y});
    store_words_if(has(1), row + offset(1), {words.z, words.w});
  }

  const DepthwiseConv& conv_;
  const DepthwiseProjection& of_;
  const uint32_t mask_, run_;
  int row_ = -1;  // That waits in shared memory.
};

}  // namespace fcb::depthwise
