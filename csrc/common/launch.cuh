// Launching a kernel and choosing its element type.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <optional>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "common/stream.h"
#include "common/types.h"

namespace fcb {

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next call would report it again.
  throw std::runtime_error(std::string("fused_conv_bn: CUDA error while ") + action + ": " +
                           cudaGetErrorString(status));
}

// The driver is reached through the runtime, so the module loads where there is none.
template <class Function>
Function* driver_function(const char* name) {
  void* address = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &address, 12000, cudaEnableDefault),
        "looking up a function of the driver");
  if (!address) throw std::runtime_error(std::string("fused_conv_bn: the driver has no ") + name);
  return reinterpret_cast<Function*>(address);
}

// The limit is the device's, not the launch's, so that threads cannot lower it for each other.
// Each context has its own copy of the kernel.
template <auto kKernel>
void allow_all_shared_memory(const Stream& stream) {
  thread_local std::optional<uint64_t> done_in;
  if (done_in == stream.context) return;
  int bytes = 0;
  check(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, stream.device),
        "reading the shared memory limit");
  cudaFuncAttributes own{};
  check(cudaFuncGetAttributes(&own, kKernel), "reading a kernel's attributes");
  bytes -= own.sharedSizeBytes;
  check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
        "raising the shared memory limit");
  done_in = stream.context;
}

// Its blocks may form clusters along z, on Hopper.
struct LaunchGrid {
  dim3 blocks;
  unsigned cluster_depth = 1;

  LaunchGrid(unsigned blocks) : blocks(blocks) {}
  LaunchGrid(dim3 blocks, unsigned cluster_depth = 1)
      : blocks(blocks), cluster_depth(cluster_depth) {}
};

// The kernel must call wait_for_previous_kernel() before it touches global memory, but for weights
// that the kernel before is known not to write.
template <auto kKernel, class... Args>
void launch(const Stream& stream, LaunchGrid grid, int threads, int shared_bytes,
            const Args&... args) {
  constexpr int kSurelyAllowed = 46 << 10;  // Static shared memory counts towards the 48 KB.
  if (shared_bytes > kSurelyAllowed) allow_all_shared_memory<kKernel>(stream);
  cudaLaunchAttribute attributes[2]{};
  cudaLaunchConfig_t config{};
  config.gridDim = grid.blocks;
  config.blockDim = threads;
  config.dynamicSmemBytes = shared_bytes;
  config.stream = static_cast<cudaStream_t>(stream.handle);
  config.attrs = attributes;
  if (stream.dependent_launch) {
    cudaLaunchAttribute& overlap = attributes[config.numAttrs++];
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster_depth > 1) {
    cudaLaunchAttribute& cluster = attributes[config.numAttrs++];
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {1, 1, grid.cluster_depth};
  }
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
