// The chained family, on Hopper: a 1x1 layer and the one that writes its input, its leader, in one
// kernel. conv/chained/loop.cuh has the picture.
#pragma once

#include "conv/pointwise.h"

namespace fcb {

struct ChainedTiling {
  static constexpr int kTilePixels = 2 * kBoxSize;
  static constexpr int kStageFilters = 2 * kBoxSize, kStageBytes = 2 * kBoxBytes;
  static constexpr int kMaxOutBoxes = 4;  // They fill 128 registers of a thread.
  static constexpr int kMinStages = 4, kMaxStages = 8;
  static constexpr int kBuffers = 3;  // Of each warpgroup. More are no faster.

  bool is_backwards;  // It goes through the pixels from the last to the first.
  int32_t tiles, blocks;
  int32_t in_boxes, middle_boxes, out_boxes;  // Of the leader's input, its output, and the layer's.
  int32_t stages;

  // The layer's filters that a block multiplies by, which is 1, 2 or 4 boxes.
  FCB_HOST_DEVICE int32_t product_boxes() const {
    return round_up(out_boxes, out_boxes > 2 ? 2 : 1);
  }
  FCB_HOST_DEVICE int32_t input_bytes() const { return 2 * in_boxes * kBoxBytes; }
  int32_t partials() const { return 2 * blocks; }
  int64_t shared_bytes() const {
    const int64_t table_bytes = int64_t{middle_boxes + out_boxes} * kBoxSize * 2 * sizeof(float);
    return kBarrierBytes + 2 * int64_t{in_boxes} * kBoxBytes + stages * kStageBytes +
           2 * kBuffers * kBoxBytes + table_bytes;
  }
};

// Both are plain matrix products. The leader's statistics are known, and its activation clamps.
struct ChainedConv {
  DType dtype;
  PointwiseLayer leader, layer;
  ChainedTiling tiling;
  uint32_t* mask;  // The leader's, as launch_dense_eval writes it, or null.
};

// conv_eval.cu
void launch_chained_eval(const Stream& stream, const ChainedConv& conv);

// conv_store.cu: the layer writes y, and its moments unless `partials` is null.
void launch_chained_store(const Stream& stream, const ChainedConv& conv, Moments* partials);

}  // namespace fcb
