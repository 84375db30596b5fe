#include "run.h"

#include <stdexcept>

#include "device.h"
#include "kernels.h"

namespace fcb {
namespace {

template <class T = void>
T* pointer(Address address) {
  return reinterpret_cast<T*>(address);
}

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

Queue enter(const Plan& plan, Address stream) {
  if (plan.route == Route::kReference) throw std::logic_error("the reference route has no kernels");
  enter_device(plan.device.index);
  return {pointer(stream), plan.device.index, plan.device.dependent_launch};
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

}  // namespace

void run_forward(const Plan& plan, Address stream, Address input, Address weight, Address bias,
                 Address bn_weight, Address bn_bias, Address running_mean, Address running_var,
                 Address num_batches_tracked, Address sample_scale, Address residual, Address y,
                 Address output, Address trace, Address statistics, Address workspace, float eps,
                 float scale, float slope, std::optional<float> momentum) {
  const Queue queue = enter(plan, stream);
  const Problem& problem = plan.problem;
  const int32_t channels = plan.sweep.channels.value;
  Normalization norm =
      normalization(problem, statistics, bn_weight, bn_bias, sample_scale, scale, slope);
  norm.bias = at(problem.bias, bias);
  norm.running_mean = at(problem.running_mean, running_mean);
  norm.running_var = at(problem.running_var, running_var);
  norm.eps = eps;

  // The workspace is the partial moments, then room for the statistics.
  Moments* partials = problem.batch_statistics ? pointer<Moments>(workspace) : nullptr;
  if (plan.route == Route::kLibrary) {
    y = input;
    if (partials) launch_moments(queue, plan.sweep, pointer(y), partials);
  } else if (plan.route == Route::kStored) {
    launch_conv_store(queue, at(plan.writing, input, weight, y), partials);
  } else if (plan.route == Route::kRecomputed) {
    launch_conv_store(queue, at(plan.measuring, input, weight, 0), partials);
  }

  if (partials) {
    if (!statistics) {
      norm.statistics = reinterpret_cast<Statistics*>(partials + int64_t{plan.partials} * channels);
    }
    const RunningUpdate update{momentum.value_or(0), !momentum && num_batches_tracked,
                               pointer<int64_t>(num_batches_tracked)};
    launch_merge(queue, partials, plan.partials, channels, norm, update);
  } else if (statistics) {
    launch_freeze(queue, channels, norm);  // The running statistics may move before backward.
  }

  if (keeps_y(plan.route)) {
    launch_apply(queue, {plan.sweep, norm, pointer(y), pointer(residual),
                         residual && problem.residual_after_activation, plan.trace, pointer(trace),
                         pointer(output)});
  } else {
    launch_conv_eval(queue, at(plan.writing, input, weight, output), norm,
                     /*follows_merge=*/partials);
  }
}

void run_recompute(const Plan& plan, Address stream, Address input, const Strides& input_strides,
                   Address weight, const Strides& weight_strides, Address statistics,
                   Address centered) {
  ThinConv conv = at(plan.writing, input, weight, centered);
  set_strides(conv, input_strides, weight_strides);
  launch_conv_centered(enter(plan, stream), conv, pointer<Statistics>(statistics));
}

void run_backward(const Plan& plan, Address stream, Address grad_output, Address y, Address trace,
                  Address statistics, Address bn_weight, Address bn_bias, Address sample_scale,
                  Address workspace, Address grad_y, Address grad_bias, Address grad_bn_weight,
                  Address grad_bn_bias, Address grad_residual, float scale, float slope) {
  const Queue queue = enter(plan, stream);
  const Problem& problem = plan.problem;
  Backward backward{};
  backward.sweep = plan.sweep;
  backward.norm =
      normalization(problem, statistics, bn_weight, bn_bias, sample_scale, scale, slope);
  backward.norm.bn_weight.stride = backward.norm.bn_bias.stride = 1;
  backward.norm.sample_scale.stride = 1;
  backward.batch_statistics = problem.batch_statistics;
  backward.inverse_count = 1.0 / problem.values_per_channel();
  backward.centered = !keeps_y(plan.route);
  backward.y = pointer(y);
  backward.grad_output = pointer(grad_output);
  backward.trace = plan.trace;
  backward.trace_data = pointer(trace);
  backward.workspace = pointer(workspace);
  backward.grad_y = pointer(grad_y);
  backward.grad_residual = pointer(grad_residual);
  backward.grad_bias = {pointer(grad_bias), 1, problem.bias.dtype};
  backward.grad_bn_weight = {pointer(grad_bn_weight), 1, problem.bn_weight.dtype};
  backward.grad_bn_bias = {pointer(grad_bn_bias), 1, problem.bn_bias.dtype};
  if ((problem.batch_statistics && grad_y) || grad_bias || grad_bn_weight || grad_bn_bias) {
    launch_sums(queue, backward);
  }
  if (grad_y || grad_residual) launch_gradient(queue, backward);
}

}  // namespace fcb
