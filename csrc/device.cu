#include "common/launch.cuh"
#include "device.h"

namespace fcb {
namespace {

// Never launched: its attributes tell which of the build's architectures the driver chose.
__global__ void witness_kernel() {}

}  // namespace

void enter_device(int index) {
  // A new thread has no context until it sets a device, and tensor maps cannot be made without.
  thread_local bool has_context = false;
  int current = -1;
  check(cudaGetDevice(&current), "reading the current device");
  if (current != index || !has_context) check(cudaSetDevice(index), "setting the device");
  has_context = true;
}

DeviceFacts inspect_device(int index) {
  enter_device(index);
  const auto attribute = [&](cudaDeviceAttr name) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, name, index), "reading the device's attributes");
    return value;
  };
  cudaFuncAttributes code{};
  check(cudaFuncGetAttributes(&code, witness_kernel), "looking for this GPU's code in the build");

  DeviceFacts facts;
  facts.index = index;
  facts.multiprocessors = attribute(cudaDevAttrMultiProcessorCount);
  facts.shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  // setup.py compiles 9.0 as sm_90a.
  facts.wgmma = attribute(cudaDevAttrComputeCapabilityMajor) == 9 && code.ptxVersion == 90;
  facts.dependent_launch = code.ptxVersion >= 90;
  return facts;
}

std::string describe_build() {
  std::string text = "CUDA " + std::to_string(CUDART_VERSION / 1000) + "." +
                     std::to_string(CUDART_VERSION % 1000 / 10) + " for";
  for (const int architecture : {__CUDA_ARCH_LIST__}) {
    text += " sm_" + std::to_string(architecture / 10);
  }
  return text;
}

}  // namespace fcb
