// The main loop of 1x1 layers whose weights stay in shared memory.
//
// Once the block has loaded them, its warps never wait for each other. A warp takes a tile of 32
// pixels at a time, and streams that tile's slabs through a ring of its own, two ahead:
//
//   shared memory:  weights and table of the layer, then of each leader | each warp's slabs
//
//   alone:         for each group of the input: multiply it into the sums
//   narrow input:  hold it, and for each group of the output: compute it and write it
//   with leaders:  hold their narrow inputs, and for each group of the layer's input:
//                  compute it, write it, and multiply it into the sums
//
// The pixels are the product's rows. So a narrow output costs only its own channels, and a thread
// has whole vectors of it.
#pragma once

#include "common/launch.cuh"
#include "conv/dense/tiles.cuh"
#include "conv/resident/slabs.cuh"
#include "functors/normalize.cuh"

namespace fcb::resident {

struct Params : ResidentConv {
  // The tensors that a warp reads for each tile, in that order.
  struct Source {
    Patches patches;
    const void* data;
    bool is_shared_out;  // A block reads only the channels that it writes.
  };
  Source sources[3];
  int32_t source_count = 0;
  int32_t pixels, tiles;

  explicit Params(const ResidentConv& conv)
      : ResidentConv(conv), pixels(layer.patches.pixels()), tiles(groups_of(pixels)) {
    const auto add_residual = [&](const PointwiseLayer& of, bool is_shared_out) {
      if (!of.residual) return;
      Patches matrix = Patches::matrix(pixels, of.out_channels);
      matrix.gap = of.residual_gap;
      sources[source_count++] = {matrix, of.residual, is_shared_out};
    };
    for (int i = 0; i < std::max(leader_count, 1); ++i) {
      const PointwiseLayer& of = leader_count ? leaders[i] : layer;
      sources[source_count++] = {of.patches, of.input};
    }
    if (leader_count) add_residual(leaders[0], false);
    add_residual(layer, true);
  }

  __device__ int first_tile() const { return own_warp() * tiling.blocks + blockIdx.x; }
  __device__ int tile_step() const { return tiling.warps * tiling.blocks; }
  // The lane's first pixel.
  __device__ int pixel_of(int tile) const {
    return (tiling.is_backwards ? tiles - 1 - tile : tile) * kGroupSize + own_row();
  }
  // Of the block's output channels.
  __device__ int first_channel() const { return blockIdx.y * tiling.groups * kGroupSize; }
  __device__ int own_groups() const {
    return min(tiling.groups, groups_of(layer.out_channels) - int(blockIdx.y) * tiling.groups);
  }
};

// Hands a warp the slabs of its sources, tile after tile.
class Ring {
 public:
  __device__ Ring(const Params& params, Slab slots)
      : params_(params), slots_(slots), tile_(params.first_tile()) {
    enter_source();
#pragma unroll 1
    for (int slot = 0; slot < ResidentTiling::kSlots; ++slot) refill();
  }

  template <bool kAsOperand>
  __device__ __forceinline__ void read(PanelWords& words) {
    wait_async_copies<ResidentTiling::kSlots - 1>();
    __syncwarp();
    kAsOperand ? (slots_ + slot_).read_operand(words) : (slots_ + slot_).read(words);
    __syncwarp();
    refill();
  }

 private:
  __device__ __forceinline__ void enter_source() {
    const Params::Source& source = params_.sources[source_];
    // Each lane of a quad finds one row.
    const int pixel = params_.pixel_of(min(tile_, params_.tiles - 1)) + own_channel();
    const int own = input_row(source.patches, pixel, tile_ < params_.tiles ? params_.pixels : 0);
#pragma unroll
    for (int i = 0; i < 4; ++i) rows_[i] = __shfl_sync(~0u, own, i, 4);
    channel_ = source.is_shared_out ? params_.first_channel() : 0;
    left_ = source.is_shared_out ? params_.own_groups() : groups_of(source.patches.channels);
  }

  __device__ __forceinline__ void refill() {
    const Params::Source& source = params_.sources[source_];
    (slots_ + slot_)
        .fetch(source.data, rows_, channel_, source.patches.channels, source.patches.gap);
    commit_async_copies();
    if (++slot_ == ResidentTiling::kSlots) slot_ = 0;
    channel_ += kGroupSize;
    if (--left_ > 0) return;
    if (++source_ == params_.source_count) source_ = 0, tile_ += params_.tile_step();
    enter_source();
  }

  const Params& params_;
  const Slab slots_;
  int slot_ = 0;
  int tile_, source_ = 0, channel_, left_, rows_[4];  // Of the slab that is fetched next.
};

using HeldInput = PanelWords[ResidentTiling::kHeldGroups];

// A layer's weights and its BatchNorm in shared memory, for some groups of its output channels.
class Filters {
 public:
  // Applies BatchNorm and the scale to a group, as BoxNormalizer does to a box.
  struct Normalizer {
    const float4* pairs;

