// The routes on the depthwise family: folded and stored.
#include "conv/depthwise/tiling.h"
#include "planner/pointwise.h"
#include "planner/routes.h"

namespace fcb {
namespace {

using DepthwiseOperands = ConvOperands<DepthwiseConv>;

const char* depthwise_folding_obstacle(const LayerFacts& facts) {
  if (const char* const obstacle = folding_obstacle(facts)) return obstacle;
  return facts.has_residual ? kAddsNoResidual : nullptr;
}

// For the stored route.
struct StoredOperands : DepthwiseOperands {
  std::optional<NormOperands> pending;

  Buffers reads() const {
    return Buffers{input, weight} + (pending ? pending->buffers() : Buffers{});
  }

  DepthwiseConv at(const Frame& frame, BufferId partials = kAbsent) const {
    DepthwiseConv placed = DepthwiseOperands::at(frame);
    if (pending) placed.pending.norm = pending->at(frame);
    placed.pending.partials = frame.at(partials);
    return placed;
  }
};

Choice<DepthwiseConv> choice_for(const LayerSite& site, DepthwiseInput input) {
  const LayerFacts& facts = site.facts;
  DepthwiseConv conv = plan_depthwise(facts, input, site.device());
  const int64_t size = facts.shape.kernel_width;
  conv.shape.weight = {size * size, 1, size, 1};
  return {conv,
          5000 + 1.2 * memory_cycles(facts.input_bytes() + facts.output_bytes(), site.device())};
}

void add_backward(LayerDraft& draft, const StoredOperands& forward, double cycles) {
  if (!depthwise_forms_gradient(draft.site.facts))
    return add_library_gradients(draft, draft.gradient_of_y(forward.output));
  BackwardOperands backward = draft.start_backward(draft.saved_y(forward.output));
  draft.gather_sums(backward);
  if (backward.y == kAbsent) backward.y = backward.grad_output;  // The kernel loads one anyway.
  draft.residual_gradient();
  if (!draft.operands_need_grad()) return;
  StoredOperands conv = forward;
  conv.output = kAbsent;
  auto gradients = draft.weight_gradient(conv.conv.backward_workspace_bytes(), true);
  gradients.input = draft.input_gradient();

  const InputEdge edge = draft.input_edge();
  const Reduction* const offered = edge.join_cycles ? nullptr : edge.reduction;
  const Activation of_input = offered ? offered->of_value : Activation::kNone;
  const bool sums = offered && offered->sums && conv.pending && conv.conv.pending.normalizes;
  if (sums || of_input != Activation::kNone) draft.take_reduction(*offered);
  const int32_t count = conv.conv.backward.partials();
  const BufferId partials =
      sums ? draft.room_for_sums(conv.conv.shape.in_channels, count) : kAbsent;

  const auto step_with = [=](BufferId gates) -> Step {
    BackwardOperands own = backward;
    own.gates = gates;
    return {"depthwise_gradients",
            cycles,
            own.reads() + conv.reads(),
            gradients.buffers() + Buffers{partials},
            [=](const Frame& frame) {
              launch_depthwise_dgrad_wgrad(frame.stream, conv.at(frame, partials), own.at(frame),
                                           gradients.at(frame), of_input);
            },
            {{"masks", of_input != Activation::kNone},
             {"sums", sums},
             {"gates", gates != kAbsent},
             {"shared_bytes", conv.conv.backward.shared_bytes}}};
  };
  draft.gating = {draft.steps[kBackward].size(), step_with};
  draft.add(kBackward, step_with(kAbsent));
  if (sums) draft.add(kBackward, merge_sums_step(*offered->sums, partials, count));
}

// The `added` cycles are for work on a pending input, in forward and in backward.
void add_stored(LayerDraft& draft, const Choice<DepthwiseConv>& depthwise,
                const std::optional<NormOperands>& pending, std::pair<double, double> added) {
  save_for_passes(draft);
  const StoredOperands conv{{depthwise.conv, draft.input, draft.weight, draft.room_for_y()},
                            pending};
  const BufferId moments = draft.room_for_moments(conv.conv.partials());
  draft.add(kForward,
            {"store",
             depthwise.cycles + added.first,
             conv.reads(),
             {conv.output, moments},
             [=](const Frame& frame) {
               launch_depthwise_store(frame.stream, conv.at(frame), frame.at<Moments>(moments));
             },
             {{"pending", pending.has_value()}, {"shared_bytes", conv.conv.fprop.shared_bytes}}});
  draft.find_statistics(moments, conv.conv.partials());
  draft.apply(conv.output);
  if (draft.needs_grad()) add_backward(draft, conv, 2 * depthwise.cycles + added.second);
}

// From the instructions for each element. With a stride, the wait for memory hides some of them.
std::pair<double, double> pending_cycles(const LayerSite& site, Activation activation,
                                         bool normalizes) {
  constexpr double kInstructionsPerCycle = 83;
  const double elements =
      site.facts.input_bytes() / 2 * (site.facts.shape.stride_width > 1 ? 0.7 : 1);
  const double unit = elements / (kInstructionsPerCycle * site.device().multiprocessors);
  const double value = 3 * normalizes + (clamps(activation) ? 2.5 : 6.5);
  const double derivative = 5 * normalizes + (clamps(activation) ? 3 : 10);
  return {1.25 * value * unit, (value + derivative) * unit};
}

// The stored route, on an input that is not written, if its writer offers that.
std::optional<LayerDraft> draft_on_pending(const LayerSite& site) {
  LayerDraft draft(site, "depthwise", stored_reason(site.facts));
  const Draft* const writer = draft.own_writer(site.layer.input, site.dense(site.input.shape));
  if (!writer || !(writer->pending || writer->pre_activation) ||
      !depthwise_forms_gradient(site.facts))
    return std::nullopt;
  draft.decision.kept.erase("input");
  NormOperands norm;
  if (const auto& pending = writer->pending) {
    draft.input = pending->y, norm = pending->norm, draft.saved_cycles += pending->saved_cycles;
  } else {
    const PreActivation& offered = *writer->pre_activation;
    draft.add(kForward, offered.steps);
    draft.input = offered.steps.back().writes.back(), norm = offered.norm;
    draft.saved_cycles += offered.saved_cycles;
    draft.input_work.value = site.layer.input, draft.input_work.derives = true;
  }
  Choice<DepthwiseConv> depthwise = choice_for(site, DepthwiseInput::kPending);
  const bool normalizes = depthwise.conv.pending.normalizes = writer->pending.has_value();
  add_stored(draft, depthwise, norm, pending_cycles(site, norm.activation, normalizes));
  return draft;
}

// The folded route, on an input that is never written.
std::optional<LayerDraft> draft_expanding(const LayerSite& site, const DepthwiseConv& plain) {
  LayerDraft draft(site, "depthwise", kFoldsReason);
  const Draft* const writer = draft.own_writer(site.layer.input, site.dense(site.input.shape));
  if (!writer || !writer->expansion || draft.needs_grad()) return std::nullopt;
  const Expansion expansion = *writer->expansion;
  const Extents narrow = draft.layout(expansion.input).shape;
  const auto planned = plan_expanding(plain, narrow[1], expansion.norm.activation, site.device());
  if (!planned) return std::nullopt;

  draft.saved_cycles += expansion.saved_cycles;
  const BufferId input = draft.align(kForward, expansion.input, site.dense(narrow));
  const BufferId weight =
      draft.align(kForward, expansion.weight, site.dense(draft.layout(expansion.weight).shape));
  const DepthwiseOperands conv{planned->conv, input, draft.weight, draft.output};
  const DepthwiseTiling& tiling = planned->conv.fprop;
  draft.add(kForward,
            {"eval_with_expansion",
             planned->cycles,
             draft.norm.buffers() + expansion.norm.buffers() + Buffers{input, weight, conv.weight},
             {conv.output},
             [=, norm = draft.norm](const Frame& frame) {
               DepthwiseConv placed = conv.at(frame);
               placed.expansion.filters.weight = frame.at(weight);
               placed.expansion.filters.norm = expansion.norm.at(frame);
               launch_depthwise_eval(frame.stream, placed, norm.at(frame));
             },
             {{"sectors", tiling.sectors}, {"runs", tiling.runs}, {"strips", tiling.strips}}});
  return draft;
}

void offer_projection(LayerDraft& draft, const DepthwiseOperands& conv, double cycles) {
  const auto step_for = [conv, norm = draft.norm, device = draft.device()](
                            const PointwiseOperands& reader) -> std::optional<Step> {
    const auto planned =
        plan_projecting(conv.conv, reader.layer.out_channels, reader.norm.activation, device);
    if (!planned) return std::nullopt;
    const DepthwiseOperands own{planned->conv.conv, conv.input, conv.weight, kAbsent};
    const DepthwiseTiling& tiling = own.conv.fprop;
    Step step{
        "eval_with_depthwise",
        planned->cycles,
        norm.buffers() + reader.norm.buffers() +
            Buffers{own.input, own.weight, reader.weight, reader.residual},
        {reader.output},
        [=, laid_out = planned->conv.projection](const Frame& frame) {
          DepthwiseProjection placed = laid_out;
          placed.filters.weight = frame.at(reader.weight),
          placed.filters.norm = reader.norm.at(frame);
          placed.residual = frame.at(reader.residual), placed.output = frame.at(reader.output);
          placed.adds_last = reader.layer.adds_last;
          launch_depthwise_projecting(frame.stream, own.at(frame), norm.at(frame), placed);
        },
        {{"runs", tiling.runs}, {"strips", tiling.strips}, {"shared_bytes", tiling.shared_bytes}}};
    step.in_place = {reader.residual, reader.output};
    return step;
  };
  draft.projection = {step_for, cycles};
}

}  // namespace

void offer_projected_route(const LayerSite& site, Offers& offers) {
  const LayerFacts& facts = site.facts;
  const Draft* const writer = site.outline.writers[site.layer.input];
  if (!writer || !writer->projection || facts.needs_grad || !is_pointwise(facts) ||
      dense_folding_obstacle(facts) || !offers.wants(Route::kFolded, nullptr))
    return;
  LayerDraft draft(site, "depthwise", kFoldsReason);
  const PointwiseOperands layer = pointwise_operands(draft);
  if (!layer.layer.patches.is_matrix ||
      !draft.own_writer(site.layer.input, draft.layout(draft.input)))
    return;
  auto step = writer->projection->step_for(layer);
  if (!step) return;
  draft.add(kForward, std::move(*step));
  draft.saved_cycles += writer->projection->saved_cycles;
  offers.offer(Route::kFolded, std::move(draft));
}

bool depthwise_forms_gradient(const LayerFacts& facts) {
  return !facts.activates_residual() && !facts.has_slopes &&
         facts.saved_by_passes() == SavedActivation::kNone;
}

void offer_expansion(LayerDraft& draft) {
  const LayerFacts& facts = draft.site.facts;
  const ConvShape& shape = facts.shape;
  if (facts.needs_grad || facts.batch_statistics || facts.has_residual || facts.has_sample_scale)
    return;
  if (!facts.is_2d || epilogue_obstacle(facts)) return;
  if (!facts.has_convolution || facts.groups != 1 || shape.padding_height + shape.padding_width)
    return;
  if (shape.taps() * shape.stride_height * shape.stride_width > 1) return;
  draft.expansion = {draft.input, draft.weight, draft.norm, draft.cycles()};
}

void offer_depthwise_routes(const LayerSite& site, Offers& offers) {
  const LayerFacts& facts = site.facts;
  const Choice<DepthwiseConv> depthwise = choice_for(site, DepthwiseInput::kWritten);

  if (offers.wants(Route::kFolded, depthwise_folding_obstacle(facts))) {
    LayerDraft draft(site, "depthwise", kFoldsReason);
    const DepthwiseOperands conv{depthwise.conv, draft.input, draft.weight, draft.output};
    draft.add(kForward, {"eval",
                         depthwise.cycles,
                         draft.norm.buffers() + Buffers{conv.input, conv.weight},
                         {conv.output},
                         [=, norm = draft.norm](const Frame& frame) {
                           launch_depthwise_eval(frame.stream, conv.at(frame), norm.at(frame));
                         },
                         {{"shared_bytes", conv.conv.fprop.shared_bytes}}});
    if (draft.needs_grad()) add_backward(draft, {conv}, 2 * depthwise.cycles);
    if (!draft.needs_grad()) offer_projection(draft, conv, depthwise.cycles);
    offers.offer(Route::kFolded, std::move(draft));
    if (auto other = draft_expanding(site, depthwise.conv))
      offers.offer(Route::kFolded, std::move(*other));
  }
  if (offers.wants(Route::kStored, nullptr)) {
    LayerDraft draft(site, "depthwise", stored_reason(facts));
    add_stored(draft, depthwise, std::nullopt, {});
    offers.offer(Route::kStored, std::move(draft));
    if (auto other = draft_on_pending(site)) offers.offer(Route::kStored, std::move(*other));
  }
}

}  // namespace fcb
