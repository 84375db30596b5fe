#include "conv/correlation/tiling.h"

#include <vector>

namespace fcb {
namespace {

CorrelationAxis describe_axis(int size, int outputs, int kernel, int stride, int padding) {
  CorrelationAxis axis{size, padding, outputs, Divisor(kernel)};
  axis.stride = std::min(stride, kernel), axis.spacing = stride / axis.stride;
  axis.groups = ceil_div(kernel, stride);
  axis.first_anchor = std::min(padding / stride, axis.groups - 1);
  axis.leading = axis.groups - 1 - axis.first_anchor;
  const int interior_end = std::max(outputs, axis.groups);
  axis.interior = interior_end - (axis.groups - 1);
  const int end = std::min(ceil_div(size + padding, stride), outputs + axis.groups - 1);
  axis.trailing = std::max(end - interior_end, 0);
  return axis;
}

// Returns the cycles of one anchor of a quad, or nothing if no frames cover the table.
std::optional<double> choose_frames(const DeviceFacts& device, Correlation& correlation) {
  const int across = ceil_div(correlation.across_count(), Correlation::kBlockAcross);
  const int down = ceil_div(correlation.down_count(), Correlation::kBlockDown);
  const double product = Correlation::kBlockAcross * Correlation::kBlockDown * Correlation::kQuad /
                         float64_rate(device);
  std::optional<double> best;
  for (int m = 1; m <= Correlation::kMaxFrame; ++m) {
    for (int n = 1; n <= Correlation::kMaxFrame; ++n) {
      const int frames = ceil_div(across, m) * ceil_div(down, n);
      if (Correlation::kConsumerWarps % frames != 0) continue;
      const double reading = 2 * (2 * m + n) + 3;
      const double cycles = frames * soft_maximum(m * n * product, reading);
      if (best && cycles >= *best) continue;
      best = cycles, correlation.frame_across = m, correlation.frame_down = n;
      correlation.frames_across = ceil_div(across, m), correlation.frames_down = ceil_div(down, n);
    }
  }
  if (!best) return best;
  // On an H100, frames of more than four blocks fall short of the tensor cores' rate.
  const int blocks = correlation.frame_across * correlation.frame_down;
  return *best * (1 + 0.05 * std::max(blocks - 4, 0));
}

// The cycles of one line, on average over a run.
double line_cycles(const Correlation& correlation, const ZoneTiling& tiling, double anchor_cycles) {
  const int lines = tiling.run_lines.value, tiles = ceil_div(lines, tiling.tile_lines);
  const double rows =
      lines * tiling.line_rows + tiles * (correlation.rows.kernel.value - tiling.line_rows);
  // A row of one channel of one sample costs a start, and more where its cells are not adjacent.
  const bool is_dense = correlation.input_strides.column * correlation.columns.spacing == 1;
  const double row_cycles = Correlation::kQuad * correlation.channels.value *
                            (3 + (is_dense ? 0.16 : 0.32) * tiling.pitch.value);
  const double products = anchor_cycles * lines * tiling.width / tiling.strips.value;
  return (soft_maximum(products, rows * row_cycles) + 600 * tiles) / lines;
}

// Its cost is that of a line.
std::optional<Choice<ZoneTiling>> choose_tiling(const Correlation& correlation, bool is_tall,
                                                bool is_wide, double anchor_cycles) {
  const CorrelationAxis &rows = correlation.rows, &columns = correlation.columns;
  ZoneTiling tiling{is_tall, is_wide ? columns.interior : 1};
  const int lines = is_tall ? rows.interior : ceil_div(correlation.batch, Correlation::kQuad);
  tiling.run_lines = Divisor(lines);
  tiling.line_rows = is_tall ? rows.stride : rows.kernel.value;

  std::optional<Choice<ZoneTiling>> best;
  for (int most = 1024; most > 0; most = most * 3 / 4) {
    const int strips = ceil_div(tiling.width, most);
    tiling.strips = Divisor(strips), tiling.strip_width = ceil_div(tiling.width, strips);
    tiling.pitch = Divisor(correlation.reach + (tiling.strip_width - 1) * columns.stride +
                           columns.kernel.value);
    const int room = correlation.stage_words / correlation.cell_words() / tiling.pitch.value;
    if (room < rows.kernel.value) continue;
    const int most_lines = (room - rows.kernel.value) / tiling.line_rows + 1;
    tiling.tile_lines = ceil_div(lines, ceil_div(lines, most_lines));
    const double cycles = line_cycles(correlation, tiling, anchor_cycles);
    if (!best || cycles * strips < best->cycles * best->conv.strips.value) best = {tiling, cycles};
  }
  return best;
}

// Gives the blocks ranges of equal cycles, and returns those. `cycles` has each zone's for a line.
double share_lines(const std::vector<double>& cycles, int most_blocks, Correlation& correlation) {
  constexpr double kTableCycles = 3000;
  const int zones = correlation.zones();
  const int32_t* const first_line = correlation.first_line_of_zone;
  std::vector<double> before{0};
  for (int zone = 0; zone < zones; ++zone) {
    before.push_back(before[zone] + (first_line[zone + 1] - first_line[zone]) * cycles[zone] +
                     kTableCycles);
  }
  const double share = before[zones] / most_blocks;
  int& blocks = correlation.blocks;
  for (int index = 0, zone = 0; index < most_blocks; ++index) {
    while (before[zone + 1] <= index * share) ++zone;
    const int line = std::min<double>(
        first_line[zone] + (index * share - before[zone]) / cycles[zone], first_line[zone + 1] - 1);
    if (blocks > 0 && line == correlation.first_line_of_block[blocks - 1]) continue;
    correlation.first_line_of_block[blocks] = line,
    correlation.first_zone_of_block[blocks++] = zone;
  }
  correlation.first_line_of_block[blocks] = first_line[zones];
  correlation.first_zone_of_block[blocks] = zones - 1;
  for (int zone = 0, block = 0; zone <= zones; ++zone) {
    while (block + 1 < blocks && correlation.first_zone_of_block[block + 1] < zone) ++block;
    correlation.first_table_of_zone[zone] = block + zone;
  }
  return share;
}

}  // namespace

std::optional<Choice<Correlation>> plan_correlation(const LayerFacts& layer,
                                                    const DeviceFacts& device) {
  const ConvShape32 shape = narrow(layer.shape);
  Correlation correlation{shape.batch,
                          shape.out_channels,
                          Divisor(shape.in_channels),
                          shape.input,
                          shape.weight,
                          describe_axis(shape.in_height, shape.out_height, shape.kernel_height,
                                        shape.stride_height, shape.padding_height),
                          describe_axis(shape.in_width, shape.out_width, shape.kernel_width,
                                        shape.stride_width, shape.padding_width)};
  correlation.reach = correlation.columns.stride * (correlation.columns.groups - 1);
  // Copies in flight need the rest as L1 cache. The pipeline's barriers take a few bytes.
  constexpr int kMostSharedBytes = 163 << 10, kBarrierBytes = 256;
  correlation.stage_words = (std::min(device.shared_bytes, kMostSharedBytes) - kBarrierBytes -
                             Correlation::kScratchBytes) /
                            Correlation::kStages / sizeof(float);
  const auto anchor_cycles = choose_frames(device, correlation);
  if (!anchor_cycles) return std::nullopt;

  double kind_cycles[2][2];
  for (const bool is_tall : {false, true}) {
    for (const bool is_wide : {false, true}) {
      const auto choice = choose_tiling(correlation, is_tall, is_wide, *anchor_cycles);
      if (!choice) return std::nullopt;
      correlation.tilings[is_tall][is_wide] = choice->conv;
      kind_cycles[is_tall][is_wide] = choice->cycles;
    }
  }
  std::vector<double> cycles;
  int64_t lines = 0;
  for (int zone = 0; zone < correlation.zones(); ++zone) {
    const ZoneTiling& tiling = correlation.tiling_of(zone);
    const bool is_wide = zone % correlation.columns.segments() == correlation.columns.leading;
    cycles.push_back(kind_cycles[tiling.is_tall][is_wide]);
    lines += int64_t{ceil_div(shape.batch, Correlation::kQuad)} * tiling.strips.value *
             (tiling.is_tall ? correlation.rows.interior : 1);
    if (lines >= kIndexLimit) return std::nullopt;
    correlation.first_line_of_zone[zone + 1] = lines;
  }
  const int most_blocks = std::min(device.multiprocessors, Correlation::kMaxBlocks);
  const double products = share_lines(cycles, most_blocks, correlation);

  const double read = memory_cycles(layer.input_bytes() / correlation.rows.spacing, device);
  const double elements = shape.in_channels * shape.taps();
  const double filters = ceil_div(shape.out_channels, device.multiprocessors) *
                         (kSmallKernelCycles + elements * elements / 8);
  const double start = 12000 + 5000 * correlation.frames_across * correlation.frames_down;
  return {{correlation, start + soft_maximum(products, read) + kSmallKernelCycles + filters}};
}

}  // namespace fcb
