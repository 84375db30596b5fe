// The routes on the grouped family: folded and stored.
#include "conv/grouped/tiling.h"
#include "planner/routes.h"

namespace fcb {
namespace {

using GroupedOperands = ConvOperands<GroupedConv>;

Tiles describe(const GroupedTiling& tiling) {
  return {{"bundles", tiling.bundles},
          {"samples", tiling.samples},
          {"rows", tiling.height.value},
          {"columns", tiling.width.value},
          {"tiles", tiling.tiles},
          {"blocks", tiling.blocks},
          {"shared_bytes", tiling.shared_bytes}};
}

void add_gradients(LayerDraft& draft, BufferId grad_y) {
  if (grad_y == kAbsent) return;
  const LayerFacts& facts = draft.site.facts;
  const auto wgrad = plan_grouped(facts, ConvPass::kWgrad, draft.device());
  const auto dgrad = plan_grouped(facts, ConvPass::kDgrad, draft.device());
  if (!wgrad || !dgrad) return add_library_gradients(draft, grad_y);

  const auto gradients = draft.weight_gradient(wgrad->conv.workspace_bytes(), true);
  if (gradients.weight.buffer != kAbsent) {
    const GroupedOperands conv{wgrad->conv, draft.input, kAbsent, grad_y};
    draft.add(kBackward, {"grouped_wgrad",
                          wgrad->cycles,
                          {conv.input, grad_y},
                          gradients.buffers(),
                          [=](const Frame& frame) {
                            launch_grouped_wgrad(frame.stream, conv.at(frame), gradients.at(frame));
                          },
                          describe(conv.conv.tiling),
                          conv.gapped()});
  }
  const GroupedOperands conv{dgrad->conv, grad_y, draft.weight, draft.input_gradient()};
  if (conv.output == kAbsent) return;
  draft.add(kBackward,
            {"grouped_dgrad",
             dgrad->cycles,
             {grad_y, conv.weight},
             {conv.output},
             [=](const Frame& frame) { launch_grouped_dgrad(frame.stream, conv.at(frame)); },
             describe(conv.conv.tiling),
             conv.gapped()});
}

const char* grouped_folding_obstacle(const LayerFacts& facts) {
  if (const char* const obstacle = folding_obstacle(facts)) return obstacle;
  if (facts.has_sample_scale) return "the grouped kernels take no scale for each sample";
  return facts.has_residual ? kAddsNoResidual : nullptr;
}

}  // namespace

void offer_grouped_routes(const LayerSite& site, Offers& offers) {
  const LayerFacts& facts = site.facts;
  if (const char* obstacle = grouped_obstacle(facts)) return offers.rule_out(obstacle);
  const auto fprop = plan_grouped(facts, ConvPass::kFprop, site.device());
  if (!fprop) return offers.rule_out("the filter does not fit in shared memory");
  const GroupedTiling& tiling = fprop->conv.tiling;

  if (offers.wants(Route::kFolded, grouped_folding_obstacle(facts))) {
    LayerDraft draft(site, "grouped", kFoldsReason);
    const GroupedOperands conv{fprop->conv, draft.input, draft.weight, draft.output};
    draft.add(kForward, {"eval",
                         fprop->cycles,
                         draft.norm.buffers() + Buffers{conv.input, conv.weight},
                         {conv.output},
                         [=, norm = draft.norm](const Frame& frame) {
                           launch_grouped_eval(frame.stream, conv.at(frame), norm.at(frame));
                         },
                         describe(tiling),
                         conv.gapped()});
    if (draft.needs_grad()) add_gradients(draft, draft.gradient_of_y(kAbsent));
    offers.offer(Route::kFolded, std::move(draft));
  }
  if (offers.wants(Route::kStored, nullptr)) {
    LayerDraft draft(site, "grouped", stored_reason(facts));
    const BufferId y = add_stored_forward<launch_grouped_store>(
        draft, *fprop, draft.weight, tiling.partials(), describe(tiling));
    if (draft.needs_grad()) add_gradients(draft, draft.gradient_of_y(y));
    offers.offer(Route::kStored, std::move(draft));
  }
}

}  // namespace fcb
