// The routes on the depthwise family: folded and stored.
#include "conv/depthwise/tiling.h"
#include "planner/routes.h"

namespace fcb {
namespace {

using DepthwiseOperands = ConvOperands<DepthwiseConv>;

const char* folding_obstacle(const LayerFacts& facts) {
  if (facts.batch_statistics) return kUnknownStatistics;
  if (facts.needs_grad) return kNeedsY;
  return facts.has_residual ? kAddsNoResidual : nullptr;
}

void add_backward(LayerDraft& draft, const Choice<DepthwiseConv>& depthwise, BufferId y) {
  // Such a residual needs a SavedActivation, which the fused kernel does not read.
  if (draft.site.facts.activates_residual())
    return add_library_gradients(draft, draft.gradient_of_y(y));
  const BackwardOperands backward = draft.start_backward(y);
  draft.gather_sums(backward);
  draft.residual_gradient();
  if (!draft.operands_need_grad()) return;
  const DepthwiseOperands conv{depthwise.conv, draft.input, draft.weight, kAbsent};
  auto gradients = draft.weight_gradient(depthwise.conv.backward_workspace_bytes(), true);
  gradients.input = draft.input_gradient();
  const InputEdge edge = draft.input_edge();
  const Activation of_input =
      edge.reduction && !edge.join_cycles ? edge.reduction->of_value : Activation::kNone;
  if (of_input != Activation::kNone) draft.take_reduction(*edge.reduction);
  draft.add(kBackward, {"depthwise_gradients",
                        2 * depthwise.cycles,
                        backward.reads() + Buffers{conv.input, conv.weight},
                        gradients.buffers(),
                        [=](const Frame& frame) {
                          launch_depthwise_dgrad_wgrad(frame.stream, conv.at(frame),
                                                       backward.at(frame), gradients.at(frame),
                                                       of_input);
                        },
                        {{"masks", of_input != Activation::kNone}}});
}

}  // namespace

void offer_depthwise_routes(const LayerSite& site, Offers& offers) {
  const LayerFacts& facts = site.facts;
  if (const char* obstacle = depthwise_obstacle(facts)) return offers.rule_out(obstacle);
  Choice<DepthwiseConv> depthwise{
      plan_depthwise(facts, site.device()),
      5000 + 1.2 * memory_cycles(facts.input_bytes() + facts.output_bytes(), site.device())};
  const int64_t size = facts.shape.kernel_width;
  depthwise.conv.shape.weight = {size * size, 1, size, 1};

  if (offers.wants(Route::kFolded, folding_obstacle(facts))) {
    LayerDraft draft(site, "depthwise", kFoldsReason);
    const DepthwiseOperands conv{depthwise.conv, draft.input, draft.weight, draft.output};
    draft.add(kForward, {"eval",
                         depthwise.cycles,
                         draft.norm.buffers() + Buffers{conv.input, conv.weight},
                         {conv.output},
                         [=, norm = draft.norm](const Frame& frame) {
                           launch_depthwise_eval(frame.stream, conv.at(frame), norm.at(frame));
                         }});
    offers.offer(Route::kFolded, std::move(draft));
  }
  if (offers.wants(Route::kStored, nullptr)) {
    LayerDraft draft(site, "depthwise", stored_reason(facts));
    const BufferId y =
        add_stored_forward<launch_depthwise_store>(draft, depthwise, depthwise.conv.partials(), {});
    if (draft.needs_grad()) add_backward(draft, depthwise, y);
    offers.offer(Route::kStored, std::move(draft));
  }
}

}  // namespace fcb
