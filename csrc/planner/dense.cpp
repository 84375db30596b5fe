// The routes on the dense family, but for Gram: folded and stored.
#include "conv/dense/tiling.h"
#include "planner/pixel_stacking.h"
#include "planner/pointwise.h"
#include "planner/routes.h"

namespace fcb {
namespace {

Tiles describe(const DenseConv& conv) {
  const DenseTiling& tiling = conv.tiling;
  return {{"wgmma", tiling.wgmma},
          {"stacked", conv.stack > 1 ? conv.stack : 0},
          {"tile_m", tiling.tile_m},
          {"grid_m", tiling.grid_m},
          {"grid_n", tiling.grid_n},
          {"tiles", tiling.tiles},
          {"tile_n", tiling.tile_n},
          {"longer_tiles", tiling.longer_tiles},
          {"squares", tiling.squares.halo_bytes > 0},
          {"split_k", tiling.split_k},
          {"stages", tiling.stages},
          {"buffers", tiling.buffers},
          {"shared_bytes", tiling.shared_bytes()}};
}

// A pending input changes neither the stacking nor the order of the sums, and so no bit of y.
Choice<DenseConv> plan_store(const LayerDraft& draft, bool has_pending_input) {
  const DenseConv conv = stack_pixels(draft, describe_dense(draft.site.facts), {DenseWork::kStore});
  return plan_dense(conv, {DenseWork::kStore, false, has_pending_input}, draft.device());
}

LayerDraft draft_stored(const LayerSite& site) {
  LayerDraft draft(site, "dense", stored_reason(site.facts));
  const auto dense = plan_store(draft, false);
  BufferId weight = draft.weight;
  draft.add(kForward, stack_weights(draft, kForward, dense.conv, {&weight}));
  const BufferId y = add_stored_forward<launch_dense_store>(
      draft, dense, weight, dense.conv.partials(), describe(dense.conv));
  if (draft.needs_grad()) add_dense_gradients(draft, draft.gradient_of_y(y), nullptr);
  return draft;
}

// The same on a pending input, which fprop finishes for itself. So does the wgrad of a 1x1 layer.
// For any other, backward makes the input again.
std::optional<LayerDraft> draft_stored_on_pending(const LayerSite& site) {
  LayerDraft draft(site, "dense", stored_reason(site.facts));
  const Pending* const pending = draft.pending_of(site.layer.input, site.dense(site.input.shape));
  if (!pending || !clamps(pending->norm.activation)) return std::nullopt;
  const LayerFacts& facts = site.facts;
  const bool has_wgrad = plan_matmul_wgrad(facts, true, site.device()).has_value();
  if (!has_wgrad && !takes_pending_taps(facts, site.device())) return std::nullopt;
  const auto dense = plan_store(draft, true);
  if (has_wgrad) draft.input = pending->y;
  draft.saved_cycles += pending->saved_cycles;
  draft.decision.kept.erase("input");
  ConvOperands<DenseConv> conv{dense.conv, pending->y, draft.weight, draft.room_for_y()};
  draft.add(kForward, stack_weights(draft, kForward, dense.conv, {&conv.weight}));
  save_for_passes(draft);
  const BufferId moments = draft.room_for_moments(dense.conv.partials());
  draft.add(kForward, {"store_pending",
                       dense.cycles,
                       pending->norm.buffers() + Buffers{conv.input, conv.weight},
                       {conv.output, moments},
                       [=, norm = pending->norm](const Frame& frame) {
                         launch_dense_store_pending(frame.stream, conv.at(frame), norm.at(frame),
                                                    frame.at<Moments>(moments));
                       },
                       describe(dense.conv),
                       conv.gapped(),
                       Direction::kEither});
  draft.find_statistics(moments, dense.conv.partials());
  draft.apply(conv.output);
  add_dense_gradients(draft, draft.gradient_of_y(conv.output), has_wgrad ? pending : nullptr);
  return draft;
}

// The same as add_dense_output, if it pays to convolve the residual too.
bool add_output_with_shortcut(LayerDraft& draft, const Choice<DenseConv>& alone, BufferId mask) {
  const Draft* const writer = draft.own_writer(draft.site.layer.residual, draft.site.output());
  if (!writer || !writer->shortcut || draft.saved_kind == SavedActivation::kPreActivation)
    return false;
  const Shortcut shortcut = *writer->shortcut;
  const DenseConv both{
      alone.conv.dtype, alone.conv.out_channels, 2, {{shortcut.patches}, alone.conv.terms[0]}};
  const auto dense = plan_dense(both, {DenseWork::kWithShortcut, mask != kAbsent}, draft.device());
  if (dense.cycles - draft.worth_of(shortcut.saved_cycles) >= alone.cycles) return false;

  draft.saved_cycles += shortcut.saved_cycles;
  const BufferId input = draft.input, weight = draft.weight, output = draft.output;
  const bool after_activation = draft.site.facts.residual_after_activation;
  draft.add(kForward, {"eval_with_shortcut",
                       dense.cycles,
                       draft.norm.buffers() + shortcut.norm.buffers() +
                           Buffers{input, weight, shortcut.input, shortcut.weight},
                       {mask, output},
                       [=, norm = draft.norm](const Frame& frame) {
                         DenseConv conv = dense.conv;
                         place_term(frame, shortcut.input, shortcut.weight, conv.terms[0]);
                         place_term(frame, input, weight, conv.terms[1]);
                         place_output(frame, output, conv);
                         launch_dense_eval(frame.stream, conv, norm.at(frame),
                                           {nullptr, 0, after_activation, shortcut.norm.at(frame)},
                                           frame.at(mask));
                       },
                       describe(dense.conv),
                       {input, shortcut.input, output},
                       Direction::kEither});
  offer_leader(draft, &shortcut, mask);
  return true;
}

Step eval_step(const LayerDraft& draft, const Choice<DenseConv>& dense, BufferId weight,
               const NormOperands& norm, BufferId mask, BufferId output) {
  const ConvOperands<DenseConv> conv{dense.conv, draft.input, weight, output};
  const BufferId residual = draft.residual;
  const bool after_activation = draft.site.facts.residual_after_activation;
  return {"eval",
          dense.cycles,
          norm.buffers() + Buffers{conv.input, conv.weight, residual},
          {mask, output},
          [=](const Frame& frame) {
            launch_dense_eval(frame.stream, conv.at(frame), norm.at(frame),
                              {frame.at(residual), frame.gap(residual), after_activation},
                              frame.at(mask));
          },
          describe(dense.conv),
          dense.conv.stack == 1 ? conv.gapped() + Buffers{residual} : Buffers{},
          Direction::kEither,
          {residual, output}};
}

}  // namespace

Step dense_eval_step(const LayerDraft& draft, const Choice<DenseConv>& dense,
                     const NormOperands& norm, BufferId mask, BufferId output) {
  return eval_step(draft, dense, draft.weight, norm, mask, output);
}

std::vector<Step> maskless_eval_steps(LayerDraft& draft, Choice<DenseConv> dense,
                                      const NormOperands& norm, BufferId output) {
  const DenseWork work{draft.residual != kAbsent ? DenseWork::kWithAddend : DenseWork::kPlain};
  if (const DenseConv conv = stack_pixels(draft, dense.conv, work); conv.stack > 1)
    dense = plan_dense(conv, work, draft.device());
  // With running statistics, the resident family makes an offer of its own.
  if (draft.site.facts.batch_statistics) {
    const std::string& preferred = draft.site.outline.target.family;
    const auto step = resident_eval_step(draft, norm, output);
    if (step && (preferred.empty() ? step->cycles < dense.cycles : preferred == "resident"))
      return {*step};
  }
  BufferId weight = draft.weight;
  std::vector<Step> steps = stack_weights(draft, kForward, dense.conv, {&weight});
  steps.push_back(eval_step(draft, dense, weight, norm, kAbsent, output));
  return steps;
}

void add_dense_output(LayerDraft& draft, const Choice<DenseConv>& dense, BufferId mask) {
  if (add_output_with_shortcut(draft, dense, mask)) return;
  if (mask == kAbsent) {
    draft.add(kForward, maskless_eval_steps(draft, dense, draft.norm, draft.output));
  } else {
    draft.add(kForward, dense_eval_step(draft, dense, draft.norm, mask, draft.output));
  }
  if (draft.is_remakable()) {
    draft.remake = {dense_eval_step(draft, dense, draft.saved_norm(), kAbsent, draft.output)};
  }
  offer_leader(draft, nullptr, mask);
  offer_shortcut(draft, dense.conv.terms[0].patches);
}

void offer_shortcut(LayerDraft& draft, const Patches& patches) {
  if (draft.residual != kAbsent || draft.norm.activation != Activation::kNone) return;
  draft.shortcut = {patches, draft.input, draft.weight, draft.norm,
                    draft.steps[kForward].back().cycles};
}

void offer_dense_routes(const LayerSite& site, Offers& offers) {
  const LayerFacts& facts = site.facts;
  if (const char* obstacle = dense_obstacle(facts)) return offers.rule_out(obstacle);
  if (offers.wants(Route::kFolded, dense_folding_obstacle(facts))) {
    LayerDraft draft(site, "dense", kFoldsReason);
    const DenseWork work{facts.has_residual ? DenseWork::kWithAddend : DenseWork::kPlain};
    add_dense_output(draft, plan_dense(describe_dense(facts), work, site.device()), kAbsent);
    if (draft.needs_grad()) add_dense_gradients(draft, draft.gradient_of_y(kAbsent), nullptr);
    offers.offer(Route::kFolded, std::move(draft));
  }
  offer_resident_route(site, offers);
  offer_chained_routes(site, offers);
  offer_projected_route(site, offers);
  if (offers.wants(Route::kStored, nullptr)) {
    offers.offer(Route::kStored, draft_stored(site));
    if (auto draft = draft_stored_on_pending(site)) offers.offer(Route::kStored, std::move(*draft));
  }
}

}  // namespace fcb
