// Dgrad, the gradient of a convolution's input. The thin family has none, and leaves it to cuDNN.
#include "common/elements.cuh"
#include "common/launch.cuh"
#include "conv/dense/epilogue.cuh"
#include "conv/dense/factor.cuh"
#include "conv/dense/gradients.h"
#include "conv/dense/loops.cuh"
#include "conv/depthwise/backward.cuh"
#include "conv/depthwise/prologue.cuh"
#include "conv/grouped/loop.cuh"
#include "conv/wgrad_partials.h"
#include "functors/activation.cuh"

namespace fcb {

// ---- Dense: the main loop, on grad_y and the transposed weights ----

namespace {

// BatchNorm's sums for a thread's two channels, from the gradient as it is stored.
template <class T>
class BoxSums {
 public:
  __device__ BoxSums(const Normalization& norm, const DenseConv& conv, int first) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      affines_[r] = saved_affine(
          norm, layer_channel(first + own_box_channel() + 8 * r, conv.out_channels, conv.stack));
    }
  }

  // Outside the tensor, y is zero. With kActivates, it becomes the layer's output, which clamps.
  template <bool kActivates = false>
  __device__ __forceinline__ void add(const Normalization& norm, BoxWords<T>& y,
                                      BoxWords<T>& gradient, uint32_t held) {
    if (held != kAllHeld) apply_mask<T>(mask_of_held(held), gradient);
    float2 sums[2] = {};
    const auto add_with = [&](auto activation) {
      keep_here(y), keep_here(gradient);  // Or all would be unpacked before the branches.
      BoxValues ys, gs;
      unpack_box<T>(y, ys), unpack_box<T>(gradient, gs);
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const Affine& affine = affines_[channel_of_value(i)];
        const float d = ys[i] - affine.mean;
        ys[i] = affine.of_centered(d);
        const float g = activation.gradient(ys[i], gs[i]);
        float2& sum = sums[channel_of_value(i)];
        sum = {sum.x + g, fmaf(g, d, sum.y)};
        if constexpr (kActivates) {
          if (i % 2) y[i / 2] = pack_activated<T>(activation, ys[i - 1], ys[i]);
        }
      }
    };
    if constexpr (kActivates) {
      norm.activation == Activation::kRelu ? add_with(Relu{}) : add_with(Relu6{});
      if (held != kAllHeld) apply_mask<T>(mask_of_held(held), y);
    } else {
      with_activation(norm, add_with);
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) totals_[r].x += sums[r].x, totals_[r].y += sums[r].y;
  }

  __device__ __forceinline__ void write(float2* partials, int channels, int first) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int channel = first + own_box_channel() + 8 * r;
      const float2 total = add_quad(totals_[r]);
      if (channel < channels && threadIdx.x % 4 == 0) partials[channel] = total;
    }
  }

 private:
  Affine affines_[2];
  float2 totals_[2] = {};
};

// Corrects the product, adds the share, rounds and masks.
template <class Box>
__device__ __forceinline__ void complete(const DgradEpilogue& epilogue,
                                         const BoxNormalizer& corrector, const Box& box,
                                         BoxValues& gradient,
                                         BoxWords<typename Box::Element>& words) {
  using T = typename Box::Element;
  if (epilogue.correction) corrector.apply(gradient);
  if (epilogue.addend) {
    BoxValues addend;
    box.read_share(words);
    unpack_box<T>(words, addend);
#pragma unroll
    for (int i = 0; i < 32; ++i)
      gradient[i] = fmaf(addend[i], epilogue.subsampling.weight, gradient[i]);
  }
  pack_box<T>(gradient, words);
  if (epilogue.mask) apply_mask<T>(box.mask(), words);
}

