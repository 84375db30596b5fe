// The backward of a thin-input convolution whose input needs no gradient. It convolves again
// instead of reading y, and writes nothing of the output's size.
#pragma once

#include <optional>

#include "kernels.h"
#include "plan.h"

namespace fcb {

// Empty unless the layer is 16 bits wide and channels_last, has a multiple of 8 output channels and
// no residual, and its filter fits the registers: every one does with up to 4 input channels.
// Backward::workspace must hold tiling.partials() sums a channel.
std::optional<ThinConv> plan_thin_backward(const Problem& problem, const DeviceFacts& device);

// The second pass's tiling, for the fewer warpgroups that it has registers for.
ThinConv for_weight_gradient(ThinConv conv);

// For ConvGradients::workspace, which must be aligned to 16 bytes.
int64_t thin_backward_workspace_bytes(const ThinConv& conv);

// Both passes read conv.input, conv.weight and backward.grad_output, which must be dense,
// channels_last and aligned to 16 bytes.

// Gathers BatchNorm's sums, then calls launch_merge_sums.
void launch_thin_sums(const Queue& queue, const ThinConv& conv, const Backward& backward);

// Writes gradients.weight. Batch statistics need launch_thin_sums first.
void launch_thin_weight_gradient(const Queue& queue, const ThinConv& conv, const Backward& backward,
                                 const ConvGradients& gradients);

}  // namespace fcb
