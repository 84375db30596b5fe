// A block of the chained kernel: its shared memory, and the four threads that fill and empty it.
//
//   shared memory:  barriers | input | stages | each warpgroup's buffers | table
//
// The input is the leader's, for one tile. Stages and buffers are rings. A stage has 128 filters of
// 64 channels, of either layer. A buffer gets a box of a residual, whose place a box of the output
// then takes.
#pragma once

#include "conv/chained/params.h"
#include "conv/dense/wgmma/instructions.cuh"

namespace fcb::chained {

using Tiling = ChainedTiling;
using wgmma::Barrier;
using wgmma::PipelineState;

struct Params : ChainedConv {
  struct Maps {
    CUtensorMap weight, residual, output;
  };
  CUtensorMap input;
  Maps maps[2];  // The leader's, then the layer's.

  explicit Params(const ChainedConv& conv) : ChainedConv(conv) {
    const int32_t pixels = leader.patches.pixels();
    input = wgmma::patches_map(leader.input, leader.patches, {});
    const auto maps_of = [&](const PointwiseLayer& of, cuuint32_t filters) {
      const auto image = [&](const void* data, int32_t gap) {
        return data ? wgmma::matrix_map(data, pixels, of.out_channels, gap, {}) : CUtensorMap{};
      };
      return Maps{
          wgmma::tiled_map(of.weight, {of.patches.channels, of.out_channels}, {kBoxSize, filters}),
          image(of.residual, of.residual_gap), image(of.output, of.output_gap)};
    };
    maps[0] = maps_of(leader, Tiling::kStageFilters), maps[1] = maps_of(layer, layer_filters());
  }

  // That a stage has of the layer.
  FCB_HOST_DEVICE int32_t layer_filters() const {
    return tiling.out_boxes == 1 ? kBoxSize : Tiling::kStageFilters;
  }
};

class Block {
 public:
  static constexpr int kThreads = 3 * 128;

 protected:
  // The slots' barriers: a consumer waits for `full`, and then the ring's thread for `done`.
  struct Ring {
    Barrier full[Tiling::kMaxStages], done[Tiling::kMaxStages];
  };
  struct Barriers {
    Ring input, stages, buffers[2];
  };
  static_assert(sizeof(Barriers) <= kBarrierBytes);

  // Run by the whole block.
  __device__ explicit Block(const Params& params)
      : params_(params), tiling_(params.tiling), shared_(dynamic_shared_address()) {
    if (const int ring = threadIdx.x / Tiling::kMaxStages; ring < 4) {
      Ring& own = (&barriers().input)[ring];
      own.full[threadIdx.x % Tiling::kMaxStages].init(1);
      own.done[threadIdx.x % Tiling::kMaxStages].init(ring < 2 ? 8 : 4);
      cutlass::arch::fence_barrier_init();
    }
    __syncthreads();
    wait_for_previous_kernel();
  }

  __device__ Barriers& barriers() const { return *reinterpret_cast<Barriers*>(shared_at(shared_)); }
  __device__ char* input() const { return shared_at(shared_) + kBarrierBytes; }
  __device__ char* stage_at(int slot) const {
    return input() + tiling_.input_bytes() + slot * Tiling::kStageBytes;
  }
  __device__ char* buffer_at(int warpgroup, int slot) const {
    return stage_at(tiling_.stages) + (2 * slot + warpgroup) * kBoxBytes;
  }
  // Gain and shift of the leader's boxes of channels, and then of the layer's.
  __device__ float2* table() const {
    return reinterpret_cast<float2*>(buffer_at(0, Tiling::kBuffers));
  }

  // The last tile's second box may lie past the tensor's end.
  __device__ int first_pixel(int tile, int warpgroup) const {
    return (tiling_.is_backwards ? tiling_.tiles - 1 - tile : tile) * Tiling::kTilePixels +
           warpgroup * kBoxSize;
  }

