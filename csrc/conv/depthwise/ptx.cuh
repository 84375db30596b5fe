// The instructions that only the depthwise kernels need. Shared memory goes by 32-bit addresses.
#pragma once

#include <cstdint>

namespace fcb::depthwise {

// Hides where a value came from. The compiler would derive it again wherever it is used.
__device__ __forceinline__ uint32_t pinned(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

__device__ __forceinline__ float2 pinned(float2 pair) {
  asm volatile("" : "+f"(pair.x), "+f"(pair.y));
  return pair;
}

template <class T>
__device__ __forceinline__ T* pinned(T* pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}

// base + count * bytes, as one wide multiply-add.
template <class Byte>
__device__ __forceinline__ Byte* advanced(Byte* base, uint32_t count, uint32_t bytes) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(base) : "r"(count), "r"(bytes));
  return base;
}

__device__ __forceinline__ uint32_t load_shared_word(uint32_t address) {
  uint32_t word;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
}

__device__ __forceinline__ float2 load_shared_pair(uint32_t address) {
  float2 pair;
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];"
               : "=f"(pair.x), "=f"(pair.y)
               : "r"(address)
               : "memory");
  return pair;
}

__device__ __forceinline__ void store_shared_pair(uint32_t address, float2 pair) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(address), "f"(pair.x), "f"(pair.y)
               : "memory");
}

__device__ __forceinline__ void clear_shared_vector(uint32_t address) {
  asm volatile("st.shared.v4.u32 [%0], {0, 0, 0, 0};" ::"r"(address) : "memory");
}

// ldmatrix: each lane names a row of one of four 8 x 8 matrices, and gets two elements of each.
__device__ __forceinline__ uint4 load_shared_matrices(uint32_t address) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(address)
               : "memory");
  return words;
}

__device__ __forceinline__ void store_shared_words_if(bool wanted, uint32_t address, uint2 words) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %3, 0; @p st.shared.v2.u32 [%0], {%1, %2};}" ::"r"(address),
      "r"(words.x), "r"(words.y), "r"(static_cast<uint32_t>(wanted))
      : "memory");
}

__device__ __forceinline__ void store_words_if(bool wanted, void* global, uint2 words) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %3, 0; @p st.global.v2.u32 [%0], {%1, %2};}" ::"l"(global),
      "r"(words.x), "r"(words.y), "r"(static_cast<uint32_t>(wanted))
      : "memory");
}

// The rest take effect where `mask` has bit number `bit`. They are predicated: the compiler would
// branch or select, and these loops have no issue slots to spare.

__device__ __forceinline__ void copy_vector_async_if(uint32_t mask, int bit, uint32_t address,
                                                     const void* global) {
  asm volatile(
      "{.reg .pred p; .reg .b32 t; and.b32 t, %2, %3; setp.ne.u32 p, t, 0;\n"
      "@p cp.async.cg.shared.global [%0], [%1], 16;}" ::"r"(address),
      "l"(global), "r"(mask), "r"(1u << bit)
      : "memory");
}

__device__ __forceinline__ void store_word_if(uint32_t mask, int bit, void* global, uint32_t word) {
  asm volatile(
      "{.reg .pred p; .reg .b32 t; and.b32 t, %2, %3; setp.ne.u32 p, t, 0;\n"
      "@p st.global.u32 [%0], %1;}" ::"l"(global),
      "r"(word), "r"(mask), "r"(1u << bit)
      : "memory");
}

__device__ __forceinline__ void store_shared_word_if(uint32_t mask, int bit, uint32_t address,
                                                     uint32_t word) {
  asm volatile(
      "{.reg .pred p; .reg .b32 t; and.b32 t, %2, %3; setp.ne.u32 p, t, 0;\n"
      "@p st.shared.u32 [%0], %1;}" ::"r"(address),
      "r"(word), "r"(mask), "r"(1u << bit)
      : "memory");
}

__device__ __forceinline__ void add_product_if(uint32_t mask, int bit, float a, float b,
                                               float& sum) {
  asm("{.reg .pred p; .reg .b32 t; and.b32 t, %3, %4; setp.ne.u32 p, t, 0;\n"
      "@p fma.rn.f32 %0, %1, %2, %0;}"
      : "+f"(sum)
      : "f"(a), "f"(b), "r"(mask), "r"(1u << bit));
}

}  // namespace fcb::depthwise
