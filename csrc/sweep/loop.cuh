// The walk over a dense tensor that all BatchNorm passes share.
//
// The tensor is a matrix whose rows are pixels (channels_last) or samples (NCHW), or a few of them
// where one does not end on a 16-byte vector. A tile is a range of columns, `width` vectors wide.
// `splits` blocks take turns along it, so the whole grid moves through memory together. A thread
// takes one vector a step, and each lane of its vectors always belongs to the same channel, so
// coefficients and sums stay in registers. That works out in two ways:
//
//   By columns. A tile is whole channels, and a thread stays in one column of it.
//   By planes.  A tile is one channel of NCHW, and a thread goes anywhere in it.
//
// A sweep is ragged if some vectors reach past a plane or the tensor; their other lanes are masked.
// That, and other rare needs of a pass, are compiled into its general variant only.
//
// Where a row is a pixel, a tensor may be some channels of a wider one. Then a `gap` of so many
// vectors follows each of its rows.
//
// Most passes load through a ring in shared memory that is private to each thread and needs no
// barrier: several vectors are always in flight, at no cost in registers. The loop is short of
// issue slots before it is short of bandwidth, which is why it counts in 32-bit vector indices.
#pragma once

#include <algorithm>

#include "common/elements.cuh"
#include "common/launch.cuh"
#include "common/ptx.cuh"
#include "sweep/passes.h"

namespace fcb {

// A thread's vector in one step. Lanes [first, last) are its own.
template <class T>
struct Span {
  uint32_t vector;
  int first, last;
  int in_tensor;  // Lanes before the tensor's end.
  int step;
  int slot;      // Of the rings.
  uint32_t row;  // In a sweep by columns.

  __device__ bool whole() const { return first == 0 && last == kLanes<T>; }
  __device__ bool has(int lane) const { return lane >= first && lane < last; }

  __device__ void store(void* tensor, const float (&values)[kLanes<T>], uint32_t gap = 0) const {
    uint4* address = static_cast<uint4*>(tensor) + (vector + row * gap);
    if (whole()) {
      *address = pack<T>(values);
      return;
    }
#pragma unroll
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      if (has(lane)) reinterpret_cast<T*>(address)[lane] = static_cast<T>(values[lane]);
    }
  }
};

constexpr int kRingDepth = 6;

// The loads of one tensor that are in flight.
struct Ring {
  uint4 slots[kRingDepth][Sweep::kThreads];

  template <class T>
  __device__ void fetch(const void* tensor, const Span<T>& span, uint32_t gap = 0) {
    uint4* slot = &slots[span.slot][threadIdx.x];
    const uint4* address = static_cast<const uint4*>(tensor) + (span.vector + span.row * gap);
    if (span.in_tensor == kLanes<T>) {
      gap ? copy_vector_async(slot, address) : copy_vector_of_run_async(slot, address);
      return;
    }
#pragma unroll 1
    for (int lane = 0; lane < span.in_tensor; ++lane) {
      reinterpret_cast<T*>(slot)[lane] = reinterpret_cast<const T*>(address)[lane];
    }
  }

  template <class T>
  __device__ void read(const Span<T>& span, float (&values)[kLanes<T>]) const {
    unpack<T>(slots[span.slot][threadIdx.x], values);
  }
};

// A number for each of a tile's channels. Threads read 4 or 8 apart; the gaps part their banks.
struct ChannelTable {
  float values[Sweep::kThreads + Sweep::kThreads / 32];
  __device__ float& operator[](uint32_t channel) { return values[channel + channel / 32]; }
};

// Room for a value from each lane of each thread, with a gap likewise.
template <class T, class Value>
struct ReductionSpace {
  Value values[Sweep::kThreads * kLanes<T> / 8 * 9];
  __device__ Value& operator[](uint32_t index) { return values[index + index / 8]; }
};

template <class T, bool kGeneral>
class Sweeper {
  struct Cursor {
    uint32_t vector;  // In the tensor.
    uint32_t column;  // In the tile.
    int slot;
  };

 public:
  static constexpr int kWidth = kLanes<T>;

