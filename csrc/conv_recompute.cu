// Convolutions that backward runs again, where forward kept no y. Their epilogues read grad_output
// and apply the activation's derivative.
#include "conv/dense/epilogue.cuh"
#include "conv/dense/loops.cuh"
#include "conv/thin/backward.cuh"
#include "functors/activation.cuh"

namespace fcb {

// ---- Thin: BatchNorm's sums ----

namespace {

template <class T, bool kWgmma>
__global__ void __launch_bounds__(kThinThreads<kWgmma, ThinPass::kSums>, 1)
    thin_sums_kernel(const __grid_constant__ ThinConv conv,
                     const __grid_constant__ Backward backward) {
  extern __shared__ __align__(128) uint4 shared[];
  const Normalization& norm = backward.norm;
  ThinLoop<T, kWgmma, ThinPass::kSums> loop(conv, shared);
  auto reader = loop.reader();
  float2 totals[2] = {};

  wait_for_previous_kernel();
  loop.prepare();
  loop.load_affines(norm);
  loop.run([&](const ThinChunk& chunk, Accumulators& y, auto&) {
    if (backward.rounds_y) round_to<T>(y);
    const float sample_scale = sample_scale_of(norm, chunk);
    const uint32_t mask = chunk.pixel_mask();
    reader.read(backward.grad_output, chunk, [&](int r, const PackedRow& grad_output) {
      const Affine affine = loop.affine(r, sample_scale);
      float2 sums[2] = {};  // Two chains hide the adder's latency.
      activation_backward<T, 8>(norm, affine, y[r], grad_output, [&](int j, float2 d, float2 g) {
        if (mask & 1u << 2 * j) sums[0] = {sums[0].x + g.x, fmaf(g.x, d.x, sums[0].y)};
        if (mask & 2u << 2 * j) sums[1] = {sums[1].x + g.y, fmaf(g.y, d.y, sums[1].y)};
      });
      totals[r].x = fmaf(sums[0].x + sums[1].x, sample_scale, totals[r].x);
      totals[r].y = fmaf(sums[0].y + sums[1].y, sample_scale, totals[r].y);
    });
  });

  float2* partials =
      static_cast<float2*>(backward.partials) + int64_t{loop.worker()} * conv.shape.out_channels;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const float2 total = add_quad(totals[r]);
    if (loop.channels.has(r) && threadIdx.x % 4 == 0) partials[loop.channels.index(r)] = total;
  }
}

}  // namespace

void launch_thin_sums(const Stream& stream, const ThinConv& conv, const Backward& backward) {
  with_16_bit_variant(conv, [&](auto element, auto wgmma) {
    launch_thin<thin_sums_kernel<decltype(element), wgmma()>>(stream, conv, backward);
  });
  launch_merge_sums(stream, backward, conv.tiling.partials());
}

// ---- Dense: the gradient behind the activation, for the Gram route ----

namespace {

template <class Loop>
__global__ void __launch_bounds__(Loop::kThreads, Loop::kBlocksPerSm)
    dense_derivative_kernel(const __grid_constant__ typename Loop::Params params,
                            const __grid_constant__ Normalization norm) {
  const auto start = [&](int channel) { return BoxNormalizer(norm, params.conv, channel); };
  Loop::run(params, start, [&](const BoxNormalizer& normalizer, const auto& box, BoxValues& z) {
    BoxValues g;
    read_values(box, g);
    normalizer.apply(z);
    with_activation(norm, [&](auto activation) {
#pragma unroll
      for (int i = 0; i < 32; ++i) g[i] = activation.gradient(z[i], g[i]);
    });
    write_values(box, g);
  });
}

}  // namespace

void launch_dense_derivative(const Stream& stream, const DenseConv& conv, const Normalization& norm,
                             const void* grad_output) {
  with_dense_loop<DenseMode::kFprop, /*kHasTaps=*/false>(conv, [&](auto* loop) {
    using Loop = std::remove_pointer_t<decltype(loop)>;
    Loop::template launch<dense_derivative_kernel<Loop>>(stream, {conv, {grad_output}}, norm);
  });
}

}  // namespace fcb
