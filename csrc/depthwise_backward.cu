// The backward of a depthwise convolution, BatchNorm's gradient included, in one pass.
// conv/depthwise_tile.cuh has the layout, and bn_backward.cu the formula for grad_y.
//
// A step first turns a row of grad_output and y into grad_y, which goes into a ring of the last few
// rows in shared memory, as float32. Then each thread takes its run of the step's input rows. Both
// gradients pair an input pixel with the same window of grad_y, so one load serves the two:
//
//   grad_input[pixel] += weight[tap] grad_y[pixel - tap]
//   grad_weight[tap] += input[pixel] grad_y[pixel - tap]
//
// A strip is one of input columns here. Only grad_y is formed twice where two strips meet.
#include "common/activation.cuh"
#include "common/normalization.cuh"
#include "conv/depthwise_tile.cuh"

namespace fcb {
namespace {

using namespace depthwise;

constexpr int kFloatCellBytes = Tiling::kFloatCellBytes;

// BatchNorm's and the activation's backward for a thread's two channels.
class GradientFormer {
 public:
  __device__ GradientFormer(const Backward& backward, int channel) : backward_(backward) {
    const auto* corrections = static_cast<const float2*>(backward.workspace);
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      affine_[c] = channel_affine(backward.norm, channel + c);
      correction_[c] = backward.batch_statistics ? corrections[channel + c] : float2{};
    }
  }

  // Turns a run of grad_output into grad_y.
  __device__ __forceinline__ void form(int sample, const float2 (&y)[kRun],
                                       float2 (&gradient)[kRun]) const {
    const Normalization& norm = backward_.norm;
    float d[2 * kRun], z[2 * kRun], g[2 * kRun];
#pragma unroll
    for (int i = 0; i < 2 * kRun; ++i) {
      const Affine& affine = affine_[i % 2];
      g[i] = i % 2 ? gradient[i / 2].y : gradient[i / 2].x;
      d[i] = (i % 2 ? y[i / 2].y : y[i / 2].x) - affine.mean;
      z[i] = fmaf(d[i], affine.gain, affine.shift);
    }
    float gain[2] = {affine_[0].gain, affine_[1].gain};
    if (norm.sample_scale.data) {
      const float scale = load(norm.sample_scale, sample);
      gain[0] *= scale, gain[1] *= scale;
#pragma unroll
      for (float& value : z) value *= scale;
    }
    with_activation(norm, [&](auto activation) {
#pragma unroll
      for (int i = 0; i < 2 * kRun; ++i) g[i] = activation.gradient(z[i], g[i]);
    });
    if (backward_.batch_statistics) {
#pragma unroll
      for (int i = 0; i < 2 * kRun; ++i) {
        g[i] = fmaf(gain[i % 2], g[i], -fmaf(correction_[i % 2].y, d[i], correction_[i % 2].x));
      }
    } else {
#pragma unroll
      for (int i = 0; i < 2 * kRun; ++i) g[i] *= gain[i % 2];
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) gradient[i] = {g[2 * i], g[2 * i + 1]};
  }

