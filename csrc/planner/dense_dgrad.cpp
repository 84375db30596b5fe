#include "planner/dense_dgrad.h"

#include "conv/wgrad_partials.h"
#include "planner/pixel_stacking.h"

namespace fcb {
namespace {

// The pixels that the dgrad computes.
Subsampling subsampling_of(const Patches& patches) {
  if (patches.taps() > 1) return {};
  return {Divisor(patches.height.size * patches.width.size), Divisor(patches.width.size),
          Divisor(patches.height.stride), Divisor(patches.width.stride)};
}

int64_t product_bytes(const DenseConv& conv, int32_t factor_channels) {
  const int64_t pitch = conv.stack * factor_channels + DenseWgrad::kExtraColumns;
  return factor_channels ? pitch * conv.out_channels * conv.tiling.partials() * sizeof(float) : 0;
}

// Replaces each weight with a copy in which the two kinds of channels have changed places.
void turn_weights(LayerDraft& draft, const DenseConv& conv,
                  std::initializer_list<BufferId*> weights) {
  Step step{"copy"};
  Copies copies;
  for (BufferId* const weight : weights) {
    if (*weight == kAbsent) continue;
    const Patches& patches = conv.terms[std::min<int>(copies.size(), conv.term_count - 1)].patches;
    const int64_t depth = patches.channels, filters = conv.out_channels, taps = patches.taps();
    const Layout from = Layout::dense(conv.dtype, {depth, filters, 1, 1, taps}, true);
    Layout to = Layout::dense(conv.dtype, {filters, depth, 1, 1, taps}, true);
    const BufferId turned = draft.tensor("turned_weight", to);
    to.shape = from.shape, std::swap(to.strides[0], to.strides[1]);
    copies.push_back({{*weight, from}, {turned, to}});
    step.reads.push_back(*weight), step.writes.push_back(*weight = turned);
  }
  step.action = std::move(copies);
  draft.add(kBackward, std::move(step));
}

// Finishes the layer's own wgrad, whose product has a row for each of the input's channels.
Step reduce_step(const DenseConv& conv, const GradientOperands& gradients) {
  const int32_t rows = conv.out_channels / conv.stack, pitch = conv.terms[0].patches.channels;
  const int32_t depth = pitch / conv.stack;
  WgradPartials partials{conv.partials(), 1, 1, rows, depth, /*is_transposed=*/true};
  partials.gap = pitch - depth + DenseWgrad::kExtraColumns, partials.stack = conv.stack;
  return {
      "reduce_wgrad", 0, {gradients.workspace}, {gradients.weight.buffer}, [=](const Frame& frame) {
        launch_reduce_wgrad(frame.stream, partials, gradients.at(frame));
      }};
}

struct DgradStep {
  Choice<DenseConv> planned;
  DgradOperands operands;
  BufferId output, mask;
  std::optional<BackwardOperands> sums;
  BufferId factor = kAbsent, product = kAbsent;
  int32_t factor_channels = 0;
  std::optional<NormOperands> pending;

  Step operator()(const Share& share) const {
    Buffers reads = Buffers{share.buffer, mask, factor} +
                    Buffers{operands.correction, operands.remainder, operands.has_remainder};
    for (const auto& [input, weight] : operands.terms) reads = reads + Buffers{input, weight};
    if (sums) reads = reads + sums->norm.buffers() + Buffers{sums->y};
    if (pending) reads = reads + pending->buffers();
    const Buffers gapped{operands.terms[0].input, operands.terms[1].input, share.buffer, output,
                         sums ? sums->y : kAbsent};
    return {"dense_dgrad",
            planned.cycles,
            reads,
            {output, sums ? sums->partials : kAbsent, product},
            [*this, share](const Frame& frame) { launch(frame, share); },
            {{"joins", share.buffer != kAbsent},
             {"subsampled", share.subsampling.skips_pixels()},
             {"masks", mask != kAbsent},
             {"sums", sums.has_value()},
             {"multiplies", factor != kAbsent},
             {"pending", pending && factor == kAbsent},
             {"pending_factor", pending && factor != kAbsent},
             {"squares", planned.conv.tiling.squares.halo_bytes > 0},
             {"phases", planned.conv.phases.count() > 1},
             {"stacked", planned.conv.stack > 1}},
            planned.conv.stack == 1 ? gapped : Buffers{},
            Direction::kEither};
  }

