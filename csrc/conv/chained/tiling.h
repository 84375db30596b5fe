// Plans the chained family's kernels.
#pragma once

#include <optional>

#include "conv/chained/params.h"
#include "planner/cost.h"

namespace fcb {

// It reads so many channels of residuals. Empty unless it fits in the registers and in shared
// memory.
std::optional<Choice<ChainedConv>> plan_chained(ChainedConv conv, int32_t residual_channels,
                                                const DeviceFacts& device);

}  // namespace fcb
