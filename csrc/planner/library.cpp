// The library route, on which cuDNN convolves, and cuDNN's gradients for the other routes.
#include "conv/depthwise/tiling.h"
#include "conv/thin/params.h"
#include "ops/unfold.h"
#include "planner/library_costs.h"
#include "planner/routes.h"

namespace fcb {
namespace {

// Adds cuDNN's steps for a layer, with its groups padded to `width_` channels unless that is 0.
class Library {
 public:
  explicit Library(LayerDraft& draft)
      : draft_(draft),
        site_(draft.site),
        groups_(site_.facts.groups),
        width_(padded_group_channels(site_.facts)) {}

  void add_fprop(BufferId y) {
    if (add_direct(kForward, draft_.input, y)) return;
    if (site_.facts.unfolded_channels) {
      const BufferId weight = draft_.tensor("padded", unfolded(site_.weight, 1));
      draft_.copy(kForward, filter_rows(draft_.weight), filter_rows(weight));
      return add(ConvPass::kFprop, library_fprop_cycles(site_.facts, site_.device()),
                 unfold(kForward), weight, y);
    }
    const BufferId input = widen(kForward, draft_.input),
                   weight = widen_weight(kForward, draft_.weight);
    const BufferId wide_y = width_ ? draft_.tensor("padded", wide_image(site_.output())) : y;
    add(ConvPass::kFprop, library_fprop_cycles(site_.facts, site_.device()), input, weight, wide_y);
    if (width_) draft_.copy(kForward, image_groups(wide_y), image_groups(y));
  }

  void add_gradients(BufferId grad_y, bool with_wgrad, bool with_dgrad) {
    const Layout input = site_.dense(site_.input.shape), weight = site_.dense(site_.weight.shape);
    const BufferId grad_weight =
        with_wgrad ? draft_.gradient(site_.layer.conv->weight, weight) : kAbsent;
    const BufferId grad_input = with_dgrad ? draft_.input_gradient() : kAbsent;
    grad_y = widen(kBackward, grad_y);
    // Dgrad comes last, so that the next layer finds its result in the L2 cache.
    if (grad_weight != kAbsent && site_.facts.unfolded_channels) {
      const BufferId wide = draft_.tensor("padded", unfolded(site_.weight, 1));
      add(ConvPass::kWgrad, library_wgrad_cycles(site_.facts, site_.device()), unfold(kBackward),
          wide, grad_y);
      draft_.copy(kBackward, filter_rows(wide), filter_rows(grad_weight));
    } else if (grad_weight != kAbsent) {
      const BufferId read = widen(kBackward, draft_.align(kBackward, draft_.input, input));
      const BufferId wide = width_ ? draft_.tensor("padded", wide_weight()) : grad_weight;
      add(ConvPass::kWgrad, library_wgrad_cycles(site_.facts, site_.device()), read, wide, grad_y);
      if (width_) draft_.copy(kBackward, weight_groups(wide), weight_groups(grad_weight));
    }
    if (grad_input != kAbsent && !add_direct(kBackward, grad_y, grad_input)) {
      const BufferId read = widen_weight(kBackward, draft_.align(kBackward, draft_.weight, weight));
      const BufferId wide = width_ ? draft_.tensor("padded", wide_image(input)) : grad_input;
      add(ConvPass::kDgrad, library_dgrad_cycles(site_.facts, site_.device()), wide, read, grad_y);
      if (width_) draft_.copy(kBackward, image_groups(wide), image_groups(grad_input));
    }
  }

 private:
  // Our own fprop or dgrad, if this is a convolution that cuDNN is slow at.
  bool add_direct(PassId pass, BufferId from, BufferId to) {
    const auto direct = plan_direct_depthwise(site_.facts, pass == kBackward, site_.device());
    if (!direct) return false;
    const Extents& shape = site_.weight.shape;
    const int64_t row = shape[4] * shape[0];
    const Layout by_tap{DType::kFloat32, shape, {1, 1, shape[3] * row, row, shape[0]}};
    const BufferId weight = draft_.align(pass, draft_.weight, by_tap);
    draft_.add(pass, {pass == kForward ? "direct_fprop" : "direct_dgrad",
                      direct->cycles,
                      {from, weight},
                      {to},
                      [=, conv = direct->conv](const Frame& frame) {
                        launch_direct_depthwise(frame.stream, conv, frame.at<float>(from),
                                                frame.at<float>(weight), frame.at<float>(to));
                      }});
    return true;
  }

  // A transposed convolution is the dgrad of the plain one from its output to its input.
  void add(ConvPass pass, double cycles, BufferId input, BufferId weight, BufferId output) {
    const PassId when = pass == ConvPass::kFprop ? kForward : kBackward;
    if (site_.layer.conv->is_transposed) {
      std::swap(input, output);
      if (pass != ConvPass::kWgrad) pass = when == kForward ? ConvPass::kDgrad : ConvPass::kFprop;
    }
    Axes axes = site_.layer.conv->axes;
    if (site_.facts.unfolded_channels) axes.back() = {};
    const auto dense = [&](BufferId id) { return site_.dense(draft_.layout(id).shape); };
    const CudnnConv conv{
        pass, site_.facts.channels_last, dense(input), dense(weight), dense(output), axes};
    const BufferId workspace = draft_.bytes("workspace", 0);  // The engine will say how much.
    const LibraryConv action{conv, input, weight, output, workspace};
    if (pass == ConvPass::kFprop) {
      draft_.add(when, {"fprop", cycles, {input, weight}, {output, workspace}, action});
    } else if (pass == ConvPass::kDgrad) {
      draft_.add(when, {"dgrad", cycles, {output, weight}, {input, workspace}, action});
    } else {
      draft_.add(when, {"wgrad", cycles, {output, input}, {weight, workspace}, action});
    }
  }

