// Chooses the route.
#include "plan.h"

#include <algorithm>

namespace fcb {
namespace {

struct Verdict {
  Route route;
  std::string reason;
};

// Cycles that reading or writing y once takes.
double pass_cycles(const Problem& problem, const DeviceFacts& device) {
  const double elements = 1.0 * problem.values_per_channel() * problem.shape.out_channels;
  return elements * element_bytes(problem.dtype) / (kBytesPerSmCycle * device.multiprocessors);
}

// Cycles that cuDNN's convolution of a thin input takes.
double library_convolution_cycles(const Problem& problem, const DeviceFacts& device) {
  const ConvShape& shape = problem.shape;
  const double input_bytes = 1.0 * shape.batch * shape.in_channels * shape.in_height *
                             shape.in_width * element_bytes(problem.dtype);
  const double memory =
      pass_cycles(problem, device) + input_bytes / (kBytesPerSmCycle * device.multiprocessors);
  // It pads a pixel's channels to a vector, and reaches about a quarter of the tensor cores' rate.
  const int64_t padded_channels =
      round_up<int64_t>(shape.in_channels, kVectorBytes / element_bytes(problem.dtype));
  const double products = 1.0 * problem.values_per_channel() *
                          round_up<int64_t>(shape.out_channels, 32) * padded_channels *
                          shape.kernel_height * shape.kernel_width;
  const double products_per_cycle = problem.dtype == DType::kFloat32 ? 256 : 512;
  // In NCHW it also transposes the input and the output.
  return std::max(memory, products / (products_per_cycle * device.multiprocessors)) +
         (problem.channels_last ? 0 : memory);
}

// Why `route`, one of the thin-input routes, cannot serve a problem that the kernels can.
const char* route_obstacle(const Problem& problem, Route route) {
  if (route == Route::kStored) return nullptr;
  if (problem.has_residual) return "the thin-input kernels add no residual in their epilogue";
  if (route == Route::kFolded && problem.batch_statistics) {
    return "batch statistics are not known before the convolution";
  }
  if (route == Route::kRecomputed && !problem.batch_statistics) {
    return "running statistics need no pass to gather them";
  }
  return nullptr;
}

Verdict choose(const Problem& problem, const DeviceFacts& device, const ThinChoice& writing,
               const ThinChoice& measuring) {
  // What a call to cuDNN and one more kernel cost on a small problem, the host included.
  constexpr double kLaunchCycles = 20000;
  const double pass = pass_cycles(problem, device);

  Verdict verdict{Route::kStored, "thin input: the convolution gathers statistics as it writes"};
  double cycles = writing.cycles + 2 * pass;
  if (!route_obstacle(problem, Route::kFolded)) {
    verdict = {Route::kFolded, "thin input, known statistics: one kernel does it all"};
    cycles = writing.cycles;
  } else if (!problem.batch_statistics) {
    verdict.reason = "thin input with a residual: our convolution, then one pass";
  } else if (!route_obstacle(problem, Route::kRecomputed)) {
    // Backward convolves a third time to get y back.
    const double recomputed = measuring.cycles + (problem.needs_grad ? 2 : 1) * writing.cycles;
    if (recomputed <= cycles + (problem.needs_grad ? 0 : kLaunchCycles)) {
      verdict = {Route::kRecomputed,
                 "thin input: a second convolution costs less than storing the first"};
      cycles = std::min(cycles, recomputed);
    }
  }

  const double library = library_convolution_cycles(problem, device) +
                         (problem.batch_statistics ? 3 : 2) * pass + kLaunchCycles;
  if (library < cycles) return {Route::kLibrary, "cuDNN convolves this shape faster"};
  return verdict;
}

// Fills the plan's convolutions, where it has any.
Verdict plan_route(Plan& plan, std::optional<Route> forced) {
  const Problem& problem = plan.problem;
  if (forced == Route::kLibrary) return {Route::kLibrary, "forced"};
  const Route otherwise = forced ? Route::kReference : Route::kLibrary;
  if (const char* obstacle = thin_obstacle(problem)) return {otherwise, obstacle};

  const auto writing = plan_thin(problem, plan.device, true);
  const auto measuring = plan_thin(problem, plan.device, false);
  if (!writing || !measuring) return {otherwise, "the filter does not fit in shared memory"};
  plan.writing = writing->conv;
  plan.measuring = measuring->conv;

  if (!forced) return choose(problem, plan.device, *writing, *measuring);
  if (const char* obstacle = route_obstacle(problem, *forced)) return {otherwise, obstacle};
  return {*forced, "forced"};
}

// A residual that went into the activation may be overwritten before backward, so it is not kept.
Trace choose_trace(const Problem& problem) {
  if (!problem.needs_grad || !problem.has_residual || problem.residual_after_activation) {
    return Trace::kNone;
  }
  switch (problem.activation) {
    case Activation::kNone:
      return Trace::kNone;
    case Activation::kRelu:
    case Activation::kRelu6:
    case Activation::kLeakyRelu:
      return Trace::kMask;
    default:
      return Trace::kPreActivation;
  }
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
  const Verdict verdict = plan_route(plan, forced);
  plan.route = verdict.route;
  plan.reason = verdict.reason;

  plan.trace = choose_trace(problem);
  if (plan.trace == Trace::kMask) {
    plan.mask_bytes = int64_t{sweep->steps} * sweep->blocks() * Sweep::kThreads;
  }
  const int64_t channels = problem.shape.out_channels;
  if (problem.batch_statistics) {
    plan.partials = plan.route == Route::kRecomputed ? plan.measuring.tiling.partials()
                    : plan.route == Route::kStored   ? plan.writing.tiling.partials()
                                                     : sweep->partials();
    plan.forward_workspace_bytes =
        channels * (plan.partials * sizeof(Moments) + sizeof(Statistics));
  }
  plan.backward_workspace_bytes = channels * (sweep->partials() + 1) * 2 * sizeof(float);
  return plan;
}

}  // namespace fcb
