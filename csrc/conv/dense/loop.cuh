// The main loop of dense convolutions on Hopper: persistent, with a role for each warp.
//
// It computes y transposed, weights times pixels, so that a thread keeps two channels throughout:
// their coefficients and moments stay in its registers. So M is the output channels and N the
// pixels, and both are counted in boxes of 64. A tile is tile_m x tile_n boxes. With a tile_m of 2,
// each consumer warpgroup has one box of channels. With 1, the two share out the pixels instead. A
// step multiplies one tap of 64 input channels.
//
//   shared memory:  barriers | stages: weights, then tile_n boxes of input | buffers | masks
//
//   producer  --full-->  2 consumer warpgroups  --written-->  a store warp for each: stores a box,
//             <-empty--                         <---ready---  then refills it with the addend
//
// The addend is a tensor of the output's size that the epilogue reads, such as the residual. The
// words of a mask may come with it.
#pragma once

#include "conv/dense/boxes.cuh"
#include "conv/dense/prologue.cuh"

namespace fcb {

constexpr int kDenseThreads = 3 * 128;

struct DenseAddend {
  const void* data = nullptr;
  int32_t gap = 0;
  Subsampling subsampling;  // The pixels that it has rows for.
  const void* mask = nullptr;
};

struct DenseParams {
  CUtensorMap inputs[2], weights[2], remainder, output, addend_map;
  DenseConv conv;
  DenseAddend addend;
};

enum class DenseMode {
  kFprop,
  kPendingFprop,  // The consumers first apply a Normalization to each box of the input.
  kWithShortcut,  // The first term is a product of its own, which makes the addend.
  kDgrad,         // The weights are transposed, and their taps reversed.
};

// A range of pixel boxes.
struct DenseTile {
  int pixel_box, pixel_boxes;

  DenseTile() = default;
  __device__ DenseTile(int pixel_box, int pixel_boxes)
      : pixel_box(pixel_box), pixel_boxes(pixel_boxes) {}
  __device__ DenseTile(const DenseTiling& tiling, int index)
      : pixel_box(index * tiling.tile_n + min(index, tiling.longer_tiles)),
        pixel_boxes(tiling.tile_n + (index < tiling.longer_tiles)) {}
};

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

  __device__ int pixel() const { return rest_.pixel_box * kBoxSize; }

 private:
  const DenseConv& conv_;
  const int warpgroup_;
  int index_ = blockIdx.y;
  DenseTile rest_{};
};

template <class T, DenseMode kMode = DenseMode::kFprop>
class DenseLoop {
  static constexpr bool kIsDgrad = kMode == DenseMode::kDgrad;

