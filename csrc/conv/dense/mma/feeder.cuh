// Starts the copies for a block's steps, one step after another. conv/dense/mma/loop.cuh has the
// picture. A warp does this between its products, so a step within a tap only moves two addresses.
#pragma once

#include "conv/dense/mma/panels.cuh"
#include "conv/dense/tiles.cuh"

namespace fcb::mma {

// What the copies and the products agree on.
template <class T, DenseMode kMode>
struct Schedule {
  static constexpr bool kHasFactor = kMode == DenseMode::kDgradWithFactor;
  static constexpr bool kIsDgrad = kMode == DenseMode::kDgrad || kHasFactor;
  static constexpr bool kHasShortcut = kMode == DenseMode::kWithShortcut;
  // A shortcut's sums, or a factor's, take the registers of the second box of pixels. The factor
  // takes its panel too.
  static constexpr int kFactorPanel = 1;
  static constexpr int kTileN = kHasShortcut || kHasFactor ? 1 : kMmaTileN;
  static constexpr int kStepBoxes = kIsFloat32<T> ? 1 : kTileN;  // Of pixels, in an output's step.
  static constexpr int kStepPanels = kStepBoxes * Lines<T>::kOfRow;  // For each box of channels.

  const DenseParams& params;
  const DenseConv& conv;
  const DenseTiling& tiling;
  int terms;  // The remainder, if it is wanted, is a third one on the second's input.

  __device__ explicit Schedule(const DenseParams& params)
      : params(params),
        conv(params.conv),
        tiling(conv.tiling),
        terms(kIsDgrad ? conv.term_count : 1 + kHasShortcut) {
    if (kIsDgrad && conv.remainder.is_wanted) terms += uniform(*conv.remainder.is_wanted) != 0;
  }

  __device__ const DenseConv::Term& term_at(int term) const {
    return conv.terms[kIsDgrad || kHasShortcut ? min(term, 1) : 0];
  }
  __device__ int first_channel(int box) const {
    return (blockIdx.x * tiling.tile_m + box) * kBoxSize;
  }
  __device__ int end_of(const DenseTile& tile) const {
    return min((tile.pixel_box + tile.pixel_boxes) * kBoxSize, conv.terms[0].patches.pixels());
  }
  // Whether the thread's vectors of a wide panel exist.
  __device__ bool has_vectors(int box) const {
    return first_channel(box) + Lines<T>::wide_channel() < conv.out_channels;
  }
};

template <class T, DenseMode kMode>
class Feeder {
  using Lines = mma::Lines<T>;
  using Schedule = mma::Schedule<T, kMode>;

 public:
  __device__ explicit Feeder(const Schedule& schedule) : schedule_(schedule) { begin_tap(); }

  __device__ __forceinline__ void fill(uint32_t stage) {
    if (left_ > 0) {
      load_input(stage), load_weights(stage);
      if ((left_ -= Lines::kChannels) > 0) return;
      if (++tap_ == schedule_.term_at(term_).patches.taps()) tap_ = 0, ++term_;
      if (term_ == schedule_.terms) return;
    } else {
      if (index_ >= schedule_.tiling.tiles) return;
      if constexpr (Schedule::kHasFactor) load_factor(stage, {schedule_.tiling, index_});
      if (Schedule::kStepBoxes < Schedule::kTileN || schedule_.params.addend.data) {
        const DenseTile tile(schedule_.tiling, index_);
        load_addend(stage, (tile.pixel_box + tap_) * kBoxSize, schedule_.end_of(tile));
        if (Schedule::kStepBoxes < Schedule::kTileN && ++tap_ < tile.pixel_boxes) return;
      }
      index_ += schedule_.tiling.grid_n, term_ = tap_ = 0;
      if (index_ >= schedule_.tiling.tiles) return;
    }
    begin_tap();
  }

 private:
  // A dgrad's weights are wide panels, whose rows stand in the order in which a Fragment takes
  // them.
  __device__ static int own_weight_row() {
    if (!Schedule::kIsDgrad) return Lines::deep_row(Lines::own());
    const uint32_t place = Lines::wide_row(Lines::own());
    return kIsFloat32<T> ? place / 8 * 8 + place % 2 * 4 : place;
  }
  static constexpr int kWeightRows = Schedule::kIsDgrad && kIsFloat32<T> ? 1 : Lines::kPassRows;

