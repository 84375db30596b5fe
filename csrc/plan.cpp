// Chooses the route: the one whose kernels take the fewest cycles, backward's included.
#include "plan.h"

#include <algorithm>
#include <limits>

#include "plan_library.h"
#include "thin_backward.h"

namespace fcb {
namespace {

constexpr double kLastResort = std::numeric_limits<double>::max();

// Collects the routes that can serve the problem, and why others cannot.
class Contest {
 public:
  Contest(std::optional<Route> forced, const char* no_such_route)
      : forced_(forced), obstacle_(no_such_route) {}

  // `family` convolves on the route, unless `obstacle` says why it cannot.
  void enter(Route route, Family family, const char* obstacle, double cycles, const char* reason) {
    if (forced_ && route != *forced_) return;
    if (obstacle) {
      obstacle_ = obstacle;
    } else if (cycles < cycles_) {
      route_ = route, family_ = family, cycles_ = cycles, reason_ = reason;
    }
  }

  // None of a family's routes can serve the problem.
  void rule_out(const char* obstacle) {
    if (forced_ != Route::kGram) obstacle_ = obstacle;
    ruled_out_ = obstacle;
  }

  void decide(Plan& plan, double library_cycles) {
    enter(Route::kLibrary, Family::kNone, nullptr, library_cycles,
          ruled_out_ ? ruled_out_ : "cuDNN convolves this shape faster");
    plan.route = route_, plan.family = family_;
    plan.reason = !reason_ ? obstacle_ : forced_ ? "forced" : reason_;
  }

 private:
  const std::optional<Route> forced_;
  Route route_ = Route::kReference;
  Family family_ = Family::kNone;
  double cycles_ = std::numeric_limits<double>::infinity();
  const char *reason_ = nullptr, *obstacle_, *ruled_out_ = nullptr;
};

// What the parts that several routes share take, in cycles.
struct Costs {
  double moments, apply;
  double sums = 0, gradient = 0, library_gradients = 0;  // Zero unless backward follows.

  Costs(const Problem& problem, const DeviceFacts& device) {
    constexpr double kStartCycles = 1700;
    // A pass finds the end of the tensor in the L2 cache.
    constexpr double kCachedBytes = 4.6e6, kCachedCost = 0.34;
    const double cached = std::min(problem.output_bytes(), kCachedBytes);
    const double pass = memory_cycles(problem.output_bytes() - (1 - kCachedCost) * cached, device);
    moments = problem.batch_statistics ? pass + kStartCycles : 0;
    apply = (2 + problem.has_residual) * pass + kStartCycles;
    if (!problem.needs_grad) return;
    sums = 2 * pass + 2 * kStartCycles;
    const bool masks_residual = problem.has_residual && !problem.residual_after_activation &&
                                problem.activation != Activation::kNone;
    gradient = (3 + masks_residual) * pass + kStartCycles;
    library_gradients = library_backward_cycles(problem, device);
  }

