// The main loop of dense convolutions on Hopper: persistent, with a role for each warp.
//
// It computes y transposed, weights times pixels, so that a thread keeps two channels throughout:
// their coefficients and moments stay in its registers. A chunk is 64 output pixels and a group 64
// channels. A tile is up to four chunks of two groups, one for each multiplying warpgroup; where y
// has one group only, those share out the chunks instead. A step multiplies one tap of one group
// of input channels.
//
//   shared memory:  barriers | stages: weights, then a box for each chunk | output buffers
//
//   loader  --full-->  2 multiplying warpgroups  --written-->  a mover for each: stores the box,
//           <-empty--                            <---ready---  then refills it with the addend
//
// The addend is a tensor of the output's size that the epilogue reads, such as the residual.
#pragma once

#include "conv/boxes.cuh"

namespace fcb {

constexpr int kDenseThreads = 3 * 128;

struct DenseParams {
  CUtensorMap inputs[2], weights[2], output, addend;
  DenseConv conv;
  bool has_addend;
};

// A range of chunks.
struct DenseTile {
  int chunk, chunks;

  DenseTile() = default;
  __device__ DenseTile(int chunk, int chunks) : chunk(chunk), chunks(chunks) {}
  __device__ DenseTile(const DenseTiling& tiling, int index)
      : chunk(index * tiling.tile_chunks + min(index, tiling.longer_tiles)),
        chunks(tiling.tile_chunks + (index < tiling.longer_tiles)) {}
};

// The first output channel of the block, or of one of its multiplying warpgroups.
__device__ __forceinline__ int first_channel(const DenseTiling& tiling, int warpgroup = 0) {
  return (tiling.tile_groups == 2 ? 2 * blockIdx.x + warpgroup : blockIdx.x) * kBoxSize;
}

// A warpgroup's part of a tile, which may have no chunks.
__device__ __forceinline__ DenseTile share_of(const DenseConv& conv, const DenseTile& tile,
                                              int warpgroup) {
  if (conv.tiling.tile_groups == 2) {
    return {tile.chunk,
            first_channel(conv.tiling, warpgroup) < conv.out_channels ? tile.chunks : 0};
  }
  const int first = (tile.chunks + 1) / 2;
  return {tile.chunk + warpgroup * first, warpgroup ? tile.chunks - first : first};
}

// One warpgroup's output boxes, in the order in which it writes them.
class BoxWalk {
 public:
  __device__ BoxWalk(const DenseConv& conv, int warpgroup) : conv_(conv), warpgroup_(warpgroup) {}

  __device__ bool next() {
    ++rest_.chunk, --rest_.chunks;
    for (; rest_.chunks <= 0; index_ += conv_.tiling.slices) {
      if (index_ >= conv_.tiling.tiles) return false;
      rest_ = share_of(conv_, {conv_.tiling, index_}, warpgroup_);
    }
    return true;
  }

  __device__ int pixel() const { return rest_.chunk * kBoxSize; }

 private:
  const DenseConv& conv_;
  const int warpgroup_;
  int index_ = blockIdx.y;
  DenseTile rest_{};
};

template <class T>
class DenseLoop {
 public:
  // Run by the whole block.
  __device__ explicit DenseLoop(const DenseParams& params)
      : params_(params), tiling_(params.conv.tiling), warpgroup_(uniform(threadIdx.x / 128)) {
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
      if (params.has_addend) cute::prefetch_tma_descriptor(&params.addend);
    }
    __syncthreads();
    wait_for_previous_kernel();
  }

  __device__ int warpgroup() const { return warpgroup_; }
  __device__ int channel() const { return first_channel(tiling_, warpgroup_); }

  // The multiplying warpgroups call `work()`, which must call `run`.
  template <class Work>
  __device__ __forceinline__ void take_roles(Work work) const {
    if (warpgroup_ == 2) {
      cutlass::arch::warpgroup_reg_dealloc<56>();
      const int warp = uniform(threadIdx.x / 32 % 4);
      if (warp < 3 && cute::elect_one_sync()) warp == 2 ? load() : move(warp);
    } else {
      cutlass::arch::warpgroup_reg_alloc<224>();
      work();
    }
  }

