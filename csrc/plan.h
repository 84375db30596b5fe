// The planner: (problem, device facts) -> route, tiles, workspace, reason. It needs no GPU.
#pragma once

#include <optional>
#include <string>

#include "params.h"

namespace fcb {

enum class Route : int32_t { kFolded, kRecomputed, kStored, kLibrary, kReference };

struct DeviceFacts {
  int32_t index = 0;
  int32_t multiprocessors = 0;
  int32_t shared_bytes = 0;  // The most that one block may have.
  bool wgmma = false;        // The GPU is a Hopper and the build has sm_90a code.
  bool dependent_launch = false;
};

// A call whose arguments Python has checked. With no convolution, `shape` has the output alone.
struct Problem {
  DType dtype = DType::kFloat32;
  bool has_convolution = false;
  ConvShape shape{};
  int64_t groups = 1;
  bool dilated = false;
  bool uneven_padding = false;
  bool channels_last = false;

  bool batch_statistics = false;
  bool needs_grad = false;
  Activation activation = Activation::kNone;
  bool has_residual = false;
  bool residual_after_activation = false;

  // The types and strides of the small tensors; addresses come with each call.
  Vector bias, bn_weight, bn_bias, running_mean, running_var, sample_scale;

  int64_t values_per_channel() const { return shape.batch * shape.out_pixels(); }
};

struct Plan {
  Problem problem;
  DeviceFacts device;
  Route route = Route::kReference;
  std::string reason;

  Sweep sweep{};
  ThinConv writing{};    // The convolution that writes y or the output,
  ThinConv measuring{};  // and the one that only gathers statistics.

  int32_t partials = 0;  // Moments per channel that forward merges.
  Trace trace = Trace::kNone;
  int64_t mask_bytes = 0;
  int64_t forward_workspace_bytes = 0;
  int64_t backward_workspace_bytes = 0;
};

// A forced route that cannot serve the problem gives Route::kReference, with the reason.
Plan make_plan(const Problem& problem, const DeviceFacts& device, std::optional<Route> forced);

// Empty if the tensor is too large for the passes' 32-bit step counters.
std::optional<Sweep> plan_sweep(const Problem& problem, const DeviceFacts& device);

struct ThinChoice {
  ThinConv conv;
  double cycles;  // Estimated, on one multiprocessor.
};

// Why the thin-input kernels cannot serve the convolution, or null if they may.
const char* thin_obstacle(const Problem& problem);

// Empty if no tiling fits in shared memory.
std::optional<ThinChoice> plan_thin(const Problem& problem, const DeviceFacts& device, bool writes);

// Points a planned convolution at tensors of the same sizes and other strides.
void set_strides(ThinConv& conv, const Strides& input, const Strides& weight);

// Device memory's bandwidth, as the planner's estimates take it.
constexpr double kBytesPerSmCycle = 14;

}  // namespace fcb
