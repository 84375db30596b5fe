// Runs a plan: turns one call's addresses into the launches of its route.
#pragma once

#include "plan.h"

namespace fcb {

// A device address, or 0 for a tensor that is absent. Tensors of the output's size are dense, in
// the plan's layout and aligned to 16 bytes. So are input and weight, outside the thin family.
using Address = uintptr_t;

// On the library route `input` is y and `weight` is unused. `y` is where the stored route puts y,
// and may be `output`. `statistics` is 0 unless backward follows. With no `momentum`, the running
// statistics are a cumulative average.
void run_forward(const Plan& plan, Address stream, Address input, Address weight, Address bias,
                 Address bn_weight, Address bn_bias, Address running_mean, Address running_var,
                 Address num_batches_tracked, Address sample_scale, Address residual, Address y,
                 Address output, Address trace, Address statistics, Address workspace, float eps,
                 float scale, float slope, std::optional<float> momentum);

// The convolution's tensors, for a backward that convolves. The strides need not be forward's.
struct Operands {
  Address input, weight;
  Strides input_strides, weight_strides;
  Address grad_input, grad_weight;  // Where the plan fuses them, with the strides of dense operands.
  Strides grad_weight_strides;
};

// `y` is what forward wrote. Where it wrote none and the plan fuses no gradients, it is room to
// recompute it in, and may be `grad_y`. The small tensors are contiguous. A gradient whose address
// is 0 is not computed.
void run_backward(const Plan& plan, Address stream, const std::optional<Operands>& operands,
                  Address grad_output, Address y, Address trace, Address statistics,
                  Address bn_weight, Address bn_bias, Address sample_scale, Address workspace,
                  Address grad_y, Address grad_bias, Address grad_bn_weight, Address grad_bn_bias,
                  Address grad_residual, float scale, float slope);

}  // namespace fcb
