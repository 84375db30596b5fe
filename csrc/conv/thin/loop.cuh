// The main loop of convolutions with at most 16 input channels.
//
// The input stands in shared memory as cells: 16 bytes, 8 slots, which hold 8 channels of a pixel,
// or fewer channels of 2, 4 or 8 adjacent pixels. Cell (r, c) of a plane starts at the pixel that
// output (r, c) sees first. There is a plane for each 8 channels and each parity of the stride. So
// what a filter tap sees of 128 consecutive outputs is 128 consecutive cells at a fixed offset: the
// tensor cores read them in place, and there is no im2col.
//
//   shared memory:  header | weights | each team's input tile | each warpgroup's staging | maps
//
// A warpgroup computes up to 64 output channels, and a team of warpgroups up to 128 from one tile
// of the input. A block's teams share only the weights: each walks its own range of output rows,
// staging a tile, then multiplying and handing over one chunk after another, and they hide each
// other's waits. Wide images are cut into strips first.
#pragma once

#include "common/launch.cuh"
#include "conv/thin/product.cuh"
#include "conv/thin/read_pixels.cuh"
#include "conv/thin/weights.cuh"
#include "conv/thin/write_pixels.cuh"
#include "conv/thin/write_planes.cuh"
#include "conv/thin/write_pooled.cuh"

namespace fcb {

template <bool kWgmma, ThinPass kPass>
constexpr int kThinThreads = most_warpgroups(kPass, kWgmma) * kWarpgroupThreads;

template <class T, bool kWgmma, ThinPass kPass>
class ThinLoop {
 public:
  __device__ ThinLoop(const ThinConv& conv, uint4* shared)
      : team(own_team(conv.tiling)),
        channels(conv, team.member, kIsFprop ? 1 : kTransposedGap),
        conv_(conv),
        header_(*reinterpret_cast<ThinHeader*>(shared)),
        weights_(shared + ThinTiling::kHeaderBytes / kVectorBytes),
        tile_(tile_of(team.index)) {}

  // This team among all that have the same channels.
  __device__ int worker() const { return blockIdx.x * conv_.tiling.teams + team.index; }

  __device__ PixelReader<T> reader() const {
    return {conv_, channels, staging(), team.warpgroup()};
  }

  __device__ auto writer() const {
    if constexpr (kPass == ThinPass::kPixels) {
      return PixelWriter<T>(conv_, channels, staging(), team.warpgroup());
    } else if constexpr (kPass == ThinPass::kPooled) {
      return PoolWriter<T, /*kWinners=*/false>(conv_, channels);
    } else {
      return PlaneWriter<T, kPass == ThinPass::kBursts>(conv_, channels, staging());
    }
  }

  __device__ ThinHeader& header() const { return header_; }

  // Run by the whole block before `run`.
  __device__ __forceinline__ void prepare() {
#ifndef CUTE_ARCH_MMA_SM90A_ENABLED
    if (kWgmma) __trap();  // The planner chooses wgmma only for sm_90a.
#endif
    build_position_maps(conv_.tiling, maps());
    weights_usable_ = WeightStager<T>(conv_, channels.gap, header_, weights_).stage();
  }

  // Run by the whole block before `affine`.
  __device__ __forceinline__ void load_affines(const Normalization& norm,
                                               bool only_center = false) {
    if (threadIdx.x < conv_.tiling.block_filters()) {
      const int channel = channel_of_filter(conv_, threadIdx.x);
      Affine affine{};
      if (channel < conv_.shape.out_channels) affine = channel_affine(norm, channel);
      if (only_center) affine.gain = 1;
      header_.affines[threadIdx.x] = affine;
    }
    __syncthreads();
  }

  // Of the thread's channel r.
  __device__ Affine affine(int r, float sample_scale) const {
    const Affine affine = header_.affines[filter(r)];
    return {affine.mean, affine.gain * sample_scale, affine.shift * sample_scale};
  }

