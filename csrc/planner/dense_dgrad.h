// A layer's dgrad on the dense family, with all that its epilogue can do for the layer before.
#pragma once

#include "planner/cost.h"
#include "planner/layer_draft.h"

namespace fcb {

struct DgradOperands {
  struct Term {
    BufferId input = kAbsent, weight = kAbsent;
  } terms[2];
  BufferId correction = kAbsent, remainder = kAbsent, has_remainder = kAbsent;  // The Gram route's.
};

class DenseDgrad {
 public:
  DenseDgrad(const LayerDraft& draft, const DenseConv& conv);

  // Of its own steps, and of other nodes' that it makes needless.
  double cycles() const { return planned_.cycles + merge_cycles() + scatter_cycles_; }
  double saved_cycles() const;

  void add_to(LayerDraft& draft, DgradOperands operands) const;

 private:
  double merge_cycles() const;

  Patches forward_;  // What the layer's convolution sees of its input.
  InputEdge edge_;   // The part of it that the kernel takes on.
  Choice<DenseConv> planned_;
  double scatter_cycles_ = 0;
};

}  // namespace fcb
