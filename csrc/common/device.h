// What this build can do on a GPU.
#pragma once

#include <cstdint>
#include <string>

namespace fcb {

constexpr int kReservedSharedBytes = 1024;  // By the driver, for each block.

struct DeviceFacts {
  int32_t index = 0;
  int32_t multiprocessors = 0;
  int32_t shared_bytes = 0;  // The most that one block may have.
  bool wgmma = false;        // The GPU is a Hopper and the build has sm_90a code.
  bool dependent_launch = false;
  int32_t architecture = 0;  // 89 for compute capability 8.9.
  int32_t l2_bytes = 0;
  double dram_bytes_per_cycle = 0;  // Its peak, for each multiprocessor at its highest clock.
  bool fast_float64 = false;        // It has the float64 tensor cores of an H100 or H200.
};

// Throws std::runtime_error, which names the CUDA error, if the build cannot run on the device.
DeviceFacts inspect_device(int index);

// Makes sure that the thread has a context on the device, and returns its id. One that it has
// already, such as a green context, stays. Python restores the caller's device.
uint64_t enter_device(int index);

// The CUDA version and the architectures that the module was compiled with. PTX is compute_*.
std::string describe_build();

}  // namespace fcb
