// The main loop of the wgrad in TF32, on mma.sync: wgmma cannot transpose such operands.
//
// The product is [filter][pixel] x [pixel][column], where a column is one channel of one tap. A
// tile is a rectangle of at most 128 output pixels, whose input is loaded once, with its halo. A
// lane reads each value of the right operand at its pixel's offset plus its column's, so that any
// filter, stride and dilation are alike, and a thin input needs no padding.
//
//   a stage:  each pixel's offset in the input | grad_y | the input
//
// Lane 4 g + t holds the sums of filters 2 g and the next of each 16, for columns 2 t and the
// next of each 8. Channels that do not exist are not loaded. They reach only sums that are not
// written.
#pragma once

#include "conv/dense/mma/product.cuh"
#include "conv/tf32_wgrad/params.h"

namespace fcb {

template <int kColumns>
class Tf32WgradLoop {
  using Window = Tf32Wgrad::Window;
  using Fragment = mma::Fragment<float>;
  static constexpr int kOctets = kColumns / 8, kSlabs = Tf32Wgrad::kTileChannels / 16;

 public:
  __device__ Tf32WgradLoop(const Tf32Wgrad& wgrad, const float* grad_y, const float* input)
      : wgrad_(wgrad),
        grad_y_(grad_y),
        input_(input),
        warp_(uniform(threadIdx.x / 32)),
        first_step_(warp_ / wgrad.column_warps) {
    const Window& window = wgrad.input;
#pragma unroll
    for (int j = 0; j < kOctets; ++j) {
      const auto [tap, channel] = column_at(8 * j + threadIdx.x % 32 / 4);
      const int down = wgrad.row_taps.divide(tap), right = tap - down * wgrad.width.kernel;
      const int offset = down * wgrad.height.dilation * window.row_pitch +
                         right * wgrad.width.dilation * window.column_pitch + channel;
      column_offsets_[j] = tap < wgrad.taps() ? offset * sizeof(float) : 0;
    }
  }

  __device__ __forceinline__ void run() {
    const int ahead = wgrad_.stages - 1,
              count = ceil_div<int>(wgrad_.tiles - blockIdx.z, wgrad_.split_k);
    // Each turn fills the stage that the last one used.
    int slot = 0;
#pragma unroll 1
    for (int turn = -ahead; turn < count; ++turn) {
      const int filled = slot;
      slot = slot == ahead ? 0 : slot + 1;
      const int steps = turn < 0 ? 0 : await_tile(turn);
      // A scheduler has two warps. One multiplies while the other asks for the next tile.
      int step = first_step_, end = warp_ < Tf32Wgrad::kWarps / 2 ? 0 : steps / 2;
#pragma unroll 1
      for (bool has_asked = false;; has_asked = true, end = steps) {
        if (wgrad_.grad_y.channels - first_filter() > Tf32Wgrad::kTileChannels / 2) {
          multiply<kSlabs>(stage_at(slot), step, end);
        } else {
          multiply<kSlabs / 2>(stage_at(slot), step, end);
        }
        if (has_asked) break;
        if (turn + ahead < count) load(corner_of(turn + ahead), stage_at(filled));
        commit_async_copies();
      }
    }
  }

  __device__ __forceinline__ void write(float* partials) const {
    const int filters = wgrad_.grad_y.channels, channels = wgrad_.input.channels;
    const int64_t partial = blockIdx.z * wgrad_.pixel_warps + first_step_;
    const int filter = first_filter() + threadIdx.x % 32 / 4 * 2;
    partials += (partial * wgrad_.taps() * filters + filter) * channels + first_channel();
#pragma unroll
    for (int i = 0; i < 2 * kOctets; ++i) {
      const auto [tap, channel] = column_at(i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2);
      if (tap >= wgrad_.taps() || first_channel() + channel >= channels) continue;
      float* const to = partials + (tap * filters * channels + channel);
#pragma unroll
      for (int row = 0; row < 2 * kSlabs; ++row) {
        if (filter + row / 2 * 16 < filters)
          to[(row / 2 * 16 + row % 2) * channels] = sums_[row / 2][i / 2][row % 2 * 2 + i % 2];
      }
    }
  }

 private:
  struct Corner {
    int sample, row, column;
  };

  struct Column {
    int tap, channel;
  };

  __device__ int first_filter() const { return blockIdx.y * Tf32Wgrad::kTileChannels; }
  __device__ int first_channel() const { return blockIdx.x * wgrad_.input.tile_channels; }

  __device__ Column column_at(int in_warp) const {
    const int column = (warp_ & wgrad_.column_warps - 1) * kColumns + in_warp;
    const int tap = wgrad_.tap_channels.divide(column);
    return {tap, column - tap * wgrad_.tap_channels.value};
  }

  __device__ float* stage_at(int slot) const {
    return reinterpret_cast<float*>(shared_at(shared_ + slot * wgrad_.stage_floats() * 4));
  }

  __device__ Corner corner_of(int turn) const {
    int index = blockIdx.z + turn * wgrad_.split_k;
    if (wgrad_.is_backwards) index = wgrad_.tiles - 1 - index;
    const int line = wgrad_.across.divide(index), sample = wgrad_.down.divide(line);
    return {sample, (line - sample * wgrad_.down.value) * wgrad_.grad_y.rows,
            (index - line * wgrad_.across.value) * wgrad_.grad_y.columns.value};
  }

