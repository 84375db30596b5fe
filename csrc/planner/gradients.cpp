#include "planner/gradients.h"

#include <utility>

#include "ops/add.h"
#include "planner/cost.h"

namespace fcb {
namespace {

// What a value's readers have given so far.
struct Total {
  BufferId sum = kAbsent;
  BufferId unadded = kAbsent;  // The latest share, which some step may add on its way.
  Share subsampled;            // The sum again, while it is one such share.
  bool is_reduced = false, is_derived = false;
  BufferId gates = kAbsent;
};

class Gradients {
 public:
  Gradients(Outline& outline, ValueId output)
      : graph_(outline.graph),
        program_(outline.program),
        pass_(program_.passes[kBackward]),
        totals_(graph_.values.size()) {
    totals_[output].sum = given_ = tensor(graph_.values[output].layout);
    program_.buffers[given_].needs_alignment = true;
    pass_.given.push_back(given_);
  }

  void run(Draft& draft, int32_t node) {
    const auto& work = draft.input_work;
    if (work.join) join_input(draft);
    take_output(draft);
    for (Step& step : draft.steps[kBackward]) pass_.steps.emplace_back(std::move(step)).node = node;
    for (const auto& [value, share] : draft.gradients) {
      add(value, program_.resolve(share));
      if (value < graph_.arguments && program_.buffers[value].is_parameter) finish(value);
    }
    if (work.value == kAbsent) return;
    Total& total = totals_[work.value];
    total.is_reduced = work.reduces, total.is_derived = work.derives, total.gates = work.gates;
    if (total.unadded == kAbsent) total.subsampled = work.subsampled;
  }

  void finish_images() {
    for (ValueId value = 0; value < graph_.arguments; ++value) {
      if (totals_[value].sum != kAbsent && !program_.buffers[value].is_parameter) finish(value);
    }
  }

 private:
  // The draft's own share of its input's gradient will have all the earlier ones in it.
  void join_input(Draft& draft) {
    const ValueId value = draft.input_work.value;
    Share share = totals_[value].subsampled;
    if (share.buffer == kAbsent) {
      const Layout& wanted = *graph_.values[value].gradient;
      share.buffer = conform(sum_of(value), Layout::dense(wanted.dtype, wanted.shape, true));
    }
    const Join& join = *draft.input_work.join;
    draft.steps[kBackward][join.step] = join.with(share);
    totals_[value] = {};
  }

  void take_output(Draft& draft) {
    std::vector<Step>& steps = draft.steps[kBackward];
    Total& total = totals_[draft.value];
    const Layout wanted = layout(draft.grad_output);
    if (draft.output_join && total.unadded != kAbsent && layout(total.sum).agrees_with(wanted) &&
        layout(total.unadded).agrees_with(wanted)) {
      const Join& join = *draft.output_join;
      steps[join.step] = join.with({std::exchange(total.unadded, kAbsent)});
    }
    if (total.gates != kAbsent) steps[draft.gating->step] = draft.gating->with(total.gates);
    const BufferId sum = conform(sum_of(draft.value), wanted);
    program_.buffers[draft.grad_output].same_as = sum;
    if (total.is_derived) {
      steps.erase(steps.begin());
      program_.buffers[draft.pre_activation->derived].same_as = sum;
    }
    if (!total.is_reduced) return;
    const Reduction& reduction = *draft.reduction;
    steps.insert(steps.erase(steps.begin()), reduction.instead.begin(), reduction.instead.end());
    if (reduction.masked != kAbsent) program_.buffers[reduction.masked].same_as = sum;
  }

  Layout layout(BufferId id) const { return program_.buffers[id].layout; }

  BufferId tensor(const Layout& layout) {
    program_.buffers.push_back({"gradient", layout});
    return program_.buffers.size() - 1;
  }

  BufferId conform(BufferId id, const Layout& wanted) {
    if (id == kAbsent) throw std::logic_error("a node does not feed the graph's output");
    if (layout(id).agrees_with(wanted)) return id;
    const BufferId copy = tensor(wanted);
    pass_.steps.push_back(copy_step({id, layout(id)}, {copy, wanted}, program_.device));
    return copy;
  }

  void add(ValueId value, BufferId share) {
    Total& total = totals_[value];
    total.subsampled = {};
    if (sum_of(value) == kAbsent) {
      total.sum = share;
    } else {
      total.unadded = share;
    }
  }

  // No step reads either share afterwards, so the sum takes the place of one that is ours.
  BufferId sum_of(ValueId value) {
    Total& total = totals_[value];
    if (total.unadded == kAbsent) return total.sum;
    BufferId first = total.sum, second = std::exchange(total.unadded, kAbsent);
    const Layout& wanted = *graph_.values[value].gradient;
    if (!layout(first).agrees_with(layout(second)) || layout(first).dtype != wanted.dtype) {
      first = conform(first, wanted), second = conform(second, wanted);
    }
    const BufferId sum = first == given_ ? second : first;
    const Layout of = layout(sum);
    const double cycles = memory_cycles(3.0 * of.bytes(), program_.device);
    pass_.steps.push_back({"add", cycles, {first, second}, {sum}, [=](const Frame& frame) {
                             launch_add(frame.stream, of.dtype, of.elements(), frame.at(first),
                                        frame.at(second), frame.at(sum));
                           }});
    return total.sum = sum;
  }

  void finish(ValueId argument) {
    const BufferId sum = sum_of(argument);
    if (sum == given_) return program_.passed_gradients.push_back(argument);
    const BufferId result = conform(sum, *graph_.values[argument].gradient);
    program_.buffers[result].is_parameter = program_.buffers[argument].is_parameter;
    program_.gradients.push_back(argument);
    pass_.given.push_back(result);
  }

  const Graph& graph_;
  Program& program_;
  Pass& pass_;
  std::vector<Total> totals_;  // By ValueId.
  BufferId given_;             // The caller's gradient of the output.
};

}  // namespace

void add_backward(Outline& outline, std::vector<Draft>& drafts) {
  Gradients gradients(outline, drafts.back().value);
  for (int32_t node = drafts.size() - 1; node >= 0; --node) {
    if (drafts[node].needs_grad()) gradients.run(drafts[node], node);
  }
  gradients.finish_images();
}

}  // namespace fcb
