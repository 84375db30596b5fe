// Fusion across an edge of the graph. A value's writer offers to leave work to its readers, and a
// reader's route may take the offer. The cycles that this saves count in the reader's favour.
#pragma once

#include "ops/pool.h"
#include "planner/operands.h"

namespace fcb {

// Forward: the value need not be written. Its only reader takes y, and applies the rest itself.
// A reader that needs the value again may write it on the way: Draft::finished.
struct Pending {
  BufferId y;
  NormOperands norm;
  double saved_cycles;
  bool may_have_gaps;  // y may become a part of a wider tensor, if the reader can skip them.
};

// Forward and backward: the value need not be written. Its only reader adds steps that write the
// activation's input instead, and applies the activation and its derivative itself.
struct PreActivation {
  std::vector<Step> steps;  // Their last result is that input.
  NormOperands norm;
  double saved_cycles;
  BufferId
      derived;  // The result of the first step of the writer's backward, which is then needless.
};

// Forward, with no backward: the value is only a plain matrix product, BatchNorm and activation.
// Its only reader may compute each piece of it on the chip.
struct Expansion {
  BufferId input, weight;
  NormOperands norm;
  double saved_cycles;
};

// Forward, with no backward: the value need not be written. If its only reader is a plain matrix
// product, `step_for` may have a step that computes both.
struct Projection {
  std::function<std::optional<Step>(const PointwiseOperands&)> step_for;
  double saved_cycles;
};

// Forward: the value is a 1x1 layer, perhaps with a shortcut, which is the second of the `layers`.
// Its first reader may compute and write it, and any mask, on its way: Draft::finished.
struct Leader {
  std::vector<PointwiseOperands> layers;
  BufferId mask;
  double saved_cycles;
};

// Forward, with no backward: the value need not be written. If its only reader is a max pool,
// `step_for` may have a step that computes it again, and writes only the maxima.
struct Pooling {
  std::function<std::optional<Step>(const Windows&, BufferId maxima)> step_for;
  double saved_cycles;
};

// Forward, before backward: y need not be written either. The value is pending, its only reader is
// a max pool, and the writer has found what ops/pool.h calls the winners and their y.
struct Winners {
  BufferId taps, y;
};

// Between the passes: the value need not be saved, since backward can make it from what is.
struct Remake {
  Step alone;
  // In place of the writer's step that first writes this one's first result. It writes the value
  // too.
  std::optional<Step> on_the_way;
};

// Forward: the value is only a dense convolution and BatchNorm. Its only reader adds it as a
// residual, and may convolve for itself.
struct Shortcut {
  Patches patches;
  BufferId input, weight;
  NormOperands norm;
  double saved_cycles;
};

// Partial sums of a product over the pixels, in a DenseWgrad's layout.
struct ProductPartials {
  BufferId buffer = kAbsent;
  int32_t count;
};
using StepForPartials = std::function<Step(const ProductPartials&)>;

// Backward: the writer's first step would multiply the masked gradient by a narrow matrix. The
// kernel that masks it may do that too. `with` then makes the second step again, for its partials.
struct Product {
  BufferId factor;
  int32_t channels;
  double saved_cycles;
  StepForPartials with;
  std::optional<NormOperands> pending;  // Then the factor is the y that this finishes.
};

// Backward: the kernel that completes the value's gradient begins the writer's backward. It applies
// the mask, or else gathers and finishes the sums.
struct Reduction {
  double saved_cycles;
  BufferId mask = kAbsent;                  // In the order of the dense family.
  Activation of_value = Activation::kNone;  // The value shows its mask, saved or not.
  std::optional<BackwardOperands> sums;     // They lack the partials.
  std::vector<Step> instead;                // Of the first step of the writer's backward.
  BufferId masked = kAbsent;                // That step's result, which the gradient then is.
  std::optional<Product> product;
};

// What some of a value's readers add to its gradient.
struct Share {
  BufferId buffer = kAbsent;
  Subsampling subsampling;
};

// A step of backward that can finish its output's gradient itself, as g * gates.x + gates.y, with a
// pair of gates for each sample and channel. `with` makes it again, to do so.
struct Gating {
  size_t step;
  std::function<Step(BufferId gates)> with;
};

// A step of backward that can add a share on its way. `with` makes it again, to do so.
struct Join {
  size_t step;
  std::function<Step(const Share&)> with;
  std::function<bool(const Subsampling&)> takes = [](const Subsampling&) { return false; };
};

// What a node's dgrad can do besides, for the gradient of its input.
struct InputEdge {
  bool is_followed = false;  // By another node's share.
  double join_cycles = 0;    // That adding the earlier shares saves. Zero if it cannot.
  const Reduction* reduction = nullptr;
};

}  // namespace fcb
