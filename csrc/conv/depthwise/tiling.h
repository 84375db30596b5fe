// Plans the depthwise kernels.
#pragma once

#include <optional>

#include "conv/depthwise/direct.h"
#include "conv/depthwise/params.h"
#include "planner/cost.h"
#include "planner/layer_facts.h"

namespace fcb {

// Whether the depthwise kernels can serve the convolution. They also need every
// tensor but the weight to be dense, channels_last and aligned to 16 bytes.
bool suits_depthwise(const LayerFacts& layer);

DepthwiseConv plan_depthwise(const LayerFacts& layer, DepthwiseInput input,
                             const DeviceFacts& device);

// The same fprop on an input that it expands itself, if it can.
std::optional<Choice<DepthwiseConv>> plan_expanding(DepthwiseConv conv, int64_t narrow_channels,
                                                    Activation activation,
                                                    const DeviceFacts& device);

struct Projecting {
  DepthwiseConv conv;
  DepthwiseProjection projection;
};

// The same fprop with the 1x1 layer that reads it, if it can compute that.
std::optional<Choice<Projecting>> plan_projecting(DepthwiseConv conv, int64_t out_channels,
                                                  Activation activation, const DeviceFacts& device);

// Empty unless the convolution is depthwise, float32 and channels_last.
std::optional<Choice<DirectDepthwise>> plan_direct_depthwise(const LayerFacts& layer, bool is_dgrad,
                                                             const DeviceFacts& device);

}  // namespace fcb
