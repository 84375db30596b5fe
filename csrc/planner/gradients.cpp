#include "planner/gradients.h"

#include <set>
#include <utility>

#include "ops/add.h"
#include "ops/gather.h"
#include "planner/cost.h"

namespace fcb {
namespace {

// What a value's readers have given so far.
struct Total {
  BufferId sum = kAbsent;
  BufferId unadded = kAbsent;  // The latest share, which some step may add on its way.
  // In place of those two, once a share is some channels of a tensor. All are added at once.
  std::vector<Gather::Term> terms;
  Share subsampled;  // The sum again, while it is one such share.
  bool is_reduced = false, is_derived = false;
  BufferId gates = kAbsent;
  ProductPartials multiplied;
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
    pass_.given.push_back(given_), shared_.insert(given_);
  }

  void run(Draft& draft, int32_t node) {
    const auto& work = draft.input_work;
    node_ = node;
    if (work.join) join_input(draft);
    take_output(draft);
    for (Step& step : draft.steps[kBackward]) pass_.steps.emplace_back(std::move(step)).node = node;
    for (const auto& [value, strand] : draft.strands) {
      add(value, {view(program_.resolve(draft.grad_output)), strand});
    }
    std::set<BufferId> shares;
    for (const auto& [value, share] : draft.gradients) {
      if (!shares.insert(program_.resolve(share)).second) shared_.insert(program_.resolve(share));
    }
    for (const auto& [value, share] : draft.gradients) {
      add(value, program_.resolve(share));
      if (value < graph_.arguments && program_.buffers[value].is_parameter) finish(value);
    }
    if (work.value == kAbsent) return;
    Total& total = totals_[work.value];
    total.is_reduced = work.reduces, total.is_derived = work.derives, total.gates = work.gates;
    total.multiplied = work.multiplied;
    if (total.unadded == kAbsent && total.terms.empty()) total.subsampled = work.subsampled;
  }

  void finish_images() {
    for (ValueId value = 0; value < graph_.arguments; ++value) {
      if (graph_.values[value].gradient && !program_.buffers[value].is_parameter) finish(value);
    }
  }

 private:
  // The draft's own share of its input's gradient will have all the earlier ones in it.
  void join_input(Draft& draft) {
    const ValueId value = draft.input_work.value;
    const Join& join = *draft.input_work.join;
    Share share = totals_[value].subsampled;
    if (share.buffer == kAbsent || !join.takes(share.subsampling)) {
      const Layout& wanted = *graph_.values[value].gradient;
      share = {conform(sum_of(value), Layout::dense(wanted.dtype, wanted.shape, true))};
    }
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
    steps.erase(steps.begin());
    if (total.multiplied.buffer == kAbsent) {
      steps.insert(steps.begin(), reduction.instead.begin(), reduction.instead.end());
    } else {
      steps.front() = reduction.product->with(total.multiplied);
    }
    if (reduction.masked != kAbsent) program_.buffers[reduction.masked].same_as = sum;
  }

  Layout layout(BufferId id) const { return program_.buffers[id].layout; }

  View view(BufferId id) const { return {id, layout(id)}; }
  void append(Step step) { pass_.steps.emplace_back(std::move(step)).node = node_; }

  BufferId tensor(const Layout& layout) {
    program_.buffers.push_back({"gradient", layout});
    return program_.buffers.size() - 1;
  }

  BufferId conform(BufferId id, const Layout& wanted) {
    if (id == kAbsent) throw std::logic_error("a node does not feed the graph's output");
    if (layout(id).agrees_with(wanted)) return id;
    return copy_of(id, wanted);
  }

  BufferId copy_of(BufferId id, const Layout& wanted) {
    const BufferId copy = tensor(wanted);
    append(copy_step(view(id), {copy, wanted}, program_.device));
    return copy;
  }

  void add(ValueId value, BufferId share) {
    Total& total = totals_[value];
    const bool is_first = total.sum == kAbsent && total.terms.empty();
    // What a gather wrote may yet become a part of its source, and then only a gather can add it.
    if (!is_first &&
        (!total.terms.empty() || gathered_.count(share) || gathered_.count(total.sum))) {
      return add(value, whole(value, share));
    }
    total.subsampled = {};
    sum_of(value);
    (is_first ? total.sum : total.unadded) = share;
  }