// With kSums, the loop's addend is y.
template <class Loop, bool kSums, int kFactorBoxes = 0>
__global__ void __launch_bounds__(Loop::kThreads, Loop::kBlocksPerSm)
    dense_dgrad_kernel(const __grid_constant__ typename Loop::Params params,
                       const __grid_constant__ DgradEpilogue epilogue) {
  using T = typename Loop::Element;
  constexpr bool kMultiplies = kFactorBoxes > 0;
  struct State {
    std::conditional_t<kSums, BoxSums<T>, BoxNormalizer> own;
    std::conditional_t<kMultiplies, FactorProduct<kFactorBoxes, !kSums>, std::nullptr_t> product;
  };
  const int channels = params.conv.out_channels;
  const auto start = [&](int channel) -> State {
    if constexpr (kSums) {
      return {{epilogue.norm, params.conv, channel}};
    } else {
      return {{epilogue.correction, params.conv, channel}};
    }
  };
  const auto finish = [&](State& state, const auto& box, BoxValues& gradient) {
    BoxWords<T> words;
    if constexpr (kSums) {
      BoxWords<T> y;
      box.read(y);
      // There are no registers to keep it in.
      if (epilogue.correction)
        BoxNormalizer(epilogue.correction, params.conv, box.channel).apply(gradient);
      pack_box<T>(gradient, words);
      box.write(words);
      state.own.template add<kMultiplies>(epilogue.norm, y, words, box.held_pixels());
      if constexpr (kMultiplies) state.product.add(box, y, [] {});
    } else if constexpr (kMultiplies) {
      complete(epilogue, state.own, box, gradient, words);
      if (const uint32_t held = box.held_pixels(); held != kAllHeld)
        apply_mask<T>(mask_of_held(held), words);
      state.product.add(box, words, [&] { box.write(words); });
    } else {
      complete(epilogue, state.own, box, gradient, words);
      box.write(words);
    }
  };
  Loop::run(params, start, finish, [&](const State& state, int channel, int64_t partial) {
    if constexpr (kSums)
      state.own.write(static_cast<float2*>(epilogue.partials) + partial * channels, channels,
                      channel);
    if constexpr (kMultiplies) state.product.write(params.factor, channels, channel, partial);
  });
}

}  // namespace

void launch_dense_dgrad(const Stream& stream, const DenseConv& conv,
                        const DgradEpilogue& epilogue) {
  DenseParams params{conv,
                     {epilogue.y ? epilogue.y : epilogue.addend, epilogue.gap, epilogue.subsampling,
                      epilogue.mask}};
  params.factor = epilogue.factor, params.pending = epilogue.pending;
  const auto launch_on = [&](auto* loop, auto factor_boxes) {
    using Loop = std::remove_pointer_t<decltype(loop)>;
    constexpr int kBoxes = factor_boxes;
    with_flag(epilogue.y, [&](auto sums) {
      Loop::template launch<dense_dgrad_kernel<Loop, sums(), kBoxes>>(stream, params, epilogue);
    });
  };
  const bool has_pending_input = conv.tiling.table_bytes > 0;
  if (!epilogue.factor.data && conv.phases.count() == 1 && !has_pending_input)
    return with_dense_loop<DenseMode::kDgrad>(conv,
                                              [&](auto* loop) { launch_on(loop, cute::_0{}); });
  with_16_bit_type(conv.dtype, [&](auto element) {
    static_assert(DenseTiling::kMaxFactorBoxes == 2);
    using T = decltype(element);
    if (has_pending_input) {
      using Loop = wgmma::Loop<T, DenseMode::kPendingDgrad>;
      return Loop::template launch<dense_dgrad_kernel<Loop, /*kSums=*/true>>(stream, params,
                                                                             epilogue);
    }
    if (conv.phases.count() > 1)
      return launch_on(static_cast<wgmma::Loop<T, DenseMode::kDgradInPhases>*>(nullptr),
                       cute::_0{});
    constexpr DenseMode kMode = DenseMode::kDgradWithFactor;
    if (!conv.tiling.wgmma)
      return launch_on(static_cast<mma::Loop<T, kMode>*>(nullptr), cute::_1{});
    wgmma::Loop<T, kMode>* const loop = nullptr;
    conv.tiling.factor_boxes == 1 ? launch_on(loop, cute::_1{}) : launch_on(loop, cute::_2{});
  });
}

// ---- Dense, 1x1 with a stride: zeros for the pixels that no output sees ----

namespace {

// One block a row of the input at a time.
__global__ void scatter_dgrad_kernel(const __grid_constant__ Patches patches, Divisor vectors,
                                     Divisor stride, const uint4* gathered, uint4* grad_input) {
  const int row_vectors = patches.width.size * vectors.value;
  wait_for_previous_kernel();
  for (int index = blockIdx.x; index < patches.batch * patches.height.size; index += gridDim.x) {
    const int sample = index / patches.height.size, row = index % patches.height.size;
    const bool row_is_seen = row % patches.height.stride == 0;
    const int first_pixel =
        sample * patches.out_pixels.value + row / patches.height.stride * patches.out_width.value;
#pragma unroll 4
    for (int i = threadIdx.x; i < row_vectors; i += blockDim.x) {
      const int column = vectors.divide(i), out_column = stride.divide(column);
      uint4 value{};
      if (row_is_seen && out_column * stride.value == column) {
        value = gathered[int64_t{first_pixel + out_column - column} * vectors.value + i];
      }
      grad_input[int64_t{index} * row_vectors + i] = value;
    }
  }
}

}  // namespace

