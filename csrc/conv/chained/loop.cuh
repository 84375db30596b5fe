// The main loop of two 1x1 layers in a row, on wgmma. conv/chained/block.cuh feeds it.
//
// Each of two warpgroups has 64 pixels of a tile. They are the products' rows, so the leader's
// results are already in the registers in which the layer's product wants its left operand:
//
//   for each two boxes of the leader's channels:  multiply its input by their filters
//     for each of the two:  finish the box, write it, and multiply it into the layer's sums
//   for each box of the layer's channels:  finish it and write it
//
// Lane 4 g + t of warp w holds pixels 16 w + g and 16 w + g + 8. Value 4 j + 2 r + i of a box is
// channel 8 j + 2 t + i of its pixel r. That is a dense box, transposed.
#pragma once

#include "conv/chained/block.cuh"
#include "conv/dense/epilogue.cuh"

namespace fcb::chained {

// Applies BatchNorm and the scale to a box, as BoxNormalizer does to a dense one.
struct Normalizer {
  const float4* pairs;

  __device__ __forceinline__ void apply(BoxValues& y) const {
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const float4 pair = pairs[4 * j];
#pragma unroll
      for (int i = 4 * j; i < 4 * j + 4; i += 2)
        y[i] = fmaf(y[i], pair.x, pair.y), y[i + 1] = fmaf(y[i + 1], pair.z, pair.w);
    }
  }
};

// A buffer. It starts with the residual's box, if there is one.
template <class T>
struct Box {
  using Element = T;
  char* data;
  int pixel, channel;  // The first.
  PanelWords words;    // As they were written.

  __device__ __forceinline__ void read(PanelWords& to) const {
#pragma unroll
    for (int i = 0; i < 16; i += 4) load_matrices<false>(own_vector(i), to + i);
  }

  __device__ __forceinline__ void write(const PanelWords& from) {
#pragma unroll
    for (int i = 0; i < 16; ++i) words[i] = from[i];
#pragma unroll
    for (int i = 0; i < 16; i += 4)
      cute::SM90_U32x4_STSM_N::copy(from[i], from[i + 1], from[i + 2], from[i + 3], *own_vector(i));
  }

  __device__ void write_mask(uint32_t) const {}

  // Run by the whole warpgroup, after `write`: the words that a dense kernel's thread would have.
  __device__ __forceinline__ void read_as_dense(PanelWords& to) const {
    sync_warpgroup(threadIdx.x / 128);
    read_box<T>(data, to);
  }

 private:
  __device__ cute::uint128_t* own_vector(int word) const {
    const uint32_t thread = fresh_thread_index(), row = thread / 32 % 4 * 16 + thread % 16;
    return reinterpret_cast<cute::uint128_t*>(data) + row * 8 +
           ((thread / 16 % 2 ^ row % 8) ^ word / 2);
  }
};

template <class T, int kOutBoxes>
class Loop : public Block {
 public:
  using Element = T;

  // `finish(normalizer, box, y)` writes a box of the layer. Unless the layer `normalizes`, it must
  // not use the normalizer. The planner chooses this loop for sm_90a alone.
  template <class Finish>
  __device__ __forceinline__ static void run(const Params& params, bool normalizes, Finish finish) {
#ifdef CUTE_ARCH_MMA_SM90A_ENABLED
    Loop loop(params);
    if (loop.warpgroup_ == 2) {
      cutlass::arch::warpgroup_reg_dealloc<40>();
      const int warp = uniform(threadIdx.x / 32 % 4);
      if (!cute::elect_one_sync()) return;
      warp < 2 ? loop.move_boxes(warp) : warp == 2 ? loop.load_weights() : loop.load_inputs();
    } else {
      cutlass::arch::warpgroup_reg_alloc<232>();
      loop.fill_table(normalizes);
#pragma unroll 1
      for (int tile = blockIdx.x; tile < params.tiling.tiles; tile += gridDim.x)
        loop.compute(loop.first_pixel(tile, loop.warpgroup_), finish);
    }
#endif
  }

 private:
  static constexpr int kStageSums = kOutBoxes == 1 ? 32 : 64;
  using Sums = float[32 * kOutBoxes];
  using TwoBoxes = float[2 * 32];

  __device__ explicit Loop(const Params& params)
      : Block(params), warpgroup_(uniform(threadIdx.x / 128)) {}

  __device__ __forceinline__ void fill_table(bool has_layer) const {
    const int middle = tiling_.middle_boxes * kBoxSize;
#pragma unroll 1
    for (int i = threadIdx.x; i < middle + has_layer * tiling_.out_boxes * kBoxSize; i += 256) {
      const PointwiseLayer& of = i < middle ? params_.leader : params_.layer;
      table()[i] = gain_and_shift(of.norm, min(i < middle ? i : i - middle, of.out_channels - 1));
    }
    sync_threads(3, 256);
  }

  __device__ Normalizer normalizer(int box) const {
    return {reinterpret_cast<const float4*>(table() + box * kBoxSize) + fresh_thread_index() % 4};
  }

