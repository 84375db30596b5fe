// How a consumer waits for its operands. A pending one is activated in shared memory on arrival.
//
// A step's boxes are shared out among the warpgroups that read them, and so are a halo and a
// factor. Padding must be zero after the activation. TMA has filled it with zeros, so it is left
// alone.
#pragma once

#include "conv/dense/prologue.cuh"
#include "conv/dense/wgmma/block.cuh"

namespace fcb::wgmma {

template <class T, DenseMode kMode, bool kSquares>
class Arrivals : Block<T, kMode, kSquares> {
  using Base = Block<T, kMode, kSquares>;
  using Base::barriers, Base::side_at, Base::stage_at;
  using Base::kHasFactor, Base::kIsDgrad, Base::params_, Base::tiling_, Base::warpgroup_;
  static constexpr bool kHasTaps = kMode == DenseMode::kPendingTaps, kPads = kHasTaps && !kSquares;
  static constexpr bool kHasPendingInput =
      kHasTaps || kMode == DenseMode::kPendingFprop || kMode == DenseMode::kPendingDgrad;

 public:
  // Run by both consumer warpgroups.
  __device__ __forceinline__ explicit Arrivals(const Base& block) : Base(block) {
    if constexpr (kHasPendingInput) fill_table();
  }

  __device__ __forceinline__ void begin(const DenseTile& tile) {
    tile_ = tile, channel_ = 0;
    if constexpr (kHasPendingInput && !kSquares) {
      const DenseTile own = own_boxes();
      char* const boxes = stage_at(0) + (tiling_.tile_m + own.pixel_box) * kBoxBytes;
      vectors_ = kept(shared_address(own_part(boxes)));
      entries_ = kept(shared_address(table() + own_box_channel()));
      count_ = kept(own.pixel_boxes);
      if constexpr (kPads) {
        const int pixel_box = tile.pixel_box + own.pixel_box;
        first_taps_ = taps_of_box(pixel_box), second_taps_ = taps_of_box(pixel_box + 1), tap_ = 1;
      }
    }
  }

  // Returns once the step's stage can be multiplied.
  __device__ __forceinline__ void await_step(int step, const PipelineState& stage) {
    Barrier& full = barriers().full[stage.slot];
    if constexpr (kHasPendingInput && !kSquares) {
      if constexpr (kIsDgrad) {  // The remainder's steps repeat those of the second term.
        step -= step < tiling_.steps ? tiling_.steps - patches().channel_boxes() : tiling_.steps;
        if (step < 0) return full.wait(stage.phase);
      }
      const auto activator = activator_of(reinterpret_cast<const float4*>(shared_at(entries_)) +
                                          (kPads ? channel_ : step * kBoxSize));
      char* const vectors = shared_at(vectors_) + stage.slot * tiling_.stage_bytes;
      full.wait(stage.phase);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (i >= count_) break;
        const uint4 of_box = i ? second_taps_ : first_taps_;
        const uint32_t taps[] = {of_box.x, of_box.y, of_box.z, of_box.w};
        activate(activator, vectors + i * kBoxBytes,
                 [&](int slice) { return !kPads || taps[slice] & tap_; });
      }
      fence_async_proxy();
      if (kPads && (channel_ += kBoxSize) >= patches().channels) channel_ = 0, tap_ <<= 1;
      using cutlass::arch::NamedBarrier;
      tiling_.tile_m == 2 ? NamedBarrier::sync(256, 0) : NamedBarrier::sync(128, warpgroup_);
    } else {
      full.wait(stage.phase);
    }
  }

  // The same for the tile's next halo.
  __device__ __forceinline__ void await_halo(const PipelineState& side) {
    barriers().side_full[side.slot].wait(side.phase);
    if constexpr (kHasTaps) {
      activate_halo(side_at(side.slot));
      fence_async_proxy();
      if (tiling_.takes_turns && warpgroup_ == 1) {
        cutlass::arch::NamedBarrier::sync(128, 1);
      } else {
        arrive_as_warp(barriers().activated[side.slot]);
      }
      channel_ += kBoxSize;
      barriers().activated[side.slot].wait(side.phase);
    }
  }

  // The warpgroups take a factor's boxes by turns, which keeps each to one box of channels.
  __device__ __forceinline__ auto factor_activator() const {
    static_assert(DenseTiling::kMaxFactorBoxes == 2);
    if constexpr (kHasFactor) {
      const int first = tiling_.factor_boxes > 1 ? warpgroup_ * kBoxSize : 0;
      return BoxActivator<T>(params_.pending.activation, [&](int channel) {
        if (!params_.factor.is_pending) return Affine{};
        return pending_affine(params_.pending, first + channel, params_.factor.channels,
                              params_.conv.stack);
      });
    } else {
      return nullptr;
    }
  }

  // A pending factor can be multiplied only once its `activated` barrier has flipped too.
  template <class Activator>
  __device__ __forceinline__ void await_factor(const Activator& activator,
                                               const PipelineState& side) const {
    if constexpr (kHasFactor) {
      barriers().side_full[side.slot].wait(side.phase);
      if (!params_.factor.is_pending) return;
#pragma unroll 1
      for (int i = warpgroup_; i < tile_.pixel_boxes * tiling_.factor_boxes; i += 2) {
        // Past the tensor's end, a y of zero could give an infinity, and the product a NaN.
        const int pixel_box = tile_.pixel_box + (tiling_.factor_boxes > 1 ? i / 2 : i);
        const int left = patches().pixels() - pixel_box * kBoxSize - own_box_pixel();
        activate(activator, own_part(side_at(side.slot) + i * kBoxBytes),
                 [&](int slice) { return 16 * slice < left; });
      }
      fence_async_proxy();
      arrive_as_warp(barriers().activated[side.slot]);
    }
  }

