// A block of the dense main loop on Hopper: its shared memory, and how its warps hand work over.
// conv/dense/tiles.cuh has its terms.
//
// With a tile_m of 2, each consumer warpgroup has one box of channels. With 1, the two share out
// the pixels instead. A step multiplies one tap of 64 input channels, or of 32 in TF32.
//
//   shared memory:  barriers | stages: weights, then tile_n boxes of input | buffers | masks
//
//   producer  --full-->  2 consumer warpgroups  --written-->  a store warp for each: stores a box,
//             <-empty--                         <---ready---  then refills it with the addend
//
// With kSquares, a stage holds only weights. The input's halos are in a second ring, the side,
// behind the buffers. All taps of those channels are consecutive steps on one halo. If all the
// weights fit, their ring goes round only once, and nothing waits between the taps.
//
// With a factor, a slot of the side has its rows for a tile, until the tile's epilogue is over.
//
// A pending input or factor is activated in place: conv/dense/wgmma/pending.cuh. An input has a
// table of its channels' Affines behind the side.
//
// With split_k, the blocks of a cluster take turns at the steps of one box. The first gets the
// others' sums, behind its buffers, and adds them in a fixed order.
#pragma once

#include "conv/dense/wgmma/instructions.cuh"

namespace fcb::wgmma {

// The first output channel of the block, or of one of its consumer warpgroups.
__device__ __forceinline__ int first_channel(const DenseTiling& tiling, int warpgroup = 0) {
  return (tiling.tile_m == 2 ? 2 * blockIdx.x + warpgroup : blockIdx.x) * kBoxSize;
}

// A warpgroup's part of a tile, which may have no pixel boxes.
__device__ __forceinline__ DenseTile share_of(const DenseConv& conv, const DenseTile& tile,
                                              int warpgroup) {
  if (conv.tiling.tile_m == 2) {
    return {tile.pixel_box,
            first_channel(conv.tiling, warpgroup) < conv.out_channels ? tile.pixel_boxes : 0};
  }
  const int first = (tile.pixel_boxes + 1) / 2;
  return {tile.pixel_box + warpgroup * first, warpgroup ? tile.pixel_boxes - first : first};
}

template <class T, DenseMode kMode, bool kSquares>
class Block {
 protected:
  static constexpr int kThreads = 3 * 128;
  static constexpr bool kHasFactor = kMode == DenseMode::kDgradWithFactor;
  static constexpr bool kHasPhases = kMode == DenseMode::kDgradInPhases;
  static constexpr bool kIsDgrad =
      kMode == DenseMode::kDgrad || kMode == DenseMode::kPendingDgrad || kHasFactor || kHasPhases;
  static constexpr bool kHasShortcut = kMode == DenseMode::kWithShortcut;
  static constexpr bool kTransposes = kIsDgrad && !kIsFloat32<T>;
  static constexpr int kRowChannels = kRowBytes / sizeof(T), kPanels = kBoxSize / kRowChannels;
  static constexpr int kMaxPhases = kHasPhases ? Phases::kMaxCount : 1;
  using Params = MappedParams<kMaxPhases>;

  // Where the producer, or a consumer, is in the rings.
  struct Feed {
    PipelineState stage, side;
    uint32_t turn = 0;  // Its phase.
  };

  // Run by the whole block.
  __device__ explicit Block(const Params& params)
      : params_(params),
        tiling_(params.conv.tiling),
        warpgroup_(uniform(threadIdx.x / 128)),
        shared_(dynamic_shared_address()),
        buffers_(uniform(shared_ + kBarrierBytes + tiling_.stages * tiling_.stage_bytes)) {
    if (threadIdx.x < DenseTiling::kMaxStages) {
      barriers().full[threadIdx.x].init(1);
      barriers().empty[threadIdx.x].init(8);
    }
    if (threadIdx.x == 0 && split_k() > 1) {
      barriers().summed.init(1);
      barriers().summed.arrive_and_expect_tx(tiling_.split_bytes());
    }
    if (threadIdx.x < DenseTiling::kSideSlots) {
      barriers().side_full[threadIdx.x].init(1);
      barriers().side_empty[threadIdx.x].init(8);
      barriers().turn[threadIdx.x].init(4);
      if (kHasFactor || kMode == DenseMode::kPendingTaps)
        barriers().activated[threadIdx.x].init(tiling_.takes_turns ? 4 : 8);
    }
    if (threadIdx.x < 2 * DenseTiling::kMaxBuffers) {
      barriers().ready[threadIdx.x % 2][threadIdx.x / 2].init(1);
      barriers().written[threadIdx.x % 2][threadIdx.x / 2].init(4);
      cutlass::arch::fence_barrier_init();
    }
    if (threadIdx.x == 32) {
      cute::prefetch_tma_descriptor(&params.inputs[0]);
      cute::prefetch_tma_descriptor(&params.weights[0]);
      cute::prefetch_tma_descriptor(&params.outputs[0]);
      if (params.addend.data) cute::prefetch_tma_descriptor(&params.addends[0]);
      if (kIsDgrad) barriers().zeros = {};
    }
    if (tiling_.clears_inputs) clear_inputs();
    if constexpr (kHasFactor) {
      if (threadIdx.x < 64) barriers().ones[threadIdx.x] = pack_pair<T>(1, 1);
      fence_async_proxy();
    }
    split_k() > 1 ? cute::cluster_sync() : __syncthreads();
    if (threadIdx.x == kThreads - 32) prefetch_weights();
    wait_for_previous_kernel();
    steps_ = split_k() > 1 ? ceil_div<int>(tiling_.steps - blockIdx.z, split_k()) : tiling_.steps;
    if constexpr (kIsDgrad) {
      const uint32_t* const is_wanted = params.conv.remainder.is_wanted;
      const Patches& last = params.conv.terms[params.conv.term_count - 1].patches;
      steps_ += uniform(load_or_zero(is_wanted, is_wanted != nullptr) ? last.steps(sizeof(T)) : 0);
    }
  }

