// What the planner is told: the call and the GPU.
#pragma once

#include <cmath>

#include "params.h"

namespace fcb {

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
  int64_t dilation_height = 1, dilation_width = 1;
  bool uneven_padding = false;
  bool channels_last = false;

  bool batch_statistics = false;
  bool synchronized = false;  // They are merged with other processes'.
  bool needs_grad = false;
  bool input_needs_grad = false;
  Activation activation = Activation::kNone;
  bool has_residual = false;
  bool residual_after_activation = false;
  bool has_sample_scale = false;

  // The types and strides of the small tensors; addresses come with each call.
  Vector bias, bn_weight, bn_bias, running_mean, running_var, sample_scale;

  int64_t values_per_channel() const { return shape.batch * shape.out_pixels(); }
  bool dilated() const { return dilation_height != 1 || dilation_width != 1; }
  int64_t weight_elements() const {
    return shape.out_channels * (shape.in_channels / groups) * shape.kernel_height *
           shape.kernel_width;
  }
  double output_bytes() const {
    return 1.0 * values_per_channel() * shape.out_channels * element_bytes(dtype);
  }
  double input_bytes() const {
    return 1.0 * shape.batch * shape.in_channels * shape.in_height * shape.in_width *
           element_bytes(dtype);
  }
};

// Device memory's bandwidth, as the planner's estimates take it.
constexpr double kBytesPerSmCycle = 14;

inline double memory_cycles(double bytes, const DeviceFacts& device) {
  return bytes / (kBytesPerSmCycle * device.multiprocessors);
}

// The time of two kinds of work that overlap, but never perfectly.
inline double soft_maximum(double a, double b) {
  return std::pow(std::pow(a, 4) + std::pow(b, 4), 0.25);
}

// A kernel's parameters, and the cycles that it is estimated to take.
template <class Conv>
struct Choice {
  Conv conv;
  double cycles;
};

// Hands out the parts of one allocation.
struct Arena {
  int64_t bytes = 0;

  int64_t take(int64_t size) {
    const int64_t offset = round_up<int64_t>(bytes, 128);
    bytes = offset + size;
    return offset;
  }
};

}  // namespace fcb
