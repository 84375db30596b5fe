// The main loop of the dense wgrad on sm_80 and later. conv/dense/wgrad.cuh says what it computes.
//
// A block is four warps, and a tile at most 2 x 2 boxes. A step is one wide panel of each. A masked
// panel is stored just before its stage is filled again.
//
//   a stage:  right panels | left panels
#pragma once

#include "conv/dense/mma/product.cuh"
#include "conv/dense/wgrad.cuh"

namespace fcb::mma {

template <class T, WgradMode kMode>
class WgradLoop {
  using Lines = mma::Lines<T>;
  using Left = LeftChannels<T, kMode>;
  static constexpr bool kPending = kMode == WgradMode::kPending;

 public:
  __device__ explicit WgradLoop(const WgradParams& params)
      : params_(params),
        wgrad_(params.wgrad),
        tile_(wgrad_),
        left_(params.left, wgrad_.left.channels + wgrad_.left.gap,
              tile_.left_channel(0) + Lines::wide_channel()),
        right_(params.right, wgrad_.right.channels + wgrad_.right.gap,
               tile_.right_channel + Lines::wide_channel()) {
    const int own_channels =
        wgrad_.left.channels - tile_.left_channel(0) - 16 * uniform(own_slab());
    own_boxes_ = own_channels > kBoxSize ? tile_.tile_m : own_channels > 0;
  }

  __device__ __forceinline__ void run() {
    const int steps = tile_.pixel_boxes() * Lines::kOfRow;
    Ring ring(wgrad_.stages, wgrad_.stage_bytes);
    const auto request = [&](int step) {
      if (step < steps) load(step, ring.stage());
      ring.advance();
    };
#pragma unroll 1
    for (int step = 0; step < wgrad_.stages - 1; ++step) request(step);

    const Left left[] = {{params_, tile_.left_channel(0)}, {params_, tile_.left_channel(1)}};
    uint32_t masks[2] = {};
    load_masks(0, masks);
#pragma unroll 1
    for (int step = 0;; ++step) {
      ring.wait();
      if (stores() && step > 0) store_masked(step - 1, ring.stage());
      if (step == steps) break;
      request(step + wgrad_.stages - 1);
      const uint32_t bits[] = {masks[0], masks[1]};
      if (step + 1 < steps) load_masks(step + 1, masks);
      if constexpr (kMode == WgradMode::kFinishing) finish(step, left, ring.stage());
      if (own_boxes_ == 2) multiply<2>(step, left, bits, ring.stage());
      if (own_boxes_ == 1) multiply<1>(step, left, bits, ring.stage());
    }
#pragma unroll
    for (int m = 0; m < 2; ++m) {
      if (m >= own_boxes_) break;
      if constexpr (kIsFloat32<T>) {
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
          const float2 total = add_quad({totals_[m][i], totals_[m][i + 1]});
          totals_[m][i] = total.x, totals_[m][i + 1] = total.y;
        }
      }
      left[m].template write<kMmaTileN>(params_, tile_, sums_[m], totals_[m]);
    }
  }

 private:
  __device__ bool stores() const { return !kPending && params_.masked && blockIdx.x == 0; }

  __device__ int first_pixel(uint32_t step) const {
    return tile_.pixel_box(step / Lines::kOfRow) * kBoxSize + step % Lines::kOfRow * kPanelRows<T>;
  }

  // The right panels come first in a stage that has both.
  __device__ uint32_t left_panels(uint32_t stage) const {
    return stage + (wgrad_.shares_boxes ? 0 : wgrad_.tile_n * kPanelBytes);
  }

