// What the dense family's two main loops share: their modes, their tiles, and their epilogues'
// form.
//
// Both compute y transposed, weights times pixels, so that a thread keeps its channels throughout:
// their coefficients and moments stay in its registers. So M is the output channels and N the
// pixels, and both are counted in boxes of 64. A tile is tile_m x tile_n boxes.
//
// A loop's `run` takes an epilogue as three functions:
//
//   start(channel)                  returns a state for the box of channels that starts there
//   finish(state, box, y)           turns a box of the product into a box of the output
//   end(state, channel, partial)    may write that row of a table of tiling.partials() results
//
// The addend is a tensor of the output's size that the epilogue reads, such as the residual.
// `finish` finds it with box.read, and leaves the output with box.write, after which the box is
// gone. With a shortcut, `make_addend(state, box, y)` has written it first.
#pragma once

#include "conv/dense/params.h"

namespace fcb {

enum class DenseMode {
  kFprop,
  kPendingFprop,     // A Normalization is first applied to each box of the input.
  kPendingTaps,      // The same on wgmma in 16 bits, with several taps or with padding.
  kWithShortcut,     // The first term is a product of its own, which makes the addend.
  kDgrad,            // The weights are transposed, and their taps reversed.
  kPendingDgrad,     // On wgmma in 16 bits. The second term's input is pending.
  kDgradWithFactor,  // In 16 bits. Each box can be multiplied by the factor's rows for its pixels.
  kDgradInPhases,    // A tile is a product for each of the Phases, one after the other.
};

struct DenseAddend {
  const void* data = nullptr;
  int32_t gap = 0;
  Subsampling subsampling;     // The pixels that it has rows for.
  const void* mask = nullptr;  // Its words come with a dgrad's addend.
};

struct DenseParams {
  DenseConv conv;
  DenseAddend addend;
  Normalization pending;     // Of an input, or of the factor.
  uint32_t* mask = nullptr;  // Of the output, which box.write_mask fills.
  DenseFactor factor;
};

// A range of pixel boxes.
struct DenseTile {
  int pixel_box, pixel_boxes;

  DenseTile() = default;
  __device__ DenseTile(int pixel_box, int pixel_boxes)
      : pixel_box(pixel_box), pixel_boxes(pixel_boxes) {}
  __device__ DenseTile(const DenseTiling& tiling, int index) {
    if (tiling.is_backwards) index = tiling.tiles - 1 - index;
    const Squares& squares = tiling.squares;  // Runs of pixels are all one strip.
    const int place = squares.strips.divide(index), strip = index - place * squares.strips.value;
    pixel_box =
        strip * squares.down.value + place * tiling.tile_n + min(place, tiling.longer_tiles);
    pixel_boxes = tiling.tile_n + (place < tiling.longer_tiles);
  }
};

// The input pixel that the first tap of an output pixel sees. In a matrix, `sample` is the row.
struct Corner {
  int sample, row, column;

  Corner() = default;
  __device__ Corner(const Patches& patches, int pixel) : sample(pixel), row(0), column(0) {
    if (patches.is_matrix) return;
    sample = patches.out_pixels.divide(pixel);
    pixel -= sample * patches.out_pixels.value;
    const int out_row = patches.out_width.divide(pixel);
    row = out_row * patches.height.stride - patches.height.padding;
    column =
        (pixel - out_row * patches.out_width.value) * patches.width.stride - patches.width.padding;
  }
};

// The input's row that a tap of an output pixel sees, or -1 for padding and from the `end` on.
__device__ __forceinline__ int input_row(const Patches& patches, int pixel, int end, int tap = 0) {
  if (pixel >= end) return -1;
  if (patches.is_matrix) return pixel;
  const Patches::Axis &height = patches.height, &width = patches.width;
  const Corner corner(patches, pixel);
  const int down = patches.row_taps.divide(tap);
  const uint32_t row = corner.row + down * height.dilation;
  const uint32_t column = corner.column + (tap - down * width.kernel) * width.dilation;
  if (row >= height.size || column >= width.size) return -1;
  return (corner.sample * height.size + row) * width.size + column;
}

// For an epilogue that has nothing to leave.
struct NoEnd {
  template <class State>
  __device__ void operator()(const State&, int, int) const {}
};

}  // namespace fcb
