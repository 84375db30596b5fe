// The route of a squeeze-and-excitation block.
#include "ops/excitation.h"
#include "planner/cost.h"
#include "planner/draft.h"

namespace fcb {
namespace {

ExcitationParameters parameters_at(const Frame& frame, const Buffers& ids) {
  return {frame.at(ids[0]), frame.at(ids[1]), frame.at(ids[2]), frame.at(ids[3])};
}

// What every step of the block is launched with.
struct ExciteOperands {
  Excitation plan;
  int32_t node;
  BufferId input, state;
  std::optional<NormOperands> pending;

  Buffers reads() const {
    return Buffers{input, state} + (pending ? pending->buffers() : Buffers{});
  }

  Excitation plan_at(const Frame& frame) const {
    Excitation sloped = plan;
    sloped.slope = frame.scalars[node].slope;
    return sloped;
  }
  ExcitationInput input_at(const Frame& frame) const {
    return {frame.at(input), pending.has_value(), pending ? pending->at(frame) : Normalization{}};
  }
  ExcitationState state_at(const Frame& frame, BufferId id) const {
    return {plan, frame.at<float>(id)};
  }
};

class ExciteDraft : public Draft {
 public:
  ExciteDraft(const Outline& outline, const Excite& excite, const Layout& image,
              const Excitation& plan)
      : Draft(outline, excite.output, image),
        value_(excite.input),
        image_(image),
        pass_cycles_(memory_cycles(image.bytes(), device()) + kSmallKernelCycles),
        own_{plan, outline.next_node(), kAbsent, room_for_state("state", plan)} {
    decision.route = "excitation";
    const std::tuple<const char*, ValueId, int64_t, int64_t> matrices[] = {
        {"reduce_weight", excite.reduce_weight, plan.hidden_channels, plan.channels},
        {"reduce_bias", excite.reduce_bias, plan.hidden_channels, 1},
        {"expand_weight", excite.expand_weight, plan.channels, plan.hidden_channels},
        {"expand_bias", excite.expand_bias, plan.channels, 1}};
    for (const auto& [name, id, rows, columns] : matrices) {
      const Layout layout = Layout::dense(plan.parameter_dtype, {rows, columns, 1, 1, 1}, true);
      keep(name, parameters_.emplace_back(conform(kForward, buffer_of(id), layout)));
      parameter_gradients_.push_back(gradient(id, layout));
    }
    if (const Pending* const offered = pending_of(value_, image)) {
      own_.input = offered->y, own_.pending = offered->norm;
    } else {
      keep("input", own_.input = align(kForward, buffer_of(value_), image));
    }
    add_forward();
    if (needs_grad()) add_backward();
  }

 private:
  BufferId room_for_state(const char* name, const Excitation& plan) {
    return bytes(name, plan.state_floats() * sizeof(float));
  }

  // For so many floats for each sample and channel.
  BufferId room_for_table(const char* name, int64_t floats) {
    return bytes(name, floats * own_.plan.batch * own_.plan.channels * sizeof(float));
  }

  void add_forward() {
    add(kForward, {"excitation",
                   3 * pass_cycles_,
                   own_.reads() + parameters_,
                   {own_.state, output},
                   [own = own_, parameters = parameters_, output = output](const Frame& frame) {
                     const Excitation plan = own.plan_at(frame);
                     const ExcitationInput input = own.input_at(frame);
                     const ExcitationState state = own.state_at(frame, own.state);
                     launch_squeeze(frame.stream, plan, input, state);
                     launch_gate(frame.stream, plan, parameters_at(frame, parameters), state);
                     launch_excite(frame.stream, plan, input, state, nullptr, frame.at(output));
                   },
                   {{"pending", own_.pending.has_value()}}});
  }

  void add_backward() {
    const Draft* const writer = own_.pending ? own_writer(value_, image_) : nullptr;
    const bool takes_sums = writer && writer->reduction && writer->reduction->sums;
    // The writer's own pass for the sums would not apply the gates.
    const bool leaves_gates = takes_sums && writer->gating;
    const BufferId of_splits = writer ? room_for_table("sums", 4 * own_.plan.splits) : kAbsent;
    const BufferId partials = takes_sums ? room_for_table("sums", 2) : kAbsent;
    const BufferId gates = leaves_gates ? room_for_table("gates", 2) : kAbsent;
    const BufferId workspace = room_for_state("workspace", own_.plan);
    const Buffers weights{parameters_[0], kAbsent, parameters_[2], kAbsent};
    add(kBackward,
        {"excitation_backward",
         2 * pass_cycles_,
         own_.reads() + weights + Buffers{grad_output},
         parameter_gradients_ + Buffers{workspace, of_splits, partials, gates},
         [=, own = own_, results = parameter_gradients_, g = grad_output](const Frame& frame) {
           const Excitation plan = own.plan_at(frame);
           const ExcitationState state = own.state_at(frame, own.state);
           const ExcitationState gradients = own.state_at(frame, workspace);
           const PendingSums sums{frame.at(of_splits), frame.at(partials), frame.at(gates)};
           launch_squeeze_backward(frame.stream, plan, own.input_at(frame), frame.at(g), state,
                                   gradients, sums);
           launch_gate_backward(frame.stream, plan, parameters_at(frame, weights), state, gradients,
                                sums, parameters_at(frame, results));
         },
         {{"sums", takes_sums}}});
    if (takes_sums) {
      input_work.value = value_, input_work.reduces = true, input_work.gates = gates;
      add(kBackward, merge_sums_step(*writer->reduction->sums, partials, own_.plan.batch));
    }
    if (leaves_gates) {
      gradients.emplace_back(value_, grad_output);
    } else if (needs_grad(value_)) {
      add_input_gradient(workspace);
    }
  }

  void add_input_gradient(BufferId workspace) {
    const BufferId grad_input = gradient(value_, image_);
    add(kBackward, {"excitation_gradient",
                    2 * pass_cycles_,
                    {grad_output, own_.state, workspace},
                    {grad_input},
                    [=, own = own_, g = grad_output](const Frame& frame) {
                      launch_excite(frame.stream, own.plan, {frame.at(g)},
                                    own.state_at(frame, own.state),
                                    own.state_at(frame, workspace).exciting, frame.at(grad_input));
                    }});
  }

  const ValueId value_;
  const Layout image_;
  const double pass_cycles_;
  ExciteOperands own_;
  Buffers parameters_, parameter_gradients_;
};

}  // namespace

Drafted draft_node(const Outline& outline, const Excite& excite) {
  const Layout image = outline.graph.values[excite.input].layout.padded();
  const Layout& first = outline.graph.values[excite.reduce_weight].layout;
  if (image.bytes() / kVectorBytes >= kIndexLimit) return "the image is too large";
  const auto narrow = [](int64_t size) {
    return static_cast<int32_t>(std::min(size, kIndexLimit));
  };
  const auto plan = plan_excitation(
      {image.dtype, first.dtype, excite.activation, 0, excite.hard_gate, narrow(image.shape[0]),
       narrow(image.shape[3] * image.shape[4]), narrow(image.shape[1]), narrow(first.shape[0])},
      outline.target.device);
  if (!plan) return "the weights are large, so PyTorch's products are faster";
  return Draft(ExciteDraft(outline, excite, image, *plan));
}

}  // namespace fcb