    __device__ __forceinline__ void apply(BoxValues& y) const {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float4 pair = pairs[4 * j];
#pragma unroll
        for (int i = 2 * j; i < 32; i += 8)
          y[i] = fmaf(y[i], pair.x, pair.y), y[i + 1] = fmaf(y[i + 1], pair.z, pair.w);
      }
    }
  };

  __device__ Filters(const PointwiseLayer& layer, int groups, Slab first)
      : layer_(layer), groups_(groups), first_(first) {}

  __device__ Slab weights(int group, int in_group) const {
    return first_ + (group * in_groups(layer_) + in_group);
  }
  __device__ Normalizer normalizer(int group) const {
    return {reinterpret_cast<const float4*>(table() + group * kGroupSize) + threadIdx.x % 4};
  }
  __device__ Slab end() const {
    return Slab(weights(groups_, 0).address() + groups_ * ResidentTiling::kTableBytes);
  }

  // Adds a group's product with all of the input.
  template <class T>
  __device__ __forceinline__ void multiply(int group, const HeldInput& input, BoxValues& y) const {
#pragma unroll
    for (int i = 0; i < ResidentTiling::kHeldGroups; ++i) {
      if (i == 0 || i < in_groups(layer_)) weights(group, i).multiply<T>(input[i], y);
    }
  }

  // Run by the whole block.
  __device__ __forceinline__ void fetch_weights(int first_channel) const {
#pragma unroll 1
    for (int slab = own_warp(); slab < groups_ * in_groups(layer_); slab += blockDim.x / 32) {
      const int group = slab / in_groups(layer_), in_group = slab % in_groups(layer_);
      int rows[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int filter = first_channel + group * kGroupSize + own_filter(i);
        rows[i] = filter < layer_.out_channels ? filter : -1;
      }
      (first_ + slab).fetch(layer_.weight, rows, in_group * kGroupSize, layer_.patches.channels, 0);
    }
  }

  // Likewise. The lanes of a quad find their pairs of channels side by side.
  __device__ __forceinline__ void fill_table(int first_channel) const {
#pragma unroll 1
    for (int i = threadIdx.x; i < groups_ * kGroupSize; i += blockDim.x) {
      const int channel = first_channel + i / 32 * 32 + i / 2 % 4 * 8 + i / 8 % 4 * 2 + i % 2;
      table()[i] = gain_and_shift(layer_.norm, min(channel, layer_.out_channels - 1));
    }
  }

 private:
  __device__ float2* table() const {
    return reinterpret_cast<float2*>(shared_at(weights(groups_, 0).address()));
  }

  const PointwiseLayer& layer_;
  const int groups_;
  const Slab first_;
};

template <class T, int kLeaders, bool kHoldsInput = false>
class Loop {
 public:
  static constexpr int kThreads = 32 * ResidentTiling::most_warps(kLeaders);

  // `finish(clamps, layer, adds, normalizer, box, y)` is an epilogue as in conv/dense/tiles.cuh.
  template <class Finish>
  __device__ __forceinline__ static void run(const Params& params, Finish finish) {
    const PointwiseLayer &layer = params.layer, &leader = params.leaders[0];
    const int leader_groups = in_groups(layer);
    const Filters own(layer, params.tiling.groups, Slab(dynamic_shared_address()));
    const Filters leaders[] = {
        {leader, kLeaders > 0 ? leader_groups : 0, own.end()},
        {params.leaders[1], kLeaders > 1 ? leader_groups : 0, leaders[0].end()}};
    const Slab slots = leaders[1].end() + own_warp() * ResidentTiling::warp_slabs(kLeaders);
    const Slab spare = slots + ResidentTiling::kSlots;

    wait_for_previous_kernel();
    own.fetch_weights(params.first_channel());
#pragma unroll
    for (int i = 0; i < kLeaders; ++i) leaders[i].fetch_weights(0);
    Ring ring(params, slots);
    own.fill_table(params.first_channel());
#pragma unroll
    for (int i = 0; i < kLeaders; ++i) leaders[i].fill_table(0);
    wait_async_copies<ResidentTiling::kSlots - 1>();
    __syncthreads();

#pragma unroll 1
    for (int tile = params.first_tile(); tile < params.tiles; tile += params.tile_step()) {
      const auto write = [&](int group, BoxValues& y) {
        PanelWords words = {};
        if (layer.residual) ring.read<false>(words);
        finish(std::false_type{}, layer, layer.residual, own.normalizer(group), Box{words}, y);
        store(params, layer, tile, params.first_channel() + group * kGroupSize, words);
      };
      HeldInput held[kLeaders + !kLeaders] = {};
      if constexpr (kHoldsInput) {
        hold(ring, layer, held[0]);
#pragma unroll 1
        for (int group = 0; group < params.own_groups(); ++group) {
          BoxValues y = {};
          own.multiply<T>(group, held[0], y);
          write(group, y);
        }
      } else if constexpr (kLeaders == 0) {
        accumulate(params, own, write, [&](int, PanelWords& input) { ring.read<true>(input); });
      } else {
#pragma unroll
        for (int i = 0; i < kLeaders; ++i) hold(ring, params.leaders[i], held[i]);
        accumulate(params, own, write, [&](int group, PanelWords& input) {
          if constexpr (kLeaders == 2) {
            BoxValues y = {};
            leaders[1].multiply<T>(group, held[1], y);
            leaders[1].normalizer(group).apply(y);
            pack_box<T>(y, input);
            __syncwarp();
            spare.write(input);  // There are no registers to keep it in.
          }
          BoxValues y = {};
          leaders[0].multiply<T>(group, held[0], y);
          if (kLeaders == 2) spare.read(input);
          if (kLeaders == 1 && leader.residual) ring.read<false>(input);
          finish(/*clamps=*/std::true_type{}, leader, kLeaders == 2 || leader.residual,
                 leaders[0].normalizer(group), Box{input}, y);
          hand_on(store(params, leader, tile, group * kGroupSize, input), spare, input);
        });
      }
    }
    wait_async_copies<0>();
  }

