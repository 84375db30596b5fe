// Plans the wgrad in TF32.
#pragma once

#include <optional>

#include "conv/tf32_wgrad/params.h"
#include "planner/cost.h"
#include "planner/layer_facts.h"

namespace fcb {

// Empty unless it serves the layer. A thin input may have any strides, which the caller fills in.
// Any other is dense and channels_last.
std::optional<Choice<Tf32Wgrad>> plan_tf32_wgrad(const LayerFacts& layer,
                                                 const DeviceFacts& device);

}  // namespace fcb
