// Shares out the chained family's shared memory. The constants are fitted to an H200.
#include "conv/chained/tiling.h"

namespace fcb {
namespace {

using Tiling = ChainedTiling;

double estimate_cycles(const ChainedConv& conv, int32_t residual_channels,
                       const DeviceFacts& device) {
  constexpr double kStartCycles = 8300, kBoxProductCycles = 142, kBoxEpilogueCycles = 1650;
  const Tiling& tiling = conv.tiling;
  // Of one warpgroup. The other one's products fit into its epilogues.
  const double products = kBoxProductCycles * (round_up(tiling.middle_boxes, 2) * tiling.in_boxes +
                                               tiling.middle_boxes * tiling.product_boxes());
  const double epilogues = kBoxEpilogueCycles * (tiling.middle_boxes + tiling.out_boxes);
  const double busiest = ceil_div(tiling.tiles, tiling.blocks) * (products + epilogues);
  const double channels = conv.leader.patches.channels + conv.leader.out_channels +
                          conv.layer.out_channels + residual_channels;
  const double bytes = 2 * channels * conv.leader.patches.pixels();
  return kStartCycles + soft_maximum(busiest, memory_cycles(bytes, device));
}

}  // namespace

std::optional<Choice<ChainedConv>> plan_chained(ChainedConv conv, int32_t residual_channels,
                                                const DeviceFacts& device) {
  Tiling& tiling = conv.tiling = {};
  tiling.tiles = ceil_div(conv.leader.patches.pixels(), Tiling::kTilePixels);
  tiling.blocks = std::min(tiling.tiles, device.multiprocessors);
  tiling.in_boxes = conv.leader.patches.channel_boxes();
  tiling.middle_boxes = conv.layer.patches.channel_boxes();
  tiling.out_boxes = ceil_div(conv.layer.out_channels, kBoxSize);
  if (tiling.out_boxes > Tiling::kMaxOutBoxes) return std::nullopt;
  tiling.stages = std::min<int64_t>(
      (device.shared_bytes - tiling.shared_bytes()) / Tiling::kStageBytes, Tiling::kMaxStages);
  if (tiling.stages < Tiling::kMinStages) return std::nullopt;
  return {{conv, estimate_cycles(conv, residual_channels, device)}};
}

}  // namespace fcb
