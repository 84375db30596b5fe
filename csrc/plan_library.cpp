#include "plan_library.h"

#include <algorithm>

namespace fcb {
namespace {

bool is_thin(const Problem& problem) {
  return problem.shape.in_channels <= ThinTiling::kMaxChannels;
}

// One of the convolution's three products.
double product_cycles(const Problem& problem, const DeviceFacts& device) {
  const ConvShape& shape = problem.shape;
  const int64_t taps = shape.kernel_height * shape.kernel_width;
  const double seen = std::min(1.0, 1.0 * taps / (shape.stride_height * shape.stride_width));
  const double memory =
      memory_cycles(problem.output_bytes() + seen * problem.input_bytes(), device);
  if (problem.groups > 1) return 2 * memory;

  // It has no fast kernels for thin inputs, least of all where it must pad a pixel to a vector.
  const int lanes = kVectorBytes / element_bytes(problem.dtype);
  const bool pads = lanes == 8 && shape.in_channels < 8;
  const double products =
      1.0 * problem.values_per_channel() * taps *
      round_up<int64_t>(shape.out_channels, is_thin(problem) && !pads ? 32 : 64) *
      round_up<int64_t>(shape.in_channels, lanes);
  const double bytes_per_cycle = pads ? 350 : is_thin(problem) && taps > 1 ? 1024 : 3300;
  const double compute =
      products * element_bytes(problem.dtype) / (bytes_per_cycle * device.multiprocessors);
  // In NCHW it also transposes the input and the output.
  return soft_maximum(1.23 * memory, compute) + (problem.channels_last ? 0 : memory);
}

}  // namespace

double library_forward_cycles(const Problem& problem, const DeviceFacts& device) {
  constexpr double kStartCycles = 4900;
  // On a small problem the host is the limit, and a call costs it more than one of our launches.
  constexpr double kHostCycles = 12000;
  const double cycles = product_cycles(problem, device) + kStartCycles;
  return is_thin(problem) ? cycles + kHostCycles : std::max(cycles, kHostCycles);
}

double library_backward_cycles(const Problem& problem, const DeviceFacts& device) {
  constexpr double kWeightStartCycles = 44000;
  const double weight = 0.81 * product_cycles(problem, device) + kWeightStartCycles;
  if (!problem.input_needs_grad) return weight;
  const double written = memory_cycles(problem.input_bytes() + problem.output_bytes(), device);
  return weight + std::max(library_forward_cycles(problem, device), 1.5 * written);
}

// cuDNN's fast grouped kernels need a power of two. On other widths it is up to four times slower,
// which pays for copying input and output unless the padding is large or the tensors are small.
int32_t padded_group_channels(const Problem& problem) {
  const ConvShape& shape = problem.shape;
  if (!problem.has_convolution || problem.groups == 1 || problem.dtype == DType::kFloat32 ||
      !problem.channels_last || shape.in_channels != shape.out_channels || problem.uneven_padding ||
      shape.kernel_height * shape.kernel_width == 1 || problem.output_bytes() < (4 << 20)) {
    return 0;
  }
  const int64_t channels = shape.in_channels / problem.groups;
  int32_t padded = 16;
  while (padded < std::min<int64_t>(channels, 128)) padded *= 2;
  return channels < padded && 4 * channels >= 3 * padded ? padded : 0;
}

}  // namespace fcb
