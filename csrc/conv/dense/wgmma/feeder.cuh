// The warps that move a block's boxes: the producer and the store warps. conv/dense/wgmma/block.cuh
// has the picture.
#pragma once

#include "conv/dense/wgmma/block.cuh"

namespace fcb::wgmma {

// One warpgroup's output boxes, in the order in which it writes them.
class BoxWalk {
 public:
  __device__ BoxWalk(const DenseConv& conv, int warpgroup, int phases)
      : conv_(conv), warpgroup_(warpgroup), phases_(phases) {}

  __device__ bool next() {
    ++rest_.pixel_box, --rest_.pixel_boxes;
    if (phases_ > 1 && rest_.pixel_boxes == 0 && ++phase_ < phases_)
      rest_ = share_of(conv_, {conv_.tiling, index_ - conv_.tiling.grid_n}, warpgroup_);
    for (; rest_.pixel_boxes <= 0; index_ += conv_.tiling.grid_n) {
      if (index_ >= conv_.tiling.tiles) return false;
      rest_ = share_of(conv_, {conv_.tiling, index_}, warpgroup_), phase_ = 0;
    }
    return true;
  }

  __device__ int pixel_box() const { return rest_.pixel_box; }
  __device__ int phase() const { return phase_; }

 private:
  const DenseConv& conv_;
  const int warpgroup_, phases_;
  int index_ = blockIdx.y, phase_ = 0;
  DenseTile rest_{};
};

template <class T, DenseMode kMode, bool kSquares>
class Feeder : Block<T, kMode, kSquares> {
  using Base = Block<T, kMode, kSquares>;
  using Base::barriers, Base::buffer_at, Base::factor_at, Base::mask_at, Base::side_at,
      Base::stage_at;
  using Base::kHasFactor, Base::kHasPhases, Base::kIsDgrad, Base::kPanels, Base::kRowChannels,
      Base::kTransposes;
  using Base::phases, Base::split_k, Base::writes, Base::params_, Base::steps_, Base::tiling_;
  using typename Base::Feed;

 public:
  __device__ explicit Feeder(const Base& block) : Base(block) {}

  // One thread.
  __device__ __forceinline__ void producer() const {
    Feed feed;
    const int terms = params_.conv.term_count;
    const bool adds_remainder = steps_ > tiling_.steps;
    bool needs_weights = true;
    for (int index = blockIdx.y; index < tiling_.tiles; index += tiling_.grid_n) {
      if (kSquares) load_squares({tiling_, index}, needs_weights, feed);
#pragma unroll 1
      for (int term = 0; term < (kSquares ? 0 : terms + adds_remainder); ++term) {
        const CUtensorMap& weights = term < terms ? params_.weights[term] : params_.remainder;
        load_term({tiling_, index}, min(term, terms - 1), weights, needs_weights, feed.stage);
      }
      if constexpr (kHasFactor) load_factor({tiling_, index}, feed.side);
      // The remainder's steps shift the weights from stage to stage.
      if (tiling_.keeps_weights && !adds_remainder && feed.stage.phase == 1) needs_weights = false;
    }
  }

  // One thread for each consumer warpgroup.
  __device__ __forceinline__ void store_warp(int warpgroup) const {
    if (!writes()) return;
    BoxWalk ahead(params_.conv, warpgroup, phases()), behind = ahead;
    const int channel = first_channel(tiling_, warpgroup);
    const auto offer = [&](int slot) {
      if (ahead.next()) refill(warpgroup, slot, ahead);
    };
#pragma unroll 1
    for (int slot = 0; slot < tiling_.buffers; ++slot) offer(slot);
    for (PipelineState buffer; behind.next(); buffer.advance(tiling_.buffers)) {
      barriers().written[warpgroup][buffer.slot].wait(buffer.phase);
      const char* const box = buffer_at(warpgroup, buffer.slot);
      with_place(behind.pixel_box(), [&](const auto& place) {
#pragma unroll
        for (int i = 0; i < kPanels; ++i)
          store_box(params_.outputs[behind.phase()], place, channel + i * kRowChannels,
                    box + i * kPanelBytes);
      });
      if (!kIsDgrad && params_.mask) {
        const int64_t index = mask_index(behind.pixel_box(), channel, params_.conv.out_channels);
        store_bytes(mask_at(warpgroup, buffer.slot), params_.mask + index, kBoxMaskBytes);
      }
      wait_for_stores();
      offer(buffer.slot);
    }
  }

