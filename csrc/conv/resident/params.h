// The resident family: 1x1 layers in 16 bits and channels_last, whose statistics are known and
// whose weights stay in shared memory. conv/resident/loop.cuh has the picture.
#pragma once

#include "conv/dense/params.h"

namespace fcb {

// A slab is 32 pixels, or filters, of one group of 32 channels.
constexpr int kGroupSize = 32, kSlabBytes = kGroupSize * kGroupSize * 2;

FCB_HOST_DEVICE constexpr int groups_of(int channels) { return ceil_div(channels, kGroupSize); }

// output = activation(scale * batch_norm(input x weight) + residual)
struct ResidentLayer {
  Patches patches;  // Of one tap.
  int32_t out_channels = 0;
  const void *input, *weight;
  Normalization norm;
  const void* residual;
  int32_t residual_gap;
  bool adds_last;  // The residual comes after the activation.
  void* output;
  int32_t output_gap;

  FCB_HOST_DEVICE int32_t in_groups() const { return groups_of(patches.channels); }
  FCB_HOST_DEVICE int32_t out_groups() const { return groups_of(out_channels); }
};

struct ResidentTiling {
  static constexpr int kLeaderGroups = 2;  // Of each leader's input, which stays in registers.
  static constexpr int kSlots = 2;         // Of each warp's ring. More are no faster.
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
  ResidentLayer layer;
  int32_t leader_count = 0;
  ResidentLayer leaders[2];
  ResidentTiling tiling;
};

// conv_eval.cu
void launch_resident_eval(const Stream& stream, const ResidentConv& conv);

}  // namespace fcb
