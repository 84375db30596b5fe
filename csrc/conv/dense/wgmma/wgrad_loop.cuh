// The main loop of the 16-bit dense wgrad on Hopper. conv/dense/wgrad.cuh says what it computes.
//
// A step is 64 pixels. Each left box has a consumer warpgroup, which adds it up by a column of
// ones. The producer stores a masked box before it uses the stage again.
//
//   shared memory:  barriers | ones | stages: right boxes, left boxes, mask words
#pragma once

#include "conv/dense/wgmma/instructions.cuh"
#include "conv/dense/wgrad.cuh"

namespace fcb::wgmma::wgrad {

// The widest tile needs the registers of the producer's warpgroup, which must then be whole.
constexpr __host__ __device__ int producer_threads(int tile_n) { return tile_n == 4 ? 128 : 32; }

struct Params : WgradParams {
  CUtensorMap left_map, right_map, masked_map;
};

inline Params with_maps(const WgradParams& given) {
  const DenseWgrad& wgrad = given.wgrad;
  // What a short row leaves in shared memory reaches only sums that are not written.
  const auto map = [](const void* data, const Patches& patches) {
    return patches_map(data, patches, MapRow{}.cut_to(patches.channels));
  };
  Params params{given, map(given.left, wgrad.left), map(given.right, wgrad.right)};
  if (given.masked) params.masked_map = map(given.masked, wgrad.left);
  return params;
}

struct Barriers {
  Barrier full[DenseWgrad::kMaxStages], done[DenseWgrad::kMaxStages];
};

// Where a block's things are in shared memory.
struct Tile : WgradTile {
  using WgradTile::WgradTile;

  __device__ static char* shared() {
    extern __shared__ __align__(1024) char boxes[];
    return boxes;
  }
  __device__ static Barriers& barriers() { return *reinterpret_cast<Barriers*>(shared()); }
  __device__ static char* ones() { return shared() + kBarrierBytes; }
  __device__ char* right(int slot) const {
    return shared() + 2 * kBarrierBytes + slot * wgrad.stage_bytes;
  }
  __device__ char* left(int slot, int box) const {
    const int first = wgrad.shares_boxes ? first_box_m : wgrad.tile_n;
    return right(slot) + (first + box) * kBoxBytes;
  }
  __device__ char* mask(int slot) const { return left(slot, wgrad.tile_m); }
};

// The blocks that have the same left boxes take turns at storing them. One that stored them all
// would fall behind, and no longer find the others' loads in the L2 cache.
class StoringTurn {
 public:
  __device__ bool next() {
    const bool is_own = wait_ == 0;
    wait_ = (is_own ? gridDim.x : wait_) - 1;
    return is_own;
  }

