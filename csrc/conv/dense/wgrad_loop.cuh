// The main loop of the dense wgrad on Hopper: left^T right, summed over the pixels. That is
// grad_y^T X for a 1x1 convolution, and X^T X and g^T X on the Gram route.
//
// A step is 64 pixels. A consumer warpgroup takes its left box into registers, where it masks it,
// activates it or takes a pivot off, and multiplies it by the right boxes and by a column of ones.
// The producer stores a masked box before it uses the stage again.
//
//   shared memory:  barriers | ones | stages: right boxes, left boxes, mask words
#pragma once

#include "conv/dense/boxes.cuh"
#include "conv/dense/gradients.h"
#include "conv/dense/prologue.cuh"
#include "conv/dense/sampling.cuh"

namespace fcb::dense_wgrad {

// The widest tile needs the registers of the producer's warpgroup, which must then be whole.
constexpr __host__ __device__ int producer_threads(int tile_n) { return tile_n == 4 ? 128 : 32; }

struct Params {
  CUtensorMap left, right, masked;
  DenseWgrad wgrad;
  const void *input, *weight;  // The covariance samples these.
  int32_t out_channels;
  const char* mask;
  bool stores_masked;
  Normalization pending;  // Of the left operand.
  float* partials;
};

struct Barriers {
  Barrier full[DenseWgrad::kMaxStages], done[DenseWgrad::kMaxStages];
};

// Where a block's things are, in the result and in shared memory.
struct Tile {
  const DenseWgrad& wgrad;
  int first_box_m, tile_m;  // The last tile may have fewer.
  int right_channel;

  __device__ explicit Tile(const DenseWgrad& wgrad)
      : wgrad(wgrad),
        first_box_m(blockIdx.y * wgrad.tile_m),
        tile_m(min(wgrad.tile_m, wgrad.left.channel_boxes() - first_box_m)),
        right_channel(blockIdx.x * wgrad.tile_n * kBoxSize) {}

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

  __device__ int steps() const {
    return ceil_div<int>(wgrad.left.pixel_boxes() - blockIdx.z, wgrad.split_k);
  }
  // Backwards: the tensor's end is what its writer left in the L2 cache, and the convolution that
  // follows starts at the front.
  __device__ int pixel_box(int step) const {
    return wgrad.left.pixel_boxes() - 1 - (blockIdx.z + step * wgrad.split_k);
  }
};

// One thread.
__device__ __forceinline__ void producer(const Params& params, const Tile& tile) {
  const DenseWgrad& wgrad = params.wgrad;
  const bool stores = params.stores_masked && blockIdx.x == 0;
  const int steps = tile.steps(), left_boxes = wgrad.shares_boxes ? 0 : tile.tile_m;
  const int mask_bytes = params.mask ? tile.tile_m * kBoxMaskBytes : 0;
  PipelineState stage;
  for (int step = 0; step < steps + wgrad.stages; ++step, stage.advance(wgrad.stages)) {
    tile.barriers().done[stage.slot].wait(stage.phase ^ 1);
    if (stores && step >= wgrad.stages) {
      for (int i = 0; i < tile.tile_m; ++i) {
        store_box(params.masked, tile.pixel_box(step - wgrad.stages) * kBoxSize,
                  (tile.first_box_m + i) * kBoxSize, tile.left(stage.slot, i));
      }
    }
    if (step >= steps) continue;

    Barrier& full = tile.barriers().full[stage.slot];
    const int pixel_box = tile.pixel_box(step);
    full.arrive_and_expect_tx((wgrad.tile_n + left_boxes) * kBoxBytes + mask_bytes);
    const Corner right(wgrad.right, pixel_box * kBoxSize), left(wgrad.left, pixel_box * kBoxSize);
    for (int i = 0; i < wgrad.tile_n; ++i) {
      load_box(params.right, wgrad.right, right, 0, 0, tile.right_channel + i * kBoxSize,
               tile.right(stage.slot) + i * kBoxBytes, full);
    }
    if (params.mask) {
      const int64_t box = int64_t{pixel_box} * wgrad.left.channel_boxes() + tile.first_box_m;
      cute::SM90_BULK_COPY_G2S::copy(params.mask + box * kBoxMaskBytes, word_of(full),
                                     tile.mask(stage.slot), mask_bytes);
    }
    wait_for_stores();
    for (int i = 0; i < left_boxes; ++i) {
      load_box(params.left, wgrad.left, left, 0, 0, (tile.first_box_m + i) * kBoxSize,
               tile.left(stage.slot, i), full);
    }
  }
  wait_for_stores();
}

// Turns a thread's two channels into (value - pivot) * factor, exactly. Every block chooses alike.
template <class T>
struct Centering {
  float pivots[2] = {}, factors[2] = {1, 1};