  double backward() const { return sums + gradient + library_gradients; }
};

constexpr const char* kStoresReason = "our convolution gathers the statistics as it writes y";
constexpr const char* kFoldsReason = "the statistics are known, so one kernel does it all";

const char* stored_reason(const Problem& problem) {
  return problem.batch_statistics ? kStoresReason : "our convolution, then one pass";
}

const char* folding_obstacle(const Problem& problem, Family family) {
  if (problem.batch_statistics) return "batch statistics are not known before the convolution";
  if (family != Family::kThin && problem.needs_grad) return "backward needs y";
  if (family == Family::kDense) {
    return problem.has_sample_scale ? "the dense kernels take no scale for each sample" : nullptr;
  }
  return problem.has_residual ? "these kernels add no residual in their epilogue" : nullptr;
}

const char* recomputing_obstacle(const Problem& problem) {
  if (problem.has_residual) return "these kernels add no residual in their epilogue";
  return problem.batch_statistics ? nullptr : "running statistics need no pass to gather them";
}

void enter_thin(Plan& plan, const Costs& costs, Contest& contest) {
  const Problem& problem = plan.problem;
  if (const char* obstacle = thin_obstacle(problem)) return contest.rule_out(obstacle);
  const auto writing = plan_thin(problem, plan.device, true);
  const auto measuring = plan_thin(problem, plan.device, false);
  if (!writing || !measuring) return contest.rule_out("the filter does not fit in shared memory");
  plan.writing = writing->conv, plan.measuring = measuring->conv;

  // With no y, backward convolves again: to write it, or inside each of two passes.
  double backward = problem.needs_grad ? writing->cycles + costs.backward() : 0;
  if (problem.needs_grad && !problem.input_needs_grad) {
    if (const auto differentiating = plan_thin_backward(problem, plan.device)) {
      plan.differentiating = *differentiating, plan.fuses_gradients = true;
      backward = 3 * writing->cycles;
    }
  }
  // Without backward, a small problem is better off with one allocation less.
  const double allocation = problem.needs_grad ? 0 : 16000;
  contest.enter(Route::kFolded, Family::kThin, folding_obstacle(problem, Family::kThin),
                writing->cycles + backward, kFoldsReason);
  contest.enter(Route::kRecomputed, Family::kThin, recomputing_obstacle(problem),
                measuring->cycles + writing->cycles + backward - allocation,
                "thin input: a second convolution costs less than storing the first");
  contest.enter(Route::kStored, Family::kThin, nullptr,
                writing->cycles + costs.apply + costs.backward(), stored_reason(problem));
}

Choice<DenseConv> plan_dense_forward(const Plan& plan, Route route) {
  const Problem& problem = plan.problem;
  // The Gram route's backward runs it again for a smooth activation's derivative.
  const bool derives = route == Route::kGram && problem.needs_grad &&
                       problem.activation != Activation::kNone && !gram_masks(problem.activation);
  const DenseEpilogue epilogue = route == Route::kStored           ? DenseEpilogue::kMeasuring
                                 : problem.has_residual || derives ? DenseEpilogue::kWithAddend
                                                                   : DenseEpilogue::kPlain;
  auto choice = plan_dense(describe_dense(problem), epilogue, plan.device);
  if (derives) choice.cycles *= 2.2;
  return choice;
}

void enter_dense(Plan& plan, const Costs& costs, Contest& contest) {
  const Problem& problem = plan.problem;
  if (const char* obstacle = dense_obstacle(problem, plan.device))
    return contest.rule_out(obstacle);
  contest.enter(Route::kFolded, Family::kDense, folding_obstacle(problem, Family::kDense),
                plan_dense_forward(plan, Route::kFolded).cycles, kFoldsReason);
  double backward = costs.backward();
  const auto pointwise = problem.needs_grad ? plan_pointwise(problem, plan.device) : std::nullopt;
  if (pointwise && pointwise->cycles < costs.library_gradients) {
    // Whatever the two estimates say, our gradients never measure much faster than cuDNN's.
    constexpr double kMostSavedCycles = 6500;
    plan.pointwise = pointwise->conv, plan.fuses_gradients = true;
    backward -= std::min(costs.library_gradients - pointwise->cycles, kMostSavedCycles);
  }
  contest.enter(Route::kStored, Family::kDense, nullptr,
                plan_dense_forward(plan, Route::kStored).cycles + costs.apply + backward,
                stored_reason(problem));
}

void enter_gram(Plan& plan, Contest& contest) {
  const char* obstacle = dense_obstacle(plan.problem, plan.device);
  if (!obstacle) obstacle = gram_obstacle(plan.problem);
  double cycles = 0;
  if (!obstacle) {
    const auto gram = plan_gram(plan.problem, plan.device);
    plan.gram = gram.conv;
    cycles = gram.cycles + plan_dense_forward(plan, Route::kGram).cycles;
    // With so few pixels, W S would take more memory until backward than y.
    if (plan.problem.values_per_channel() < 4 * plan.problem.shape.in_channels)
      cycles = kLastResort;
  }
  contest.enter(Route::kGram, Family::kDense, obstacle, cycles,
                "1x1: the statistics of y follow from those of the input, so y is never written");
}

// A residual inside the activation leaves a trace, which the fused backward does not read.
bool depthwise_fuses_gradients(const Problem& problem) {
  return !problem.has_residual || problem.residual_after_activation ||
         problem.activation == Activation::kNone;
}

void enter_depthwise(Plan& plan, const Costs& costs, Contest& contest) {
  const Problem& problem = plan.problem;
  if (const char* obstacle = depthwise_obstacle(problem)) return contest.rule_out(obstacle);
  plan.depthwise = plan_depthwise(problem, plan.device);
  const int64_t size = problem.shape.kernel_width;
  plan.depthwise.shape.weight = {size * size, 1, size, 1};
  const double forward =
      5000 + 1.2 * memory_cycles(problem.input_bytes() + problem.output_bytes(), plan.device);
  const bool fuses = problem.needs_grad && depthwise_fuses_gradients(problem);
  contest.enter(Route::kFolded, Family::kDepthwise, folding_obstacle(problem, Family::kDepthwise),
                forward, kFoldsReason);
  contest.enter(Route::kStored, Family::kDepthwise, nullptr,
                forward + costs.apply + (fuses ? costs.sums + 2 * forward : costs.backward()),
                stored_reason(problem));
}

void choose_route(Plan& plan, std::optional<Route> forced) {
  const Problem& problem = plan.problem;
  Contest contest(forced, "only thin inputs are convolved twice");
  if (!problem.has_convolution) {
    contest.enter(Route::kGram, Family::kNone, "there is no convolution to fuse", 0, nullptr);
    contest.rule_out("there is no convolution to fuse");
    return contest.decide(plan, 0);
  }
  const Costs costs(problem, plan.device);
  double least_lead = 1;  // That the library needs over our routes.
  if (problem.groups > 1) {
    enter_depthwise(plan, costs, contest);
  } else if (problem.shape.in_channels <= ThinTiling::kMaxChannels) {
    enter_thin(plan, costs, contest);
  } else {
    enter_dense(plan, costs, contest);
    // With backward, the estimates are too rough to settle a near tie. Ours cost the host less.
    if (problem.needs_grad) least_lead = 1.03;
  }
  enter_gram(plan, contest);
  const double library =
      library_forward_cycles(problem, plan.device) + costs.moments + costs.apply + costs.backward();
  contest.decide(plan, least_lead * library);
}

// A residual that went into the activation may be overwritten before backward, so it is not kept.
Trace choose_trace(const Problem& problem, Route route) {
  if (!problem.needs_grad || problem.activation == Activation::kNone) return Trace::kNone;
  if (route == Route::kGram && gram_masks(problem.activation)) return Trace::kMask;
  if (!problem.has_residual || problem.residual_after_activation) return Trace::kNone;
  const bool masks = route != Route::kGram && problem.activation <= Activation::kLeakyRelu;
  return masks ? Trace::kMask : Trace::kPreActivation;
}

void choose_backward(Plan& plan) {
  const Problem& problem = plan.problem;
  plan.trace = choose_trace(problem, plan.route);
  const bool gram = plan.route == Route::kGram;
  const bool stores_dense = plan.route == Route::kStored && plan.family == Family::kDense;
  const bool recomputes = plan.route != Route::kStored && plan.family == Family::kThin;
  // Those two settled it when they entered the contest.
  if (!stores_dense && !recomputes) {
    plan.fuses_gradients =
        gram || (plan.family == Family::kDepthwise && depthwise_fuses_gradients(problem));
  }
  plan.needs_grad_y =
      !plan.fuses_gradients || stores_dense || (gram && problem.activation != Activation::kNone);
}

}  // namespace

Plan make_plan(const Problem& problem, const DeviceFacts& device, std::optional<Route> forced) {
  Plan plan;
  plan.problem = problem;
  plan.device = device;
  const auto sweep = plan_sweep(problem, device);
  if (!sweep) {
    plan.reason = "the tensor has too many channels, or too many values in one";
    return plan;
  }
  plan.sweep = *sweep;
  choose_route(plan, forced);
  if (plan.route == Route::kReference) return plan;
  if (plan.route == Route::kLibrary) plan.padded_group_channels = padded_group_channels(problem);
  if (plan.family == Family::kDense) plan.dense = plan_dense_forward(plan, plan.route).conv;
  choose_backward(plan);
  lay_out_memory(plan);
  return plan;
}

}  // namespace fcb
