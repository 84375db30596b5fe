// Picks the dense convolution's tiles and shares out its shared memory.
#include <algorithm>

#include "conv/dense/tiling.h"

namespace fcb {
namespace {

// The width of the fields of an im2col tensor map.
bool tma_can_walk(int64_t kernel, int64_t stride, int64_t padding, int64_t dilation) {
  return stride <= 8 && padding <= 127 && dilation <= 127 && (kernel - 1) * dilation <= 127;
}

void cut_pixels(int pixel_boxes, int multiprocessors, DenseTiling& tiling) {
  tiling.grid_n = std::clamp(multiprocessors / tiling.grid_m, 1, pixel_boxes);
  tiling.tiles = std::min(
      pixel_boxes, tiling.grid_n * ceil_div(pixel_boxes, tiling.grid_n * DenseTiling::kMaxTileN));
  tiling.tile_n = pixel_boxes / tiling.tiles;
  tiling.longer_tiles = pixel_boxes % tiling.tiles;
}

// The same along strips of squares. False if they cannot serve the convolution.
bool cut_squares(const Patches& patches, int multiprocessors, DenseTiling& tiling) {
  constexpr int kSide = Squares::kSide, kMostHaloBytes = 64 << 10;
  const Patches::Axis &height = patches.height, &width = patches.width;
  Squares& squares = tiling.squares;
  squares.out_height = patches.out_pixels.value / patches.out_width.value;
  const int64_t down = ceil_div(squares.out_height, kSide),
                across = ceil_div(patches.out_width.value, kSide);
  const int64_t strips = patches.batch * across;
  if (height.stride * width.stride > 1 || patches.taps() == 1 ||
      patches.taps() > Squares::kMaxTaps || strips * down >= kIndexLimit / kBoxSize) {
    return false;
  }
  squares.down = Divisor(down), squares.across = Divisor(across), squares.strips = Divisor(strips);
  const int64_t blocks = std::max(multiprocessors / tiling.grid_m, 1);
  const int places =
      std::clamp(blocks / strips, ceil_div<int64_t>(down, DenseTiling::kMaxTileN), down);
  tiling.tiles = places * strips, tiling.grid_n = std::min<int64_t>(blocks, tiling.tiles);
  tiling.tile_n = down / places, tiling.longer_tiles = down % places;

  squares.halo_width = kSide + (width.kernel - 1) * width.dilation;
  squares.halo_height = kSide * ceil_div<int>(down, places) + (height.kernel - 1) * height.dilation;
  squares.halo_bytes =
      round_up(squares.halo_width * squares.halo_height * (kBoxBytes / kBoxSize), 1024);
  for (int tap = 0; tap < patches.taps(); ++tap) {
    squares.tap_pixels[tap] = tap / width.kernel * height.dilation * squares.halo_width +
                              tap % width.kernel * width.dilation;
  }
  return squares.halo_bytes <= kMostHaloBytes;
}

// Stages come first: more than two buffers are no faster, with an addend or without. But a
// shortcut needs one for each of a warpgroup's boxes in a tile.
void share_memory(const DenseWork& work, const DeviceFacts& device, DenseTiling& tiling) {
  const int pixel_boxes = tiling.tile_n + (tiling.longer_tiles > 0);
  const int own_boxes = ceil_div(pixel_boxes * tiling.tile_m, 2);
  const int least_buffers = std::max(work.epilogue == DenseWork::kWithShortcut ? own_boxes : 0, 2);
  const int room =
      device.shared_bytes - kBarrierBytes - Squares::kHalos * tiling.squares.halo_bytes;
  const int buffer_bytes = 2 * (kBoxBytes + tiling.mask_bytes);  // For both warpgroups.
  tiling.stage_bytes = (tiling.tile_m + (tiling.squares ? 0 : pixel_boxes)) * kBoxBytes;
  const int most_stages = tiling.squares ? DenseTiling::kMaxStages : 8;
  const int stages =
      std::min((room - least_buffers * buffer_bytes) / tiling.stage_bytes, most_stages);
  tiling.keeps_weights = tiling.steps <= stages;
  const int rounds = tiling.squares ? 1 : stages / tiling.steps;
  tiling.stages = tiling.keeps_weights ? rounds * tiling.steps : stages;
  tiling.buffers = std::min((room - tiling.stages * tiling.stage_bytes) / buffer_bytes,
                            DenseTiling::kMaxBuffers);
}

// A soft maximum of the busiest block's time and device memory's. Fitted to an H100.
double estimate_cycles(const DenseConv& conv, const DenseWork& work, const DeviceFacts& device,
                       double pixel_load = 1) {
  constexpr double kBoxProductCycles = 142, kBoxLoadCycles = 142, kStraddling = 1.5;
  constexpr double kBoxPrologueCycles = 250, kTileCycles = 320, kStartCycles = 8300;
  const DenseTiling& tiling = conv.tiling;
  const double pixels = conv.terms[0].patches.pixels();
  double box_loads = 0, input_bytes = 0;
  for (int i = 0; i < conv.term_count; ++i) {
    const Patches& patches = conv.terms[i].patches;
    box_loads += patches.steps() * (straddles(patches.channels) ? kStraddling : 1);
    const double image = 1.0 * patches.batch * patches.height.size * patches.width.size;
    input_bytes += 2 * std::min(image, pixels * patches.taps()) * patches.channels;
  }
  const bool adds = work.epilogue == DenseWork::kWithAddend;
  constexpr double kEpilogueCycles[] = {740, 1040, 1500, 610};  // Of a box, by the kind.
  const double box_epilogue =
      kEpilogueCycles[work.epilogue] * (straddles(conv.out_channels) ? kStraddling : 1);
  const auto tile_cycles = [&](int pixel_boxes) {
    const int own_boxes = ceil_div(pixel_boxes * tiling.tile_m, 2);
    const double prologue = work.has_pending_input * ceil_div(pixel_boxes, 2) * kBoxPrologueCycles;
    const double depth = tiling.squares && tiling.is_shallow ? 0.6 : 1;
    const double tensor = tiling.steps * (2 * own_boxes * depth * kBoxProductCycles + prologue);
    const double input = !tiling.squares ? pixel_boxes * pixel_load
                                         : 1.0 * tiling.squares.halo_bytes / kBoxBytes /
                                               conv.terms[0].patches.taps();
    const double boxes = input + (tiling.keeps_weights ? 0 : tiling.tile_m);
    return std::max(tensor, boxes * box_loads * kBoxLoadCycles) + kTileCycles +
           own_boxes * box_epilogue;
  };
  const int rounds = ceil_div(tiling.tiles, tiling.grid_n);
  const int longer_rounds =
      ceil_div(tiling.longer_tiles * tiling.squares.strips.value, tiling.grid_n);
  const double busiest = ceil_div(tiling.grid_m * tiling.grid_n, device.multiprocessors) *
                         (longer_rounds * tile_cycles(tiling.tile_n + 1) +
                          (rounds - longer_rounds) * tile_cycles(tiling.tile_n));
  const double memory =
      1.04 * memory_cycles(input_bytes + 2 * conv.out_channels * pixels * (1 + adds), device);
  return kStartCycles + soft_maximum(busiest, memory);
}

// Unless they are slower than the tiling that the convolution has.
std::optional<Choice<DenseConv>> try_squares(const DenseConv& runs, const DenseWork& work,
                                             const DeviceFacts& device) {
  // What a tap's box costs beside a plain one. cuDNN pays as much, and neither estimate has it.
  constexpr double kIm2colLoad = 1.6;
  DenseConv conv = runs;
  if (conv.term_count > 1 || work.reads_mask ||
      !cut_squares(conv.terms[0].patches, device.multiprocessors, conv.tiling)) {
    return std::nullopt;
  }
  share_memory(work, device, conv.tiling);
  const double cycles = estimate_cycles(conv, work, device);
  if (cycles >= estimate_cycles(runs, work, device, kIm2colLoad)) return std::nullopt;
  return {{conv, std::min(cycles, estimate_cycles(runs, work, device))}};
}

}  // namespace

const char* dense_obstacle(const LayerFacts& layer, const DeviceFacts& device) {
  const ConvShape& shape = layer.shape;
  if (!device.wgmma) return "the dense kernels need a Hopper GPU";
  if (layer.dtype == DType::kFloat32) return "the dense kernels need a 16-bit type";
  if (!layer.channels_last) return "the dense kernels need channels_last";
  if (layer.groups != 1) return "the convolution is grouped";
  if (shape.in_channels % 8 != 0 || shape.out_channels % 8 != 0) {
    return "the dense kernels need multiples of 8 channels";
  }
  if (!tma_can_walk(shape.kernel_height, shape.stride_height, shape.padding_height,
                    layer.dilation_height) ||
      !tma_can_walk(shape.kernel_width, shape.stride_width, shape.padding_width,
                    layer.dilation_width)) {
    return "the dense kernels need a stride of at most 8, and a filter and padding below 128";
  }
  const int64_t depth = shape.in_channels * shape.kernel_height * shape.kernel_width;
  if (std::max({layer.values_per_channel(), shape.batch * shape.in_height * shape.in_width,
                depth}) >= kIndexLimit) {
    return "the tensors are too large for the dense kernels' 32-bit indices";
  }
  return nullptr;
}

DenseConv describe_dense(const LayerFacts& layer) {
  const ConvShape& shape = layer.shape;
  const auto axis = [](auto... values) { return Patches::Axis{static_cast<int32_t>(values)...}; };
  DenseConv conv{layer.dtype, static_cast<int32_t>(shape.out_channels), 1};
  Patches& patches = conv.terms[0].patches;
  patches.batch = shape.batch, patches.channels = shape.in_channels;
  patches.height = axis(shape.in_height, shape.kernel_height, shape.stride_height,
                        shape.padding_height, layer.dilation_height);
  patches.width = axis(shape.in_width, shape.kernel_width, shape.stride_width, shape.padding_width,
                       layer.dilation_width);
  patches.out_pixels = Divisor(shape.out_pixels()), patches.out_width = Divisor(shape.out_width);
  patches.is_matrix = patches.taps() == 1 && shape.stride_height * shape.stride_width == 1 &&
                      shape.padding_height + shape.padding_width == 0;
  return conv;
}

std::optional<DenseConv> describe_dense_dgrad(const LayerFacts& layer) {
  LayerFacts reverse = layer;
  const ConvShape& shape = layer.shape;
  ConvShape& turned = reverse.shape;
  std::swap(turned.in_channels, turned.out_channels);
  turned.in_height = shape.out_height, turned.in_width = shape.out_width;
  turned.stride_height = turned.stride_width = 1;
  turned.padding_height = (shape.kernel_height - 1) * layer.dilation_height - shape.padding_height;
  turned.padding_width = (shape.kernel_width - 1) * layer.dilation_width - shape.padding_width;
  if (shape.stride_height * shape.stride_width == 1) {
    turned.out_height = shape.in_height, turned.out_width = shape.in_width;
  } else if (shape.kernel_height * shape.kernel_width > 1) {
    return std::nullopt;
  }
  const int64_t depth = turned.in_channels * shape.kernel_height * shape.kernel_width;
  if (std::min(turned.padding_height, turned.padding_width) < 0 || depth >= kIndexLimit) {
    return std::nullopt;
  }
  return describe_dense(reverse);
}

Choice<DenseConv> plan_dense(DenseConv conv, const DenseWork& work, const DeviceFacts& device) {
  DenseTiling& tiling = conv.tiling = {};
  tiling.mask_bytes = work.reads_mask ? kBoxMaskBytes : 0;
  tiling.is_shallow = true;
  for (int i = 0; i < conv.term_count; ++i) {
    const Patches& patches = conv.terms[i].patches;
    tiling.steps += patches.steps();
    tiling.is_shallow &= patches.channels <= kBoxSize / 2;
  }
  const auto with_tile_m = [&](int tile_m) -> Choice<DenseConv> {
    tiling.tile_m = tile_m, tiling.grid_m = ceil_div(conv.out_channels, tile_m * kBoxSize);
    cut_pixels(conv.terms[0].patches.pixel_boxes(), device.multiprocessors, tiling);
    share_memory(work, device, tiling);
    if (const auto squares = try_squares(conv, work, device)) return *squares;
    return {conv, estimate_cycles(conv, work, device)};
  };
  // A tile_m of 2 leaves warpgroups idle if the boxes are odd, and multiprocessors if they are few.
  const int boxes = ceil_div(conv.out_channels, kBoxSize);
  const bool are_few =
      int64_t{boxes} * conv.terms[0].patches.pixel_boxes() <= device.multiprocessors;
  if (boxes == 1 || (boxes % 2 == 0 && !are_few)) return with_tile_m(std::min(boxes, 2));
  const auto narrow = with_tile_m(1), wide = with_tile_m(2);
  return narrow.cycles < wide.cycles ? narrow : wide;
}

}  // namespace fcb
