// The time is a soft maximum of a team's on its own and that of the multiprocessor's busiest unit.
// The constants are fitted to an H100 and an H200.
#include "conv/thin/cost.h"

namespace fcb {
namespace {

using Tiling = ThinTiling;

// Of one team.
struct Work {
  int64_t rows;
  double tiles, chunks;
  double rounds;  // Of loads, each of which it waits for.
  double cells;   // That a thread stages, on average.
};

Work work_of_team(const ThinConv& conv) {
  const Tiling& tiling = conv.tiling;
  const int64_t rows_per_output = conv.rows_per_output();
  Work work{rows_per_output * (tiling.worker_rows + (tiling.longer_workers > 0))};
  const int64_t run = std::min(work.rows, rows_per_output * tiling.height.value);
  const int in_flight = rows_in_flight(conv.pass);
  const int threads = tiling.team_size * Tiling::kWarpgroupThreads;
  const auto add_tiles = [&](int rows, double count_in_run) {
    const double count = count_in_run * work.rows / run;
    work.tiles += count, work.chunks += count * tiling.chunks(rows);
    const int row_batches = ceil_div((rows + tiling.halo_rows) << tiling.row_shift, in_flight);
    for (int index = 0; index < tiling.pack_count; ++index) {
      const int items = row_batches * tiling.pitch.value << tiling.packs[index].column_shift;
      work.rounds += count * ceil_div(items, threads);
      work.cells += count * in_flight * round_up(items, 32) / threads;
    }
  };
  add_tiles(tiling.tile_rows, run / tiling.tile_rows);
  const bool repeats_row = tiling.pool.rows.kernel > 2;
  if (const int rest = run % tiling.tile_rows + repeats_row) add_tiles(rest, 1);
  return work;
}

// Of one warp. Backward reads what fprop writes, at about the same cost.
double chunk_instructions(const ThinConv& conv) {
  const double product = 76 + 7 * conv.tiling.step_count;
  if (conv.pass == ThinPass::kMoments) return product + 117 * conv.tiling.thread_channels;
  const double unpaired = 34 * (conv.shape.out_width % 2);
  const double channel = conv.pass == ThinPass::kPlanes    ? 347 + unpaired
                         : conv.pass == ThinPass::kBursts  ? 448 + unpaired
                         : conv.pass == ThinPass::kWinners ? 310
                                                           : 190;
  return product + 142 + channel * conv.tiling.thread_channels;
}

// Of one warpgroup's share of the traffic.
double warpgroup_memory_cycles(const LayerFacts& layer, const DeviceFacts& device,
                               const ThinConv& conv, const Work& work) {
  const ConvShape& shape = layer.shape;
  const Tiling& tiling = conv.tiling;
  const int bytes = element_bytes(layer.dtype);
  const bool writes = conv.pass != ThinPass::kMoments;
  const double row_bytes = 1.0 * shape.out_width / tiling.strips.value * bytes;
  const bool splits_sectors = !layer.channels_last && tiling.strips.value > 1 &&
                              shape.out_width * bytes % kSectorBytes != 0;
  const double written = (pools(conv.pass) ? 0.25 : writes) * tiling.tile_channels *
                         (row_bytes + (splits_sectors ? 400 : 0));
  const double read =
      (shape.in_channels * shape.stride_width << tiling.row_shift) * row_bytes / tiling.team_size;
  // Each further warpgroup scatters the writes over more of DRAM's pages.
  const double least_scatter = conv.pass == ThinPass::kBursts ? 1.02 : 1.15;
  const double scatter =
      writes && !layer.channels_last ? least_scatter + 0.04 * tiling.warpgroups() : 1;
  // Between its tiles a team writes nothing, which the others do not quite make up for.
  const double pauses = conv.pass == ThinPass::kBursts ? 0.25 * work.tiles : 0;
  return (work.rows + pauses) * (read + written) * scatter /
         bytes_per_sm_cycle(layer.input_bytes() + writes * layer.output_bytes(), device);
}

}  // namespace

double thin_cycles(const LayerFacts& layer, const DeviceFacts& device, const ThinConv& conv) {
  const Tiling& tiling = conv.tiling;
  const bool splits = layer.dtype == DType::kFloat32;
  const Work work = work_of_team(conv);
  const double tensor =
      work.chunks * tiling.step_count * (device.wgmma ? 64 : 150 * mma_slowdown(device));
  const double staging = work.cells * (splits ? 77 : 38) + work.tiles * 720;
  const double multiplying = work.chunks * chunk_instructions(conv);
  // The tensor cores take much of the register file's bandwidth while they run.
  const auto busy = [&](double instructions) {
    return std::max(tensor, 0.64 * tensor + 1.35 * instructions);
  };

  constexpr double kLoneInstruction = 3.3, kLoadLatency = 820;
  const double alone =
      kLoneInstruction * staging + kLoadLatency * work.rounds +
      std::max(tensor + kLoneInstruction * multiplying, tiling.team_size * busy(multiplying));
  const double together =
      tiling.warpgroups() *
      std::max(busy(staging + multiplying), warpgroup_memory_cycles(layer, device, conv, work));
  const int weight_rounds =
      ceil_div(2 * tiling.thread_channels, tiling.teams) * ceil_div(tiling.tap_count, 8);
  const double set_up = 9000 + weight_rounds * (splits ? 1800 : 350);
  const int blocks = tiling.blocks * tiling.channel_tiles / tiling.team_size;
  // The last step of shared memory takes half of the L1 cache, through which the input comes.
  const double small_cache = tiling.shared_bytes() > device.shared_bytes - (32 << 10) ? 1.005 : 1;
  return ceil_div(blocks, device.multiprocessors) * small_cache *
         (set_up + soft_maximum(alone, together));
}

}  // namespace fcb
