// How the depthwise kernels share out their tensors and stream them through shared memory.
//
// A block keeps to one tile of the channels (blockIdx.x) and one strip of the columns (.y),
// and walks down it. A step is one row of y and `stride` rows of the input. The steps of all
// samples form one sequence, of which each worker (.z) takes an even share, after repeating the few
// steps before it that its first rows depend on.
//
// A thread keeps to one pair of channels and one run of kRun output columns, so that weights,
// coefficients and sums stay in registers, and a warp writes a pixel's channels side by side.
//
// Rows wait in a ring of stages in shared memory, as [column][channel of the tile]. Any
// other order would be slower to fill: cp.async asks the L2 cache for a whole line at once only if
// it lands in one piece.
#pragma once

#include "common/elements.cuh"
#include "common/launch.cuh"
#include "common/ptx.cuh"
#include "conv/depthwise/params.h"
#include "conv/depthwise/ptx.cuh"

namespace fcb::depthwise {

using Tiling = DepthwiseTiling;
constexpr int kRun = Tiling::kRun;
constexpr int kElementBytes = 2;
constexpr int kPairBytes = 2 * kElementBytes;

__device__ __forceinline__ char* shared_memory() {
  extern __shared__ __align__(128) uint4 memory[];
  return reinterpret_cast<char*>(memory);
}

// Run by the whole block.
__device__ __forceinline__ void clear_shared(int first, int end) {
  for (int offset = first + threadIdx.x * kVectorBytes; offset < end;
       offset += blockDim.x * kVectorBytes)
    clear_shared_vector(shared_address(shared_memory()) + offset);
  __syncthreads();
}

// A thread's place in its block.
struct Place {
  int pairs, runs;  // Of the block.
  int pair, run;

  __device__ explicit Place(const Tiling& tiling, uint32_t thread = threadIdx.x)
      : pairs(tiling.sectors * Tiling::kSectorPairs),
        runs(tiling.runs),
        pair(thread % pairs),
        run(thread / pairs) {}

  // The last channel tile may reach past the tensor's channels.
  __device__ int tile_channel() const { return 2 * blockIdx.x * pairs; }
  __device__ int channel() const { return tile_channel() + 2 * pair; }
};

// This block's row of a table of partial results.
__device__ __forceinline__ int64_t own_partial() { return blockIdx.z * gridDim.y + blockIdx.y; }

__device__ __forceinline__ bool within(int index, int count) {
  return static_cast<uint32_t>(index) < static_cast<uint32_t>(count);
}

// Columns [first, last) of a tensor.
struct Columns {
  int first, last;

  __device__ Columns clipped(int width) const { return {max(first, 0), min(last, width)}; }
  __device__ bool has(int column) const { return column >= first && column < last; }

  // A bit for each of `count` columns, `step` apart from `start` on: whether it is one of these.
  __device__ uint32_t mask(int start, int count, int step = 1) const {
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < count; ++i) bits |= has(start + i * step) << i;
    return bits;
  }
};

// The block's columns of fprop's output.
__device__ __forceinline__ Columns own_strip(const DepthwiseConv& conv) {
  const int first = blockIdx.y * conv.fprop.strip_width;
  return {first, min(first + conv.fprop.strip_width, conv.shape.out_width)};
}

template <class T, int kSize>
__device__ __forceinline__ void load_weights(const DepthwiseConv& conv, const Place& place,
                                             bool wanted, float2 (&weights)[kSize][kSize]) {
  const Strides& strides = conv.shape.weight;
  const auto* filter = static_cast<const uint16_t*>(conv.weight) + place.channel() * strides.outer;
  wanted &= place.channel() < conv.shape.out_channels;
#pragma unroll
  for (int row = 0; row < kSize; ++row) {
#pragma unroll
    for (int column = 0; column < kSize; ++column) {
      const uint16_t* tap = filter + row * strides.row + column * strides.column;
      weights[row][column] = {unpack_pair<T>(load_or_zero(tap, wanted)).x,
                              unpack_pair<T>(load_or_zero(tap + strides.outer, wanted)).x};
    }
  }
}