  // A channel whose mean is many deviations would lose its variance among the squares. If its
  // sample is that concentrated, the sample's mean is the pivot: 16 bits then hold the differences.
  __device__ __forceinline__ void choose(const Params& params, int first_channel) {
    const Patches& patches = params.wgrad.left;
    const auto entry = [&](const void* matrix, int64_t row, int r) -> float {
      const int channel = min(first_channel + 8 * r, patches.channels - 1);
      return static_cast<const T*>(matrix)[row * patches.channels + channel];
    };
    const auto of_input = [&](int r) {
      return Sample(patches.pixels(), [&](int place) {
        const Corner at(patches, place);
        int64_t pixel = at.sample;
        if (!patches.is_matrix) {
          pixel = (pixel * patches.height.size + at.row) * patches.width.size + at.column;
        }
        return entry(params.input, pixel, r);
      });
    };
    const auto of_weight = [&](int r) {
      return Sample(params.out_channels, [&](int row) { return entry(params.weight, row, r); });
    };
    Sample inputs[] = {of_input(0), of_input(1)}, weights[] = {of_weight(0), of_weight(1)};
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      inputs[r].merge_lanes();
      const float mean = static_cast<T>(inputs[r].sum / Sample::kSize);
      pivots[r] = inputs[r].most - inputs[r].least < fabsf(mean) ? mean : 0;
      if constexpr (std::is_same_v<T, __half>) {
        factors[r] = pivots[r] == 0 ? 1 : 0.5f;  // Or a difference could overflow.
      } else {
        weights[r].merge_lanes();
        factors[r] = choose_factor(inputs[r].peak(), weights[r].peak());
      }
    }
  }

  __device__ __forceinline__ void apply(BoxWords& words) const {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int r = i % 2;
      words[i] = bit_cast<uint32_t>(__hfma2(bit_cast<PairOf<T>>(words[i]), twice<T>(factors[r]),
                                            twice<T>(-factors[r] * pivots[r])));
    }
  }
};

template <class T, int kTileN, bool kPending>
__device__ __forceinline__ void consumer(const Params& params, const Tile& tile, int warpgroup) {
  const DenseWgrad& wgrad = params.wgrad;
  const int first_channel = (tile.first_box_m + warpgroup) * kBoxSize;
  const int channel = first_channel + own_box_channel();
  Centering<T> centering;
  if (!kPending && wgrad.is_covariance) centering.choose(params, channel);
  const auto activator = [&] {
    if constexpr (kPending)
      return BoxActivator<T>(params.pending, wgrad.left.channels, first_channel);
    else
      return nullptr;
  }();

  float sums[32 * kTileN] = {}, totals[4] = {};
  const int steps = tile.steps();
  PipelineState stage;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, stage.advance(wgrad.stages)) {
    char* const box = tile.left(stage.slot, warpgroup);
    BoxWords words;
    tile.barriers().full[stage.slot].wait(stage.phase);
    read_box(box, words);
    if constexpr (kPending) {
      activator.apply(words);
      const int pixels = wgrad.left.pixels() - tile.pixel_box(step) * kBoxSize;
      if (pixels < kBoxSize) apply_mask(mask_of_pixels(pixels), words);
    } else if (wgrad.is_covariance) {
      centering.apply(words);
    } else if (params.mask) {
      apply_mask(reinterpret_cast<const uint32_t*>(tile.mask(stage.slot))[threadIdx.x], words);
      if (params.stores_masked && blockIdx.x == 0) write_box(box, words);
    }
    const uint64_t right = describe_boxes(shared_address(tile.right(stage.slot)));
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

  const int lane = threadIdx.x % 4;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    if (channel + 8 * r >= wgrad.left.channels) break;
    const int64_t row = int64_t{blockIdx.z} * wgrad.left.channels + channel + 8 * r;
    float* const columns = params.partials + row * wgrad.pitch() + 2 * lane;
#pragma unroll
    for (int j = 0; j < 8 * kTileN; ++j) {
      if (tile.right_channel + 8 * j >= wgrad.right.channels) break;
      *reinterpret_cast<float2*>(columns + tile.right_channel + 8 * j) = {sums[4 * j + 2 * r],
                                                                          sums[4 * j + 2 * r + 1]};
    }
    if (blockIdx.x > 0) continue;
    // The first split brings the pivot and the unit. It has the last pixel box, whose rows of zeros
    // lost the pivot too.
    const float factor = centering.factors[r];
    const float pivot = blockIdx.z == 0 ? centering.pivots[r] : 0;
    const float unit = blockIdx.z == 0 ? quick_reciprocal(factor) : 0;
    const int padding = wgrad.left.pixel_boxes() * kBoxSize - wgrad.left.pixels();
    *reinterpret_cast<float2*>(columns + wgrad.right.channels) =
        lane == 0 ? float2{fmaf(padding, factor * pivot, totals[2 * r]), pivot}
                  : float2{lane == 1 ? unit : 0, 0};
  }
}

}  // namespace fcb::dense_wgrad
