// Lays out the workspaces, and what forward leaves for backward, once the route is chosen.
#include "plan.h"
#include "thin_backward.h"

namespace fcb {
namespace {

int32_t count_partials(const Plan& plan) {
  if (!plan.problem.batch_statistics) return 0;
  if (plan.route == Route::kLibrary) {
    return plan.sweep.partials() > 1 || plan.problem.synchronized ? plan.sweep.partials() : 0;
  }
  if (plan.route == Route::kGram) return plan.gram.algebra.column_tiles();
  if (plan.route == Route::kRecomputed) return plan.measuring.tiling.partials();
  return plan.family == Family::kThin    ? plan.writing.tiling.partials()
         : plan.family == Family::kDense ? plan.dense.tiling.partials()
                                         : plan.depthwise.partials();
}

int64_t gradients_workspace_bytes(const Plan& plan) {
  return plan.family == Family::kThin    ? thin_backward_workspace_bytes(plan.differentiating)
         : plan.family == Family::kDense ? plan.pointwise.workspace_bytes()
                                         : plan.depthwise.backward_workspace_bytes();
}

}  // namespace

void lay_out_memory(Plan& plan) {
  plan.partials = count_partials(plan);
  const int64_t channels = plan.problem.shape.out_channels;
  const bool gram = plan.route == Route::kGram;
  const bool thin_backward = plan.fuses_gradients && plan.family == Family::kThin;
  Arena statistics, forward, backward;
  statistics.take(channels * sizeof(Statistics));
  if (plan.problem.synchronized) plan.total_count_offset = statistics.take(sizeof(float));
  forward.take(channels * plan.partials * sizeof(Moments));
  const int sums = thin_backward ? plan.differentiating.tiling.partials() : plan.sweep.partials();
  if (gram) {
    lay_out_gram(plan.gram, statistics, forward, backward);
  } else {
    backward.take(channels * (sums + 1) * 2 * sizeof(float));
    if (plan.fuses_gradients)
      plan.gradients_offset = backward.take(gradients_workspace_bytes(plan));
  }
  if (plan.problem.batch_statistics && !plan.problem.needs_grad) {
    plan.statistics_offset = forward.take(statistics.bytes);
  }
  plan.statistics_bytes = statistics.bytes;
  plan.forward_workspace_bytes = forward.bytes;
  plan.backward_workspace_bytes = backward.bytes;

  if (plan.trace != Trace::kMask) return;
  const Patches& boxes = plan.gram.gradient.left;
  plan.mask_bytes = gram ? int64_t{boxes.chunks()} * boxes.groups() * kBoxMaskBytes
                         : int64_t{plan.sweep.steps} * plan.sweep.blocks() * Sweep::kThreads;
}

}  // namespace fcb
