// Lays the thin-input convolution out in shared memory and picks its tiles.
#include <algorithm>

#include "conv/thin/tiling.h"

namespace fcb {
namespace {

using Tiling = ThinTiling;
constexpr int kSlots = Tiling::kSlots;
constexpr int kChunk = Tiling::kChunk;

int parts(DType dtype) { return dtype == DType::kFloat32 ? 2 : 1; }

int cell_pixels(const Tiling& tiling) { return kSlots >> tiling.pixel_shift; }

// What a cell holds, and the taps that cover the filter, in the order of their input's addresses.
void lay_out_cells(const ConvShape& shape, Tiling& tiling) {
  while (tiling.pixel_shift < 3 && (1 << tiling.pixel_shift) < shape.in_channels) {
    ++tiling.pixel_shift;
  }
  const int channel_packs = ceil_div<int>(shape.in_channels, kSlots);
  for (int slot = 0; slot < kSlots; ++slot) {
    const int pixel = slot >> tiling.pixel_shift;
    const int channel = slot - (pixel << tiling.pixel_shift);
    if (pixel >= shape.kernel_width || channel >= shape.in_channels) continue;
    for (int channel_pack = 0; channel_pack < channel_packs; ++channel_pack) {
      if (channel_pack * kSlots + channel < shape.in_channels)
        tiling.slot_mask[channel_pack] |= 1u << slot;
    }
  }

  tiling.halo_rows = (shape.kernel_height - 1) / shape.stride_height;
  // A cell of several pixels covers both parities of a stride of 2.
  const int row_parities = std::min(shape.stride_height, shape.kernel_height);
  const int column_parities =
      cell_pixels(tiling) == 1 ? std::min(shape.stride_width, shape.kernel_width) : 1;
  const int column_step = std::max(cell_pixels(tiling), column_parities);
  tiling.plane_count = channel_packs * row_parities * column_parities;
  for (int index = 0; index < tiling.plane_count; ++index) {
    const Tiling::Tap first{uint8_t(index / column_parities / row_parities),
                            uint8_t(index / column_parities % row_parities),
                            uint8_t(index % column_parities), uint8_t(index)};
    tiling.planes[index] = first;
    for (Tiling::Tap tap = first; tap.row < shape.kernel_height; tap.row += row_parities) {
      for (tap.column = first.column; tap.column < shape.kernel_width; tap.column += column_step) {
        tiling.taps[tiling.tap_count++] = tap;
      }
    }
  }
}

// Where a tap's input starts in a part of the tile.
uint32_t input_cell(const ThinConv& conv, int index) {
  const ConvShape32& shape = conv.shape;
  const Tiling& tiling = conv.tiling;
  const Tiling::Tap tap = tiling.taps[index];
  return tap.plane * tiling.plane_cells + tap.row / shape.stride_height * tiling.pitch.value +
         tap.column / shape.stride_width;
}

// The weights stand as: each tap's high part, a tap of zeros, each tap's low part.
// The input tile stands as: low part, high part.
void list_steps(ThinConv& conv) {
  Tiling& tiling = conv.tiling;
  const auto cell = [&](int tap) { return input_cell(conv, tap); };
  const auto operand = [](uint32_t first, uint32_t distance) { return first | distance << 16; };

  Tiling::Step* step = tiling.steps;
  const int taps = tiling.tap_count;
  // Tensor cores truncate as they accumulate, so the small products, high x low, go first.
  for (int tap = 0; parts(conv.dtype) == 2 && tap < taps; ++tap) {
    *step++ = {operand(tap * tiling.tap_cells, (taps + 1) * tiling.tap_cells),
               operand(cell(tap), tiling.part_cells)};
  }
  const uint32_t high_part = (parts(conv.dtype) - 1) * tiling.part_cells;
  for (int tap = 0; tap < taps; tap += 2) {
    const uint32_t distance = tap + 1 < taps ? cell(tap + 1) - cell(tap) : 0;
    *step++ = {operand(tap * tiling.tap_cells, tiling.tap_cells),
               operand(high_part + cell(tap), distance)};
  }
}

// Returns false if the filter takes more runs than there are registers for.
bool list_runs(ThinConv& conv) {
  Tiling& tiling = conv.tiling;
  tiling.run_count = 0;
  Tiling::TapRun* run = nullptr;
  for (int index = 0; index < tiling.tap_count; ++index) {
    const Tiling::Tap tap = tiling.taps[index];
    const bool starts_row = tap.column == tiling.planes[tap.plane].column;
    const uint32_t cell = input_cell(conv, index);
    if (starts_row || run->taps == Tiling::kRunTaps) {
      if (tiling.run_count == Tiling::kMaxRuns) return false;
      run = &tiling.runs[tiling.run_count++];
      *run = {index, 1, cell, 0};
    } else {
      run->spacing = (cell - run->input) / run->taps++;
    }
  }
  return true;
}

// Shares all strips' rows among the warpgroups of a grid row.
void share_rows(int64_t strip_rows, Tiling& tiling) {
  tiling.worker_rows = strip_rows / tiling.partials();
  tiling.longer_workers = strip_rows % tiling.partials();
}

void size_channel_tiles(const LayerFacts& layer, int most_channels, ThinPass pass, Tiling& tiling) {
  const int channels = layer.shape.out_channels;
  const int bytes = element_bytes(layer.dtype);
  tiling.channel_tiles = ceil_div(channels, most_channels);
  tiling.tile_channels = round_up(ceil_div(channels, tiling.channel_tiles), 16);
  tiling.thread_channels = ceil_div(tiling.tile_channels, 32);
  tiling.tap_cells = 32 * tiling.thread_channels;
  // With one channel a thread, the product's unused rows reach a few cells past the last tap.
  tiling.weight_cells = (parts(layer.dtype) * tiling.tap_count + 1) * tiling.tap_cells + 8;
  tiling.step_count = (parts(layer.dtype) - 1) * tiling.tap_count + ceil_div(tiling.tap_count, 2);

  // The pitches spread a warp's stores over the banks. NCHW rows have room for a carried sector.
  tiling.staging_pitch = layer.channels_last ? tiling.tile_channels + kVectorBytes / bytes
                                             : kChunk + (bytes == 4 ? 8 : 24);
  const int staging_rows = layer.channels_last ? kChunk : 32;
  tiling.staging_cells =
      pass == ThinPass::kMoments ? 0 : staging_rows * tiling.staging_pitch * bytes / kVectorBytes;
}

void size_strips(const ConvShape& shape, int most_width, Tiling& tiling) {
  const int width = shape.out_width;
  const int strips = ceil_div(width, most_width);
  tiling.strips = Divisor(strips);
  tiling.height = Divisor(shape.out_height);
  tiling.strip_width = strips == 1 ? width : round_up(ceil_div(width, strips), 16);
  const int last_column = (shape.kernel_width - 1) / cell_pixels(tiling) * cell_pixels(tiling);
  const int halo = last_column / shape.stride_width;
  tiling.pitch = Divisor(round_up(tiling.strip_width + halo, 2));
  tiling.chunk_pitch = strips == 1 ? kChunk : tiling.pitch.value;
}

int tile_chunks(const Tiling& tiling, int rows) {
  return ceil_div((rows - 1) * tiling.pitch.value + tiling.strip_width, tiling.chunk_pitch);
}

void size_tile(DType dtype, int rows, Tiling& tiling) {
  tiling.tile_rows = rows;
  tiling.map_chunks = tiling.strips.value > 1 ? 1 : tile_chunks(tiling, rows);
  tiling.plane_cells = (rows + tiling.halo_rows) * tiling.pitch.value;
  tiling.part_cells = tiling.plane_count * tiling.plane_cells;
  // The last chunk reads past the last row, into positions that nobody uses. The taps that a run
  // lacks lie up to 8 cells further.
  tiling.tile_cells = round_up(parts(dtype) * tiling.part_cells + kChunk + 8, 8);
}

// The time is a soft maximum of a warpgroup's on its own and that of the multiprocessor's busiest
// unit. The constants are fitted to an H100.
double estimate_cycles(const LayerFacts& layer, const DeviceFacts& device, ThinPass pass,
                       const Tiling& tiling) {
  const ConvShape& shape = layer.shape;
  const int bytes = element_bytes(layer.dtype);
  // Backward reads what fprop writes, at about the same cost.
  const bool writes = pass != ThinPass::kMoments;
  const int64_t own_rows = tiling.worker_rows + (tiling.longer_workers > 0);

  // One warpgroup's work, from the way in which its rows fall into tiles.
  const int64_t run = std::min(own_rows, shape.out_height);
  const int64_t full_tiles = run / tiling.tile_rows, rest = run % tiling.tile_rows;
  const auto per_warpgroup = [&](auto of_tile) {
    return (full_tiles * of_tile(tiling.tile_rows) + (rest ? of_tile(rest) : 0)) * own_rows / run;
  };
  const double chunks =
      per_warpgroup([&](int rows) -> double { return tile_chunks(tiling, rows); });
  const double loads = per_warpgroup([&](int rows) -> double {
    const int row_batches = ceil_div(rows + tiling.halo_rows, rows_in_flight(pass));
    return tiling.plane_count *
           ceil_div(row_batches * tiling.pitch.value, Tiling::kWarpgroupThreads);
  });
  const double tiles = per_warpgroup([](int) { return 1.0; });

  // A scheduler's instructions, as counted in the SASS.
  const double tensor =
      chunks * tiling.step_count * (device.wgmma ? 64 : 150 * mma_slowdown(device));
  const double instructions = chunks * (90 + 7 * tiling.step_count + (writes ? 100 : 0) +
                                        tiling.thread_channels * (writes ? 250 : 130)) +
                              loads * rows_in_flight(pass) * (bytes == 4 ? 110 : 72.5) +
                              tiles * 150;
  // The tensor cores take half of the register file's bandwidth while they run.
  const double compute = std::max(tensor, 0.5 * tensor + 1.35 * instructions);
  const double row_bytes = 1.0 * shape.out_width / tiling.strips.value * bytes;
  const bool splits_sectors = !layer.channels_last && tiling.strips.value > 1 &&
                              shape.out_width * bytes % kSectorBytes != 0;
  const double written =
      writes ? tiling.tile_channels * (row_bytes + (splits_sectors ? 400 : 0)) : 0;
  const double read = shape.in_channels * shape.stride_height * shape.stride_width * row_bytes;
  // Each further warpgroup scatters the writes over more of DRAM's pages.
  const double scatter = writes && !layer.channels_last ? 1.1 + 0.04 * tiling.warpgroups : 1;
  const double memory =
      own_rows * (read + written) * scatter /
      bytes_per_sm_cycle(layer.input_bytes() + writes * layer.output_bytes(), device);

  const double alone = tensor + 3.5 * instructions + 1300 * (loads + tiles);
  const double together = tiling.warpgroups * std::max(compute, memory);
  const double waves = ceil_div(tiling.blocks * tiling.channel_tiles, device.multiprocessors);
  const double set_up =
      6000 + 400.0 * tiling.tap_count * tiling.thread_channels / tiling.warpgroups;
  return waves * (set_up + soft_maximum(alone, together));
}

// Replaces `best` if `conv` beats it with some height of its tiles.
void try_tile_rows(const LayerFacts& layer, const DeviceFacts& device, ThinPass pass, ThinConv conv,
                   std::optional<ThinChoice>& best) {
  for (int rows = 1; rows <= layer.shape.out_height; ++rows) {
    size_tile(layer.dtype, rows, conv.tiling);
    if (conv.tiling.shared_bytes() > device.shared_bytes) break;
    const double cycles = estimate_cycles(layer, device, pass, conv.tiling);
    if (!best || cycles < best->cycles) best = {conv, cycles};
  }
}

std::optional<ThinChoice> choose_tiling(const LayerFacts& layer, const DeviceFacts& device,
                                        ThinPass pass) {
  const ConvShape& shape = layer.shape;
  ThinConv conv{layer.dtype, device.wgmma, layer.channels_last, narrow(shape)};
  Tiling& tiling = conv.tiling;
  lay_out_cells(shape, tiling);

  constexpr int kMaxWholeWidth = 4096;
  std::optional<ThinChoice> best;
  for (const int most_channels : {Tiling::kTileChannels, Tiling::kTileChannels / 2}) {
    size_channel_tiles(layer, most_channels, pass, tiling);
    for (const int most_width : {kMaxWholeWidth, kChunk, kChunk / 2, kChunk / 4}) {
      size_strips(shape, most_width, tiling);
      if (tiling.strips.value > 1 && most_width > kChunk) continue;
      const int64_t strip_rows = shape.batch * tiling.strips.value * shape.out_height;
      for (tiling.warpgroups = most_warpgroups(pass, device.wgmma); tiling.warpgroups > 0;
           --tiling.warpgroups) {
        tiling.blocks = std::clamp<int64_t>(device.multiprocessors / tiling.channel_tiles, 1,
                                            ceil_div<int64_t>(strip_rows, tiling.warpgroups));
        share_rows(strip_rows, tiling);
        try_tile_rows(layer, device, pass, conv, best);
      }
    }
  }
  if (!best) return best;
  list_steps(best->conv);
  Tiling& chosen = best->conv.tiling;
  for (int slot = 0; slot < kSlots; ++slot) {
    const int pixel = slot >> chosen.pixel_shift, channel = slot - (pixel << chosen.pixel_shift);
    chosen.slot_bytes[slot] =
        (pixel * shape.input.column + channel * shape.input.channel) * element_bytes(layer.dtype);
  }
  return best;
}

}  // namespace

const char* thin_obstacle(const LayerFacts& layer) {
  const ConvShape& shape = layer.shape;
  if (!layer.has_convolution) return "there is no convolution to fuse";
  if (shape.in_channels > Tiling::kMaxChannels) return "the input has more than 16 channels";
  if (layer.groups != 1) return "the convolution is grouped";
  if (layer.dilated()) return "the convolution is dilated";
  if (std::max(shape.kernel_height, shape.kernel_width) > Tiling::kMaxKernel) {
    return "the kernel is larger than 7";
  }
  if (std::max(shape.stride_height, shape.stride_width) > 2) return "the stride is larger than 2";

  // Offsets inside a sample are 32 bits wide, in the input and in a dense copy of it.
  const double extent = (shape.in_height + 2.0 * shape.padding_height + 8) *
                            std::max(shape.input.row, shape.in_width * shape.in_channels) +
                        (shape.in_width + 2.0 * shape.padding_width + 256) *
                            std::max(shape.input.column, shape.in_channels);
  const double rows = 1.0 * shape.batch * shape.out_height * ceil_div<int64_t>(shape.out_width, 32);
  if (extent >= kIndexLimit || layer.shape.out_pixels() >= kIndexLimit / 4 || rows >= kIndexLimit ||
      shape.out_channels > 32 * 65535) {
    return "the tensors are too large for the thin-input kernels' 32-bit indices";
  }
  return nullptr;
}

std::optional<ThinChoice> plan_thin(const LayerFacts& layer, const DeviceFacts& device,
                                    bool writes) {
  const ThinPass pass =
      fprop_pass(writes, layer.channels_last, device.wgmma, element_bytes(layer.dtype));
  return choose_tiling(layer, device, pass);
}

std::optional<ThinConv> plan_thin_backward(const LayerFacts& layer, const DeviceFacts& device) {
  if (thin_obstacle(layer) || layer.has_residual || layer.dtype == DType::kFloat32 ||
      !layer.channels_last || layer.shape.out_channels % kSlots != 0 ||
      layer.values_per_channel() >= kIndexLimit) {
    return std::nullopt;
  }
  auto choice = choose_tiling(layer, device, ThinPass::kSums);
  if (!choice || !list_runs(choice->conv)) return std::nullopt;

  // Fewer warpgroups leave room for taller tiles.
  ThinConv& conv = choice->conv;
  conv.tiling.wgrad_rows = conv.tiling.tile_rows;
  std::optional<ThinChoice> second;
  try_tile_rows(layer, device, ThinPass::kWgrad, for_wgrad(conv), second);
  conv.tiling.wgrad_rows = second->conv.tiling.tile_rows;
  return conv;
}

ThinConv for_wgrad(ThinConv conv) {
  Tiling& tiling = conv.tiling;
  tiling.warpgroups = std::min(tiling.warpgroups, most_warpgroups(ThinPass::kWgrad, conv.wgmma));
  share_rows(int64_t{conv.shape.batch} * tiling.strips.value * conv.shape.out_height, tiling);
  size_tile(conv.dtype, tiling.wgrad_rows, tiling);
  list_steps(conv);
  list_runs(conv);
  return conv;
}

int64_t thin_backward_workspace_bytes(const ThinConv& conv) {
  const Tiling tiling = for_wgrad(conv).tiling;
  const int64_t tap_bytes = Tiling::kTileChannels * kSlots * sizeof(float);
  return tap_bytes * tiling.tap_count * tiling.partials() * tiling.channel_tiles;
}

}  // namespace fcb
