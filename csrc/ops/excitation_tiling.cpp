#include <algorithm>

#include "ops/excitation.h"

namespace fcb {

std::optional<Excitation> plan_excitation(Excitation plan, const DeviceFacts& device) {
  // Each sample's block reads both weights, so they must be small, or small beside its image.
  const int64_t weights = int64_t{plan.channels} * plan.hidden_channels;
  if (std::max(plan.channels, plan.hidden_channels) > Excitation::kMaxChannels ||
      weights > (plan.hidden_channels <= plan.pixels ? 1 << 20 : 1 << 18)) {
    return std::nullopt;
  }
  plan.tiles = ChannelTiles::of(plan.channels * element_bytes(plan.dtype) / kVectorBytes);

  // Splits fill the GPU, and one block adds up all of a sample's.
  constexpr int kBlocksPerSm = 8, kLeastLoads = 16, kMostSplits = 64;
  const int rows = plan.tiles.rows();
  const int filling = kBlocksPerSm * device.multiprocessors / (plan.batch * plan.tiles.count);
  const int splits = std::min({filling, plan.pixels / (kLeastLoads * rows), kMostSplits});
  plan.split_pixels = ceil_div(plan.pixels, std::max(splits, 1));
  plan.splits = ceil_div(plan.pixels, plan.split_pixels);
  plan.gate_blocks = plan.batch > device.multiprocessors ? ceil_div(plan.batch, 2) : plan.batch;
  return plan;
}

}  // namespace fcb
