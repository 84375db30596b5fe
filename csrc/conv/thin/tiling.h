// Plans the thin family's kernels.
#pragma once

#include <optional>

#include "conv/thin/params.h"
#include "ops/pool.h"
#include "planner/cost.h"
#include "planner/layer_facts.h"

namespace fcb {

using ThinChoice = Choice<ThinConv>;

// Why these kernels cannot serve a thin convolution that has no groups, or null if they may.
const char* thin_obstacle(const LayerFacts& layer);

// Empty if no tiling fits in shared memory.
std::optional<ThinChoice> plan_thin(const LayerFacts& layer, const DeviceFacts& device,
                                    bool writes);

// For launch_thin_winners if backward follows. Otherwise for launch_thin_eval, which then writes
// the max pool of its output. Empty unless the layer is 16 bits wide and channels_last, and the
// windows are 2 or 3 pixels each way, at a stride of 2.
std::optional<ThinChoice> plan_thin_pooled(const LayerFacts& layer, const DeviceFacts& device,
                                           const Windows& pool);

// Empty unless the layer is 16 bits wide and channels_last, has a multiple of 8 output channels and
// no residual, and its filter fits the registers: every one does with up to 4 input channels.
// Backward::partials must hold tiling.partials() sums a channel.
std::optional<ThinConv> plan_thin_backward(const LayerFacts& layer, const DeviceFacts& device);

// Wgrad's tiling, for the fewer warpgroups that it has registers for.
ThinConv for_wgrad(ThinConv conv);

// For ConvGradients::workspace, which must be aligned to 16 bytes.
int64_t thin_backward_workspace_bytes(const ThinConv& conv);

}  // namespace fcb
