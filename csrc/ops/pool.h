// Max and average pooling on dense channels_last tensors. PyTorch's max pool keeps its input and 8
// bytes for each output until backward; this keeps one byte.
#pragma once

#include "common/stream.h"
#include "functors/params.h"
#include "ops/channel_tiles.h"

namespace fcb {

// Every window holds a pixel of the image.
struct Windows {
  struct Axis {
    int32_t size, kernel, padding;
    Divisor stride, out_size;
    Divisor cells;  // Backward cuts the padded input into cells as long as the stride.
  };

  DType dtype;
  int32_t batch;
  Axis height, width;
  Divisor vectors;  // Of a pixel.

  // In the max pool's forward: the tiles, and the output pixels of each row of a block's threads.
  ChannelTiles tiles;
  int32_t turns;

  FCB_HOST_DEVICE int32_t out_pixels() const {
    return batch * height.out_size.value * width.out_size.value;
  }
  int32_t cells() const { return batch * height.cells.value * width.cells.value; }
};

struct MaxPoolResults {
  void* output;
  void* winners;    // Unless it is null: each maximum's tap, counted along the window's rows.
  void* winning_y;  // Likewise, with a pending input: the y that each maximum came from.
};

// ops/max_pool.cu. Unless `pending` is null, `input` is the y that it finishes, with an activation
// that clamps.
void launch_max_pool(const Stream& stream, const Windows& pool, const void* input,
                     const Normalization* pending, const MaxPoolResults& results);

void launch_max_pool_backward(const Stream& stream, const Windows& pool, const void* grad_output,
                              const void* winners, void* grad_input);

// What a window's sum is divided by.
struct Average {
  bool counts_padding;
  int32_t divisor;  // Zero for the number of its pixels.
};

// ops/average_pool.cu
void launch_average_pool(const Stream& stream, const Windows& pool, const Average& average,
                         const void* input, void* output);

void launch_average_pool_backward(const Stream& stream, const Windows& pool, const Average& average,
                                  const void* grad_output, void* grad_input);

}  // namespace fcb