void launch_scatter_dgrad(const Stream& stream, DType dtype, const Patches& patches,
                          const void* gathered, void* grad_input) {
  constexpr int kThreads = 256, kMostBlocks = 1 << 20;
  launch<scatter_dgrad_kernel>(stream, std::min(patches.batch * patches.height.size, kMostBlocks),
                               kThreads, 0, patches,
                               Divisor(patches.channels / (kVectorBytes / element_bytes(dtype))),
                               Divisor(patches.width.stride), static_cast<const uint4*>(gathered),
                               static_cast<uint4*>(grad_input));
}

// ---- Depthwise, with its wgrad. conv/depthwise/backward.cuh has the formulas ----

namespace depthwise {
namespace {

// A stage holds `kStride` rows of the input, then one of y and one of grad_output. The ring of
// grad_y follows the stages.
template <class T, int kSize, int kStride, DepthwiseInput kInput>
__global__ void __launch_bounds__(kBackwardThreads<kSize, kStride>, 1)
    depthwise_dgrad_wgrad_kernel(const __grid_constant__ DepthwiseConv conv,
                                 const __grid_constant__ Backward backward,
                                 const __grid_constant__ ConvGradients gradients,
                                 Activation of_input) {
  constexpr DepthwiseFilter kFilter{kSize, kStride};
  constexpr bool kPending = kInput == DepthwiseInput::kPending;
  constexpr int kHalo = kFilter.halo(), kInRun = kRun * kStride;
  const ConvShape32& shape = conv.shape;
  const Tiling& tiling = conv.backward;
  const int channels = shape.out_channels;
  const Place place(tiling);

  // The strip's input columns, and the output columns that they reach.
  const int in_origin = blockIdx.y * tiling.strip_width - kFilter.indent(shape.padding_width);
  const int out_origin =
      (in_origin + shape.padding_width + kFilter.parity() - (kSize - 1)) / kStride;
  const Columns in_columns =
      Columns{in_origin, in_origin + tiling.strip_width}.clipped(shape.in_width);
  const Columns out_columns =
      Columns{out_origin, out_origin + tiling.strip_width / kStride + kFilter.overhang()}.clipped(
          shape.out_width);

  const StagedRows<T, kStride> in_rows(tiling, place, channels, shape.in_width, in_origin,
                                       in_columns);
  const StagedRows<T, 1> out_rows(tiling, place, channels, shape.out_width, out_columns.first,
                                  out_columns);
  const RunWriter<kInRun> writer(place, gradients.input, channels, shape.in_width,
                                 in_origin + place.run * kInRun, in_columns);

  const auto input_row = [&](const Step& step, int r) {
    return step.stage + r * tiling.in_row_bytes;
  };
  const auto y_row = [&](const Step& step) { return input_row(step, kStride); };
  const auto grad_output_row = [&](const Step& step) { return y_row(step) + tiling.out_row_bytes; };
  const auto in_row = [&](const Step& step, int r) {
    return step.index * kStride + r - shape.padding_height;
  };
  const auto owns = [&](const Step& step, int r) {
    return step.turn >= 0 && within(in_row(step, r), shape.in_height);
  };

  const auto fetch = [&](const Step& step) {
    if (step.index < shape.out_height) {
      const int row = step.sample * shape.out_height + step.index;
      out_rows.copy(backward.y, row, y_row(step));
      out_rows.copy(backward.grad_output, row, grad_output_row(step));
    }
#pragma unroll
    for (int r = 0; r < kStride; ++r) {
      const bool is_read = kPending || gradients.weight.data || of_input != Activation::kNone;
      if (!is_read || !owns(step, r)) continue;
      in_rows.copy(conv.input, step.sample * shape.in_height + in_row(step, r), input_row(step, r));
    }
  };

  Walk walk(tiling, kHalo);
  in_rows.clear_padding(tiling.runs * kInRun);
  wait_for_previous_kernel();
  walk.start(fetch);
  float2 weights[kSize][kSize], grad_weights[kSize][kSize] = {};
  load_weights<T>(conv, place, gradients.input, weights);
  GradientFormer former(backward, min(place.channel(), channels - 2));
  const auto load_gates = [&](int sample) {
    const int channel = Place(tiling, fresh_thread_index()).channel();
    former.load_gates(min(sample, shape.batch - 1), channels, min(channel, channels - 2));
  };
  load_gates(walk.sample());
  const InputFinisher<T> finisher(conv.pending, tiling);
  if constexpr (kPending) finisher.start(place, channels, writer.mask());

  const uint32_t formed = pinned(gradient_address(tiling, place));
  const uint32_t window = pinned(formed + (out_origin - out_columns.first) * kFloatSectorBytes);
  const uint32_t mask =
      pinned(out_columns.mask(out_origin + place.run * kRun, kRun + kFilter.overhang()));
  int slots[kHalo + 1];  // slots[j] has the row of grad_y that was formed j steps ago.
#pragma unroll
  for (int j = 0; j <= kHalo; ++j) slots[j] = j * tiling.gradient_row_bytes();

  walk.finish(fetch, [&](const Step& step) {
    const int oldest = slots[kHalo];
#pragma unroll
    for (int j = kHalo; j > 0; --j) slots[j] = slots[j - 1];
    slots[0] = oldest;
    if (step.index < shape.out_height) {
      float2 y[kRun], gradient[kRun];
      out_rows.read(y_row(step), y);
      out_rows.read(grad_output_row(step), gradient);
      former.form(step.sample, y, gradient);
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        store_shared_pair(formed + slots[0] + i * kFloatSectorBytes, gradient[i]);
      }
    }
    if (backward.gates && step.index == tiling.sample_steps - 1) load_gates(step.sample + 1);
    __syncthreads();  // A window reaches into the neighbouring runs.

#pragma unroll
    for (int r = 0; r < kStride; ++r) {
      if (!owns(step, r)) continue;
      float2 x[kInRun], grad_x[kInRun] = {};
      in_rows.read(input_row(step, r), x);
      if constexpr (kPending) finisher.finish(x);
#pragma unroll
      for (int j = 0; r + j * kStride < kSize; ++j) {
        const int tap_row = r + j * kStride;
        if (within(step.index - j, shape.out_height)) {
          add_filter_row<kSize, kStride>(window + slots[j], mask, weights[tap_row], x,
                                         grad_weights[tap_row], grad_x);
        }
      }
      if (!gradients.input) continue;
      if (!kPending && of_input != Activation::kNone) mask_by_output(of_input, x, grad_x);
      if (kPending && !conv.pending.normalizes) {
        in_rows.read(input_row(step, r), x);
        finisher.derive(x, grad_x);
      }
      uint32_t words[kInRun];
#pragma unroll
      for (int i = 0; i < kInRun; ++i) words[i] = pack_pair<T>(grad_x[i].x, grad_x[i].y);
      writer.write(step.sample * shape.in_height + in_row(step, r), words);
      if (kPending && conv.pending.partials) {
        in_rows.read(input_row(step, r), x);
        finisher.add_sums(x, words);
      }
    }
  });

