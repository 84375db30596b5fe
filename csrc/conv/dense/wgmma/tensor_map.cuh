// Describes tensors to Hopper's copy engine, TMA. Every box lands in shared memory as rows
// of 64 or 128 bytes, under the swizzle of that size, with zeros for whatever lies outside the
// tensor.
#pragma once

#include <cuda.h>

#include <algorithm>

#include "common/launch.cuh"
#include "conv/dense/tiles.cuh"

namespace fcb::wgmma {

inline void check_encoding(CUresult status) {
  if (status == CUDA_SUCCESS) return;
  throw std::runtime_error("fused_conv_bn: the driver refused a tensor map with error " +
                           std::to_string(status));
}

// A row of a box.
struct MapRow {
  int32_t element_bytes = 2;
  CUtensorMapDataType type = CU_TENSOR_MAP_DATA_TYPE_UINT16;
  int32_t bytes = kRowBytes, pitch = kRowBytes;

  // An operand in float32 is rounded to TF32 on its way in. The tensor cores would truncate it.
  static MapRow of(DType dtype, bool is_operand) {
    if (dtype != DType::kFloat32) return {};
    return {4, is_operand ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : CU_TENSOR_MAP_DATA_TYPE_FLOAT32};
  }

  MapRow with_bytes(int32_t count) const { return {element_bytes, type, count, pitch}; }
  MapRow cut_to(int32_t channels) const {
    return with_bytes(loaded_bytes(channels, element_bytes, pitch));
  }
  uint32_t channels() const { return bytes / element_bytes; }
};

// `sizes` and `box` start with the channels, which `gap` more elements follow.
template <int kRank>
CUtensorMap tiled_map(const void* data, const int32_t (&sizes)[kRank],
                      const cuuint32_t (&box)[kRank], int32_t gap = 0, MapRow row = {}) {
  static const auto encode =
      driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  cuuint64_t extents[kRank], strides[kRank];
  cuuint32_t steps[kRank];
  for (int i = 0; i < kRank; ++i) {
    extents[i] = sizes[i], steps[i] = 1;
    strides[i] = i == 0 ? row.element_bytes * (extents[0] + gap) : strides[i - 1] * extents[i];
  }
  CUtensorMap map;
  check_encoding(
      encode(&map, row.type, kRank, const_cast<void*>(data), extents, strides, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE,
             row.pitch == kRowBytes ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
  return map;
}

inline CUtensorMap matrix_map(const void* data, int32_t pixels, int32_t channels, int32_t gap,
                              MapRow row) {
  return tiled_map(data, {channels, pixels}, {row.channels(), kBoxSize}, gap, row);
}

inline CUtensorMap halo_map(const void* data, const Patches& patches, const Squares& squares,
                            MapRow row) {
  return tiled_map(
      data, {patches.channels, patches.width.size, patches.height.size, patches.batch},
      {row.channels(), cuuint32_t(squares.halo_width), cuuint32_t(squares.halo_height), 1},
      patches.gap, row);
}

// For a tensor of the convolution's output size.
inline CUtensorMap squares_map(const void* data, const Patches& patches, int32_t channels,
                               int32_t gap, MapRow row) {
  return tiled_map(data, {channels, patches.out_width.value, patches.out_height(), patches.batch},
                   {row.channels(), Squares::kSide, Squares::kSide, 1}, gap, row);
}

// A box is 64 consecutive corners of windows, row by row and sample by sample. They lie `steps`
// apart, between `lower` and `upper`, which count from an image's first and last pixel.
inline CUtensorMap im2col_map(const void* data, const int32_t (&sizes)[4],
                              const cuuint64_t (&strides)[3], MapRow row,
                              const int (&lower)[2] = {}, const int (&upper)[2] = {},
                              const int (&steps)[2] = {1, 1}) {
  static const auto encode =
      driver_function<decltype(cuTensorMapEncodeIm2col)>("cuTensorMapEncodeIm2col");
  cuuint64_t extents[4];
  std::copy_n(sizes, 4, extents);
  const cuuint32_t all_steps[] = {1, cuuint32_t(steps[0]), cuuint32_t(steps[1]), 1};
  CUtensorMap map;
  check_encoding(encode(&map, row.type, 4, const_cast<void*>(data), extents, strides, lower, upper,
                        row.channels(), kBoxSize, all_steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                        CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
  return map;
}

// A box is one tap of 64 consecutive output pixels.
inline CUtensorMap patches_map(const void* data, const Patches& patches, MapRow row) {
  if (patches.is_matrix)
    return matrix_map(data, patches.pixels(), patches.channels, patches.gap, row);
  const Patches::Axis &width = patches.width, &height = patches.height;
  const cuuint64_t pitch = row.element_bytes * (cuuint64_t(patches.channels) + patches.gap);
  // With Phases, the number of windows does not follow from the filter and the padding.
  const auto upper = [](const Patches::Axis& axis, int32_t windows) {
    return axis.stride == 1 ? windows - axis.size - axis.padding
                            : axis.padding - (axis.kernel - 1) * axis.dilation;
  };
  return im2col_map(data, {patches.channels, width.size, height.size, patches.batch},
                    {pitch, pitch * width.size, pitch * width.size * height.size}, row,
                    {-width.padding, -height.padding},
                    {upper(width, patches.out_width.value), upper(height, patches.out_height())},
                    {width.stride, height.stride});
}

// For one phase's pixels of a tensor of the dgrad's output size.
inline CUtensorMap phase_map(const void* data, const DenseConv& conv, int phase, int32_t gap,
                             MapRow row) {
  const Patches& patches = conv.terms[0].patches;
  const Phases& phases = conv.phases;
  const int32_t across = patches.out_width.value, down = patches.out_height();
  const cuuint64_t pixel = row.element_bytes * (cuuint64_t(conv.out_channels) + gap);
  const cuuint64_t line = pixel * phases.width.stride * across;
  return im2col_map(
      static_cast<const char*>(data) + phases.row(phase) * line + phases.column(phase) * pixel,
      {conv.out_channels, across, down, patches.batch},
      {pixel * phases.width.stride, line * phases.height.stride,
       line * phases.height.stride * down},
      row);
}

template <int kPhases>
struct MappedParams : DenseParams {
  CUtensorMap inputs[2], weights[2], remainder, outputs[kPhases], addends[kPhases], factor_map;
};

template <int kPhases>
MappedParams<kPhases> with_maps(const DenseParams& given, bool transposes) {
  const DenseConv& conv = given.conv;
  const DenseAddend& addend = given.addend;
  const DenseTiling& tiling = conv.tiling;
  MappedParams<kPhases> params{given};
  const MapRow operand = MapRow::of(conv.dtype, true),
               result = MapRow::of(conv.dtype, false).cut_to(conv.out_channels);
  const auto weight_map = [&](const void* weight, const Patches& patches) {
    if (transposes) {
      return tiled_map(weight, {conv.out_channels, patches.taps(), patches.channels},
                       {kBoxSize, 1, kBoxSize});
    }
    return tiled_map(weight, {patches.channels, patches.taps(), conv.out_channels},
                     {operand.channels(), 1, cuuint32_t(tiling.tile_m * kBoxSize)}, 0, operand);
  };
  for (int i = 0; i < conv.term_count; ++i) {
    const auto& [patches, input, weight] = conv.terms[i];
    const MapRow row = operand.with_bytes(tiling.input_row_bytes[i]);
    params.inputs[i] = tiling.squares ? halo_map(input, patches, tiling.squares, row)
                                      : patches_map(input, patches, row);
    params.weights[i] = weight_map(weight, patches);
  }
  if (conv.remainder.weight) {
    params.remainder = weight_map(conv.remainder.weight, conv.terms[conv.term_count - 1].patches);
  }
  const Patches& patches = conv.terms[0].patches;
  for (int phase = 0; phase < conv.phases.count(); ++phase) {
    const auto output_map = [&](const void* data, int32_t gap, const Subsampling& subsampling) {
      if (kPhases > 1 && !subsampling.skips_pixels())
        return phase_map(data, conv, phase, gap, result);
      if (tiling.squares) return squares_map(data, patches, conv.out_channels, gap, result);
      return matrix_map(data, subsampling.place_of(patches.pixels() * conv.phases.count()).row,
                        conv.out_channels, gap, result);
    };
    params.outputs[phase] = output_map(conv.output, conv.output_gap, {});
    if (addend.data)
      params.addends[phase] = output_map(addend.data, addend.gap, addend.subsampling);
  }
  if (const DenseFactor& factor = given.factor; factor.data)
    params.factor_map = matrix_map(factor.data, patches.pixels(), factor.channels, factor.gap,
                                   operand.cut_to(factor.channels));
  return params;
}

}  // namespace fcb::wgmma