  __device__ __forceinline__ void load(int step, uint32_t stage) const {
    const int pixel = first_pixel(step) + Lines::wide_row(Lines::kept()),
              end = wgrad_.left.pixels();
    const auto load_operand = [&](const Column<T>& column, const Patches& patches, int first,
                                  int boxes, uint32_t panels) {
      const int kept = input_row(patches, pixel, end);
      int rows[4];
#pragma unroll
      for (int pass = 0; pass < 4; ++pass) rows[pass] = Lines::from_keeper(kept, 0, pass);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (i > 0 && boxes == 1) break;
        const bool exists = first + i * kBoxSize + Lines::wide_channel() < patches.channels;
#pragma unroll
        for (int pass = 0; pass < 4; ++pass) {
          column.load(Lines::own_vector(panels, i, pass), rows[pass], i, exists && rows[pass] >= 0);
        }
      }
    };
    load_operand(right_, wgrad_.right, tile_.right_channel, wgrad_.tile_n, stage);
    if (wgrad_.shares_boxes) return;
    load_operand(left_, wgrad_.left, tile_.left_channel(0), tile_.tile_m, left_panels(stage));
  }

  __device__ __forceinline__ void load_masks(int step, uint32_t (&masks)[2]) const {
    if (kPending || !params_.mask) return;
    const uint32_t* const words =
        static_cast<const uint32_t*>(params_.mask) + threadIdx.x +
        mask_index(first_pixel(step) / kBoxSize, tile_.left_channel(0), wgrad_.left.channels);
#pragma unroll
    for (int m = 0; m < 2; ++m) masks[m] = load_or_zero(words + 128 * m, m < own_boxes_);
  }

  __device__ __forceinline__ void store_masked(int step, uint32_t stage) const {
    const Patches& left = wgrad_.left;
    const int channel = tile_.left_channel(0) + Lines::wide_channel();
    const Column<T> column(params_.masked, left.channels + left.gap, channel);
#pragma unroll 1
    for (int m = 0; m < tile_.tile_m; ++m) {
      column.store(left_panels(stage), m, first_pixel(step) + Lines::wide_row(Lines::own()),
                   channel + m * kBoxSize < left.channels ? left.pixels() : 0, m);
    }
    __syncwarp();
  }

  __device__ __forceinline__ void finish(int step, const Left (&left)[2], uint32_t stage) const {
#pragma unroll
    for (int m = 0; m < 2; ++m) {
      if (m >= own_boxes_) break;
      char* const panel = shared_at(stage) + m * kPanelBytes;
      PanelWords words;
      read_box<T>(panel, words);
      left[m].finish(params_, first_pixel(step), words);
      write_box<T>(panel, words);
    }
    __syncthreads();  // The right operand is all the warps' slabs.
  }

  // A gradient in float32 has two sums.
  __device__ __forceinline__ static void add_up(const PanelWords& words, float (&totals)[4]) {
    if constexpr (kIsFloat32<T>) {
      float sums[4] = {};
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const float value = __uint_as_float(words[i]);
        sums[2 * channel_of_value(i)] += round_to_tf32(value);
        sums[2 * channel_of_value(i) + 1] += value;
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) totals[i] += sums[i];
    } else {
      add_up_pixels<T>(words, totals);
    }
  }

  template <int kBoxesM>
  __device__ __forceinline__ void multiply(int step, const Left (&left)[2],
                                           const uint32_t (&masks)[2], uint32_t stage) {
    char* const panels = shared_at(left_panels(stage));
    PanelWords words[kBoxesM];
    const auto for_each_box = [](auto use) {
#pragma unroll
      for (int m = 0; m < kBoxesM; ++m) use(m);
    };
    for_each_box([&](int m) { read_box<T>(panels + m * kPanelBytes, words[m]); });
    if (kPending || wgrad_.is_covariance || params_.mask) {
      for_each_box([&](int m) {
        const auto mask = [&] { return masks[m] >> step % Lines::kOfRow * 8; };
        left[m].edit(params_, first_pixel(step), mask, words[m]);
        if (kMode == WgradMode::kPlain && stores())
          write_box<T>(panels + m * kPanelBytes, words[m]);
      });
    }
    if (!kPending && wgrad_.adds_up_left && blockIdx.x == 0) {
      for_each_box([&](int m) { add_up(words[m], totals_[m]); });
    }
    Fragment<T> fragments[kBoxesM][4];
#pragma unroll
    for (int i = 0; i < 4 * kBoxesM; ++i)
      fragments[i / 4][i % 4] = Fragment<T>::of_slice(words[i / 4] + i % 4 * 4);

    const auto multiply_slabs = [&](auto first, auto count) {
#pragma unroll
      for (int i = 0; i < 4 * count; ++i) {
        const int slab = first + i % count, k = i / count;
        const auto right = Fragment<T>::template of_wide<true>(stage, slab / 4, slab % 4, k);
        for_each_box([&](int m) { fragments[m][k].multiply(right, sums_[m] + 8 * slab); });
      }
    };
    const int channels = min(wgrad_.right.channels - tile_.right_channel, wgrad_.tile_n * kBoxSize);
    if (channels > 96) return multiply_slabs(cute::_0{}, cute::_8{});
    multiply_slabs(cute::_0{}, cute::_2{});
    if (channels > 32) multiply_slabs(cute::_2{}, cute::_2{});
    if (channels > 64) multiply_slabs(cute::_4{}, cute::_2{});
  }

  const WgradParams& params_;
  const DenseWgrad& wgrad_;
  const WgradTile tile_;
  const Column<T> left_, right_;
  int own_boxes_;  // On the left, in which the warp's slab exists.
  float sums_[2][32 * kMmaTileN] = {}, totals_[2][4] = {};
};

}  // namespace fcb::mma
