// The planner: (problem, device facts) -> route, tiles, workspace, reason. It needs no GPU.
#pragma once

#include <optional>
#include <string>

#include "depthwise.h"
#include "gram.h"
#include "pointwise.h"
#include "problem.h"

namespace fcb {

enum class Route : int32_t { kFolded, kRecomputed, kGram, kStored, kLibrary, kReference };

// Which of our main loops convolves.
enum class Family : int32_t { kNone, kThin, kDense, kDepthwise };

struct Plan {
  Problem problem;
  DeviceFacts device;
  Route route = Route::kReference;
  Family family = Family::kNone;
  std::string reason;

  Sweep sweep{};
  ThinConv writing{};          // The thin convolution that writes y or the output,
  ThinConv measuring{};        // the one that only gathers statistics,
  ThinConv differentiating{};  // and backward's.
  DenseConv dense{};
  Gram gram{};
  PointwiseGradients pointwise{};
  DepthwiseConv depthwise{};
  int32_t padded_group_channels = 0;  // Unless 0, cuDNN gets its groups padded to so many.

  // Backward gives the convolution's gradients. Otherwise it gives grad_y, and cuDNN goes on.
  bool fuses_gradients = false;
  bool needs_grad_y = true;  // On the Gram route, as room for the gradient behind the activation.

  int32_t partials = 0;  // Moments per channel that forward merges.
  Trace trace = Trace::kNone;
  int64_t mask_bytes = 0;
  int64_t statistics_bytes = 0;    // Each channel's Statistics, and what else backward is left.
  int64_t total_count_offset = 0;  // There: a channel's values in all processes, as a float.

  // Both workspaces start with the partial results of each channel. These offsets follow.
  int64_t statistics_offset = 0;  // Forward's, where no backward follows.
  int64_t gradients_offset = 0;   // ConvGradients::workspace.
  int64_t forward_workspace_bytes = 0;
  int64_t backward_workspace_bytes = 0;
};

// A forced route that cannot serve the problem gives Route::kReference, with the reason.
Plan make_plan(const Problem& problem, const DeviceFacts& device, std::optional<Route> forced);

// Fills in the partials, offsets and sizes of a plan that has all the rest.
void lay_out_memory(Plan& plan);

// Empty if the tensor is too large for the passes' 32-bit step counters.
std::optional<Sweep> plan_sweep(const Problem& problem, const DeviceFacts& device);

using ThinChoice = Choice<ThinConv>;

// Why the thin-input kernels cannot serve the convolution, or null if they may.
const char* thin_obstacle(const Problem& problem);

// Empty if no tiling fits in shared memory.
std::optional<ThinChoice> plan_thin(const Problem& problem, const DeviceFacts& device, bool writes);

// Points a planned convolution at tensors of the same sizes and other strides.
void set_strides(ThinConv& conv, const Strides& input, const Strides& weight);

}  // namespace fcb