  // Calls `epilogue(chunk, accumulators, unscale)` for each chunk, where the thread's channel r has
  // y = accumulators[r][...] * unscale[r].
  template <class Epilogue>
  __device__ __forceinline__ void run(Epilogue epilogue) const {
    const ThinTiling& tiling = conv_.tiling;
    const int height = conv_.shape.out_height, width = conv_.shape.out_width;
    const uint4* const weights = weights_ + team.member * tiling.weight_cells;
    InputStager<T, kPass> stager(conv_, header_, tile_, team);

    for (int done = 0; done < own_rows();) {
      const ThinTile tile = tile_after(done);
      const int run_start = max(tile.row - done, 0) * width;
      done += kPools ? tile.rows / 2 : tile.rows;

      const StagedTile staged = stager.stage(tile);
      const bool usable = __all_sync(~0u, weights_usable_ && staged.usable);

      const int end = (tile.rows - 1) * tiling.pitch.value + tile.width;
      const bool stops = tile.row + tile.rows == height || done == own_rows();
      const PositionMap* map = maps();
      int pixel = tile.row * width + tile.column, row = tile.row;
      for (int position = 0; position < end; position += tiling.chunk_pitch) {
        const uint4* cells = tile_ + position;
        Accumulators y;
        if (!usable) {
          multiply_plainly<T>(conv_, channels, tile, position, y);
        } else if constexpr (kWgmma) {
          multiply_wgmma<T>(tiling, weights, cells, y);
        } else {
          multiply_mma<T>(tiling, weights, cells, y);
        }
        ThinChunk chunk{*map, tile.width, tile.sample, pixel, tile.width, 0, true, cells, usable};
        if (tiling.strips.value > 1) {  // A chunk is one row of the strip.
          pixel += width;
        } else {
          const int next = min(position + ThinTiling::kChunk, end);
          pixel = tile.row * width + pixels_before(tiling, next);
          chunk.positions = next - position;
          chunk.count = pixel - chunk.pixel;
          chunk.earlier = chunk.pixel - run_start;
          chunk.ends_run = stops && next == end;
          ++map;
        }
        float unscale[2] = {1, 1};
        if (kSplit<T> && channels.per_thread == 1) {  // The product with the weights' low part.
#pragma unroll
          for (int i = 0; i < 2 * kPairs; ++i) y[0][i] += y[1][i];
        }
        if (kSplit<T> && usable) {
#pragma unroll
          for (int r = 0; r < 2; ++r) {
            unscale[r] =
                staged.unscale * header_.weight_unscale[filter(r < channels.per_thread ? r : 0)];
          }
        }
        if constexpr (kPools) {
          epilogue(PooledRow{tile.sample, row++, tile.column, position == 0}, y, unscale);
        } else {
          epilogue(chunk, y, unscale);
        }
      }
    }
  }

  const ThinTeam team;
  const ThinChannels channels;

 private:
  static constexpr bool kIsFprop = kPass < ThinPass::kSums, kPools = pools(kPass);
  // Taking the tiles backwards leaves in the L2 cache what the next kernel reads first.
  static constexpr bool kBackwards = kPass == ThinPass::kMoments;

  __device__ static ThinTeam own_team(const ThinTiling& tiling) {
    const int size = kIsFprop ? tiling.team_size : 1, warpgroup = threadIdx.x / kWarpgroupThreads;
    const int index = uniform(warpgroup / size);
    return {index, size, kIsFprop ? static_cast<int>(uniform(warpgroup - index * size)) : 0};
  }

  // The thread's channel r among the block's filters.
  __device__ int filter(int r) const {
    // The same number, for a pass that has no register to keep it in.
    if (kIsBlackwell ? kIsFprop : kPass == ThinPass::kPlanes)
      return team.thread() / 4 * channels.per_thread + r;
    return team.member * 32 * channels.per_thread + channels.in_tile(r);
  }

  // The first workers take one row more than the others.
  __device__ int own_rows() const {
    return conv_.tiling.worker_rows + (worker() < conv_.tiling.longer_workers);
  }

