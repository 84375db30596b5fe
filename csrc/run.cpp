#include "run.h"

#include <stdexcept>

#include "device.h"
#include "kernels.h"
#include "thin_backward.h"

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

DenseConv at(DenseConv conv, Address input, Address weight, Address output) {
  conv.terms[0].input = pointer(input);
  conv.terms[0].weight = pointer(weight);
  conv.output = pointer(output);
  return conv;
}

GramAlgebra algebra_at(const Gram& gram, Address weight, Address statistics) {
  GramAlgebra algebra = gram.algebra;
  algebra.weight = pointer(weight);
  algebra.input_mean = pointer<float>(statistics + gram.forward.input_mean);
  algebra.weighted_covariance = pointer<float>(statistics + gram.forward.weighted_covariance);
  return algebra;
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

void gram_forward(const Gram& gram, const Queue& queue, Address input, Address weight,
                  Address statistics, Address workspace) {
  float* const partials = pointer<float>(workspace + gram.forward.partials);
  launch_pixel_product(queue, gram.covariance, pointer(input), pointer(input), nullptr, nullptr,
                       partials);
  launch_gram_moments(queue, algebra_at(gram, weight, statistics), gram.covariance, partials,
                      pointer<float>(workspace + gram.forward.covariance),
                      pointer<Moments>(workspace));
}

void gram_input_gradient(const Gram& gram, const Queue& queue, const GramAlgebra& algebra,
                         const void* g, const Operands& operands, Address workspace) {
  const GramInputWeights weights{pointer(workspace + gram.backward.of_gradient),
                                 pointer(workspace + gram.backward.of_input),
                                 pointer<Statistics>(workspace + gram.backward.statistics)};
  launch_gram_input_weights(queue, algebra,
                            pointer<GramCoefficients>(workspace + gram.backward.coefficients),
                            pointer<float>(workspace + gram.backward.curvature), weights);
  DenseConv conv = gram.input_gradient;
  conv.terms[0].input = g, conv.terms[0].weight = weights.of_gradient;
  conv.terms[1].input = pointer(operands.input), conv.terms[1].weight = weights.of_input;
  const Patches& input = conv.terms[1].patches;
  conv.output = pointer(input.is_matrix ? operands.grad_input : workspace + gram.backward.gathered);
  launch_dense_eval(queue, conv, Normalization{weights.statistics}, {}, nullptr);
  if (!input.is_matrix) launch_spread(queue, input, conv.output, pointer(operands.grad_input));
}

void gram_backward(const Plan& plan, const Queue& queue, const Backward& backward,
                   const Operands& operands, Address statistics, Address workspace) {
  const Gram& gram = plan.gram;
  // g is the residual's gradient too.
  void* const room = backward.grad_residual ? backward.grad_residual : backward.grad_y;
  const bool activated = plan.problem.activation != Activation::kNone;
  const bool masks = plan.trace == Trace::kMask;
  if (plan.trace == Trace::kPreActivation) {
    Backward only_g = backward;
    only_g.grad_y = nullptr, only_g.grad_residual = room;
    launch_gradient(queue, only_g);
  } else if (activated && !masks) {
    DenseConv conv = at(plan.dense, operands.input, operands.weight, 0);
    conv.output = room;
    launch_dense_derivative(queue, conv, backward.norm, backward.grad_output);
  }
  const void* const g = activated ? room : backward.grad_output;

  float* const partials = pointer<float>(workspace + gram.backward.partials);
  const bool stores_g = masks && (backward.grad_residual || operands.grad_input);
  launch_pixel_product(queue, gram.gradient, masks ? backward.grad_output : g,
                       pointer(operands.input), masks ? backward.trace_data : nullptr,
                       stores_g ? room : nullptr, partials);
  const GramAlgebra algebra = algebra_at(gram, operands.weight, statistics);
  launch_gram_gradients(queue, algebra, gram.gradient, partials, backward,
                        pointer(operands.grad_weight),
                        pointer<GramCoefficients>(workspace + gram.backward.coefficients));
  if (operands.grad_input) gram_input_gradient(gram, queue, algebra, g, operands, workspace);
}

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

  Moments* partials = problem.batch_statistics ? pointer<Moments>(workspace) : nullptr;
  if (problem.batch_statistics && !statistics) statistics = workspace + plan.statistics_offset;
  norm.statistics = pointer<Statistics>(statistics);
  if (plan.route == Route::kLibrary) {
    y = input;
  } else if (plan.route == Route::kStored) {
    store_y(plan, queue, input, weight, y, partials);
  } else if (plan.route == Route::kRecomputed) {
    launch_conv_store(queue, at(plan.measuring, input, weight, 0), partials);
  } else if (plan.route == Route::kGram) {
    gram_forward(plan.gram, queue, input, weight, statistics, workspace);
  }

  if (problem.batch_statistics) {
    const RunningUpdate update{momentum.value_or(0), !momentum && num_batches_tracked,
                               pointer<int64_t>(num_batches_tracked)};
    if (plan.route == Route::kLibrary) {
      launch_statistics(queue, plan.sweep, pointer(y), partials, norm, update);
    } else {
      launch_merge(queue, partials, plan.partials, channels, norm, update);
    }
  } else if (statistics) {
    launch_freeze(queue, channels, norm);  // The running statistics may move before backward.
  }

  if (keeps_y(plan.route)) {
    launch_apply(queue, {plan.sweep, norm, pointer(y), pointer(residual),
                         residual && problem.residual_after_activation, plan.trace, pointer(trace),
                         pointer(output)});
  } else {
    fold(plan, queue, norm, input, weight, residual, trace, output);
  }
}

void run_backward(const Plan& plan, Address stream, const std::optional<Operands>& operands,
                  Address grad_output, Address y, Address trace, Address statistics,
                  Address bn_weight, Address bn_bias, Address sample_scale, Address workspace,
                  Address grad_y, Address grad_bias, Address grad_bn_weight, Address grad_bn_bias,
                  Address grad_residual, float scale, float slope) {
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
  backward.centered = !keeps_y(plan.route) && !plan.fuses_gradients;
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
  if (plan.route == Route::kGram) {
    return gram_backward(plan, queue, backward, operands.value(), statistics, workspace);
  }

  const bool wants_small = grad_bias || grad_bn_weight || grad_bn_bias;
  if (!plan.fuses_gradients) {
    if (backward.centered) {
      launch_conv_centered(queue, at(plan.writing, operands.value(), y), backward.norm.statistics);
    }
    if (wants_small || (problem.batch_statistics && grad_y)) launch_sums(queue, backward);
    if (grad_y || grad_residual) launch_gradient(queue, backward);
    return;
  }

  const Operands& of = operands.value();
  const ConvGradients gradients{pointer(of.grad_input), pointer(of.grad_weight),
                                of.grad_weight_strides, pointer(workspace + plan.gradients_offset)};
  const bool wants_large = gradients.input || gradients.weight;
  const bool needs_sums = wants_small || (problem.batch_statistics && wants_large);
  if (plan.family == Family::kThin) {
    const ThinConv conv = at(plan.differentiating, of, 0);
    if (needs_sums) launch_thin_sums(queue, conv, backward);
    if (wants_large) launch_thin_weight_gradient(queue, conv, backward, gradients);
  } else {
    const DepthwiseConv conv = at(plan.depthwise, of.input, of.weight, 0);
    if (needs_sums) launch_sums(queue, backward);
    if (wants_large) launch_depthwise_backward(queue, conv, backward, gradients);
  }
}

}  // namespace fcb