  // Calls `finish(chunk, y, box)` for each chunk. That finds the addend in the box and leaves the
  // output there.
  template <class Finish>
  __device__ __forceinline__ void run(Finish finish) const {
    RingCursor stage, buffer;
    const int weights = channel() - first_channel(tiling_);
    for (int index = blockIdx.y; index < tiling_.tiles; index += tiling_.slices) {
      const DenseTile tile(tiling_, index), own = share_of(params_.conv, tile, warpgroup_);
      const int pixels = (tiling_.tile_groups + own.chunk - tile.chunk) * kBoxSize;
      const auto convolve = [&](auto chunks) {
        float sums[32 * chunks] = {};
        multiply(weights, pixels, stage, sums);
#pragma unroll 1
        for (int chunk = 0; chunk < chunks; ++chunk) {
          BoxValues y;
          pick<chunks - 1>(sums, chunk, y);
          barriers().ready[warpgroup_][buffer.slot].wait(buffer.lap);
          finish(own.chunk + chunk, y, buffer_at(warpgroup_, buffer.slot));
          arrive_as_warp(barriers().written[warpgroup_][buffer.slot]);
          buffer.advance(tiling_.buffers);
        }
      };
      if (own.chunks == 4) {
        convolve(cute::_4{});
      } else if (own.chunks == 3) {
        convolve(cute::_3{});
      } else if (own.chunks == 2) {
        convolve(cute::_2{});
      } else if (own.chunks == 1) {
        convolve(cute::_1{});
      } else {
        skip(stage);
      }
    }
  }

 private:
  struct Barriers {
    Barrier full[DenseTiling::kMaxStages], empty[DenseTiling::kMaxStages];
    Barrier ready[2][DenseTiling::kMaxBuffers], written[2][DenseTiling::kMaxBuffers];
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

  // Copies a chunk's sums, so that the epilogue's code need not be repeated for each.
  template <int kLast, int kSize>
  __device__ __forceinline__ static void pick(float (&sums)[kSize], int chunk, BoxValues& y) {
    if constexpr (kLast > 0) {
      if (chunk < kLast) return pick<kLast - 1>(sums, chunk, y);
    }
#pragma unroll
    for (int i = 0; i < 32; ++i) y[i] = copy_of(sums[32 * kLast + i]);
  }

  // `weights` and `pixels` are the operands' first rows in a stage.
  template <int kSize>
  __device__ __forceinline__ void multiply(int weights, int pixels, RingCursor& stage,
                                           float (&sums)[kSize]) const {
    constexpr int kRowBytes = kBoxBytes / kBoxSize;
    int previous = 0;
    pin(sums);
#pragma unroll 1
    for (int step = 0; step < tiling_.steps; ++step) {
      const uint32_t address = shared_address(stage_at(stage.slot));
      barriers().full[stage.slot].wait(stage.lap);
      cute::warpgroup_arrive();
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        multiply_over_channels<T>(describe_boxes(address + weights * kRowBytes) + 2 * k,
                                  describe_boxes(address + pixels * kRowBytes) + 2 * k, sums);
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      if (step > 0) arrive_as_warp(barriers().empty[previous]);
      previous = stage.slot;
      stage.advance(tiling_.stages);
    }
    cute::warpgroup_wait<0>();
    pin(sums);
    arrive_as_warp(barriers().empty[previous]);
  }

  __device__ void skip(RingCursor& stage) const {
    for (int step = 0; step < tiling_.steps; ++step, stage.advance(tiling_.stages)) {
      barriers().full[stage.slot].wait(stage.lap);
      arrive_as_warp(barriers().empty[stage.slot]);
    }
  }

  // One thread.
  __device__ __forceinline__ void load() const {
    RingCursor stage;
    bool needs_weights = true;
    for (int index = blockIdx.y; index < tiling_.tiles; index += tiling_.slices) {
#pragma unroll 1
      for (int term = 0; term < params_.conv.term_count; ++term) {
        load_term({tiling_, index}, term, needs_weights, stage);
      }
      if (tiling_.keeps_weights && stage.lap == 1) needs_weights = false;
    }
  }