 private:
  // Calls `use` with the box's place in the map of a tensor of the output's size.
  template <class Use>
  __device__ __forceinline__ void with_place(int pixel_box, Use use) const {
    if constexpr (kHasPhases) {
      use(Cell(params_.conv.terms[0].patches, pixel_box * kBoxSize));
    } else {
      kSquares ? use(Square(tiling_.squares, pixel_box)) : use(pixel_box * kBoxSize);
    }
  }

  __device__ __forceinline__ void load_factor(const DenseTile& tile, PipelineState& side) const {
    Barrier& arrived = barriers().side_full[side.slot];
    barriers().side_empty[side.slot].wait(side.phase ^ 1);
    arrived.arrive_and_expect_tx(tile.pixel_boxes * tiling_.factor_boxes * kBoxSize *
                                 loaded_bytes(params_.factor.channels, sizeof(T)));
#pragma unroll 1
    for (int i = 0; i < tile.pixel_boxes; ++i) {
#pragma unroll 1
      for (int j = 0; j < tiling_.factor_boxes; ++j) {
        load_box(params_.factor_map, (tile.pixel_box + i) * kBoxSize, j * kBoxSize,
                 factor_at(side.slot, i) + j * kBoxBytes, arrived);
      }
    }
    side.advance(DenseTiling::kSideSlots);
  }

  __device__ __forceinline__ void load_squares(const DenseTile& tile, bool needs_weights,
                                               Feed& feed) const {
    const Patches& patches = params_.conv.terms[0].patches;
    const Squares& squares = tiling_.squares;
    PipelineState &stage = feed.stage, &halo = feed.side;
    Square corner(squares, tile.pixel_box);
    corner.row -= patches.height.padding, corner.column -= patches.width.padding;
#pragma unroll 1
    for (int channel = 0; channel < patches.channels; channel += kRowChannels) {
      Barrier& arrived = barriers().side_full[halo.slot];
      barriers().side_empty[halo.slot].wait(halo.phase ^ 1);
      arrived.arrive_and_expect_tx(squares.halo_width * squares.halo_height *
                                   tiling_.input_row_bytes[0]);
      load_box(params_.inputs[0], corner, channel, side_at(halo.slot), arrived);
      halo.advance(DenseTiling::kSideSlots);
#pragma unroll 1
      for (int tap = 0; needs_weights && tap < patches.taps();
           ++tap, stage.advance(tiling_.stages)) {
        Barrier& full = barriers().full[stage.slot];
        barriers().empty[stage.slot].wait(stage.phase ^ 1);
        full.arrive_and_expect_tx(tiling_.stage_bytes);
        load_weights(params_.weights[0], patches, tap, channel, stage_at(stage.slot), full);
      }
    }
  }

  __device__ __forceinline__ void load_term(const DenseTile& tile, int term,
                                            const CUtensorMap& weights, bool needs_weights,
                                            PipelineState& stage) const {
    const Patches& patches = params_.conv.terms[term].patches;
    Corner corners[DenseTiling::kMaxTileN];
#pragma unroll
    for (int i = 0; i < DenseTiling::kMaxTileN; ++i) {
      corners[i] = Corner(patches, (tile.pixel_box + i) * kBoxSize);
    }
    int step = 0;
    for_each_tap(patches, [&](int tap, int down, int right) {
#pragma unroll 1
      for (int channel = 0; channel < patches.channels; channel += kRowChannels) {
        if (split_k() > 1 && (step++ & (split_k() - 1)) != blockIdx.z) continue;
        Barrier& full = barriers().full[stage.slot];
        char* box = stage_at(stage.slot);
        barriers().empty[stage.slot].wait(stage.phase ^ 1);
        full.arrive_and_expect_tx((needs_weights * tiling_.tile_m * kRowBytes +
                                   tile.pixel_boxes * tiling_.input_row_bytes[term]) *
                                  kBoxSize);
#pragma unroll
        for (int i = 0; i < DenseTiling::kMaxTileN; ++i) {
          if (i >= tile.pixel_boxes) break;
          load_box(params_.inputs[term], patches, corners[i], down, right, channel,
                   box + (tiling_.tile_m + i) * kBoxBytes, full);
        }
        if (needs_weights) load_weights(weights, patches, tap, channel, box, full);
        stage.advance(tiling_.stages);
      }
    });
  }

