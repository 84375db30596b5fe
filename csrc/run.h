// Runs a plan: turns one call's addresses into the launches of its route.
#pragma once

#include "plan.h"

namespace fcb {

// A device address, or 0 for a tensor that is absent. Tensors of the output's size are dense, in
// the plan's layout and aligned to 16 bytes.
using Address = uintptr_t;

// On the library route `input` is y and `weight` is unused. `y` is where the stored route puts y,
// and may be `output`. `statistics` may be 0 unless backward follows. With no `momentum`, the
// running statistics are a cumulative average.
void run_forward(const Plan& plan, Address stream, Address input, Address weight, Address bias,
                 Address bn_weight, Address bn_bias, Address running_mean, Address running_var,
                 Address num_batches_tracked, Address sample_scale, Address residual, Address y,
                 Address output, Address trace, Address statistics, Address workspace, float eps,
                 float scale, float slope, std::optional<float> momentum);

// Writes y - mean, for the backward of a route that kept no y. The strides need not be forward's.
void run_recompute(const Plan& plan, Address stream, Address input, const Strides& input_strides,
                   Address weight, const Strides& weight_strides, Address statistics,
                   Address centered);

// `y` is what forward or run_recompute wrote, and may be `grad_y`. The small tensors are
// contiguous. A gradient whose address is 0 is not computed.
void run_backward(const Plan& plan, Address stream, Address grad_output, Address y, Address trace,
                  Address statistics, Address bn_weight, Address bn_bias, Address sample_scale,
                  Address workspace, Address grad_y, Address grad_bias, Address grad_bn_weight,
                  Address grad_bn_bias, Address grad_residual, float scale, float slope);

}  // namespace fcb