  __device__ __forceinline__ void load_term(const DenseTile& tile, int term, bool needs_weights,
                                            RingCursor& stage) const {
    const Patches& patches = params_.conv.terms[term].patches;
    Corner corners[DenseTiling::kMaxChunks];
#pragma unroll
    for (int i = 0; i < DenseTiling::kMaxChunks; ++i) {
      corners[i] = Corner(patches, (tile.chunk + i) * kBoxSize);
    }
    int down = 0, right = 0;
#pragma unroll 1
    for (int tap = 0; tap < patches.taps(); ++tap) {
#pragma unroll 1
      for (int channel = 0; channel < patches.channels; channel += kBoxSize) {
        Barrier& full = barriers().full[stage.slot];
        char* box = stage_at(stage.slot);
        barriers().empty[stage.slot].wait(stage.lap ^ 1);
        full.arrive_and_expect_tx((needs_weights * tiling_.tile_groups + tile.chunks) * kBoxBytes);
#pragma unroll
        for (int i = 0; i < DenseTiling::kMaxChunks; ++i) {
          if (i >= tile.chunks) break;
          load_box(params_.inputs[term], patches, corners[i], down, right, channel,
                   box + (tiling_.tile_groups + i) * kBoxBytes, full);
        }
        if (needs_weights) {
          cute::SM90_TMA_LOAD_3D::copy(&params_.weights[term], word_of(full), kEvictNormal, box,
                                       channel, tap, first_channel(tiling_));
        }
        stage.advance(tiling_.stages);
      }
      right += patches.width.dilation;
      if (right == patches.width.kernel * patches.width.dilation) {
        right = 0, down += patches.height.dilation;
      }
    }
  }

  // One thread for each multiplying warpgroup.
  __device__ __forceinline__ void move(int warpgroup) const {
    BoxWalk ahead(params_.conv, warpgroup), behind(params_.conv, warpgroup);
    const int channel = first_channel(tiling_, warpgroup);
    const auto offer = [&](int slot) {
      Barrier& ready = barriers().ready[warpgroup][slot];
      if (!ahead.next()) return;
      if (!params_.has_addend) return ready.arrive();
      ready.arrive_and_expect_tx(kBoxBytes);
      load_box(params_.addend, ahead.pixel(), channel, buffer_at(warpgroup, slot), ready);
    };
#pragma unroll 1
    for (int slot = 0; slot < tiling_.buffers; ++slot) offer(slot);
    for (RingCursor buffer; behind.next(); buffer.advance(tiling_.buffers)) {
      barriers().written[warpgroup][buffer.slot].wait(buffer.lap);
      store_box(params_.output, behind.pixel(), channel, buffer_at(warpgroup, buffer.slot));
      wait_for_stores();
      offer(buffer.slot);
    }
  }

  const DenseParams& params_;
  const DenseTiling& tiling_;
  const int warpgroup_;
};

template <auto kKernel, class... Args>
void launch_dense(const Queue& queue, const DenseConv& conv, const void* addend,
                  const Args&... args) {
  const DenseTiling& tiling = conv.tiling;
  DenseParams params{};
  for (int i = 0; i < conv.term_count; ++i) {
    const auto& [patches, input, weight] = conv.terms[i];
    params.inputs[i] = patches_map(input, patches);
    params.weights[i] = tiled_map(weight, {patches.channels, patches.taps(), conv.out_channels},
                                  {kBoxSize, 1, cuuint32_t(tiling.tile_groups * kBoxSize)});
  }
  const int32_t pixels = conv.terms[0].patches.pixels();
  params.output = matrix_map(conv.output, pixels, conv.out_channels);
  if (addend) params.addend = matrix_map(addend, pixels, conv.out_channels);
  params.conv = conv;
  params.has_addend = addend;
  launch<kKernel>(queue, dim3(tiling.bands, tiling.slices), kDenseThreads, tiling.shared_bytes(),
                  params, args...);
}

}  // namespace fcb
