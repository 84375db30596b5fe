// Picks the tiles of the loops on mma.sync. The estimates' constants are fitted to an H100.
#include <algorithm>

#include "conv/dense/tiling.h"

namespace fcb::mma {
namespace {

struct Occupancy {
  int blocks_per_sm, stages;
};

// A second block comes before a third stage.
Occupancy share_memory(int stage_bytes, const DeviceFacts& device) {
  const int half = (device.shared_bytes - kReservedSharedBytes) / kMmaBlocksPerSm;
  const bool fits_twice = half >= 2 * stage_bytes;
  return {fits_twice ? kMmaBlocksPerSm : 1,
          std::min((fits_twice ? half : device.shared_bytes) / stage_bytes, kMmaStages)};
}

// Of a step's products, which wait for shared memory about as much as for the tensor cores. Those
// are never counted as busier than cuDNN keeps them.
double step_cycles(DType dtype, double slices, int boxes_m, double slabs_n, int panels,
                   const DeviceFacts& device) {
  constexpr double kBusyShare = 0.72, kFragmentCycles = 4, kPanelCycles = 128, kRounding = 1.15;
  const double tensor =
      slices * boxes_m * slabs_n * kBoxSize * 16 * 16 / (kBusyShare * mma_rate(device));
  const double shared = 4 * slices * (boxes_m + slabs_n) * kFragmentCycles + panels * kPanelCycles;
  return soft_maximum(tensor, shared) * (dtype == DType::kFloat32 ? kRounding : 1);
}

// Where no second block fills a block's waits. They count for less beside slow tensor cores.
double slowdown_alone(const DeviceFacts& device) { return 1 + mma_rate(device) / 3000; }

double estimate_cycles(const DenseConv& conv, const DenseWork& work, int blocks_per_sm,
                       const DeviceFacts& device) {
  constexpr double kBoxPrologueCycles = 390, kFactorCycles = 250, kStartCycles = 8000;
  constexpr double kEpilogueCycles[] = {620, 720, 980, 620};  // Of a box, by the kind.
  const DenseTiling& tiling = conv.tiling;
  const int bytes = element_bytes(conv.dtype);
  const double pixels = conv.terms[0].patches.pixels();
  const double tiles = ceil_div(tiling.tiles, tiling.grid_n);
  const double boxes = ceil_div(conv.terms[0].patches.pixel_boxes(), tiling.grid_n);
  const double epilogue =
      kEpilogueCycles[work.epilogue] + (work.factor_channels ? kFactorCycles : 0);
  double block = boxes * tiling.tile_m * epilogue;
  double input_bytes = bytes * pixels * conv.stack * work.factor_channels;
  for (int i = 0; i < conv.term_count; ++i) {
    const Patches& patches = conv.terms[i].patches;
    const double slices = ceil_div(patches.channels, 32 / bytes), steps = std::ceil(slices / 4);
    const double step = step_cycles(conv.dtype, slices / steps, tiling.tile_m, 4 * boxes / tiles,
                                    tiling.stage_bytes / kPanelBytes, device);
    block += tiles * patches.taps() * steps *
             (step + work.has_pending_input * kMmaTileN * kBoxPrologueCycles);
    const double image = 1.0 * patches.batch * patches.height.size * patches.width.size;
    input_bytes += bytes * std::min(image, pixels * patches.taps()) * patches.channels;
  }
  const int blocks = ceil_div(tiling.grid_m * tiling.grid_n, device.multiprocessors);
  const double busiest =
      blocks * block * (std::min(blocks, blocks_per_sm) > 1 ? 1 : slowdown_alone(device));
  const double passes = 1 + (work.epilogue == DenseWork::kWithAddend);
  return kStartCycles +
         soft_maximum(
             busiest,
             memory_cycles(input_bytes + passes * bytes * conv.out_channels * pixels, device));
}

// Of a block. Tensor cores truncate as they add, so a longer covariance takes several waves.
// docs/accuracy.md has the errors that these lengths give.
int most_covariance_boxes(DType dtype) {
  return dtype == DType::kFloat16 ? 5 : dtype == DType::kFloat32 ? 10 : 64;
}

}  // namespace

Choice<DenseConv> plan(DenseConv conv, const DenseWork& work, const DeviceFacts& device) {
  const int tile_n =
      work.epilogue == DenseWork::kWithShortcut || work.factor_channels ? 1 : kMmaTileN;
  const int output_panels = conv.dtype == DType::kFloat32 ? 2 : tile_n;  // Of a box of channels.
  const auto with_tile_m = [&](int tile_m) -> Choice<DenseConv> {
    DenseTiling& tiling = conv.tiling = {};
    tiling.tile_m = tile_m, tiling.grid_m = ceil_div(conv.out_channels, tile_m * kBoxSize);
    tiling.stage_bytes = std::max(tile_n + tile_m, 2 * (tile_m - 1) + output_panels) * kPanelBytes;
    const auto [blocks_per_sm, stages] = share_memory(tiling.stage_bytes, device);
    tiling.stages = stages;
    cut_pixels(conv.terms[0].patches.pixel_boxes(), tile_n, blocks_per_sm * device.multiprocessors,
               tiling);
    return {conv, estimate_cycles(conv, work, blocks_per_sm, device)};
  };
  const auto narrow = with_tile_m(1);
  if (conv.out_channels <= kBoxSize) return narrow;
  const auto wide = with_tile_m(2);
  return narrow.cycles < wide.cycles ? narrow : wide;
}

Choice<DenseWgrad> plan(DenseWgrad wgrad, LeftOperand operand, const DeviceFacts& device) {
  cut_channels(kMmaTileN, wgrad);
  wgrad.stage_bytes = (wgrad.tile_n + (wgrad.shares_boxes ? 0 : wgrad.tile_m)) * kPanelBytes;
  const auto [blocks_per_sm, stages] = share_memory(wgrad.stage_bytes, device);
  wgrad.stages = stages;

  const int steps = element_bytes(wgrad.dtype) / 2;  // For a box of pixels.
  const int slabs = std::min(round_up(wgrad.right.channels, 32), wgrad.tile_n * kBoxSize) / 16;
  const double other = operand == LeftOperand::kPending ? 250 : 130;
  const double step = (other + step_cycles(wgrad.dtype, 4, wgrad.tile_m, slabs,
                                           wgrad.stage_bytes / kPanelBytes, device)) *
                      (blocks_per_sm > 1 ? 1 : slowdown_alone(device));
  const double own_boxes = 1.0 * wgrad.left.pixel_boxes() * wgrad.grid_m * wgrad.grid_n /
                           (blocks_per_sm * device.multiprocessors);
  const int waves =
      wgrad.is_covariance ? std::ceil(own_boxes / most_covariance_boxes(wgrad.dtype)) : 1;
  return split_pixels(wgrad, operand, waves * blocks_per_sm, steps * step, device);
}

}  // namespace fcb::mma
