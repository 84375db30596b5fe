// What the resident and the chained family share: their layers, and the rule of the leader.
#pragma once

#include "planner/layer_draft.h"

namespace fcb {

// For a layer that the dense family can convolve.
bool is_pointwise(const LayerFacts& facts);
PointwiseOperands pointwise_operands(const LayerDraft& draft);
// Notes what a step that computes the layer reads and writes.
void add_operands(const PointwiseOperands& layer, Step& step);

// For a draft whose last step does all of the layer, with any shortcut and mask.
void offer_leader(LayerDraft& draft, const Shortcut* taken, BufferId mask);
// The offer of the input's writer, if the layer may take it.
const Leader* leader_of(const LayerDraft& draft);
// For a draft that has got a step which computes the leader.
void follow(LayerDraft& draft, const Leader& leader);

}  // namespace fcb
