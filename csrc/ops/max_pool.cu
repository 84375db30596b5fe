// Both kernels compare and select whole words, which hold one float32 or two 16-bit elements. A
// mask has all bits of an element set or none, and a word of taps has one in each element's place.
#include "common/launch.cuh"
#include "functors/activation.cuh"
#include "ops/channel_tiles.cuh"
#include "ops/pool.cuh"

namespace fcb {
namespace {

constexpr int kThreads = ChannelTiles::kThreads;

struct alignas(kVectorBytes) Words {
  uint32_t at[4];
};

template <class T>
struct WordOf {
  using Pair = PairOf<T>;
  using Winners = uint2;

  __device__ static uint32_t product(uint32_t a, uint32_t b) {
    return bit_cast<uint32_t>(__hmul2(bit_cast<Pair>(a), bit_cast<Pair>(b)));
  }
  // As in PyTorch, the first of equal values wins, and the last NaN.
  __device__ static uint32_t wins(uint32_t value, uint32_t best) {
    const Pair own = bit_cast<Pair>(value);
    return __hgt2_mask(own, bit_cast<Pair>(best)) | __hneu2_mask(own, own);
  }
  __device__ static uint32_t taps(int tap) { return tap * 0x00010001u; }
  __device__ static uint32_t same_taps(uint32_t a, uint32_t b) {
    return __heq2_mask(bit_cast<__half2>(a), bit_cast<__half2>(b));  // Exact for subnormals too.
  }
  __device__ static Winners narrow(const Words& taps) {
    return {__byte_perm(taps.at[0], taps.at[1], 0x6420),
            __byte_perm(taps.at[2], taps.at[3], 0x6420)};
  }
  __device__ static uint32_t widen(Winners winners, int word) {
    return __byte_perm(word < 2 ? winners.x : winners.y, 0, word % 2 ? 0x4342 : 0x4140);
  }
};

template <>
struct WordOf<float> {
  using Winners = uint32_t;

  __device__ static uint32_t product(uint32_t a, uint32_t b) {
    return __float_as_uint(__uint_as_float(a) * __uint_as_float(b));
  }
  __device__ static uint32_t wins(uint32_t value, uint32_t best) {
    const float own = __uint_as_float(value);
    return own > __uint_as_float(best) || isnan(own) ? ~0u : 0;
  }
  __device__ static uint32_t taps(int tap) { return tap; }
  __device__ static uint32_t same_taps(uint32_t a, uint32_t b) { return a == b ? ~0u : 0; }
  __device__ static Winners narrow(const Words& taps) {
    return taps.at[0] | taps.at[1] << 8 | taps.at[2] << 16 | taps.at[3] << 24;
  }
  __device__ static uint32_t widen(Winners winners, int word) { return winners >> 8 * word & 0xff; }
};

__device__ __forceinline__ void replace(uint32_t mask, uint32_t& word, uint32_t other) {
  word = (word & ~mask) | (other & mask);
}

// The largest of a window's values times `signs`, or without kSigned of the values themselves.
template <class T, bool kSigned>
struct Maximum {
  static constexpr int kSide = 3;  // Of a square of loads in flight.
  Words values{}, taps{};

