// The routes on the chained family: folded and stored, each behind a leader.
#include "conv/chained/tiling.h"
#include "planner/pointwise.h"
#include "planner/routes.h"

namespace fcb {
namespace {

struct ChainedOperands {
  Choice<ChainedConv> planned;
  PointwiseOperands leader, layer;
  BufferId mask;

  ChainedConv at(const Frame& frame) const {
    ChainedConv placed{planned.conv.dtype, leader.at(frame), layer.at(frame), planned.conv.tiling,
                       frame.at<uint32_t>(mask)};
    placed.tiling.is_backwards = frame.is_backwards;
    return placed;
  }

  Step step(const char* name, Launch launch) const {
    Step step{name, planned.cycles, {}, {mask}, std::move(launch)};
    add_operands(layer, step), add_operands(leader, step);
    const ChainedTiling& tiling = planned.conv.tiling;
    step.tiles = {{"chained", 1},
                  {"masks", mask != kAbsent},
                  {"out_boxes", tiling.out_boxes},
                  {"stages", tiling.stages},
                  {"shared_bytes", tiling.shared_bytes()}};
    step.direction = Direction::kEither;
    return step;
  }
};

// Has the draft follow its leader, unless the kernel cannot compute the two.
std::optional<ChainedOperands> chain(LayerDraft& draft, PointwiseOperands layer) {
  const Leader* const leader = leader_of(draft);
  if (!leader || leader->layers.size() > 1) return std::nullopt;
  const PointwiseOperands& first = leader->layers[0];
  if (!first.layer.patches.is_matrix) return std::nullopt;
  const auto planned =
      plan_chained({draft.site.facts.dtype, first.layer, layer.layer},
                   first.residual_channels() + layer.residual_channels(), draft.device());
  if (!planned) return std::nullopt;
  follow(draft, *leader);
  layer.input = kAbsent;
  return {{*planned, first, layer, leader->mask}};
}

void offer_folded(const LayerSite& site, Offers& offers) {
  LayerDraft draft(site, "chained", kFoldsReason);
  const auto conv = chain(draft, pointwise_operands(draft));
  if (!conv) return;
  draft.add(kForward, conv->step("eval_with_leader", [conv = *conv](const Frame& frame) {
    launch_chained_eval(frame.stream, conv.at(frame));
  }));
  offers.offer(Route::kFolded, std::move(draft));
}

void offer_stored(const LayerSite& site, Offers& offers) {
  LayerDraft draft(site, "chained", stored_reason(site.facts));
  save_for_passes(draft);
  const BufferId y = draft.room_for_y();
  const auto conv = chain(draft, {pointwise_operands(draft).layer, draft.input, draft.weight,
                                  NormOperands{draft.norm.node}, kAbsent, y});
  if (!conv) return;
  const int32_t partials = conv->planned.conv.tiling.partials();
  const BufferId moments = draft.room_for_moments(partials);
  Step step = conv->step("store_with_leader", [conv = *conv, moments](const Frame& frame) {
    launch_chained_store(frame.stream, conv.at(frame), frame.at<Moments>(moments));
  });
  step.writes.push_back(moments);
  draft.add(kForward, std::move(step));
  draft.find_statistics(moments, partials);
  draft.apply(y);
  add_dense_gradients(draft, draft.gradient_of_y(y), nullptr);
  offers.offer(Route::kStored, std::move(draft));
}

}  // namespace

void offer_chained_routes(const LayerSite& site, Offers& offers) {
  const Draft* const writer = site.outline.writers[site.layer.input];
  if (!site.device().wgmma || !is_pointwise(site.facts) || !writer || !writer->leader) return;
  // Only the two forms that GPU tests cover: plain inference, and training behind a Gram layer.
  const LayerFacts& facts = site.facts;
  const Leader& leader = *writer->leader;
  if (leader.mask != kAbsent) {
    if (facts.normalizes && offers.wants(Route::kStored, nullptr)) offer_stored(site, offers);
  } else if (!facts.needs_grad && leader.layers[0].norm.statistics == kAbsent) {
    if (!dense_folding_obstacle(facts) && offers.wants(Route::kFolded, nullptr))
      offer_folded(site, offers);
  }
}

}  // namespace fcb
