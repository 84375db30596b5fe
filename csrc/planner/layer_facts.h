// What tilings and estimates need to know of a layer. planner/choose.cpp reads it off the graph.
#pragma once

#include "common/device.h"
#include "conv/params.h"
#include "functors/params.h"

namespace fcb {

// With no convolution, `shape` has the output alone, whose depth counts as height.
struct LayerFacts {
  DType dtype = DType::kFloat32;
  bool has_convolution = false;
  bool is_2d = true;  // Otherwise `shape` serves only for estimates, and cuDNN must convolve.
  ConvShape shape{};
  int64_t groups = 1;
  int64_t dilation_height = 1, dilation_width = 1;
  bool channels_last = false;
  bool allows_tf32 = false;
  // The thin family reads a float32 input, whose strides in `shape` count elements of `dtype`.
  bool casts_input = false;
  int32_t unfolded_channels = 0;  // Of the input that cuDNN gets, if ops/unfold.h makes that.

  bool normalizes = true;
  bool is_inner = false;  // Its output stays inside the program, so backward may read it.
  bool batch_statistics = false;
  bool synchronized = false;  // They are merged with other processes'.
  bool needs_grad = false;
  bool input_needs_grad = false;
  Activation activation = Activation::kNone;
  bool has_slopes = false;
  bool has_residual = false;
  bool residual_after_activation = false;  // Only if it has one.
  bool has_sample_scale = false;

  int64_t values_per_channel() const { return shape.batch * shape.out_pixels(); }
  bool is_depthwise() const {
    return groups > 1 && groups == shape.in_channels && groups == shape.out_channels;
  }
  bool dilated() const { return dilation_height != 1 || dilation_width != 1; }
  bool activates_residual() const {
    return has_residual && !residual_after_activation && activation != Activation::kNone;
  }
  bool is_smooth() const { return activation > Activation::kLeakyRelu || has_slopes; }

  // Whether backward does, or else convolves again.
  bool needs_y() const {
    return needs_grad && (normalizes || has_slopes || (is_smooth() && !activates_residual()));
  }
  // Whether backward reads the activation's derivative off the output.
  bool shows_derivative() const {
    return !needs_y() && is_inner && clamps(activation) && !residual_after_activation;
  }
  // A residual that went into the activation may be overwritten before backward, so it is not kept.
  SavedActivation saved_by_passes() const {
    if (!needs_grad || activation == Activation::kNone || shows_derivative() ||
        (needs_y() && !activates_residual())) {
      return SavedActivation::kNone;
    }
    return is_smooth() ? SavedActivation::kPreActivation : SavedActivation::kMask;
  }

  double output_bytes() const {
    return 1.0 * values_per_channel() * shape.out_channels * element_bytes(dtype);
  }
  double input_bytes() const {
    return 1.0 * shape.batch * shape.in_channels * shape.in_height * shape.in_width *
           element_bytes(dtype);
  }
};

}  // namespace fcb