  // Taps in the padding move to the nearest pixel. One that comes twice changes nothing.
  __device__ __forceinline__ Maximum(const Windows& pool, const Words* input, const Pixel& pixel,
                                     const Words& signs) {
    using Word = WordOf<T>;
    const Windows::Axis &height = pool.height, &width = pool.width;
    const int top = pixel.row * height.stride.value - height.padding;
    const int left = pixel.column * width.stride.value - width.padding;
    const auto inside = [](int first, int tap, const Windows::Axis& axis) {
      return min(max(first + min(tap, axis.kernel - 1), 0), axis.size - 1);
    };
    // A wider window goes row by row, so that its taps come in their order.
    const int rows = width.kernel <= kSide ? kSide : 1;
    Words best{};
    uint32_t is_first = ~0u;
    for (int down = 0; down < height.kernel; down += rows) {
      for (int right = 0; right < width.kernel; right += kSide) {
        const int busy_rows = min(rows, height.kernel - down);
        Words loaded[kSide][kSide];
#pragma unroll
        for (int r = 0; r < kSide; ++r) {
          const int line =
              (pixel.sample * height.size + inside(top, down + r, height)) * width.size;
#pragma unroll
          for (int c = 0; c < kSide; ++c) {
            const int index = (line + inside(left, right + c, width)) * pool.vectors.value;
            if (r < busy_rows) loaded[r][c] = input[index];
          }
        }
#pragma unroll
        for (int r = 0; r < kSide; ++r) {
          if (r >= busy_rows) break;
          const int first_tap = (inside(top, down + r, height) - top) * width.kernel - left;
#pragma unroll
          for (int c = 0; c < kSide; ++c) {
            const uint32_t tap = Word::taps(first_tap + inside(left, right + c, width));
#pragma unroll
            for (int i = 0; i < 4; ++i) {
              const uint32_t value = loaded[r][c].at[i];
              const uint32_t key = kSigned ? Word::product(value, signs.at[i]) : value;
              const uint32_t wins = Word::wins(key, best.at[i]) | (r + c == 0 ? is_first : 0);
              replace(wins, best.at[i], key), replace(wins, taps.at[i], tap);
              if (kSigned) replace(wins, values.at[i], value);
            }
          }
        }
        is_first = 0;
      }
    }
    if (!kSigned) values = best;
  }
};

// A thread writes one vector on each turn. Overlapping windows find each other's loads in the L1
// cache. A pending value rises with y times the sign of its gain, so only the winner is finished.
template <class T, bool kPending>
__global__ void __launch_bounds__(kThreads, kPending ? 2 : 3)
    max_pool_kernel(const __grid_constant__ Windows pool, const Words* input,
                    const __grid_constant__ Normalization pending, const MaxPoolResults results) {
  __shared__ TileAffines<T> affines;
  const TilePlace<T> place(pool.tiles, blockIdx.x % pool.tiles.count);
  const int rows = pool.tiles.rows();
  const int first = blockIdx.x / pool.tiles.count * pool.turns * rows;
  const int pixels = pool.out_pixels();
  wait_for_previous_kernel();
  if constexpr (kPending) affines.fill(pending, place);
  if (!place.is_busy) return;

  Words signs{};
  if constexpr (kPending) {
    float values[kLanes<T>];
#pragma unroll
    for (int i = 0; i < kLanes<T>; ++i) {
      const float gain = affines.gains[place.column][i];
      values[i] = (gain > 0) - (gain < 0);
    }
    signs = bit_cast<Words>(pack<T>(values));
  }
#pragma unroll 1
  for (int index = first + place.row; index < min(first + pool.turns * rows, pixels);
       index += rows) {
    const Pixel pixel(index, pool.height.out_size, pool.width.out_size);
    const Maximum<T, kPending> maximum(pool, input + place.vector, pixel, signs);
    const int own = index * pool.vectors.value + place.vector;
    uint4 output = bit_cast<uint4>(maximum.values);
    if constexpr (kPending) {
      if (results.winning_y) static_cast<uint4*>(results.winning_y)[own] = output;
      Affine affine[kLanes<T>];
      float z[kLanes<T>];
      affines.read(place, affine), unpack<T>(output, z);
#pragma unroll
      for (int i = 0; i < kLanes<T>; ++i) z[i] = clamped(pending.activation, affine[i](z[i]));
      output = pack<T>(z);
    }
    static_cast<uint4*>(results.output)[own] = output;
    using Winners = typename WordOf<T>::Winners;
    if (results.winners)
      static_cast<Winners*>(results.winners)[own] = WordOf<T>::narrow(maximum.taps);
  }
}

// A thread writes one vector of each pixel of a cell. The windows that reach a cell start in it and
// in the cells before, so all its pixels share them.
template <class T>
__global__ void __launch_bounds__(kThreads, 4)
    max_pool_backward_kernel(const __grid_constant__ Windows pool, const Words* grad_output,
                             const typename WordOf<T>::Winners* winners, uint4* grad_input) {
  using Word = WordOf<T>;
  constexpr int kSide = 2;  // Of a square of windows in registers.
  const Windows::Axis &height = pool.height, &width = pool.width;
  const int index = blockIdx.x * kThreads + threadIdx.x, cell_index = pool.vectors.divide(index);
  const int vector = index - cell_index * pool.vectors.value;
  const Pixel cell(cell_index, height.cells, width.cells);
  wait_for_previous_kernel();
  if (cell.sample >= pool.batch) return;

  Words gradients[kSide][kSide];
  typename Word::Winners taps[kSide][kSide];
  // The windows that start so many cells up and back, and those before them.
  const auto load = [&](int up, int back) {
#pragma unroll
    for (int k = 0; k < kSide * kSide; ++k) {
      const int r = k / kSide, c = k % kSide;
      const uint32_t row = cell.row - up - r, column = cell.column - back - c;
      const int line = (cell.sample * height.out_size.value + row) * width.out_size.value;
      const int source = (line + column) * pool.vectors.value + vector;
      gradients[r][c] = {}, taps[r][c] = {};
      if (row < height.out_size.value && column < width.out_size.value &&
          (up + r) * height.stride.value < height.kernel &&
          (back + c) * width.stride.value < width.kernel) {
        gradients[r][c] = grad_output[source], taps[r][c] = winners[source];
      }
    }
  };
  const bool holds_all =
      height.kernel <= kSide * height.stride.value && width.kernel <= kSide * width.stride.value;
  if (holds_all) load(0, 0);

#pragma unroll 1
  for (int down = 0; down < height.stride.value; ++down) {
#pragma unroll 1
    for (int right = 0; right < width.stride.value; ++right) {
      float sums[kLanes<T>] = {};
#pragma unroll 1
      for (int up = 0; down + up * height.stride.value < height.kernel; up += kSide) {
#pragma unroll 1
        for (int back = 0; right + back * width.stride.value < width.kernel; back += kSide) {
          if (!holds_all) load(up, back);
#pragma unroll
          for (int k = 0; k < kSide * kSide; ++k) {
            const int r = k / kSide, c = k % kSide;
            const int tap_row = down + (up + r) * height.stride.value;
            const int tap_column = right + (back + c) * width.stride.value;
            if (tap_row >= height.kernel || tap_column >= width.kernel) continue;
            const uint32_t tap = Word::taps(tap_row * width.kernel + tap_column);
            Words won = gradients[r][c];
#pragma unroll
            for (int i = 0; i < 4; ++i)
              won.at[i] &= Word::same_taps(Word::widen(taps[r][c], i), tap);
            float values[kLanes<T>];
            unpack<T>(bit_cast<uint4>(won), values);
#pragma unroll
            for (int i = 0; i < kLanes<T>; ++i) sums[i] += values[i];
          }
        }
      }
      const uint32_t row = cell.row * height.stride.value + down - height.padding;
      const uint32_t column = cell.column * width.stride.value + right - width.padding;
      if (row >= height.size || column >= width.size) continue;
      const int line = (cell.sample * height.size + row) * width.size;
      grad_input[(line + column) * pool.vectors.value + vector] = pack<T>(sums);
    }
  }
}

}  // namespace

void launch_max_pool(const Stream& stream, const Windows& pool, const void* input,
                     const Normalization* pending, const MaxPoolResults& results) {
  const int blocks = ceil_div(pool.out_pixels(), pool.turns * pool.tiles.rows()) * pool.tiles.count;
  with_type(pool.dtype, [&](auto element) {
    with_flag(pending, [&](auto is_pending) {
      launch<max_pool_kernel<decltype(element), is_pending()>>(
          stream, blocks, kThreads, 0, pool, static_cast<const Words*>(input),
          pending ? *pending : Normalization{}, results);
    });
  });
}

void launch_max_pool_backward(const Stream& stream, const Windows& pool, const void* grad_output,
                              const void* winners, void* grad_input) {
  with_type(pool.dtype, [&](auto element) {
    using T = decltype(element);
    launch<max_pool_backward_kernel<T>>(
        stream, ceil_div(pool.cells() * pool.vectors.value, kThreads), kThreads, 0, pool,
        static_cast<const Words*>(grad_output),
        static_cast<const typename WordOf<T>::Winners*>(winners), static_cast<uint4*>(grad_input));
  });
}

}  // namespace fcb
