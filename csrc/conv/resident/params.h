// The resident family: 1x1 layers in 16 bits and channels_last, whose statistics are known and
// whose weights stay in shared memory. conv/resident/loop.cuh has the picture.
#pragma once

#include "conv/pointwise.h"

namespace fcb {

// A slab is 32 pixels, or filters, of one group of 32 channels.
constexpr int kGroupSize = 32, kSlabBytes = kGroupSize * kGroupSize * 2;

FCB_HOST_DEVICE constexpr int groups_of(int channels) { return ceil_div(channels, kGroupSize); }

FCB_HOST_DEVICE int32_t in_groups(const PointwiseLayer& layer) {
  return groups_of(layer.patches.channels);
}

struct ResidentTiling {
  static constexpr int kHeldGroups = 2;  // Of an input that stays in registers.
  static constexpr int kSlots = 2;       // Of each warp's ring. More are no faster.
  static constexpr int kTableBytes = kGroupSize * 2 * sizeof(float);  // For a group.

  // What the registers allow, with so many leaders.
  FCB_HOST_DEVICE static constexpr int most_groups(int leaders) { return leaders == 1 ? 4 : 2; }
  FCB_HOST_DEVICE static constexpr int most_warps(int leaders) { return leaders ? 8 : 16; }
  // With a spare one, through which a leader hands its output on.
  FCB_HOST_DEVICE static constexpr int warp_slabs(int leaders) { return kSlots + (leaders > 0); }

  bool is_backwards;       // It goes through the pixels from the last to the first.
  int32_t groups;          // Of a block's output channels.
  int32_t blocks, grid_m;  // Along the pixels, and along the output channels.
  int32_t warps;
  int32_t shared_bytes;
};

// Its input may be computed on the way, by leaders. The first is the layer that writes that input,
// whose activation clamps, and the second that one's shortcut, which writes nothing.
struct ResidentConv {
  DType dtype;
  PointwiseLayer layer;
  int32_t leader_count = 0;
  PointwiseLayer leaders[2];
  ResidentTiling tiling;

  // Then its groups are computed one by one, and a block may have any number.
  bool holds_input() const {
    return leader_count == 0 && in_groups(layer) <= ResidentTiling::kHeldGroups;
  }
};

// conv_eval.cu
void launch_resident_eval(const Stream& stream, const ResidentConv& conv);

}  // namespace fcb
