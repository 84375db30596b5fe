// The routes on the thin family: folded, recomputed, correlated and stored.
#include "conv/correlation/tiling.h"
#include "conv/thin/tiling.h"
#include "planner/routes.h"

namespace fcb {
namespace {

using ThinOperands = ConvOperands<ThinConv>;

Tiles describe(const ThinConv& conv) {
  const ThinTiling& tiling = conv.tiling;
  return {{"bursts", conv.pass == ThinPass::kBursts},
          {"casts", conv.casts_input},
          {"blocks", tiling.blocks},
          {"teams", tiling.teams},
          {"team_size", tiling.team_size},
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
    if (draft.pending) {  // The reader has all the values of y that the sums need.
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
  const ThinOperands wgrad{for_wgrad(planned), conv.input, conv.weight, kAbsent};
  const auto gradients = draft.weight_gradient(thin_backward_workspace_bytes(planned), true);
  draft.add(kBackward,
            {"thin_wgrad", 2 * fprop_cycles, reads, gradients.buffers(), [=](const Frame& frame) {
               launch_thin_wgrad(frame.stream, wgrad.at(frame), backward.at(frame),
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
  add_fastest_gradients(draft, draft.write_gradient(backward, y));
}

// Batch statistics from a convolution of their own.
void add_statistics(LayerDraft& draft, const ThinChoice& stats) {
  const int32_t partials = stats.conv.tiling.partials();
  const BufferId moments = draft.room_for_moments(partials);
  const ThinOperands conv{stats.conv, draft.input, draft.weight, kAbsent};
  draft.add(kForward, {"thin_moments",
                       stats.cycles,
                       {conv.input, conv.weight},
                       {moments},
                       [=](const Frame& frame) {
                         launch_thin_store(frame.stream, conv.at(frame),
                                           frame.at<Moments>(moments));
                       },
                       describe(stats.conv)});
  draft.find_statistics(moments, partials);
}

// Batch statistics from the input's autocorrelations.
void add_statistics(LayerDraft& draft, const Choice<Correlation>& stats) {
  const Correlation& plan = stats.conv;
  const BufferId moments = draft.room_for_moments(1), input = draft.input, weight = draft.weight;
  const BufferId tables = draft.bytes("correlations", plan.workspace_bytes());
  draft.add(kForward, {"correlate",
                       stats.cycles,
                       {input, weight},
                       {tables, moments},
                       [=](const Frame& frame) {
                         launch_correlated_moments(
                             frame.stream, plan, frame.at<float>(input), frame.at<float>(weight),
                             frame.at<double>(tables), frame.at<Moments>(moments));
                       },
                       {{"blocks", plan.blocks},
                        {"zones", plan.zones()},
                        {"frame_across", plan.frame_across},
                        {"frame_down", plan.frame_down},
                        {"frames", plan.frames_across * plan.frames_down},
                        {"strip_width", plan.tilings[1][1].strip_width},
                        {"tile_lines", plan.tilings[1][1].tile_lines},
                        {"shared_bytes", plan.shared_bytes()}}});
  draft.find_statistics(moments, 1);
}

const char* correlation_obstacle(const LayerFacts& facts) {
  if (facts.dtype != DType::kFloat32) return "only float32 is correlated";
  // The tensor cores truncate. At a large mean, y would be off the exact one by enough to show in
  // the weight's gradient, which relies on y - mean summing to zero.
  return facts.needs_grad ? "backward needs the mean of y as it is rounded" : nullptr;
}

Step eval_step(const ThinChoice& fprop, BufferId input, BufferId weight, BufferId output,
               const NormOperands& norm, bool follows_merge = false) {
  const ThinOperands conv{fprop.conv, input, weight, output};
  return {fprop.conv.pass == ThinPass::kPooled ? "eval_with_pool" : "eval",
          fprop.cycles,
          norm.buffers() + Buffers{input, weight},
          {output},
          [=](const Frame& frame) {
            launch_thin_eval(frame.stream, conv.at(frame), norm.at(frame), follows_merge);
          },
          describe(fprop.conv)};
}

void offer_pooling(LayerDraft& draft, double saved_cycles) {
  const auto step_for = [facts = draft.site.facts, device = draft.device(), input = draft.input,
                         weight = draft.weight, norm = draft.norm](
                            const Windows& pool, BufferId maxima) -> std::optional<Step> {
    const auto pooled = plan_thin_pooled(facts, device, pool);
    if (!pooled) return std::nullopt;
    return eval_step(*pooled, input, weight, maxima, norm);
  };
  draft.pooling = {step_for, saved_cycles};
}

// Never writes y in forward.
template <class Planned>
LayerDraft draft_unstored(const LayerSite& site, const ThinChoice& fprop,
                          const Choice<Planned>& stats, const std::optional<ThinConv>& fused,
                          const char* reason) {
  LayerDraft draft(site, "thin", reason, LayerDraft::Operands::kAnyStrides);
  const bool merges = site.facts.batch_statistics;
  draft.has_statistics = draft.needs_grad() && (fused || folding_obstacle(site.facts));
  merges ? add_statistics(draft, stats) : draft.find_statistics(kAbsent, 0);
  const BufferId input = draft.input, weight = draft.weight, output = draft.output;
  draft.add(kForward, eval_step(fprop, input, weight, output, draft.norm, merges));
  if (!draft.needs_grad()) {
    offer_pooling(draft, fprop.cycles);
    return draft;
  }
  if (draft.is_remakable())
    draft.remake = {eval_step(fprop, input, weight, output, draft.saved_norm())};
  if (fused) {
    add_fused_backward(draft, *fused, fprop.cycles);
  } else if (draft.has_statistics) {
    add_recomputing_backward(draft, fprop);
  } else {
    add_fastest_gradients(draft, draft.gradient_of_y(kAbsent));
  }
  return draft;
}

// The forward of the stored route before a max pool, if finding its winners on the way costs less.
// Nothing then reads y, so its step is dropped.
bool try_to_find_winners(LayerDraft& draft, const ThinChoice& fprop) {
  const LayerSite& site = draft.site;
  if (site.reader != Reader::kMaxPool || !site.facts.batch_statistics) return false;
  const Graph& graph = site.outline.graph;
  const Pool& pool = std::get<Pool>(graph.nodes[site.outline.readers[draft.value].front()]);
  const auto windows = plan_windows(site.outline, pool);
  if (!std::holds_alternative<Windows>(windows)) return false;
  const auto pooled = plan_thin_pooled(site.facts, site.device(), std::get<Windows>(windows));
  const Layout out = graph.values[pool.output].layout.padded();
  const double saved = fprop.cycles + pool_cycles(site.outline, pool);
  if (!pooled ||
      pooled->cycles + memory_cycles(2.0 * out.bytes(), site.device()) > draft.worth_of(saved))
    return false;

  const int32_t partials = pooled->conv.tiling.partials();
  const BufferId y = draft.room_for_y(), moments = draft.room_for_moments(partials);
  const Winners winners{draft.bytes("winners", out.elements()), draft.tensor("winning_y", out)};
  const ThinOperands whole{fprop.conv, draft.input, draft.weight, y};
  const ThinOperands conv{pooled->conv, draft.input, draft.weight, winners.y};
  draft.add(kForward,
            {"store", fprop.cycles, {whole.input, whole.weight}, {y}, [=](const Frame& frame) {
               launch_thin_store(frame.stream, whole.at(frame), nullptr);
             }});
  NormOperands gain{draft.norm.node};
  gain.bn_weight = draft.norm.bn_weight;
  draft.add(kForward, {"store_winners",
                       pooled->cycles,
                       gain.buffers() + Buffers{conv.input, conv.weight},
                       {winners.y, winners.taps, moments},
                       [=](const Frame& frame) {
                         launch_thin_winners(frame.stream, conv.at(frame), gain.at(frame),
                                             frame.at<Moments>(moments), frame.at(winners.taps));
                       },
                       describe(conv.conv)});
  draft.find_statistics(moments, partials);
  draft.apply(y);
  draft.winners = winners, draft.saved_cycles += pooled->cycles;
  return true;
}

// Autocast's cast of an image needs no step of its own, unless backward keeps it. Whole cells of
// channels load faster from the cast.
LayerSite with_input_as_given(const LayerSite& general) {
  LayerSite site = general;
  const Layout& given = site.outline.graph.values[site.layer.input].layout;
  LayerFacts& facts = site.facts;
  facts.casts_input = given.dtype == DType::kFloat32 && facts.dtype != given.dtype &&
                      given.shape == site.input.shape && !facts.needs_grad &&
                      facts.shape.in_channels < ThinTiling::kSlots;
  if (!facts.casts_input) return site;
  Layout halves = site.input = given;
  for (int64_t& stride : halves.strides) stride *= 2;
  facts.shape.input = image_strides(halves);
  return thin_obstacle(facts) ? general : site;
}

}  // namespace

void offer_thin_routes(const LayerSite& general, Offers& offers) {
  const LayerSite site = with_input_as_given(general);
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
  const char* const of_statistics = of_epilogue || facts.batch_statistics
                                        ? of_epilogue
                                        : "running statistics need no pass to gather them";
  // Without backward, a near tie goes to a route that never rounds y.
  const double handicap = facts.needs_grad ? 0 : -16000;
  if (offers.wants(Route::kRecomputed, of_statistics)) {
    const char* const reason = "thin input: a second convolution costs less than storing the first";
    offers.offer(Route::kRecomputed, draft_unstored(site, *fprop, *stats, fused, reason), handicap);
  }
  if (offers.wants(Route::kCorrelated,
                   of_statistics ? of_statistics : correlation_obstacle(facts))) {
    const auto correlation = plan_correlation(facts, site.device());
    if (offers.wants(Route::kCorrelated,
                     correlation ? nullptr : "the filter has too many autocorrelations")) {
      const char* const reason = "thin input: its autocorrelations give the statistics";
      offers.offer(Route::kCorrelated, draft_unstored(site, *fprop, *correlation, fused, reason),
                   site.device().fast_float64 ? handicap : kOnlyIfForced);
    }
  }
  if (offers.wants(Route::kStored, nullptr)) {
    LayerDraft draft(site, "thin", stored_reason(facts), LayerDraft::Operands::kAnyStrides);
    BufferId y = kAbsent;
    if (!fused || !try_to_find_winners(draft, *fprop)) {
      y = add_stored_forward<launch_thin_store>(
          draft, *fprop, draft.weight, fprop->conv.tiling.partials(), describe(fprop->conv));
    }
    if (fused && draft.pending && site.reader != Reader::kOther) {
      if (site.reader == Reader::kDepthwise) draft.saved_cycles += draft.pending->saved_cycles;
      add_fused_backward(draft, *fused, fprop->cycles);
    } else if (draft.needs_grad()) {
      add_fastest_gradients(draft, draft.gradient_of_y(y));
    }
    offers.offer(Route::kStored, std::move(draft));
  }
}

}  // namespace fcb
