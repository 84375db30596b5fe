// Plans the resident family's kernel.
#pragma once

#include <optional>

#include "conv/resident/params.h"
#include "planner/cost.h"

namespace fcb {

// It reads so many channels of residuals. Empty unless it fits in the registers and in
// shared memory.
std::optional<Choice<ResidentConv>> plan_resident(ResidentConv conv, int32_t residual_channels,
                                                  const DeviceFacts& device);

}  // namespace fcb