  __device__ int split_k() const {
    return kMode == DenseMode::kFprop && !kSquares ? tiling_.split_k : 1;
  }
  __device__ int phases() const { return kHasPhases ? params_.conv.phases.count() : 1; }
  __device__ bool writes() const { return split_k() == 1 || blockIdx.z == 0; }

  struct Barriers {
    Barrier full[DenseTiling::kMaxStages], empty[DenseTiling::kMaxStages];
    Barrier ready[2][DenseTiling::kMaxBuffers], written[2][DenseTiling::kMaxBuffers];
    Barrier side_full[DenseTiling::kSideSlots], side_empty[DenseTiling::kSideSlots];
    Barrier activated[DenseTiling::kSideSlots], turn[2], summed;
    cute::uint128_t zeros, nowhere;
    alignas(128) uint32_t ones[64];
  };
  static_assert(sizeof(Barriers) <= kBarrierBytes);

  __device__ Barriers& barriers() const { return *reinterpret_cast<Barriers*>(shared_at(shared_)); }
  __device__ char* stage_at(int slot) const {
    return shared_at(shared_) + kBarrierBytes + slot * tiling_.stage_bytes;
  }
  __device__ char* buffer_at(int warpgroup, int slot) const {
    return shared_at(buffers_) + (2 * slot + warpgroup) * (kPanels * kPanelBytes);
  }

  __device__ uint32_t* mask_at(int warpgroup, int slot) const {
    return reinterpret_cast<uint32_t*>(buffer_at(0, tiling_.buffers) +
                                       (2 * slot + warpgroup) * tiling_.mask_bytes);
  }
  __device__ char* side_at(int slot) const {
    return reinterpret_cast<char*>(mask_at(0, tiling_.buffers)) + slot * tiling_.side_bytes;
  }

  __device__ char* factor_at(int slot, int pixel_box) const {
    return side_at(slot) + pixel_box * tiling_.factor_boxes * kBoxBytes;
  }

  const Params& params_;
  const DenseTiling& tiling_;
  const int warpgroup_;
  const uint32_t shared_, buffers_;  // Addresses in shared memory.
  int steps_;                        // Of a tile's product, with the remainder's if that is wanted.

 private:
  // What TMA leaves of a short row meets weights of zero, and so must be finite.
  __device__ __forceinline__ void clear_inputs() const {
    uint4* const first = reinterpret_cast<uint4*>(kSquares ? side_at(0) : stage_at(0));
    const int bytes = kSquares ? DenseTiling::kSideSlots * tiling_.side_bytes
                               : tiling_.stages * tiling_.stage_bytes;
#pragma unroll 4
    for (int i = threadIdx.x; i < bytes / kVectorBytes; i += kThreads) first[i] = {};
    fence_async_proxy();
  }

  // Each block asks for its share, while the kernel before is still running.
  __device__ __forceinline__ void prefetch_weights() const {
    constexpr int64_t kMostVectors = (256 << 10) / kVectorBytes;
    const DenseConv& conv = params_.conv;
    const int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
#pragma unroll 1
    for (int term = 0; term < conv.term_count; ++term) {
      const Patches& patches = conv.terms[term].patches;
      const int64_t vectors =
          int64_t{conv.out_channels / 8 * kPanels} * (patches.taps() * patches.channels);
      const int64_t share =
          min(vectors >> (31 - __clz(gridDim.x * gridDim.y * gridDim.z)), kMostVectors);
      const int64_t own = min(share, vectors - block * share);
      if (own <= 0) continue;
      prefetch_bytes(static_cast<const uint4*>(conv.terms[term].weight) + block * share,
                     own * kVectorBytes);
    }
  }
};

}  // namespace fcb::wgmma