  Layout unfolded(const Layout& layout, int64_t width) const {
    Extents shape = layout.shape;
    shape[1] = site_.facts.unfolded_channels, shape[4] = width;
    return site_.dense(shape);
  }

  View filter_rows(BufferId id) const {
    const auto& [dtype, shape, strides] = draft_.layout(id);
    return {id, Layout::dense(dtype, {1, 1, 1, shape[0] * shape[2] * shape[3], shape[4] * shape[1]},
                              false)};
  }

  // Each pass makes its own, since it is several times the input's size.
  BufferId unfold(PassId pass) {
    const Layout from = site_.dense(site_.input.shape),
                 to = unfolded(from, site_.output().shape[4]);
    const BufferId input = draft_.input, output = draft_.tensor("unfolded", to);
    const auto narrow = [](int64_t size) { return static_cast<int32_t>(size); };
    const Unfolding unfolding{to.dtype,
                              site_.layer.conv->axes.back(),
                              to.shape[0] * to.shape[2] * to.shape[3],
                              narrow(from.shape[4]),
                              narrow(to.shape[4]),
                              narrow(from.shape[1]),
                              narrow(to.shape[1])};
    draft_.add(pass,
               {"unfold",
                kSmallKernelCycles + 1.2 * memory_cycles(from.bytes() + to.bytes(), site_.device()),
                {input},
                {output},
                [=](const Frame& frame) {
                  launch_unfold(frame.stream, unfolding, frame.at(input), frame.at(output));
                }});
    return output;
  }

  Layout wide_image(const Layout& image) const {
    Extents shape = image.shape;
    shape[1] = groups_ * width_;
    return site_.dense(shape);
  }

  Layout wide_weight() const {
    Extents shape = site_.weight.shape;
    shape[0] = groups_ * width_, shape[1] = width_;
    return site_.dense(shape);
  }

  // Tensors with padded groups are channels_last. These views give a group's channels a dimension.
  View image_groups(BufferId id) const {
    const Layout& image = draft_.layout(id);
    const int64_t channels = image.shape[1] / groups_;
    return {id,
            Layout::dense(image.dtype, {1, 1, 1, image.elements() / channels, channels}, false)};
  }

  View weight_groups(BufferId id) const {
    const auto& [dtype, shape, strides] = draft_.layout(id);
    const int64_t taps = shape[2] * shape[3] * shape[4];
    return {id, Layout::dense(dtype, {1, groups_, shape[0] / groups_, taps, shape[1]}, false)};
  }

  BufferId widen(PassId pass, BufferId image) {
    if (!width_) return image;
    const BufferId wide = draft_.tensor("padded", wide_image(draft_.layout(image)));
    draft_.copy(pass, image_groups(image), image_groups(wide));
    return wide;
  }

  BufferId widen_weight(PassId pass, BufferId weight) {
    if (!width_) return weight;
    const BufferId wide = draft_.tensor("padded", wide_weight());
    draft_.copy(pass, weight_groups(weight), weight_groups(wide));
    return wide;
  }

  LayerDraft& draft_;
  const LayerSite& site_;
  const int64_t groups_, width_;
};

// Against the dense family.
double handicap_of(const LayerDraft& draft) {
  const LayerFacts& facts = draft.site.facts;
  if (is_thin(facts.shape) || facts.groups != 1) return 0;
  // Our launches cost the host less. Beyond a plain matrix product, the estimates are also too
  // rough to settle a near tie.
  if (facts.needs_grad)
    return facts.shape.taps() == 1 ? kSmallKernelCycles / 2 : 0.03 * draft.cycles();
  // On small tensors, nothing hides the pass's launch or the wait behind cuDNN.
  const double hidden = memory_cycles(facts.input_bytes() + facts.output_bytes(), draft.device());
  return std::max(2 * kSmallKernelCycles - hidden, 0.0);
}

}  // namespace

void add_library_gradients(LayerDraft& draft, BufferId grad_y) {
  if (grad_y != kAbsent) Library(draft).add_gradients(grad_y, true, true);
}

void add_library_wgrad(LayerDraft& draft, BufferId grad_y) {
  Library(draft).add_gradients(grad_y, true, false);
}

void add_library_dgrad(LayerDraft& draft, BufferId grad_y) {
  Library(draft).add_gradients(grad_y, false, true);
}

void offer_library_route(const LayerSite& site, Offers& offers) {
  if (!offers.wants(Route::kLibrary, nullptr)) return;
  const LayerFacts& facts = site.facts;
  LayerDraft draft(site, "none", offers.library_reason());
  save_for_passes(draft);
  const BufferId y = facts.has_convolution ? draft.room_for_y() : draft.input;
  if (facts.has_convolution) Library(draft).add_fprop(y);
  draft.gather_statistics(y);
  draft.apply(y);
  if (draft.needs_grad()) {
    const BufferId grad_y = draft.gradient_of_y(y);
    if (facts.has_convolution) {
      (site.outline.target.forced ? add_library_gradients : add_fastest_gradients)(draft, grad_y);
    } else if (grad_y != kAbsent) {
      draft.gradients.emplace_back(site.layer.input, grad_y);
    }
  }
  offers.offer(Route::kLibrary, std::move(draft), handicap_of(draft));
}

}  // namespace fcb
