// Lays the thin-input convolution out in shared memory and picks its tiles.
#include <algorithm>

#include "conv/thin/cost.h"
#include "conv/thin/tiling.h"

namespace fcb {
namespace {

using Tiling = ThinTiling;
constexpr int kSlots = Tiling::kSlots;
constexpr int kChunk = Tiling::kChunk;

int parts(DType dtype) { return dtype == DType::kFloat32 ? 2 : 1; }

// In float32 with one channel a thread, both parts of the weights are multiplied at once.
bool stacks_parts(DType dtype, const Tiling& tiling) {
  return parts(dtype) == 2 && tiling.thread_channels == 1;
}

// What the cells of a pack hold, and the taps that cover the filter, in the order of their input's
// addresses.
void add_channel_pack(const LayerFacts& layer, Tiling& tiling) {
  const ConvShape& shape = layer.shape;
  const uint8_t index = tiling.pack_count++;
  Tiling::ChannelPack& pack = tiling.packs[index];
  const int channels = std::min<int>(shape.in_channels - index * kSlots, kSlots);
  while ((1 << pack.pixel_shift) < channels) ++pack.pixel_shift;
  for (int slot = 0; slot < kSlots; ++slot) {
    const int pixel = slot >> pack.pixel_shift, channel = slot - (pixel << pack.pixel_shift);
    if (pixel < shape.kernel_width && channel < channels) pack.slot_mask |= 1u << slot;
    pack.slot_bytes[slot] =
        (pixel * shape.input.column + channel * shape.input.channel) * element_bytes(layer.dtype);
  }

  // A cell of several pixels covers both parities of a stride of 2.
  const int pixels = kSlots >> pack.pixel_shift;
  pack.column_shift = pixels == 1 && std::min(shape.stride_width, shape.kernel_width) == 2;
  pack.first_plane = tiling.plane_count;
  for (uint8_t top = 0; top <= tiling.row_shift; ++top) {
    for (uint8_t left = 0; left <= pack.column_shift; ++left) {
      const uint8_t plane = tiling.plane_count++;
      for (uint8_t row = top; row < shape.kernel_height; row += 1 << tiling.row_shift) {
        for (uint8_t column = left; column < shape.kernel_width;
             column += pixels << pack.column_shift) {
          tiling.taps[tiling.tap_count++] = {index, row, column, plane};
        }
      }
    }
  }
  if (index == 0) tiling.first_pack_taps = tiling.tap_count;
}

void lay_out_cells(const LayerFacts& layer, Tiling& tiling) {
  const ConvShape& shape = layer.shape;
  tiling.halo_rows = (shape.kernel_height - 1) / shape.stride_height;
  tiling.row_shift = std::min(shape.stride_height, shape.kernel_height) == 2;
  while (tiling.pack_count * kSlots < shape.in_channels) add_channel_pack(layer, tiling);
}

// Where a tap's input starts in a part of the tile.
uint32_t input_cell(const ThinConv& conv, int index) {
  const ConvShape32& shape = conv.shape;
  const Tiling& tiling = conv.tiling;
  const Tiling::Tap tap = tiling.taps[index];
  return tap.plane * tiling.plane_cells + tap.row / shape.stride_height * tiling.pitch.value +
         tap.column / shape.stride_width;
}

// The weights stand as: each tap's high part, a tap of zeros, each tap's low part unless that is
// stacked with the high one. The input tile stands as: low part, high part.
void list_steps(ThinConv& conv) {
  Tiling& tiling = conv.tiling;
  const auto cell = [&](int tap) { return input_cell(conv, tap); };
  const auto operand = [](uint32_t first, uint32_t distance) { return first | distance << 16; };

  Tiling::Step* step = tiling.steps;
  const int taps = tiling.tap_count;
  const auto add_pairs_of_taps = [&](uint32_t part) {
    for (int tap = 0; tap < taps; tap += 2) {
      const uint32_t distance = tap + 1 < taps ? cell(tap + 1) - cell(tap) : 0;
      *step++ = {operand(tap * tiling.tap_cells, tiling.tap_cells),
                 operand(part * tiling.part_cells + cell(tap), distance)};
    }
  };
  // Tensor cores truncate as they accumulate, so the small products, high x low, go first.
  if (stacks_parts(conv.dtype, tiling)) {
    add_pairs_of_taps(0);
  } else if (parts(conv.dtype) == 2) {
    for (int tap = 0; tap < taps; ++tap) {
      *step++ = {operand(tap * tiling.tap_cells, (taps + 1) * tiling.tap_cells),
                 operand(cell(tap), tiling.part_cells)};
    }
  }
  add_pairs_of_taps(parts(conv.dtype) - 1);
}

// Returns false if the filter takes more runs than there are registers for.
bool list_runs(ThinConv& conv) {
  Tiling& tiling = conv.tiling;
  tiling.run_count = 0;
  Tiling::TapRun* run = nullptr;
  for (int index = 0; index < tiling.tap_count; ++index) {
    const Tiling::Tap tap = tiling.taps[index];
    const bool starts_row = tap.column <= tiling.packs[tap.channel_pack].column_shift;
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

// Shares all strips' rows among the teams of a grid row.
void share_rows(int64_t strip_rows, Tiling& tiling) {
  tiling.worker_rows = strip_rows / tiling.partials();
  tiling.longer_workers = strip_rows % tiling.partials();
}

void size_channel_tiles(const LayerFacts& layer, int most_channels, ThinPass pass, Tiling& tiling) {
  const int channels = layer.shape.out_channels;
  const int bytes = element_bytes(layer.dtype);
  tiling.channel_tiles = ceil_div(channels, most_channels);
  tiling.tile_channels =
      round_up(ceil_div(channels, tiling.channel_tiles), layer.channels_last ? 16 : 8);
  tiling.thread_channels = pools(pass) ? 2 : ceil_div(tiling.tile_channels, 32);
  const bool stacks = stacks_parts(layer.dtype, tiling), splits = parts(layer.dtype) == 2;
  const int taps = tiling.tap_count, pairs = ceil_div(taps, 2);
  // The odd cell puts a filter's taps into different banks.
  tiling.tap_cells = (splits ? Tiling::kTileChannels : 32 * tiling.thread_channels) + 1;
  // In 16 bits, the product's unused rows may reach a few cells past the last tap.
  tiling.weight_cells = ((splits && !stacks ? 2 : 1) * taps + 1) * tiling.tap_cells + 8;
  tiling.step_count = pairs + (stacks ? pairs : splits ? taps : 0);

  // The pitches spread a warp's stores over the banks. NCHW rows have room for a carried sector.
  const int plane_pitch = kChunk + (bytes == 2 ? 24 : layer.shape.out_width % 2 ? 12 : 8);
  tiling.staging_pitch =
      layer.channels_last ? tiling.tile_channels + kVectorBytes / bytes : plane_pitch;
  const int row_bytes = tiling.staging_pitch * bytes;
  const bool stages = pass != ThinPass::kMoments && !pools(pass);
  tiling.staging_cells = !stages               ? 0
                         : layer.channels_last ? kChunk * row_bytes / kVectorBytes
                                               : 32 * row_bytes / kVectorBytes + 4;
}

void size_strips(int most_width, ThinConv& conv) {
  const ConvShape32& shape = conv.shape;
  Tiling& tiling = conv.tiling;
  ThinPool& pool = tiling.pool;
  if (pools(conv.pass)) {
    // The moments need the last pixels too, where the pool has no window for them.
    const auto windows = [](int size, const ThinPool::Axis& axis) {
      return std::max(axis.out_size, ceil_div(size + axis.padding - (axis.kernel - 2), 2));
    };
    // Neighbours both compute a column that their windows share.
    const int width = windows(shape.out_width, pool.columns),
              shared_columns = pool.columns.kernel - 2;
    tiling.strips = Divisor(ceil_div(width, (std::min(most_width, kChunk) - shared_columns) / 2));
    tiling.height = Divisor(windows(shape.out_height, pool.rows));
    pool.strip_width = ceil_div<int>(width, tiling.strips.value);
    tiling.strip_width = 2 * pool.strip_width + shared_columns;
  } else {
    const int width = shape.out_width, strips = ceil_div(width, most_width);
    tiling.strips = Divisor(strips);
    tiling.height = Divisor(shape.out_height);
    tiling.strip_width = strips == 1 ? width : round_up(ceil_div(width, strips), 16);
  }
  const int pixels = kSlots >> tiling.packs[0].pixel_shift;  // No other pack's cells have fewer.
  const int halo = (shape.kernel_width - 1) / pixels * pixels / shape.stride_width;
  tiling.pitch = Divisor(round_up(tiling.strip_width + halo, 2));
  tiling.chunk_pitch = tiling.strips.value == 1 && !pools(conv.pass) ? kChunk : tiling.pitch.value;
}

void size_tile(DType dtype, int rows, Tiling& tiling) {
  tiling.tile_rows = rows;
  tiling.map_chunks = tiling.strips.value > 1 ? 1 : tiling.chunks(rows);
  tiling.plane_cells = (rows + tiling.halo_rows) * tiling.pitch.value;
  tiling.part_cells = tiling.plane_count * tiling.plane_cells;
  // The last chunk reads past the last row, into positions that nobody uses. The taps that a run
  // lacks lie up to 8 cells further.
  tiling.tile_cells = round_up(parts(dtype) * tiling.part_cells + kChunk + 8, 8);
}

// Replaces `best` if `conv` beats it with some height of its tiles.
void try_tile_rows(const LayerFacts& layer, const DeviceFacts& device, ThinConv conv,
                   std::optional<ThinChoice>& best) {
  // Pooled tiles have pairs of rows, and the first also a row of the window before.
  const int step = conv.rows_per_output(), least = step == 1 ? 1 : 4;
  // A cast's loads go through the L1 cache, which has what shared memory leaves.
  constexpr int kMostBytesWithCast = 195 << 10;
  const int most_bytes = conv.casts_input && !pools(conv.pass)
                             ? std::min(device.shared_bytes, kMostBytesWithCast)
                             : device.shared_bytes;
  for (int rows = least; rows < least + step * conv.tiling.height.value; rows += step) {
    size_tile(layer.dtype, rows, conv.tiling);
    if (conv.tiling.shared_bytes() > most_bytes) break;
    const double cycles = thin_cycles(layer, device, conv);
    if (!best || cycles < best->cycles) best = {conv, cycles};
  }
}

// The same, with any teams.
void try_teams(const LayerFacts& layer, const DeviceFacts& device, ThinConv conv,
               std::optional<ThinChoice>& best) {
  Tiling& tiling = conv.tiling;
  const int64_t strip_rows = layer.shape.batch * tiling.strips.value * tiling.height.value;
  const int most = most_warpgroups(conv.pass, device.wgmma);
  for (int size = 1; size <= (conv.pass < ThinPass::kSums ? most : 1); ++size) {
    tiling.team_size = size;
    if (tiling.channel_tiles % size != 0 || tiling.block_filters() > Tiling::kBlockFilters)
      continue;
    for (tiling.teams = most / size; tiling.teams > 0; --tiling.teams) {
      tiling.blocks = std::clamp<int64_t>(device.multiprocessors * size / tiling.channel_tiles, 1,
                                          ceil_div<int64_t>(strip_rows, tiling.teams));
      share_rows(strip_rows, tiling);
      try_tile_rows(layer, device, conv, best);
    }
  }
}

std::optional<ThinChoice> choose_tiling(const LayerFacts& layer, const DeviceFacts& device,
                                        ThinPass pass, const ThinPool& pool = {}) {
  ThinConv conv{layer.dtype, device.wgmma, pass, narrow(layer.shape)};
  Tiling& tiling = conv.tiling;
  conv.casts_input = layer.casts_input, tiling.pool = pool;
  lay_out_cells(layer, tiling);

  constexpr int kMaxWholeWidth = 4096;
  std::optional<ThinChoice> best;
  for (const int most_channels : {Tiling::kTileChannels, Tiling::kTileChannels / 2}) {
    size_channel_tiles(layer, most_channels, pass, tiling);
    for (const int most_width : {kMaxWholeWidth, kChunk, kChunk / 2, kChunk / 4}) {
      size_strips(most_width, conv);
      if (tiling.strips.value > 1 && most_width > kChunk) continue;
      try_teams(layer, device, conv, best);
    }
  }
  if (best) list_steps(best->conv);
  return best;
}

}  // namespace

const char* thin_obstacle(const LayerFacts& layer) {
  const ConvShape& shape = layer.shape;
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
  if (!writes) return choose_tiling(layer, device, ThinPass::kMoments);
  if (layer.channels_last) return choose_tiling(layer, device, ThinPass::kPixels);
  const auto planes = choose_tiling(layer, device, ThinPass::kPlanes);
  if (!planes || !device.wgmma || layer.dtype != DType::kFloat32) return planes;
  // Bursts cost registers and instructions, and pay where memory sets the pace.
  const auto bursts = choose_tiling(layer, device, ThinPass::kBursts);
  // With as many warpgroups, the estimates favour plain writes by this much.
  const double handicap =
      planes->conv.tiling.warpgroups() <= bursts->conv.tiling.warpgroups() ? 1.06 : 1;
  return bursts->cycles < handicap * planes->cycles ? bursts : planes;
}

std::optional<ThinChoice> plan_thin_pooled(const LayerFacts& layer, const DeviceFacts& device,
                                           const Windows& pool) {
  if (layer.dtype == DType::kFloat32 || !layer.channels_last) return std::nullopt;
  for (const Windows::Axis& axis : {pool.height, pool.width}) {
    if (axis.stride.value != 2 || axis.kernel < 2 || axis.kernel > 3) return std::nullopt;
  }
  const auto axis_of = [](const Windows::Axis& axis) {
    return ThinPool::Axis{axis.kernel, axis.padding, static_cast<int32_t>(axis.out_size.value)};
  };
  return choose_tiling(layer, device, layer.needs_grad ? ThinPass::kWinners : ThinPass::kPooled,
                       {axis_of(pool.height), axis_of(pool.width)});
}

std::optional<ThinConv> plan_thin_backward(const LayerFacts& layer, const DeviceFacts& device) {
  if (layer.has_residual || layer.dtype == DType::kFloat32 || !layer.channels_last ||
      layer.shape.out_channels % kSlots != 0 || layer.values_per_channel() >= kIndexLimit) {
    return std::nullopt;
  }
  auto choice = choose_tiling(layer, device, ThinPass::kSums);
  if (!choice || !list_runs(choice->conv)) return std::nullopt;

  // Fewer warpgroups leave room for taller tiles.
  ThinConv& conv = choice->conv;
  conv.tiling.wgrad_rows = conv.tiling.tile_rows;
  std::optional<ThinChoice> second;
  try_tile_rows(layer, device, for_wgrad(conv), second);
  conv.tiling.wgrad_rows = second->conv.tiling.tile_rows;
  return conv;
}

ThinConv for_wgrad(ThinConv conv) {
  Tiling& tiling = conv.tiling;
  conv.pass = ThinPass::kWgrad;
  tiling.teams = std::min(tiling.teams, most_warpgroups(conv.pass, conv.wgmma));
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