  void launch(const Frame& frame, const Share& share) const {
    DenseConv conv = planned.conv;
    for (int i = 0; i < conv.term_count; ++i) {
      place_term(frame, operands.terms[i].input, operands.terms[i].weight, conv.terms[i]);
    }
    conv.remainder = {frame.at(operands.remainder), frame.at<uint32_t>(operands.has_remainder)};
    place_output(frame, output, conv);
    DgradEpilogue epilogue{frame.at<Statistics>(operands.correction), frame.at(share.buffer),
                           share.subsampling, frame.at(mask)};
    epilogue.gap = frame.gap(sums ? sums->y : share.buffer);
    if (sums) {
      epilogue.y = frame.at(sums->y), epilogue.partials = frame.at(sums->partials);
      epilogue.norm = sums->norm.at(frame);
    }
    epilogue.factor = {frame.at(factor), conv.stack * factor_channels, frame.gap(factor),
                       pending.has_value(), frame.at<float>(product)};
    if (pending) epilogue.pending = pending->at(frame);
    launch_dense_dgrad(frame.stream, conv, epilogue);
  }
};

}  // namespace

DenseDgrad::DenseDgrad(const LayerDraft& draft, const DenseConv& conv)
    : forward_(describe_dense(draft.site.facts).terms[0].patches),
      edge_(draft.input_edge()),
      conv_(conv) {
  if (subsampling_of(forward_).skips_pixels()) {
    const double gathered = 1.0 * element_bytes(conv.dtype) * forward_.pixels() * forward_.channels;
    scatter_cycles_ = memory_cycles(draft.site.facts.input_bytes() + gathered, draft.device());
    edge_.join_cycles = 0, edge_.reduction = nullptr;
  }
  // A mask is in the order of consecutive pixels.
  if (conv.phases.count() > 1 && edge_.reduction && !edge_.reduction->sums)
    edge_.reduction = nullptr;
  // The epilogue reads one tensor, the share or y.
  if (edge_.join_cycles && edge_.reduction && edge_.reduction->sums) edge_.reduction = nullptr;
  const bool sums = edge_.reduction && edge_.reduction->sums;
  const auto plain = conv.term_count == 1 ? DenseWork::kStore : DenseWork::kPlain;
  work_ = {sums || edge_.join_cycles ? DenseWork::kWithAddend : plain, edge_.reduction && !sums,
           false, /*is_dgrad=*/true};
  planned_ = plan_dense(stack_pixels(draft, conv, work_), work_, draft.device());
  if (!edge_.reduction || !edge_.reduction->product) return;
  const Product& offered = *edge_.reduction->product;
  if (try_factor(draft, offered.channels, offered.saved_cycles, offered.pending.has_value()))
    product_ = &offered, pending_ = offered.pending;
}

bool DenseDgrad::take_pending(const LayerDraft& draft, const Pending& pending) {
  const bool reads_y =
      edge_.reduction && edge_.reduction->sums && edge_.reduction->sums->y == pending.y;
  if (!reads_y || !clamps(pending.norm.activation) || pending.may_have_gaps || !forward_.is_matrix)
    return false;
  // A wider input is no factor, so its product would need it written anyway.
  if (!takes_wgmma(conv_.dtype, draft.device()) ||
      !takes_factor(conv_.dtype, planned_.conv.out_channels, draft.device()))
    return false;
  work_.has_pending_input = true, pending_ = pending.norm;
  planned_ = plan_dense(planned_.conv, work_, draft.device());
  return true;
}

bool DenseDgrad::take_wgrad(const LayerDraft& draft, double wgrad_cycles) {
  return edge_.reduction && edge_.reduction->sums && edge_.reduction->sums->y == draft.input &&
         draft.needs_grad(draft.site.layer.conv->weight) &&
         try_factor(draft, conv_.terms[0].patches.channels, wgrad_cycles);
}

bool DenseDgrad::try_factor(const LayerDraft& draft, int32_t channels, double cycles,
                            bool is_pending) {
  if (!takes_factor(conv_.dtype, channels, draft.device())) return false;
  DenseWork work = work_;
  work.factor_channels = channels, work.has_pending_input = is_pending;
  auto planned = plan_dense(stack_pixels(draft, conv_, work), work, draft.device());
  planned.cycles += reducing_cycles(product_bytes(planned.conv, channels), draft.device());
  if (planned.cycles - planned_.cycles >= draft.worth_of(cycles)) return false;
  work_ = work, planned_ = planned;
  return true;
}

double DenseDgrad::merge_cycles() const {
  return edge_.reduction && edge_.reduction->sums ? kMergeSumsCycles : 0;
}

// A dgrad that follows can add this share as it is, and then nobody reads the scattered one.
double DenseDgrad::saved_cycles() const {
  return edge_.join_cycles + (edge_.reduction ? edge_.reduction->saved_cycles : 0) +
         (product_ ? product_->saved_cycles : 0) + (edge_.is_followed ? scatter_cycles_ : 0);
}

void DenseDgrad::add_to(LayerDraft& draft, DgradOperands operands) const {
  const auto weights = {&operands.terms[0].weight, &operands.terms[1].weight, &operands.remainder};
  draft.add(kBackward, stack_weights(draft, kBackward, planned_.conv, weights));
  if (planned_.conv.needs_turned_weights()) turn_weights(draft, planned_.conv, weights);
  const BufferId grad_input = draft.input_gradient();
  auto& work = draft.input_work;
  work.value = draft.site.layer.input, work.reduces = edge_.reduction;
  draft.saved_cycles += saved_cycles();

  DgradStep step{planned_, operands, grad_input, kAbsent};
  if (edge_.reduction) step.mask = edge_.reduction->mask, step.sums = edge_.reduction->sums;
  const int32_t partials = planned_.conv.partials();
  if (step.sums) step.sums->partials = draft.room_for_sums(forward_.channels, partials);
  step.factor_channels = work_.factor_channels, step.pending = pending_;
  const int64_t partial_bytes = product_bytes(planned_.conv, step.factor_channels);
  std::optional<GradientOperands> wgrad;
  if (product_) {
    step.factor = product_->factor, step.product = draft.bytes("partials", partial_bytes);
    work.multiplied = {step.product, partials};
  } else if (step.factor_channels) {
    wgrad = draft.weight_gradient(partial_bytes, true);
    step.factor = operands.terms[0].input, step.product = wgrad->workspace;
  }
  const Subsampling subsampling = subsampling_of(forward_);
  const DType dtype = planned_.conv.dtype;
  if (subsampling.skips_pixels()) {
    step.output = draft.bytes(
        "gathered", int64_t{element_bytes(dtype)} * forward_.pixels() * forward_.channels);
    if (edge_.is_followed) work.subsampled = {step.output, subsampling};
  }
  const auto takes = [conv = planned_.conv](const Subsampling& share) {
    if (conv.phases.count() > 1) return conv.phases.match(share);
    return !conv.tiling.squares && conv.stack == 1;
  };
  if (edge_.join_cycles) work.join = {draft.steps[kBackward].size(), step, takes};
  draft.add(kBackward, step({}));

  if (step.sums) draft.add(kBackward, merge_sums_step(*step.sums, step.sums->partials, partials));
  if (wgrad) draft.add(kBackward, reduce_step(planned_.conv, *wgrad));
  if (!subsampling.skips_pixels()) return;
  draft.add(kBackward, {"scatter",
                        scatter_cycles_,
                        {step.output},
                        {grad_input},
                        [=, patches = forward_, gathered = step.output](const Frame& frame) {
                          launch_scatter_dgrad(frame.stream, dtype, patches, frame.at(gathered),
                                               frame.at(grad_input));
                        }});
}

}  // namespace fcb
