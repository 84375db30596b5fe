// The main loop of the 3x3 wgrad on Hopper. conv/dense/gradients.h says what it computes.
//
// A tile is 8 pixels wide, and a product sums over two of its rows. Each row of the filter has a
// consumer warpgroup. To wgmma its three taps are three boxes of channels, which overlap in the
// halo.
//
//   shared memory:  barriers | stages: left tile, right halo
#pragma once

#include "conv/dense/gradients.h"
#include "conv/dense/wgmma/instructions.cuh"

namespace fcb::wgmma {

struct HaloWgradParams {
  HaloWgrad wgrad;
  float* partials;
  int32_t loaded;  // Bytes of a stage.
  CUtensorMap left_map, right_map;

  HaloWgradParams(const HaloWgrad& wgrad, const void* left, const void* right, float* partials)
      : wgrad(wgrad), partials(partials) {
    const Patches& patches = wgrad.right;
    // What a short row leaves in shared memory reaches only sums that are not written.
    MapRow of_right;
    of_right.pitch = 2 * wgrad.tile_channels, of_right = of_right.cut_to(patches.channels);
    const MapRow of_left = MapRow{}.cut_to(wgrad.left_channels);
    left_map = tiled_map(
        left, {wgrad.left_channels, patches.out_width.value, wgrad.out_height, patches.batch},
        {of_left.channels(), HaloWgrad::kTileWidth, cuuint32_t(wgrad.tile_rows), 1}, wgrad.left_gap,
        of_left);
    right_map = tiled_map(
        right, {patches.channels, patches.width.size, patches.height.size, patches.batch},
        {of_right.channels(), cuuint32_t(wgrad.halo_width), cuuint32_t(wgrad.halo_height), 1},
        patches.gap, of_right);
    loaded = HaloWgrad::kTileWidth * wgrad.tile_rows * of_left.bytes +
             wgrad.halo_width * wgrad.halo_height * of_right.bytes;
  }
};

constexpr int kHaloWgradThreads = HaloWgrad::kFilter * 128 + 32;

template <class T, int kChannels>
class HaloWgradLoop {
  static constexpr int kFilter = HaloWgrad::kFilter, kPixelPlaces = kChannels * 2 / kVectorBytes;
  using Sums = float[kFilter * kChannels / 2];

 public:
  // Run by the whole block. The planner chooses it for sm_90a alone.
  __device__ __forceinline__ static void run(const HaloWgradParams& params) {
#ifdef CUTE_ARCH_MMA_SM90A_ENABLED
    const HaloWgradLoop loop(params);
    const int warpgroup = uniform(threadIdx.x / 128);
    if (warpgroup < kFilter) {
      loop.consumer(warpgroup);
    } else if (cute::elect_one_sync()) {
      loop.producer();
    }
#endif
  }

 private:
  struct Barriers {
    Barrier full[HaloWgrad::kMaxStages], empty[HaloWgrad::kMaxStages];
  };

  __device__ explicit HaloWgradLoop(const HaloWgradParams& params)
      : params_(params), wgrad_(params.wgrad), shared_(dynamic_shared_address()) {
    if (threadIdx.x < HaloWgrad::kMaxStages) {
      barriers().full[threadIdx.x].init(1);
      barriers().empty[threadIdx.x].init(4 * kFilter);
      cutlass::arch::fence_barrier_init();
    }
    __syncthreads();
    wait_for_previous_kernel();
  }

  __device__ Barriers& barriers() const { return *reinterpret_cast<Barriers*>(shared_at(shared_)); }
  __device__ char* left_at(int slot) const {
    return shared_at(shared_) + kBarrierBytes + slot * wgrad_.stage_bytes();
  }
  __device__ char* halo_at(int slot) const { return left_at(slot) + wgrad_.left_bytes(); }

  __device__ Square corner_of(int index) const {
    if (wgrad_.is_backwards) index = wgrad_.tiles - 1 - index;
    const int line = wgrad_.across.divide(index), sample = wgrad_.down.divide(line);
    return {sample, (line - sample * wgrad_.down.value) * wgrad_.tile_rows,
            (index - line * wgrad_.across.value) * HaloWgrad::kTileWidth};
  }

  // One thread.
  __device__ __forceinline__ void producer() const {
    PipelineState stage;
#pragma unroll 1
    for (int index = blockIdx.z; index < wgrad_.tiles; index += wgrad_.split_k) {
      Square corner = corner_of(index);
      Barrier& full = barriers().full[stage.slot];
      barriers().empty[stage.slot].wait(stage.phase ^ 1);
      full.arrive_and_expect_tx(params_.loaded);
      load_box(params_.left_map, corner, blockIdx.y * kBoxSize, left_at(stage.slot), full);
      corner.row -= wgrad_.right.height.padding, corner.column -= wgrad_.right.width.padding;
      load_box(params_.right_map, corner, blockIdx.x * kChannels, halo_at(stage.slot), full);
      stage.advance(wgrad_.stages);
    }
  }

  __device__ __forceinline__ void consumer(int filter_row) const {
    const int pitch = wgrad_.halo_width, first = filter_row * wgrad_.right.height.dilation * pitch;
    Sums sums = {};
    PipelineState stage;
    pin(sums);
#pragma unroll 1
    for (int index = blockIdx.z; index < wgrad_.tiles; index += wgrad_.split_k) {
      int rows = min(wgrad_.tile_rows, wgrad_.out_height - corner_of(index).row);
      uint32_t left = place_of(left_at(stage.slot));
      uint32_t right = place_of(halo_at(stage.slot)) + first * kPixelPlaces;
      barriers().full[stage.slot].wait(stage.phase);
#pragma unroll 1
      do {
        cute::warpgroup_arrive();
        multiply_over_pixels<T>(
            describe_boxes(left),
            describe_boxes<kPixelPlaces>(right, pitch, wgrad_.right.width.dilation), sums);
        cute::warpgroup_commit_batch();
        left += kSixteenRows, right += 2 * pitch * kPixelPlaces;
      } while ((rows -= 2) > 0);
      cute::warpgroup_wait<0>();
      arrive_as_warp(barriers().empty[stage.slot]);
      stage.advance(wgrad_.stages);
    }
    pin(sums);
    write(filter_row, sums);
  }

  __device__ __forceinline__ void write(int filter_row, const Sums& sums) const {
    const int rows = wgrad_.left_channels, columns = wgrad_.right.channels;
    const int first_column = blockIdx.x * kChannels + 2 * (threadIdx.x % 4);
#pragma unroll
    for (int i = 0; i < 2 * kFilter; ++i) {
      const int tap = filter_row * kFilter + i / 2, r = i % 2;
      const int row = blockIdx.y * kBoxSize + own_box_channel() + 8 * r;
      const int64_t matrix =
          blockIdx.z * kFilter * kFilter + (wgrad_.is_turned ? kFilter * kFilter - 1 - tap : tap);
      float* const to = params_.partials + (matrix * rows + row) * columns + first_column;
#pragma unroll
      for (int j = 0; j < kChannels / 8; ++j) {
        const int first = i / 2 * (kChannels / 2) + 4 * j + 2 * r;
        if (row < rows && first_column + 8 * j < columns) {
          *reinterpret_cast<float2*>(to + 8 * j) = {sums[first], sums[first + 1]};
        }
      }
    }
  }

  const HaloWgradParams& params_;
  const HaloWgrad& wgrad_;
  const uint32_t shared_;
};

}  // namespace fcb::wgmma
