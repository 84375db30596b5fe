// Runs a plan: turns one call's addresses into the launches of its route.
#pragma once

#include "addresses.h"
#include "kernels.h"
#include "plan.h"

namespace fcb {

// Makes the device this thread's current one.
Queue enter_queue(const DeviceFacts& device, Address stream);

// With synchronised statistics a call runs in two phases, and in between the caller sums a buffer
// over the processes: forward's table of moments, or the corrections that open backward's
// workspace.
enum class Phase : int32_t { kWhole, kBeforeExchange, kAfterExchange };

struct ForwardCall {
  Address stream;
  Address input, weight;  // On the library route, y and nothing.
  Address master_weight;  // Unless 0, float32 values that are first rounded into `weight`.
  Address bias, bn_weight, bn_bias, running_mean, running_var, num_batches_tracked;
  Address sample_scale, residual;
  Address y;  // Where the stored route puts it. May be `output`.
  Address output, trace;
  Address statistics;  // 0 unless backward follows.
  Address workspace;
  float eps, scale, slope;
  std::optional<float> momentum;  // With none, the running statistics are a cumulative average.
};

// Phase::kWhole does not read `table`.
void run_forward(const Plan& plan, const ForwardCall& call, Phase phase, const MomentsTable& table);

// The small tensors are contiguous. A gradient whose address is 0 is not computed.
struct BackwardCall {
  Address stream, grad_output;
  // What forward wrote. Where it wrote none and the plan fuses no gradients, this is room to
  // recompute it in, and may be `grad_y`.
  Address y;
  Address trace, statistics, bn_weight, bn_bias, sample_scale, workspace;
  Address grad_y, grad_bias, grad_bn_weight, grad_bn_bias, grad_residual;
  float scale, slope;
  Operands operands;
};

// A call that wants no gradient of y or of the operands has nothing to exchange, and runs whole.
void run_backward(const Plan& plan, const BackwardCall& call, Phase phase);

}  // namespace fcb
