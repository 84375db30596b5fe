// Chooses a layer's route: the one whose steps take the fewest cycles, backward's included.
#include "conv/thin/params.h"
#include "planner/routes.h"
#include "sweep/tiling.h"

namespace fcb {
namespace {

Layout operand_layout(const LayerSite& site, const Layout& given, const Extents& shape) {
  return given.dtype == site.facts.dtype && given.shape == shape ? given : site.dense(shape);
}

// No kernel pads the far side more than the near one, so a copy of the input has the difference.
void describe_convolution(LayerSite& site) {
  const Conv& conv = *site.layer.conv;
  LayerFacts& facts = site.facts;
  Extents padded = site.input.shape;
  for (int axis = 0; axis < kAxes; ++axis) {
    padded[2 + axis] += conv.axes[axis].pad_after - conv.axes[axis].pad_before;
  }
  const Layout& weight = site.outline.graph.values[conv.weight].layout;

  const Axis &height = conv.axes[1], &width = conv.axes[2];
  ConvShape& shape = facts.shape;
  shape.in_channels = padded[1], shape.in_height = padded[3], shape.in_width = padded[4];
  shape.kernel_height = height.kernel, shape.kernel_width = width.kernel;
  shape.stride_height = height.stride, shape.stride_width = width.stride;
  shape.padding_height = height.pad_before, shape.padding_width = width.pad_before;
  facts.dilation_height = height.dilation, facts.dilation_width = width.dilation;
  facts.has_convolution = true, facts.groups = conv.groups;
  // The fast depthwise kernels, cuDNN's and ours, are worth the copies around them.
  facts.channels_last |= facts.is_depthwise();

  site.input = operand_layout(site, site.input, padded);
  site.weight = operand_layout(site, weight, weight.shape);
  shape.input = image_strides(site.input), shape.weight = image_strides(site.weight);
}

bool is_pooled(const Outline& outline, const Layer& layer) {
  const std::vector<int32_t>& readers = outline.readers[layer.output];
  if (readers.size() != 1 || !outline.graph.values[layer.output].gradient) return false;
  const auto* const pool = std::get_if<Pool>(&outline.graph.nodes[readers[0]]);
  return pool && takes_pending(*pool) && clamps(layer.activation) && layer.channels_last &&
         layer.residual == kAbsent && layer.sample_scale == kAbsent;
}

LayerSite describe(const Outline& outline, const Layer& layer) {
  const Value &input = outline.graph.values[layer.input],
              &output = outline.graph.values[layer.output];
  LayerSite site{outline, layer, {}, {}, input.layout};
  LayerFacts& facts = site.facts;
  const Extents& size = output.layout.shape;
  facts.dtype = output.layout.dtype;
  facts.shape.batch = size[0], facts.shape.out_channels = size[1];
  facts.shape.out_height = size[2] * size[3], facts.shape.out_width = size[4];
  facts.channels_last = layer.channels_last;
  facts.batch_statistics = layer.batch_statistics, facts.synchronized = layer.ranks > 0;
  facts.needs_grad = output.gradient.has_value();
  facts.input_needs_grad = input.gradient.has_value();
  facts.activation = layer.activation;
  facts.has_residual = layer.residual != kAbsent;
  facts.residual_after_activation = layer.residual_after_activation;
  facts.has_sample_scale = layer.sample_scale != kAbsent;
  if (layer.conv) describe_convolution(site);
  site.is_pooled = is_pooled(outline, layer);
  return site;
}

}  // namespace

bool Offers::wants(Route route, const char* obstacle) {
  if (forced_ && route != *forced_) return false;
  if (obstacle) obstacle_ = obstacle;
  return !obstacle;
}

void Offers::rule_out(const char* obstacle) { obstacle_ = ruled_out_ = obstacle; }

void Offers::offer(Route route, LayerDraft&& draft, double handicap) {
  const double cycles = draft.cycles() + handicap;
  if (best_ && cycles >= cycles_) return;
  draft.decision.route = kRouteNames[static_cast<int>(route)];
  if (forced_) draft.decision.reason = "forced";
  offer_expansion(draft);
  best_ = std::move(draft), cycles_ = cycles;
}

const char* Offers::library_reason() const {
  return ruled_out_ ? ruled_out_ : "cuDNN convolves this shape faster";
}

Drafted Offers::best() && { return best_ ? Drafted(std::move(*best_)) : Drafted(obstacle_); }

Drafted draft_node(const Outline& outline, const Layer& layer) {
  LayerSite site = describe(outline, layer);
  const auto sweep = plan_sweep(site.facts, site.device());
  if (!sweep) return "the tensor has too many channels, or too many values in one";
  site.sweep = *sweep;

  Offers offers(outline.target.forced);
  if (!layer.conv) {
    offers.rule_out("there is no convolution to fuse");
  } else {
    const bool is_thin = site.facts.shape.in_channels <= ThinTiling::kMaxChannels;
    (site.facts.groups > 1 ? offer_depthwise_routes
     : is_thin             ? offer_thin_routes
                           : offer_dense_routes)(site, offers);
    offer_gram_route(site, offers);
  }
  offer_library_route(site, offers);
  return std::move(offers).best();
}

}  // namespace fcb
