#include "run_gram.h"

namespace fcb {
namespace {

GramAlgebra algebra_at(const Gram& gram, Address weight, Address statistics) {
  GramAlgebra algebra = gram.algebra;
  algebra.weight = pointer(weight);
  algebra.input_mean = pointer<float>(statistics + gram.forward.input_mean);
  algebra.weighted_covariance = pointer<float>(statistics + gram.forward.weighted_covariance);
  return algebra;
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

}  // namespace

void gram_forward(const Gram& gram, const Queue& queue, Address input, Address weight,
                  Address statistics, Address workspace) {
  float* const partials = pointer<float>(workspace + gram.forward.partials);
  launch_pixel_product(queue, gram.covariance, pointer(input), pointer(input), nullptr, nullptr,
                       partials);
  launch_gram_moments(queue, algebra_at(gram, weight, statistics), gram.covariance, partials,
                      pointer<float>(workspace + gram.forward.covariance),
                      pointer<Moments>(workspace));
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
                        operands.weight_gradient(plan.problem.dtype),
                        pointer<GramCoefficients>(workspace + gram.backward.coefficients));
  if (operands.grad_input) gram_input_gradient(gram, queue, algebra, g, operands, workspace);
}

}  // namespace fcb
