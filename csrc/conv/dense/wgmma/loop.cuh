// The main loop of 16-bit dense convolutions on Hopper: persistent, with a role for each warp.
// conv/dense/tiles.cuh has its terms.
//
// With a tile_m of 2, each consumer warpgroup has one box of channels. With 1, the two share out
// the pixels instead. A step multiplies one tap of 64 input channels.
//
//   shared memory:  barriers | stages: weights, then tile_n boxes of input | buffers | masks
//
//   producer  --full-->  2 consumer warpgroups  --written-->  a store warp for each: stores a box,
//             <-empty--                         <---ready---  then refills it with the addend
//
// With Squares, a stage holds only weights. The input has a ring of halos behind the buffers, with
// barriers of its own, and all taps of 64 channels are consecutive steps on one halo. If all the
// weights fit, their ring goes round only once, and nothing waits between the taps.
//
// A pending input has a table of its channels' Affines behind the buffers.
//
// With split_k, the blocks of a cluster take turns at the steps of one box. The first gets the
// others' sums, behind its buffers, and adds them in a fixed order.
#pragma once

#include "conv/dense/prologue.cuh"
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

// One warpgroup's output boxes, in the order in which it writes them.
class BoxWalk {
 public:
  __device__ BoxWalk(const DenseConv& conv, int warpgroup) : conv_(conv), warpgroup_(warpgroup) {}

  __device__ bool next() {
    ++rest_.pixel_box, --rest_.pixel_boxes;
    for (; rest_.pixel_boxes <= 0; index_ += conv_.tiling.grid_n) {
      if (index_ >= conv_.tiling.tiles) return false;
      rest_ = share_of(conv_, {conv_.tiling, index_}, warpgroup_);
    }
    return true;
  }

  __device__ int pixel_box() const { return rest_.pixel_box; }

 private:
  const DenseConv& conv_;
  const int warpgroup_;
  int index_ = blockIdx.y;
  DenseTile rest_{};
};

template <class T, DenseMode kMode>
class Loop {
  static constexpr bool kIsDgrad = kMode == DenseMode::kDgrad;
  static constexpr bool kHasShortcut = kMode == DenseMode::kWithShortcut;

  // Where the producer, or a consumer, is in the rings.
  struct Feed {
    PipelineState stage, halo;
  };

 public:
  using Element = T;
  using Params = MappedParams;
  static constexpr int kThreads = 3 * 128, kBlocksPerSm = 1;

  struct Box {
    using Element = T;
    const Loop& loop;
    int slot, pixel_box, channel;
    bool is_output;  // Or else a shortcut's addend.

    __device__ char* data() const { return loop.buffer_at(loop.warpgroup_, slot); }
    __device__ uint32_t& mask() const {
      return loop.mask_at(loop.warpgroup_, slot)[threadIdx.x % 128];
    }

    __device__ void read(PanelWords& words) const { read_box<T>(data(), words); }
    __device__ void write_mask(uint32_t bits) const { mask() = bits; }
    __device__ __forceinline__ void write(const PanelWords& words) const {
      write_box(data(), words);
      if (is_output) arrive_as_warp(loop.barriers().written[loop.warpgroup_][slot]);
    }

    // An addend that may be subsampled.
    __device__ __forceinline__ void read_share(PanelWords& words) const {
      const Subsampling& subsampling = loop.params_.addend.subsampling;
      if (!subsampling.skips_pixels()) return read(words);
      // Each lane finds two of the pixels' rows, and hands them round.
      const int pixel = pixel_box * kBoxSize + threadIdx.x % 32;
      const Subsampling::Place places[] = {subsampling.place_of(pixel),
                                           subsampling.place_of(pixel + 32)};
      const int first_row = __reduce_min_sync(~0u, min(places[0].row, places[1].row));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto [own, is_seen] = places[i / 2];
        const int row =
            __shfl_sync(~0u, is_seen ? own - first_row : -1, i % 2 * 16 + own_box_pixel());
        read_transposed(row >= 0 ? own_vector(data(), row) : &loop.barriers().zeros, words + 4 * i);
      }
    }

