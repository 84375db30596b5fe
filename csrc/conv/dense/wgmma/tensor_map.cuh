// Describes 16-bit tensors to Hopper's copy engine, TMA. Every box lands in shared memory as rows
// of 64 or 128 bytes, under the swizzle of that size, with zeros for whatever lies outside the
// tensor.
#pragma once

#include <cuda.h>

#include "common/launch.cuh"
#include "conv/dense/tiles.cuh"

namespace fcb::wgmma {

inline void check_encoding(CUresult status) {
  if (status == CUDA_SUCCESS) return;
  throw std::runtime_error("fused_conv_bn: the driver refused a tensor map with error " +
                           std::to_string(status));
}

// `sizes` and `box` start with the channels, which `gap` more elements follow.
template <int kRank>
CUtensorMap tiled_map(const void* data, const int32_t (&sizes)[kRank],
                      const cuuint32_t (&box)[kRank], int32_t gap = 0) {
  static const auto encode =
      driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  cuuint64_t extents[kRank], strides[kRank];
  cuuint32_t steps[kRank];
  for (int i = 0; i < kRank; ++i) {
    extents[i] = sizes[i], steps[i] = 1;
    strides[i] = i == 0 ? 2 * (extents[0] + gap) : strides[i - 1] * extents[i];
  }
  CUtensorMap map;
  check_encoding(encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, kRank, const_cast<void*>(data),
                        extents, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                        box[0] == kBoxSize ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
                        CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
  return map;
}

inline CUtensorMap matrix_map(const void* data, int32_t pixels, int32_t channels, int32_t gap) {
  return tiled_map(data, {channels, pixels}, {kBoxSize, kBoxSize}, gap);
}

inline CUtensorMap halo_map(const void* data, const Patches& patches, const Squares& squares) {
  return tiled_map(data, {patches.channels, patches.width.size, patches.height.size, patches.batch},
                   {kBoxSize, cuuint32_t(squares.halo_width), cuuint32_t(squares.halo_height), 1},
                   patches.gap);
}

// For a tensor of the convolution's output size.
inline CUtensorMap squares_map(const void* data, const Patches& patches, int32_t channels,
                               int32_t gap) {
  const int32_t width = patches.out_width.value, height = patches.out_pixels.value / width;
  return tiled_map(data, {channels, width, height, patches.batch},
                   {kBoxSize, Squares::kSide, Squares::kSide, 1}, gap);
}

// A box is one tap of 64 consecutive output pixels.
inline CUtensorMap patches_map(const void* data, const Patches& patches) {
  if (patches.is_matrix) return matrix_map(data, patches.pixels(), patches.channels, patches.gap);
  static const auto encode =
      driver_function<decltype(cuTensorMapEncodeIm2col)>("cuTensorMapEncodeIm2col");
  const Patches::Axis &width = patches.width, &height = patches.height;
  const cuuint64_t extents[] = {cuuint64_t(patches.channels), cuuint64_t(width.size),
                                cuuint64_t(height.size), cuuint64_t(patches.batch)};
  const cuuint64_t pitch = 2 * (extents[0] + patches.gap);
  const cuuint64_t strides[] = {pitch, pitch * extents[1], pitch * extents[1] * extents[2]};
  // Where a window's first tap may lie, from the image's first and last pixel.
  const int lower[] = {-width.padding, -height.padding};
  const int upper[] = {width.padding - (width.kernel - 1) * width.dilation,
                       height.padding - (height.kernel - 1) * height.dilation};
  const cuuint32_t steps[] = {1, cuuint32_t(width.stride), cuuint32_t(height.stride), 1};
  CUtensorMap map;
  check_encoding(encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, const_cast<void*>(data), extents,
                        strides, lower, upper, kBoxSize, kBoxSize, steps,
                        CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                        CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
  return map;
}

struct MappedParams : DenseParams {
  CUtensorMap inputs[2], weights[2], remainder, output, addend_map;
};

inline MappedParams with_maps(const DenseParams& given, bool is_dgrad) {
  const DenseConv& conv = given.conv;
  const DenseAddend& addend = given.addend;
  const DenseTiling& tiling = conv.tiling;
  MappedParams params{given};
  const auto weight_map = [&](const void* weight, const Patches& patches) {
    if (is_dgrad) {
      return tiled_map(weight, {conv.out_channels, patches.taps(), patches.channels},
                       {kBoxSize, 1, kBoxSize});
    }
    return tiled_map(weight, {patches.channels, patches.taps(), conv.out_channels},
                     {kBoxSize, 1, cuuint32_t(tiling.tile_m * kBoxSize)});
  };
  for (int i = 0; i < conv.term_count; ++i) {
    const auto& [patches, input, weight] = conv.terms[i];
    params.inputs[i] =
        tiling.squares ? halo_map(input, patches, tiling.squares) : patches_map(input, patches);
    params.weights[i] = weight_map(weight, patches);
  }
  if (conv.remainder.weight) {
    params.remainder = weight_map(conv.remainder.weight, conv.terms[conv.term_count - 1].patches);
  }
  const Patches& patches = conv.terms[0].patches;
  const auto output_map = [&](const void* data, int32_t gap, const Subsampling& subsampling) {
    if (tiling.squares) return squares_map(data, patches, conv.out_channels, gap);
    return matrix_map(data, subsampling.place_of(patches.pixels()).row, conv.out_channels, gap);
  };
  params.output = output_map(conv.output, conv.output_gap, {});
  if (addend.data) params.addend_map = output_map(addend.data, addend.gap, addend.subsampling);
  return params;
}

}  // namespace fcb::wgmma