  // The worker's next tile, once it is through with `done` of its rows.
  __device__ __forceinline__ ThinTile tile_after(int done) const {
    const ThinTiling& tiling = conv_.tiling;
    const int height = tiling.height.value, left = own_rows() - done;
    // Strips, and their rows, are counted through the batch.
    const int begin = worker() * tiling.worker_rows + min(worker(), tiling.longer_workers);
    const int index = begin + (kBackwards ? left - 1 : done);
    const int strip = tiling.height.divide(index), row = index - strip * height;

    ThinTile tile;
    tile.sample = tiling.strips.divide(strip);
    const int strip_in_sample = strip - tile.sample * tiling.strips.value;
    if constexpr (kPools) {
      // A window's first of three rows is the last of the one before, if the team has had that.
      const auto& [rows, columns, pooled_width] = tiling.pool;
      const int shared_rows = rows.kernel - 2, unseen = done == 0 || row == 0 ? shared_rows : 0;
      tile.row = 2 * row - rows.padding + shared_rows - unseen;
      tile.rows = 2 * min(min((tiling.tile_rows - unseen) / 2, left), height - row) + unseen;
      tile.column = 2 * strip_in_sample * pooled_width - columns.padding;
      tile.width = tiling.strip_width;
      return tile;
    }
    tile.rows = min(min(tiling.tile_rows, left), kBackwards ? row + 1 : height - row);
    // Teams that start together would all load at once, then all multiply. Where the tensor
    // cores set the pace, first tiles of different heights put them out of step.
    if (kPass == ThinPass::kMoments && kSplit<T> && done == 0 && left >= 2 * tiling.tile_rows) {
      tile.rows = min(tile.rows, ceil_div(tiling.tile_rows * (team.index + 1) * team.size,
                                          ThinTiling::kMaxWarpgroups));
    }
    tile.row = kBackwards ? row + 1 - tile.rows : row;
    tile.column = strip_in_sample * tiling.strip_width;
    tile.width = min(tiling.strip_width, conv_.shape.out_width - tile.column);
    return tile;
  }

  __device__ uint4* tile_of(int index) const {
    return weights_ + team.size * conv_.tiling.weight_cells + index * conv_.tiling.tile_cells;
  }

  __device__ uint4* staging_of(int warpgroup) const {
    return tile_of(conv_.tiling.teams) + warpgroup * conv_.tiling.staging_cells;
  }

  __device__ uint4* staging() const { return staging_of(team.warpgroup()); }

  __device__ PositionMap* maps() const {
    return reinterpret_cast<PositionMap*>(staging_of(conv_.tiling.warpgroups()));
  }

  const ThinConv& conv_;
  ThinHeader& header_;
  uint4* const weights_;
  uint4* const tile_;
  bool weights_usable_ = false;
};

template <class Chunk>
__device__ __forceinline__ float sample_scale_of(const Normalization& norm, const Chunk& chunk) {
  return norm.sample_scale.data ? load(norm.sample_scale, chunk.sample) : 1;
}

// Calls `function(T{}, wgmma, pass)` for a pass that writes, with the last two as
// std::integral_constant.
template <class Function>
void with_writing_variant(const ThinConv& conv, Function function) {
  with_type(conv.dtype, [&](auto element) {
    with_flag(conv.wgmma, [&](auto wgmma) {
      if constexpr (wgmma() && sizeof(element) == sizeof(float)) {
        if (conv.pass == ThinPass::kBursts) {
          return function(element, wgmma, std::integral_constant<ThinPass, ThinPass::kBursts>{});
        }
      }
      conv.pass == ThinPass::kPixels
          ? function(element, wgmma, std::integral_constant<ThinPass, ThinPass::kPixels>{})
          : function(element, wgmma, std::integral_constant<ThinPass, ThinPass::kPlanes>{});
    });
  });
}

// Calls `function(T{}, wgmma)` for a pass that takes only 16 bits.
template <class Function>
void with_16_bit_variant(const ThinConv& conv, Function function) {
  with_16_bit_type(conv.dtype, [&](auto element) {
    with_flag(conv.wgmma, [&](auto wgmma) { function(element, wgmma); });
  });
}

template <auto kKernel, class... Args>
void launch_thin(const Stream& stream, const ThinConv& conv, const Args&... args) {
  const ThinTiling& tiling = conv.tiling;
  launch<kKernel>(stream, dim3(tiling.blocks, tiling.channel_tiles / tiling.team_size),
                  tiling.warpgroups() * kWarpgroupThreads, tiling.shared_bytes(), conv, args...);
}

}  // namespace fcb
