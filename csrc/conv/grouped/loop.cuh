// The main loop of grouped fprop and dgrad. The block's weights stay in shared memory. For each
// tile, the warps multiply 64 pixels by a column at a time and leave the results there, rounded.
// Then each thread finishes whole vectors of them, while the next halo arrives.
#pragma once

#include "conv/grouped/tile.cuh"

namespace fcb::grouped {

template <class T, bool kIsDgrad = false>
class Loop {
 public:
  // Run by the whole block.
  __device__ explicit Loop(const GroupedConv& conv) : conv_(conv), tiling_(conv.tiling) {
    fill_pixel_table(conv);
    const int chunks = conv.filter_chunks();
    for (int index = threadIdx.x; index <= chunks; index += Tiling::kThreads) {
      const int chunk = min(index, chunks - 1), tap = conv.in_chunks.divide(chunk);
      const int reversed = (chunk - tap * conv.in_chunks.value) * 8 * tiling_.weight_pitch +
                           (conv.taps() - 1 - tap) * conv.out_chunks.value * kVectorBytes;
      chunk_table()[index] = {chunk_in_halo(conv, chunk),
                              kIsDgrad ? reversed : chunk * kVectorBytes};
    }
    wait_for_previous_kernel();
    Tile(conv, blockIdx.y).fetch_halo(tiling_.halo);
    fetch_weights();
  }

  __device__ Lane lane() const { return {tiling_.out_vectors, conv_.out_channels}; }

  // For each tile a busy thread calls `with_tile(each)`, and in that `each(finish)`, which calls
  // `finish(vector)` for each of the thread's. What that returns is stored.
  template <class WithTile>
  __device__ __forceinline__ void run(WithTile with_tile) const {
    for (int index = blockIdx.y; index < tiling_.tiles; index += tiling_.blocks) {
      commit_async_copies();
      wait_async_copies<0>();
      __syncthreads();  // The halo is here, and the last results have been read.
      with_column_chunks(tiling_, [&](auto chunks) { multiply_tile<chunks()>(); });
      __syncthreads();  // The results are here, and the halo has been read.
      if (index + tiling_.blocks < tiling_.tiles)
        Tile(conv_, index + tiling_.blocks).fetch_halo(tiling_.halo);
      const Lane own = lane();
      if (!own.is_busy) continue;
      const Tile tile(conv_, index);
      if (conv_.merges_groups()) repair(tile, own);
      with_tile([&](auto finish) {
#pragma unroll 2
        for (int at = own.first_pixel; at < tiling_.pixels; at += own.pixel_step) {
          const TilePixel pixel = tile_pixel(at);
          const uint4 result = result_at(at, own);
          if (tile.has(pixel))
            *reinterpret_cast<uint4*>(tile.output_at(pixel, own.channel)) = finish(result);
        }
      });
    }
  }

 private:
  // For each chunk of a filter, its offsets in the halo and in the weights.
  __device__ int2* chunk_table() const {
    return reinterpret_cast<int2*>(shared(tiling_.chunk_table));
  }

  __device__ uint4& result_at(int pixel, const Lane& own) const {
    return *reinterpret_cast<uint4*>(
        shared(tiling_.results + pixel * tiling_.out_pitch + own.vector * kVectorBytes));
  }

  // As the layer has them: a bundle's filters, and the input channels of a group.
  __device__ int filters() const {
    return 8 * (kIsDgrad ? conv_.in_chunks : conv_.out_chunks).value;
  }
  __device__ const Divisor& group_depth() const {
    return kIsDgrad ? conv_.group_out : conv_.group_in;
  }

  // A row for each filter, with all of its bundle's input channels for each tap.
  __device__ __forceinline__ void fetch_weights() const {
    const int rows = own_bundles(conv_) * filters(), taps = conv_.taps(),
              length = taps * group_depth().value;
    const T* const weights = static_cast<const T*>(conv_.weight) +
                             int64_t{blockIdx.x} * tiling_.bundles * filters() * length;
    const int warp = threadIdx.x / 32, first = threadIdx.x % 32;
    for (int row = warp; row < rows; row += Tiling::kWarps) {
      const int offset = tiling_.weights + row * tiling_.weight_pitch;
      const T* const filter = weights + row * length;
      const int vectors = taps * (kIsDgrad ? conv_.out_chunks : conv_.in_chunks).value;
      for (int i = first; i < vectors; i += 32) {
        if (conv_.merges_groups()) {
          reinterpret_cast<uint4*>(shared(offset))[i] = {};
        } else {
          Tile::fetch(reinterpret_cast<const Vector*>(filter) + i, offset + i * kVectorBytes, true);
        }
      }
    }
    if (!conv_.merges_groups()) return;
    __syncthreads();
    const Divisor& group_filters = kIsDgrad ? conv_.group_in : conv_.group_out;
    const int depth = 8 * (kIsDgrad ? conv_.out_chunks : conv_.in_chunks).value;
#pragma unroll 4
    for (int i = threadIdx.x; i < rows * length; i += Tiling::kThreads) {
      const int row = i / length, rest = i - row * length, tap = group_depth().divide(rest);
      const int channel =
          (group_filters.divide(row % filters()) - tap) * group_depth().value + rest;
      reinterpret_cast<T*>(
          shared(tiling_.weights + row * tiling_.weight_pitch))[tap * depth + channel] = weights[i];
    }
  }

