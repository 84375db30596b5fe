// What this build can do on a GPU.
#pragma once

#include <string>

#include "problem.h"

namespace fcb {

// Throws std::runtime_error, which names the CUDA error, if the build cannot run on the device.
DeviceFacts inspect_device(int index);

// Makes the device current on this thread. Python restores the caller's.
void enter_device(int index);

// The CUDA version and the architectures that the module was compiled with. PTX is compute_*.
std::string describe_build();

}  // namespace fcb
