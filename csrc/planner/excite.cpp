// The route of a squeeze-and-excitation block.
#include "ops/excitation.h"
#include "planner/cost.h"
#include "planner/draft.h"

namespace fcb {
namespace {

Layout dense(const Layout& layout) { return Layout::dense(layout.dtype, layout.shape, true); }

}  // namespace

Drafted draft_node(const Outline& outline, const Excite& excite) {
  const Layout image = dense(outline.graph.values[excite.input].layout);
  const Layout& first = outline.graph.values[excite.reduce_weight].layout;
  if (image.shape[1] * element_bytes(image.dtype) % kVectorBytes != 0) {
    return "a pixel is no whole number of vectors";
  }
  if (image.bytes() / kVectorBytes >= kIndexLimit) return "the image is too large";
  const auto narrow = [](int64_t size) {
    return static_cast<int32_t>(std::min(size, kIndexLimit));
  };
  const auto planned = plan_excitation(
      {image.dtype, first.dtype, excite.activation, 0, excite.hard_gate, narrow(image.shape[0]),
       narrow(image.shape[3] * image.shape[4]), narrow(image.shape[1]), narrow(first.shape[0])},
      outline.target.device);
  if (!planned) return "the weights are large, so PyTorch's products are faster";
  const Excitation plan = *planned;
  const auto with_slope = [plan, node = outline.next_node()](const Frame& frame) {
    Excitation sloped = plan;
    sloped.slope = frame.scalars[node].slope;
    return sloped;
  };

  Draft draft(outline, excite.output, image);
  draft.decision.route = "excitation";
  const double pass = memory_cycles(image.bytes(), draft.device()) + kSmallKernelCycles;
  const std::pair<const char*, ValueId> names[] = {{"reduce_weight", excite.reduce_weight},
                                                   {"reduce_bias", excite.reduce_bias},
                                                   {"expand_weight", excite.expand_weight},
                                                   {"expand_bias", excite.expand_bias}};
  Buffers parameters, gradients;
  for (const auto& [name, value] : names) {
    const Layout layout = value == kAbsent ? Layout{} : dense(outline.graph.values[value].layout);
    draft.keep(name,
               parameters.emplace_back(draft.conform(kForward, draft.buffer_of(value), layout)));
    gradients.push_back(draft.gradient(value, layout));
  }
  const BufferId input = draft.align(kForward, draft.buffer_of(excite.input), image);
  const BufferId output = draft.output, grad_output = draft.grad_output;
  const BufferId state = draft.bytes("state", plan.state_floats() * sizeof(float));
  draft.add(kForward, {"excitation",
                       3 * pass,
                       parameters + Buffers{input},
                       {state, output},
                       [=](const Frame& frame) {
                         run_excitation(frame.stream, with_slope(frame), frame.at(input),
                                        frame.at(parameters[0]), frame.at(parameters[1]),
                                        frame.at(parameters[2]), frame.at(parameters[3]),
                                        frame.at<float>(state), frame.at(output));
                       }});
  if (!draft.needs_grad()) return draft;

  draft.keep("input", input);
  const BufferId workspace = draft.bytes("workspace", plan.state_floats() * sizeof(float));
  const BufferId grad_input = draft.gradient(excite.input, image);
  draft.add(kBackward, {"excitation_backward",
                        4 * pass,
                        {input, parameters[0], parameters[2], state, grad_output},
                        gradients + Buffers{workspace, grad_input},
                        [=](const Frame& frame) {
                          run_excitation_backward(frame.stream, with_slope(frame), frame.at(input),
                                                  frame.at(parameters[0]), frame.at(parameters[2]),
                                                  frame.at<float>(state), frame.at(grad_output),
                                                  frame.at<float>(workspace), frame.at(grad_input),
                                                  frame.at(gradients[0]), frame.at(gradients[1]),
                                                  frame.at(gradients[2]), frame.at(gradients[3]));
                        }});
  return draft;
}

}  // namespace fcb
