// Plans the Gram route's kernels.
#pragma once

#include "conv/gram/params.h"
#include "planner/cost.h"
#include "planner/layer_facts.h"

namespace fcb {

// Why the route cannot serve a convolution that the dense kernels can, or null if it may.
const char* gram_obstacle(const LayerFacts& layer);

// The cycles of the two products include those of the small kernels around it.
struct Gram {
  GramAlgebra algebra;
  Choice<DenseWgrad> covariance, wgrad;  // X^T X and g^T X.
  DenseConv dgrad;                       // With no tiling yet.
  double dgrad_weights_cycles;
};

Gram plan_gram(const LayerFacts& layer, const DeviceFacts& device);

}  // namespace fcb