    __device__ __forceinline__ uint32_t held_pixels() const {
      const Patches& patches = loop.params_.conv.terms[0].patches;
      if (!loop.has_squares()) return held_of_run(patches.pixels() - pixel_box * kBoxSize);
      const Squares& squares = loop.tiling_.squares;
      const Square square(squares, pixel_box);
      return held_of_square(squares.out_height - square.row,
                            patches.out_width.value - square.column);
    }
  };

  template <auto kKernel, class... Args>
  static void launch(const Stream& stream, const DenseParams& params, const Args&... args) {
    const DenseTiling& tiling = params.conv.tiling;
    const LaunchGrid grid(dim3(tiling.grid_m, tiling.grid_n, tiling.split_k), tiling.split_k);
    fcb::launch<kKernel>(stream, grid, kThreads, tiling.shared_bytes(), with_maps(params, kIsDgrad),
                         args...);
  }

  // The planner chooses this loop for sm_90a alone.
  template <class Start, class Finish, class End = NoEnd, class MakeAddend = std::nullptr_t>
  __device__ __forceinline__ static void run(const Params& params, Start start, Finish finish,
                                             End end = {}, MakeAddend make_addend = nullptr) {
#ifdef CUTE_ARCH_MMA_SM90A_ENABLED
    const Loop loop(params);
    if (loop.warpgroup_ == 2) {
      cutlass::arch::warpgroup_reg_dealloc<56>();
      const int warp = uniform(threadIdx.x / 32 % 4);
      if (warp < 3 && cute::elect_one_sync()) warp == 2 ? loop.producer() : loop.store_warp(warp);
    } else {
      cutlass::arch::warpgroup_reg_alloc<224>();
      if constexpr (kMode == DenseMode::kPendingFprop) loop.fill_affines();
      auto state = start(loop.channel());
      loop.consumer(state, finish, make_addend);
      if (loop.writes()) end(state, loop.channel(), loop.partial());
    }
#endif
  }

 private:
  // Run by the whole block.
  __device__ explicit Loop(const Params& params)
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
    if (threadIdx.x < Squares::kHalos) {
      barriers().halo_full[threadIdx.x].init(1);
      barriers().halo_empty[threadIdx.x].init(8);
    }
    if (threadIdx.x < 2 * DenseTiling::kMaxBuffers) {
      barriers().ready[threadIdx.x % 2][threadIdx.x / 2].init(1);
      barriers().written[threadIdx.x % 2][threadIdx.x / 2].init(4);
      cutlass::arch::fence_barrier_init();
    }
    if (threadIdx.x == 32) {
      cute::prefetch_tma_descriptor(&params.inputs[0]);
      cute::prefetch_tma_descriptor(&params.weights[0]);
      cute::prefetch_tma_descriptor(&params.output);
      if (params.addend.data) cute::prefetch_tma_descriptor(&params.addend_map);
      if (kIsDgrad) barriers().zeros = {};
    }
    if (threadIdx.x == 64) prefetch_weights();
    split_k() > 1 ? cute::cluster_sync() : __syncthreads();
    wait_for_previous_kernel();
    steps_ = split_k() > 1 ? ceil_div<int>(tiling_.steps - blockIdx.z, split_k()) : tiling_.steps;
    if constexpr (kIsDgrad) {
      const uint32_t* const is_wanted = params.conv.remainder.is_wanted;
      const Patches& last = params.conv.terms[params.conv.term_count - 1].patches;
      steps_ += uniform(load_or_zero(is_wanted, is_wanted != nullptr) ? last.steps() : 0);
    }
  }

  __device__ int channel() const { return first_channel(tiling_, warpgroup_); }

  // Its row in a table of tiling.partials() results for each channel.
  __device__ int partial() const {
    return tiling_.tile_m == 2 ? blockIdx.y : 2 * blockIdx.y + warpgroup_;
  }

  __device__ int split_k() const { return kMode == DenseMode::kFprop ? tiling_.split_k : 1; }
  __device__ bool writes() const { return split_k() == 1 || blockIdx.z == 0; }

  // Each block asks for its share, while the kernel before is still running.
  __device__ __forceinline__ void prefetch_weights() const {
    constexpr int64_t kMostVectors = (256 << 10) / kVectorBytes;
    const DenseConv& conv = params_.conv;
    const int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
#pragma unroll 1
    for (int term = 0; term < conv.term_count; ++term) {
      const Patches& patches = conv.terms[term].patches;
      const int64_t vectors = int64_t{conv.out_channels / 8} * (patches.taps() * patches.channels);
      const int64_t share =
          min(vectors >> (31 - __clz(gridDim.x * gridDim.y * gridDim.z)), kMostVectors);
      const int64_t own = min(share, vectors - block * share);
      if (own <= 0) continue;
      prefetch_bytes(static_cast<const uint4*>(conv.terms[term].weight) + block * share,
                     own * kVectorBytes);
    }
  }

  // Returns whether the block has the whole sums now.
  __device__ __forceinline__ bool add_splits(BoxValues& sums) const {
    float4* const own = reinterpret_cast<float4*>(halo_at(0)) + threadIdx.x % 128;
    if (blockIdx.z > 0) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        send_to_first_block(sums + 4 * i, own + ((blockIdx.z - 1) * 8 + i) * 128,
                            barriers().summed);
      }
      return false;
    }
    barriers().summed.wait(0);
