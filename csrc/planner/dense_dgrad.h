// A layer's dgrad on the dense family, with all that its epilogue can do for the layer before.
#pragma once

#include "conv/dense/tiling.h"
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

  // For a 1x1 layer whose input is pending. The epilogue has that input if it gathers the sums, and
  // can multiply it by grad_y. Returns whether that costs less than a wgrad of so many cycles.
  bool take_wgrad(const LayerDraft& draft, double wgrad_cycles);

  // For the Gram route, whose second term is the input. The epilogue reads the input's y if it
  // gathers the sums, and the term can then read that too. Returns whether it will.
  bool take_pending(const LayerDraft& draft, const Pending& pending);

  void add_to(LayerDraft& draft, DgradOperands operands) const;

 private:
  double merge_cycles() const;
  // Takes a plan with a factor if that adds less than so many cycles. Returns whether it has.
  bool try_factor(const LayerDraft& draft, int32_t channels, double cycles,
                  bool is_pending = false);

  Patches forward_;  // What the layer's convolution sees of its input.
  InputEdge edge_;   // The part of it that the kernel takes on.
  DenseConv conv_;   // Before any stacking.
  DenseWork work_;
  Choice<DenseConv> planned_;
  const Product* product_ = nullptr;     // Without one, a factor is grad_y.
  std::optional<NormOperands> pending_;  // Of the factor, or of the second term.
  double scatter_cycles_ = 0;
};

}  // namespace fcb
