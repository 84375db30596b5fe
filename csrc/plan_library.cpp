#include "plan_library.h"

#include <algorithm>

namespace fcb {
namespace {

// One of the convolution's three products.
double product_cycles(const Problem& problem, const DeviceFacts& device) {
  const ConvShape& shape = problem.shape;
  const int64_t taps = shape.kernel_height * shape.kernel_width;
  const double seen = std::min(1.0, 1.0 * taps / (shape.stride_height * shape.stride_width));
  const double memory = memory_cycles(problem.output_bytes() + seen * problem.input_bytes(), device);
  if (problem.groups > 1) return 2 * memory;

  // It pads a pixel's channels to a vector. Thin inputs get a quarter of the tensor cores' rate.
  const int64_t padded_channels =
      round_up<int64_t>(shape.in_channels, kVectorBytes / element_bytes(problem.dtype));
  const double products = 1.0 * problem.values_per_channel() *
                          round_up<int64_t>(shape.out_channels, 32) * padded_channels * taps;
  const double products_per_cycle = (shape.in_channels <= ThinTiling::kMaxChannels ? 1024 : 3200) /
                                    element_bytes(problem.dtype);
  // In NCHW it also transposes the input and the output.
  return std::max(memory, products / (products_per_cycle * device.multiprocessors)) +
         (problem.channels_last ? 0 : memory);
}

// What a call costs on a small problem, the host included.
constexpr double kCallCycles = 16000;

}  // namespace

double library_forward_cycles(const Problem& problem, const DeviceFacts& device) {
  return product_cycles(problem, device) + kCallCycles;
}

double library_backward_cycles(const Problem& problem, const DeviceFacts& device) {
  const double product = product_cycles(problem, device) + kCallCycles / 2;
  const double input = memory_cycles(problem.input_bytes() + problem.output_bytes(), device);
  return product + (problem.input_needs_grad ? std::max(product, input) : 0);
}

// cuDNN's fast grouped kernels need a power of two. On other widths it is up to four times slower,
// which pays for copying input and output unless the padding is large or the tensors are small.
int32_t padded_group_channels(const Problem& problem) {
  const ConvShape& shape = problem.shape;
  if (!problem.has_convolution || problem.groups == 1 || problem.dtype == DType::kFloat32 ||
      !problem.channels_last || shape.in_channels != shape.out_channels ||
      problem.uneven_padding || shape.kernel_height * shape.kernel_width == 1 || problem.output_bytes() < (4 << 20)) {
    return 0;
  }
  const int64_t channels = shape.in_channels / problem.groups;
  int32_t padded = 16;
  while (padded < std::min<int64_t>(channels, 128)) padded *= 2;
  return channels < padded && 4 * channels >= 3 * padded ? padded : 0;
}

}  // namespace fcb
