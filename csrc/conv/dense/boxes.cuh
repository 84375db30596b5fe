// A box of 64 pixels and 64 channels, as four warps hold it, and as it lies in shared memory.
//
// In registers a box is transposed. Lane 4 g + t of warp w holds channels 16 w + g and 16 w + g + 8
// of pixels 8 j + 2 t and the next, for j < 8. Value 4 j + 2 r + i is pixel i of channel r. In 16
// bits, word 2 j + r is that pair, and in float32 each value is a word. This is both the tensor
// cores' result and their left operand.
//
// In shared memory a row is a pixel, whose vectors are swizzled by the row's last three bits. A
// panel is 8 KB of such rows: a whole box in 16 bits, and half of one in float32. It gives each
// thread four slices of four words.
#pragma once

#include "common/elements.cuh"
#include "common/mma.cuh"
#include "common/ptx.cuh"
#include "conv/dense/params.h"

namespace fcb {

using BoxValues = float[32];
using PanelWords = uint32_t[16];
template <class T>
using BoxWords = uint32_t[8 * sizeof(T)];

template <class T>
constexpr int kPanelRows = kPanelBytes / (kBoxSize * sizeof(T));

// In a register. The compiler would read the block's place in its cluster again for each use.
__device__ __forceinline__ uint32_t dynamic_shared_address() {
  extern __shared__ __align__(1024) char boxes[];
  return uniform(shared_address(boxes));
}

__device__ __forceinline__ char* shared_at(uint32_t address) {
  return static_cast<char*>(__cvta_shared_to_generic(address));
}

// The warp's 16 channels among a box's.
__device__ __forceinline__ int own_slab() { return threadIdx.x / 32 % 4; }

// The thread's first channel in a box.
__device__ __forceinline__ int own_box_channel() { return own_slab() * 16 + threadIdx.x % 32 / 4; }

// The layer's own channel, for one of a tensor that has `stack` of the layer's pixels in each of
// its own. Those past the tensor's count as its last.
__device__ __forceinline__ int layer_channel(int channel, int channels, int stack) {
  channel = min(channel, channels - 1);
#pragma unroll 1
  for (; stack > 1; stack >>= 1) {
    channels >>= 1;
    if (channel >= channels) channel -= channels;
  }
  return channel;
}

// Which of the thread's two channels a value belongs to.
constexpr __device__ int channel_of_value(int index) { return index / 2 % 2; }

// The first of a box's words in a tensor's mask.
__device__ __forceinline__ int64_t mask_index(int pixel_box, int channel, int channels) {
  return (int64_t{pixel_box} * ceil_div(channels, kBoxSize) + channel / kBoxSize) * 128;
}

// A value's bit in its thread's word.
constexpr __device__ uint32_t mask_bit(int index) { return 1u << (index / 2 + index % 2 * 16); }

// The mask word of a box's first pixels, which are fewer than all.
__device__ __forceinline__ uint32_t mask_of_pixels(int pixels) {
  const auto words = [&](int pixel) { return (1u << 2 * ((max(pixels - pixel, 0) + 7) / 8)) - 1; };
  const int first = 2 * (threadIdx.x % 4);
  return words(first) | words(first + 1) << 16;
}

template <class T, int kWords>
__device__ __forceinline__ void apply_mask(uint32_t bits, uint32_t (&words)[kWords]) {
#pragma unroll
  for (int i = 0; i < kWords; ++i) {
    if constexpr (kIsFloat32<T>) {
      if (!(bits & mask_bit(i))) words[i] = 0;
    } else {
      words[i] &= (bits >> i & 0x10001u) * 0xffffu;
    }
  }
}

// The thread's pixels that lie inside the tensor: bit 2 j + i is for pixel 8 j + 2 t + i.
constexpr uint32_t kAllHeld = 0xffff;

// Of a box's first pixels.
__device__ __forceinline__ uint32_t held_of_run(int pixels) {
  if (pixels >= kBoxSize) return kAllHeld;
  return (1u << (pixels / 8 * 2 + min(max(pixels % 8 - 2 * int(threadIdx.x % 4), 0), 2))) - 1;
}

// The same pixels as a mask word.
__device__ __forceinline__ uint32_t mask_of_held(uint32_t held) {
  return ((held | held << 15) & 0x55555555u) * 3;
}

// The pixel that this lane names to ldmatrix and stmatrix, among each 16 of a box.
__device__ __forceinline__ int own_box_pixel() {
  return threadIdx.x % 32 / 16 * 8 + threadIdx.x % 8;
}

// The 16 bytes of a 16-bit pixel that it names.
__device__ __forceinline__ cute::uint128_t* own_vector(char* box, uint32_t pixel,
                                                       uint32_t slab = own_slab()) {
  const uint32_t column = slab * 2 + threadIdx.x / 8 % 2;
  return reinterpret_cast<cute::uint128_t*>(box) + pixel * 8 + (column ^ pixel % 8);
}

// One of the thread's float32 values.
__device__ __forceinline__ uint32_t* own_float(char* box, int index, uint32_t slab = own_slab()) {
  const uint32_t row = threadIdx.x % 4 * 2, g = threadIdx.x % 32 / 4;
  const uint32_t first = row * kBoxSize + (g / 4 ^ row) * 4 + g % 4;
  const uint32_t swizzle = (slab % 2 * 4 + channel_of_value(index) * 2 + index % 2) * 4;
  return reinterpret_cast<uint32_t*>(box) + (first ^ swizzle) +
         ((index / 4 * 8 + index % 2) * kBoxSize + slab / 2 * 32);
}

// The four words of a slice, as the warp of that slab would hold them.
template <class T>
__device__ __forceinline__ void read_slice(char* box, int slab, int slice, uint32_t* words) {
  if constexpr (kIsFloat32<T>) {
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = own_float(box, i, slab)[slice * 8 * kBoxSize];
  } else {
    load_matrices<true>(own_vector(box, own_box_pixel(), slab) + slice * 128, words);
  }
}

// A box, or a panel.
template <class T, int kWords>
__device__ __forceinline__ void read_box(char* box, uint32_t (&words)[kWords]) {
#pragma unroll
  for (int i = 0; i < kWords; i += 4) read_slice<T>(box, own_slab(), i / 4, words + i);
}

template <class T, int kValues, int kWords>
__device__ __forceinline__ void pack_box(const float (&values)[kValues],
                                         uint32_t (&words)[kWords]) {
  static_assert(sizeof(T) * kValues == sizeof(words));
#pragma unroll
  for (int i = 0; i < kWords; ++i) {
    if constexpr (kIsFloat32<T>) {
      words[i] = __float_as_uint(values[i]);
    } else {
      words[i] = pack_pair<T>(values[2 * i], values[2 * i + 1]);
    }
  }
}

template <class T, int kValues, int kWords>
__device__ __forceinline__ void unpack_box(const uint32_t (&words)[kWords],
                                           float (&values)[kValues]) {
  static_assert(sizeof(T) * kValues == sizeof(words));
#pragma unroll
  for (int i = 0; i < kWords; ++i) {
    if constexpr (kIsFloat32<T>) {
      values[i] = __uint_as_float(words[i]);
    } else {
      const float2 pair = unpack_pair<T>(words[i]);
      values[2 * i] = pair.x, values[2 * i + 1] = pair.y;
    }
  }
}

// Into the place of the first box, so that the epilogue's code need not be repeated for each.
template <int kBox = 1, int kSize>
__device__ __forceinline__ void bring_forward(float (&sums)[kSize], int box) {
  if constexpr (32 * (kBox + 1) < kSize) {
    if (box > kBox) return bring_forward<kBox + 1>(sums, box);
  }
#pragma unroll
  for (int i = 0; i < 32; ++i) sums[i] = copy_of(sums[32 * kBox + i]);
}

}  // namespace fcb
