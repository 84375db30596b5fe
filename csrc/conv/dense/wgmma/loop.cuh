// The main loop of dense convolutions on Hopper: persistent, with a role for each warp. This is
// the consumers' part. conv/dense/wgmma/block.cuh has the picture.
#pragma once

#include "conv/dense/wgmma/feeder.cuh"
#include "conv/dense/wgmma/pending.cuh"

namespace fcb::wgmma {

template <class T, DenseMode kMode, bool kSquares = false>
class Loop : Block<T, kMode, kSquares> {
  using Base = Block<T, kMode, kSquares>;
  using Base::barriers, Base::buffer_at, Base::factor_at, Base::mask_at, Base::side_at,
      Base::stage_at;
  using Base::kHasFactor, Base::kHasPhases, Base::kHasShortcut, Base::kTransposes;
  using Base::phases, Base::split_k, Base::writes, Base::params_, Base::steps_, Base::tiling_,
      Base::warpgroup_;
  using typename Base::Feed;
  using Arrivals = wgmma::Arrivals<T, kMode, kSquares>;
  static constexpr int kMaxOwnBoxes =
      kHasFactor ? DenseTiling::kMaxOwnBoxesWithFactor : DenseTiling::kMaxTileN;

 public:
  using Element = T;
  using Params = typename Base::Params;
  static constexpr int kThreads = Base::kThreads, kBlocksPerSm = 1;

  struct Box {
    using Element = T;
    const Loop& loop;
    int slot, pixel_box, channel;
    bool is_output;   // Or else a shortcut's addend.
    uint32_t factor;  // The place of its rows.
    int phase;
    PipelineState side;
    bool is_whole;

    __device__ char* data() const { return loop.buffer_at(loop.warpgroup_, slot); }
    __device__ uint32_t& mask() const {
      return loop.mask_at(loop.warpgroup_, slot)[threadIdx.x % 128];
    }

    __device__ __forceinline__ void read(BoxWords<T>& words) const {
      if constexpr (kIsFloat32<T>) {
#pragma unroll
        for (int i = 0; i < 32; ++i) words[i] = *own_value(data(), i);
      } else {
        read_box<T>(data(), words);
      }
    }
    __device__ void write_mask(uint32_t bits) const { mask() = bits; }
    __device__ __forceinline__ void write(const BoxWords<T>& words) const {
      write_box(data(), words);
      if (is_output) arrive_as_warp(loop.barriers().written[loop.warpgroup_][slot]);
    }

    // An addend that may be subsampled.
    __device__ __forceinline__ void read_share(BoxWords<T>& words) const {
      const Subsampling& subsampling = loop.params_.addend.subsampling;
      if (kHasPhases && !Phases::is_seen(phase, subsampling)) {
#pragma unroll
        for (uint32_t& word : words) word = 0;
        return;
      }
      if (kHasPhases || !subsampling.skips_pixels()) return read(words);
      // Each lane finds two of the pixels' rows, and hands them round.
      const int pixel = pixel_box * kBoxSize + threadIdx.x % 32;
      const Subsampling::Place places[] = {subsampling.place_of(pixel),
                                           subsampling.place_of(pixel + 32)};
      const int first_row = __reduce_min_sync(~0u, min(places[0].row, places[1].row));
      const auto row_of = [&](int half, int lane) {
        return __shfl_sync(~0u, places[half].is_seen ? places[half].row - first_row : -1, lane);
      };
      if constexpr (kIsFloat32<T>) {
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          const int row = row_of(i / 8, i / 2 % 4 * 8 + threadIdx.x % 4 * 2 + i % 2);
#pragma unroll
          for (int r = 0; r < 2; ++r)
            words[i / 2 * 4 + 2 * r + i % 2] =
                row >= 0 ? *own_channel(data() + row * kRowBytes, row % 8u, r) : 0;
        }
        __syncwarp();  // The other lanes will overwrite those rows.
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int row = row_of(i / 2, i % 2 * 16 + own_box_pixel());
          load_matrices<true>(row >= 0 ? own_vector(data(), row) : &loop.barriers().zeros,
                              words + 4 * i);
        }
      }
    }

