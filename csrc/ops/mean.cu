#include "common/launch.cuh"
#include "ops/channel_tiles.cuh"
#include "ops/mean.h"

namespace fcb {
namespace {

constexpr int kThreads = ChannelTiles::kThreads, kInFlight = 8;

template <class T>
__global__ void __launch_bounds__(kThreads)
    mean_kernel(const __grid_constant__ ImageMean mean, const uint4* input, T* output) {
  const ChannelTiles& tiles = mean.tiles;
  const int sample = blockIdx.x / tiles.count, rows = tiles.rows();
  const TilePlace<T> place(tiles, blockIdx.x % tiles.count);
  input += sample * mean.pixels * tiles.vectors + place.vector;
  float sums[1][kLanes<T>] = {}, total[1];
  wait_for_previous_kernel();
  for (int first = place.row; place.is_busy && first < mean.pixels; first += kInFlight * rows) {
    uint4 loaded[kInFlight] = {};
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      const int pixel = first + k * rows;
      if (pixel < mean.pixels) loaded[k] = input[pixel * tiles.vectors];
    }
    float terms[kLanes<T>] = {};
#pragma unroll
    for (const uint4& vector : loaded) {
      float values[kLanes<T>];
      unpack<T>(vector, values);
#pragma unroll
      for (int i = 0; i < kLanes<T>; ++i) terms[i] += values[i];
    }
#pragma unroll
    for (int i = 0; i < kLanes<T>; ++i) sums[0][i] += terms[i];
  }
  add_up_rows(tiles, place, sums, total);
  if (place.channel < 0) return;
  output[int64_t{sample} * tiles.vectors * kLanes<T> + place.channel] =
      static_cast<T>(total[0] / mean.pixels);
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    mean_backward_kernel(const __grid_constant__ ImageMean mean, const uint4* grad_output,
                         uint4* grad_input) {
  const ChannelTiles& tiles = mean.tiles;
  const int sample = blockIdx.x / tiles.count;
  const TilePlace<T> place(tiles, blockIdx.x % tiles.count);
  wait_for_previous_kernel();
  if (!place.is_busy) return;
  float values[kLanes<T>];
  unpack<T>(grad_output[sample * tiles.vectors + place.vector], values);
#pragma unroll
  for (float& value : values) value /= mean.pixels;
  const uint4 share = pack<T>(values);
  for (int pixel = place.row; pixel < mean.pixels; pixel += tiles.rows()) {
    grad_input[(sample * mean.pixels + pixel) * tiles.vectors + place.vector] = share;
  }
}

}  // namespace

void launch_mean(const Stream& stream, const ImageMean& mean, const void* input, void* output) {
  with_type(mean.dtype, [&](auto element) {
    using T = decltype(element);
    launch<mean_kernel<T>>(stream, mean.batch * mean.tiles.count, kThreads, 0, mean,
                           static_cast<const uint4*>(input), static_cast<T*>(output));
  });
}

void launch_mean_backward(const Stream& stream, const ImageMean& mean, const void* grad_output,
                          void* grad_input) {
  with_type(mean.dtype, [&](auto element) {
    launch<mean_backward_kernel<decltype(element)>>(stream, mean.batch * mean.tiles.count, kThreads,
                                                    0, mean, static_cast<const uint4*>(grad_output),
                                                    static_cast<uint4*>(grad_input));
  });
}

}  // namespace fcb
