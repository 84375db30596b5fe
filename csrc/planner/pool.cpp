// The routes of the max pool and the average pool.
#include "ops/pool.h"

#include "planner/cost.h"
#include "planner/draft.h"
#include "sweep/tiling.h"

namespace fcb {
namespace {

std::variant<Windows, const char*> plan_windows(const Pool& pool, const Layout& in,
                                                const Layout& out, const DeviceFacts& device) {
  constexpr int64_t kLargestKernel = 15;  // A byte names a tap.
  constexpr int64_t kLargestStride = 64;  // A thread of backward writes its square.
  const int64_t pixel_bytes = in.shape[1] * element_bytes(in.dtype);
  const int64_t vectors = pixel_bytes / kVectorBytes;
  if (std::max(in.bytes(), out.bytes()) / kVectorBytes >= kIndexLimit)
    return "the image is too large";

  Windows plan{in.dtype, static_cast<int32_t>(in.shape[0])};
  int64_t cells = in.shape[0];
  for (const int axis : {1, 2}) {
    const Axis& window = pool.axes[axis];
    const int64_t size = in.shape[2 + axis];
    if (window.kernel > kLargestKernel || window.stride > std::min(kLargestStride, size)) {
      return "the window or its stride is too large";
    }
    Windows::Axis& planned = *(axis == 1 ? &plan.height : &plan.width);
    planned.size = size, planned.kernel = window.kernel;
    planned.stride = Divisor(window.stride), planned.padding = window.pad_before;
    planned.out_size = Divisor(out.shape[2 + axis]);
    planned.cells = Divisor(ceil_div(size + window.pad_before, window.stride));
    cells *= planned.cells.value;
  }
  if (cells * vectors >= kIndexLimit) return "the image is too large";

  constexpr int64_t kBlocksPerSm = 24, kMostTurns = 8;
  plan.tiles = ChannelTiles::of(vectors), plan.vectors = Divisor(vectors);
  const int64_t blocks = out.bytes() / kVectorBytes / ChannelTiles::kThreads;
  plan.turns = std::clamp<int64_t>(blocks / (kBlocksPerSm * device.multiprocessors), 1, kMostTurns);
  return plan;
}

// Only winners get a gradient, so the writer's sums can be gathered from tensors of the output's
// size. A dgrad that reads the output may gather them in turn.
void add_writers_sums(Draft& draft, BackwardOperands sums, BufferId winning_y) {
  const Layout out = draft.layout(draft.output);
  LayerFacts facts{out.dtype};
  facts.shape.batch = out.shape[0], facts.shape.out_channels = out.shape[1];
  facts.shape.out_height = out.shape[3], facts.shape.out_width = out.shape[4];
  facts.channels_last = true;
  const Sweep& sweep = sums.constants.sweep = plan_sweep(facts, draft.device()).value();
  sums.y = winning_y, sums.grad_output = draft.grad_output;

  const double cycles = memory_cycles(2.0 * out.bytes(), draft.device()) + kSmallKernelCycles;
  draft.reduction = {cycles};
  draft.reduction->sums = sums;
  sums.partials = draft.bytes("sums", out.shape[1] * sweep.partials() * 2 * sizeof(float));
  draft.add(kBackward,
            {"sums", cycles, sums.reads(), sums.writes() + Buffers{sums.corrections, sums.partials},
             [=](const Frame& frame) { launch_sums(frame.stream, sums.at(frame)); }});
}

// Where the windows tile the image, a dgrad that follows can add the output's gradient as it is.
void offer_cells(Draft& draft, const Windows& plan, const Pool& pool, const Layout& in) {
  const Windows::Axis &height = plan.height, &width = plan.width;
  for (const Windows::Axis& axis : {height, width}) {
    if (axis.kernel != axis.stride.value || axis.padding || axis.size % axis.kernel != 0) return;
  }
  const int32_t cell = height.kernel * width.kernel;
  if (cell == 1 || width.out_size.value > kBoxSize || !draft.edge_to(pool.input, in).is_followed)
    return;
  draft.input_work.value = pool.input;
  draft.input_work.subsampled = {
      draft.grad_output,
      {Divisor(height.size * width.size), Divisor(width.size), height.stride, width.stride,
       /*sees_cells=*/true, 1.f / (pool.divisor ? pool.divisor : cell)}};
}

void add_average_pool(Draft& draft, const Windows& plan, const Pool& pool, const Layout& in,
                      double cycles) {
  draft.decision.route = "average_pool";
  const Average average{pool.counts_padding, pool.divisor};
  const BufferId input = draft.align(kForward, draft.buffer_of(pool.input), in);
  const BufferId output = draft.output, grad_output = draft.grad_output;
  draft.add(kForward, {"average_pool", cycles, {input}, {output}, [=](const Frame& frame) {
                         launch_average_pool(frame.stream, plan, average, frame.at(input),
                                             frame.at(output));
                       }});
  if (!draft.needs_grad()) return;
  const BufferId grad_input = draft.gradient(pool.input, in);
  draft.add(kBackward,
            {"average_pool_backward", cycles, {grad_output}, {grad_input}, [=](const Frame& frame) {
               launch_average_pool_backward(frame.stream, plan, average, frame.at(grad_output),
                                            frame.at(grad_input));
             }});
  offer_cells(draft, plan, pool, in);
}

void add_max_pool(Draft& draft, const Windows& plan, const Pool& pool, const Layout& in,
                  double cycles) {
  draft.decision.route = "max_pool";
  const Pending* pending = takes_pending(pool) ? draft.pending_of(pool.input, in) : nullptr;
  if (pending && !clamps(pending->norm.activation)) pending = nullptr;
  const Reduction* const offered = pending ? draft.edge_to(pool.input, in).reduction : nullptr;
  const bool takes_sums = offered && offered->sums;

  const Layout out = draft.layout(draft.output);
  const auto norm = pending ? std::optional(pending->norm) : std::nullopt;
  const BufferId input =
      pending ? pending->y : draft.align(kForward, draft.buffer_of(pool.input), in);
  const BufferId output = draft.output, grad_output = draft.grad_output;
  const BufferId winners = draft.needs_grad() ? draft.bytes("winners", out.elements()) : kAbsent;
  const BufferId winning_y = takes_sums ? draft.tensor("winning_y", out) : kAbsent;
  draft.add(kForward, {"max_pool",
                       cycles,
                       Buffers{input} + (norm ? norm->buffers() : Buffers{}),
                       {output, winners, winning_y},
                       [=](const Frame& frame) {
                         const Normalization placed = norm ? norm->at(frame) : Normalization{};
                         launch_max_pool(
                             frame.stream, plan, frame.at(input), norm ? &placed : nullptr,
                             {frame.at(output), frame.at(winners), frame.at(winning_y)});
                       },
                       {{"pending", norm.has_value()}, {"sums", takes_sums}}});
  if (!draft.needs_grad()) return;

  draft.keep("winners", winners);
  if (takes_sums) {
    draft.input_work.value = pool.input, draft.input_work.reduces = true;
    add_writers_sums(draft, *offered->sums, winning_y);
  }
  const BufferId grad_input = draft.gradient(pool.input, in);
  draft.add(
      kBackward,
      {"max_pool_backward", cycles, {grad_output, winners}, {grad_input}, [=](const Frame& frame) {
         launch_max_pool_backward(frame.stream, plan, frame.at(grad_output), frame.at(winners),
                                  frame.at(grad_input));
       }});
}

}  // namespace

// Without a stride, the winners' y would be as large as y.
bool takes_pending(const Pool& pool) {
  return !pool.averages && pool.axes[1].stride * pool.axes[2].stride > 1;
}

Drafted draft_node(const Outline& outline, const Pool& pool) {
  const Layout in = outline.graph.values[pool.input].layout.padded();
  const Layout out = outline.graph.values[pool.output].layout.padded();
  const auto planned = plan_windows(pool, in, out, outline.target.device);
  if (const auto* const reason = std::get_if<const char*>(&planned)) return *reason;
  const Windows plan = std::get<Windows>(planned);

  Draft draft(outline, pool.output, out);
  const double cycles =
      kSmallKernelCycles + memory_cycles(in.bytes() + out.bytes(), draft.device());
  (pool.averages ? add_average_pool : add_max_pool)(draft, plan, pool, in, cycles);
  return draft;
}

}  // namespace fcb
