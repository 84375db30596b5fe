// The main loop of dense convolutions on GPUs other than Hopper, and there of a pending float32
// input. conv/dense/tiles.cuh has its terms.
//
// A block is four warps, and a tile at most 2 x 2 boxes. Each warp has its slab of both boxes of
// channels, for all the pixels. Where they fit, two blocks share a multiprocessor, so that one
// multiplies during the other's epilogue.
//
// A block's steps go through one ring of stages, and there are two kinds:
//
//   a product's step:  deep panels of the input | panels of the weights     one tap, 128 bytes deep
//   an output's step:  two wide panels for each box of channels             after a tile's product
//
// The second kind brings the addend, and the output takes its place. It is stored just before the
// stage is filled again. So a step needs only one barrier.
#pragma once

#include "common/launch.cuh"
#include "conv/dense/mma/feeder.cuh"
#include "conv/dense/mma/product.cuh"
#include "conv/dense/prologue.cuh"

namespace fcb::mma {

template <class T, DenseMode kMode>
class Loop : Schedule<T, kMode> {
  using Lines = mma::Lines<T>;
  using Base = Schedule<T, kMode>;
  using Base::conv, Base::tiling, Base::first_channel;
  using Base::kHasShortcut, Base::kIsDgrad, Base::kStepBoxes, Base::kTileN;
  using Sums = BoxValues[4];  // By the box of pixels, or the term, and then that of channels.

 public:
  using Element = T;
  using Params = DenseParams;
  static constexpr int kThreads = 128, kBlocksPerSm = kMmaBlocksPerSm;

  struct Box {
    using Element = T;
    const Params& params;
    char* data;
    int pixel_box, channel;
    int pixels;  // From its first to the tensor's end.
    uint32_t mask_word;
    uint32_t stage;

    __device__ void read(BoxWords<T>& words) const { read_box<T>(data, words); }
    __device__ void read_share(BoxWords<T>& words) const { read(words); }
    __device__ void write(const BoxWords<T>& words) const { write_box<T>(data, words); }
    __device__ uint32_t mask() const { return mask_word; }
    __device__ void write_mask(uint32_t bits) const {
      params.mask[mask_index(pixel_box, channel, params.conv.out_channels) + threadIdx.x] = bits;
    }
    __device__ uint32_t held_pixels() const { return held_of_run(pixels); }