  const Place again(tiling, fresh_thread_index());  // There are no registers to keep it in.
  if (gradients.weight.data) {
    write_partial(again, channels, grad_weights, static_cast<float*>(gradients.workspace));
  }
  if (kPending && conv.pending.partials) finisher.write_sums(again, channels);
}

}  // namespace
}  // namespace depthwise

void launch_depthwise_dgrad_wgrad(const Stream& stream, const DepthwiseConv& conv,
                                  const Backward& backward, const ConvGradients& gradients,
                                  Activation of_input) {
  using namespace depthwise;
  with_variant<DepthwiseInput::kPending>(
      conv, [&](auto element, auto size, auto stride, auto input) {
        launch_tiled<depthwise_dgrad_wgrad_kernel<decltype(element), size(), stride(), input()>>(
            stream, conv.backward, conv, backward, gradients, of_input);
      });
  if (!gradients.weight.data) return;
  const int size = conv.filter().size;
  launch_reduce_wgrad(stream, {conv.backward.partials(), size, size, conv.shape.out_channels, 1},
                      gradients);
}

// ---- Grouped ----

namespace grouped {
namespace {

template <class T>
__global__ void __launch_bounds__(Tiling::kThreads, Tiling::kBlocksPerSm)
    grouped_dgrad_kernel(const __grid_constant__ GroupedConv conv) {
  Loop<T, /*kIsDgrad=*/true>(conv).run(
      [](auto each) { each([](uint4 gradient) { return gradient; }); });
}

}  // namespace
}  // namespace grouped

void launch_grouped_dgrad(const Stream& stream, const GroupedConv& conv) {
  with_16_bit_type(conv.dtype, [&](auto element) {
    grouped::launch_tiled<grouped::grouped_dgrad_kernel<decltype(element)>>(stream, conv);
  });
}

}  // namespace fcb
