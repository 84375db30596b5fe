// The dense convolution, in channels_last. conv/dense/tiles.cuh has the picture.
#pragma once

#include "conv/params.h"
#include "sweep/passes.h"

namespace fcb {

// A box is 64 pixels, or filters, of 64 channels. In 16 bits it fills one panel of shared memory.
constexpr int kBoxSize = 64;
constexpr int kBoxBytes = kBoxSize * kBoxSize * 2, kPanelBytes = kBoxBytes;
constexpr int kRowBytes = kPanelBytes / kBoxSize;  // Of a panel on wgmma.

// TMA is slow on a row that it must fill up with zeros. So a narrow tensor's
// rows are loaded short: they keep their pitch in shared memory, and the rest stays as it was.
FCB_HOST_DEVICE constexpr int loaded_bytes(int channels, int element_bytes, int pitch = kRowBytes) {
  return channels < pitch / element_bytes ? channels * element_bytes : pitch;
}

// The most that the loops on mma.sync have. Their sums fill half of a thread's registers.
constexpr int kMmaTileN = 2, kMmaStages = 4, kMmaBlocksPerSm = 2;

// Rows that straddle cache lines take the L2 cache longer.
constexpr bool straddles(int channels) {
  return channels % kBoxSize != 0 && kBoxSize % channels != 0;
}

// Room for a kernel's barriers, in front of boxes that start on the swizzle's period.
constexpr int kBarrierBytes = 1024;

// A channels_last tensor as a convolution sees it: a row of taps for each output pixel.
struct Patches {
  struct Axis {
    int32_t size = 1, kernel = 1, stride = 1, padding = 0, dilation = 1;
  };

  int32_t batch, channels;
  Axis height, width;
  Divisor out_pixels, out_width, row_taps;
  bool is_matrix = true;  // Each output pixel sees its own input pixel, and nothing else.
  int32_t gap = 0;  // Elements after each pixel, in a tensor that is some channels of a wider one.

  FCB_HOST_DEVICE int32_t pixels() const { return batch * out_pixels.value; }
  int32_t out_height() const { return out_pixels.value / out_width.value; }
  FCB_HOST_DEVICE int32_t pixel_boxes() const { return ceil_div(pixels(), kBoxSize); }
  FCB_HOST_DEVICE int32_t channel_boxes() const { return ceil_div(channels, kBoxSize); }
  FCB_HOST_DEVICE int32_t taps() const { return height.kernel * width.kernel; }
  bool is_pointwise() const { return taps() == 1 && height.padding + width.padding == 0; }
  // On wgmma, for elements of so many bytes.
  FCB_HOST_DEVICE int32_t steps(int32_t bytes) const {
    return taps() * ceil_div(channels, kRowBytes / bytes);
  }

  static Patches matrix(int32_t pixels, int32_t channels) { return {pixels, channels}; }
};

// A gradient with one row for each cell of the strides. A strided 1x1 convolution sees the first
// pixel of a cell, and an average pool all of them.
struct Subsampling {
  Divisor pixels, width;  // Of the image.
  Divisor stride_height, stride_width;
  bool sees_cells = false;  // Then the image has whole cells, and at most kBoxSize across.
  float weight = 1;         // Of a row, in the gradient of a pixel that is seen.

  struct Place {
    int32_t row;  // Of a pixel that is not seen, that of the next one which is.
    bool is_seen;
  };

  FCB_HOST_DEVICE bool skips_pixels() const { return stride_height.value * stride_width.value > 1; }

  FCB_HOST_DEVICE Place place_of(int32_t pixel) const {
    const auto seen_before = [](const Divisor& stride, int32_t position) {
      return stride.divide(position + stride.value - 1);
    };
    if (sees_cells) {
      const int32_t line = width.divide(pixel), across = stride_width.divide(width.value);
      return {stride_height.divide(line) * across + stride_width.divide(pixel - line * width.value),
              true};
    }
    const int32_t sample = pixels.divide(pixel), rest = pixel - sample * pixels.value;
    const int32_t row = width.divide(rest), column = rest - row * width.value;
    const int32_t rows = seen_before(stride_height, row);
    const int32_t columns = seen_before(stride_width, column);
    const bool in_seen_row = rows * stride_height.value == row;
    const int32_t all_rows = sample * seen_before(stride_height, width.divide(pixels.value)) + rows;
    return {all_rows * seen_before(stride_width, width.value) + (in_seen_row ? columns : 0),
            in_seen_row && columns * stride_width.value == column};
  }

