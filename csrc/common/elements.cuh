// Moving elements of any float type to and from float32 registers.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>
#include <type_traits>

#include "common/ptx.cuh"
#include "common/types.h"

namespace fcb {

// Elements in a 16-byte vector.
template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T>
constexpr bool kIsFloat32 = std::is_same_v<T, float>;

// As the dense family multiplies it.
template <class T>
__device__ __forceinline__ float as_operand(T value) {
  return kIsFloat32<T> ? round_to_tf32(value) : static_cast<float>(value);
}

// Of a 16-bit T.
template <class T>
using PairOf = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;

template <class To, class From>
__device__ __forceinline__ To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Two adjacent elements, rounded to T, as one word of 4 or 8 bytes.
template <class T>
__device__ __forceinline__ auto pack_pair(float first, float second) {
  if constexpr (std::is_same_v<T, float>) {
    return make_float2(first, second);
  } else if constexpr (std::is_same_v<T, __half>) {
    return bit_cast<uint32_t>(__floats2half2_rn(first, second));
  } else {
    return bit_cast<uint32_t>(__floats2bfloat162_rn(first, second));
  }
}

template <class T>
__device__ __forceinline__ PairOf<T> twice(float value) {
  return bit_cast<PairOf<T>>(pack_pair<T>(value, value));
}

// As pack_pair for a 16-bit T, with negative values turned to zeros. NaN stays.
template <class T>
__device__ __forceinline__ uint32_t pack_rectified(float first, float second) {
  uint32_t word;
  if constexpr (std::is_same_v<T, __half>) {
    asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.relu.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  }
  return word;
}

template <class T>
__device__ __forceinline__ float2 unpack_pair(uint32_t word) {
  if constexpr (std::is_same_v<T, __half>) {
    return __half22float2(bit_cast<__half2>(word));
  } else {
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000u)};
  }
}

template <class T>
__device__ __forceinline__ void unpack(const uint4 vector, float (&values)[kLanes<T>]) {
  const uint32_t words[4] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (std::is_same_v<T, float>) {
      values[i] = __uint_as_float(words[i]);
    } else {
      const float2 pair = unpack_pair<T>(words[i]);
      values[2 * i] = pair.x;
      values[2 * i + 1] = pair.y;
    }
  }
}

template <class T>
__device__ __forceinline__ uint4 pack(const float (&values)[kLanes<T>]) {
  uint32_t words[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (std::is_same_v<T, float>) {
      words[i] = __float_as_uint(values[i]);
    } else {
      words[i] = pack_pair<T>(values[2 * i], values[2 * i + 1]);
    }
  }
  return {words[0], words[1], words[2], words[3]};
}

__device__ __forceinline__ float2 operator+(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }
__device__ __forceinline__ float4 operator+(float4 a, float4 b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

struct Add {
  template <class Value>
  __device__ Value operator()(const Value& a, const Value& b) const {
    return a + b;
  }
};

// The first of every four lanes gets their sum.
__device__ __forceinline__ float2 add_quad(float2 pair) {
#pragma unroll
  for (int distance = 1; distance < 4; distance *= 2) {
    pair.x += __shfl_down_sync(~0u, pair.x, distance);
    pair.y += __shfl_down_sync(~0u, pair.y, distance);
  }
  return pair;
}

// Free of branches, so that several of these are in flight at once.
__device__ __forceinline__ float load(const Tensor1d& vector, int64_t index, float if_absent = 0) {
  const bool present = vector.data && static_cast<uint32_t>(index) < vector.size;
  const bool wide = vector.dtype == DType::kFloat32;
  index *= vector.stride;
  const uint32_t word =
      load_or_zero(static_cast<const uint32_t*>(vector.data) + index, present && wide);
  const uint32_t bits =
      load_or_zero(static_cast<const uint16_t*>(vector.data) + index, present && !wide);
  const float narrow = vector.dtype == DType::kFloat16 ? unpack_pair<__half>(bits).x
                                                       : unpack_pair<__nv_bfloat16>(bits).x;
  return !present ? if_absent : wide ? __uint_as_float(word) : narrow;
}

// Into the L2 cache. That is safe while the kernel before may still write it.
__device__ __forceinline__ void prefetch(const Tensor1d& vector, int64_t index) {
  if (!vector.data || static_cast<uint32_t>(index) >= vector.size) return;
  prefetch(static_cast<const char*>(vector.data) +
           index * vector.stride * element_bytes(vector.dtype));
}

__device__ __forceinline__ void store(const Tensor1d& vector, int64_t index, float value) {
  if (!vector.data || static_cast<uint32_t>(index) >= vector.size) return;
  index *= vector.stride;
  if (vector.dtype == DType::kFloat32) {
    static_cast<float*>(vector.data)[index] = value;
  } else if (vector.dtype == DType::kFloat16) {
    static_cast<__half*>(vector.data)[index] = __float2half_rn(value);
  } else {
    static_cast<__nv_bfloat16*>(vector.data)[index] = __float2bfloat16_rn(value);
  }
}

}  // namespace fcb
