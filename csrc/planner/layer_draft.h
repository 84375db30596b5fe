// The steps that the routes of a layer share: BatchNorm's passes, and the kernels between them.
#pragma once

#include "planner/draft.h"
#include "planner/layer_facts.h"
#include "planner/operands.h"

namespace fcb {

// A node that is the only reader of a layer's output, and takes over some of the layer's work.
enum class Reader {
  kOther,
  kMaxPool,    // It takes the output pending.
  kDepthwise,  // It can do that too, and applies the mask of a ReLU or ReLU6 in backward.
};

// What every route of a layer is given.
struct LayerSite {
  const Outline& outline;
  const Layer& layer;
  LayerFacts facts;
  Sweep sweep;
  // The operands as the thin family reads them: in their own strides, unless they need a copy.
  Layout input, weight;
  Reader reader = Reader::kOther;  // With backward and a BatchNorm.
  bool is_concatenated = false;
  bool may_have_gaps = false;  // Its input, or a gradient, may become a part of a wider tensor.

  const DeviceFacts& device() const { return outline.target.device; }
  Layout dense(const Extents& shape) const {
    return Layout::dense(facts.dtype, shape, facts.channels_last);
  }
  Layout output() const {
    Extents shape = outline.graph.values[layer.output].layout.shape;
    shape[1] = facts.shape.out_channels;
    return dense(shape);
  }
};

class LayerDraft : public Draft {
 public:
  enum class Operands { kDense, kAnyStrides };

  LayerDraft(const LayerSite& site, const char* family, const char* reason,
             Operands operands = Operands::kDense);

  // ---- Forward ----

  // What backward finds the activation's derivative with, unless y tells it.
  void save_activation(SavedActivation kind, int64_t mask_bytes);
  // For a route that ends in `apply`.
  BufferId room_for_y();
  // Room for so many moments of each channel, if the statistics are the batch's.
  BufferId room_for_moments(int32_t count);
  // From those moments, or from the running statistics.
  void find_statistics(BufferId moments, int32_t count);
  // From a pass over y, or from the running statistics.
  void gather_statistics(BufferId y);
  // The last pass. It offers to leave the output pending, and to make it again.
  void apply(BufferId y);
  // Whether the output follows from y and saved_norm().
  bool is_remakable() const;
  // What backward may read: the running statistics and the bias can have changed by then.
  NormOperands saved_norm() const;

  // ---- Backward, in planner/layer_backward.cpp ----

  bool operands_need_grad() const;
  // With none of the results.
  BackwardOperands start_backward(BufferId y);
  BackwardOperands with_vector_gradients(BackwardOperands backward);
  // Whether anything depends on the first pass.
  bool needs_sums() const;
  // The first pass. Where it writes `g`, the second must take that for grad_output.
  void gather_sums(const BackwardOperands& backward, BufferId g = kAbsent);
  void exchange_corrections(const BackwardOperands& backward);
  // The residual's gradient, if it is not the output's.
  BufferId residual_gradient();
  // The second pass. It returns y's gradient, which goes into `room` unless that is kAbsent.
  BufferId write_gradient(BackwardOperands backward, BufferId room = kAbsent);
  // What the passes take for y, if the route has stored this one or none.
  BufferId saved_y(BufferId y);
  // Both passes, or what a layer without BatchNorm needs of them.
  BufferId gradient_of_y(BufferId y);
  // The results of our own dgrad and wgrad.
  BufferId input_gradient() { return gradient(site.layer.input, site.dense(site.input.shape)); }
  GradientOperands weight_gradient(int64_t workspace_bytes, bool any_weight_strides);
  void take_reduction(const Reduction& offered) {
    input_work.value = site.layer.input, input_work.reduces = true;
    saved_cycles += offered.saved_cycles;
  }
  InputEdge input_edge() const { return edge_to(site.layer.input, site.dense(site.input.shape)); }

  const LayerSite& site;
  BufferId input, weight = kAbsent, residual;
  NormOperands norm;
  VectorOperand slopes;
  bool has_statistics;  // For backward. Without BatchNorm, they only hold the bias.
  SavedActivation saved_kind = SavedActivation::kNone;
  BufferId saved = kAbsent;

 private:
  static Layout floats(const Extents& shape) {
    return Layout::dense(DType::kFloat32, shape, false);
  }
  VectorOperand vector(BufferId id) const;
  double pass_cycles() const;
  bool is_bare() const;  // The output is y.
  Buffers make_statistics();
  Step apply_step(BufferId y, const NormOperands& norm) const;
  BufferId gradient_without_norm();
  void add_unmask(BackwardOperands backward);

  UpdateOperands update_;
  BufferId total_count_ = kAbsent;  // A channel's values in all processes, as a float.
};

}  // namespace fcb
