// Picks the tiles of the loops on wgmma, and shares out their shared memory.
#include <algorithm>

#include "conv/dense/tiling.h"

namespace fcb::wgmma {
namespace {

// As cut_pixels, along strips of squares. False if they cannot serve the convolution.
bool cut_squares(const Patches& patches, int multiprocessors, DenseTiling& tiling) {
  constexpr int kSide = Squares::kSide, kMostHaloBytes = 64 << 10;
  const Patches::Axis &height = patches.height, &width = patches.width;
  Squares& squares = tiling.squares;
  squares.out_height = patches.out_height();
  const int64_t down = ceil_div(squares.out_height, kSide),
                across = ceil_div(patches.out_width.value, kSide);
  const int64_t strips = patches.batch * across;
  if (height.stride * width.stride > 1 || patches.taps() == 1 ||
      std::max(squares.out_height, patches.out_width.value) < kSide - 1 ||
      strips * down >= kIndexLimit / kBoxSize) {
    return false;
  }
  squares.down = Divisor(down), squares.across = Divisor(across), squares.strips = Divisor(strips);
  const int64_t blocks = std::max(multiprocessors / tiling.grid_m, 1);
  const int places =
      std::clamp(blocks / strips, ceil_div<int64_t>(down, DenseTiling::kMaxTileN), down);
  tiling.tiles = places * strips, tiling.grid_n = std::min<int64_t>(blocks, tiling.tiles);
  tiling.tile_n = down / places, tiling.longer_tiles = down % places;

  squares.halo_width = kSide + (width.kernel - 1) * width.dilation;
  squares.halo_columns = Divisor(squares.halo_width);
  squares.halo_height = kSide * ceil_div<int>(down, places) + (height.kernel - 1) * height.dilation;
  squares.halo_bytes = round_up(squares.halo_width * squares.halo_height * kRowBytes, 1024);
  tiling.side_bytes = squares.halo_bytes;
  squares.to_next_row = height.dilation * squares.halo_width - (width.kernel - 1) * width.dilation;
  return squares.halo_bytes <= kMostHaloBytes;
}

// Stages come first: more than two buffers are no faster, with an addend or without. But a
// shortcut needs one for each of a warpgroup's boxes in a tile. A pending input holds each stage
// longer, so there a fourth stage comes even before a second buffer.
void share_memory(const DenseWork& work, const DeviceFacts& device, DenseTiling& tiling) {
  const int pixel_boxes = tiling.tile_n + (tiling.longer_tiles > 0);
  const int own_boxes = ceil_div(pixel_boxes * tiling.tile_m, 2);
  if (tiling.factor_boxes) tiling.side_bytes = pixel_boxes * tiling.factor_boxes * kBoxBytes;
  const int room = device.shared_bytes - kBarrierBytes -
                   DenseTiling::kSideSlots * tiling.side_bytes - tiling.split_bytes() -
                   tiling.table_bytes;
  const int buffer_bytes = 2 * (tiling.buffer_bytes + tiling.mask_bytes);  // For both warpgroups.
  tiling.stage_bytes = (tiling.tile_m + (tiling.squares ? 0 : pixel_boxes)) * kBoxBytes;
  const int most_stages = tiling.squares ? DenseTiling::kMaxStages : 8;
  const auto stages_beside = [&](int buffers) {
    return std::min((room - buffers * buffer_bytes) / tiling.stage_bytes, most_stages);
  };
  const int least_buffers = std::max(work.epilogue == DenseWork::kWithShortcut ? own_boxes : 0, 2);
  const bool activates_stages = work.has_pending_input && !work.is_dgrad && !tiling.squares;
  const int stages =
      std::max(stages_beside(least_buffers), activates_stages ? std::min(stages_beside(1), 4) : 0);
  tiling.keeps_weights = tiling.steps <= stages;
  const int rounds = tiling.squares ? 1 : stages / tiling.steps;
  tiling.stages = tiling.keeps_weights ? rounds * tiling.steps : stages;
  tiling.buffers = std::min((room - tiling.stages * tiling.stage_bytes) / buffer_bytes,
                            DenseTiling::kMaxBuffers);
}

// Of activating a tile's pending input or factor. Each warpgroup has half of the boxes.
double prologue_cycles(const DenseConv& conv, int pixel_boxes) {
  constexpr double kBoxCycles = 250, kPaddedBoxCycles = 400;
  const DenseTiling& tiling = conv.tiling;
  const Patches& patches = conv.terms[conv.term_count - 1].patches;
  if (tiling.factor_boxes) return ceil_div(tiling.factor_boxes * pixel_boxes, 2) * kBoxCycles;
  if (tiling.squares)
    return patches.channel_boxes() * 0.5 * tiling.side_bytes / kBoxBytes * kPaddedBoxCycles;
  return patches.steps(2) * ceil_div(pixel_boxes, 2) *
         (patches.is_pointwise() ? kBoxCycles : kPaddedBoxCycles);
}

// A soft maximum of the busiest block's time and device memory's. Fitted to an H100.
double estimate_cycles(const DenseConv& conv, const DenseWork& work, const DeviceFacts& device,
                       double pixel_load = 1) {
  constexpr double kBoxProductCycles = 142, kBoxLoadCycles = 142, kStraddling = 1.5;
  constexpr double kTileCycles = 320, kStartCycles = 8300;
  const DenseTiling& tiling = conv.tiling;
  const double pixels = conv.terms[0].patches.pixels();
  const int bytes = element_bytes(conv.dtype), phases = conv.phases.count();
  const auto straddling = [&](int channels) {
    return straddles(channels * bytes / 2) ? kStraddling : 1;
  };
  double box_loads = 0, input_bytes = 0;
  for (int i = 0; i < conv.term_count; ++i) {
    const Patches& patches = conv.terms[i].patches;
    box_loads += patches.steps(bytes) * straddling(patches.channels);
    const double image = 1.0 * patches.batch * patches.height.size * patches.width.size;
    input_bytes += bytes * std::min(image, pixels * patches.taps()) * patches.channels;
  }
  input_bytes += bytes * pixels * conv.stack * work.factor_channels;
  if (work.is_dgrad && tiling.table_bytes)
    input_bytes -= bytes * pixels * conv.out_channels;  // That is the addend too.
  const bool adds = work.epilogue == DenseWork::kWithAddend;
  constexpr double kEpilogueCycles[] = {740, 1040, 1500, 610};  // Of a box, by the kind.
  const double box_epilogue =
      kEpilogueCycles[work.epilogue] * straddling(conv.out_channels) +
      (tiling.factor_boxes ? (1 + tiling.factor_boxes) * kBoxProductCycles : 0);
  const auto tile_cycles = [&](int pixel_boxes) {
    const int own_boxes = ceil_div(pixel_boxes * tiling.tile_m, 2);
    const double prologue = work.has_pending_input ? prologue_cycles(conv, pixel_boxes) : 0;
    const double depth = tiling.squares && tiling.is_shallow ? 0.6 : 1;
    const double tensor = tiling.steps * 2 * own_boxes * depth * kBoxProductCycles + prologue;
    const double input = !tiling.squares ? pixel_boxes * pixel_load
                                         : 1.0 * tiling.squares.halo_bytes / kBoxBytes /
                                               conv.terms[0].patches.taps();
    const double boxes = input + (tiling.keeps_weights ? 0 : tiling.tile_m);
    const double merge = tiling.split_k > 1 ? 1000 + 400 * tiling.split_k : 0;
    return std::max(tensor, boxes * box_loads * kBoxLoadCycles) / tiling.split_k + merge +
           phases * (kTileCycles + own_boxes * box_epilogue);
  };
  const int rounds = ceil_div(tiling.tiles, tiling.grid_n);
  const int longer_rounds =
      ceil_div(tiling.longer_tiles * tiling.squares.strips.value, tiling.grid_n);
  const double busiest = ceil_div(tiling.grid_m * tiling.grid_n, device.multiprocessors) *
                         (longer_rounds * tile_cycles(tiling.tile_n + 1) +
                          (rounds - longer_rounds) * tile_cycles(tiling.tile_n));
  const double output_bytes = bytes * pixels * phases * conv.out_channels;
  const double memory = 1.04 * memory_cycles(input_bytes + output_bytes * (1 + adds), device);
  return kStartCycles + soft_maximum(busiest, memory);
}

// Unless they are slower than the tiling that the convolution has.
std::optional<Choice<DenseConv>> try_squares(const DenseConv& runs, DenseWork work,
                                             const DeviceFacts& device) {
  // What a tap's box costs beside a plain one. cuDNN pays as much, and neither estimate has it.
  constexpr double kIm2colLoad = 1.6;
  DenseConv conv = runs;
  if (conv.term_count > 1 || conv.phases.count() > 1 || work.has_mask || work.factor_channels ||
      !cut_squares(conv.terms[0].patches, device.multiprocessors, conv.tiling)) {
    return std::nullopt;
  }
  conv.tiling.takes_turns = conv.tiling.steps == conv.terms[0].patches.taps();
  share_memory(work, device, conv.tiling);
  const double cycles = estimate_cycles(conv, work, device);
  // The choice is that of a written input, which keeps the order of the sums.
  work.has_pending_input = false;
  const double plain = estimate_cycles(conv, work, device);
  if (plain >= estimate_cycles(runs, work, device, kIm2colLoad)) return std::nullopt;
  return {{conv, cycles - plain + std::min(plain, estimate_cycles(runs, work, device))}};
}

// Where each box of the output has a block, and most multiprocessors have none.
void try_split_k(DenseConv conv, const DenseWork& work, const DeviceFacts& device,
                 Choice<DenseConv>& best) {
  DenseTiling& tiling = conv.tiling;
  if (work.is_dgrad || work.has_pending_input || conv.term_count > 1 || tiling.tile_m > 1) return;
  const int64_t boxes = int64_t{tiling.grid_m} * conv.terms[0].patches.pixel_boxes();
  // A cluster needs its multiprocessors side by side, so it cannot count on all.
  for (tiling.split_k = 2; tiling.split_k <= std::min(tiling.steps, DenseTiling::kMaxSplitK) &&
                           4 * boxes * tiling.split_k <= 3 * device.multiprocessors;
       tiling.split_k *= 2) {
    share_memory(work, device, tiling);
    const double cycles = estimate_cycles(conv, work, device);
    if (cycles < best.cycles) best = {conv, cycles};
  }
}

}  // namespace

Choice<DenseConv> plan(DenseConv conv, const DenseWork& work, const DeviceFacts& device) {
  DenseTiling& tiling = conv.tiling = {/*wgmma=*/true};
  tiling.mask_bytes = work.has_mask ? kBoxMaskBytes : 0;
  const int bytes = element_bytes(conv.dtype);
  tiling.buffer_bytes = kBoxSize * kBoxSize * bytes;
  tiling.is_shallow = true;
  for (int i = 0; i < conv.term_count; ++i) {
    const Patches& patches = conv.terms[i].patches;
    tiling.steps += patches.steps(bytes);
    tiling.is_shallow &= patches.channels <= kRowBytes / 2 / bytes;
  }
  for (int i = 0; i < conv.term_count; ++i) {
    // Two terms share the stages. An infinity left there by one would reach other pixels through
    // the other. That is harmless in the Gram route's dgrad, whose weights have it anyway.
    const bool is_whole = work.epilogue == DenseWork::kWithShortcut;
    tiling.input_row_bytes[i] =
        is_whole ? kRowBytes : loaded_bytes(conv.terms[i].patches.channels, bytes);
    tiling.clears_inputs |= tiling.input_row_bytes[i] < kRowBytes / (tiling.is_shallow ? 2 : 1);
  }
  if (work.has_pending_input && !work.factor_channels)
    tiling.table_bytes =
        conv.terms[conv.term_count - 1].patches.channel_boxes() * kBoxSize * kVectorBytes;
  tiling.factor_boxes = ceil_div(conv.stack * work.factor_channels, kBoxSize);
  const auto with_tile_m = [&](int tile_m) -> Choice<DenseConv> {
    tiling.tile_m = tile_m, tiling.grid_m = ceil_div(conv.out_channels, tile_m * kBoxSize);
    const bool lacks_registers = tiling.factor_boxes * tile_m > 1;
    const bool lacks_stages = tile_m == 2 && bytes > 2 && work.epilogue == DenseWork::kWithShortcut;
    cut_pixels(conv.terms[0].patches.pixel_boxes(),
               lacks_registers || lacks_stages ? DenseTiling::kMaxOwnBoxesWithFactor
                                               : DenseTiling::kMaxTileN,
               device.multiprocessors, tiling);
    share_memory(work, device, tiling);
    auto best = try_squares(conv, work, device)
                    .value_or(Choice<DenseConv>{conv, estimate_cycles(conv, work, device)});
    try_split_k(conv, work, device, best);
    return best;
  };
  // A tile_m of 2 leaves warpgroups idle if the boxes are odd, and multiprocessors if they are few.
  const int boxes = ceil_div(conv.out_channels, kBoxSize);
  const bool are_few =
      int64_t{boxes} * conv.terms[0].patches.pixel_boxes() <= device.multiprocessors;
  if (boxes == 1 || (boxes % 2 == 0 && !are_few)) return with_tile_m(std::min(boxes, 2));
  const auto narrow = with_tile_m(1), wide = with_tile_m(2);
  return narrow.cycles < wide.cycles ? narrow : wide;
}

Choice<DenseWgrad> plan(DenseWgrad wgrad, LeftOperand operand, const DeviceFacts& device) {
  cut_channels(DenseWgrad::kMaxTileN, wgrad);
  const int boxes = wgrad.tile_n + (wgrad.shares_boxes ? 0 : wgrad.tile_m);
  wgrad.stage_bytes = boxes * kBoxBytes + (wgrad.is_covariance ? 0 : 2 * kBoxMaskBytes);
  const int blocks_per_sm = DenseWgrad::blocks_per_sm(wgrad.tile_n) * (wgrad.tile_m == 1 ? 2 : 1);
  const int room = device.shared_bytes / blocks_per_sm - kReservedSharedBytes - 2 * kBarrierBytes;
  wgrad.stages = std::min(room / wgrad.stage_bytes, DenseWgrad::kMaxStages);

  const double prologue = operand == LeftOperand::kPending ? 100.0 * wgrad.tile_m : 0;
  const double step = std::max(139.0 * wgrad.tile_m * wgrad.tile_n + prologue, 170.0 * boxes);
  return split_pixels(wgrad, operand, blocks_per_sm, step, device);
}

}  // namespace fcb::wgmma
