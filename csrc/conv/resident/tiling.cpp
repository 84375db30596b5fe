// Shares out the resident family's channels and shared memory. The constants are fitted to Hopper.
#include "conv/resident/tiling.h"

namespace fcb {
namespace {

using Tiling = ResidentTiling;

// Of the weights in a block, which is also the number of a tile's products.
int64_t weight_slabs(const ResidentConv& conv) {
  int64_t per_group = conv.tiling.groups;
  for (int i = 0; i < conv.leader_count; ++i) per_group += in_groups(conv.leaders[i]);
  return per_group * in_groups(conv.layer);
}

// The groups that a tile's epilogues finish.
int64_t finished_groups(const ResidentConv& conv) {
  return conv.tiling.groups + int64_t{conv.leader_count} * in_groups(conv.layer);
}

bool share_memory(ResidentConv& conv, const DeviceFacts& device) {
  constexpr int kSchedulers = 4;
  Tiling& tiling = conv.tiling;
  const int64_t fixed =
      weight_slabs(conv) * kSlabBytes + finished_groups(conv) * Tiling::kTableBytes;
  const int warp_bytes = Tiling::warp_slabs(conv.leader_count) * kSlabBytes;
  if (fixed + kSchedulers * warp_bytes > device.shared_bytes) return false;
  tiling.warps =
      std::min<int>((device.shared_bytes - fixed) / warp_bytes / kSchedulers * kSchedulers,
                    Tiling::most_warps(conv.leader_count));
  tiling.shared_bytes = fixed + tiling.warps * warp_bytes;
  return true;
}

double estimate_cycles(const ResidentConv& conv, int32_t residual_channels,
                       const DeviceFacts& device) {
  constexpr double kStartCycles = 6000, kWeightSlabCycles = 70, kFetchCycles = 20;
  constexpr double kEpilogueCycles = 88, kSharedLines = 1.6, kBusyShare = 0.8, kWarpsToFill = 7;
  const Tiling& tiling = conv.tiling;
  double read_groups = groups_of(residual_channels / tiling.grid_m);
  double channels = conv.layer.patches.channels + conv.layer.out_channels + residual_channels;
  for (int i = 0; i < conv.leader_count; ++i) {
    read_groups += in_groups(conv.leaders[i]), channels += conv.leaders[i].patches.channels;
  }
  if (conv.leader_count == 0) read_groups += in_groups(conv.layer);
  const double product = kGroupSize * kGroupSize * kGroupSize / (kBusyShare * mma_rate(device));
  const bool shares_lines = tiling.grid_m > 1 && conv.layer.out_channels % kGroupSize != 0;
  const double tile = weight_slabs(conv) * product + read_groups * kFetchCycles +
                      finished_groups(conv) * kEpilogueCycles * (shares_lines ? kSharedLines : 1);
  const int pixels = conv.layer.patches.pixels();
  const int tiles = ceil_div(groups_of(pixels), tiling.blocks);
  // Where the weights leave room for few warps, their waits show beside fast tensor cores.
  const double missing_warps = 1 - 1.0 * tiling.warps / Tiling::most_warps(conv.leader_count);
  const double busiest = tile * (1 + missing_warps * mma_rate(device) / 2900) *
                         std::max<double>(tiles, kWarpsToFill * ceil_div(tiles, tiling.warps));
  // On a long way, blocks that read the same pixels drift further apart than the L2 cache holds.
  const double bytes = 2 * channels * pixels;
  const double drift = tiling.grid_m > 1 ? 0.12 * std::min(0.1 * bytes / device.l2_bytes, 1.0) : 0;
  return kStartCycles + weight_slabs(conv) * kWeightSlabCycles +
         soft_maximum(busiest, 1.07 * (1 + drift) * memory_cycles(bytes, device));
}

// A block has at most so many.
std::optional<Choice<ResidentConv>> with_groups(ResidentConv conv, int most_groups,
                                                int32_t residual_channels,
                                                const DeviceFacts& device) {
  Tiling& tiling = conv.tiling = {};
  const int groups = groups_of(conv.layer.out_channels);
  tiling.grid_m = ceil_div(groups, most_groups);
  tiling.groups = ceil_div(groups, tiling.grid_m);
  if (tiling.grid_m > (conv.leader_count ? 1 : device.multiprocessors)) return std::nullopt;
  tiling.blocks =
      std::min(device.multiprocessors / tiling.grid_m, groups_of(conv.layer.patches.pixels()));
  if (!share_memory(conv, device)) return std::nullopt;
  return {{conv, estimate_cycles(conv, residual_channels, device)}};
}

}  // namespace

std::optional<Choice<ResidentConv>> plan_resident(ResidentConv conv, int32_t residual_channels,
                                                  const DeviceFacts& device) {
  for (int i = 0; i < conv.leader_count; ++i) {
    if (in_groups(conv.leaders[i]) > Tiling::kHeldGroups) return std::nullopt;
  }
  auto best = with_groups(conv, Tiling::most_groups(conv.leader_count), residual_channels, device);
  if (!conv.holds_input()) return best;
  const auto whole =
      with_groups(conv, groups_of(conv.layer.out_channels), residual_channels, device);
  return whole && (!best || whole->cycles < best->cycles) ? whole : best;
}

}  // namespace fcb
