// Chooses a layer's route: the one whose steps take the fewest cycles, backward's included.
#include "conv/depthwise/tiling.h"
#include "conv/thin/params.h"
#include "planner/library_costs.h"
#include "planner/routes.h"
#include "sweep/tiling.h"

namespace fcb {
namespace {

Layout operand_layout(const LayerSite& site, const Layout& given, const Extents& shape) {
  return given.dtype == site.facts.dtype && given.shape == shape ? given : site.dense(shape);
}

// One that a 2D convolution over channels_last memory can stand for, where that is possible: its
// depth joins the batch or the height, or else its height joins the width. Otherwise the depth
// still joins the height, which is good enough for estimates.
void describe_window(const Axes& axes, const Extents& in, const Extents& out, LayerFacts& facts) {
  const auto is_point = [](const Axis& axis) {
    return axis.kernel * axis.stride == 1 && !axis.pad_before;
  };
  const auto& [depth, rows, columns] = axes;
  ConvShape& shape = facts.shape;
  Axis height = rows, width = columns;
  shape.in_height = in[2] * in[3], shape.in_width = in[4];
  if (is_point(depth) && (in[2] == 1 || is_point(rows))) {
    // So it is already.
  } else if (facts.channels_last && is_point(rows) && is_point(columns)) {
    height = depth;
    shape.in_height = in[2], shape.in_width = in[3] * in[4];
    shape.out_height = out[2], shape.out_width = out[3] * out[4];
  } else if (facts.channels_last && is_point(depth) && !facts.has_sample_scale) {
    shape.batch *= in[2], shape.in_height = in[3], shape.out_height = out[3];
  } else {
    height.kernel *= depth.kernel, height.stride *= depth.stride, facts.is_2d = false;
  }
  shape.kernel_height = height.kernel, shape.kernel_width = width.kernel;
  shape.stride_height = height.stride, shape.stride_width = width.stride;
  shape.padding_height = height.pad_before, shape.padding_width = width.pad_before;
  facts.dilation_height = height.dilation, facts.dilation_width = width.dilation;
}

// The fast kernels, cuDNN's too, need pixels of whole vectors. Between layers, channels of zeros
// cost no pass. A thin input is read as it is.
void pad_channels(const LayerSite& site, LayerFacts& facts) {
  const bool is_depthwise = facts.is_depthwise();
  if (facts.dtype == DType::kFloat32 || !facts.channels_last ||
      site.outline.graph.nodes.size() == 1 || (facts.groups > 1 && !is_depthwise)) {
    return;
  }
  ConvShape& shape = facts.shape;
  const bool stays_thin = !is_depthwise && site.input.shape[1] <= ThinTiling::kMaxChannels &&
                          (facts.is_2d || facts.unfolded_channels);
  shape.in_channels = stays_thin ? site.input.shape[1] : round_up<int64_t>(shape.in_channels, 8);
  shape.out_channels = round_up<int64_t>(shape.out_channels, 8);
  if (is_depthwise) facts.groups = shape.out_channels;
}

void describe_convolution(LayerSite& site, const Extents& out) {
  const Conv& conv = *site.layer.conv;
  const Layout& weight = site.outline.graph.values[conv.weight].layout;
  LayerFacts& facts = site.facts;
  ConvShape& shape = facts.shape;
  facts.has_convolution = true, facts.groups = conv.groups, facts.is_2d = !conv.is_transposed;
  shape.in_channels = conv.is_transposed ? weight.shape[0] : weight.shape[1] * conv.groups;
  // The fast depthwise kernels, cuDNN's and ours, are worth the copies around them.
  facts.channels_last |= facts.is_depthwise();

  // No kernel pads the far side more than the near one, so a copy of the input has the difference.
  Extents in = site.input.shape, filters = weight.shape;
  for (int axis = 0; axis < kAxes; ++axis) {
    in[2 + axis] += conv.axes[axis].pad_after - conv.axes[axis].pad_before;
  }
  describe_window(conv.axes, in, out, facts);
  // The thin family goes by strides, and a 2D view of a volume has none.
  const bool is_flat = in[2] * filters[2] * conv.axes[0].stride == 1 && !conv.axes[0].pad_before;
  facts.is_2d &= is_flat || facts.groups > 1 || !is_thin(shape);
  if (!conv.is_transposed && site.input.shape[1] == shape.in_channels) {
    facts.unfolded_channels = unfolded_channels(facts);
  }
  pad_channels(site, facts);

  in[1] = filters[!conv.is_transposed] = shape.in_channels;
  filters[conv.is_transposed] = shape.out_channels, filters[1] /= facts.groups;
  site.input = operand_layout(site, site.input, in);
  site.weight = operand_layout(site, weight, filters);
  shape.input = image_strides(site.input), shape.weight = image_strides(site.weight);
}

bool is_concatenated(const Outline& outline, ValueId value) {
  const std::vector<int32_t>& readers = outline.readers[value];
  return std::any_of(readers.begin(), readers.end(), [&](int32_t node) {
    return std::holds_alternative<Concat>(outline.graph.nodes[node]);
  });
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
  facts.channels_last = layer.channels_last, facts.allows_tf32 = outline.target.allows_tf32;
  facts.batch_statistics = layer.batch_statistics, facts.synchronized = layer.ranks > 0;
  facts.needs_grad = output.gradient.has_value();
  facts.input_needs_grad = input.gradient.has_value();
  facts.normalizes = layer.normalizes, facts.is_inner = layer.output != outline.graph.output();
  facts.activation = layer.activation, facts.has_slopes = layer.slopes != kAbsent;
  facts.has_residual = layer.residual != kAbsent;
  facts.residual_after_activation = facts.has_residual && layer.residual_after_activation;
  facts.has_sample_scale = layer.sample_scale != kAbsent;
  if (layer.conv) {
    describe_convolution(site, size);
  } else {  // It takes the channels that its input is padded with.
    facts.shape.out_channels = input.layout.shape[1];
    facts.channels_last |= input.layout.shape != size;
  }
  site.is_concatenated = is_concatenated(outline, layer.output);
  const Draft* const writer = outline.writers[layer.input];
  site.may_have_gaps =
      site.is_concatenated || is_concatenated(outline, layer.input) || (writer && writer->gathers);
  return site;
}

Reader find_reader(const LayerSite& site) {
  const Layer& layer = site.layer;
  const std::vector<int32_t>& readers = site.outline.readers[layer.output];
  if (readers.size() != 1 || !site.facts.needs_grad || !layer.normalizes || !layer.channels_last ||
      layer.residual != kAbsent || layer.sample_scale != kAbsent) {
    return Reader::kOther;
  }
  const Node& node = site.outline.graph.nodes[readers[0]];
  if (const auto* const pool = std::get_if<Pool>(&node))
    return takes_pending(*pool) && clamps(layer.activation) ? Reader::kMaxPool : Reader::kOther;
  const auto* const next = std::get_if<Layer>(&node);
  if (!next || next->input != layer.output) return Reader::kOther;
  const LayerSite reader = describe(site.outline, *next);
  const bool is_served =
      reader.facts.is_2d && suits_depthwise(reader.facts) && depthwise_forms_gradient(reader.facts);
  return is_served && site.output().agrees_with(reader.dense(reader.input.shape))
             ? Reader::kDepthwise
             : Reader::kOther;
}

}  // namespace

bool Offers::wants(Route route, const char* obstacle) {
  if (forced_ && route != *forced_) return false;
  if (obstacle) obstacle_ = obstacle;
  return !obstacle;
}

void Offers::rule_out(const char* obstacle) { obstacle_ = ruled_out_ = obstacle; }

void Offers::offer(Route route, LayerDraft&& draft, double handicap) {
  const std::pair rank(draft.decision.family != family_, draft.cycles() + handicap);
  if (best_ && rank >= rank_) return;
  draft.decision.route = kRouteNames[static_cast<int>(route)];
  if (forced_) draft.decision.reason = "forced";
  offer_expansion(draft);
  best_ = std::move(draft), rank_ = rank;
}

const char* Offers::library_reason() const {
  return ruled_out_ ? ruled_out_ : "cuDNN convolves this shape faster";
}

Drafted Offers::best() && { return best_ ? Drafted(std::move(*best_)) : Drafted(obstacle_); }

Drafted draft_node(const Outline& outline, const Layer& layer) {
  LayerSite site = describe(outline, layer);
  const auto sweep = plan_sweep(site.facts, site.device());
  if (!sweep) return "the tensor has too many channels, or too many values in one";
  site.sweep = *sweep, site.reader = find_reader(site);

  Offers offers(outline.target);
  if (!layer.conv) {
    offers.rule_out("there is no convolution to fuse");
  } else if (!site.facts.is_2d) {
    offers.rule_out(layer.conv->is_transposed ? "the convolution is transposed"
                                              : "the convolution is 3D");
  } else {
    if (site.facts.groups == 1) {
      (is_thin(site.facts.shape) ? offer_thin_routes : offer_dense_routes)(site, offers);
    } else {
      (suits_depthwise(site.facts) ? offer_depthwise_routes : offer_grouped_routes)(site, offers);
    }
    offer_gram_route(site, offers);
  }
  offer_library_route(site, offers);
  return std::move(offers).best();
}

}  // namespace fcb