  template <class Finish>
  __device__ __forceinline__ void compute(int pixel, Finish finish) {
    Sums sums = {};
    barriers().input.full[0].wait(input_phase_);
    input_phase_ ^= 1;
#pragma unroll 1
    for (int middle = 0; middle < tiling_.middle_boxes; middle += 2) {
      TwoBoxes y = {};
      multiply_input(y);
      wgmma::arrive_as_warp(barriers().input.done[0], middle + 2 >= tiling_.middle_boxes);
      lead(pixel, middle, reinterpret_cast<BoxValues&>(y[0]), sums);
      if (middle + 1 < tiling_.middle_boxes)
        lead(pixel, middle + 1, reinterpret_cast<BoxValues&>(y[32]), sums);
    }
#pragma unroll 1
    for (int index = 0; index < tiling_.out_boxes; ++index) {
      Box<T> box = next_box(pixel, index);
      finish(normalizer(tiling_.middle_boxes + index), box, reinterpret_cast<BoxValues&>(sums));
      hand_over();
      if constexpr (kOutBoxes > 1) bring_forward(sums, index + 1);
    }
  }

  __device__ __forceinline__ void multiply_input(TwoBoxes& y) {
    uint64_t left = wgmma::describe_boxes(wgmma::place_of(input() + warpgroup_ * kBoxBytes));
    int last_slot = 0;
    wgmma::pin(y);
#pragma unroll 1
    for (int box = 0; box < tiling_.in_boxes; ++box, left += 2 * kBoxBytes / kVectorBytes) {
      const uint64_t right = wait_for_stage();
      cute::warpgroup_arrive();
#pragma unroll
      for (int k = 0; k < 4 * wgmma::kSixteenColumns; k += wgmma::kSixteenColumns)
        wgmma::multiply_over_channels<T, false>(left + k, right + k, y);
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      wgmma::arrive_as_warp(barriers().stages.done[last_slot], box > 0);
      last_slot = stage_.slot, stage_.advance(tiling_.stages);
    }
    cute::warpgroup_wait<0>();
    wgmma::pin(y);
    wgmma::arrive_as_warp(barriers().stages.done[last_slot]);
  }

  __device__ __forceinline__ void lead(int pixel, int index, BoxValues& y, Sums& sums) {
    const PointwiseLayer& leader = params_.leader;
    Box<T> box = next_box(pixel, index);
    finish_box</*kSurelyClamps=*/true>(leader.norm, leader.residual, leader.adds_last, false,
                                       normalizer(index), box, y);
    // An infinite input leaves NaN in the channels past the last, which must not meet the weights.
    if (const int channels = leader.out_channels - box.channel; channels < kBoxSize) {
#pragma unroll
      for (int i = 2; i < 16; ++i) box.words[i] = i / 2 * 8 < channels ? box.words[i] : 0;
    }
    multiply_into(box.words, sums, [&] {
      if (params_.mask && pixel < leader.patches.pixels()) {
        PanelWords words;
        box.read_as_dense(words);
        params_.mask[mask_index(pixel / kBoxSize, box.channel, leader.out_channels) +
                     fresh_thread_index() % 128] = passing_bits<T>(leader.norm.activation, words);
      }
      hand_over();
    });
  }

  template <class Work>
  __device__ __forceinline__ void multiply_into(PanelWords& left, Sums& sums, Work meanwhile) {
    constexpr int kStages = 32 * kOutBoxes / kStageSums;
    int slots[kStages];
    wgmma::pin(left), wgmma::pin(sums);
#pragma unroll
    for (int i = 0; i < kStages; ++i) {
      const uint64_t right = wait_for_stage();
      auto& own = reinterpret_cast<float (&)[kStageSums]>(sums[i * kStageSums]);
      cute::warpgroup_arrive();
#pragma unroll
      for (int k = 0; k < 4; ++k)
        wgmma::multiply_over_channels<T>(left + 4 * k, right + k * wgmma::kSixteenColumns, own);
      cute::warpgroup_commit_batch();
      slots[i] = stage_.slot, stage_.advance(tiling_.stages);
    }
    meanwhile();
    cute::warpgroup_wait<0>();
    wgmma::pin(left), wgmma::pin(sums);
#pragma unroll
    for (const int slot : slots) wgmma::arrive_as_warp(barriers().stages.done[slot]);
  }

  __device__ __forceinline__ uint64_t wait_for_stage() const {
    barriers().stages.full[stage_.slot].wait(stage_.phase);
    return wgmma::describe_boxes(wgmma::place_of(stage_at(stage_.slot)));
  }

  __device__ __forceinline__ Box<T> next_box(int pixel, int index) const {
    barriers().buffers[warpgroup_].full[buffer_.slot].wait(buffer_.phase);
    return {buffer_at(warpgroup_, buffer_.slot), pixel, index * kBoxSize};
  }

  __device__ __forceinline__ void hand_over() {
    fence_async_proxy();
    wgmma::arrive_as_warp(barriers().buffers[warpgroup_].done[buffer_.slot]);
    buffer_.advance(Tiling::kBuffers);
  }

  const int warpgroup_;
  uint32_t input_phase_ = 0;
  PipelineState stage_, buffer_;
};

// Calls `function` with a null pointer to the loop.
template <class Function>
void with_loop(const ChainedConv& conv, Function function) {
  with_16_bit_type(conv.dtype, [&](auto element) {
    using T = decltype(element);
    if (conv.tiling.product_boxes() == 1) return function(static_cast<Loop<T, 1>*>(nullptr));
    if (conv.tiling.product_boxes() == 2) return function(static_cast<Loop<T, 2>*>(nullptr));
    function(static_cast<Loop<T, 4>*>(nullptr));
  });
}

template <auto kKernel, class... Args>
void launch(const Stream& stream, const ChainedConv& conv, const Args&... args) {
  fcb::launch<kKernel>(stream, conv.tiling.blocks, Block::kThreads, conv.tiling.shared_bytes(),
                       Params(conv), args...);
}

}  // namespace fcb::chained
