#include "planner/draft.h"

#include "planner/cost.h"

namespace fcb {

Step copy_step(const View& from, const View& to, const DeviceFacts& device) {
  const double cycles = 1.2 * memory_cycles(from.layout.bytes() + to.layout.bytes(), device);
  return {"copy", cycles, {from.buffer}, {to.buffer}, Copies{{from, to}}};
}

Step gather_step(Gather gather, const DeviceFacts& device) {
  const Layout& target = gather.target.layout;
  Step step{"gather", 0, {}, {gather.target.buffer}};
  int64_t channels = target.shape[1];  // That it reads or writes.
  for (const auto& [source, strand, is_in_place] : gather.terms) {
    channels += is_in_place ? -strand.count : strand.count;
    if (!is_in_place) step.reads.push_back(source.buffer);
  }
  step.cycles =
      kSmallKernelCycles + memory_cycles(1.0 * target.bytes() / target.shape[1] * channels, device);
  step.gapped = step.reads + step.writes, step.action = std::move(gather);
  return step;
}

Step merge_sums_step(BackwardOperands sums, BufferId partials, int32_t count) {
  sums.y = sums.grad_output = kAbsent, sums.partials = partials;
  return {"merge_sums", kMergeSumsCycles, sums.reads(), sums.writes() + Buffers{sums.corrections},
          [=](const Frame& frame) { launch_merge_sums(frame.stream, sums.at(frame), count); }};
}

Draft::Draft(const Outline& outline, ValueId value, const Layout& layout)
    : value(value), outline_(&outline) {
  output = tensor("output", layout);
  if (needs_grad(value)) grad_output = tensor("grad_output", layout);
}

const Buffer& Draft::buffer(BufferId id) const {
  const std::vector<Buffer>& earlier = outline_->program.buffers;
  return id < static_cast<BufferId>(earlier.size()) ? earlier[id] : buffers[id - earlier.size()];
}

BufferId Draft::buffer_of(ValueId value) const {
  return value == kAbsent ? kAbsent : outline_->buffer_of[value];
}

bool Draft::needs_grad(ValueId value) const {
  return value != kAbsent && outline_->graph.values[value].gradient;
}

const Layout& Draft::gradient_layout(ValueId value) const {
  return *outline_->graph.values[value].gradient;
}

BufferId Draft::tensor(const char* name, const Layout& layout) {
  buffers.push_back({name, layout});
  return outline_->program.buffers.size() + buffers.size() - 1;
}

BufferId Draft::bytes(const char* name, int64_t count) {
  const Extents shape{ceil_div<int64_t>(count, sizeof(float)), 1, 1, 1, 1};
  return tensor(name, Layout::dense(DType::kFloat32, shape, false));
}

BufferId Draft::room_for_sums(int64_t channels, int32_t count) {
  return bytes("sums", channels * count * 2 * sizeof(float));
}

BufferId Draft::conform(PassId pass, BufferId id, const Layout& wanted) {
  if (id == kAbsent || layout(id).agrees_with(wanted)) return id;
  const auto [begin, end] = outline_->copies.equal_range(id);
  for (auto made = begin; pass == kForward && made != end; ++made) {
    if (layout(made->second).agrees_with(wanted)) return made->second;
  }
  const View from{id, layout(id)}, to{tensor("copy", wanted), wanted};
  copy(pass, from, to);
  if (pass == kForward) copies.emplace_back(id, to.buffer);
  return to.buffer;
}

BufferId Draft::align(PassId pass, BufferId id, const Layout& wanted) {
  if (id == kAbsent) return id;
  return aligned.emplace_back(conform(pass, id, wanted));
}

void Draft::copy(PassId pass, const View& from, const View& to) {
  add(pass, copy_step(from, to, device()));
}

BufferId Draft::gradient(ValueId value, const Layout& layout) {
  if (!needs_grad(value)) return kAbsent;
  return gradients.emplace_back(value, tensor("gradient", layout)).second;
}

BufferId Draft::gradient(ValueId value) {
  return needs_grad(value) ? gradient(value, gradient_layout(value)) : kAbsent;
}

void Draft::keep(const char* name, BufferId id) {
  if (needs_grad() && id != kAbsent) decision.kept[name] = id;
}

const Draft* Draft::own_writer(ValueId value, const Layout& wanted) const {
  if (value == kAbsent || outline_->readers[value].size() != 1) return nullptr;
  const Draft* const writer = outline_->writers[value];
  return writer && layout(writer->output).agrees_with(wanted) ? writer : nullptr;
}

const Pending* Draft::pending_of(ValueId value, const Layout& wanted) const {
  const Draft* const writer = own_writer(value, wanted);
  return writer && writer->pending ? &*writer->pending : nullptr;
}

InputEdge Draft::edge_to(ValueId value, const Layout& wanted) const {
  const std::vector<int32_t>& readers = outline_->readers[value];
  const auto [own, later] = std::equal_range(readers.begin(), readers.end(), outline_->next_node());
  InputEdge edge;
  if (!needs_grad(value) || later - own != 1) return edge;
  const Layout& gradient = gradient_layout(value);
  if (gradient.dtype != wanted.dtype || gradient.shape != wanted.shape) return edge;

  edge.is_followed = own != readers.begin();
  const Draft* writer = outline_->writers[value];
  if (edge.is_followed || (writer && !layout(writer->output).agrees_with(wanted))) writer = nullptr;
  if (later != readers.end()) {
    const double pass = memory_cycles(wanted.bytes(), device());
    edge.join_cycles = writer && writer->output_join ? pass : 3 * pass + kSmallKernelCycles;
  }
  if (writer && writer->reduction) edge.reduction = &*writer->reduction;
  return edge;
}

double Draft::worth_of(double saved) const { return outline_->target.forced ? 1e6 * saved : saved; }

double Draft::cycles() const {
  double total = -worth_of(saved_cycles);
  for (const PassId pass : {kForward, kBackward}) {
    for (const Step& step : steps[pass]) {
      if (!std::holds_alternative<Copies>(step.action)) total += step.cycles;
    }
  }
  return total;
}

}  // namespace fcb