 private:
  int wait_ = blockIdx.x;
};

// One thread.
__device__ __forceinline__ void producer(const Params& params, const Tile& tile) {
  const DenseWgrad& wgrad = params.wgrad;
  StoringTurn turn;
  const int steps = tile.pixel_boxes(), left_boxes = wgrad.shares_boxes ? 0 : tile.tile_m;
  const int row_bytes = wgrad.tile_n * loaded_bytes(wgrad.right.channels, 2) +
                        left_boxes * loaded_bytes(wgrad.left.channels, 2);
  const int mask_bytes = params.mask ? tile.tile_m * kBoxMaskBytes : 0;
  PipelineState stage;
  for (int step = 0; step < steps + wgrad.stages; ++step, stage.advance(wgrad.stages)) {
    tile.barriers().done[stage.slot].wait(stage.phase ^ 1);
    if (params.masked && step >= wgrad.stages && turn.next()) {
      for (int i = 0; i < tile.tile_m; ++i) {
        store_box(params.masked_map, tile.pixel_box(step - wgrad.stages) * kBoxSize,
                  tile.left_channel(i), tile.left(stage.slot, i));
      }
    }
    if (step >= steps) continue;

    Barrier& full = tile.barriers().full[stage.slot];
    const int pixel_box = tile.pixel_box(step);
    full.arrive_and_expect_tx(kBoxSize * row_bytes + mask_bytes);
    const Corner right(wgrad.right, pixel_box * kBoxSize), left(wgrad.left, pixel_box * kBoxSize);
    if (wgrad.shares_boxes) wait_for_stores();
    for (int i = 0; i < wgrad.tile_n; ++i) {
      load_box(params.right_map, wgrad.right, right, 0, 0, tile.right_channel + i * kBoxSize,
               tile.right(stage.slot) + i * kBoxBytes, full);
    }
    if (params.mask) {
      const int64_t box = int64_t{pixel_box} * wgrad.left.channel_boxes() + tile.first_box_m;
      cute::SM90_BULK_COPY_G2S::copy(static_cast<const char*>(params.mask) + box * kBoxMaskBytes,
                                     word_of(full), tile.mask(stage.slot), mask_bytes);
    }
    wait_for_stores();
    for (int i = 0; i < left_boxes; ++i) {
      load_box(params.left_map, wgrad.left, left, 0, 0, tile.left_channel(i),
               tile.left(stage.slot, i), full);
    }
  }
  wait_for_stores();
}

template <class T, int kTileN, WgradMode kMode>
__device__ __forceinline__ void consumer(const Params& params, const Tile& tile, int warpgroup) {
  const DenseWgrad& wgrad = params.wgrad;
  constexpr bool kPending = kMode == WgradMode::kPending;
  const LeftChannels<T, kMode> left(params, tile.left_channel(warpgroup));
  float sums[32 * kTileN] = {}, totals[4] = {};
  const int steps = tile.pixel_boxes();
  PipelineState stage;
  StoringTurn turn;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, stage.advance(wgrad.stages)) {
    char* const box = tile.left(stage.slot, warpgroup);
    PanelWords words;
    tile.barriers().full[stage.slot].wait(stage.phase);
    read_box<T>(box, words);
    if constexpr (kMode == WgradMode::kFinishing) {
      left.finish(params, tile.pixel_box(step) * kBoxSize, words);
      write_box(box, words);
      sync_threads(1, 128 * tile.tile_m);  // The right operand is all the warps' boxes.
    }
    const auto mask = [&] {
      return reinterpret_cast<const uint32_t*>(tile.mask(stage.slot))[threadIdx.x];
    };
    left.edit(params, tile.pixel_box(step) * kBoxSize, mask, words);
    if (kMode == WgradMode::kPlain && params.masked && turn.next()) write_box(box, words);
    const uint64_t right = describe_boxes(place_of(tile.right(stage.slot)));
    pin(words), pin(sums), pin(totals);
    cute::warpgroup_arrive();
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      multiply_over_pixels<T>(words + 4 * k, right + k * kSixteenRows, sums);
    }
#pragma unroll
    for (int k = 0; k < 4 && !kPending; ++k) add_up_pixels<T>(words + 4 * k, tile.ones(), totals);
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    pin(words), pin(sums), pin(totals);
    arrive_as_warp(tile.barriers().done[stage.slot]);
  }
  left.template write<kTileN>(params, tile, sums, totals);
}

// Run by the whole block. The planner chooses it for sm_90a alone.
template <class T, int kTileN, WgradMode kMode>
__device__ __forceinline__ void run(const Params& params) {
#ifdef CUTE_ARCH_MMA_SM90A_ENABLED
  const Tile tile(params.wgrad);
  if (threadIdx.x < DenseWgrad::kMaxStages) {
    tile.barriers().full[threadIdx.x].init(1);
    tile.barriers().done[threadIdx.x].init(4 * tile.tile_m);
    cutlass::arch::fence_barrier_init();
  }
  if (threadIdx.x < 128) reinterpret_cast<uint32_t*>(tile.ones())[threadIdx.x] = pack_pair<T>(1, 1);
  fence_async_proxy();
  __syncthreads();
  wait_for_previous_kernel();

  const int warpgroup = uniform(threadIdx.x / 128);
  if (warpgroup < params.wgrad.tile_m) {
    if constexpr (kTileN == 4) cutlass::arch::warpgroup_reg_alloc<224>();
    if (warpgroup < tile.tile_m) consumer<T, kTileN, kMode>(params, tile, warpgroup);
  } else {
    if constexpr (kTileN == 4) cutlass::arch::warpgroup_reg_dealloc<56>();
    if (uniform(threadIdx.x % 128 / 32) == 0 && cute::elect_one_sync()) producer(params, tile);
  }
#endif
}

}  // namespace fcb::wgmma::wgrad