    template <bool kAddsUp, class Meanwhile>
    __device__ __forceinline__ void multiply_by_factor(PanelWords& left, BoxValues& sums,
                                                       float (&totals)[4],
                                                       Meanwhile meanwhile) const {
      meanwhile();
      const auto multiply_slabs = [&](int first) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const int slab = first + i % 2, k = i / 2;
          const auto right =
              Fragment<T>::template of_wide<true>(stage, Base::kFactorPanel, slab, k);
          Fragment<T>::of_slice(left + 4 * k).multiply(right, sums + 8 * slab);
        }
      };
      multiply_slabs(0);
      if (params.factor.channels > kBoxSize / 2) multiply_slabs(2);
      if constexpr (kAddsUp) add_up_pixels<T>(left, totals);
    }
  };

  template <auto kKernel, class... Args>
  static void launch(const Stream& stream, const DenseParams& params, const Args&... args) {
    const DenseTiling& tiling = params.conv.tiling;
    fcb::launch<kKernel>(stream, dim3(tiling.grid_m, tiling.grid_n), kThreads,
                         tiling.shared_bytes(), params, args...);
  }

  template <class Start, class Finish, class End = NoEnd, class MakeAddend = std::nullptr_t>
  __device__ __forceinline__ static void run(const Params& params, Start start, Finish finish,
                                             End end = {}, MakeAddend make_addend = nullptr) {
    wait_for_previous_kernel();
    Loop(params).walk(start, finish, end, make_addend);
  }

 private:
  __device__ explicit Loop(const Params& params) : Base(params) {
    const int own_channels = conv.out_channels - first_channel(0) - 16 * uniform(own_slab());
    own_boxes_ = own_channels > kBoxSize ? tiling.tile_m : own_channels > 0;
  }

  template <class Start, class Finish, class End, class MakeAddend>
  __device__ __forceinline__ void walk(Start start, Finish finish, End end,
                                       MakeAddend make_addend) const {
    Ring ring(tiling.stages, tiling.stage_bytes);
    Feeder<T, kMode> feeder(*this);
#pragma unroll 1
    for (int stage = 1; stage < tiling.stages; ++stage) feeder.fill(ring.stage()), ring.advance();

    int first_written = 0, end_of_written = 0;  // The pixels of an output that the stage holds.
    const auto release = [&] {
      ring.wait();
      if (end_of_written > 0) store_output(ring.stage(), first_written, end_of_written);
      end_of_written = 0;
    };
    const auto next_stage = [&] {
      release(), feeder.fill(ring.stage()), ring.advance();
      return ring.stage();
    };

    auto state = start(first_channel(0)), other = start(first_channel(1));
#pragma unroll 1
    for (int index = blockIdx.y; index < tiling.tiles; index += tiling.grid_n) {
      const DenseTile tile(tiling, index);
      uint32_t masks[4] = {};
      if constexpr (kIsDgrad) load_masks(tile, masks);
      Sums sums = {};
      multiply(tile, next_stage, sums);
#pragma unroll 1
      for (int first = 0; first < tile.pixel_boxes; first += kStepBoxes) {
        const uint32_t stage = next_stage();
        first_written = (tile.pixel_box + first) * kBoxSize, end_of_written = this->end_of(tile);
#pragma unroll 1
        for (int m = 0; m < own_boxes_; ++m) {
#pragma unroll 1
          for (int i = 0; i < (kStepBoxes == 1 ? 1 : tile.pixel_boxes); ++i) {
            const int n = kStepBoxes < kTileN ? first : i;
            const uint32_t mask =
                n == 0 ? (m == 0 ? masks[0] : masks[1]) : (m == 0 ? masks[2] : masks[3]);
            const Box box{this->params,
                          shared_at(stage) + (2 * m + i) * kPanelBytes,
                          tile.pixel_box + n,
                          first_channel(m),
                          end_of_written - first_written - i * kBoxSize,
                          mask,
                          stage};
            if constexpr (kHasShortcut) {
              make_addend(state, box, bring_forward(sums, m));
              __syncwarp();
            }
            finish(state, box, bring_forward(sums, 2 * (n + kHasShortcut) + m));
          }
          if (own_boxes_ == 1) break;
          const auto done = state;  // Taking turns keeps both states in registers.
          state = other, other = done;
        }
        if (kStepBoxes == kTileN) break;
      }
    }
    release();
    if (own_boxes_ > 0) end(state, first_channel(0), blockIdx.y);
    if (own_boxes_ > 1) end(other, first_channel(1), blockIdx.y);
  }

  // Into the place of the first box, which is finished first. So the epilogue's code need not be
  // repeated for each.
  template <int kLast = Base::kHasFactor ? 1 : 3>
  __device__ __forceinline__ static BoxValues& bring_forward(Sums& sums, int box) {
    if constexpr (kLast > 0) {
      if (box < kLast) return bring_forward<kLast - 1>(sums, box);
#pragma unroll
      for (int i = 0; i < 32; ++i) sums[0][i] = copy_of(sums[kLast][i]);
    }
    return sums[0];
  }

  __device__ __forceinline__ void store_output(uint32_t stage, int first, int end) const {
    first += Lines::wide_row(Lines::own());
    const Column<T> column(conv.output, conv.out_channels + conv.output_gap,
                           first_channel(0) + Lines::wide_channel(fresh_thread_index()), first);
#pragma unroll
    for (int m = 0; m < 2; ++m) {
      if (m > 0 && tiling.tile_m == 1) break;
#pragma unroll
      for (int i = 0; i < Base::kStepPanels; ++i) {
        column.store(stage, 2 * m + i, i * kPanelRows<T>, this->has_vectors(m) ? end - first : 0,
                     m);
      }
    }
    __syncwarp();
  }

  __device__ __forceinline__ void load_masks(const DenseTile& tile, uint32_t (&masks)[4]) const {
    if (!this->params.addend.mask) return;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int64_t index =
          mask_index(tile.pixel_box + i / 2, first_channel(i % 2), conv.out_channels);
      masks[i] =
          load_or_zero(static_cast<const uint32_t*>(this->params.addend.mask) + index + threadIdx.x,
                       i / 2 < tile.pixel_boxes && i % 2 < own_boxes_);
    }
  }

  // Returns the step's stage. A pending input is activated there first, for which in float32 the
  // last two warps have the same channels as the first two, of other pixels.
  template <class NextStage>
  __device__ __forceinline__ uint32_t await_step(int left, NextStage next_stage) const {
    if constexpr (kMode == DenseMode::kPendingFprop) {
      const int channels = conv.terms[0].patches.channels;
      const int first = channels - left - (kIsFloat32<T> ? own_slab() / 2 * 32 : 0);
      const BoxActivator<T> activator(this->params.pending, channels, first, conv.stack);
      const uint32_t stage = next_stage();
#pragma unroll
      for (int n = 0; n < kTileN; ++n) {
        PanelWords words;
        read_box<T>(shared_at(stage) + n * kPanelBytes, words);
        activator.apply(words);
        write_box<T>(shared_at(stage) + n * kPanelBytes, words);
      }
      __syncthreads();
      return stage;
    } else {
      return next_stage();
    }
  }

  template <class NextStage>
  __device__ __forceinline__ void multiply(const DenseTile& tile, NextStage next_stage,
                                           Sums& sums) const {
    const bool is_wide = kTileN > 1 && tile.pixel_boxes > 1;
#pragma unroll 1
    for (int term = 0; term < this->terms; ++term) {
      const Patches& patches = this->term_at(term).patches;
      const int channels = patches.channels;
#pragma unroll 1
      for (int taps = patches.taps(); taps > 0; --taps) {
#pragma unroll 1
        for (int left = channels; left > 0; left -= Lines::kChannels) {
          const uint32_t stage = await_step(left, next_stage);
          const auto with_boxes = [&](auto boxes_n, BoxValues* own) {
            if (own_boxes_ == 2) return multiply_boxes<2, boxes_n>(stage, left, own);
            if (own_boxes_ == 1) return multiply_boxes<1, boxes_n>(stage, left, own);
          };
          if (is_wide) {
            with_boxes(cute::_2{}, sums);
          } else if (kHasShortcut && term == 1) {
            with_boxes(cute::_1{}, sums + 2);
          } else {
            with_boxes(cute::_1{}, sums);
          }
        }
      }
    }
  }

  template <int kBoxesM, int kBoxesN>
  __device__ __forceinline__ static void multiply_boxes(uint32_t stage, int channels,
                                                        BoxValues* sums) {
    const auto multiply_slice = [&](int slice) {
      Fragment<T> weights[kBoxesM];
#pragma unroll
      for (int m = 0; m < kBoxesM; ++m) {
        weights[m] =
            kIsDgrad ? Fragment<T>::template of_wide<false>(stage, kTileN + m, own_slab(), slice)
                     : Fragment<T>::template of_deep<false>(stage, kTileN + m, own_slab(), slice);
      }
#pragma unroll
      for (int i = 0; i < 4 * kBoxesN; ++i) {
        const auto pixels = Fragment<T>::template of_deep<true>(stage, i / 4, i % 4, slice);
#pragma unroll
        for (int m = 0; m < kBoxesM; ++m) {
          weights[m].multiply(pixels, sums[i / 4 * 2 + m] + i % 4 * 8);
        }
      }
    };
    constexpr int kSliceChannels = Lines::kChannels / 4;
    if (kBoxesN == kTileN && channels > 3 * kSliceChannels) {
#pragma unroll
      for (int slice = 0; slice < 4; ++slice) multiply_slice(slice);
    } else {
#pragma unroll 1
      for (int slice = 0; slice * kSliceChannels < min(channels, Lines::kChannels); ++slice)
        multiply_slice(slice);
    }
  }

  int own_boxes_;  // Of channels, in which the warp's slab exists.
};

}  // namespace fcb::mma
