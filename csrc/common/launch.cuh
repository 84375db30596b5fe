// Launching a kernel and choosing its element type.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <atomic>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "kernels.h"

namespace fcb {

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next call would report it again.
  throw std::runtime_error(std::string("fused_conv_bn: CUDA error while ") + action + ": " +
                           cudaGetErrorString(status));
}

// The limit is the device's, not the launch's, so that threads cannot lower it for each other.
template <auto kKernel>
void allow_all_shared_memory(int device) {
  static std::atomic<uint64_t> done_on{0};
  const uint64_t bit = device < 64 ? uint64_t{1} << device : 0;
  if (done_on.load(std::memory_order_acquire) & bit) return;
  int bytes = 0;
  check(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
        "reading the shared memory limit");
  check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
        "raising the shared memory limit");
  done_on.fetch_or(bit, std::memory_order_release);
}

// The kernel must call wait_for_previous_kernel() before it touches global memory.
template <auto kKernel, class... Args>
void launch(const Queue& queue, dim3 grid, int threads, int shared_bytes, const Args&... args) {
  if (shared_bytes > (48 << 10)) allow_all_shared_memory<kKernel>(queue.device);
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = grid;
  config.blockDim = threads;
  config.dynamicSmemBytes = shared_bytes;
  config.stream = static_cast<cudaStream_t>(queue.stream);
  config.attrs = &overlap;
  config.numAttrs = queue.dependent_launch ? 1 : 0;
  check(cudaLaunchKernelEx(&config, kKernel, args...), "launching a kernel");
}

// Calls `function` with a value of the C++ type that `dtype` names.
template <class Function>
void with_type(DType dtype, Function function) {
  switch (dtype) {
    case DType::kFloat32:
      return function(float{});
    case DType::kFloat16:
      return function(__half{});
    case DType::kBFloat16:
      return function(__nv_bfloat16{});
  }
}

// Calls `function` with a value of the 16-bit type that `dtype` names.
template <class Function>
void with_16_bit_type(DType dtype, Function function) {
  dtype == DType::kFloat16 ? function(__half{}) : function(__nv_bfloat16{});
}

// Calls `function` with std::true_type or std::false_type.
template <class Function>
void with_flag(bool flag, Function function) {
  flag ? function(std::true_type{}) : function(std::false_type{});
}

}  // namespace fcb
