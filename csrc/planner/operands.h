// The kernels' parameter structs with buffers in place of addresses. `at` fills those in.
#pragma once

#include "conv/dense/gradients.h"
#include "conv/grouped/params.h"
#include "conv/pointwise.h"
#include "program/frame.h"

namespace fcb {

struct VectorOperand {
  BufferId buffer = kAbsent;
  int64_t stride = 1;
  DType dtype = DType::kFloat32;
  uint32_t size = ~0u;

  Tensor1d at(const Frame& frame) const { return {frame.at(buffer), stride, dtype, size}; }
};

struct NormOperands {
  int32_t node;
  Activation activation;
  BufferId statistics = kAbsent;
  VectorOperand bias, bn_weight, bn_bias, running_mean, running_var, sample_scale;

  Buffers buffers() const {
    return {statistics,          bias.buffer,        bn_weight.buffer,   bn_bias.buffer,
            running_mean.buffer, running_var.buffer, sample_scale.buffer};
  }

  Normalization at(const Frame& frame) const {
    const Scalars& scalars = frame.scalars[node];
    return {frame.at<Statistics>(statistics),
            bias.at(frame),
            bn_weight.at(frame),
            bn_bias.at(frame),
            running_mean.at(frame),
            running_var.at(frame),
            sample_scale.at(frame),
            scalars.eps,
            scalars.scale,
            activation,
            scalars.slope};
  }
};

struct UpdateOperands {
  int32_t node;
  BufferId num_batches_tracked = kAbsent, saved_bn_bias = kAbsent;

  RunningUpdate at(const Frame& frame) const {
    const Scalars& scalars = frame.scalars[node];
    return {scalars.momentum, scalars.cumulative && num_batches_tracked != kAbsent,
            frame.at<int64_t>(num_batches_tracked), frame.at<float>(saved_bn_bias)};
  }
};

// In vectors, as a sweep counts it.
inline uint32_t gap_of(const Frame& frame, BufferId id, const Sweep& sweep) {
  return frame.gap(id) * element_bytes(sweep.dtype) / kVectorBytes;
}

// A step sets only the results that it writes, so that no buffer lives longer than it must.
struct BackwardOperands {
  Backward constants;
  NormOperands norm;
  BufferId y = kAbsent, grad_output = kAbsent, second_share = kAbsent, gates = kAbsent,
           saved = kAbsent;
  BufferId corrections = kAbsent, partials = kAbsent;
  BufferId grad_y = kAbsent, grad_residual = kAbsent, output = kAbsent;
  VectorOperand grad_bias, grad_bn_weight, grad_bn_bias;
  VectorOperand slopes, grad_slopes;
  BufferId slope_partials = kAbsent;

  Buffers reads() const {
    return norm.buffers() + Buffers{y,     grad_output, second_share, gates,
                                    saved, corrections, partials,     slopes.buffer};
  }
  Buffers writes() const {
    return {grad_y,
            grad_residual,
            output,
            grad_bias.buffer,
            grad_bn_weight.buffer,
            grad_bn_bias.buffer,
            grad_slopes.buffer,
            slope_partials};
  }
  // For the passes.
  Buffers gapped() const { return {y, grad_output, second_share}; }

  Backward at(const Frame& frame) const {
    Backward backward = constants;
    backward.sweep.is_backwards = frame.is_backwards;
    backward.norm = norm.at(frame);
    backward.y = frame.at(y), backward.grad_output = frame.at(grad_output);
    backward.second_share = frame.at(second_share), backward.saved_data = frame.at(saved);
    backward.corrections = frame.at(corrections), backward.partials = frame.at(partials);
    backward.grad_y = frame.at(grad_y), backward.grad_residual = frame.at(grad_residual);
    backward.gates = frame.at(gates);
    backward.output = frame.at(output);
    backward.grad_bias = grad_bias.at(frame);
    backward.grad_bn_weight = grad_bn_weight.at(frame);
    backward.grad_bn_bias = grad_bn_bias.at(frame);
    backward.slopes = slopes.at(frame), backward.grad_slopes = grad_slopes.at(frame);
    backward.slope_partials = frame.at(slope_partials);
    backward.gaps.y = gap_of(frame, y, constants.sweep);
    backward.gaps.grad_output = gap_of(frame, grad_output, constants.sweep);
    backward.gaps.second_share = gap_of(frame, second_share, constants.sweep);
    return backward;
  }
};

struct GradientOperands {
  BufferId input = kAbsent;
  VectorOperand weight;
  Strides weight_strides{};
  BufferId workspace = kAbsent;

  Buffers buffers() const { return {input, weight.buffer, workspace}; }
  ConvGradients at(const Frame& frame) const {
    return {frame.at(input), weight.at(frame), weight_strides, frame.at(workspace)};
  }
};

struct PointwiseOperands {
  PointwiseLayer layer;
  BufferId input, weight;
  NormOperands norm;
  BufferId residual = kAbsent, output = kAbsent;

  int32_t residual_channels() const { return residual == kAbsent ? 0 : layer.out_channels; }

  PointwiseLayer at(const Frame& frame) const {
    PointwiseLayer placed = layer;
    placed.input = frame.at(input), placed.patches.gap = frame.gap(input);
    placed.weight = frame.at(weight), placed.norm = norm.at(frame);
    placed.residual = frame.at(residual), placed.residual_gap = frame.gap(residual);
    placed.output = frame.at(output), placed.output_gap = frame.gap(output);
    return placed;
  }
};

inline void place_term(const Frame& frame, BufferId input, BufferId weight, DenseConv::Term& term) {
  term.input = frame.at(input), term.patches.gap = frame.gap(input), term.weight = frame.at(weight);
}

inline void place_output(const Frame& frame, BufferId output, DenseConv& conv) {
  conv.output = frame.at(output), conv.output_gap = frame.gap(output);
  conv.tiling.is_backwards = frame.is_backwards;
}

inline DenseWgrad placed(const Frame& frame, DenseWgrad wgrad) {
  wgrad.is_backwards = frame.is_backwards;
  return wgrad;
}

// Of any family's convolution.
template <class Planned>
struct ConvOperands {
  Planned conv;
  BufferId input, weight, output;

  static constexpr Direction kDirection =
      std::is_same_v<Planned, DenseConv> ? Direction::kEither : Direction::kForwards;

  Buffers gapped() const {
    bool takes_gaps = std::is_same_v<Planned, GroupedConv>;
    if constexpr (std::is_same_v<Planned, DenseConv>) takes_gaps = conv.stack == 1;
    return takes_gaps ? Buffers{input, output} : Buffers{};
  }

  Planned at(const Frame& frame) const {
    Planned placed = conv;
    if constexpr (std::is_same_v<Planned, DenseConv>) {
      place_term(frame, input, weight, placed.terms[0]);
      place_output(frame, output, placed);
    } else {
      placed.input = frame.at(input), placed.weight = frame.at(weight);
      placed.output = frame.at(output);
    }
    if constexpr (std::is_same_v<Planned, GroupedConv>) {
      placed.input_gap = frame.gap(input), placed.output_gap = frame.gap(output);
    }
    return placed;
  }
};

inline Strides image_strides(const Layout& layout) {
  return {layout.strides[0], layout.strides[1], layout.strides[3], layout.strides[4]};
}

}  // namespace fcb