  // Until it has arrived, and all warps are done with the last. Returns its steps of 8 pixels.
  __device__ __forceinline__ int await_tile(int turn) const {
    mma::wait_for_stage(wgrad_.stages);
    const Window& window = wgrad_.grad_y;
    return ceil_div(min(window.rows, window.height - corner_of(turn).row) * window.columns.value,
                    8);
  }

  __device__ __forceinline__ void load(const Corner& corner, float* stage) const {
    const Window &out = wgrad_.grad_y, &in = wgrad_.input;
    const Tf32Wgrad::Axis &height = wgrad_.height, &width = wgrad_.width;
    if (const int pixel = threadIdx.x; pixel < Tf32Wgrad::kTilePixels) {
      // One that does not exist sees what the first does. So its gradient of zero meets no infinity
      // but in sums that have it anyway.
      const int row = out.columns.divide(pixel), column = pixel - row * out.columns.value;
      const bool exists =
          row < min(out.rows, out.height - corner.row) && corner.column + column < out.width;
      const int offset =
          row * height.stride * in.row_pitch + column * width.stride * in.column_pitch;
      reinterpret_cast<int*>(stage)[pixel] = exists ? offset * sizeof(float) : 0;
    }
    stage += Tf32Wgrad::kTilePixels;
    load_window(out, grad_y_, first_filter(), corner, stage);
    load_window(in, input_, first_channel(),
                {corner.sample, corner.row * height.stride - height.padding,
                 corner.column * width.stride - width.padding},
                stage + out.floats);
  }

  __device__ __forceinline__ static void load_window(const Window& window, const float* tensor,
                                                     int first_channel, const Corner& corner,
                                                     float* shared) {
    const Strides& strides = window.strides;
    const int channels = min(window.tile_channels, window.channels - first_channel);
    const int thread = fresh_thread_index(), bits = window.lane_bits();
    // Neighbouring lanes read neighbouring addresses.
    const int own = window.in_vectors ? thread % 16 * 4 : thread % 32 >> (5 - bits);
    const int first =
        window.in_vectors ? thread / 16 : (thread / 32 * 32 >> bits) + (thread & (31 >> bits));
    if (own >= channels) return;
    tensor += corner.sample * strides.outer + (first_channel + own) * strides.channel;
    const auto for_each_pixel = [&](auto copy) {
#pragma unroll 1
      for (int pixel = first; pixel < window.pixels; pixel += Tf32Wgrad::kThreads >> bits) {
        const int down = window.columns.divide(pixel), right = pixel - down * window.columns.value;
        const uint32_t row = corner.row + down, column = corner.column + right;
        copy(tensor + row * strides.row + column * strides.column,
             shared + down * window.row_pitch + right * window.column_pitch + own,
             down < window.rows && row < window.height && column < window.width);
      }
    };
    if (window.in_vectors) {
      return for_each_pixel([](const float* from, float* to, bool exists) {
        cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>::copy(*reinterpret_cast<const uint4*>(from),
                                                           *reinterpret_cast<uint4*>(to), exists);
      });
    }
    for_each_pixel([&](const float* from, float* to, bool exists) {
#pragma unroll 4
      for (int channel = own; channel < channels; channel += 1 << bits) {
        copy_word_or_zero_async(to, from, exists);
        from += strides.channel << bits, to += 1 << bits;
      }
    });
  }

  template <int kOwnSlabs>
  __device__ __forceinline__ void multiply(const float* stage, int& step, int end) {
    constexpr int kPitch = Tf32Wgrad::kPixelPitch;
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const auto* const offsets = reinterpret_cast<const int*>(stage) + t;
    stage += Tf32Wgrad::kTilePixels;
    const float* const grad_y = stage + t * kPitch + 2 * g;
    const auto* const input = reinterpret_cast<const char*>(stage + wgrad_.grad_y.floats);
#pragma unroll 1
    for (; step < end; step += wgrad_.pixel_warps) {
      const char* const pixels[] = {input + offsets[8 * step], input + offsets[8 * step + 4]};
      Fragment left[kOwnSlabs];
#pragma unroll
      for (int m = 0; m < kOwnSlabs; ++m) {
        const float* const filters = grad_y + 8 * step * kPitch + 16 * m;
        const uint2 first = *reinterpret_cast<const uint2*>(filters),
                    second = *reinterpret_cast<const uint2*>(filters + 4 * kPitch);
        left[m] = Fragment{{first.x, first.y, second.x, second.y}}.rounded();
      }
#pragma unroll
      for (int j = 0; j < kOctets; ++j) {
        const uint32_t first = rounded(pixels[0] + column_offsets_[j]),
                       second = rounded(pixels[1] + column_offsets_[j]);
#pragma unroll
        for (int m = 0; m < kOwnSlabs; ++m) left[m].multiply(first, second, sums_[m][j]);
      }
    }
  }

  __device__ __forceinline__ static uint32_t rounded(const void* value) {
    return __float_as_uint(round_to_tf32(*static_cast<const float*>(value)));
  }

  const Tf32Wgrad& wgrad_;
  const float *const grad_y_, *const input_;
  const int warp_, first_step_;
  const uint32_t shared_ = dynamic_shared_address();
  int column_offsets_[kOctets];  // In bytes, as the pixels' are.
  float sums_[kSlabs][kOctets][4] = {};
};

}  // namespace fcb
