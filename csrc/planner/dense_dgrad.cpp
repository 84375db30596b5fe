#include "planner/dense_dgrad.h"

#include "planner/pixel_stacking.h"

namespace fcb {
namespace {

Subsampling subsampling_of(const Patches& patches) {
  return {Divisor(patches.height.size * patches.width.size), Divisor(patches.width.size),
          Divisor(patches.height.stride), Divisor(patches.width.stride)};
}

struct DgradStep {
  Choice<DenseConv> planned;
  DgradOperands operands;
  BufferId output, mask;
  std::optional<BackwardOperands> sums;

  Step operator()(const Share& share) const {
    Buffers reads{share.buffer, mask, operands.correction, operands.remainder,
                  operands.has_remainder};
    for (const auto& [input, weight] : operands.terms) reads = reads + Buffers{input, weight};
    if (sums) reads = reads + sums->norm.buffers() + Buffers{sums->y};
    const Buffers gapped{operands.terms[0].input, operands.terms[1].input, share.buffer, output,
                         sums ? sums->y : kAbsent};
    return {"dense_dgrad",
            planned.cycles,
            reads,
            {output, sums ? sums->partials : kAbsent},
            [*this, share](const Frame& frame) { launch(frame, share); },
            {{"joins", share.buffer != kAbsent},
             {"subsampled", share.subsampling.skips_pixels()},
             {"masks", mask != kAbsent},
             {"sums", sums.has_value()},
             {"squares", planned.conv.tiling.squares.halo_bytes > 0},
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
    launch_dense_dgrad(frame.stream, conv, epilogue);
  }
};

}  // namespace

DenseDgrad::DenseDgrad(const LayerDraft& draft, const DenseConv& conv)
    : forward_(describe_dense(draft.site.facts).terms[0].patches), edge_(draft.input_edge()) {
  if (subsampling_of(forward_).skips_pixels()) {
    const double gathered = 1.0 * element_bytes(conv.dtype) * forward_.pixels() * forward_.channels;
    scatter_cycles_ = memory_cycles(draft.site.facts.input_bytes() + gathered, draft.device());
    edge_.join_cycles = 0, edge_.reduction = nullptr;
  }
  // The epilogue reads one tensor, the share or y.
  if (edge_.join_cycles && edge_.reduction && edge_.reduction->sums) edge_.reduction = nullptr;
  const bool sums = edge_.reduction && edge_.reduction->sums;
  const auto plain = conv.term_count == 1 ? DenseWork::kStore : DenseWork::kPlain;
  const DenseWork work{sums || edge_.join_cycles ? DenseWork::kWithAddend : plain,
                       edge_.reduction && !sums, false, /*is_dgrad=*/true};
  planned_ = plan_dense(stack_pixels(draft, conv, work), work, draft.device());
}

double DenseDgrad::merge_cycles() const {
  return edge_.reduction && edge_.reduction->sums ? kMergeSumsCycles : 0;
}

// A dgrad that follows can add this share as it is, and then nobody reads the scattered one.
double DenseDgrad::saved_cycles() const {
  return edge_.join_cycles + (edge_.reduction ? edge_.reduction->saved_cycles : 0) +
         (edge_.is_followed ? scatter_cycles_ : 0);
}

void DenseDgrad::add_to(LayerDraft& draft, DgradOperands operands) const {
  draft.add(kBackward, stack_weights(draft, kBackward, planned_.conv,
                                     {&operands.terms[0].weight, &operands.terms[1].weight,
                                      &operands.remainder}));
  const BufferId grad_input = draft.input_gradient();
  auto& work = draft.input_work;
  work.value = draft.site.layer.input, work.reduces = edge_.reduction;
  draft.saved_cycles += saved_cycles();

  DgradStep step{planned_, operands, grad_input, kAbsent};
  if (edge_.reduction) step.mask = edge_.reduction->mask, step.sums = edge_.reduction->sums;
  const int32_t partials = planned_.conv.partials();
  if (step.sums) step.sums->partials = draft.room_for_sums(forward_.channels, partials);
  const Subsampling subsampling = subsampling_of(forward_);
  const DType dtype = planned_.conv.dtype;
  if (subsampling.skips_pixels()) {
    step.output = draft.bytes(
        "gathered", int64_t{element_bytes(dtype)} * forward_.pixels() * forward_.channels);
    if (edge_.is_followed) work.subsampled = {step.output, subsampling};
  }
  if (edge_.join_cycles)
    work.join = {draft.steps[kBackward].size(), step,
                 /*takes_subsampled=*/!planned_.conv.tiling.squares && planned_.conv.stack == 1};
  draft.add(kBackward, step({}));

  if (step.sums) draft.add(kBackward, merge_sums_step(*step.sums, step.sums->partials, partials));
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