 public:
  // Run by the whole block.
  __device__ explicit DenseLoop(const DenseParams& params, const Normalization* pending = nullptr)
      : params_(params),
        tiling_(params.conv.tiling),
        pending_(pending),
        warpgroup_(uniform(threadIdx.x / 128)) {
    if (threadIdx.x < DenseTiling::kMaxStages) {
      barriers().full[threadIdx.x].init(1);
      barriers().empty[threadIdx.x].init(8);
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
    __syncthreads();
    wait_for_previous_kernel();
    const uint32_t* const is_wanted = params.conv.remainder.is_wanted;
    steps_ = tiling_.steps;
    if (kIsDgrad && is_wanted) {
      const Patches& last = params.conv.terms[params.conv.term_count - 1].patches;
      steps_ += uniform(*is_wanted) ? last.steps() : 0;
    }
  }

  __device__ int channel() const { return first_channel(tiling_, warpgroup_); }

  // Its row in a table of tiling.partials() results for each channel.
  __device__ int partial() const {
    return tiling_.tile_m == 2 ? blockIdx.y : 2 * blockIdx.y + warpgroup_;
  }

  // A dgrad's addend and the thread's mask word, from the box that `finish` was given.
  __device__ __forceinline__ void read_addend(int pixel_box, char* box, BoxWords& words) const {
    const Subsampling& subsampling = params_.addend.subsampling;
    if (!subsampling.skips_pixels()) return read_box(box, words);
    const int first = pixel_box * kBoxSize, first_row = subsampling.place_of(first).row;
    const auto vector_of = [&](int n) {
      const auto [row, is_seen] = subsampling.place_of(first + 16 * n + own_box_pixel());
      return is_seen ? own_vector(box, row - first_row) : &barriers().zeros;
    };
    read_vectors(vector_of, words);
  }
  __device__ uint32_t read_mask(const char* box) const { return mask_of(box)[threadIdx.x % 128]; }

  // The consumer warpgroups call `work()`, which must call `run`.
  template <class Work>
  __device__ __forceinline__ void take_roles(Work work) const {
    if (warpgroup_ == 2) {
      cutlass::arch::warpgroup_reg_dealloc<56>();
      const int warp = uniform(threadIdx.x / 32 % 4);
      if (warp < 3 && cute::elect_one_sync()) warp == 2 ? producer() : store_warp(warp);
    } else {
      cutlass::arch::warpgroup_reg_alloc<224>();
      work();
    }
  }

  // Calls `finish(pixel_box, y, box)` for each pixel box. That finds the addend in the box and
  // leaves the output there. A shortcut's `make_addend(y, box)` has put it there.
  template <class Finish, class MakeAddend = std::nullptr_t>
  __device__ __forceinline__ void run(Finish finish, MakeAddend make_addend = nullptr) const {
    PipelineState stage, buffer;
    const int weights = channel() - first_channel(tiling_);
    for (int index = blockIdx.y; index < tiling_.tiles; index += tiling_.grid_n) {
      const DenseTile tile(tiling_, index), own = share_of(params_.conv, tile, warpgroup_);
      const int pixels = (tiling_.tile_m + own.pixel_box - tile.pixel_box) * kBoxSize;
      // Calls `use(pixel_box, y, slot)` for each box of a product, once its buffer is ready.
      const auto take_product = [&](auto pixel_boxes, int steps, PipelineState& next, auto use) {
        float sums[32 * pixel_boxes] = {};
        multiply(tile, steps, weights, pixels, stage, sums);
#pragma unroll 1
        for (int pixel_box = 0; pixel_box < pixel_boxes; ++pixel_box) {
          BoxValues y;
          pick<pixel_boxes - 1>(sums, pixel_box, y);
          barriers().ready[warpgroup_][next.slot].wait(next.phase);
          use(own.pixel_box + pixel_box, y, next.slot);
          next.advance(tiling_.buffers);
        }
      };
      const auto convolve = [&](auto pixel_boxes) {
        int first_steps = 0;
        if constexpr (kMode == DenseMode::kWithShortcut) {
          PipelineState ahead = buffer;
          first_steps = params_.conv.terms[0].patches.steps();
          take_product(pixel_boxes, first_steps, ahead, [&](int, BoxValues& y, int slot) {
            make_addend(y, buffer_at(warpgroup_, slot));
          });
        }
        take_product(pixel_boxes, steps_ - first_steps, buffer,
                     [&](int pixel_box, BoxValues& y, int slot) {
                       finish(pixel_box, y, buffer_at(warpgroup_, slot));
                       arrive_as_warp(barriers().written[warpgroup_][slot]);
                     });
      };
      if (own.pixel_boxes == 4) {
        convolve(cute::_4{});
      } else if (own.pixel_boxes == 3) {
        convolve(cute::_3{});
      } else if (own.pixel_boxes == 2) {
        convolve(cute::_2{});
      } else if (own.pixel_boxes == 1) {
        convolve(cute::_1{});
      } else {
        skip(tile, stage);
      }
    }
  }

 private:
  struct Barriers {
    Barrier full[DenseTiling::kMaxStages], empty[DenseTiling::kMaxStages];
    Barrier ready[2][DenseTiling::kMaxBuffers], written[2][DenseTiling::kMaxBuffers];
    cute::uint128_t zeros;
  };
  static_assert(sizeof(Barriers) <= kBarrierBytes);

  __device__ static char* shared() {
    extern __shared__ __align__(1024) char boxes[];
    return boxes;
  }
  __device__ static Barriers& barriers() { return *reinterpret_cast<Barriers*>(shared()); }
  __device__ char* stage_at(int slot) const {
    return shared() + kBarrierBytes + slot * tiling_.stage_bytes;
  }
  __device__ char* buffer_at(int warpgroup, int slot) const {
    return stage_at(tiling_.stages) + (2 * slot + warpgroup) * kBoxBytes;
  }

  __device__ uint32_t* mask_of(const char* buffer) const {
    const uint32_t offset = buffer - buffer_at(0, 0);
    return reinterpret_cast<uint32_t*>(buffer_at(0, tiling_.buffers) +
                                       offset / (kBoxBytes / kBoxMaskBytes));
  }

  // Returns once the step's operands can be multiplied. Warpgroups that read the same pixels share
  // the work on a pending input.
  __device__ __forceinline__ void await_step(const DenseTile& tile, int step,
                                             const PipelineState& stage) const {
    if constexpr (kMode == DenseMode::kPendingFprop) {
      const int channels = params_.conv.terms[0].patches.channels;
      const BoxActivator<T> activator(*pending_, channels, step * kBoxSize);
      const int half = (tile.pixel_boxes + 1) / 2;
      barriers().full[stage.slot].wait(stage.phase);
#pragma unroll 1
      for (int i = warpgroup_ * half; i < (warpgroup_ ? tile.pixel_boxes : half); ++i) {
        char* const box = stage_at(stage.slot) + (tiling_.tile_m + i) * kBoxBytes;
        BoxWords words;
        read_box(box, words);
        activator.apply(words);
        write_box(box, words);
      }
      cutlass::arch::NamedBarrier::sync(128 * tiling_.tile_m, tiling_.tile_m == 2 ? 0 : warpgroup_);
    } else {
      barriers().full[stage.slot].wait(stage.phase);
    }
  }

  // Copies a box's sums, so that the epilogue's code need not be repeated for each.
  template <int kLast, int kSize>
  __device__ __forceinline__ static void pick(float (&sums)[kSize], int pixel_box, BoxValues& y) {
    if constexpr (kLast > 0) {
      if (pixel_box < kLast) return pick<kLast - 1>(sums, pixel_box, y);
    }
#pragma unroll
    for (int i = 0; i < 32; ++i) y[i] = copy_of(sums[32 * kLast + i]);
  }

  // `weights` and `pixels` are the operands' first rows in a stage.
  template <int kSize>
  __device__ __forceinline__ void multiply(const DenseTile& tile, int steps, int weights,
                                           int pixels, PipelineState& stage,
                                           float (&sums)[kSize]) const {
    constexpr int kRowBytes = kBoxBytes / kBoxSize;
    constexpr int kWeightStep = kIsDgrad ? kSixteenRows : kSixteenColumns;
    int previous = 0;
    pin(sums);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const uint32_t address = shared_address(stage_at(stage.slot));
      await_step(tile, step, stage);
      const auto issue = [&](auto sixteens) {
        cute::warpgroup_arrive();
#pragma unroll
        for (int k = 0; k < sixteens; ++k) {
          multiply_over_channels<T, kIsDgrad>(
              describe_boxes(address + weights * kRowBytes) + k * kWeightStep,
              describe_boxes(address + pixels * kRowBytes) + k * kSixteenColumns, sums);
        }
        cute::warpgroup_commit_batch();
      };
      tiling_.is_shallow ? issue(cute::_2{}) : issue(cute::_4{});
      cute::warpgroup_wait<1>();
      if (step > 0) arrive_as_warp(barriers().empty[previous]);
      previous = stage.slot;
      stage.advance(tiling_.stages);
    }
    cute::warpgroup_wait<0>();
    pin(sums);
    arrive_as_warp(barriers().empty[previous]);
  }

