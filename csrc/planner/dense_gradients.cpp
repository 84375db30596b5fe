// Chooses between our kernels and cuDNN for a convolution's dgrad and wgrad.
#include "conv/dense/tiling.h"
#include "conv/tf32_wgrad/tiling.h"
#include "conv/thin/params.h"
#include "planner/dense_dgrad.h"
#include "planner/library_costs.h"
#include "planner/pixel_stacking.h"
#include "planner/routes.h"

namespace fcb {
namespace {

void add_wgrad(LayerDraft& draft, const Choice<DenseWgrad>& wgrad, BufferId grad_y,
               const Pending* pending) {
  const auto gradients = draft.weight_gradient(wgrad.conv.partial_bytes(), false);
  if (gradients.weight.buffer == kAbsent) return;
  const BufferId input = draft.input;
  const auto norm = pending ? std::optional(pending->norm) : std::nullopt;
  draft.add(kBackward, {"dense_wgrad",
                        wgrad.cycles,
                        Buffers{grad_y, input} + (norm ? norm->buffers() : Buffers{}),
                        gradients.buffers(),
                        [=, planned = wgrad.conv](const Frame& frame) {
                          DenseWgrad plan = placed(frame, planned);
                          (norm ? plan.left : plan.right).gap = frame.gap(input);
                          (norm ? plan.right : plan.left).gap = frame.gap(grad_y);
                          const Normalization of_input = norm ? norm->at(frame) : Normalization{};
                          launch_matmul_wgrad(frame.stream, plan, frame.at(grad_y), frame.at(input),
                                              norm ? &of_input : nullptr, gradients.at(frame));
                        },
                        {},
                        {grad_y, input},
                        Direction::kEither});
}

void add_wgrad(LayerDraft& draft, const Choice<HaloWgrad>& wgrad, BufferId grad_y) {
  const LayerSite& site = draft.site;
  const auto gradients = draft.weight_gradient(wgrad.conv.partial_bytes(), true);
  if (gradients.weight.buffer == kAbsent) return;
  BufferId left = grad_y, right = draft.align(kBackward, draft.input, site.dense(site.input.shape));
  if (wgrad.conv.is_turned) std::swap(left, right);
  draft.add(kBackward, {"halo_wgrad",
                        wgrad.cycles,
                        {left, right},
                        gradients.buffers(),
                        [=, planned = wgrad.conv](const Frame& frame) {
                          HaloWgrad plan = planned;
                          plan.is_backwards = frame.is_backwards;
                          plan.left_gap = frame.gap(left), plan.right.gap = frame.gap(right);
                          launch_halo_wgrad(frame.stream, plan, frame.at(left), frame.at(right),
                                            gradients.at(frame));
                        },
                        {{"turned", wgrad.conv.is_turned},
                         {"tile_channels", wgrad.conv.tile_channels},
                         {"split_k", wgrad.conv.split_k},
                         {"shared_bytes", wgrad.conv.shared_bytes()}},
                        {left, right},
                        Direction::kEither});
}

void add_wgrad(LayerDraft& draft, Choice<Tf32Wgrad> wgrad, BufferId grad_y) {
  const auto gradients = draft.weight_gradient(wgrad.conv.partial_bytes(), true);
  if (gradients.weight.buffer == kAbsent) return;
  const BufferId input = draft.input;
  Tf32Wgrad::Window& window = wgrad.conv.input;
  if (!window.in_vectors) window.strides = image_strides(draft.layout(input));
  draft.add(kBackward, {"tf32_wgrad",
                        wgrad.cycles,
                        {grad_y, input},
                        gradients.buffers(),
                        [=, planned = wgrad.conv](const Frame& frame) {
                          Tf32Wgrad plan = planned;
                          plan.is_backwards = frame.is_backwards;
                          plan.grad_y.leave_gap(frame.gap(grad_y));
                          plan.input.leave_gap(frame.gap(input));
                          launch_tf32_wgrad(frame.stream, plan, frame.at<float>(grad_y),
                                            frame.at<float>(input), gradients.at(frame));
                        },
                        {{"warp_columns", wgrad.conv.warp_columns},
                         {"column_warps", wgrad.conv.column_warps},
                         {"tile_rows", wgrad.conv.grad_y.rows},
                         {"tile_columns", wgrad.conv.grad_y.columns.value},
                         {"stages", wgrad.conv.stages},
                         {"shared_bytes", wgrad.conv.shared_bytes()}},
                        window.in_vectors ? Buffers{grad_y, input} : Buffers{},
                        Direction::kEither});
}

// Ours or cuDNN's, for a layer of any family.
void add_wgrad_over_taps(LayerDraft& draft, BufferId grad_y) {
  const LayerFacts& facts = draft.site.facts;
  const auto takes = [&](const auto& wgrad) {
    const bool wins = wgrad && (draft.site.outline.target.forced ||
                                wgrad->cycles < library_wgrad_cycles(facts, draft.device()));
    if (wins) add_wgrad(draft, *wgrad, grad_y);
    return wins;
  };
  if (!takes(plan_halo_wgrad(facts, draft.device())) &&
      !takes(plan_tf32_wgrad(facts, draft.device())))
    add_library_wgrad(draft, grad_y);
}

}  // namespace

// On wgmma, our two gradients are weighed together against cuDNN's, as they were measured. Where
// they lose, our dgrad still wins by what it does for other layers. On mma.sync each stands alone.
void add_dense_gradients(LayerDraft& draft, BufferId grad_y, const Pending* pending) {
  if (grad_y == kAbsent) return;
  const LayerFacts& facts = draft.site.facts;
  const DeviceFacts& device = draft.device();
  const bool are_together = takes_wgmma(facts.dtype, device);
  const auto conv = facts.input_needs_grad ? describe_dense_dgrad(facts, device) : std::nullopt;
  auto dgrad = conv ? std::optional(DenseDgrad(draft, *conv)) : std::nullopt;

  auto wgrad = plan_matmul_wgrad(facts, pending, device);
  if (pending && dgrad && dgrad->take_wgrad(draft, wgrad->cycles))
    return dgrad->add_to(draft, {{{grad_y, draft.weight}}});
  double limit = library_wgrad_cycles(facts, device);
  if (wgrad && dgrad && are_together) {
    const DenseWork plain{DenseWork::kStore, false, false, /*is_dgrad=*/true};
    const DenseConv stacked = stack_pixels(draft, *conv, plain);
    limit += library_dgrad_cycles(facts, device) - plan_dense(stacked, plain, device).cycles;
    wgrad->cycles += kSmallKernelCycles;
  }
  const bool owns_wgrad = wgrad && (pending || wgrad->cycles < limit);
  if (owns_wgrad) {
    // Whatever the two estimates say, our gradients never measure much faster than cuDNN's.
    constexpr double kMostSavedCycles = 6500;
    if (are_together) wgrad->cycles = std::max(wgrad->cycles, limit - kMostSavedCycles);
    add_wgrad(draft, *wgrad, grad_y, pending);
  } else {
    add_wgrad_over_taps(draft, grad_y);
  }

  const bool dgrad_wins =
      dgrad && (dgrad->saved_cycles() > 0 || !are_together) &&
      dgrad->cycles() - draft.worth_of(dgrad->saved_cycles()) < library_dgrad_cycles(facts, device);
  if (dgrad_wins || (dgrad && owns_wgrad && are_together)) {
    dgrad->add_to(draft, {{{grad_y, draft.weight}}});
  } else {
    add_library_dgrad(draft, grad_y);
  }
}

void add_fastest_gradients(LayerDraft& draft, BufferId grad_y) {
  const LayerFacts& facts = draft.site.facts;
  const bool is_dense = facts.is_2d && !is_thin(facts.shape) && !dense_obstacle(facts);
  // On wgmma, a layer whose gradients we are faster at takes `stored`.
  if (is_dense && !takes_wgmma(facts.dtype, draft.device()))
    return add_dense_gradients(draft, grad_y, nullptr);
  if (grad_y == kAbsent) return;
  add_wgrad_over_taps(draft, grad_y);
  add_library_dgrad(draft, grad_y);
}

}  // namespace fcb
