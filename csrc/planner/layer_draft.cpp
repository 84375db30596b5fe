#include "planner/layer_draft.h"

#include "planner/cost.h"

namespace fcb {
namespace {

constexpr double kStartCycles = 1700;  // Of a pass.

Tiles describe(const Sweep& sweep) {
  return {{"by_plane", sweep.by_plane}, {"ragged", sweep.ragged},
          {"tiles", sweep.tiles.value}, {"splits", sweep.splits},
          {"steps", sweep.steps},       {"tile_channels", sweep.tile_channels},
          {"width", sweep.width.value}, {"busy_threads", sweep.busy_threads}};
}

Layout floats(const Extents& shape) { return Layout::dense(DType::kFloat32, shape, false); }

Step gradient_step(const BackwardOperands& backward, double pass_cycles) {
  const bool remakes = backward.output != kAbsent, joins = backward.second_share != kAbsent;
  const int passes =
      2 + (backward.grad_y != kAbsent) + (backward.grad_residual != kAbsent) + remakes + joins;
  return {"gradient",
          passes * pass_cycles + kStartCycles,
          backward.reads(),
          backward.writes(),
          [=](const Frame& frame) { launch_gradient(frame.stream, backward.at(frame)); },
          {{"remakes", remakes}, {"joins", joins}},
          backward.gapped()};
}

}  // namespace

LayerDraft::LayerDraft(const LayerSite& site, const char* family, const char* reason,
                       Operands operands)
    : Draft(site.outline, site.layer.output, site.output()),
      site(site),
      has_statistics(site.facts.needs_y()),
      update_{site.outline.next_node()} {
  const Layer& layer = site.layer;
  decision.family = family, decision.reason = reason;
  const auto take = [&](ValueId value, const Layout& own) {
    return operands == Operands::kAnyStrides
               ? conform(kForward, buffer_of(value), own)
               : align(kForward, buffer_of(value), site.dense(own.shape));
  };
  if (layer.conv) weight = take(layer.conv->weight, site.weight);
  input = take(layer.input, site.input);
  residual = align(kForward, buffer_of(layer.residual), site.output());
  norm = {update_.node,
          layer.activation,
          kAbsent,
          vector(buffer_of(layer.bias)),
          vector(buffer_of(layer.bn_weight)),
          vector(buffer_of(layer.bn_bias)),
          vector(buffer_of(layer.running_mean)),
          vector(buffer_of(layer.running_var)),
          vector(buffer_of(layer.sample_scale))};
  slopes = vector(buffer_of(layer.slopes));
  if (slopes.size == 1) slopes.stride = 0, slopes.size = ~0u;
  if (layer.conv || has_statistics) keep("input", input);
  keep("weight", weight), keep("slopes", slopes.buffer);
  keep("bn_weight", norm.bn_weight.buffer), keep("sample_scale", norm.sample_scale.buffer);
}

VectorOperand LayerDraft::vector(BufferId id) const {
  if (id == kAbsent) return {};
  const auto& [dtype, shape, strides] = layout(id);
  return {id, strides[0], dtype, static_cast<uint32_t>(shape[0])};
}

// Of reading or writing a tensor of the output's size.
double LayerDraft::pass_cycles() const {
  // A pass finds the end of the tensor in the L2 cache.
  constexpr double kCachedBytes = 4.6e6, kCachedCost = 0.34;
  const double bytes = site.facts.output_bytes();
  return memory_cycles(bytes - (1 - kCachedCost) * std::min(bytes, kCachedBytes), device());
}

void LayerDraft::save_activation(SavedActivation kind, int64_t mask_bytes) {
  saved_kind = kind;
  if (kind == SavedActivation::kMask) {
    saved = bytes("mask", mask_bytes);
    unmasked = tensor("unmasked", site.output());
  } else {
    keep("pre_activation", saved = tensor("pre_activation", site.output()));
  }
}

// A pass can write straight into a concatenation, which not every convolution can.
BufferId LayerDraft::room_for_y() {
  return has_statistics || (site.is_concatenated && !is_bare()) ? tensor("y", site.output())
                                                                : output;
}

bool LayerDraft::is_bare() const {
  const LayerFacts& facts = site.facts;
  return !facts.normalizes && site.layer.bias == kAbsent && !facts.has_residual &&
         facts.activation == Activation::kNone;
}

BufferId LayerDraft::room_for_moments(int32_t count) {
  if (!site.facts.batch_statistics) return kAbsent;
  return bytes("moments", site.facts.shape.out_channels * count * sizeof(Moments));
}

// Returns all that the step which finishes them writes.
Buffers LayerDraft::make_statistics() {
  const int64_t channels = site.facts.shape.out_channels;
  keep("statistics", norm.statistics = tensor("statistics", floats({channels, 2, 1, 1, 1})));
  const bool derives_from_y =
      site.facts.activation != Activation::kNone && saved_kind == SavedActivation::kNone;
  if (needs_grad() && (derives_from_y || is_remakable()) && norm.bn_bias.buffer != kAbsent) {
    keep("bn_bias", update_.saved_bn_bias = tensor("bn_bias", floats({channels, 1, 1, 1, 1})));
  }
  const Buffers made{norm.statistics, update_.saved_bn_bias};
  if (!site.facts.batch_statistics) return made;
  update_.num_batches_tracked = buffer_of(site.layer.num_batches_tracked);
  return made +
         Buffers{norm.running_mean.buffer, norm.running_var.buffer, update_.num_batches_tracked};
}

void LayerDraft::find_statistics(BufferId moments, int32_t count) {
  if (!site.facts.batch_statistics && !has_statistics) return;
  const int32_t channels = site.facts.shape.out_channels;
  const Buffers writes = make_statistics();
  if (!site.facts.batch_statistics) {  // The running statistics may move before backward.
    return add(kForward, {"freeze", 0, norm.buffers(), writes,
                          [channels, norm = norm, update = update_](const Frame& frame) {
                            launch_freeze(frame.stream, channels, norm.at(frame),
                                          frame.at<float>(update.saved_bn_bias));
                          }});
  }
  if (site.facts.synchronized) {  // _reference/synchronized.py describes the two messages.
    const int32_t rank = site.layer.rank, ranks = site.layer.ranks;
    const BufferId table = tensor("table", floats({ranks, channels, 4, 1, 1}));
    add(kForward, {"fill_table", 0, {moments}, {table}, [=](const Frame& frame) {
                     launch_fill_table(frame.stream, frame.at<Moments>(moments), count, channels,
                                       {frame.at<Moments>(table), rank, ranks});
                   }});
    add(kForward, {"exchange_moments", 0, {table}, {table}, AllReduce{{table, layout(table)}}});
    moments = table, count = ranks;
    total_count_ = bytes("total_count", sizeof(float));
  }
  add(kForward,
      {"merge", 0, norm.buffers() + Buffers{moments}, writes + Buffers{total_count_},
       [=, norm = norm, update = update_, total_count = total_count_](const Frame& frame) {
         launch_merge(frame.stream, frame.at<Moments>(moments), count, channels, norm.at(frame),
                      update.at(frame), frame.at<float>(total_count));
       }});
}

void LayerDraft::gather_statistics(BufferId y) {
  if (!site.facts.batch_statistics) return find_statistics(kAbsent, 0);
  const Sweep sweep = site.sweep;
  const double cycles = pass_cycles() + kStartCycles;
  const BufferId moments = room_for_moments(sweep.partials());
  if (site.facts.synchronized) {
    add(kForward, {"moments", cycles, {y}, {moments}, [=](const Frame& frame) {
                     launch_moments(frame.stream, sweep, frame.at(y), frame.at<Moments>(moments));
                   }});
    return find_statistics(moments, sweep.partials());
  }
  const Buffers writes = make_statistics() + Buffers{moments};
  add(kForward, {"statistics",
                 cycles,
                 norm.buffers() + Buffers{y},
                 writes,
                 [=, norm = norm, update = update_](const Frame& frame) {
                   launch_statistics(frame.stream, sweep, frame.at(y), gap_of(frame, y, sweep),
                                     frame.at<Moments>(moments), norm.at(frame), update.at(frame));
                 },
                 {},
                 {y}});
}

Step LayerDraft::apply_step(BufferId y, const NormOperands& norm) const {
  const Sweep sweep = site.sweep;
  const bool after_activation = site.facts.has_residual && site.facts.residual_after_activation;
  return {"apply",
          (2 + site.facts.has_residual) * pass_cycles() + kStartCycles,
          norm.buffers() + Buffers{y, residual, slopes.buffer},
          {saved, output},
          [=, residual = residual, kind = saved_kind, saved = saved, slopes = slopes,
           output = output](const Frame& frame) {
            const Gaps gaps{gap_of(frame, y, sweep), gap_of(frame, residual, sweep),
                            gap_of(frame, output, sweep)};
            launch_apply(frame.stream,
                         {sweep, norm.at(frame), frame.at(y), frame.at(residual), after_activation,
                          kind, frame.at(saved), frame.at(output), slopes.at(frame), gaps});
          },
          describe(sweep),
          {y, residual, output}};
}

void LayerDraft::apply(BufferId y) {
  if (y == output && is_bare()) return;
  add(kForward, apply_step(y, norm));
  if (!is_remakable()) return;
  remake = {apply_step(y, saved_norm())};
  if (site.facts.has_sample_scale) return;
  pending = {y, saved_norm(), remake->alone.cycles};
  if (site.is_pooled) saved_cycles += pending->saved_cycles;
}

bool LayerDraft::is_remakable() const {
  const LayerFacts& facts = site.facts;
  return has_statistics && !facts.has_residual && facts.activation != Activation::kNone &&
         !facts.has_slopes;
}

bool LayerDraft::operands_need_grad() const {
  return needs_grad(site.layer.input) || (site.layer.conv && needs_grad(site.layer.conv->weight));
}

NormOperands LayerDraft::saved_norm() const {
  NormOperands saved{norm.node, norm.activation, norm.statistics};
  saved.bn_weight = norm.bn_weight, saved.sample_scale = norm.sample_scale;
  saved.bn_bias = vector(update_.saved_bn_bias);
  return saved;
}

BufferId LayerDraft::room_for_sums(int64_t channels, int32_t count) {
  return bytes("sums", channels * count * 2 * sizeof(float));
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
  const double cycles = (2 + (g != kAbsent)) * pass_cycles() + 2 * kStartCycles;
  if (steps[kBackward].empty() && saved_kind == SavedActivation::kNone && has_statistics &&
      !site.facts.has_sample_scale && !site.facts.has_slopes) {
    reduction = {cycles - kStartCycles};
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
            own.gapped()};
  };
  // A residual that is added afterwards needs the whole gradient, as it came.
  const bool passes_on = site.facts.has_residual && site.facts.residual_after_activation;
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
