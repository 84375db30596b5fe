// Writes the maxima of windows of 2 or 3 pixels each way, at a stride of 2, in channels_last.
//
// A chunk is one row of a strip, and its window c starts at position 2 c. So a thread has the first
// two columns of 16 windows, and the next lane has their third. The maxima of a window's earlier
// rows wait in registers. A warp's 16 channels of a pixel fill a sector, so nothing is staged.
#pragma once

#include "conv/thin/chunk.cuh"

namespace fcb {

// Stands for a ThinChunk. Its first position may lie in the pool's padding.
struct PooledRow {
  int sample, row, column;
  bool starts_tile;  // A window that ends on such a row is another team's, or above the image.
};

// What ThinPass::kWinners needs besides. A channel's winner is its largest y times the sign of its
// gain, and the first of equals. A NaN need not win, since it spoils the channel's statistics.
struct WinnerOptions {
  float gains[2];
  uint8_t* taps;
};

template <class T, bool kWinners>
class PoolWriter {
 public:
  __device__ PoolWriter(const ThinConv& conv, const ThinChannels& channels,
                        const WinnerOptions& options = {})
      : conv_(conv),
        channels_(channels),
        taps_(options.taps),
        signs_((options.gains[0] < 0) << 15 | uint32_t{options.gains[1] < 0} << 31),
        can_win_((options.gains[0] != 0) * 0xffffu | (options.gains[1] != 0) * 0xffff0000u) {}

  // As ThinChunk's, without the pixels that an earlier row or strip has had.
  __device__ uint32_t pixel_mask(const PooledRow& at) const {
    const bool is_repeated = at.row != 0 && at.starts_tile && ends_window(at);
    if (at.row < 0 || is_repeated) return 0;
    const int lane = fresh_thread_index() % 4;
    const int begin = at.column > 0 ? conv_.tiling.pool.columns.kernel - 2 : -at.column;
    return __funnelshift_lc(0, ~0u, held_before(begin, lane)) &
           ~__funnelshift_lc(0, ~0u, held_before(end_of(at), lane));
  }

  __device__ __forceinline__ void write(const PooledRow& at, const Accumulators& values) {
    uint32_t words[2 * kPairs];
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i) {
      words[i] = pack_pair<T>(values[0][i], values[1][i]) ^ (kWinners ? signs_ : 0);
    }
    if (const int end = end_of(at); end < conv_.tiling.strip_width) {
      const int inside = held_before(end, fresh_thread_index() % 4);
#pragma unroll
      for (int i = 0; i < 2 * kPairs; ++i) {
        if (i >= inside) words[i] = pack_pair<T>(-INFINITY, -INFINITY);
      }
    }
    ends_window(at) ? add_row<true>(at, words) : add_row<false>(at, words);
  }

 private:
  // Each word has the thread's two channels.
  struct Maximum {
    uint32_t values, taps;
  };
  static constexpr uint32_t kTap = 0x00010001;

  __device__ __forceinline__ Maximum larger(Maximum earlier, Maximum later,
                                            bool is_first = false) const {
    const auto a = bit_cast<PairOf<T>>(earlier.values), b = bit_cast<PairOf<T>>(later.values);
    if constexpr (!kWinners)
      return {is_first ? later.values : bit_cast<uint32_t>(__hmax2_nan(a, b))};
    const uint32_t wins = (__hgt2_mask(b, a) & can_win_) | (is_first ? ~0u : 0);
    return {(later.values & wins) | (earlier.values & ~wins),
            (later.taps & wins) | (earlier.taps & ~wins)};
  }

  __device__ int rows_past_first_window(const PooledRow& at) const {
    const ThinPool::Axis& rows = conv_.tiling.pool.rows;
    return at.row + rows.padding - (rows.kernel - 1);
  }
  __device__ bool ends_window(const PooledRow& at) const {
    return rows_past_first_window(at) % 2 == 0;
  }

  // The first position that lies past the strip or the image.
  __device__ int end_of(const PooledRow& at) const {
    const int in_image = at.row < conv_.shape.out_height ? conv_.shape.out_width - at.column : 0;
    return min(in_image, conv_.tiling.strip_width);
  }

  // Of the row's part of the thread's window j.
  __device__ __forceinline__ Maximum across(const PooledRow& at,
                                            const uint32_t (&words)[2 * kPairs], int j,
                                            int lane) const {
    const bool begins_outside = j == 0 && at.column + 2 * lane < 0;
    const Maximum of_two = larger({words[2 * j], 0}, {words[2 * j + 1], kTap}, begins_outside);
    const uint32_t offered = lane == 0 ? words[2 * (j + 1) % (2 * kPairs)] : words[2 * j];
    const Maximum third{__shfl_sync(~0u, offered, lane + 1, 4), 2 * kTap};
    return conv_.tiling.pool.columns.kernel == 2 ? of_two : larger(of_two, third);
  }

  // A row that ends its windows also starts the next ones, if they have three.
  template <bool kEnds>
  __device__ __forceinline__ void add_row(const PooledRow& at,
                                          const uint32_t (&words)[2 * kPairs]) {
    const ThinPool& pool = conv_.tiling.pool;
    const bool starts = at.row == 0 || (pool.rows.kernel == 2 && !kEnds);
    const uint32_t taps_above = (pool.rows.kernel - 2 + kEnds) * pool.columns.kernel * kTap;
    const int lane = fresh_thread_index() % 4, channels = conv_.shape.out_channels;
    const int row = rows_past_first_window(at) / 2, first = (at.column + pool.columns.padding) / 2;
    const bool stores = kEnds && !at.starts_tile && channels_.has(0) && row < pool.rows.out_size;
    const int count = stores ? min(pool.strip_width, pool.columns.out_size - first) : 0;
    const int64_t line = int64_t{at.sample} * pool.rows.out_size + row;
    const int64_t index =
        (line * pool.columns.out_size + first + lane) * channels + channels_.index(0);
    T* value = static_cast<T*>(conv_.output) + index;
    uint8_t* tap = taps_ + index;
#pragma unroll
    for (int j = 0; j < kPairs; ++j, value += 4 * channels, tap += 4 * channels) {
      const Maximum own = across(at, words, j, lane);
      const Maximum all = larger(windows_[j], {own.values, own.taps + taps_above}, starts);
      windows_[j] = kEnds ? own : all;
      if (!kEnds || 4 * j >= count - lane) continue;
      *reinterpret_cast<uint32_t*>(value) = all.values ^ (kWinners ? signs_ : 0);
      if (kWinners) *reinterpret_cast<uint16_t*>(tap) = __byte_perm(all.taps, 0, 0x20);
    }
  }

  const ThinConv& conv_;
  const ThinChannels& channels_;
  uint8_t* const taps_;
  const uint32_t signs_, can_win_;
  Maximum windows_[kPairs] = {};
};

}  // namespace fcb
