// The route of a mean over the image.
#include "ops/mean.h"

#include "planner/cost.h"
#include "planner/draft.h"

namespace fcb {

Drafted draft_node(const Outline& outline, const Mean& mean) {
  const DeviceFacts& device = outline.target.device;
  const Layout in = outline.graph.values[mean.input].layout.padded();
  const int64_t batch = in.shape[0], pixel_bytes = in.shape[1] * element_bytes(in.dtype);
  if (in.bytes() / kVectorBytes >= kIndexLimit) return "the image is too large";

  // Narrower tiles fill the GPU, down to a sector.
  constexpr int64_t kLeastWidth = kSectorBytes / kVectorBytes, kMostBlockBytes = 256 << 10;
  const int64_t vectors = pixel_bytes / kVectorBytes;
  const int64_t filling = batch * vectors / device.multiprocessors / kLeastWidth * kLeastWidth;
  const ImageMean plan{in.dtype, static_cast<int32_t>(batch),
                       static_cast<int32_t>(in.shape[2] * in.shape[3] * in.shape[4]),
                       ChannelTiles::of(vectors, std::clamp<int64_t>(filling, kLeastWidth,
                                                                     ChannelTiles::kMaxWidth))};
  const int64_t blocks = batch * plan.tiles.count;
  if (2 * blocks < device.multiprocessors && in.bytes() / blocks > kMostBlockBytes) {
    return "the images are few and large, so PyTorch's sum is faster";
  }

  Draft draft(outline, mean.output, Layout::dense(in.dtype, {batch, in.shape[1], 1, 1, 1}, true));
  draft.decision.route = "mean";
  const double cycles = kSmallKernelCycles + memory_cycles(in.bytes(), device);
  const BufferId input = draft.align(kForward, draft.buffer_of(mean.input), in);
  draft.add(
      kForward,
      {"mean", cycles, {input}, {draft.output}, [=, output = draft.output](const Frame& frame) {
         launch_mean(frame.stream, plan, frame.at(input), frame.at(output));
       }});
  if (!draft.needs_grad()) return draft;

  const BufferId grad_output = draft.grad_output, grad_input = draft.gradient(mean.input, in);
  draft.add(kBackward,
            {"mean_backward", cycles, {grad_output}, {grad_input}, [=](const Frame& frame) {
               launch_mean_backward(frame.stream, plan, frame.at(grad_output),
                                    frame.at(grad_input));
             }});
  return draft;
}

}  // namespace fcb