    template <bool kAddsUp, int kSize, class Meanwhile>
    __device__ __forceinline__ void multiply_by_factor(PanelWords& left, float (&sums)[kSize],
                                                       float (&totals)[4],
                                                       Meanwhile meanwhile) const {
      if (loop.params_.factor.is_pending) loop.barriers().activated[side.slot].wait(side.phase);
      pin(left), pin(sums), pin(totals);
      cute::warpgroup_arrive();
#pragma unroll
      for (int k = 0; k < 4; ++k)
        multiply_over_pixels<T>(left + 4 * k, describe_boxes(factor + k * kSixteenRows), sums);
#pragma unroll
      for (int k = 0; k < 4 * kAddsUp; ++k)
        add_up_pixels<T>(left + 4 * k, loop.barriers().ones, totals);
      cute::warpgroup_commit_batch();
      meanwhile();
      cute::warpgroup_wait<0>();
      pin(left), pin(sums), pin(totals);
    }

    __device__ __forceinline__ uint32_t held_pixels() const {
      if (is_whole) return kAllHeld;
      const Patches& patches = loop.params_.conv.terms[0].patches;
      if (!kSquares) return held_of_run(patches.pixels() - pixel_box * kBoxSize);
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
    fcb::launch<kKernel>(stream, grid, kThreads, tiling.shared_bytes(),
                         with_maps<Base::kMaxPhases>(params, kTransposes), args...);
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
      const Feeder<T, kMode, kSquares> feeder(loop);
      if (warp < 3 && cute::elect_one_sync())
        warp == 2 ? feeder.producer() : feeder.store_warp(warp);
    } else {
      cutlass::arch::warpgroup_reg_alloc<224>();
      auto state = start(loop.channel());
      loop.consumer(state, finish, make_addend);
      if (loop.writes()) end(state, loop.channel(), loop.partial());
    }
#endif
  }

 private:
  __device__ explicit Loop(const Params& params) : Base(params) {}

  __device__ int channel() const { return first_channel(tiling_, warpgroup_); }

  // Its row in a table of tiling.partials() results for each channel.
  __device__ int partial() const {
    return tiling_.tile_m == 2 ? blockIdx.y : 2 * blockIdx.y + warpgroup_;
  }

  // How many boxes from this one on, down its strip, lie wholly inside the tensor.
  __device__ __forceinline__ int whole_from(int pixel_box) const {
    const Patches& patches = params_.conv.terms[0].patches;
    if (!kSquares) return uint32_t(patches.pixels()) / kBoxSize - pixel_box;
    const Square square(tiling_.squares, pixel_box);
    const bool is_cut = square.column + Squares::kSide > patches.out_width.value;
    return is_cut ? 0 : uint32_t(tiling_.squares.out_height - square.row) / Squares::kSide;
  }

  __device__ __forceinline__ int steps_of(int product) const {
    const DenseConv& conv = params_.conv;
    if (kHasShortcut) return conv.terms[product].patches.steps(sizeof(T));
    if (!kHasPhases) return steps_;
    const Patches& patches = conv.terms[0].patches;
    return conv.phases.taps(product, patches) * ceil_div(patches.channels, Base::kRowChannels);
  }

  // Returns whether the block has the whole sums now.
  __device__ __forceinline__ bool add_splits(BoxValues& sums) const {
    float4* const own = reinterpret_cast<float4*>(side_at(0)) + threadIdx.x % 128;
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
    Arrivals arrivals(*this);
    const auto activator = arrivals.factor_activator();
    const auto await_factor = [&] { arrivals.await_factor(activator, feed.side); };
    // Tiles of all widths share the sums, and so the epilogue's code, which a launch fetches anew.
    float sums[32 * kMaxOwnBoxes] = {};
    for (int index = blockIdx.y; index < tiling_.tiles; index += tiling_.grid_n) {
      const DenseTile tile(tiling_, index), own = share_of(params_.conv, tile, warpgroup_);
      arrivals.begin(tile);
      if (own.pixel_boxes == 0) {
        skip(arrivals, feed);
        await_factor(), release_factor(feed.side);
        continue;
      }
      const int before = own.pixel_box - tile.pixel_box, whole_boxes = whole_from(own.pixel_box);
      const int pixels = kSquares ? before * Squares::kSide * tiling_.squares.halo_width
                                  : (tiling_.tile_m + before) * kBoxSize;
      // A shortcut's product comes first, and leaves its boxes in the buffers.
      const PipelineState first_buffer = buffer;
#pragma unroll 1
      for (int product = 0; product < phases() + kHasShortcut; ++product) {
        const bool is_output = product >= kHasShortcut;
        const int steps = steps_of(product);
        with_cleared(sums, own.pixel_boxes, [&](auto& used) {
          if constexpr (kSquares) {
            multiply_squares(arrivals, weights, pixels, feed, used);
          } else {
            multiply_runs(arrivals, steps, weights, pixels, feed.stage, used, await_factor);
          }
        });
        auto& y = reinterpret_cast<BoxValues&>(sums);
        if (split_k() > 1 && !add_splits(y)) return;
        if (kHasShortcut) buffer = first_buffer;
#pragma unroll 1
        for (int pixel_box = 0;;) {
          barriers().ready[warpgroup_][buffer.slot].wait(buffer.phase);
          const Box box{
              *this,
              buffer.slot,
              own.pixel_box + pixel_box,
              channel(),
              is_output,
              kHasFactor ? uniform(place_of(factor_at(feed.side.slot, before + pixel_box))) : 0,
              product,
              feed.side,
              pixel_box < whole_boxes};
          if constexpr (kHasShortcut) {
            if (!is_output) make_addend(state, box, y);
          }
          if (is_output) finish(state, box, y);
          buffer.advance(tiling_.buffers);
          if (++pixel_box == own.pixel_boxes) break;
          bring_forward(sums, pixel_box);
        }
        release_factor(feed.side);
      }
    }
  }

  __device__ __forceinline__ void release_factor(PipelineState& side) const {
    if constexpr (kHasFactor) {
      arrive_as_warp(barriers().side_empty[side.slot]);
      side.advance(DenseTiling::kSideSlots);
    }
  }

  // Calls `use` with the sums of the first boxes, as an array of zeros.
  template <int kBoxes = kMaxOwnBoxes, int kSize, class Use>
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

  // With squares, once the ring of weights has gone round for good.
  __device__ bool holds_weights(const Feed& feed) const {
    return kSquares && tiling_.keeps_weights && feed.stage.phase == 1;
  }

  // The products of a step, or of a filter row's taps, on the operands at those places in shared
  // memory. A warp issues an instruction only every few cycles, so the loops around this keep
  // theirs few.
  template <int kTaps = 1, int kSize>
  __device__ __forceinline__ void issue(uint32_t weights, uint32_t pixels, uint32_t pitch,
                                        float (&sums)[kSize]) const {
    const uint32_t tap_places = params_.conv.terms[0].patches.width.dilation * kRowPlaces;
    const auto issue_all = [&](auto sixteens) {
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < kTaps * sixteens; ++i) {
        const int tap = i / sixteens, k = i % sixteens;
        multiply_over_channels<T, kTransposes>(
            describe_boxes(weights + tap * stage_places() +
                           k * (kTransposes ? kSixteenRows : kSixteenColumns)),
            describe_boxes(pixels + tap * tap_places + k * kSixteenColumns, pitch), sums);
      }
      cute::warpgroup_commit_batch();
    };
    tiling_.is_shallow ? issue_all(cute::_2{}) : issue_all(cute::_4{});
  }

  // `weights` and `pixels` are the operands' first rows in a stage. `meanwhile` runs beside the
  // last step.
  template <int kSize, class Meanwhile>
  __device__ __forceinline__ void multiply_runs(Arrivals& arrivals, int steps, int weights,
                                                int pixels, PipelineState& stage,
                                                float (&sums)[kSize], Meanwhile meanwhile) const {
    const uint32_t first_weights = uniform(place_of(stage_at(0)) + weights * kRowPlaces);
    const uint32_t first_pixels = uniform(place_of(stage_at(0)) + pixels * kRowPlaces);
    int previous = 0, step = 0;
#pragma unroll 1
    do {
      const uint32_t offset = stage.slot * stage_places();
      arrivals.await_step(step, stage);
      issue(first_weights + offset, first_pixels + offset, 8, sums);
      cute::warpgroup_wait<1>();
      arrive_as_warp(barriers().empty[previous], step > 0);
      previous = stage.slot;
      stage.advance(tiling_.stages);
    } while (++step < steps);
    meanwhile();
    cute::warpgroup_wait<0>();
    pin(sums);
    arrive_as_warp(barriers().empty[previous]);
  }

  // Here `pixels` is a row of the halo.
  template <int kSize>
  __device__ __forceinline__ void multiply_squares(Arrivals& arrivals, int weights, int pixels,
                                                   Feed& feed, float (&sums)[kSize]) const {
    static_assert(DenseTiling::kSideSlots == 2);
    const Squares& squares = tiling_.squares;
    const Patches& patches = params_.conv.terms[0].patches;
    const uint32_t first_weights = uniform(place_of(stage_at(0)) + weights * kRowPlaces);
    PipelineState &stage = feed.stage, &halo = feed.side;
    const auto walk = [&](auto is_held, auto taps) {
      int previous = 0, step = 0;
      if (is_held) await_turn(feed);
#pragma unroll 1
      do {
        uint32_t input = uniform(place_of(side_at(halo.slot)) + pixels * kRowPlaces);
        const int first_step = step, end = step + patches.taps();
        int column = 0;
        if (step > 0) arrivals.await_halo(halo);
#pragma unroll 1
        do {
          if (!is_held) barriers().full[stage.slot].wait(stage.phase);
          issue<decltype(taps)::value>(
              first_weights + (is_held ? step : stage.slot) * stage_places(), input,
              squares.halo_width, sums);
          if (!is_held || step == first_step) {
            cute::warpgroup_wait<1>();
            arrive_as_warp(barriers().side_empty[halo.slot ^ 1], step == first_step && step > 0);
          }
          if (!is_held) {
            arrive_as_warp(barriers().empty[previous], step > 0);
            previous = stage.slot;
            stage.advance(tiling_.stages);
          }
          column = taps > 1 || column + 1 == patches.width.kernel ? 0 : column + 1;
          input += (column ? patches.width.dilation
                           : squares.to_next_row + (taps - 1) * patches.width.dilation) *
                   kRowPlaces;
        } while ((step += taps) < end);
        halo.advance(DenseTiling::kSideSlots);
      } while (step < tiling_.steps);
      if (is_held) pass_turn(feed);
      cute::warpgroup_wait<0>();
      pin(sums);
      arrive_as_warp(barriers().side_empty[halo.slot ^ 1]);
      if (!is_held) arrive_as_warp(barriers().empty[previous]);
    };
    arrivals.await_halo(halo);
    if (!holds_weights(feed)) return walk(std::false_type{}, cute::_1{});
    // One tap of a narrow product is over before the loop has come round.
    if constexpr (kSize <= 64) {
      if (patches.width.kernel == 3) return walk(std::true_type{}, cute::_3{});
    }
    walk(std::true_type{}, cute::_1{});
  }

  // Once they hold the weights, the warpgroups multiply by turns. Each one's epilogue then runs
  // beside the other's product.
  __device__ __forceinline__ void await_turn(const Feed& feed) const {
    if (tiling_.takes_turns) barriers().turn[warpgroup_].wait(feed.turn ^ 1 ^ warpgroup_);
  }

  __device__ __forceinline__ void pass_turn(Feed& feed) const {
    arrive_as_warp(barriers().turn[warpgroup_ ^ 1], tiling_.takes_turns);
    feed.turn ^= 1;
  }

  __device__ uint32_t stage_places() const { return uint32_t(tiling_.stage_bytes) / kVectorBytes; }

  __device__ __forceinline__ void skip(Arrivals& arrivals, Feed& feed) const {
    const int taps = params_.conv.terms[0].patches.taps();
    const bool is_held = holds_weights(feed);
    if (is_held) await_turn(feed), pass_turn(feed);
#pragma unroll 1
    for (int step = 0, tap = 0; step < steps_; ++step) {
      if (kSquares && tap == 0) arrivals.await_halo(feed.side);
      if (!is_held) {
        arrivals.await_step(step, feed.stage);
        arrive_as_warp(barriers().empty[feed.stage.slot]);
        feed.stage.advance(tiling_.stages);
      }
      if (!kSquares || ++tap < taps) continue;
      arrive_as_warp(barriers().side_empty[feed.side.slot]);
      tap = 0, feed.side.advance(DenseTiling::kSideSlots);
    }
  }
};

}  // namespace fcb::wgmma