 private:
  __device__ const Patches& patches() const {
    return params_.conv.terms[kMode == DenseMode::kPendingDgrad].patches;
  }
  __device__ float4* table() const {
    return reinterpret_cast<float4*>(side_at(DenseTiling::kSideSlots));
  }

  // The boxes of a step that the warpgroup activates, counted from the tile's first.
  __device__ DenseTile own_boxes() const {
    const int half = (tile_.pixel_boxes + 1) / 2;
    return {warpgroup_ * half, warpgroup_ ? tile_.pixel_boxes - half : half};
  }

  __device__ __forceinline__ void fill_table() const {
    constexpr int kInFlight = kIsDgrad ? 1 : 2, kThreads = 2 * 128;
    const int channels = patches().channels, end = round_up(channels, kBoxSize);
#pragma unroll 1
    for (int first = threadIdx.x; first < end; first += kInFlight * kThreads) {
      Affine affines[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        affines[i] =
            pending_affine(params_.pending, first + i * kThreads, channels, params_.conv.stack);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const auto [mean, gain, shift] = affines[i];
        if (first + i * kThreads < end) table()[first + i * kThreads] = {mean, gain, shift};
      }
    }
    cutlass::arch::NamedBarrier::sync(kThreads, 2);
  }

  // `own` is the entry of the thread's first channel.
  __device__ __forceinline__ BoxActivator<T> activator_of(const float4* own) const {
    return {params_.pending.activation, [&](int channel) {
              const float4 entry = own[channel - own_box_channel()];
              return Affine{entry.x, entry.y, entry.z};
            }};
  }

  // A bit for each of the filter's taps that sees the image, and not its padding.
  __device__ __forceinline__ uint32_t taps_inside(int pixel) const {
    const Patches::Axis &height = patches().height, &width = patches().width;
    const Corner corner(patches(), pixel);
    uint32_t of_row = 0, bits = 0;
#pragma unroll 1
    for (int i = 0; i < width.kernel; ++i)
      of_row |= uint32_t{uint32_t(corner.column + i * width.dilation) < width.size} << i;
#pragma unroll 1
    for (int i = 0; i < height.kernel; ++i) {
      if (uint32_t(corner.row + i * height.dilation) < height.size)
        bits |= of_row << i * width.kernel;
    }
    return bits;
  }

  // The same for the pixel that the lane names in each slice.
  __device__ __forceinline__ uint4 taps_of_box(int pixel_box) const {
    const int pixel = pixel_box * kBoxSize + threadIdx.x % 32;
    const uint32_t low = taps_inside(pixel), high = taps_inside(pixel + 32);
    const auto of = [](uint32_t taps, int first) {
      return __shfl_sync(~0u, taps, first + own_box_pixel());
    };
    return {of(low, 0), of(low, 16), of(high, 0), of(high, 16)};
  }

  // The first vector of a box that the lane names.
  __device__ static char* own_part(char* box) {
    return reinterpret_cast<char*>(own_vector(box, own_box_pixel()));
  }

  // `vector` is the box's own_part. `has(slice)` says whether the pixel exists that the lane names
  // among those 16.
  template <class Has>
  __device__ __forceinline__ void activate(const BoxActivator<T>& activator, char* vector,
                                           Has has) const {
    cute::uint128_t* rows[4];
    PanelWords words;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      rows[i] = has(i) ? reinterpret_cast<cute::uint128_t*>(vector) + i * 128 : &barriers().nowhere;
      load_matrices<true>(rows[i], words + 4 * i);
    }
    activator.apply(words);
#pragma unroll
    for (int i = 0; i < 4; ++i) store_matrices(rows[i], words + 4 * i);
  }

  // As boxes of 64 consecutive pixels. Where the warpgroups take turns, the first cannot wait for
  // the second, so it activates all the rows that it reads.
  __device__ __forceinline__ void activate_halo(char* halo) const {
    const Squares& squares = tiling_.squares;
    const Patches::Axis &height = patches().height, &width = patches().width;
    const Square square(squares, tile_.pixel_box);
    const int top = square.row - height.padding, left = square.column - width.padding;
    const auto rows_under = [&](int boxes) {
      return min(Squares::kSide * boxes + (height.kernel - 1) * height.dilation, height.size - top);
    };
    const int rows = rows_under(tile_.pixel_boxes);
    const int middle =
        tiling_.takes_turns ? rows_under(share_of(params_.conv, tile_, 0).pixel_boxes) : rows / 2;
    const int begin = max(warpgroup_ * middle, -top) * squares.halo_width;
    const int end = (warpgroup_ ? rows : middle) * squares.halo_width;
    const auto activator = activator_of(table() + channel_ + own_box_channel());
#pragma unroll 1
    for (int first = max(begin, 0) & ~7; first < end && begin < end; first += kBoxSize) {
      activate(activator, own_part(halo + first * kRowBytes), [&](int slice) {
        const int pixel = first + 16 * slice + own_box_pixel();
        const uint32_t column =
            left + pixel - squares.halo_columns.divide(pixel) * squares.halo_width;
        return pixel >= begin && pixel < end && column < width.size;
      });
    }
  }

  // No member may hold an array: nvcc 12.8 would never finish.
  DenseTile tile_{};
  int channel_ = 0;  // The first of the next step or halo.
  // Every instruction of a step adds to its time, so these are found once for a tile.
  int count_ = 0;                       // Of the warpgroup's boxes in a step.
  uint32_t vectors_ = 0, entries_ = 0;  // The lane's addresses in stage 0, and in the table.
  uint4 first_taps_{}, second_taps_{};
  uint32_t tap_ = 0;  // The next step's bit.
};

}  // namespace fcb::wgmma
