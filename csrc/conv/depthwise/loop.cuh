// The depthwise fprop's main loop. conv/depthwise/tile.cuh has the layout.
//
// A thread reads and unpacks its window of each input row once, and adds it to every output row
// that it reaches. Those rows' sums stay in registers and move up by one each step, for free: the
// step's first multiply-add reads a sum from its old place and writes it to the new one.
#pragma once

#include "conv/depthwise/expansion.cuh"
#include "conv/depthwise/prologue.cuh"
#include "conv/depthwise/tile.cuh"

namespace fcb::depthwise {

template <class T, int kSize, int kStride, DepthwiseInput kInput>
class FpropLoop {
  static constexpr bool kExpands = kInput == DepthwiseInput::kNarrow;
  static constexpr bool kPending = kInput == DepthwiseInput::kPending;
  using Input = std::conditional_t<kExpands, ExpandedRows<T, kStride>, StagedRows<T, kStride>>;
  static constexpr int kHalo = DepthwiseFilter{kSize, kStride}.halo();
  static constexpr int kWindow = DepthwiseFilter{kSize, kStride}.span(kRun);
  // Only here do the taps of rows outside the output cost more than the branches around them.
  static constexpr bool kSkipsRows = kSize == 5 && kStride == 1;

 public:
  __device__ explicit FpropLoop(const DepthwiseConv& conv)
      : conv_(conv),
        shape_(conv.shape),
        tiling_(conv.fprop),
        place_(tiling_),
        lead_(filter().lead(shape_.padding_height)),
        input_(make_input()),
        writer_(place_, conv.output, shape_.out_channels, shape_.out_width,
                strip().first + place_.run * kRun, strip()),
        walk_(tiling_, kHalo),
        finisher_(conv.pending, tiling_) {}

  __device__ const Place& place() const { return place_; }

  // A bit for each column of its run that this thread writes.
  __device__ uint32_t mask() const { return writer_.mask(); }

  // Waits for the previous kernel, and starts the first copies.
  __device__ __forceinline__ void start() {
    if constexpr (kExpands) {
      input_.clear();
    } else {
      input_.clear_padding(strip_span());
    }
    wait_for_previous_kernel();
    walk_.start([&](const Step& step) { fetch(step); });
    load_weights<T>(conv_, place_, /*wanted=*/true, weights_);
    if constexpr (kExpands) input_.load_layer();
    if constexpr (kPending) {
      const int first = origin() + place_.run * kRun * kStride;
      finisher_.start(place_, shape_.in_channels, Columns{0, shape_.in_width}.mask(first, kWindow));
    }
  }

  // `epilogue(sample, y, words)` turns a run of y into the words to write.
  template <class Epilogue>
  __device__ __forceinline__ void run(Epilogue epilogue) {
    run(epilogue, writer_);
  }

  // The writer gets `flush()` after each of the block's barriers.
  template <class Epilogue, class Writer>
  __device__ __forceinline__ void run(Epilogue epilogue, Writer& writer) {
    float2 sums[kHalo + 1][kRun] = {};  // sums[j] is j rows below the one that the step completes.

    const auto consume = [&](const Step& step) {
      writer.flush();
      const int out_row = step.index - lead_;
      if constexpr (kExpands) {
        input_.expand(step.stage, max(-in_row(step), 0),
                      min(shape_.in_height - in_row(step), kStride));
      }
      // With a stride of 1, the last sample's bottom padding has already flushed the sums.
      if (kStride > 1 && step.index == 0) {
#pragma unroll
        for (int j = 1; j <= kHalo; ++j) {
#pragma unroll
          for (float2& sum : sums[j]) sum = {};
        }
      }
#pragma unroll
      for (int r = 0; r < kStride; ++r) {
        if (within(in_row(step) + r, shape_.in_height)) {
          float2 x[kWindow];
          input_.read(kExpands ? r : stage_row(step, r), x);
          if constexpr (kPending) finisher_.finish(x);
#pragma unroll
          for (int j = 0; j <= kHalo; ++j) {
            if (kSkipsRows && !within(out_row + j, shape_.out_height)) continue;
            if (r == 0) move_up(sums, j);
            const int tap_row = kSize - kStride * (j + 1) + r;
            if (tap_row >= 0) add_taps(weights_[tap_row], x, sums[j]);
          }
        } else if (r == 0) {
          // Adding the padding's zero keeps this a move on this path alone. The compiler would
          // rename the registers here, and move them back after every step.
#pragma unroll
          for (int j = 0; j <= kHalo; ++j) {
            move_up(sums, j);
#pragma unroll
            for (float2& sum : sums[j]) sum.x += 0, sum.y += 0;
          }
        }
      }
      if (out_row < 0 || step.turn < 0) return;
      uint32_t words[kRun];
      epilogue(step.sample, sums[0], words);
      writer.write(step.sample * shape_.out_height + out_row, words);
    };
    walk_.finish([&](const Step& step) { fetch(step); }, consume);
    writer.flush();
  }

 private:
  __device__ static constexpr DepthwiseFilter filter() { return {kSize, kStride}; }

  __device__ Columns strip() const { return own_strip(conv_); }

  // The input column under the strip's first tap.
  __device__ int origin() const { return strip().first * kStride - shape_.padding_width; }

  __device__ int strip_span() const { return filter().span(tiling_.strip_width); }

  __device__ Input make_input() const {
    const Columns columns = Columns{origin(), origin() + strip_span()}.clipped(shape_.in_width);
    if constexpr (kExpands) {
      return {conv_, place_, origin(), columns};
    } else {
      return {tiling_, place_, shape_.in_channels, shape_.in_width, origin(), columns};
    }
  }

  // The first of a step's input rows, which are the last that its output row needs.
  __device__ int in_row(const Step& step) const {
    return (step.index - lead_ - 1) * kStride + kSize - shape_.padding_height;
  }

  __device__ int stage_row(const Step& step, int r) const {
    return step.stage + r * tiling_.in_row_bytes;
  }

  __device__ __forceinline__ void fetch(const Step& step) const {
#pragma unroll
    for (int r = 0; r < kStride; ++r) {
      const int row = in_row(step) + r;
      if (within(row, shape_.in_height)) {
        input_.copy(conv_.input, step.sample * shape_.in_height + row, stage_row(step, r));
      }
    }
  }

  __device__ __forceinline__ static void move_up(float2 (&sums)[kHalo + 1][kRun], int j) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) sums[j][i] = j < kHalo ? sums[j + 1][i] : float2{};
  }

  __device__ __forceinline__ static void add_taps(const float2 (&weights)[kSize],
                                                  const float2 (&x)[kWindow],
                                                  float2 (&sums)[kRun]) {
#pragma unroll
    for (int tap = 0; tap < kSize; ++tap) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const float2 value = x[i * kStride + tap];
        sums[i] = {fmaf(weights[tap].x, value.x, sums[i].x),
                   fmaf(weights[tap].y, value.y, sums[i].y)};
      }
    }
  }

  const DepthwiseConv& conv_;
  const ConvShape32& shape_;
  const Tiling& tiling_;
  const Place place_;
  const int lead_;
  const Input input_;
  const RunWriter<kRun> writer_;
  Walk walk_;
  const InputFinisher<T> finisher_;
  float2 weights_[kSize][kSize];
};

template <int kSize, int kStride, DepthwiseInput kInput>
constexpr int kFpropThreads = DepthwiseFilter{kSize, kStride}.fprop_threads(kInput);

}  // namespace fcb::depthwise
