// The route on the resident family: folded.
#include "conv/dense/tiling.h"
#include "conv/resident/tiling.h"
#include "planner/routes.h"

namespace fcb {
namespace {

bool suits_resident(const LayerFacts& facts) {
  return facts.dtype != DType::kFloat32 && facts.shape.taps() == 1 && !facts.needs_grad &&
         !facts.has_sample_scale && !epilogue_obstacle(facts);
}

ResidentOperands operands_of(const LayerDraft& draft) {
  const LayerFacts& facts = draft.site.facts;
  ResidentLayer layer{describe_dense(facts).terms[0].patches,
                      static_cast<int32_t>(facts.shape.out_channels)};
  layer.adds_last = facts.residual_after_activation;
  return {layer, draft.input, draft.weight, draft.norm, draft.residual, draft.output};
}

// The layer comes first, and then its leaders.
std::optional<Step> eval_step(const LayerSite& site, const std::vector<ResidentOperands>& layers) {
  const auto part = [](auto& conv, size_t index) -> ResidentLayer& {
    return index == 0 ? conv.layer : conv.leaders[index - 1];
  };
  ResidentConv conv{site.facts.dtype, {}, static_cast<int32_t>(layers.size() - 1)};
  Step step{conv.leader_count ? "eval_with_leader" : "eval"};
  int32_t residual_channels = 0;
  for (size_t index = 0; index < layers.size(); ++index) {
    const auto& [layer, input, weight, norm, residual, output] = layers[index];
    part(conv, index) = layer;
    step.reads = step.reads + norm.buffers() + Buffers{input, weight, residual};
    step.writes.push_back(output);
    step.gapped = step.gapped + Buffers{input, residual, output};
    if (residual == kAbsent) continue;
    residual_channels += layer.out_channels, step.in_place = {residual, output};
  }
  const auto planned = plan_resident(conv, residual_channels, site.device());
  if (!planned) return std::nullopt;
  const ResidentTiling& tiling = planned->conv.tiling;
  step.cycles = planned->cycles, step.direction = Direction::kEither;
  step.tiles = {{"resident", 1},           {"shortcut", conv.leader_count == 2},
                {"groups", tiling.groups}, {"grid_m", tiling.grid_m},
                {"warps", tiling.warps},   {"shared_bytes", tiling.shared_bytes}};
  step.action = [=, conv = planned->conv](const Frame& frame) {
    ResidentConv placed = conv;
    for (size_t index = 0; index < layers.size(); ++index)
      part(placed, index) = layers[index].at(frame);
    placed.tiling.is_backwards = frame.is_backwards;
    launch_resident_eval(frame.stream, placed);
  };
  return step;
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

}  // namespace

void offer_leader(LayerDraft& draft, const Shortcut* shortcut) {
  const LayerFacts& facts = draft.site.facts;
  if (!suits_resident(facts) || !clamps(facts.activation)) return;
  if (shortcut && shortcut->patches.taps() > 1) return;
  std::vector<ResidentOperands> layers{operands_of(draft)};
  if (shortcut) {
    layers[0].residual = kAbsent;
    layers.push_back({{shortcut->patches, layers[0].layer.out_channels},
                      shortcut->input,
                      shortcut->weight,
                      shortcut->norm});
  }
  draft.leader = {std::move(layers), draft.steps[kForward].back().cycles};
}

void offer_resident_route(const LayerSite& site, Offers& offers) {
  const LayerFacts& facts = site.facts;
  if (!suits_resident(facts) || facts.batch_statistics) return;
  if (!offers.wants(Route::kFolded, nullptr)) return;
  const LayerDraft start(site, "resident", kFoldsReason);
  std::vector<ResidentOperands> layers{operands_of(start)};
  if (auto step = eval_step(site, layers)) {
    LayerDraft draft = start;
    draft.add(kForward, std::move(*step));
    offer_leader(draft, nullptr);
    offer_shortcut(draft, layers[0].layer.patches);
    offers.offer(Route::kFolded, std::move(draft));
  }
  const Leader* const leader = leader_of(start);
  if (!leader) return;
  layers[0].input = kAbsent;
  layers.insert(layers.end(), leader->layers.begin(), leader->layers.end());
  if (auto step = eval_step(site, layers)) {
    LayerDraft draft = start;
    draft.add(kForward, std::move(*step));
    draft.finished = draft.input, draft.saved_cycles += leader->saved_cycles;
    offers.offer(Route::kFolded, std::move(draft));
  }
}

}  // namespace fcb
