// The route of an upsampling.
#include "ops/upsample.h"

#include "planner/cost.h"
#include "planner/draft.h"

namespace fcb {
namespace {

// With PyTorch's roundings, which decide the nearest pixel.
Upsampling::Axis describe(Interpolation interpolation, int64_t size, int64_t out_size,
                          double factor) {
  float scale = factor > 0 ? static_cast<float>(1 / factor) : static_cast<float>(size) / out_size;
  if (interpolation == Interpolation::kLinearFromCorners) {
    scale = out_size > 1 ? static_cast<float>(size - 1) / (out_size - 1) : 0;
  }
  return {Divisor(size), Divisor(out_size), scale};
}

}  // namespace

Drafted draft_node(const Outline& outline, const Upsample& upsample) {
  constexpr int64_t kExactPositions = 1 << 22;
  const Layout out = outline.graph.values[upsample.output].layout.padded();
  Extents shape = outline.graph.values[upsample.input].layout.shape;
  shape[1] = out.shape[1];
  const Layout in = Layout::dense(out.dtype, shape, true);
  if (out.bytes() / kVectorBytes >= kIndexLimit ||
      std::max(out.shape[3], out.shape[4]) >= kExactPositions) {
    return "the image is too large";
  }
  // Where few pixels grow into many, threads of backward share each one's rows.
  const int64_t filling =
      1024 * outline.target.device.multiprocessors / (in.bytes() / kVectorBytes);
  int32_t members = 1;
  while (2 * members <= std::min({filling, out.shape[3] / shape[3], int64_t{64}})) members *= 2;
  const Interpolation interpolation = upsample.interpolation;
  const Upsampling plan{out.dtype,
                        interpolation,
                        static_cast<int32_t>(shape[0]),
                        Divisor(shape[1] / out.lanes()),
                        describe(interpolation, shape[3], out.shape[3], upsample.factors[0]),
                        describe(interpolation, shape[4], out.shape[4], upsample.factors[1]),
                        Divisor(Upsampling::kThreads / members)};

  Draft draft(outline, upsample.output, out);
  draft.decision.route = "upsample";
  const double cycles =
      kSmallKernelCycles + memory_cycles(in.bytes() + out.bytes(), draft.device());
  const BufferId input = draft.align(kForward, draft.buffer_of(upsample.input), in);
  const BufferId output = draft.output, grad_output = draft.grad_output;
  const int32_t lanes = out.lanes();
  draft.add(kForward, {"upsample",
                       cycles,
                       {input},
                       {output},
                       [=](const Frame& frame) {
                         launch_upsample(frame.stream, plan, frame.at(input), frame.at(output),
                                         frame.gap(output) / lanes);
                       },
                       {},
                       {output}});
  if (!draft.needs_grad()) return draft;

  const BufferId grad_input = draft.gradient(upsample.input, in);
  draft.add(kBackward, {"upsample_backward",
                        cycles,
                        {grad_output},
                        {grad_input},
                        [=](const Frame& frame) {
                          launch_upsample_backward(frame.stream, plan, frame.at(grad_output),
                                                   frame.gap(grad_output) / lanes,
                                                   frame.at(grad_input));
                        },
                        {},
                        {grad_output}});
  return draft;
}

}  // namespace fcb
