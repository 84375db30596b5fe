// A dense kernel spends as long on a box of few channels as on a full one. So a narrow 1x1 layer
// may take several adjacent pixels for one, with block-diagonal weights. No image is moved for
// that.
#pragma once

#include "conv/dense/tiling.h"
#include "planner/layer_draft.h"

namespace fcb {

// The convolution, stacked if that pays. Its step must take no gaps then.
DenseConv stack_pixels(const LayerDraft& draft, const DenseConv& conv, const DenseWork& work);

// Replaces the weights of its terms, and any of its remainder, with those that it needs. Returns
// the steps that make them.
[[nodiscard]] std::vector<Step> stack_weights(LayerDraft& draft, PassId pass, const DenseConv& conv,
                                              std::initializer_list<BufferId*> weights);

}  // namespace fcb