  __device__ __forceinline__ void skip(const DenseTile& tile, PipelineState& stage) const {
#pragma unroll 1
    for (int step = 0; step < steps_; ++step, stage.advance(tiling_.stages)) {
      await_step(tile, step, stage);
      arrive_as_warp(barriers().empty[stage.slot]);
    }
  }

  // One thread.
  __device__ __forceinline__ void producer() const {
    PipelineState stage;
    const int terms = params_.conv.term_count;
    const bool adds_remainder = steps_ > tiling_.steps;
    bool needs_weights = true;
    for (int index = blockIdx.y; index < tiling_.tiles; index += tiling_.grid_n) {
#pragma unroll 1
      for (int term = 0; term < terms + adds_remainder; ++term) {
        const CUtensorMap& weights = term < terms ? params_.weights[term] : params_.remainder;
        load_term({tiling_, index}, min(term, terms - 1), weights, needs_weights, stage);
      }
      // The remainder's steps shift the weights from stage to stage.
      if (tiling_.keeps_weights && !adds_remainder && stage.phase == 1) needs_weights = false;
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
    int down = 0, right = 0;
#pragma unroll 1
    for (int tap = 0; tap < patches.taps(); ++tap) {
#pragma unroll 1
      for (int channel = 0; channel < patches.channels; channel += kBoxSize) {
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
  __device__ __forceinline__ void refill(char* box, int pixel, int channel, Barrier& ready) const {
    const auto& [data, gap, subsampling, mask] = params_.addend;
    const int mask_bytes = kIsDgrad && mask ? kBoxMaskBytes : 0;
    if (!data && !mask_bytes) return ready.arrive();
    ready.arrive_and_expect_tx((data ? kBoxBytes : 0) + mask_bytes);
    if (data) {
      const bool skips = kIsDgrad && subsampling.skips_pixels();
      load_box(params_.addend_map, skips ? subsampling.place_of(pixel).row : pixel, channel, box,
               ready);
    }
    if (!mask_bytes) return;
    const int64_t index = mask_index(pixel / kBoxSize, channel, params_.conv.out_channels);
    cute::SM90_BULK_COPY_G2S::copy(static_cast<const uint32_t*>(mask) + index, word_of(ready),
                                   mask_of(box), mask_bytes);
  }

  // One thread for each consumer warpgroup.
  __device__ __forceinline__ void store_warp(int warpgroup) const {
    BoxWalk ahead(params_.conv, warpgroup), behind(params_.conv, warpgroup);
    const int channel = first_channel(tiling_, warpgroup);
    const auto offer = [&](int slot) {
      if (!ahead.next()) return;
      refill(buffer_at(warpgroup, slot), ahead.pixel(), channel, barriers().ready[warpgroup][slot]);
    };
#pragma unroll 1
    for (int slot = 0; slot < tiling_.buffers; ++slot) offer(slot);
    for (PipelineState buffer; behind.next(); buffer.advance(tiling_.buffers)) {
      barriers().written[warpgroup][buffer.slot].wait(buffer.phase);
      store_box(params_.output, behind.pixel(), channel, buffer_at(warpgroup, buffer.slot));
      wait_for_stores();
      offer(buffer.slot);
    }
  }

  const DenseParams& params_;
  const DenseTiling& tiling_;
  const Normalization* const pending_;
  const int warpgroup_;
  int steps_;  // Of a tile's product, with the remainder's if that is wanted.
};

template <auto kKernel, DenseMode kMode = DenseMode::kFprop, class... Args>
void launch_dense(const Stream& stream, const DenseConv& conv, const DenseAddend& addend,
                  const Args&... args) {
  const DenseTiling& tiling = conv.tiling;
  DenseParams params{};
  const auto weight_map = [&](const void* weight, const Patches& patches) {
    if (kMode == DenseMode::kDgrad) {
      return tiled_map(weight, {conv.out_channels, patches.taps(), patches.channels},
                       {kBoxSize, 1, kBoxSize});
    }
    return tiled_map(weight, {patches.channels, patches.taps(), conv.out_channels},
                     {kBoxSize, 1, cuuint32_t(tiling.tile_m * kBoxSize)});
  };
  for (int i = 0; i < conv.term_count; ++i) {
    const auto& [patches, input, weight] = conv.terms[i];
    params.inputs[i] = patches_map(input, patches);
    params.weights[i] = weight_map(weight, patches);
  }
  if (conv.remainder.weight) {
    params.remainder = weight_map(conv.remainder.weight, conv.terms[conv.term_count - 1].patches);
  }
  const int32_t pixels = conv.terms[0].patches.pixels();
  params.output = matrix_map(conv.output, pixels, conv.out_channels, conv.output_gap);
  if (addend.data) {
    const int32_t rows = addend.subsampling.place_of(pixels).row;
    params.addend_map = matrix_map(addend.data, rows, conv.out_channels, addend.gap);
  }
  params.conv = conv;
  params.addend = addend;
  launch<kKernel>(stream, dim3(tiling.grid_m, tiling.grid_n), kDenseThreads, tiling.shared_bytes(),
                  params, args...);
}

}  // namespace fcb
