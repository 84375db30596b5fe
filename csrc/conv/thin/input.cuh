// Brings a tile of the input into shared memory, as the right operand of the products.
#pragma once

#include "conv/thin/operands.cuh"

namespace fcb {

// Output rows [row, row + rows) and columns [column, column + width) of one sample.
struct ThinTile {
  int sample, row, rows, column, width;
};

struct StagedTile {
  bool usable;    // False: the tensor cores would not give the right result.
  float unscale;  // Undoes the scale of the split.
};

template <class T, ThinPass kPass>
class InputStager {
 public:
  __device__ InputStager(const ThinConv& conv, ThinHeader& header, uint4* cells,
                         const ThinTeam& team)
      : conv_(conv), header_(header), cells_(cells), team_(team) {}

  // Run by one team. Starts and ends with its barrier.
  __device__ __forceinline__ StagedTile stage(const ThinTile& tile) {
    if constexpr (kSplit<T>) {
      return stage_split(tile);
    } else {
      return stage_whole(tile);
    }
  }

 private:
  static constexpr int kLeastPeak = 11, kIdealPeak = 13;  // Exponents; float16 ends at 15.
  static constexpr int kRows = rows_in_flight(kPass);
  static constexpr int kCellVectors = kSlots / kLanes<T>;                     // In global memory.
  static constexpr bool kMayCast = !kSplit<T> && kPass < ThinPass::kWinners;  // With no backward.
  using Bits = std::conditional_t<kSplit<T>, uint32_t, uint16_t>;

  // A zero weight times infinity is NaN, in an output that the infinity has no part in.
  __device__ __forceinline__ StagedTile stage_whole(const ThinTile& tile) const {
    using Pair = PairOf<T>;
    const Pair zero = bit_cast<Pair>(0u);
    Pair poison = zero;
    team_.sync();  // Every warp is done with the last tile.
    for_each_cell(tile, [&](int index, const uint32_t (&words)[kSlots]) {
#pragma unroll
      for (int i = 0; i < 4; ++i) poison = __hfma2(bit_cast<Pair>(words[i]), zero, poison);
      cells_[index] = {words[0], words[1], words[2], words[3]};
    });
    if constexpr (kPass == ThinPass::kWgrad) clear_margins(tile);
    fence_async_proxy();
    const bool poisoned = bit_cast<uint32_t>(poison) & 0x7fff7fffu;
    return {team_.sync_and_count(poisoned) == 0, 1.f};
  }

  // The last chunk reaches up to a chunk's length past a plane's rows, where anything may be left.
  // Wgrad multiplies those cells by zero, so they must be finite.
  __device__ __forceinline__ void clear_margins(const ThinTile& tile) const {
    const ThinTiling& tiling = conv_.tiling;
    const int cell = (tile.rows + tiling.halo_rows) * tiling.pitch.value + team_.thread();
    const int first = cell < tiling.plane_cells ? 0 : tiling.plane_count - 1;
#pragma unroll 1
    for (int plane = first; plane < tiling.plane_count; ++plane) {
      cells_[plane * tiling.plane_cells + cell] = {};
    }
  }

