// What the planner knows of cuDNN. The estimates are fitted to cuDNN 9 on an H100.
#pragma once

#include "problem.h"

namespace fcb {

double library_forward_cycles(const Problem& problem, const DeviceFacts& device);

// Of the weight's gradient, and the input's where it needs one.
double library_backward_cycles(const Problem& problem, const DeviceFacts& device);

// The channels to which each group is best padded with zeros, or 0.
int32_t padded_group_channels(const Problem& problem);

}  // namespace fcb