#pragma unroll 1
    for (int other = 0; other < split_k() - 1; ++other) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float4 four = own[(other * 8 + i) * 128];
        sums[4 * i] += four.x, sums[4 * i + 1] += four.y;
        sums[4 * i + 2] += four.z, sums[4 * i + 3] += four.w;
      }
    }
    return true;
  }

  template <class State, class Finish, class MakeAddend>
  __device__ __forceinline__ void consumer(State& state, Finish finish,
                                           MakeAddend make_addend) const {
    Feed feed;
    PipelineState buffer;
    const int weights = channel() - first_channel(tiling_);
    // Tiles of all widths share the sums, and so the epilogue's code, which a launch fetches anew.
    float sums[32 * DenseTiling::kMaxTileN] = {};
    for (int index = blockIdx.y; index < tiling_.tiles; index += tiling_.grid_n) {
      const DenseTile tile(tiling_, index), own = share_of(params_.conv, tile, warpgroup_);
      if (own.pixel_boxes == 0) {
        skip(tile, feed);
        continue;
      }
      const int before = own.pixel_box - tile.pixel_box;
      const int pixels = has_squares() ? before * Squares::kSide * tiling_.squares.halo_width
                                       : (tiling_.tile_m + before) * kBoxSize;
      // A shortcut's product comes first, and leaves its boxes in the buffers.
      const PipelineState first_buffer = buffer;
#pragma unroll 1
      for (int product = 0; product < 1 + kHasShortcut; ++product) {
        const bool is_output = product == kHasShortcut;
        const int steps = kHasShortcut ? params_.conv.terms[product].patches.steps() : steps_;
        with_cleared(sums, own.pixel_boxes, [&](auto& used) {
          if (has_squares()) return multiply_squares(weights, pixels, feed, used);
          multiply_runs(tile, steps, weights, pixels, feed.stage, used);
        });
        auto& y = reinterpret_cast<BoxValues&>(sums);
        if (split_k() > 1 && !add_splits(y)) return;
        buffer = first_buffer;
#pragma unroll 1
        for (int pixel_box = 0;;) {
          barriers().ready[warpgroup_][buffer.slot].wait(buffer.phase);
          const Box box{*this, buffer.slot, own.pixel_box + pixel_box, channel(), is_output};
          if constexpr (kHasShortcut) {
            if (!is_output) make_addend(state, box, y);
          }
          if (is_output) finish(state, box, y);
          buffer.advance(tiling_.buffers);
          if (++pixel_box == own.pixel_boxes) break;
          bring_forward(sums, pixel_box);
        }
      }
    }
  }

  // Calls `use` with the sums of the first boxes, as an array of zeros.
  template <int kBoxes = DenseTiling::kMaxTileN, int kSize, class Use>
  __device__ __forceinline__ static void with_cleared(float (&sums)[kSize], int boxes, Use use) {
    if constexpr (kBoxes > 1) {
      if (boxes < kBoxes) return with_cleared<kBoxes - 1>(sums, boxes, use);
    }
    auto& used = reinterpret_cast<float (&)[32 * kBoxes]>(sums);
#pragma unroll
    for (int i = 0; i < 32 * kBoxes; ++i) used[i] = 0;
    pin(used);
    use(used);
  }

  struct Barriers {
    Barrier full[DenseTiling::kMaxStages], empty[DenseTiling::kMaxStages];
    Barrier ready[2][DenseTiling::kMaxBuffers], written[2][DenseTiling::kMaxBuffers];
    Barrier halo_full[Squares::kHalos], halo_empty[Squares::kHalos];
    Barrier summed;
    cute::uint128_t zeros;
  };
  static_assert(sizeof(Barriers) <= kBarrierBytes);

  __device__ Barriers& barriers() const { return *reinterpret_cast<Barriers*>(shared_at(shared_)); }
  __device__ char* stage_at(int slot) const {
    return shared_at(shared_) + kBarrierBytes + slot * tiling_.stage_bytes;
  }
  __device__ char* buffer_at(int warpgroup, int slot) const {
    return shared_at(buffers_) + (2 * slot + warpgroup) * kBoxBytes;
  }

  __device__ bool has_squares() const {
    return (kMode == DenseMode::kFprop || kIsDgrad) && tiling_.squares;
  }
  // With squares, once the ring of weights has gone round for good.
  __device__ bool holds_weights(const Feed& feed) const {
    return has_squares() && tiling_.keeps_weights && feed.stage.phase == 1;
  }

  __device__ uint32_t* mask_at(int warpgroup, int slot) const {
    return reinterpret_cast<uint32_t*>(buffer_at(0, tiling_.buffers) +
                                       (2 * slot + warpgroup) * tiling_.mask_bytes);
  }
  __device__ char* halo_at(int slot) const {
    return reinterpret_cast<char*>(mask_at(0, tiling_.buffers)) + slot * tiling_.squares.halo_bytes;
  }

  __device__ float4* affines() const { return reinterpret_cast<float4*>(halo_at(0)); }

  // Run by both consumer warpgroups.
  __device__ __forceinline__ void fill_affines() const {
    const int channels = params_.conv.terms[0].patches.channels;
#pragma unroll 1
    for (int channel = threadIdx.x; channel < tiling_.steps * kBoxSize; channel += 2 * 128) {
      const Affine affine = pending_affine(params_.pending, channel, channels, params_.conv.stack);
      affines()[channel] = {affine.mean, affine.gain, affine.shift};
    }
    cutlass::arch::NamedBarrier::sync(2 * 128, 2);
  }

  // Returns once the step's operands can be multiplied. Warpgroups that read the same pixels share
  // the work on a pending input.
  __device__ __forceinline__ void await_step(const DenseTile& tile, int step,
                                             const PipelineState& stage) const {
    if constexpr (kMode == DenseMode::kPendingFprop) {
      const BoxActivator<T> activator(params_.pending.activation, [&](int channel) {
        const float4 entry = affines()[step * kBoxSize + channel];
        return Affine{entry.x, entry.y, entry.z};
      });
      const int half = (tile.pixel_boxes + 1) / 2;
      barriers().full[stage.slot].wait(stage.phase);
#pragma unroll 1
      for (int i = warpgroup_ * half; i < (warpgroup_ ? tile.pixel_boxes : half); ++i) {
        char* const box = stage_at(stage.slot) + (tiling_.tile_m + i) * kBoxBytes;
        PanelWords words;
        read_box<T>(box, words);
        activator.apply(words);
        write_box(box, words);
      }
      cutlass::arch::NamedBarrier::sync(128 * tiling_.tile_m, tiling_.tile_m == 2 ? 0 : warpgroup_);
    } else {
      barriers().full[stage.slot].wait(stage.phase);
    }
  }

  // Into the place of the first box, so that the epilogue's code need not be repeated for each.
  template <int kBox = 1, int kSize>
  __device__ __forceinline__ static void bring_forward(float (&sums)[kSize], int pixel_box) {
    if constexpr (32 * (kBox + 1) < kSize) {
      if (pixel_box > kBox) return bring_forward<kBox + 1>(sums, pixel_box);
    }
#pragma unroll
    for (int i = 0; i < 32; ++i) sums[i] = copy_of(sums[32 * kBox + i]);
  }

  // A step's products, on the operands at those places in shared memory. A warp issues an
  // instruction only every few cycles, so the loops around this keep theirs few.
  template <int kSize>
  __device__ __forceinline__ void issue(uint32_t weights, uint32_t pixels, uint32_t pitch,
                                        float (&sums)[kSize]) const {
    const auto issue_all = [&](auto sixteens) {
      cute::warpgroup_arrive();
#pragma unroll
      for (int k = 0; k < sixteens; ++k) {
        multiply_over_channels<T, kIsDgrad>(
            describe_boxes(weights + k * (kIsDgrad ? kSixteenRows : kSixteenColumns)),
            describe_boxes(pixels + k * kSixteenColumns, pitch), sums);
      }
      cute::warpgroup_commit_batch();
    };
    tiling_.is_shallow ? issue_all(cute::_2{}) : issue_all(cute::_4{});
  }

  // `weights` and `pixels` are the operands' first rows in a stage.
  template <int kSize>
  __device__ __forceinline__ void multiply_runs(const DenseTile& tile, int steps, int weights,
                                                int pixels, PipelineState& stage,
                                                float (&sums)[kSize]) const {
    const uint32_t first_weights = uniform(place_of(stage_at(0)) + weights * kRowPlaces);
    const uint32_t first_pixels = uniform(place_of(stage_at(0)) + pixels * kRowPlaces);
    int previous = 0, step = 0;
#pragma unroll 1
    do {
      const uint32_t offset = stage.slot * stage_places();
      await_step(tile, step, stage);
      issue(first_weights + offset, first_pixels + offset, 8, sums);
      cute::warpgroup_wait<1>();
      arrive_as_warp(barriers().empty[previous], step > 0);
      previous = stage.slot;
      stage.advance(tiling_.stages);
    } while (++step < steps);
    cute::warpgroup_wait<0>();
    pin(sums);
    arrive_as_warp(barriers().empty[previous]);
  }

  // Here `pixels` is a row of the halo.
  template <int kSize>
  __device__ __forceinline__ void multiply_squares(int weights, int pixels, Feed& feed,
                                                   float (&sums)[kSize]) const {
    static_assert(Squares::kHalos == 2);
    const Squares& squares = tiling_.squares;
    const Patches& patches = params_.conv.terms[0].patches;
    const uint32_t first_weights = uniform(place_of(stage_at(0)) + weights * kRowPlaces);
    PipelineState &stage = feed.stage, &halo = feed.halo;
    const auto walk = [&](auto is_held) {
      int previous = 0, step = 0;
#pragma unroll 1
      do {
        uint32_t input = uniform(place_of(halo_at(halo.slot)) + pixels * kRowPlaces);
        const int first_step = step, end = step + patches.taps();
        int column = 0;
        barriers().halo_full[halo.slot].wait(halo.phase);
#pragma unroll 1
        do {
          if (!is_held) barriers().full[stage.slot].wait(stage.phase);
          issue(first_weights + (is_held ? step : stage.slot) * stage_places(), input,
                squares.halo_width, sums);
          if (!is_held || step == first_step) {
            cute::warpgroup_wait<1>();
            arrive_as_warp(barriers().halo_empty[halo.slot ^ 1], step == first_step && step > 0);
          }
          if (!is_held) {
            arrive_as_warp(barriers().empty[previous], step > 0);
            previous = stage.slot;
            stage.advance(tiling_.stages);
          }
          column = column + 1 == patches.width.kernel ? 0 : column + 1;
          input += (column ? patches.width.dilation : squares.to_next_row) * kRowPlaces;
        } while (++step < end);
        halo.advance(Squares::kHalos);
      } while (step < tiling_.steps);
      cute::warpgroup_wait<0>();
      pin(sums);
      arrive_as_warp(barriers().halo_empty[halo.slot ^ 1]);
      if (!is_held) arrive_as_warp(barriers().empty[previous]);
    };
    holds_weights(feed) ? walk(std::true_type{}) : walk(std::false_type{});
  }

  __device__ uint32_t stage_places() const { return uint32_t(tiling_.stage_bytes) / kVectorBytes; }

  __device__ __forceinline__ void skip(const DenseTile& tile, Feed& feed) const {
    const int taps = params_.conv.terms[0].patches.taps();
    const bool is_held = holds_weights(feed);
#pragma unroll 1
    for (int step = 0, tap = 0; step < steps_; ++step) {
      if (!is_held) {
        await_step(tile, step, feed.stage);
        arrive_as_warp(barriers().empty[feed.stage.slot]);
        feed.stage.advance(tiling_.stages);
      }
      if (!has_squares() || ++tap < taps) continue;
      barriers().halo_full[feed.halo.slot].wait(feed.halo.phase);
      arrive_as_warp(barriers().halo_empty[feed.halo.slot]);
      tap = 0, feed.halo.advance(Squares::kHalos);
    }
  }

  // One thread.
  __device__ __forceinline__ void producer() const {
    Feed feed;
    const int terms = params_.conv.term_count;
    const bool adds_remainder = steps_ > tiling_.steps;
    bool needs_weights = true;
    for (int index = blockIdx.y; index < tiling_.tiles; index += tiling_.grid_n) {
      if (has_squares()) load_squares({tiling_, index}, needs_weights, feed);
#pragma unroll 1
      for (int term = 0; term < (has_squares() ? 0 : terms + adds_remainder); ++term) {
        const CUtensorMap& weights = term < terms ? params_.weights[term] : params_.remainder;
        load_term({tiling_, index}, min(term, terms - 1), weights, needs_weights, feed.stage);
      }
      // The remainder's steps shift the weights from stage to stage.
      if (tiling_.keeps_weights && !adds_remainder && feed.stage.phase == 1) needs_weights = false;
    }
  }

  __device__ __forceinline__ void load_squares(const DenseTile& tile, bool needs_weights,
                                               Feed& feed) const {
    const Patches& patches = params_.conv.terms[0].patches;
    const Squares& squares = tiling_.squares;
    auto& [stage, halo] = feed;
    Square corner(squares, tile.pixel_box);
    corner.row -= patches.height.padding, corner.column -= patches.width.padding;
#pragma unroll 1
    for (int channel = 0; channel < patches.channels; channel += kBoxSize) {
      Barrier& arrived = barriers().halo_full[halo.slot];
      barriers().halo_empty[halo.slot].wait(halo.phase ^ 1);
      arrived.arrive_and_expect_tx(squares.halo_width * squares.halo_height *
                                   (kBoxBytes / kBoxSize));
      load_box(params_.inputs[0], corner, channel, halo_at(halo.slot), arrived);
      halo.advance(Squares::kHalos);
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
    int down = 0, right = 0, step = 0;
#pragma unroll 1
    for (int tap = 0; tap < patches.taps(); ++tap) {
#pragma unroll 1
      for (int channel = 0; channel < patches.channels; channel += kBoxSize) {
        if (split_k() > 1 && (step++ & (split_k() - 1)) != blockIdx.z) continue;
        Barrier& full = barriers().full[stage.slot];
        char* box = stage_at(stage.slot);
        barriers().empty[stage.slot].wait(stage.phase ^ 1);
        full.arrive_and_expect_tx((needs_weights * tiling_.tile_m + tile.pixel_boxes) * kBoxBytes);
#pragma unroll
        for (int i = 0; i < DenseTiling::kMaxTileN; ++i) {
          if (i >= tile.pixel_boxes) break;
          load_box(params_.inputs[term], patches, corners[i], down, right, channel,
                   box + (tiling_.tile_m + i) * kBoxBytes, full);
        }
        if (needs_weights) load_weights(weights, patches, tap, channel, box, full);
        stage.advance(tiling_.stages);
      }
      right += patches.width.dilation;
      if (right == patches.width.kernel * patches.width.dilation) {
        right = 0, down += patches.height.dilation;
      }
    }
  }

  __device__ __forceinline__ void load_weights(const CUtensorMap& map, const Patches& patches,
                                               int tap, int channel, char* box,
                                               Barrier& full) const {
    using Load = cute::SM90_TMA_LOAD_3D;
    const int first = first_channel(tiling_);
    if constexpr (kIsDgrad) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (i >= tiling_.tile_m) break;
        Load::copy(&map, word_of(full), kEvictNormal, box + i * kBoxBytes, first + i * kBoxSize,
                   patches.taps() - 1 - tap, channel);
      }
    } else {
      Load::copy(&map, word_of(full), kEvictNormal, box, channel, tap, first);
    }
  }

  // Asks for the addend and the mask of an output box.
  __device__ __forceinline__ void refill(int warpgroup, int slot, int pixel_box) const {
    const auto& [data, gap, subsampling, mask] = params_.addend;
    const int channel = first_channel(tiling_, warpgroup);
    char* const box = buffer_at(warpgroup, slot);
    Barrier& ready = barriers().ready[warpgroup][slot];
    const int mask_bytes = kIsDgrad && mask ? kBoxMaskBytes : 0;
    if (!data && !mask_bytes) return ready.arrive();
    ready.arrive_and_expect_tx((data ? kBoxBytes : 0) + mask_bytes);
    if (data && has_squares()) {
      load_box(params_.addend_map, Square(tiling_.squares, pixel_box), channel, box, ready);
    } else if (data) {
      const int pixel = pixel_box * kBoxSize;
      const bool skips = kIsDgrad && subsampling.skips_pixels();
      load_box(params_.addend_map, skips ? subsampling.first_row(pixel) : pixel, channel, box,
               ready);
    }
    if (!mask_bytes) return;
    const int64_t index = mask_index(pixel_box, channel, params_.conv.out_channels);
    cute::SM90_BULK_COPY_G2S::copy(static_cast<const uint32_t*>(mask) + index, word_of(ready),
                                   mask_at(warpgroup, slot), mask_bytes);
  }

  // One thread for each consumer warpgroup.
  __device__ __forceinline__ void store_warp(int warpgroup) const {
    if (!writes()) return;
    BoxWalk ahead(params_.conv, warpgroup), behind(params_.conv, warpgroup);
    const int channel = first_channel(tiling_, warpgroup);
    const auto offer = [&](int slot) {
      if (ahead.next()) refill(warpgroup, slot, ahead.pixel_box());
    };
#pragma unroll 1
    for (int slot = 0; slot < tiling_.buffers; ++slot) offer(slot);
    for (PipelineState buffer; behind.next(); buffer.advance(tiling_.buffers)) {
      barriers().written[warpgroup][buffer.slot].wait(buffer.phase);
      const char* const box = buffer_at(warpgroup, buffer.slot);
      if (has_squares()) {
        store_box(params_.output, Square(tiling_.squares, behind.pixel_box()), channel, box);
      } else {
        store_box(params_.output, behind.pixel_box() * kBoxSize, channel, box);
      }
      if (!kIsDgrad && params_.mask) {
        const int64_t index = mask_index(behind.pixel_box(), channel, params_.conv.out_channels);
        store_bytes(mask_at(warpgroup, buffer.slot), params_.mask + index, kBoxMaskBytes);
      }
      wait_for_stores();
      offer(buffer.slot);
    }
  }

  const Params& params_;
  const DenseTiling& tiling_;
  const int warpgroup_;
  const uint32_t shared_, buffers_;  // Addresses in shared memory.
  int steps_;                        // Of a tile's product, with the remainder's if that is wanted.
};

}  // namespace fcb::wgmma
