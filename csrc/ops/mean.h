// The mean of each channel over the image, or global average pool, of a dense channels_last tensor.
#pragma once

#include "common/stream.h"
#include "ops/channel_tiles.h"

namespace fcb {

// A block takes one sample and one tile of its channels.
struct ImageMean {
  DType dtype;
  int32_t batch, pixels;
  ChannelTiles tiles;
};

void launch_mean(const Stream& stream, const ImageMean& mean, const void* input, void* output);

void launch_mean_backward(const Stream& stream, const ImageMean& mean, const void* grad_output,
                          void* grad_input);

}  // namespace fcb