 private:
  const Backward& backward_;
  Affine affine_[2];
  float2 correction_[2];
};

// Where this thread's run starts in the first row of the ring of grad_y. A row is [16 channels]
// [column], so that a window's columns are a constant apart however wide the slice is.
__device__ __forceinline__ uint32_t gradient_address(const Tiling& tiling, const Place& place) {
  const int cell = Tiling::kMarginCells +
                   place.pair / Tiling::kCellPairs * tiling.gradient_pitch() + place.run * kRun;
  return shared_address(shared_memory()) + tiling.stages * tiling.stage_bytes +
         cell * kFloatCellBytes + place.pair % Tiling::kCellPairs * sizeof(float2);
}

// Adds one row of the filter's share to both gradients. `mask` marks the window's columns that
// exist. The others hold anything, and are left out rather than zeroed, as the input may be
// infinite.
template <int kSize, int kStride>
__device__ __forceinline__ void add_filter_row(uint32_t window, uint32_t mask,
                                               const float2 (&weights)[kSize],
                                               const float2 (&x)[kRun * kStride],
                                               float2 (&grad_weights)[kSize],
                                               float2 (&grad_x)[kRun * kStride]) {
  constexpr DepthwiseFilter kFilter{kSize, kStride};
#pragma unroll
  for (int column = 0; column < kRun + kFilter.overhang(); ++column) {
    const float2 grad_y = load_shared_pair(window + column * kFloatCellBytes);
#pragma unroll
    for (int tap = 0; tap < kSize; ++tap) {
      const int i = column * kStride + tap + kFilter.phase() - (kSize - 1);
      if (i < 0 || i >= kRun * kStride) continue;
      add_product_if(mask, column, weights[tap].x, grad_y.x, grad_x[i].x);
      add_product_if(mask, column, x[i].x, grad_y.x, grad_weights[tap].x);
      add_product_if(mask, column, weights[tap].y, grad_y.y, grad_x[i].y);
      add_product_if(mask, column, x[i].y, grad_y.y, grad_weights[tap].y);
    }
  }
}

// Adds up the block's runs in a fixed order. `partials` is [partial][tap][channel].
template <int kSize>
__device__ __forceinline__ void write_partial(const Place& place, int channels,
                                              const float2 (&grad_weights)[kSize][kSize],
                                              float* partials) {
  constexpr int kTaps = kSize * kSize;
  float2* space = reinterpret_cast<float2*>(shared_memory());  // [tap][run][pair]
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) {
    space[tap * blockDim.x + threadIdx.x] = grad_weights[tap / kSize][tap % kSize];
  }
  __syncthreads();
  if (place.channel() >= channels) return;
  for (int tap = place.run; tap < kTaps; tap += place.runs) {
    const float2* terms = space + tap * blockDim.x + place.pair;
    float2 sum = terms[0];
#pragma unroll 1
    for (int run = 1; run < place.runs; ++run) {
      sum.x += terms[run * place.pairs].x, sum.y += terms[run * place.pairs].y;
    }
    float* target = partials + (own_partial() * kTaps + tap) * channels + place.channel();
    *reinterpret_cast<float2*>(target) = sum;
  }
}

template <int kSize, int kStride>
constexpr int kMaxThreads = DepthwiseFilter{kSize, kStride}.backward_threads();

// A stage holds `kStride` rows of the input, then one of y and one of grad_output. The ring of
// grad_y follows the stages.
template <class T, int kSize, int kStride>
__global__ void __launch_bounds__(kMaxThreads<kSize, kStride>, 1)
    depthwise_backward_kernel(const __grid_constant__ DepthwiseConv conv,
                              const __grid_constant__ Backward backward,
                              const __grid_constant__ ConvGradients gradients) {
  constexpr DepthwiseFilter kFilter{kSize, kStride};
  constexpr int kHalo = kFilter.halo(), kInRun = kRun * kStride;
  const DepthwiseShape& shape = conv.shape;
  const Tiling& tiling = conv.backward;
  const int channels = shape.out_channels;
  const Place place(tiling);

  // The strip's input columns, and the output columns that they reach.
  const int in_origin = blockIdx.y * tiling.strip_width - kFilter.indent(shape.padding_width);
  const int out_origin =
      (in_origin + shape.padding_width + kFilter.phase() - (kSize - 1)) / kStride;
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
      if (!gradients.weight.data || !owns(step, r)) continue;
      in_rows.copy(conv.input, step.sample * shape.in_height + in_row(step, r), input_row(step, r));
    }
  };

  Walk walk(tiling, kHalo);
  in_rows.clear_padding(tiling.runs * kInRun);
  wait_for_previous_kernel();
  walk.start(fetch);
  float2 weights[kSize][kSize], grad_weights[kSize][kSize] = {};
  load_weights<T>(conv, place, gradients.input, weights);
  const GradientFormer former(backward, min(place.channel(), channels - 2));

  const uint32_t formed = pinned(gradient_address(tiling, place));
  const uint32_t window = pinned(formed + (out_origin - out_columns.first) * kFloatCellBytes);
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
        store_shared_pair(formed + slots[0] + i * kFloatCellBytes, gradient[i]);
      }
    }
    __syncthreads();  // A window reaches into the neighbouring runs.

