// The passes. ops/channel_tiles.h has their layout. A row of threads takes every so-manyth pixel of
// the block's split.
#include "common/launch.cuh"
#include "functors/activation.cuh"
#include "ops/channel_tiles.cuh"
#include "ops/excitation.cuh"

namespace fcb {
namespace {

constexpr int kThreads = ChannelTiles::kThreads;

template <class T>
struct Share : TilePlace<T> {
  const Excitation& of;
  int sample, split;
  int rows, first_pixel, end_pixel;  // A thread with nothing to do has no pixels.

  __device__ Share(const Excitation& of, int block)
      : TilePlace<T>(of.tiles, block % of.tiles.count),
        of(of),
        sample(block / of.tiles.count / of.splits),
        split(block / of.tiles.count % of.splits),
        rows(of.tiles.rows()),
        first_pixel(split * of.split_pixels + this->row),
        end_pixel(this->is_busy ? min((split + 1) * of.split_pixels, of.pixels) : 0) {}

  __device__ int index(int pixel) const {
    return (sample * of.pixels + pixel) * of.tiles.vectors + this->vector;
  }

  // The thread's channel in a table of [batch][channels], and in one with that for each split.
  __device__ int64_t entry() const { return int64_t{sample} * of.channels + this->channel; }
  __device__ int64_t split_entry() const {
    return int64_t{split} * of.batch * of.channels + entry();
  }
};

// A thread's vectors of kCount tensors. Each is fetched kAhead pixels before its turn.
template <class T, int kCount, int kAhead>
class PixelQueue {
 public:
  __device__ PixelQueue(const Share<T>& share, const void* first, const void* second = nullptr)
      : share_(share),
        tensors_{static_cast<const uint4*>(first), static_cast<const uint4*>(second)} {
#pragma unroll
    for (int k = 0; k < kAhead; ++k) fetch(k, share.first_pixel + k * share.rows);
  }

  // Calls `use(pixel, values)`, with a row of values for each tensor.
  template <class Use>
  __device__ __forceinline__ void for_each(Use use) {
#pragma unroll 1
    for (int pixel = share_.first_pixel; pixel < share_.end_pixel;) {
#pragma unroll
      for (int k = 0; k < kAhead; ++k, pixel += share_.rows) {
        if (pixel >= share_.end_pixel) break;
        float values[kCount][kLanes<T>];
#pragma unroll
        for (int i = 0; i < kCount; ++i) unpack<T>(vectors_[k][i], values[i]);
        fetch(k, pixel + kAhead * share_.rows);
        use(pixel, values);
      }
    }
  }

 private:
  __device__ __forceinline__ void fetch(int k, int pixel) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (pixel < share_.end_pixel) vectors_[k][i] = tensors_[i][share_.index(pixel)];
    }
  }

  const Share<T>& share_;
  const uint4* const tensors_[2];
  uint4 vectors_[kAhead][kCount];
};

// Calls `function(finish)`, where `finish(values)` turns what was read into the input, as it would
// have been stored. Run by the whole block.
template <class T, bool kPending, class Function>
__device__ __forceinline__ void with_input(const Normalization& norm, const Share<T>& share,
                                           Function function) {
  if constexpr (kPending) {
    __shared__ TileAffines<T> table;
    Affine affines[kLanes<T>];
    table.fill(norm, share), table.read(share, affines);
    with_activation(norm, [&](auto activation) {
      function([&](float (&values)[kLanes<T>]) {
#pragma unroll
        for (int i = 0; i < kLanes<T>; ++i) {
          values[i] = activation.value(affines[i](values[i]));
        }
        unpack<T>(pack<T>(values), values);
      });
    });
  } else {
    function([](auto&) {});
  }
}

// Each split's share of the means.
template <class T, bool kPending>
__global__ void __launch_bounds__(kThreads, 3)
    squeeze_kernel(const __grid_constant__ Excitation excitation,
                   const __grid_constant__ ExcitationInput input, float* means) {
  const Share<T> share(excitation, blockIdx.x);
  float sums[1][kLanes<T>] = {}, total[1];
  wait_for_previous_kernel();
  PixelQueue<T, 1, kPending ? 3 : 4> queue(share, input.data);
  with_input<T, kPending>(input.norm, share, [&](auto finish) {
    queue.for_each([&](int, auto& values) {
      finish(values[0]);
#pragma unroll
      for (int i = 0; i < kLanes<T>; ++i) sums[0][i] += values[0][i];
    });
  });
  const Share<T> again(excitation, blockIdx.x);  // That takes fewer registers than keeping it.
  add_up_rows(excitation.tiles, again, sums, total);
  if (again.channel >= 0) means[again.split_entry()] = total[0] / excitation.pixels;
}

