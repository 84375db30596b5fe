// The steps of backward that the routes of a layer share.
#include "planner/cost.h"
#include "planner/layer_draft.h"

namespace fcb {
namespace {

Step gradient_step(const BackwardOperands& backward, double pass_cycles) {
  const bool remakes = backward.output != kAbsent, joins = backward.second_share != kAbsent;
  const int passes =
      2 + (backward.grad_y != kAbsent) + (backward.grad_residual != kAbsent) + remakes + joins;
  return {"gradient",
          passes * pass_cycles + kPassStartCycles,
          backward.reads(),
          backward.writes(),
          [=](const Frame& frame) { launch_gradient(frame.stream, backward.at(frame)); },
          {{"remakes", remakes}, {"joins", joins}},
          backward.gapped(),
          Direction::kEither};
}

}  // namespace

bool LayerDraft::operands_need_grad() const {
  return needs_grad(site.layer.input) || (site.layer.conv && needs_grad(site.layer.conv->weight));
}

BackwardOperands LayerDraft::start_backward(BufferId y) {
  const LayerFacts& facts = site.facts;
  BackwardOperands backward{};
  backward.constants.sweep = site.sweep;
  backward.constants.batch_statistics = facts.batch_statistics;
  // The count of all processes is on the device, and divides the sum of their corrections.
  backward.constants.inverse_count = facts.synchronized ? 1 : 1.0 / facts.values_per_channel();
  backward.constants.saved = saved_kind;
  backward.norm = saved_norm(), backward.slopes = slopes;
  backward.y = y, backward.grad_output = grad_output, backward.saved = saved;
  backward.corrections = room_for_sums(facts.shape.out_channels, 1);
  return backward;
}

BackwardOperands LayerDraft::with_vector_gradients(BackwardOperands backward) {
  backward.grad_bias = vector(gradient(site.layer.bias));
  backward.grad_bn_weight = vector(gradient(site.layer.bn_weight));
  backward.grad_bn_bias = vector(gradient(site.layer.bn_bias));
  backward.grad_slopes = vector(gradient(site.layer.slopes));
  return backward;
}

bool LayerDraft::needs_sums() const {
  const Layer& layer = site.layer;
  return needs_grad(layer.bias) || needs_grad(layer.bn_weight) || needs_grad(layer.bn_bias) ||
         needs_grad(layer.slopes) || (layer.batch_statistics && operands_need_grad());
}

void LayerDraft::gather_sums(const BackwardOperands& backward, BufferId g) {
  if (!needs_sums()) return;
  BackwardOperands sums = with_vector_gradients(backward);
  const double cycles = (2 + (g != kAbsent)) * pass_cycles() + 2 * kPassStartCycles;
  if (steps[kBackward].empty() && saved_kind == SavedActivation::kNone && has_statistics &&
      !site.facts.has_sample_scale && !site.facts.has_slopes) {
    reduction = {cycles - kPassStartCycles};
    reduction->sums = sums;
  }
  sums.partials = room_for_sums(site.facts.shape.out_channels, site.sweep.partials());
  if (sums.grad_slopes.buffer != kAbsent) {
    sums.slope_partials = bytes("sums", layout(sums.partials).bytes() / 2);
  }
  sums.grad_residual = g;
  const auto step_with = [=](const Share& share) -> Step {
    BackwardOperands own = sums;
    own.second_share = share.buffer;
    return {"sums",
            cycles,
            own.reads(),
            own.writes() + Buffers{own.corrections, own.partials},
            [=](const Frame& frame) { launch_sums(frame.stream, own.at(frame)); },
            {{"joins", share.buffer != kAbsent}},
            own.gapped(),
            Direction::kEither};
  };
  // A residual that is added afterwards needs the whole gradient, as it came.
  const bool passes_on = site.facts.residual_after_activation;
  if (g != kAbsent && saved_kind == SavedActivation::kMask && !passes_on)
    output_join = {steps[kBackward].size(), step_with};
  add(kBackward, step_with({}));
  exchange_corrections(backward);
}

void LayerDraft::exchange_corrections(const BackwardOperands& backward) {
  if (!site.facts.synchronized || !operands_need_grad()) return;
  const BufferId sums = backward.corrections;
  const View corrections{sums, floats({site.facts.shape.out_channels, 2, 1, 1, 1})};
  add(kBackward, {"exchange_corrections", 0, {sums}, {sums}, AllReduce{corrections}});
  add(kBackward, {"average_corrections",
                  0,
                  backward.reads() + Buffers{total_count_},
                  {sums},
                  [=, total_count = total_count_](const Frame& frame) {
                    launch_average_corrections(frame.stream, backward.at(frame),
                                               frame.at<float>(total_count));
                  }});
}

BufferId LayerDraft::residual_gradient() {
  const ValueId value = site.layer.residual;
  if (site.facts.activates_residual()) return gradient(value, site.output());
  if (needs_grad(value)) gradients.emplace_back(value, grad_output);
  return kAbsent;
}

void LayerDraft::add_unmask(BackwardOperands backward) {
  backward.y = backward.corrections = kAbsent;
  backward.grad_output = backward.grad_residual = unmasked;
  add(kUnmask, {"unmask", 0, backward.reads(), backward.writes(),
                [=](const Frame& frame) { launch_gradient(frame.stream, backward.at(frame)); }});
}

BufferId LayerDraft::write_gradient(BackwardOperands backward, BufferId room) {
  if (operands_need_grad())
    backward.grad_y = room != kAbsent ? room : tensor("grad_y", site.output());
  if (backward.grad_y == kAbsent && backward.grad_residual == kAbsent) return kAbsent;
  const double cycles = pass_cycles();
  // With no convolution, this is the input's gradient.
  const bool joins = !site.layer.conv && site.facts.channels_last && input_edge().join_cycles &&
                     saved_kind != SavedActivation::kPreActivation;
  if (joins) {
    const auto with = [=](const Share& share) {
      BackwardOperands own = backward;
      own.second_share = share.buffer;
      return gradient_step(own, cycles);
    };
    input_work.value = site.layer.input, input_work.join = {steps[kBackward].size(), with};
  }
  add(kBackward, gradient_step(backward, cycles));
  if (remake && room == kAbsent && !joins) {
    backward.output = output;
    remake->on_the_way = gradient_step(backward, cycles);
  }
  return backward.grad_y;
}

BufferId LayerDraft::saved_y(BufferId y) {
  if (has_statistics) return y;
  if (!site.facts.shows_derivative()) return kAbsent;
  keep("pre_activation", output);
  return output;
}

// Here g is the gradient of y too, so one pass at most does it all.
BufferId LayerDraft::gradient_without_norm() {
  const LayerFacts& facts = site.facts;
  BackwardOperands backward = start_backward(saved_y(kAbsent));
  if (saved_kind == SavedActivation::kMask) add_unmask(backward);
  const bool activates = facts.activation != Activation::kNone;
  const bool is_wanted = operands_need_grad() || needs_grad(site.layer.residual);
  const BufferId g = activates && is_wanted ? tensor("g", site.output()) : kAbsent;
  gather_sums(backward, g);
  if (!needs_sums() && activates) {
    backward.grad_residual = g, backward.corrections = kAbsent;
    add(kBackward, gradient_step(backward, pass_cycles()));
  }
  if (needs_grad(site.layer.residual)) {
    gradients.emplace_back(site.layer.residual, facts.activates_residual() ? g : grad_output);
  }
  return !operands_need_grad() ? kAbsent : activates ? g : grad_output;
}

BufferId LayerDraft::gradient_of_y(BufferId y) {
  if (!has_statistics) return gradient_without_norm();
  BackwardOperands backward = start_backward(y);
  const BufferId g = residual_gradient();
  const bool masks = saved_kind == SavedActivation::kMask;
  if (masks) add_unmask(backward);
  if (masks && g != kAbsent && needs_sums()) {  // Then the first pass can take two shares.
    gather_sums(backward, g);
    backward.grad_output = g, backward.saved = kAbsent;
    backward.constants.saved = SavedActivation::kNone, backward.norm.activation = Activation::kNone;
  } else {
    gather_sums(backward);
    backward.grad_residual = g;
  }
  return write_gradient(backward);
}

GradientOperands LayerDraft::weight_gradient(int64_t workspace_bytes, bool any_weight_strides) {
  GradientOperands results;
  results.workspace = bytes("workspace", workspace_bytes);
  const ValueId value = site.layer.conv->weight;
  if (!needs_grad(value)) return results;
  const Layout& wanted = gradient_layout(value);
  const bool fits = any_weight_strides && wanted.shape == site.weight.shape;
  const Layout written = fits ? wanted : Layout::dense(wanted.dtype, site.weight.shape, true);
  results.weight = {gradient(value, written), 1, written.dtype};
  results.weight_strides = image_strides(written);
  return results;
}

}  // namespace fcb