  // The scale follows from the tile's peak, which is only known afterwards. So a tile is split with
  // the last one's scale, and again if that turns out not to suit it.
  __device__ __forceinline__ StagedTile stage_split(const ThinTile& tile) {
    // A low part resolves 2^-25, so a cell whose values are all below kFaint has lost bits. That
    // matters once there are enough such cells to fill a filter's window.
    constexpr float kFaint = 0x1p-6f;
    constexpr int kFaintThreads = 4;
    uint32_t* peaks = header_.warp_peaks + team_.index * 4 * team_.size;
    while (true) {
      float peak = 0;
      uint32_t faintest = ~0u;  // One less than the smallest cell peak that is not zero.
      team_.sync();             // Every warp is done with the last tile, and with `peaks`.
      for_each_cell(tile, [&](int index, const uint32_t (&words)[kSlots]) {
        float values[kSlots], cell_peak = 0;
#pragma unroll
        for (int slot = 0; slot < kSlots; ++slot) {
          values[slot] = __uint_as_float(words[slot]);
          cell_peak = max_or_nan(cell_peak, fabsf(values[slot]));
        }
        peak = max_or_nan(peak, cell_peak);
        faintest = min(faintest, __float_as_uint(cell_peak) - 1);
        split_cell(values, cells_[conv_.tiling.part_cells + index], cells_[index]);
      });
      fence_async_proxy();
      const uint32_t warp_peak = __reduce_max_sync(~0u, __float_as_uint(peak));
      const int self = team_.thread();
      if (self % 32 == 0) peaks[self / 32] = warp_peak;
      const int faint_threads = team_.sync_and_count(faintest < __float_as_uint(kFaint));

      const uint32_t tile_peak = __reduce_max_sync(~0u, peaks[min(self % 32, 4 * team_.size - 1)]);
      const int better = limit_scale(exponent_ + kIdealPeak - exponent_of(tile_peak));
      const bool suits = fits_half(tile_peak) && exponent_of(tile_peak) >= kLeastPeak;
      if (suits || better == exponent_) {
        return {fits_half(tile_peak) && faint_threads < kFaintThreads, power_of_two(-exponent_)};
      }
      exponent_ = uniform(better);
    }
  }

  // Whether a cell is one or two aligned vectors in global memory.
  __device__ bool cells_are_vectors() const {
    const ConvShape32& shape = conv_.shape;
    const int64_t strides = shape.input.outer | shape.input.row | shape.input.column;
    return shape.input.channel == 1 && shape.in_channels % kSlots == 0 &&
           (reinterpret_cast<uintptr_t>(conv_.input) | strides * sizeof(T)) % kVectorBytes == 0;
  }

  // Calls `use(index, words)` for this thread's cells of the tile. `words` starts with the cell's
  // bytes as they would stand in an array of T, scaled, and with zeros for padding. A thread takes
  // a few cells above each other, since they share all that depends on the column.
  template <class Use>
  __device__ __forceinline__ void for_each_cell(const ThinTile& tile, Use use) const {
    const ConvShape32& shape = conv_.shape;
    const ThinTiling& tiling = conv_.tiling;
    const int row_shift = tiling.row_shift, row_step = shape.stride_height >> row_shift;
    const int rows = (tile.rows + tiling.halo_rows) << row_shift, pitch = tiling.pitch.value;
    const int top = tile.row * shape.stride_height - shape.padding_height;
    const int left = tile.column * shape.stride_width - shape.padding_width;
    const bool vectors = cells_are_vectors();

#pragma unroll 1
    for (int index = 0; index < tiling.pack_count; ++index) {
      const ThinTiling::ChannelPack& pack = tiling.packs[index];
      const Bits* channels = static_cast<const Bits*>(conv_.input) +
                             tile.sample * shape.input.outer + index * kSlots * shape.input.channel;
      const int items = ceil_div<uint32_t>(rows, kRows) * pitch << pack.column_shift;
      const int to_odd_row = row_shift ? tiling.plane_cells << pack.column_shift : pitch;
#pragma unroll 1
      for (int item = team_.thread(); item < items; item += team_.threads()) {
        const int position = item >> pack.column_shift, parity = item & pack.column_shift;
        const int row_batch = tiling.pitch.divide(position), column = position - row_batch * pitch;
        const int row = row_batch * kRows;
        uint32_t words[kRows][kSlots];
        load_cells(channels, pack, top + row * row_step, row_step,
                   left + column * shape.stride_width + parity, vectors, words);
        if constexpr (kSplit<T>) scale(index, words);
        const int first =
            (pack.first_plane + parity) * tiling.plane_cells + (row >> row_shift) * pitch + column;
#pragma unroll
        for (int k = 0; k < kRows; ++k) {
          if (row + k < rows)
            use(first + k % 2 * to_odd_row + (k / 2 * 2 >> row_shift) * pitch, words[k]);
        }
      }
    }
  }