// The block's part of a tensor's rows in shared memory. To copy it, the threads line up along the
// channels in 16-byte vectors, and so cover 4 columns a run in each pass.
template <class T, int kStride>
class StagedRows {
  static constexpr int kVectorPairs = kVectorBytes / kPairBytes;
  static constexpr int kPasses = kStride * Tiling::kCopiedRun / kVectorPairs;

 public:
  // Run 0 starts on column `origin`. Only `columns` are copied.
  __device__ StagedRows(const Tiling& tiling, const Place& place, int channels, int width,
                        int origin, Columns columns)
      : tiling_(tiling),
        row_bytes_(width * channels * kElementBytes),
        pass_bytes_(pass_columns() * channels * kElementBytes),
        copied_{columns.first - origin, columns.last - origin} {
    // The first column to be copied starts a line.
    const int lead_bytes = copied_.first * tiling.pixel_bytes();
    start_ = shared_address(shared_memory()) + (-lead_bytes & (Tiling::kLineBytes - 1));
    target_ = pinned(start_ + lead_bytes + threadIdx.x * kVectorBytes);
    run_ = pinned(start_ + place.run * kRun * kStride * tiling.pixel_bytes() +
                  place.pair * kPairBytes);

    const int vectors = place.pairs / kVectorPairs;
    const int channel = place.tile_channel() + threadIdx.x % vectors * kLanes<T>;
    lane_column_ = threadIdx.x / vectors;
    const int column = columns.first + lane_column_;
    source_ = pinned((column * channels + channel) * kElementBytes);
    mask_ = pinned(channel < channels ? columns.mask(column, kPasses, pass_columns()) : 0);
  }

  // `row` counts through all samples. It goes `offset` bytes into shared memory.
  __device__ __forceinline__ void copy(const void* tensor, int row, int offset) const {
    const char* source = advanced(static_cast<const char*>(tensor), row, row_bytes_) + source_;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      copy_vector_async_if(mask_, pass, target_ + offset + pass * blockDim.x * kVectorBytes,
                           source);
      source += pass_bytes_;
    }
  }

  // Reads this thread's channels of kCount columns, from the start of its run.
  template <int kCount>
  __device__ __forceinline__ void read(int offset, float2 (&pairs)[kCount]) const {
    const uint32_t first = pinned(run_ + offset);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      pairs[i] = pinned(unpack_pair<T>(load_shared_word(first + i * tiling_.pixel_bytes())));
    }
  }

  // Zeros the first `count` columns of every stage's input rows, but for those that get copied.
  __device__ void clear_padding(int count) const {
    uint32_t address = start_ + threadIdx.x * kVectorBytes;
#pragma unroll 1
    for (int column = lane_column_; column < count; column += pass_columns()) {
#pragma unroll 1
      for (int stage = 0; stage < tiling_.stages && !copied_.has(column); ++stage) {
#pragma unroll
        for (int r = 0; r < kStride; ++r) {
          clear_shared_vector(address + stage * tiling_.stage_bytes + r * tiling_.in_row_bytes);
        }
      }
      address += blockDim.x * kVectorBytes;
    }
  }

 private:
  __device__ int pass_columns() const { return kVectorPairs * tiling_.runs; }

  const Tiling& tiling_;
  const uint32_t row_bytes_, pass_bytes_;  // In the tensor.
  const Columns copied_;                   // Counted from `origin`.
  int lane_column_;                        // Among those of a pass.
  uint32_t start_, target_, run_;          // In the row at offset 0.
  uint32_t source_;
  uint32_t mask_;  // Of the passes.
};

// Writes this thread's channels of kCount consecutive columns, as far as they are among `columns`.
template <int kCount>
class RunWriter {
 public:
  __device__ RunWriter(const Place& place, void* tensor, int channels, int width, int first,
                       Columns columns)
      : pixel_bytes_(channels * kElementBytes),
        row_bytes_(width * pixel_bytes_),
        target_(pinned(static_cast<char*>(tensor) +
                       (int64_t{first} * channels + place.channel()) * kElementBytes)),
        mask_(pinned(place.channel() < channels ? columns.mask(first, kCount) : 0)) {}

