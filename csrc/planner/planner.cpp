// Strings the nodes' drafts together: forward in their order, and backward against it.
#include "planner/planner.h"

#include <algorithm>
#include <utility>

#include "planner/batching.h"
#include "planner/directions.h"
#include "planner/draft.h"
#include "planner/gradients.h"
#include "planner/nesting.h"
#include "planner/overwriting.h"
#include "planner/pruning.h"
#include "planner/remaking.h"
#include "program/buffers.h"

namespace fcb {
namespace {

template <class T>
void append(std::vector<T>& to, std::vector<T>& from) {
  to.insert(to.end(), std::make_move_iterator(from.begin()), std::make_move_iterator(from.end()));
  from.clear();
}

void find_readers(Outline& outline) {
  const Graph& graph = outline.graph;
  outline.readers.resize(graph.values.size()), outline.writers.resize(graph.values.size());
  for (size_t index = 0; index < graph.nodes.size(); ++index) {
    for (const ValueId id : images_of(graph.nodes[index])) outline.readers[id].push_back(index);
  }
}

// Each argument's buffer has the argument's number.
void add_arguments(Outline& outline) {
  const Graph& graph = outline.graph;
  Program& program = outline.program;
  for (ValueId id = 0; id < graph.arguments; ++id) {
    Buffer& buffer = program.buffers.emplace_back(Buffer{"argument", graph.values[id].layout});
    buffer.home = Home::kGiven, buffer.is_parameter = outline.readers[id].empty();
    program.passes[kForward].given.push_back(outline.buffer_of[id] = id);
  }
}

// Leaves in the draft only what backward takes later.
void accept(Outline& outline, Draft& draft, int32_t node) {
  Program& program = outline.program;
  auto& [wanted, gradient] = outline.graph.values[draft.value];
  const Layout written = draft.layout(draft.output);
  if (draft.value != outline.graph.output() && written.shape != wanted.shape) {
    wanted = written;
    if (gradient) gradient = written;
  }
  outline.buffer_of[draft.value] = draft.conform(kForward, draft.output, wanted);
  outline.writers[draft.value] = &draft;
  outline.copies.insert(draft.copies.begin(), draft.copies.end());
  append(program.buffers, draft.buffers);
  for (const BufferId id : draft.aligned) program.buffers[id].needs_alignment = true;
  if (draft.finished != kAbsent) {
    std::vector<Step>& steps = program.passes[kForward].steps;
    steps.erase(std::find_if(steps.rbegin(), steps.rend(),
                             [&](const Step& step) {
                               return std::count(step.writes.begin(), step.writes.end(),
                                                 draft.finished);
                             })
                    .base() -
                1);
  }
  for (const PassId pass : {kForward, kUnmask}) {
    for (Step& step : draft.steps[pass]) step.node = node;
    append(program.passes[pass].steps, draft.steps[pass]);
  }
  if (draft.unmasked != kAbsent) {
    program.masked_nodes.push_back(node);
    program.passes[kUnmask].given.push_back(draft.unmasked);
  }
  program.decisions.push_back(std::move(draft.decision));
}

// A copy that only gives an argument other strides is not saved: the argument is, which costs no
// memory, and leaves the saved arena the same whatever strides the arguments have.
void repeat_reorderings(Outline& outline) {
  Program& program = outline.program;
  Buffers sources(program.buffers.size(), kAbsent);
  for (const auto [source, copy] : outline.copies) {
    const Layout &from = program.buffers[source].layout, &to = program.buffers[copy].layout;
    if (source >= outline.graph.arguments || from.dtype != to.dtype || from.shape != to.shape)
      continue;
    sources[copy] = source, program.buffers[copy].is_made_again = true;
  }
  for (Decision& decision : program.decisions) {
    for (auto& [name, id] : decision.kept) id = sources[id] == kAbsent ? id : sources[id];
  }
  for (const PassId pass : {kBackward, kUnmask}) {
    Buffers unmade = sources;
    std::vector<Step> steps;
    for (Step& step : program.passes[pass].steps) {
      program.for_each_buffer(step, [&](BufferId id) {
        const BufferId source = std::exchange(unmade[id], kAbsent);
        if (source == kAbsent) return;
        steps.push_back(copy_step({source, program.buffers[source].layout},
                                  {id, program.buffers[id].layout}, program.device));
      });
      steps.push_back(std::move(step));
    }
    program.passes[pass].steps = std::move(steps);
  }
}

}  // namespace

std::variant<Program, Obstacle> plan(Graph given, const Target& target) {
  merge_concats(given);
  Outline outline{std::move(given), target, {target.device, target.has_red_zones}};
  const Graph& graph = outline.graph;
  Program& program = outline.program;
  outline.buffer_of.resize(graph.values.size(), kAbsent);
  find_readers(outline);
  add_arguments(outline);
  std::vector<Draft> drafts;
  drafts.reserve(graph.nodes.size());  // The outline points at them.
  for (const Node& node : graph.nodes) {
    const int32_t index = drafts.size();
    Drafted drafted = std::visit([&](const auto& each) { return draft_node(outline, each); }, node);
    if (const auto* const reason = std::get_if<const char*>(&drafted))
      return Obstacle{index, *reason};
    accept(outline, drafts.emplace_back(std::get<Draft>(std::move(drafted))), index);
  }
  program.passes[kForward].given.push_back(outline.buffer_of[drafts.back().value]);
  if (drafts.back().needs_grad()) add_backward(outline, drafts);
  for (const Pass& pass : program.passes) {
    for (const BufferId id : pass.given) program.buffers[id].home = Home::kGiven;
  }
  drop_unread_steps(program);
  remake_values(program, drafts, target.forced.has_value());
  drop_unread_steps(program);  // Forward need not write what only backward reads, and makes again.
  repeat_reorderings(outline);
  nest_buffers(program);
  overwrite_residuals(program);
  batch_parameter_copies(program);
  choose_directions(program);
  lay_out_saved(program, graph.arguments);
  for (const PassId pass : {kBackward, kUnmask}) {
    program.passes[pass].given = program.saved_arguments + program.passes[pass].given;
  }
  return std::move(program);
}

}  // namespace fcb