  // Loads the cell whose first pixel is (y, x), and those below it.
  __device__ __forceinline__ void load_cells(const Bits* channels,
                                             const ThinTiling::ChannelPack& pack, int y,
                                             int row_step, int x, bool vectors,
                                             uint32_t (&words)[kRows][kSlots]) const {
    const ConvShape32& shape = conv_.shape;
    const int before = min(max(-x, 0), kSlots) << pack.pixel_shift;
    const int inside = min(max(shape.in_width - x, 0), kSlots) << pack.pixel_shift;
    const uint32_t slots =
        pack.slot_mask & __funnelshift_lc(0, ~0u, before) & ~__funnelshift_lc(0, ~0u, inside);
    // A row of padding loads the nearest real one, and is zeroed afterwards.
    const Bits* cells[kRows];
#pragma unroll
    for (int k = 0; k < kRows; ++k) {
      const int row = min(max(y + k * row_step, 0), shape.in_height - 1);
      cells[k] = channels + (row * static_cast<int>(shape.input.row) +
                             x * static_cast<int>(shape.input.column));
    }

    if (vectors) {
#pragma unroll
      for (int i = 0; i < kRows * kCellVectors; ++i) {
        const auto* cell = reinterpret_cast<const uint4*>(cells[i / kCellVectors]);
        const uint4 vector = slots ? cell[i % kCellVectors] : uint4{};
        uint32_t* part = words[i / kCellVectors] + i % kCellVectors * 4;
        part[0] = vector.x, part[1] = vector.y, part[2] = vector.z, part[3] = vector.w;
      }
    } else if (kMayCast && conv_.casts_input) {
      load_slots<uint32_t>(cells, pack, slots, words);
      if constexpr (kMayCast) {
#pragma unroll
        for (int i = 0; i < 4 * kRows; ++i) {
          uint32_t* cell = words[i / 4];
          cell[i % 4] =
              pack_pair<T>(__uint_as_float(cell[i % 4 * 2]), __uint_as_float(cell[i % 4 * 2 + 1]));
        }
      }
    } else {
      load_slots<Bits>(cells, pack, slots, words);
#pragma unroll
      for (int i = 0; i < (kSplit<T> ? 0 : 4 * kRows); ++i) {
        uint32_t* cell = words[i / 4];
        cell[i % 4] = __byte_perm(cell[i % 4 * 2], cell[i % 4 * 2 + 1], 0x5410);
      }
    }

    if (y >= 0 && y + (kRows - 1) * row_step < shape.in_height) return;
#pragma unroll
    for (int k = 0; k < kRows; ++k) {
      const int row = y + k * row_step;
#pragma unroll
      for (int i = 0; i < 4 * kCellVectors; ++i) {
        if (row < 0 || row >= shape.in_height) words[k][i] = 0;
      }
    }
  }

  // Each into a word of its own.
  template <class Element>
  __device__ __forceinline__ static void load_slots(const Bits* const (&cells)[kRows],
                                                    const ThinTiling::ChannelPack& pack,
                                                    uint32_t slots,
                                                    uint32_t (&words)[kRows][kSlots]) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
#pragma unroll
      for (int k = 0; k < kRows; ++k) {
        const char* address = reinterpret_cast<const char*>(cells[k]) + pack.slot_bytes[slot];
        words[k][slot] =
            load_or_zero(reinterpret_cast<const Element*>(address), slots & 1u << slot);
      }
    }
  }

  __device__ __forceinline__ void scale(int channel_pack, uint32_t (&words)[kRows][kSlots]) const {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const float factor = header_.slot_balance[channel_pack][slot] * power_of_two(exponent_);
#pragma unroll
      for (auto& cell : words) cell[slot] = __float_as_uint(__uint_as_float(cell[slot]) * factor);
    }
  }

  const ThinConv& conv_;
  ThinHeader& header_;
  uint4* const cells_;
  const ThinTeam& team_;
  int exponent_ = kIdealPeak - 1;  // Of the scale. The first guess suits peaks from 1/2 to 16.
};

}  // namespace fcb