  // The least row of the box that starts at this pixel. Its rows lie within kBoxSize of that.
  FCB_HOST_DEVICE int32_t first_row(int32_t pixel) const {
    const int32_t own = place_of(pixel).row, next_line = (width.divide(pixel) + 1) * width.value;
    if (!sees_cells || next_line - pixel >= kBoxSize) return own;
    const int32_t below = place_of(next_line).row;
    return below < own ? below : own;
  }
};

// In the dgrad of a strided filter, the pixels that have the same place in their cell of the
// strides are a phase. Each phase is a convolution of grad_y with no stride, over its own taps.
// The Patches have a pixel for each cell, and the taps of all phases, in reverse.
struct Phases {
  static constexpr int kMaxStride = 2, kMaxCount = kMaxStride * kMaxStride;

  struct Axis {
    int32_t stride = 1;
    int32_t lead = 0;  // The first tap of the first phase.

    FCB_HOST_DEVICE int32_t cells(int32_t pixels) const {
      return stride > 1 ? (pixels + 1) / 2 : pixels;
    }
    // The phase's other taps follow at the stride.
    FCB_HOST_DEVICE int32_t first_tap(int32_t phase) const { return lead ^ phase; }
    FCB_HOST_DEVICE int32_t taps(int32_t phase, int32_t kernel) const {
      return cells(kernel - first_tap(phase));
    }
    // Of the pixel that a tap sees, from the window's corner.
    FCB_HOST_DEVICE int32_t distance(int32_t tap) const { return cells(tap - lead); }
  };

  Axis height, width;

  FCB_HOST_DEVICE int32_t count() const { return height.stride * width.stride; }
  FCB_HOST_DEVICE int32_t row(int32_t phase) const { return width.stride > 1 ? phase / 2 : phase; }
  FCB_HOST_DEVICE int32_t column(int32_t phase) const { return phase & (width.stride - 1); }
  FCB_HOST_DEVICE int32_t taps(int32_t phase, const Patches& patches) const {
    return height.taps(row(phase), patches.height.kernel) *
           width.taps(column(phase), patches.width.kernel);
  }

  // Whether a row of such a share is a cell of theirs.
  bool match(const Subsampling& share) const {
    return share.stride_height.value == height.stride && share.stride_width.value == width.stride;
  }
  // Of a share that matches, or has all pixels.
  FCB_HOST_DEVICE static bool is_seen(int32_t phase, const Subsampling& share) {
    return phase == 0 || share.sees_cells || !share.skips_pixels();
  }
};

// A bit for each element, in the threads' own order: words of
// [pixel box][channel box][thread of a warpgroup].
constexpr int kBoxMaskBytes = kBoxSize * kBoxSize / 8;

// Without a stride, a pixel box may be a square of the image, and a tile some squares below each
// other. Their input is loaded once, with the halo that the filter adds, and not for each tap.
// Squares are numbered down each strip of the image, and so are the tiles' places.
struct Squares {
  static constexpr int kSide = 8;

  int32_t halo_bytes = 0;  // Zero where pixel boxes are runs of pixels.
  int32_t halo_width, halo_height;
  Divisor halo_columns;  // The same as halo_width.
  int32_t out_height;
  Divisor down, across;  // Squares of an image.
  Divisor strips;        // Of all images.
  int32_t to_next_row;   // Pixels from the last tap of a filter's row to the first of the next.

  FCB_HOST_DEVICE explicit operator bool() const { return halo_bytes > 0; }
};

// M is the output channels and N the pixels. Tiles are measured in boxes.
struct DenseTiling {
  static constexpr int kMaxTileN = 4;  // So many boxes fill 128 registers of a thread.
  static constexpr int kMaxStages = 12;
  static constexpr int kMaxBuffers = 8;
  static constexpr int kMaxSplitK = 4;
  static constexpr int kSideSlots = 2;  // Of the ring beside the stages, for halos or a factor.
  static constexpr int kMaxPendingTaps = 32;  // Each is a bit of a word.
  // With a factor: its boxes of channels, and a warpgroup's of pixels. They share the registers.
  static constexpr int kMaxFactorBoxes = 2, kMaxOwnBoxesWithFactor = 2;

  bool wgmma;         // Which main loop it is for.
  bool is_backwards;  // It goes through the pixels from the last to the first.
  int32_t tile_m;     // 1 or 2.
  int32_t grid_m;     // The grid's width. A block keeps to one tile's output channels.
  int32_t grid_n;     // The grid's height. A column's blocks take turns along the pixels.

