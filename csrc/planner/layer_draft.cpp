#include "planner/layer_draft.h"

#include "planner/cost.h"

namespace fcb {
namespace {

Tiles describe(const Sweep& sweep) {
  return {{"by_plane", sweep.by_plane}, {"ragged", sweep.ragged},
          {"tiles", sweep.tiles.value}, {"splits", sweep.splits},
          {"steps", sweep.steps},       {"tile_channels", sweep.tile_channels},
          {"width", sweep.width.value}, {"busy_threads", sweep.busy_threads}};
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
  const double cycles = pass_cycles() + kPassStartCycles;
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
                 {y},
                 Direction::kBackwards});
}

Step LayerDraft::apply_step(BufferId y, const NormOperands& norm) const {
  const Sweep sweep = site.sweep;
  const bool after_activation = site.facts.residual_after_activation;
  return {"apply",
          (2 + site.facts.has_residual) * pass_cycles() + kPassStartCycles,
          norm.buffers() + Buffers{y, residual, slopes.buffer},
          {saved, output},
          [=, residual = residual, kind = saved_kind, saved = saved, slopes = slopes,
           output = output](const Frame& frame) {
            const Gaps gaps{gap_of(frame, y, sweep), gap_of(frame, residual, sweep),
                            gap_of(frame, output, sweep)};
            Sweep own = sweep;
            own.is_backwards = frame.is_backwards;
            launch_apply(frame.stream,
                         {own, norm.at(frame), frame.at(y), frame.at(residual), after_activation,
                          kind, frame.at(saved), frame.at(output), slopes.at(frame), gaps});
          },
          describe(sweep),
          {y, residual, output},
          Direction::kEither,
          {residual, output}};
}

void LayerDraft::apply(BufferId y) {
  if (y == output && is_bare()) return;
  add(kForward, apply_step(y, norm));
  if (!is_remakable()) return;
  remake = {apply_step(y, saved_norm())};
  if (site.facts.has_sample_scale) return;
  pending = {y, saved_norm(), remake->alone.cycles,
             !site.facts.has_convolution && site.may_have_gaps};
  if (site.reader == Reader::kMaxPool) saved_cycles += pending->saved_cycles;
}

bool LayerDraft::is_remakable() const {
  const LayerFacts& facts = site.facts;
  return has_statistics && !facts.has_residual && facts.activation != Activation::kNone &&
         !facts.has_slopes;
}

NormOperands LayerDraft::saved_norm() const {
  NormOperands saved{norm.node, norm.activation, norm.statistics};
  saved.bn_weight = norm.bn_weight, saved.sample_scale = norm.sample_scale;
  saved.bn_bias = vector(update_.saved_bn_bias);
  return saved;
}

}  // namespace fcb