  __device__ explicit Sweeper(const Sweep& sweep)
      : sweep_(sweep),
        split_(sweep.tiles.divide(blockIdx.x)),
        tile_(blockIdx.x - split_ * sweep.tiles.value),
        start_(split_ * sweep.busy_threads + threadIdx.x) {
    const int64_t tile_start = int64_t{tile_ * sweep.tile_channels} * sweep.inner.value;
    first_vector_ = static_cast<uint64_t>(tile_start) / kWidth;
    lead_ = static_cast<uint32_t>(tile_start) % kWidth;
    // The last tile may be narrower than the others, and the last row shorter.
    const int64_t own_start = tile_start + (sweep.by_plane ? 0 : own_column() * kWidth);
    const int indices = (sweep.rows - (own_start >= sweep.last_row_elements)) * sweep.width.value;
    const bool busy = threadIdx.x < sweep.busy_threads && start_ < indices &&
                      own_start < int64_t{sweep.row_vectors} * kWidth;
    steps_ = busy ? sweep.stride.divide(indices - start_ - 1) + 1 : 0;
  }

  // This thread's; the others of its block have at most sweep.steps.
  __device__ int steps() const { return steps_; }

  // The first threads each look after one of the tile's channels.
  __device__ bool keeps_channel() const {
    return threadIdx.x < sweep_.tile_channels && kept_row_channel() < sweep_.row_channels;
  }
  __device__ int kept_channel() const {
    return kept_row_channel() - sweep_.channels.divide(kept_row_channel()) * sweep_.channels.value;
  }

  // Calls `function(lane, its channel in the tile, its place in that channel's part of a row)`.
  template <class Function>
  __device__ __forceinline__ void for_each_lane(Function function) const {
    const int column = sweep_.by_plane ? 0 : own_column() * kWidth;
    int channel = sweep_.inner.divide(column), place = column - channel * sweep_.inner.value;
#pragma unroll
    for (int lane = 0; lane < kWidth; ++lane) {
      function(lane, channel, place);
      if (++place == sweep_.inner.value) place = 0, ++channel;
    }
  }

  // Where this thread's byte of a step's mask is. A warp's bytes fill one sector.
  __device__ uint64_t mask_index(uint32_t step) const {
    return uint64_t{step * gridDim.x + blockIdx.x} * Sweep::kThreads + threadIdx.x;
  }

  // Multiplies each lane by its sample's entry of `scales`.
  __device__ void scale_by_sample(const Tensor1d& scales, const Span<T>& span,
                                  float (&values)[kWidth]) const {
    const uint64_t element = uint64_t{span.vector} * kWidth;
    int64_t sample = __umul64hi(element, sweep_.sample_reciprocal);  // One short, at worst.
    int64_t left = (sample + 1) * sweep_.sample_elements - element;
    if (left <= 0) ++sample, left += sweep_.sample_elements;
    if (left >= kWidth) {
      const float scale = load(scales, sample);
#pragma unroll
      for (float& value : values) value *= scale;
      return;
    }
#pragma unroll 1
    for (int first = 0; first < span.last; first = left, left += sweep_.sample_elements) {
      const float scale = load(scales, sample++);
#pragma unroll
      for (int lane = 0; lane < kWidth; ++lane) {
        if (lane >= first && lane < left) values[lane] *= scale;
      }
    }
  }

  // A thread's way through its steps. `fetch(span)` starts a step's loads and `consume(span)` uses
  // them.
  class Walk {
    static constexpr int kDepth = kRingDepth;

   public:
    __device__ explicit Walk(const Sweeper& sweeper)
        : sweeper_(sweeper),
          ahead_(sweeper.cursor_at(is_backwards() ? max(sweeper.steps_ - 1, 0) : 0)),
          behind_(ahead_) {}

    // Fills the rings. The pass can set itself up while these loads are under way.
    template <class Fetch>
    __device__ __forceinline__ void start(Fetch fetch) {
      wait_for_previous_kernel();
#pragma unroll 1
      for (int turn = 0; turn < kDepth - 1; ++turn) request(turn, fetch);
    }

    template <class Fetch, class Consume>
    __device__ __forceinline__ void finish(Fetch fetch, Consume consume) {
#pragma unroll 1
      for (int turn = 0; turn < sweeper_.steps_; ++turn) {
        request(turn + kDepth - 1, fetch);
        wait_async_copies<kDepth - 1>();
        consume(take(behind_, turn));
      }
    }

   private:
    __device__ bool is_backwards() const { return sweeper_.sweep_.is_backwards; }