// The output, or given its gradient and that of the means, the input's gradient.
template <class T, bool kPending>
__global__ void __launch_bounds__(kThreads, 3)
    excite_kernel(const __grid_constant__ Excitation excitation,
                  const __grid_constant__ ExcitationInput input, const float* logits,
                  const float* grad_means, uint4* output) {
  // In reverse, since the squeeze has left the tensor's end in the L2 cache.
  const Share<T> share(excitation, gridDim.x - 1 - blockIdx.x);
  wait_for_previous_kernel();
  PixelQueue<T, 1, 4> queue(share, input.data);
  const int vectors = excitation.tiles.vectors;
  const int64_t first =
      int64_t{share.sample * vectors + min(share.vector, vectors - 1)} * kLanes<T>;
  float gates[kLanes<T>], addends[kLanes<T>];
#pragma unroll
  for (int i = 0; i < kLanes<T>; ++i) {
    gates[i] = logits[first + i];
    addends[i] =
        !kPending && grad_means ? grad_means[first + i] * (1.0f / excitation.pixels) : -0.0f;
  }
#pragma unroll
  for (float& value : gates) value = gate(excitation.hard_gate, value);

  with_input<T, kPending>(input.norm, share, [&](auto finish) {
    queue.for_each([&](int pixel, auto& values) {
      finish(values[0]);
#pragma unroll
      for (int i = 0; i < kLanes<T>; ++i) values[0][i] = fmaf(values[0][i], gates[i], addends[i]);
      output[share.index(pixel)] = pack<T>(values[0]);
    });
  });
}

// Each split's share of the logits' gradient, and of the sums for a pending input's BatchNorm.
template <class T, bool kPending>
__global__ void __launch_bounds__(kThreads, kPending ? 2 : 3)
    squeeze_backward_kernel(const __grid_constant__ Excitation excitation,
                            const __grid_constant__ ExcitationInput input, const void* grad_output,
                            const float* logits, float* grad_logits, float4* pending_sums) {
  constexpr int kSums = kPending ? 5 : 1;
  const Share<T> share(excitation, blockIdx.x);
  float sums[kSums][kLanes<T>] = {}, totals[kSums];
  wait_for_previous_kernel();
  PixelQueue<T, 2, 3> queue(share, input.data, grad_output);
  const float logit = share.channel >= 0 ? logits[share.entry()] : 0;
  if constexpr (kPending) {
    __shared__ TileAffines<T> table;
    Affine affines[kLanes<T>];
    table.fill(input.norm, share), table.read(share, affines);
    with_activation(input.norm, [&](auto activation) {
      queue.for_each([&](int, const auto& values) {
#pragma unroll
        for (int i = 0; i < kLanes<T>; ++i) {
          const float d = values[0][i] - affines[i].mean, g = values[1][i];
          const float z = affines[i].of_centered(d);
          const float slope = activation.gradient(z, 1), weighted = slope * d;
          sums[0][i] = fmaf(g, activation.value(z), sums[0][i]);
          sums[1][i] = fmaf(g, slope, sums[1][i]), sums[2][i] = fmaf(g, weighted, sums[2][i]);
          sums[3][i] += slope, sums[4][i] += weighted;
        }
      });
    });
  } else {
    queue.for_each([&](int, const auto& values) {
#pragma unroll
      for (int i = 0; i < kLanes<T>; ++i) sums[0][i] = fmaf(values[0][i], values[1][i], sums[0][i]);
    });
  }
  add_up_rows(excitation.tiles, share, sums, totals);
  if (share.channel < 0) return;
  grad_logits[share.split_entry()] = gate_gradient(excitation.hard_gate, logit, totals[0]);
  if constexpr (kPending)
    pending_sums[share.split_entry()] = {totals[1], totals[2], totals[3], totals[4]};
}

// Calls `function(T{}, is_pending)`, with the flag as std::bool_constant.
template <class Function>
void with_variant(const Excitation& excitation, const ExcitationInput& input, Function function) {
  with_type(excitation.dtype, [&](auto element) {
    with_flag(input.is_pending, [&](auto is_pending) { function(element, is_pending); });
  });
}

}  // namespace

void launch_squeeze(const Stream& stream, const Excitation& excitation,
                    const ExcitationInput& input, const ExcitationState& state) {
  with_variant(excitation, input, [&](auto element, auto is_pending) {
    launch<squeeze_kernel<decltype(element), is_pending()>>(stream, excitation.blocks(), kThreads,
                                                            0, excitation, input, state.squeezed);
  });
}

void launch_excite(const Stream& stream, const Excitation& excitation, const ExcitationInput& input,
                   const ExcitationState& state, const float* grad_means, void* output) {
  with_variant(excitation, input, [&](auto element, auto is_pending) {
    launch<excite_kernel<decltype(element), is_pending()>>(
        stream, excitation.blocks(), kThreads, 0, excitation, input,
        static_cast<const float*>(state.exciting), grad_means, static_cast<uint4*>(output));
  });
}

void launch_squeeze_backward(const Stream& stream, const Excitation& excitation,
                             const ExcitationInput& input, const void* grad_output,
                             const ExcitationState& state, const ExcitationState& gradients,
                             const PendingSums& sums) {
  with_variant(excitation, input, [&](auto element, auto is_pending) {
    launch<squeeze_backward_kernel<decltype(element), is_pending()>>(
        stream, excitation.blocks(), kThreads, 0, excitation, input, grad_output,
        static_cast<const float*>(state.exciting), gradients.squeezed,
        static_cast<float4*>(sums.of_splits));
  });
}

}  // namespace fcb