#pragma unroll
    for (int r = 0; r < kStride; ++r) {
      if (!owns(step, r)) continue;
      float2 x[kInRun], grad_x[kInRun] = {};
      in_rows.read(input_row(step, r), x);
#pragma unroll
      for (int j = 0; r + j * kStride < kSize; ++j) {
        const int tap_row = r + j * kStride;
        if (within(step.index - j, shape.out_height)) {
          add_filter_row<kSize, kStride>(window + slots[j], mask, weights[tap_row], x,
                                         grad_weights[tap_row], grad_x);
        }
      }
      if (!gradients.input) continue;
      uint32_t words[kInRun];
#pragma unroll
      for (int i = 0; i < kInRun; ++i) words[i] = pack_pair<T>(grad_x[i].x, grad_x[i].y);
      writer.write(step.sample * shape.in_height + in_row(step, r), words);
    }
  });

  if (gradients.weight.data) {
    write_partial(place, channels, grad_weights, static_cast<float*>(gradients.workspace));
  }
}

constexpr int kMergedValues = 32;  // Of one block: a 128-byte line of each partial.
constexpr int kMergeLanes = kMergedValues / 4;
constexpr int kMergeRows = 32;
constexpr int kMergeBlockThreads = kMergeRows * kMergeLanes;

// Each row of kMergeLanes threads adds up every kMergeRows-th partial, then one warp the rows.
__global__ void __launch_bounds__(kMergeBlockThreads)
    merge_weights_kernel(const __grid_constant__ ConvGradients gradients, int partials, int size,
                         int channels) {
  __shared__ float4 sums[kMergeRows][kMergeLanes];
  const int values = size * size * channels;
  const int row = threadIdx.x / kMergeLanes, lane = threadIdx.x % kMergeLanes;
  const int vector = blockIdx.x * kMergeLanes + lane;
  const float4* terms = static_cast<const float4*>(gradients.workspace) + vector;

  wait_for_previous_kernel();
  float4 sum = {};
  if (vector < values / 4) {
#pragma unroll 4
    for (int partial = row; partial < partials; partial += kMergeRows) {
      const float4 term = terms[int64_t{partial} * (values / 4)];
      sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
    }
  }
  sums[row][lane] = sum;
  __syncthreads();

  const int value = blockIdx.x * kMergedValues + threadIdx.x;
  if (threadIdx.x >= kMergedValues || value >= values) return;
  float total = 0;
#pragma unroll
  for (const auto& row_sums : sums) total += reinterpret_cast<const float*>(row_sums)[threadIdx.x];
  const int tap = value / channels, channel = value % channels;
  const Strides& strides = gradients.weight_strides;
  const int64_t index =
      channel * strides.outer + tap / size * strides.row + tap % size * strides.column;
  store(gradients.weight, index, total);
}

}  // namespace

void launch_depthwise_backward(const Queue& queue, const DepthwiseConv& conv,
                               const Backward& backward, const ConvGradients& gradients) {
  if (!gradients.input && !gradients.weight.data) return;
  with_variant(conv, [&](auto element, auto size, auto stride) {
    using T = decltype(element);
    launch_tiled<depthwise_backward_kernel<T, size(), stride()>>(queue, conv.backward, conv,
                                                                 backward, gradients);
    if (!gradients.weight.data) return;
    const int channels = conv.shape.out_channels;
    launch<merge_weights_kernel>(queue, ceil_div(size() * size() * channels, kMergedValues),
                                 kMergeBlockThreads, 0, gradients, conv.backward.partials(), size(),
                                 channels);
  });
}

}  // namespace fcb