    __device__ __forceinline__ Span<T> take(Cursor& cursor, int turn) const {
      Span<T> span = sweeper_.span_at(cursor);
      span.step = is_backwards() ? sweeper_.steps_ - 1 - turn : turn;
      span.slot = cursor.slot, span.row = sweeper_.row_at(span.step);
      cursor.slot = cursor.slot == kDepth - 1 ? 0 : cursor.slot + 1;
      sweeper_.advance(cursor, is_backwards());
      return span;
    }

    template <class Fetch>
    __device__ __forceinline__ void request(int turn, Fetch fetch) {
      const Span<T> span = take(ahead_, turn);
      if (turn < sweeper_.steps_ && span.last > 0) fetch(span);
      commit_async_copies();
    }

    const Sweeper& sweeper_;
    Cursor ahead_, behind_;
  };

  __device__ Walk walk() const { return Walk(*this); }

  // For each lane, some value of its channel. A thread with no steps gets zeros.
  __device__ __forceinline__ void sample(const void* tensor, uint32_t gap,
                                         float (&values)[kWidth]) const {
    const Span<T> span = span_at(cursor_at(0));
    if (steps_ > 0 && span.whole()) {
      return unpack<T>(static_cast<const uint4*>(tensor)[span.vector + row_at(0) * gap], values);
    }
    const T* lanes = static_cast<const T*>(tensor) + uint64_t{span.vector} * kWidth;
    if (kGeneral && steps_ > 0 && sweep_.by_plane) {
      const float value = lanes[span.last - 1];
#pragma unroll
      for (float& lane : values) lane = value;
    } else {
      read_lanes(tensor, span, kGeneral && steps_ > 0, values);
    }
  }

  // Calls `start()`, then `consume(span, values)` for each step, backwards, and `pause()` after
  // every few. A pass that only reads one tensor has the registers to do without a ring and its
  // second cursor: warps take turns at loading a batch and using it.
  template <class Start, class Consume, class Pause>
  __device__ __forceinline__ void read_backwards(const void* tensor, uint32_t gap, Start start,
                                                 Consume consume, Pause pause) const {
    constexpr int kBatch = kGeneral && kIsBlackwell ? 10 : 12;
    uint4 vectors[kBatch];
    Cursor cursors[kBatch], cursor = cursor_at(max(steps_ - 1, 0));

    // Only a last step can reach the tensor's end, and then it goes lane by lane.
    const Span<T> last = span_at(cursor);
    const bool by_lanes = kGeneral && steps_ > 0 && last.vector >= sweep_.last_vector;
    if (by_lanes) advance(cursor, /*is_backwards=*/true);
    int left = steps_ - by_lanes;
    if (!kGeneral) cursor.vector += row_at(steps_ - 1) * gap;
    const auto load = [&] {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        cursors[i] = cursor;
        if (i < left) vectors[i] = __ldcg(static_cast<const uint4*>(tensor) + cursor.vector);
        advance(cursor, /*is_backwards=*/true);
        if (!kGeneral) cursor.vector -= sweep_.stride_rows * gap;
      }
    };

