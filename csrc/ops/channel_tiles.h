// How the operators between layers share out a dense channels_last tensor. A block takes one tile
// of the channels. Its threads form rows as wide as that, and each keeps one vector of channels.
#pragma once

#include "common/types.h"

namespace fcb {

struct ChannelTiles {
  static constexpr int kThreads = 256;
  static constexpr int kMaxWidth = 32;  // So that there is a thread for each of a tile's channels.

  int32_t vectors;       // Of a pixel. The tensor has fewer than 2^30.
  int32_t count, width;  // The width is in vectors.

  static ChannelTiles of(int32_t vectors, int32_t most_width = kMaxWidth) {
    const int32_t count = ceil_div(vectors, most_width);
    return {vectors, count, ceil_div(vectors, count)};
  }

  FCB_HOST_DEVICE int32_t rows() const { return kThreads / width; }
};

}  // namespace fcb
