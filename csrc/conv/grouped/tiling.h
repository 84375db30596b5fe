// Plans the grouped family's kernels.
#pragma once

#include <optional>

#include "conv/cudnn/convolution.h"
#include "conv/grouped/params.h"
#include "planner/cost.h"
#include "planner/layer_facts.h"

namespace fcb {

// Why the grouped kernels cannot serve the convolution, or null if they may.
const char* grouped_obstacle(const LayerFacts& layer);

// Empty if no tile fits in shared memory.
std::optional<Choice<GroupedConv>> plan_grouped(const LayerFacts& layer, ConvPass pass,
                                                const DeviceFacts& device);

}  // namespace fcb
