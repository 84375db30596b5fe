// The resident family's steps, and its own route: folded.
#include "conv/resident/tiling.h"
#include "planner/pointwise.h"
#include "planner/routes.h"

namespace fcb {
namespace {

// The layer comes first, and then its leaders.
std::optional<Step> eval_step(const LayerSite& site, const std::vector<PointwiseOperands>& layers) {
  const auto part = [](auto& conv, size_t index) -> PointwiseLayer& {
    return index == 0 ? conv.layer : conv.leaders[index - 1];
  };
  ResidentConv conv{site.facts.dtype, {}, static_cast<int32_t>(layers.size() - 1)};
  Step step{conv.leader_count ? "eval_with_leader" : "eval"};
  int32_t residual_channels = 0;
  for (size_t index = 0; index < layers.size(); ++index) {
    part(conv, index) = layers[index].layer;
    add_operands(layers[index], step);
    residual_channels += layers[index].residual_channels();
  }
  const auto planned = plan_resident(conv, residual_channels, site.device());
  if (!planned) return std::nullopt;
  const ResidentTiling& tiling = planned->conv.tiling;
  step.cycles = planned->cycles, step.direction = Direction::kEither;
  step.tiles = {{"resident", 1},
                {"holds_input", conv.holds_input()},
                {"shortcut", conv.leader_count == 2},
                {"groups", tiling.groups},
                {"grid_m", tiling.grid_m},
                {"warps", tiling.warps},
                {"shared_bytes", tiling.shared_bytes}};
  step.action = [=, conv = planned->conv](const Frame& frame) {
    ResidentConv placed = conv;
    for (size_t index = 0; index < layers.size(); ++index)
      part(placed, index) = layers[index].at(frame);
    placed.tiling.is_backwards = frame.is_backwards;
    launch_resident_eval(frame.stream, placed);
  };
  return step;
}

}  // namespace

std::optional<Step> resident_eval_step(const LayerDraft& draft, const NormOperands& norm,
                                       BufferId output) {
  if (!is_pointwise(draft.site.facts)) return std::nullopt;
  PointwiseOperands layer = pointwise_operands(draft);
  // Against wgmma, a deeper input gains less than the estimates can tell.
  if (draft.device().wgmma && in_groups(layer.layer) > ResidentTiling::kHeldGroups)
    return std::nullopt;
  layer.norm = norm, layer.output = output;
  return eval_step(draft.site, {layer});
}

void offer_resident_route(const LayerSite& site, Offers& offers) {
  const LayerFacts& facts = site.facts;
  if (!is_pointwise(facts) || facts.needs_grad || dense_folding_obstacle(facts)) return;
  if (!offers.wants(Route::kFolded, nullptr)) return;
  const LayerDraft start(site, "resident", kFoldsReason);
  std::vector<PointwiseOperands> layers{pointwise_operands(start)};
  if (auto step = eval_step(site, layers)) {
    LayerDraft draft = start;
    draft.add(kForward, std::move(*step));
    offer_leader(draft, nullptr, kAbsent);
    offer_shortcut(draft, layers[0].layer.patches);
    offers.offer(Route::kFolded, std::move(draft));
  }
  const Leader* const leader = leader_of(start);
  if (!leader || leader->mask != kAbsent) return;
  layers[0].input = kAbsent;
  layers.insert(layers.end(), leader->layers.begin(), leader->layers.end());
  if (auto step = eval_step(site, layers)) {
    LayerDraft draft = start;
    draft.add(kForward, std::move(*step));
    follow(draft, *leader);
    offers.offer(Route::kFolded, std::move(draft));
  }
}

}  // namespace fcb
