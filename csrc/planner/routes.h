// The routes of a layer. Each offers a draft, or declines with a reason, and the cheapest wins.
#pragma once

#include <limits>

#include "planner/cost.h"
#include "planner/layer_draft.h"

namespace fcb {

// A handicap. The library route serves every layer, so such an offer wins only if it is forced.
constexpr double kOnlyIfForced = std::numeric_limits<double>::max();

class Offers {
 public:
  explicit Offers(const Target& target) : forced_(target.forced), family_(target.family) {}

  // Whether to draft the route. Not if there is an `obstacle`, or if another route is forced.
  bool wants(Route route, const char* obstacle);
  // None of a family's routes can serve the layer.
  void rule_out(const char* obstacle);
  // The `handicap`, in cycles, stands for what the steps' estimates do not show.
  void offer(Route route, LayerDraft&& draft, double handicap = 0);

  const char* library_reason() const;
  Drafted best() &&;

 private:
  const std::optional<Route> forced_;
  const std::string& family_;
  std::optional<Draft> best_;
  std::pair<bool, double> rank_;  // Whether it is of another family, and its cycles.
  const char *obstacle_ = "only thin inputs take this route", *ruled_out_ = nullptr;
};

// Each is in the file of its name.
void offer_thin_routes(const LayerSite& site, Offers& offers);
void offer_dense_routes(const LayerSite& site, Offers& offers);
void offer_resident_route(const LayerSite& site, Offers& offers);  // Behind dense_obstacle.
void offer_chained_routes(const LayerSite& site, Offers& offers);  // Likewise.
void offer_depthwise_routes(const LayerSite& site, Offers& offers);
void offer_grouped_routes(const LayerSite& site, Offers& offers);
void offer_gram_route(const LayerSite& site, Offers& offers);
void offer_library_route(const LayerSite& site, Offers& offers);

// planner/depthwise.cpp: a 1x1 layer as its input's Projection. Behind dense_obstacle.
void offer_projected_route(const LayerSite& site, Offers& offers);

// planner/library.cpp: dgrad and wgrad by cuDNN, where they are wanted, or either alone.
void add_library_gradients(LayerDraft& draft, BufferId grad_y);
void add_library_wgrad(LayerDraft& draft, BufferId grad_y);
void add_library_dgrad(LayerDraft& draft, BufferId grad_y);
// planner/dense_gradients.cpp: the same, but each by the dense family where that is faster. The
// second is for a layer that this family convolves.
void add_fastest_gradients(LayerDraft& draft, BufferId grad_y);
void add_dense_gradients(LayerDraft& draft, BufferId grad_y, const Pending* pending);

// planner/dense.cpp: a step that convolves, with all the rest of the layer in its epilogue.
Step dense_eval_step(const LayerDraft& draft, const Choice<DenseConv>& dense,
                     const NormOperands& norm, BufferId mask, BufferId output);
// The same in forward with no mask. It may stack pixels, or on `gram` take the resident kernel.
std::vector<Step> maskless_eval_steps(LayerDraft& draft, Choice<DenseConv> dense,
                                      const NormOperands& norm, BufferId output);
// Adds one of those for the layer's output. It takes a shortcut, or offers to be one.
void add_dense_output(LayerDraft& draft, const Choice<DenseConv>& dense, BufferId mask);
// For a draft whose last step does all of the layer.
void offer_shortcut(LayerDraft& draft, const Patches& patches);

// planner/resident.cpp: a dense layer's step with no mask, if that kernel can serve it.
std::optional<Step> resident_eval_step(const LayerDraft& draft, const NormOperands& norm,
                                       BufferId output);

// planner/depthwise.cpp: whatever its route, a layer may offer to be its reader's expansion.
void offer_expansion(LayerDraft& draft);
// Whether backward's kernel can form the gradient of y. It reads no SavedActivation and no slopes.
bool depthwise_forms_gradient(const LayerFacts& facts);

constexpr const char* kFoldsReason = "the statistics are known, so one kernel does it all";
constexpr const char* kUnknownStatistics = "batch statistics are not known before the convolution";
constexpr const char* kAddsNoResidual = "these kernels add no residual in their epilogue";

// What keeps every family from doing all of a layer in its convolution's epilogue.
inline const char* epilogue_obstacle(const LayerFacts& facts) {
  return facts.has_slopes ? "only the passes take a slope for each channel" : nullptr;
}

// The same for the families that do not convolve again in backward.
inline const char* folding_obstacle(const LayerFacts& facts) {
  if (facts.batch_statistics) return kUnknownStatistics;
  if (facts.needs_y() || facts.saved_by_passes() != SavedActivation::kNone)
    return "backward needs y";
  return epilogue_obstacle(facts);
}

inline const char* dense_folding_obstacle(const LayerFacts& facts) {
  if (const char* const obstacle = folding_obstacle(facts)) return obstacle;
  return facts.has_sample_scale ? "the dense kernels take no scale for each sample" : nullptr;
}

inline const char* stored_reason(const LayerFacts& facts) {
  return facts.batch_statistics ? "our convolution gathers the statistics as it writes y"
                                : "our convolution, then one pass";
}

// For a route whose last step is `apply`.
inline void save_for_passes(LayerDraft& draft) {
  const Sweep& sweep = draft.site.sweep;
  const SavedActivation kind = draft.site.facts.saved_by_passes();
  if (kind == SavedActivation::kNone) return;
  draft.save_activation(kind, int64_t{sweep.steps} * sweep.blocks() * Sweep::kThreads);
}

// The forward of the stored route, on the thin, dense or grouped family. It returns y.
template <auto kLaunchStore, class Planned>
BufferId add_stored_forward(LayerDraft& draft, const Choice<Planned>& choice, BufferId weight,
                            int32_t partials, Tiles tiles) {
  save_for_passes(draft);
  const BufferId y = draft.room_for_y(), moments = draft.room_for_moments(partials);
  const ConvOperands<Planned> conv{choice.conv, draft.input, weight, y};
  draft.add(kForward, {"store",
                       choice.cycles,
                       {conv.input, conv.weight},
                       {y, moments},
                       [=](const Frame& frame) {
                         kLaunchStore(frame.stream, conv.at(frame), frame.at<Moments>(moments));
                       },
                       std::move(tiles),
                       conv.gapped(),
                       conv.kDirection});
  draft.find_statistics(moments, partials);
  draft.apply(y);
  return y;
}

}  // namespace fcb
