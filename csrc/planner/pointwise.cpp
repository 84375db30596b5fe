#include "planner/pointwise.h"

#include "conv/dense/tiling.h"

namespace fcb {

bool is_pointwise(const LayerFacts& facts) {
  return facts.dtype != DType::kFloat32 && facts.shape.taps() == 1;
}

PointwiseOperands pointwise_operands(const LayerDraft& draft) {
  const LayerFacts& facts = draft.site.facts;
  PointwiseLayer layer{describe_dense(facts).terms[0].patches,
                       static_cast<int32_t>(facts.shape.out_channels)};
  layer.adds_last = facts.residual_after_activation;
  return {layer, draft.input, draft.weight, draft.norm, draft.residual, draft.output};
}

void add_operands(const PointwiseOperands& operands, Step& step) {
  const auto& [layer, input, weight, norm, residual, output] = operands;
  step.reads = step.reads + norm.buffers() + Buffers{input, weight, residual};
  step.writes.push_back(output);
  step.gapped = step.gapped + Buffers{input, residual, output};
  if (residual != kAbsent) step.in_place = {residual, output};
}

void offer_leader(LayerDraft& draft, const Shortcut* shortcut, BufferId mask) {
  const LayerFacts& facts = draft.site.facts;
  if (!is_pointwise(facts) || !clamps(facts.activation)) return;
  if (shortcut && shortcut->patches.taps() > 1) return;
  if (mask != kAbsent && facts.residual_after_activation) return;  // It is read off the output.
  std::vector<PointwiseOperands> layers{pointwise_operands(draft)};
  if (shortcut) {
    layers[0].residual = kAbsent;
    layers.push_back({{shortcut->patches, layers[0].layer.out_channels},
                      shortcut->input,
                      shortcut->weight,
                      shortcut->norm});
  }
  draft.leader = {std::move(layers), mask, draft.steps[kForward].back().cycles};
}

// Only a layer that narrows follows. A wider output is more likely its reader's expansion.
const Leader* leader_of(const LayerDraft& draft) {
  const LayerSite& site = draft.site;
  const Draft* const writer = site.outline.writers[site.layer.input];
  const bool follows = writer && writer->leader && writer->output == draft.input &&
                       site.outline.readers[site.layer.input].front() == site.outline.next_node() &&
                       site.facts.shape.out_channels < site.facts.shape.in_channels &&
                       describe_dense(site.facts).terms[0].patches.is_matrix;
  return follows ? &*writer->leader : nullptr;
}

void follow(LayerDraft& draft, const Leader& leader) {
  draft.finished = draft.input, draft.saved_cycles += leader.saved_cycles;
}

}  // namespace fcb
