// A squeeze-and-excitation block, on dense channels_last tensors:
//
//   means = mean of input over its pixels        hidden = reduce_weight means + reduce_bias
//   logits = expand_weight activation(hidden) + expand_bias        output = input * gate(logits)
//
// Two passes go over the image, forward and backward alike. All between them is small, and float32.
//
// The input may be pending. Its gradient is grad_output * gate + grad_means / pixels, which is
// linear in what the first pass does not know yet. So with a' the derivative of the input's
// activation and d = y - mean, that pass also gathers, for each sample and channel,
//
//   sum(grad_output a')    sum(grad_output a' d)    sum(a')    sum(a' d)
//
// and the two sums of the input's BatchNorm follow from these.
#pragma once

#include <optional>

#include "common/device.h"
#include "common/stream.h"
#include "functors/params.h"
#include "ops/channel_tiles.h"

namespace fcb {

struct Excitation {
  static constexpr int kMaxChannels = 4096;  // Of either kind: a sample's stand in shared memory.

  DType dtype, parameter_dtype;
  Activation activation;
  float slope;
  bool hard_gate;  // Hardsigmoid, or else sigmoid.
  int32_t batch, pixels, channels, hidden_channels;

  // In a pass, a block takes one sample, a tile of its channels and a split of its pixels.
  ChannelTiles tiles;
  int32_t splits, split_pixels;
  int32_t gate_blocks;  // Each takes one sample, or two.

  int32_t blocks() const { return batch * splits * tiles.count; }
  int64_t state_floats() const {
    return int64_t{batch} * ((splits + 1) * int64_t{channels} + 2 * hidden_channels);
  }
};

// Fills in the passes' tiles. Empty where PyTorch's operations are the faster.
std::optional<Excitation> plan_excitation(Excitation excitation, const DeviceFacts& device);

// The small tensors, one after the other in state_floats(). Backward has a second such buffer for
// their gradients, in which the wide ones trade places.
struct ExcitationState {
  // [splits][batch][channels]: shares of the means, whose total goes into the first.
  float* squeezed;
  float* exciting;   // [batch][channels]: the logits.
  float* hidden;     // [batch][hidden_channels]
  float* activated;  // Likewise.

  ExcitationState(const Excitation& of, float* buffer)
      : squeezed(buffer),
        exciting(squeezed + int64_t{of.splits} * of.batch * of.channels),
        hidden(exciting + int64_t{of.batch} * of.channels),
        activated(hidden + int64_t{of.batch} * of.hidden_channels) {}
};

// Dense, or their gradients. A bias, and any gradient, may be null.
struct ExcitationParameters {
  void *reduce_weight, *reduce_bias, *expand_weight, *expand_bias;
};

struct ExcitationInput {
  const void* data;
  bool is_pending;  // Then `data` is the y that `norm` finishes.
  Normalization norm;
};

// What backward gathers for the BatchNorm of a pending input. Each is [batch][channels].
struct PendingSums {
  void* of_splits;  // For each split: the four sums above.
  void* partials;   // Unless it is null: pairs for launch_merge_sums.
  void* gates;      // Unless it is null: pairs of the gate and grad_means / pixels.
};

// ops/excitation.cu: the first pass, which leaves the shares of the means in state.squeezed.
void launch_squeeze(const Stream& stream, const Excitation& excitation,
                    const ExcitationInput& input, const ExcitationState& state);

// ops/excitation_gate.cu: from the shares of the means to the logits.
void launch_gate(const Stream& stream, const Excitation& excitation,
                 const ExcitationParameters& parameters, const ExcitationState& state);

// ops/excitation.cu: the second pass. Given grad_output and `grad_means`, it is backward's.
void launch_excite(const Stream& stream, const Excitation& excitation, const ExcitationInput& input,
                   const ExcitationState& state, const float* grad_means, void* output);

// ops/excitation.cu: backward's first pass, which leaves the shares of the logits' gradient in
// gradients.squeezed.
void launch_squeeze_backward(const Stream& stream, const Excitation& excitation,
                             const ExcitationInput& input, const void* grad_output,
                             const ExcitationState& state, const ExcitationState& gradients,
                             const PendingSums& sums);

// ops/excitation_gate.cu: from those shares to the gradients of the parameters, and of the means,
// which go into gradients.exciting.
void launch_gate_backward(const Stream& stream, const Excitation& excitation,
                          const ExcitationParameters& parameters, const ExcitationState& state,
                          const ExcitationState& gradients, const PendingSums& sums,
                          const ExcitationParameters& parameter_gradients);

}  // namespace fcb