  // Calls `use(tap, down, right)`, with the tap's distance from the window's corner.
  template <class Use>
  __device__ __forceinline__ void for_each_tap(const Patches& patches, Use use) const {
    if constexpr (kHasPhases) {
      const Phases& all = params_.conv.phases;
#pragma unroll 1
      for (int phase = 0; phase < all.count(); ++phase) {
#pragma unroll 1
        for (int row = all.height.first_tap(all.row(phase)); row < patches.height.kernel;
             row += all.height.stride) {
#pragma unroll 1
          for (int column = all.width.first_tap(all.column(phase)); column < patches.width.kernel;
               column += all.width.stride)
            use(row * patches.width.kernel + column, all.height.distance(row),
                all.width.distance(column));
        }
      }
    } else {
#pragma unroll 1
      for (int tap = 0, down = 0, right = 0; tap < patches.taps(); ++tap) {
        use(tap, down, right);
        right += patches.width.dilation;
        if (right == patches.width.kernel * patches.width.dilation) {
          right = 0, down += patches.height.dilation;
        }
      }
    }
  }

  __device__ __forceinline__ void load_weights(const CUtensorMap& map, const Patches& patches,
                                               int tap, int channel, char* box,
                                               Barrier& full) const {
    using Load = cute::SM90_TMA_LOAD_3D;
    const int first = first_channel(tiling_);
    if (kIsDgrad) tap = patches.taps() - 1 - tap;
    if constexpr (kTransposes) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (i >= tiling_.tile_m) break;
        Load::copy(&map, word_of(full), kEvictNormal, box + i * kBoxBytes, first + i * kBoxSize,
                   tap, channel);
      }
    } else {
      Load::copy(&map, word_of(full), kEvictNormal, box, channel, tap, first);
    }
  }

  // Asks for the addend and the mask of an output box.
  __device__ __forceinline__ void refill(int warpgroup, int slot, const BoxWalk& walk) const {
    const auto& [data, gap, subsampling, mask] = params_.addend;
    const int pixel_box = walk.pixel_box(), pixel = pixel_box * kBoxSize;
    const int channel = first_channel(tiling_, warpgroup);
    char* const box = buffer_at(warpgroup, slot);
    Barrier& ready = barriers().ready[warpgroup][slot];
    const int mask_bytes = kIsDgrad && mask ? kBoxMaskBytes : 0;
    if (!data && !mask_bytes) return ready.arrive();
    if (kHasPhases && !Phases::is_seen(walk.phase(), subsampling)) return ready.arrive();
    const int row_bytes = loaded_bytes(params_.conv.out_channels, sizeof(T));
    ready.arrive_and_expect_tx((data ? kPanels * kBoxSize * row_bytes : 0) + mask_bytes);
    const auto load_at = [&](const auto& place) {
#pragma unroll
      for (int i = 0; i < kPanels; ++i)
        load_box(params_.addends[walk.phase()], place, channel + i * kRowChannels,
                 box + i * kPanelBytes, ready);
    };
    if (kIsDgrad && data && subsampling.skips_pixels()) {
      load_at(kHasPhases ? pixel : subsampling.first_row(pixel));
    } else if (data) {
      with_place(pixel_box, load_at);
    }
    if (!mask_bytes) return;
    const int64_t index = mask_index(pixel_box, channel, params_.conv.out_channels);
    cute::SM90_BULK_COPY_G2S::copy(static_cast<const uint32_t*>(mask) + index, word_of(ready),
                                   mask_at(warpgroup, slot), mask_bytes);
  }
};

}  // namespace fcb::wgmma