    float values[kWidth];
    load();
    start();
    if (by_lanes) {
      read_lanes(tensor, last, true, values);
      consume(last, values);
    }
    while (true) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (i >= left) break;
        unpack<T>(vectors[i], values);
        consume(span_at</*kMayEnd=*/false>(cursors[i]), values);
      }
      left -= kBatch;
      load();
      pause();
      if (left <= 0) return;
    }
  }

  // Merges the lanes of each channel in a fixed order. A thread that keeps a channel calls
  // `use(its index among the partials, the block's result)`. `space` may overlay the rings.
  template <class Value, class Merge, class Use>
  __device__ void reduce(Value (&values)[kWidth], Merge merge, ReductionSpace<T, Value>& space,
                         Use use) const {
    const int channels = sweep_.tile_channels;
    int members = Sweep::kThreads;  // Member m of channel c stands at m * channels + c.
    __syncthreads();
    if (sweep_.by_plane) {
#pragma unroll
      for (int lane = kWidth - 1; lane > 0; --lane) {
        const int into = lane & (lane - 1);
        values[into] = merge(values[into], values[lane]);
      }
      space[threadIdx.x] = values[0];
    } else {
      const int row = sweep_.width.divide(threadIdx.x);
      members = sweep_.width.divide(sweep_.busy_threads) * sweep_.inner.value;
      for_each_lane([&](int lane, int channel, int place) {
        if (threadIdx.x >= sweep_.busy_threads) return;
        space[(row * sweep_.inner.value + place) * channels + channel] = values[lane];
      });
    }
    __syncthreads();
    while (members > 1) {
      const int kept = (members + 1) / 2;
#pragma unroll 1
      for (int i = threadIdx.x; i < (members - kept) * channels; i += Sweep::kThreads) {
        space[i] = merge(space[i], space[i + kept * channels]);
      }
      members = kept;
      __syncthreads();
    }
    if (keeps_channel()) {
      use(int64_t{split_} * sweep_.row_channels + kept_row_channel(), space[threadIdx.x]);
    }
  }

 private:
  // Lanes that are not the span's, or all unless `wanted`, get zeros.
  __device__ __forceinline__ static void read_lanes(const void* tensor, const Span<T>& span,
                                                    bool wanted, float (&values)[kWidth]) {
    const T* lanes = static_cast<const T*>(tensor) + uint64_t{span.vector} * kWidth;
#pragma unroll
    for (int lane = 0; lane < kWidth; ++lane)
      values[lane] = wanted && span.has(lane) ? lanes[lane] : T{};
  }

  __device__ int own_column() const {
    return threadIdx.x - sweep_.width.divide(threadIdx.x) * sweep_.width.value;
  }
  __device__ int kept_row_channel() const { return tile_ * sweep_.tile_channels + threadIdx.x; }

  __device__ uint32_t row_at(int step) const {
    return sweep_.width.divide(start_) + step * sweep_.stride_rows;
  }

  __device__ Cursor cursor_at(int step) const {
    const int index = start_ + step * sweep_.stride.value;
    const uint32_t row = sweep_.width.divide(index), column = index - row * sweep_.width.value;
    return {row * sweep_.row_vectors + first_vector_ + column, column, 0};
  }

  __device__ __forceinline__ void advance(Cursor& cursor, bool is_backwards) const {
    const uint32_t sign = is_backwards ? ~0u : 1u;
    cursor.vector += sign * sweep_.stride_vectors;
    cursor.column += sign * sweep_.stride_columns;
    if (cursor.column >= static_cast<uint32_t>(sweep_.width.value)) {
      cursor.column -= sign * sweep_.width.value;
      cursor.vector += sign * (sweep_.row_vectors - sweep_.width.value);
    }
  }

  template <bool kMayEnd = true>
  __device__ __forceinline__ Span<T> span_at(const Cursor& cursor) const {
    if constexpr (kGeneral) {
      const int place = cursor.column * kWidth - lead_;
      const int in_tensor =
          kMayEnd && cursor.vector == sweep_.last_vector ? sweep_.last_lanes : kWidth;
      const int in_tile = sweep_.tile_channels * sweep_.inner.value - place;
      return {cursor.vector, max(-place, 0), min(in_tile, in_tensor), in_tensor};
    } else {
      return {cursor.vector, 0, kWidth, kWidth};
    }
  }

  const Sweep& sweep_;
  const int split_, tile_;
  const int start_;  // The thread's first index; indices run along the tile's rows.
  uint32_t first_vector_;
  int lead_;  // Lanes of the tile's first vector that lie before it.
  int steps_;
};

// Calls `function(T{}, std::bool_constant<kGeneral>{})`.
template <class Function>
void with_sweep_variant(const Sweep& sweep, bool general, Function function) {
  with_type(sweep.dtype, [&](auto element) {
    with_flag(general || sweep.ragged, [&](auto variant) { function(element, variant); });
  });
}

// The same with a third argument, kSloped. PReLU has a general variant of its own.
template <class Function>
void with_sweep_variant(const Sweep& sweep, bool general, const Tensor1d& slopes,
                        Function function) {
  with_sweep_variant(sweep, general || slopes.data, [&](auto element, auto variant) {
    if constexpr (variant()) {
      if (slopes.data) return function(element, variant, std::true_type{});
    }
    function(element, variant, std::false_type{});
  });
}

template <auto kKernel, class... Args>
void launch_sweep(const Stream& stream, const Sweep& sweep, int shared_bytes, const Args&... args) {
  launch<kKernel>(stream, sweep.blocks(), Sweep::kThreads,
                  std::max(shared_bytes, sweep.least_shared_bytes), args...);
}

// A pass's shared memory.
template <class Layout>
__device__ __forceinline__ Layout& shared_as() {
  extern __shared__ uint4 memory[];
  return *reinterpret_cast<Layout*>(memory);
}

}  // namespace fcb
