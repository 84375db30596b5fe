// What the pools' kernels share.
#pragma once

#include "ops/pool.h"

namespace fcb {

// Of an image, or of its cells.
struct Pixel {
  int sample, row, column;

  __device__ Pixel(int index, const Divisor& height, const Divisor& width) {
    const int line = width.divide(index);
    sample = height.divide(line);
    row = line - sample * height.value, column = index - line * width.value;
  }
};

}  // namespace fcb