  __device__ uint32_t mask() const { return mask_; }
  __device__ void flush() const {}

  // `row` counts through all samples.
  __device__ __forceinline__ void write(int row, const uint32_t (&words)[kCount]) const {
    char* target = advanced(target_, row, row_bytes_);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      store_word_if(mask_, i, i == 0 ? target : advanced(target, i, pixel_bytes_), words[i]);
    }
  }

 private:
  const uint32_t pixel_bytes_, row_bytes_;
  char* const target_;
  const uint32_t mask_;
};

struct Step {
  int sample;
  int index;  // In the sample.
  int turn;   // In the worker's share; negative in the steps that it repeats.
  int stage;  // Of the ring, as an offset in bytes.
};

// A worker's way through its steps. `fetch(step)` starts a step's copies, and `consume(step)` uses
// them once all threads' have arrived.
class Walk {
 public:
  __device__ Walk(const Tiling& tiling, int halo) : tiling_(tiling) {
    const int worker = blockIdx.z;
    const int first = worker * tiling.worker_steps + min(worker, tiling.longer_workers);
    const int sample = first / tiling.sample_steps, index = first - sample * tiling.sample_steps;
    const int repeated = min(index, halo);
    ahead_ = behind_ = {sample, index - repeated, -repeated, 0};
    turns_ = tiling.worker_steps + (worker < tiling.longer_workers);
  }

  // That of the next step to be consumed.
  __device__ int sample() const { return behind_.sample; }

  // Fills the ring. The kernel can set itself up while these copies are under way.
  template <class Fetch>
  __device__ __forceinline__ void start(Fetch fetch) {
#pragma unroll 1
    for (int stage = 1; stage < tiling_.stages; ++stage) request(fetch);
  }

  // Shared memory is free when this returns.
  template <class Fetch, class Consume>
  __device__ __forceinline__ void finish(Fetch fetch, Consume consume) {
#pragma unroll 1
    for (; behind_.turn < turns_; advance(behind_)) {
      tiling_.stages == 2 ? wait_async_copies<0>() : wait_async_copies<1>();
      __syncthreads();  // This step's stage is full, and the last step's may be filled again.
      request(fetch);
      consume(behind_);
    }
    __syncthreads();
  }

 private:
  __device__ __forceinline__ void advance(Step& step) const {
    ++step.turn;
    if (++step.index == tiling_.sample_steps) step.index = 0, ++step.sample;
    step.stage += tiling_.stage_bytes;
    if (step.stage == tiling_.stages * tiling_.stage_bytes) step.stage = 0;
  }

  template <class Fetch>
  __device__ __forceinline__ void request(Fetch fetch) {
    if (ahead_.turn < turns_) fetch(ahead_);
    commit_async_copies();
    advance(ahead_);
  }

  const Tiling& tiling_;
  Step ahead_, behind_;
  int turns_;
};

// Calls `function(T{}, size, stride, input)`, the last three as std::integral_constant. The input
// is written, or else kOther.
template <DepthwiseInput kOther, class Function>
void with_variant(const DepthwiseConv& conv, Function function) {
  with_16_bit_type(conv.dtype, [&](auto element) {
    with_flag(conv.filter().size == 3, [&](auto small) {
      with_flag(conv.filter().stride == 1, [&](auto dense) {
        with_flag(conv.kind == kOther, [&](auto is_other) {
          constexpr auto kInput = decltype(is_other)::value ? kOther : DepthwiseInput::kWritten;
          function(element, std::integral_constant<int, decltype(small)::value ? 3 : 5>{},
                   std::integral_constant<int, decltype(dense)::value ? 1 : 2>{},
                   std::integral_constant<DepthwiseInput, kInput>{});
        });
      });
    });
  });
}

template <auto kKernel, class... Args>
void launch_tiled(const Stream& stream, const Tiling& tiling, const Args&... args) {
  launch<kKernel>(stream, dim3(tiling.channel_tiles, tiling.strips, tiling.workers),
                  tiling.threads(), tiling.shared_bytes, args...);
}

}  // namespace fcb::depthwise