  Gather::Term whole(ValueId value, BufferId share) const {
    const int64_t channels = graph_.values[value].layout.shape[1];
    return {view(share), {0, 1, 0, 1, std::min(channels, layout(share).shape[1])}};
  }

  void add(ValueId value, const Gather::Term& term) {
    Total& total = totals_[value];
    if (total.terms.size() == Gathering::kMaxTerms) sum_of(value);
    for (BufferId* const share : {&total.sum, &total.unadded}) {
      if (*share != kAbsent) total.terms.push_back(whole(value, std::exchange(*share, kAbsent)));
    }
    total.terms.push_back(term), total.subsampled = {};
  }

  // In the dtype and the format of the widest source, which would cost the most to convert.
  BufferId gather(ValueId value, std::vector<Gather::Term> terms) {
    Layout widest = terms.front().source.layout;
    bool is_strided = false;
    for (const auto& [source, strand, is_in_place] : terms) {
      if (source.layout.bytes() > widest.bytes()) widest = source.layout;
      is_strided |= strand.step * strand.source_step > 1;
    }
    const bool channels_last =
        is_strided || widest.agrees_with(Layout::dense(widest.dtype, widest.shape, true));
    Extents shape = graph_.values[value].layout.shape;
    const Layout target = Layout::dense(widest.dtype, shape, channels_last);
    for (Gather::Term& term : terms) {
      shape[1] = term.source.layout.shape[1];
      term.source =
          view(conform(term.source.buffer, Layout::dense(target.dtype, shape, channels_last)));
    }
    const BufferId sum = *gathered_.insert(tensor(target)).first;
    append(gather_step({view(sum), channels_last, std::move(terms)}, program_.device));
    return sum;
  }

  // No step reads either share afterwards, so the sum takes the place of one that is the value's
  // own.
  BufferId sum_of(ValueId value) {
    Total& total = totals_[value];
    if (!total.terms.empty()) return total.sum = gather(value, std::exchange(total.terms, {}));
    if (total.unadded == kAbsent) return total.sum;
    BufferId first = total.sum, second = std::exchange(total.unadded, kAbsent);
    const Layout& wanted = *graph_.values[value].gradient;
    if (!layout(first).agrees_with(layout(second)) || layout(first).dtype != wanted.dtype) {
      first = conform(first, wanted), second = conform(second, wanted);
    }
    const Layout of = layout(first);
    const BufferId sum = !shared_.count(first)    ? first
                         : !shared_.count(second) ? second
                                                  : tensor(of);
    const double cycles = memory_cycles(3.0 * of.bytes(), program_.device);
    append({"add", cycles, {first, second}, {sum}, [=](const Frame& frame) {
              launch_add(frame.stream, of.dtype, of.elements(), frame.at(first), frame.at(second),
                         frame.at(sum));
            }});
    return total.sum = sum;
  }

  void finish(ValueId argument) {
    const BufferId sum = sum_of(argument);
    if (sum == given_) return program_.passed_gradients.push_back(argument);
    const Layout& wanted = *graph_.values[argument].gradient;
    const BufferId result = shared_.count(sum) ? copy_of(sum, wanted) : conform(sum, wanted);
    program_.buffers[result].is_parameter = program_.buffers[argument].is_parameter;
    program_.gradients.push_back(argument);
    pass_.given.push_back(result);
  }

  const Graph& graph_;
  Program& program_;
  Pass& pass_;
  std::vector<Total> totals_;  // By ValueId.
  BufferId given_;             // The caller's gradient of the output.
  std::set<BufferId> shared_;  // Gradients that belong to more than one value, or to the caller.
  std::set<BufferId> gathered_;
  int32_t node_ = 0;
};

}  // namespace

void add_backward(Outline& outline, std::vector<Draft>& drafts) {
  Gradients gradients(outline, drafts.back().value);
  for (int32_t node = drafts.size() - 1; node >= 0; --node) {
    const ValueId value = drafts[node].value;
    const bool is_read = value == drafts.back().value || !outline.readers[value].empty();
    if (is_read && drafts[node].needs_grad()) gradients.run(drafts[node], node);
  }
  gradients.finish_images();
}

}  // namespace fcb
