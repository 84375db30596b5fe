#include "run.h"

#include <stdexcept>

#include "device.h"
#include "kernels.h"
#include "run_gram.h"
#include "thin_backward.h"

namespace fcb {
namespace {

Vector at(Vector vector, Address address) {
  vector.data = pointer(address);
  return vector;
}

ThinConv at(ThinConv conv, Address input, Address weight, Address output) {
  conv.input = pointer(input);
  conv.weight = pointer(weight);
  conv.output = pointer(output);
  return conv;
}

ThinConv at(ThinConv conv, const Operands& operands, Address output) {
  set_strides(conv, operands.input_strides, operands.weight_strides);
  return at(conv, operands.input, operands.weight, output);
}

DepthwiseConv at(DepthwiseConv conv, Address input, Address weight, Address output) {
  conv.input = pointer(input);
  conv.weight = pointer(weight);
  conv.output = pointer(output);
  return conv;
}

Queue enter(const Plan& plan, Address stream) {
  if (plan.route == Route::kReference) throw std::logic_error("the reference route has no kernels");
  return enter_queue(plan.device, stream);
}

Normalization normalization(const Problem& problem, Address statistics, Address bn_weight,
                            Address bn_bias, Address sample_scale, float scale, float slope) {
  Normalization norm;
  norm.statistics = pointer<Statistics>(statistics);
  norm.bn_weight = at(problem.bn_weight, bn_weight);
  norm.bn_bias = at(problem.bn_bias, bn_bias);
  norm.sample_scale = at(problem.sample_scale, sample_scale);
  norm.scale = scale;
  norm.activation = problem.activation;
  norm.slope = slope;
  return norm;
}

bool keeps_y(Route route) { return route == Route::kStored || route == Route::kLibrary; }

void store_y(const Plan& plan, const Queue& queue, Address input, Address weight, Address y,
             Moments* partials) {
  if (plan.family == Family::kThin) {
    launch_conv_store(queue, at(plan.writing, input, weight, y), partials);
  } else if (plan.family == Family::kDense) {
    launch_dense_store(queue, at(plan.dense, input, weight, y), partials);
  } else {
    launch_depthwise_store(queue, at(plan.depthwise, input, weight, y), partials);
  }
}

// The convolution with everything else in its epilogue.
void fold(const Plan& plan, const Queue& queue, const Normalization& norm, Address input,
          Address weight, Address residual, Address trace, Address output) {
  if (plan.family == Family::kThin) {
    launch_conv_eval(queue, at(plan.writing, input, weight, output), norm,
                     /*follows_merge=*/plan.route == Route::kRecomputed);
  } else if (plan.family == Family::kDepthwise) {
    launch_depthwise_eval(queue, at(plan.depthwise, input, weight, output), norm);
  } else {
    const DenseResidual added{pointer(residual), plan.problem.residual_after_activation};
    if (plan.trace == Trace::kPreActivation) {
      Normalization linear = norm;
      linear.activation = Activation::kNone;
      launch_dense_eval(queue, at(plan.dense, input, weight, trace), linear, added, nullptr);
    }
    launch_dense_eval(queue, at(plan.dense, input, weight, output), norm, added,
                      plan.trace == Trace::kMask ? pointer(trace) : nullptr);
  }
}

// What comes before the statistics: y where the route stores it, and its partial moments.
void measure(const Plan& plan, const Queue& queue, const ForwardCall& call, Address statistics,
             Moments* partials) {
  if (plan.route == Route::kStored) {
    store_y(plan, queue, call.input, call.weight, call.y, partials);
  } else if (plan.route == Route::kRecomputed) {
    launch_conv_store(queue, at(plan.measuring, call.input, call.weight, 0), partials);
  } else if (plan.route == Route::kGram) {
    gram_forward(plan.gram, queue, call.input, call.weight, statistics, call.workspace);
  } else if (plan.route == Route::kLibrary && plan.problem.synchronized) {
    launch_moments(queue, plan.sweep, pointer(call.input), partials);
  }
}

float* total_count(const Plan& plan, Address statistics) {
  return pointer<float>(statistics + plan.total_count_offset);
}

Backward describe_backward(const Plan& plan, const BackwardCall& call) {
  const Problem& problem = plan.problem;
  Backward backward{};
  backward.sweep = plan.sweep;
  backward.norm = normalization(problem, call.statistics, call.bn_weight, call.bn_bias,
                                call.sample_scale, call.scale, call.slope);
  backward.norm.bn_weight.stride = backward.norm.bn_bias.stride = 1;
  backward.norm.sample_scale.stride = 1;
  backward.batch_statistics = problem.batch_statistics;
  // The count of all processes is on the device, and divides their corrections once they are
  // summed.
  backward.inverse_count = problem.synchronized ? 1 : 1.0 / problem.values_per_channel();
  backward.centered = !keeps_y(plan.route) && !plan.fuses_gradients;
  backward.y = pointer(call.y);
  backward.grad_output = pointer(call.grad_output);
  backward.trace = plan.trace;
  backward.trace_data = pointer(call.trace);
  backward.workspace = pointer(call.workspace);
  backward.grad_y = pointer(call.grad_y);
  backward.grad_residual = pointer(call.grad_residual);
  backward.grad_bias = {pointer(call.grad_bias), 1, problem.bias.dtype};
  backward.grad_bn_weight = {pointer(call.grad_bn_weight), 1, problem.bn_weight.dtype};
  backward.grad_bn_bias = {pointer(call.grad_bn_bias), 1, problem.bn_bias.dtype};
  return backward;
}

// Backward's first pass, which leaves the corrections and the gradients of the small tensors.
void gather_sums(const Plan& plan, const Queue& queue, const Backward& backward,
                 const BackwardCall& call) {
  const Operands& of = call.operands;
  if (backward.centered) {
    launch_conv_centered(queue, at(plan.writing, of, call.y), backward.norm.statistics);
  }
  const bool wants_small = call.grad_bias || call.grad_bn_weight || call.grad_bn_bias;
  const bool wants_large = call.grad_y || of.grad_input || of.grad_weight;
  if (!wants_small && !(backward.batch_statistics && wants_large)) return;
  if (plan.fuses_gradients && plan.family == Family::kThin) {
    launch_thin_sums(queue, at(plan.differentiating, of, 0), backward);
  } else {
    launch_sums(queue, backward);
  }
}

void write_gradients(const Plan& plan, const Queue& queue, const Backward& backward,
                     const BackwardCall& call) {
  if (plan.needs_grad_y && (call.grad_y || call.grad_residual)) launch_gradient(queue, backward);
  const Operands& of = call.operands;
  if (!of.grad_input && !of.grad_weight) return;
  const ConvGradients gradients{pointer(of.grad_input), of.weight_gradient(plan.problem.dtype),
                                of.grad_weight_strides,
                                pointer(call.workspace + plan.gradients_offset)};
  if (plan.family == Family::kThin) {
    launch_thin_weight_gradient(queue, at(plan.differentiating, of, 0), backward, gradients);
  } else if (plan.family == Family::kDense) {
    launch_pointwise_gradients(queue, plan.pointwise, backward.grad_y, pointer(of.input),
                               pointer(of.weight), gradients);
  } else {
    launch_depthwise_backward(queue, at(plan.depthwise, of.input, of.weight, 0), backward,
                              gradients);
  }
}

}  // namespace

Queue enter_queue(const DeviceFacts& device, Address stream) {
  enter_device(device.index);
  return {pointer(stream), device.index, device.dependent_launch};
}

void run_forward(const Plan& plan, const ForwardCall& call, Phase phase,
                 const MomentsTable& table) {
  const Queue queue = enter(plan, call.stream);
  const Problem& problem = plan.problem;
  const int32_t channels = plan.sweep.channels.value;
  const Address statistics = problem.batch_statistics && !call.statistics
                                 ? call.workspace + plan.statistics_offset
                                 : call.statistics;
  Normalization norm = normalization(problem, statistics, call.bn_weight, call.bn_bias,
                                     call.sample_scale, call.scale, call.slope);
  norm.bias = at(problem.bias, call.bias);
  norm.running_mean = at(problem.running_mean, call.running_mean);
  norm.running_var = at(problem.running_var, call.running_var);
  norm.eps = call.eps;
  const RunningUpdate update{call.momentum.value_or(0), !call.momentum && call.num_batches_tracked,
                             pointer<int64_t>(call.num_batches_tracked)};
  Moments* const partials = problem.batch_statistics ? pointer<Moments>(call.workspace) : nullptr;
  const Address y = plan.route == Route::kLibrary ? call.input : call.y;

  if (phase != Phase::kAfterExchange) {
    if (call.master_weight) {
      launch_cast(queue, pointer<float>(call.master_weight), pointer(call.weight), problem.dtype,
                  problem.weight_elements());
    }
    measure(plan, queue, call, statistics, partials);
  }
  if (phase == Phase::kBeforeExchange) {
    return launch_fill_table(queue, partials, plan.partials, channels, table);
  }
  if (phase == Phase::kAfterExchange) {
    launch_merge(queue, table.rows, table.ranks, channels, norm, update,
                 total_count(plan, statistics));
  } else if (!problem.batch_statistics) {
    // The running statistics may move before backward.
    if (statistics) launch_freeze(queue, channels, norm);
  } else if (plan.route == Route::kLibrary) {
    launch_statistics(queue, plan.sweep, pointer(y), partials, norm, update);
  } else {
    launch_merge(queue, partials, plan.partials, channels, norm, update);
  }

  if (keeps_y(plan.route)) {
    launch_apply(queue, {plan.sweep, norm, pointer(y), pointer(call.residual),
                         call.residual && problem.residual_after_activation, plan.trace,
                         pointer(call.trace), pointer(call.output)});
  } else {
    fold(plan, queue, norm, call.input, call.weight, call.residual, call.trace, call.output);
  }
}

void run_backward(const Plan& plan, const BackwardCall& call, Phase phase) {
  const Queue queue = enter(plan, call.stream);
  const Backward backward = describe_backward(plan, call);
  if (plan.route == Route::kGram) {
    return gram_backward(plan, queue, backward, call.operands, call.statistics, call.workspace);
  }
  if (phase == Phase::kAfterExchange) {
    launch_average_corrections(queue, backward, total_count(plan, call.statistics));
  } else {
    gather_sums(plan, queue, backward, call);
  }
  if (phase != Phase::kBeforeExchange) write_gradients(plan, queue, backward, call);
}

}  // namespace fcb
