// Max pooling on dense channels_last tensors. PyTorch's keeps its input and 8 bytes for each output
// until backward; this keeps one byte.
#pragma once

#include "common/stream.h"
#include "functors/params.h"
#include "ops/channel_tiles.h"

namespace fcb {

struct MaxPool {
  struct Axis {
    int32_t size, kernel, stride, padding;
    Divisor out_size;
    Divisor cells;  // Backward cuts the padded input into cells as long as the stride.
  };

  DType dtype;
  int32_t batch;
  Axis height, width;
  ChannelTiles tiles;
  Divisor vectors;  // Of a pixel.
  int32_t turns;    // In forward, the output pixels of each row of a block's threads.
};

struct MaxPoolResults {
  void* output;
  void* winners;    // Unless it is null: each maximum's tap, counted along the window's rows.
  void* winning_y;  // Likewise, with a pending input: the y that each maximum came from.
};

// Unless `pending` is null, `input` is the y that it finishes, with an activation that clamps.
void launch_max_pool(const Stream& stream, const MaxPool& pool, const void* input,
                     const Normalization* pending, const MaxPoolResults& results);

void launch_max_pool_backward(const Stream& stream, const MaxPool& pool, const void* grad_output,
                              const void* winners, void* grad_input);

}  // namespace fcb
