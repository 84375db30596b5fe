// A 1x1 layer inside the depthwise fprop, on the tensor cores: 16 pixels by one sector of its
// channels at a time, from pixels and filters in shared memory.
//
// A sector's filters stand in the order that leaves each lane with 4 adjacent channels of a pixel.
#pragma once

#include "common/mma.cuh"
#include "conv/depthwise/tile.cuh"
#include "functors/normalize.cuh"

namespace fcb::depthwise {

// So many of the layer's `channels`, from the `first` on, into memory that has been cleared. They
// are ready after the next barrier.
__device__ __forceinline__ void load_filters(const PointwiseFilters& of, int first, int count,
                                             int channels) {
  const int vectors = of.vectors.value;
  for (int index = threadIdx.x; index < count * vectors; index += blockDim.x) {
    const int row = of.vectors.divide(index), vector = index - row * vectors;
    const int channel = first + (row & ~15) + row % 8 / 2 * 4 + row % 16 / 8 * 2 + row % 2;
    if (channel >= channels) continue;
    reinterpret_cast<uint4*>(shared_memory() + of.weights_offset + row * of.pitch)[vector] =
        static_cast<const uint4*>(of.weight)[int64_t{channel} * vectors + vector];
  }
  float* const table = reinterpret_cast<float*>(shared_memory() + of.affines_offset);
  for (int index = threadIdx.x; index < count; index += blockDim.x) {
    const auto [gain, shift] = gain_and_shift(of.norm, min(first + index, channels - 1));
    float* const own = table + index / 4 * 8 + index % 4;
    own[0] = gain, own[4] = shift;
  }
}

template <class T>
class SectorFilters {
 public:
  __device__ __forceinline__ SectorFilters(const PointwiseFilters& of, uint32_t sector,
                                           uint32_t lane)
      : of_(of),
        weights_(shared_address(shared_memory()) + of.weights_offset + lane / 8 % 2 * kVectorBytes +
                 (sector * Tiling::kSectorChannels + lane / 16 * 8 + lane % 8) * of.pitch),
        first_weights_(load_shared_matrices(weights_)) {
    const auto* const table = reinterpret_cast<const float4*>(shared_memory() + of.affines_offset) +
                              2 * (4 * sector + lane % 4);
    gain_ = table[0], shift_ = table[1];
  }

  // Convolves and normalises pixel lane / 4 of a tile, and the one 8 further. `pixels` is the
  // address of pixel lane % 16, and of its vector lane / 16.
  __device__ __forceinline__ void apply(uint32_t pixels, float4 (&z)[2]) const {
    z[0] = z[1] = {};
    add_product(load_shared_matrices(pixels), first_weights_, z);
#pragma unroll 1
    for (int depth = kStepBytes; depth < of_.vectors.value * kVectorBytes; depth += kStepBytes)
      add_product(load_shared_matrices(pixels + depth), load_shared_matrices(weights_ + depth), z);
#pragma unroll
    for (float4& d : z) {
      d = {fmaf(d.x, gain_.x, shift_.x), fmaf(d.y, gain_.y, shift_.y), fmaf(d.z, gain_.z, shift_.z),
           fmaf(d.w, gain_.w, shift_.w)};
    }
  }

 private:
  static constexpr int kStepBytes = 2 * kVectorBytes;  // The depth of one instruction.

  __device__ __forceinline__ static void add_product(uint4 x, uint4 w, float4 (&z)[2]) {
    MmaSync<T>::fma(z[0].x, z[0].y, z[1].x, z[1].y, x.x, x.y, x.z, x.w, w.x, w.y, z[0].x, z[0].y,
                    z[1].x, z[1].y);
    MmaSync<T>::fma(z[0].z, z[0].w, z[1].z, z[1].w, x.x, x.y, x.z, x.w, w.z, w.w, z[0].z, z[0].w,
                    z[1].z, z[1].w);
  }

  const PointwiseFilters& of_;
  const uint32_t weights_;
  const uint4 first_weights_;
  float4 gain_, shift_;
};

}  // namespace fcb::depthwise