  template <int kChunks>
  __device__ __forceinline__ void multiply_tile() const {
    constexpr int kRows = Tiling::kWarpPixels / 16, kPairs = ceil_div(kChunks, 2);
    const int thread = fresh_thread_index(), lane = thread % 32,
              columns = own_bundles(conv_) * tiling_.columns;
    const int chunk_bytes = kIsDgrad ? kVectorBytes : 8 * tiling_.weight_pitch;
    for (int item = thread / 32; item < columns * (tiling_.pixels / Tiling::kWarpPixels);
         item += Tiling::kWarps) {
      const int first_pixel = item / columns * Tiling::kWarpPixels, column = item % columns;
      const int bundle = column / tiling_.columns,
                first_chunk = (column - bundle * tiling_.columns) * kChunks;
      int pixels[kRows], weights[kPairs];
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        pixels[r] = tiling_.halo + tile_pixel(first_pixel + 16 * r + lane % 16).in_halo +
                    bundle * conv_.in_chunks.value * kVectorBytes;
      }
#pragma unroll
      for (int p = 0; p < kPairs; ++p) {
        const int chunk = min(first_chunk + 2 * p + lane / 8 % 2, conv_.out_chunks.value - 1);
        weights[p] = tiling_.weights + (bundle * filters() + lane % 8) * tiling_.weight_pitch +
                     chunk * chunk_bytes;
      }

      float sums[kRows][kChunks][4] = {};
      const auto step = [&](int chunk, auto depth) {
        const int2 offsets = chunk_table()[chunk + lane / 16];
        uint32_t right[kPairs][4], left[4];
#pragma unroll
        for (int p = 0; p < kPairs; ++p)
          load_matrices<kIsDgrad>(shared(weights[p] + offsets.y), right[p]);
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          load_matrices<false>(shared(pixels[r] + offsets.x), left);
#pragma unroll
          for (int c = 0; c < kChunks; ++c)
            multiply<T, depth()>(left, right[c / 2], c % 2, sums[r][c]);
        }
      };
      const int chunks = conv_.filter_chunks();
#pragma unroll(kChunks <= 2 ? 2 : 1)
      for (int chunk = 0; chunk + 1 < chunks; chunk += 2)
        step(chunk, std::integral_constant<int, 16>{});
      if (chunks % 2) step(chunks - 1, std::integral_constant<int, 8>{});

      const int first = tiling_.results + (first_pixel + lane / 4) * tiling_.out_pitch +
                        lane % 4 * 4 +
                        (bundle * conv_.out_chunks.value + first_chunk) * kVectorBytes;
#pragma unroll
      for (int c = 0; c < kChunks; ++c) {
        if (first_chunk + c >= conv_.out_chunks.value) break;
#pragma unroll
        for (int h = 0; h < 2 * kRows; ++h) {
          const float* const pair = sums[h / 2][c] + h % 2 * 2;
          *reinterpret_cast<uint32_t*>(shared(first + 8 * h * tiling_.out_pitch +
                                              c * kVectorBytes)) = pack_pair<T>(pair[0], pair[1]);
        }
      }
    }
  }

  // An infinity times the zeros between groups is NaN, in groups that it does not belong to.
  __device__ __forceinline__ void repair(const Tile& tile, const Lane& own) const {
    PairOf<T> worst = twice<T>(0);
    for (int at = own.first_pixel; at < tiling_.pixels; at += own.pixel_step) {
      const uint4 result = result_at(at, own);
      for (const uint32_t word : {result.x, result.y, result.z, result.w}) {
        worst = __hmax2_nan(worst, bit_cast<PairOf<T>>(word));
      }
    }
    if (__hbeq2(worst, worst)) return;
#pragma unroll 1
    for (int at = own.first_pixel; at < tiling_.pixels; at += own.pixel_step) {
      T* const values = reinterpret_cast<T*>(&result_at(at, own));
#pragma unroll 1
      for (int i = 0; i < 8 && tile.has(tile_pixel(at)); ++i) {
        if (__hisnan(values[i]))
          values[i] = convolve_one(tile.place_of(tile_pixel(at)), own.channel + i);
      }
    }
  }

  // From global memory.
  __device__ __forceinline__ float convolve_one(const Pixel& pixel, int channel) const {
    const GroupedConv::Axis &height = conv_.height, &width = conv_.width;
    const int group = conv_.group_out.divide(channel), depth = conv_.group_in.value,
              taps = conv_.taps();
    const int own = channel - group * conv_.group_out.value;
    float sum = 0;
#pragma unroll 1
    for (int term = 0; term < taps * depth && sum == sum; ++term) {
      const int tap = conv_.group_in.divide(term), index = term - tap * depth,
                down = tap / width.kernel;
      const int y = pixel.row * height.stride - height.padding + down * height.dilation;
      const int x = pixel.column * width.stride - width.padding +
                    (tap - down * width.kernel) * width.dilation;
      const uint32_t row = y >> height.spread, column = x >> width.spread;
      if (y & height.spread || x & width.spread || row >= height.size || column >= width.size)
        continue;
      const int64_t place = (pixel.sample * height.size + row) * width.size + column;
      const int in_channel = group * depth + index;
      const int weight = kIsDgrad
                             ? (in_channel * taps + taps - 1 - tap) * conv_.group_out.value + own
                             : channel * taps * depth + term;
      sum = fmaf(static_cast<const T*>(
                     conv_.input)[place * (conv_.in_channels + conv_.input_gap) + in_channel],
                 static_cast<const T*>(conv_.weight)[weight], sum);
    }
    return sum;
  }

  const GroupedConv& conv_;
  const Tiling& tiling_;
};

}  // namespace fcb::grouped