  __device__ __forceinline__ void begin_tap() {
    const DenseConv& conv = schedule_.conv;
    const auto& [patches, input, weight] = schedule_.term_at(term_);
    const DenseTile tile(schedule_.tiling, index_);
    const int pixel =
        (tile.pixel_box + threadIdx.x % 32 / 16) * kBoxSize + Lines::deep_row(Lines::kept());
    row_ = input_row(patches, pixel, schedule_.end_of(tile), tap_);
    left_ = patches.channels;
    input_ = {input, uint32_t(patches.channels + patches.gap), Lines::deep_channel()};
    const uint32_t taps = patches.taps(), first = schedule_.first_channel(0);
    if constexpr (Schedule::kIsDgrad) {
      const int channel = (taps - 1 - tap_) * conv.out_channels + first + Lines::wide_channel();
      weight_ = {term_ == 2 ? conv.remainder.weight : weight, taps * conv.out_channels, channel,
                 uint32_t(own_weight_row())};
    } else {
      weight_ = {weight, taps * patches.channels, tap_ * patches.channels + Lines::deep_channel(),
                 first + own_weight_row()};
    }
  }

  __device__ __forceinline__ void load_input(uint32_t stage) {
    int rows[4 * Schedule::kTileN];
#pragma unroll
    for (int i = 0; i < 4 * Schedule::kTileN; ++i) rows[i] = Lines::from_keeper(row_, i / 4, i % 4);
    const bool exists = Lines::deep_channel() < left_;
#pragma unroll
    for (int i = 0; i < 4 * Schedule::kTileN; ++i) {
      input_.load(Lines::own_vector(stage, i / 4, i % 4), rows[i], 0, exists && rows[i] >= 0);
    }
    input_.move_right(Lines::kChannels);
  }

  __device__ __forceinline__ void load_weights(uint32_t stage) {
    constexpr bool kIsDgrad = Schedule::kIsDgrad;
    const int rows = (kIsDgrad ? left_ : schedule_.conv.out_channels - schedule_.first_channel(0)) -
                     own_weight_row();
#pragma unroll
    for (int m = 0; m < 2; ++m) {
      if (m > 0 && schedule_.tiling.tile_m == 1) break;
      const bool exists = kIsDgrad ? schedule_.has_vectors(m) : Lines::deep_channel() < left_;
#pragma unroll
      for (int pass = 0; pass < 4; ++pass) {
        const int row = pass * kWeightRows + (kIsDgrad ? 0 : m * kBoxSize);
        weight_.load(Lines::own_vector(stage, Schedule::kTileN + m, pass), row, kIsDgrad ? m : 0,
                     exists && row < rows);
      }
    }
    kIsDgrad ? weight_.move_down(Lines::kChannels) : weight_.move_right(Lines::kChannels);
  }

  __device__ __forceinline__ void load_addend(uint32_t stage, int first, int end) const {
    const auto& [data, gap, subsampling, mask] = schedule_.params.addend;
    if (!data) return;
    const int pixel =
        first + threadIdx.x % 32 / 16 * kPanelRows<T> + Lines::wide_row(Lines::kept());
    int kept = pixel < end ? pixel : -1;
    if (Schedule::kIsDgrad && subsampling.skips_pixels() && kept >= 0) {
      const Subsampling::Place place = subsampling.place_of(pixel);
      kept = place.is_seen ? place.row : -1;
    }
    const Column<T> column(data, schedule_.conv.out_channels + gap,
                           schedule_.first_channel(0) + Lines::wide_channel(fresh_thread_index()));
    int rows[4 * Schedule::kStepPanels];
#pragma unroll
    for (int i = 0; i < 4 * Schedule::kStepPanels; ++i)
      rows[i] = Lines::from_keeper(kept, i / 4, i % 4);
#pragma unroll
    for (int m = 0; m < 2; ++m) {
      if (m > 0 && schedule_.tiling.tile_m == 1) break;
#pragma unroll
      for (int i = 0; i < 4 * Schedule::kStepPanels; ++i) {
        column.load(Lines::own_vector(stage, 2 * m + i / 4, i % 4), rows[i], m,
                    schedule_.has_vectors(m) && rows[i] >= 0);
      }
    }
  }

  __device__ __forceinline__ void load_factor(uint32_t stage, const DenseTile& tile) const {
    const DenseFactor& factor = schedule_.params.factor;
    const int channel = Lines::wide_channel(fresh_thread_index());
    const int first = tile.pixel_box * kBoxSize + Lines::wide_row(Lines::own());
    const int rows = channel < factor.channels ? schedule_.end_of(tile) - first : 0;
    const Column<T> column(factor.data, factor.channels + factor.gap, channel, first);
#pragma unroll
    for (int pass = 0; pass < 4; ++pass) {
      const int row = pass * Lines::kPassRows;
      column.load(Lines::own_vector(stage, Schedule::kFactorPanel, pass), row, 0, row < rows);
    }
  }

  const Schedule& schedule_;
  int index_ = blockIdx.y, term_ = 0;
  int tap_ = 0;  // After the last term, it counts the output's boxes of pixels.
  int left_;     // The tap's channels that are still to come.
  int row_;      // Of the input, for the line that the lane looks after.
  Column<T> input_, weight_;
};

}  // namespace fcb::mma