  int32_t tiles;                 // Along N.
  int32_t tile_n, longer_tiles;  // The first tiles, of each strip, have one box more.
  int32_t stages, stage_bytes;

  // The rest is for wgmma alone.
  Squares squares;
  int32_t steps;        // Of a tile's product.
  int32_t split_k = 1;  // The blocks that share them. If several do, they have one box in all.
  bool is_shallow;      // No input has more than half a row of channels.
  bool clears_inputs;   // The product reaches past the end of a short row.
  int32_t input_row_bytes[2];  // That are loaded, for each term.
  bool keeps_weights;          // Each stage always gets the same weights, so they are loaded once.

  bool takes_turns;  // With squares. A tile of several halos needs both warpgroups to free a slot.
  int32_t buffers;   // Of each warpgroup, for its output.
  int32_t buffer_bytes;
  int32_t mask_bytes;    // That come with each buffer.
  int32_t table_bytes;   // For a pending input.
  int32_t factor_boxes;  // Of channels.
  int32_t side_bytes;    // A tile's halo, or its pixels of the factor.

  FCB_HOST_DEVICE int32_t split_bytes() const { return (split_k - 1) * 2 * kBoxBytes; }
  int32_t partials() const { return wgmma ? grid_n * (2 / tile_m) : grid_n; }
  int32_t shared_bytes() const {
    return wgmma * kBarrierBytes + stages * stage_bytes +
           2 * buffers * (buffer_bytes + mask_bytes) + kSideSlots * side_bytes + split_bytes() +
           table_bytes;
  }
};

// One or two convolutions, which a dgrad adds up. Weights are [out_channels][taps][in_channels],
// and dense. A dgrad reads its layer's weights as they are, so there the two kinds of channels
// change places. But see needs_turned_weights.
struct DenseConv {
  struct Term {
    Patches patches;
    const void* input;
    const void* weight;
  };

  DType dtype;
  int32_t out_channels;
  int32_t term_count;
  Term terms[2];
  DenseTiling tiling;
  void* output;
  int32_t output_gap;  // As in Patches.

  // A narrow matrix product fills its boxes by taking so many pixels for one, a power of two. The
  // sizes above are then those of the wider product, whose weights are block-diagonal.
  int32_t stack = 1;

  // More weights for the last term, which is added again with them if a flag on the device says so.
  struct {
    const void* weight;
    const uint32_t* is_wanted;
  } remainder;

  Phases phases;  // There are several only on wgmma, in 16 bits, with one term.

  // wgmma cannot transpose TF32, so such a dgrad's weights must be laid out as a fprop's are.
  bool needs_turned_weights() const { return tiling.wgmma && dtype == DType::kFloat32; }

  // For each of the layer's own channels.
  int32_t partials() const { return stack * tiling.partials(); }
};

// A matrix with a row for each of a dgrad's pixels. conv/dense/factor.cuh multiplies by it.
struct DenseFactor {
  const void* data = nullptr;
  int32_t channels = 0, gap = 0;
  bool is_pending = false;    // On wgmma alone.
  float* partials = nullptr;  // As a DenseWgrad's, with a split_k of tiling.partials().
};

struct DenseResidual {
  const void* data = nullptr;
  int32_t gap = 0;
  bool after_activation = false;
  // With two terms there is no data. The residual is the first term, normalised with this.
  Normalization of_shortcut;
};

// conv_eval.cu: output = activation(scale * batch_norm(y) + residual). Unless `mask` is null, it
// gets a bit wherever the activation, which must clamp, has a derivative of 1.
void launch_dense_eval(const Stream& stream, const DenseConv& conv, const Normalization& norm,
                       const DenseResidual& residual, void* mask);

// conv_store.cu: writes y, and its moments unless `partials` is null.
void launch_dense_store(const Stream& stream, const DenseConv& conv, Moments* partials);

// conv_store.cu: the same on the y that `pending` finishes, whose activation must be one that
// clamps.
void launch_dense_store_pending(const Stream& stream, const DenseConv& conv,
                                const Normalization& pending, Moments* partials);

// conv_recompute.cu: for a 1x1 layer, output = grad_output * activation'(scale * batch_norm(y)).
void launch_dense_derivative(const Stream& stream, const DenseConv& conv, const Normalization& norm,
                             const void* grad_output);

}  // namespace fcb