 private:
  static constexpr int kGroups = ResidentTiling::most_groups(kLeaders);

  // `find(group, input)` gives each group of the input, and `write(group, y)` takes the output's.
  template <class Write, class Find>
  __device__ __forceinline__ static void accumulate(const Params& params, const Filters& filters,
                                                    Write write, Find find) {
    const int groups = params.own_groups();
    BoxValues sums[kGroups] = {};
#pragma unroll 1
    for (int in_group = 0; in_group < in_groups(params.layer); ++in_group) {
      PanelWords input = {};
      find(in_group, input);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        if (group == 0 || group < groups)
          filters.weights(group, in_group).multiply<T>(input, sums[group]);
      }
    }
#pragma unroll 1
    for (int group = 0; group < groups; ++group) {
      write(group, sums[0]);
      bring_forward(reinterpret_cast<float (&)[32 * kGroups]>(sums), group + 1);
    }
  }

  __device__ __forceinline__ static void hold(Ring& ring, const PointwiseLayer& layer,
                                              HeldInput& input) {
#pragma unroll
    for (int i = 0; i < ResidentTiling::kHeldGroups; ++i) {
      if (i < in_groups(layer)) ring.read<true>(input[i]);
    }
  }

  // The addend, whose place the output takes.
  struct Box {
    using Element = T;
    PanelWords& words;

    __device__ __forceinline__ void read(PanelWords& to) const { copy(words, to); }
    __device__ __forceinline__ void write(const PanelWords& from) const { copy(from, words); }
    __device__ void write_mask(uint32_t) const {}
  };

  __device__ __forceinline__ static void copy(const PanelWords& from, PanelWords& to) {
#pragma unroll
    for (int i = 0; i < 16; ++i) to[i] = from[i];
  }

  // Returns whether the layer has the lane's channels.
  __device__ __forceinline__ static bool store(const Params& params, const PointwiseLayer& layer,
                                               int tile, int channel, const PanelWords& words) {
    const int pixel = params.pixel_of(tile);
    channel += own_channel();
    const int64_t pitch = (layer.out_channels + layer.output_gap) / kLanes<T>;
    uint4* const first = static_cast<uint4*>(layer.output) + pixel * pitch + channel / kLanes<T>;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      store_vector_if(channel < layer.out_channels && pixel + 8 * i < params.pixels,
                      first + 8 * i * pitch, reinterpret_cast<const uint4*>(words)[i]);
    }
    return channel < layer.out_channels;
  }

  // Turns a leader's output into a left operand. An infinite input leaves NaN in the channels past
  // the last, which must not meet the next weights.
  __device__ __forceinline__ static void hand_on(bool has_channels, Slab through,
                                                 PanelWords& words) {
    __syncwarp();
    has_channels ? through.write(words) : through.write({});
    __syncwarp();
    through.read_operand(words);
  }
};

// Calls `function` with a null pointer to the loop.
template <class Function>
void with_loop(const ResidentConv& conv, Function function) {
  with_16_bit_type(conv.dtype, [&](auto element) {
    using T = decltype(element);
    if (conv.leader_count == 2) return function(static_cast<Loop<T, 2>*>(nullptr));
    if (conv.leader_count == 1) return function(static_cast<Loop<T, 1>*>(nullptr));
    if (conv.holds_input()) return function(static_cast<Loop<T, 0, true>*>(nullptr));
    function(static_cast<Loop<T, 0>*>(nullptr));
  });
}

}  // namespace fcb::resident