  __device__ __forceinline__ void load_inputs() const {
    Ring& ring = barriers().input;
#pragma unroll 1
    for (int tile = blockIdx.x, phase = 1; tile < tiling_.tiles; tile += gridDim.x, phase ^= 1) {
      ring.done[0].wait(phase);
      ring.full[0].arrive_and_expect_tx(tiling_.input_bytes());
#pragma unroll 1
      for (int box = 0; box < 2 * tiling_.in_boxes; ++box) {
        wgmma::load_box(params_.input, first_pixel(tile, box % 2), box / 2 * kBoxSize,
                        input() + box * kBoxBytes, ring.full[0]);
      }
    }
  }

  __device__ __forceinline__ void load_weights() const {
    Ring& ring = barriers().stages;
    PipelineState state;
    const auto load = [&](int layer, int filters, int filter, int box) {
      ring.done[state.slot].wait(state.phase ^ 1);
      ring.full[state.slot].arrive_and_expect_tx(filters * kRowBytes);
      wgmma::load_box(params_.maps[layer].weight, filter, box * kBoxSize, stage_at(state.slot),
                      ring.full[state.slot]);
      state.advance(tiling_.stages);
    };
#pragma unroll 1
    for (int tile = blockIdx.x; tile < tiling_.tiles; tile += gridDim.x) {
#pragma unroll 1
      for (int middle = 0; middle < tiling_.middle_boxes; ++middle) {
#pragma unroll 1
        for (int box = 0; middle % 2 == 0 && box < tiling_.in_boxes; ++box)
          load(0, Tiling::kStageFilters, middle * kBoxSize, box);
#pragma unroll 1
        for (int box = 0; box < tiling_.out_boxes; box += 2)
          load(1, params_.layer_filters(), box * kBoxSize, middle);
      }
    }
  }

  // Stores a warpgroup's boxes. Each buffer is then refilled for the box that will have it next.
  __device__ __forceinline__ void move_boxes(int warpgroup) const {
    Ring& ring = barriers().buffers[warpgroup];
    BoxCursor refilled{tiling_}, stored{tiling_};
    const auto refill = [&](int slot) {
      if (refilled.has_ended()) return;
      if ((refilled.layer() ? params_.layer : params_.leader).residual) {
        ring.full[slot].arrive_and_expect_tx(kBoxBytes);
        wgmma::load_box(params_.maps[refilled.layer()].residual,
                        first_pixel(refilled.tile, warpgroup), refilled.channel(),
                        buffer_at(warpgroup, slot), ring.full[slot]);
      } else {
        ring.full[slot].arrive();
      }
      refilled.advance();
    };
#pragma unroll 1
    for (int slot = 0; slot < Tiling::kBuffers; ++slot) refill(slot);
#pragma unroll 1
    for (PipelineState state; !stored.has_ended(); state.advance(Tiling::kBuffers)) {
      ring.done[state.slot].wait(state.phase);
      wgmma::store_box(params_.maps[stored.layer()].output, first_pixel(stored.tile, warpgroup),
                       stored.channel(), buffer_at(warpgroup, state.slot));
      stored.advance();
      wgmma::wait_for_stores();
      refill(state.slot);
    }
  }

  const Params& params_;
  const Tiling& tiling_;
  const uint32_t shared_;  // An address in shared memory.

 private:
  // Goes through the boxes that a warpgroup writes: for each tile the leader's, then the layer's.
  struct BoxCursor {
    const Tiling& tiling;
    int tile = blockIdx.x, box = 0;

    __device__ bool has_ended() const { return tile >= tiling.tiles; }
    __device__ int layer() const { return box >= tiling.middle_boxes; }
    __device__ int channel() const { return (box - layer() * tiling.middle_boxes) * kBoxSize; }
    __device__ void advance() {
      if (++box == tiling.middle_boxes + tiling.out_boxes) box = 0, tile += gridDim.x;
    }
  };
};

}  // namespace fcb::chained
