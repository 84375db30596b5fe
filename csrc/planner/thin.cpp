// The routes on the thin family: folded, recomputed and stored.
#include "conv/thin/tiling.h"
#include "planner/routes.h"

namespace fcb {
namespace {

using ThinOperands = ConvOperands<ThinConv>;

Tiles describe(const ThinTiling& tiling) {
  return {{"blocks", tiling.blocks},
          {"warpgroups", tiling.warpgroups},
          {"channel_tiles", tiling.channel_tiles},
          {"tile_channels", tiling.tile_channels},
          {"strips", tiling.strips.value},
          {"strip_width", tiling.strip_width},
          {"tile_rows", tiling.tile_rows},
          {"steps", tiling.step_count},
          {"shared_bytes", tiling.shared_bytes()}};
}

// Convolves again inside each of backward's two passes.
void add_fused_backward(LayerDraft& draft, const ThinConv& planned, double fprop_cycles) {
  const ThinOperands conv{planned, draft.input, draft.weight, kAbsent};
  BackwardOperands backward = draft.start_backward(kAbsent);
  backward.constants.rounds_y = draft.pending.has_value();
  const Buffers reads = backward.reads() + Buffers{conv.input, conv.weight};
  if (draft.needs_sums()) {
    BackwardOperands sums = draft.with_vector_gradients(backward);
    if (draft.pending) {  // The pool has kept the only values of y that the sums need.
      draft.reduction = {fprop_cycles};
      draft.reduction->sums = sums, draft.saved_cycles += fprop_cycles;
    }
    sums.partials = draft.room_for_sums(planned.shape.out_channels, planned.tiling.partials());
    draft.add(kBackward,
              {"thin_sums", fprop_cycles, reads,
               sums.writes() + Buffers{sums.corrections, sums.partials}, [=](const Frame& frame) {
                 launch_thin_sums(frame.stream, conv.at(frame), sums.at(frame));
               }});
    draft.exchange_corrections(backward);
  }
  if (!draft.operands_need_grad()) return;
  const auto gradients = draft.weight_gradient(thin_backward_workspace_bytes(planned), true);
  draft.add(kBackward,
            {"thin_wgrad", 2 * fprop_cycles, reads, gradients.buffers(), [=](const Frame& frame) {
               launch_thin_wgrad(frame.stream, conv.at(frame), backward.at(frame),
                                 gradients.at(frame));
             }});
}

// Writes y less its mean, in whose place its gradient then goes.
void add_recomputing_backward(LayerDraft& draft, const ThinChoice& fprop) {
  const BufferId y = draft.tensor("y", draft.site.output()), statistics = draft.norm.statistics;
  const ThinOperands conv{fprop.conv, draft.input, draft.weight, y};
  draft.add(kBackward, {"thin_centered",
                        fprop.cycles,
                        {conv.input, conv.weight, statistics},
                        {y},
                        [=](const Frame& frame) {
                          launch_thin_centered(frame.stream, conv.at(frame),
                                               frame.at<Statistics>(statistics));
                        }});
  BackwardOperands backward = draft.start_backward(y);
  backward.constants.centered = true;
  draft.gather_sums(backward);
  add_library_gradients(draft, draft.write_gradient(backward, y));
}

// Never writes y in forward. Batch statistics take a convolution of their own.
LayerDraft draft_unstored(const LayerSite& site, const ThinChoice& fprop, const ThinChoice& stats,
                          const std::optional<ThinConv>& fused, const char* reason) {
  LayerDraft draft(site, "thin", reason, LayerDraft::Operands::kAnyStrides);
  const bool merges = site.facts.batch_statistics;
  draft.has_statistics = draft.needs_grad() && (fused || folding_obstacle(site.facts));
  const int32_t partials = stats.conv.tiling.partials();
  const BufferId moments = draft.room_for_moments(partials);
  if (merges) {
    const ThinOperands conv{stats.conv, draft.input, draft.weight, kAbsent};
    draft.add(kForward, {"thin_moments",
                         stats.cycles,
                         {conv.input, conv.weight},
                         {moments},
                         [=](const Frame& frame) {
                           launch_thin_store(frame.stream, conv.at(frame),
                                             frame.at<Moments>(moments));
                         },
                         describe(stats.conv.tiling)});
  }
  draft.find_statistics(moments, partials);
  const ThinOperands conv{fprop.conv, draft.input, draft.weight, draft.output};
  const auto eval_with = [&](const NormOperands& norm, bool follows_merge) -> Step {
    return {"eval",
            fprop.cycles,
            norm.buffers() + Buffers{conv.input, conv.weight},
            {conv.output},
            [=](const Frame& frame) {
              launch_thin_eval(frame.stream, conv.at(frame), norm.at(frame), follows_merge);
            },
            describe(fprop.conv.tiling)};
  };
  draft.add(kForward, eval_with(draft.norm, merges));
  if (!draft.needs_grad()) return draft;
  if (draft.is_remakable()) draft.remake = {eval_with(draft.saved_norm(), false)};
  if (fused) {
    add_fused_backward(draft, *fused, fprop.cycles);
  } else if (draft.has_statistics) {
    add_recomputing_backward(draft, fprop);
  } else {
    add_library_gradients(draft, draft.gradient_of_y(kAbsent));
  }
  return draft;
}

}  // namespace

void offer_thin_routes(const LayerSite& site, Offers& offers) {
  const LayerFacts& facts = site.facts;
  if (const char* obstacle = thin_obstacle(facts)) return offers.rule_out(obstacle);
  const auto fprop = plan_thin(facts, site.device(), true);
  const auto stats = plan_thin(facts, site.device(), false);
  if (!fprop || !stats) return offers.rule_out("the filter does not fit in shared memory");

  const bool may_fuse = facts.needs_grad && !facts.input_needs_grad;
  const auto fused = may_fuse ? plan_thin_backward(facts, site.device()) : std::nullopt;
  const char* const of_epilogue = facts.has_residual ? kAddsNoResidual : epilogue_obstacle(facts);
  if (offers.wants(Route::kFolded, facts.batch_statistics ? kUnknownStatistics : of_epilogue)) {
    offers.offer(Route::kFolded, draft_unstored(site, *fprop, *stats, fused, kFoldsReason));
  }
  if (offers.wants(Route::kRecomputed, of_epilogue || facts.batch_statistics
                                           ? of_epilogue
                                           : "running statistics need no pass to gather them")) {
    const char* const reason = "thin input: a second convolution costs less than storing the first";
    // Without backward, a near tie goes to the route that never rounds y.
    offers.offer(Route::kRecomputed, draft_unstored(site, *fprop, *stats, fused, reason),
                 facts.needs_grad ? 0 : -16000);
  }
  if (offers.wants(Route::kStored, nullptr)) {
    LayerDraft draft(site, "thin", stored_reason(facts), LayerDraft::Operands::kAnyStrides);
    const ThinTiling& tiling = fprop->conv.tiling;
    const BufferId y =
        add_stored_forward<launch_thin_store>(draft, *fprop, tiling.partials(), describe(tiling));
    if (fused && site.is_pooled) {  // Then y is not saved.
      add_fused_backward(draft, *fused, fprop->cycles);
    } else if (draft.needs_grad()) {
      add_library_gradients(draft, draft.gradient_of_y(y));
    }
    offers.offer(Route::kStored, std::move(draft));
  }
}

}  // namespace fcb
