// Single PTX instructions as named functions, for the kernels of every family.
#pragma once

#include <cstdint>

namespace fcb {

// From sm_100 on, a few kernels need some more registers than before.
#if __CUDA_ARCH__ >= 1000
constexpr bool kIsBlackwell = true;
#else
constexpr bool kIsBlackwell = false;
#endif

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// For a value that is the same across the warp: lets the compiler keep it in a uniform register.
__device__ __forceinline__ uint32_t uniform(uint32_t value) { return __reduce_or_sync(~0u, value); }

// Keeps a value in a register, where ptxas would derive it again in each turn of a loop. The whole
// warp must call it.
__device__ __forceinline__ uint32_t kept(uint32_t value) { return __shfl_xor_sync(~0u, value, 0); }

// threadIdx.x, read here and now. What is derived from it then stays inside its loop, where the
// compiler would hoist it out and spill it.
__device__ __forceinline__ uint32_t fresh_thread_index() {
  uint32_t index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// A move that stays in its branch, where the compiler would select among all branches' values.
__device__ __forceinline__ float copy_of(float value) {
  float copy;
  asm volatile("mov.f32 %0, %1;" : "=f"(copy) : "f"(value));
  return copy;
}

// Nothing that is computed from the words moves before this.
template <int kCount>
__device__ __forceinline__ void keep_here(uint32_t (&words)[kCount]) {
#pragma unroll
  for (uint32_t& word : words) asm volatile("" : "+r"(word));
}

// Waits until the stream's previous kernel is complete, then lets the next be scheduled.
__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\n griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

__device__ __forceinline__ void copy_vector_async(void* shared, const void* global) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)),
               "l"(global)
               : "memory");
}

// The L2 cache also fetches the rest of the vector's aligned 256 bytes.
__device__ __forceinline__ void copy_vector_of_run_async(void* shared, const void* global) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(shared_address(shared)),
               "l"(global)
               : "memory");
}

__device__ __forceinline__ void copy_word_async(void* shared, const void* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(shared)), "l"(global)
               : "memory");
}

// `global` need not be valid unless it is wanted.
__device__ __forceinline__ void copy_word_or_zero_async(void* shared, const void* global,
                                                        bool wanted) {
  asm volatile(
      "{.reg .pred p; setp.eq.u32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], 4, p;}" ::"r"(
          shared_address(shared)),
      "l"(global), "r"(static_cast<uint32_t>(wanted))
      : "memory");
}

__device__ __forceinline__ void prefetch(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

__device__ __forceinline__ void commit_async_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int kPending>
__device__ __forceinline__ void wait_async_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// One predicated instruction; the compiler would put the address's arithmetic under a branch.
__device__ __forceinline__ uint32_t load_or_zero(const uint32_t* global, uint32_t wanted) {
  uint32_t word = 0;
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.u32 %0, [%1];}"
               : "+r"(word)
               : "l"(global), "r"(wanted));
  return word;
}

__device__ __forceinline__ uint32_t load_or_zero(const uint16_t* global, uint32_t wanted) {
  uint32_t word = 0;
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.u16 %0, [%1];}"
               : "+r"(word)
               : "l"(global), "r"(wanted));
  return word;
}

__device__ __forceinline__ void store_vector_if(bool wanted, uint4* global, uint4 vector) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.u32 [%1], {%2, %3, %4, %5};}" ::"r"(
          static_cast<uint32_t>(wanted)),
      "l"(global), "r"(vector.x), "r"(vector.y), "r"(vector.z), "r"(vector.w));
}

// The compiler would split this store where another branch stores the halves one by one.
__device__ __forceinline__ void store_shared(void* shared, float2 pair) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(shared_address(shared)), "f"(pair.x),
               "f"(pair.y)
               : "memory");
}

__device__ __forceinline__ void store_shared(void* shared, uint32_t word) {
  *static_cast<uint32_t*>(shared) = word;
}

// Makes this thread's shared-memory stores visible to wgmma.
__device__ __forceinline__ void fence_async_proxy() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// Barrier 0 is the whole block's.
__device__ __forceinline__ void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// As sync_threads, and returns how many passed true.
__device__ __forceinline__ int sync_and_count_votes(int barrier, int threads, bool vote) {
  int count;
  asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; bar.red.popc.u32 %0, %1, %2, p;}"
               : "=r"(count)
               : "r"(barrier), "r"(threads), "r"(static_cast<uint32_t>(vote))
               : "memory");
  return count;
}

__device__ __forceinline__ void sync_warpgroup(int warpgroup) { sync_threads(warpgroup + 1, 128); }

// fmaxf and fminf drop a NaN; these keep it.
__device__ __forceinline__ float max_or_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

__device__ __forceinline__ float min_or_nan(float a, float b) {
  float result;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

// Hopper has one instruction for it, which breaks ties in another way.
__device__ __forceinline__ float round_to_tf32(float x) {
  uint32_t bits;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
#endif
  return __uint_as_float(bits);
}

// Good to 1 and 2 units in the last place; results below 2^-126 are zero.
__device__ __forceinline__ float quick_reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ __forceinline__ float quick_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

}  // namespace fcb
