// The routes of the max pool and the average pool.
#include "ops/pool.h"

#include "planner/cost.h"
#include "planner/draft.h"
#include "sweep/tiling.h"

namespace fcb {
namespace {

Layout padded(const Outline& outline, ValueId value) {
  return outline.graph.values[value].layout.padded();
}

Sweep sweep_of_output(const Draft& draft) {
  const Layout& out = draft.layout(draft.output);
  LayerFacts facts{out.dtype};
  facts.shape.batch = out.shape[0], facts.shape.out_channels = out.shape[1];
  facts.shape.out_height = out.shape[3], facts.shape.out_width = out.shape[4];
  facts.channels_last = true;
  return plan_sweep(facts, draft.device()).value();
}

// Only winners get a gradient, so the writer's sums can be gathered from tensors of the output's
// size. A dgrad that reads the output may gather them in turn.
void add_writers_sums(Draft& draft, BackwardOperands sums, BufferId winning_y) {
  const Layout out = draft.layout(draft.output);
  const Sweep& sweep = sums.constants.sweep = sweep_of_output(draft);
  sums.y = winning_y, sums.grad_output = draft.grad_output;

  const double cycles = memory_cycles(2.0 * out.bytes(), draft.device()) + kSmallKernelCycles;
  draft.reduction = {cycles};
  draft.reduction->sums = sums;
  sums.partials = draft.room_for_sums(out.shape[1], sweep.partials());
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

// If that takes less than the writer's own step and the pool's `cycles`.
std::optional<Step> pooling_by_writer(const Draft& draft, const Windows& plan, const Pool& pool,
                                      const Layout& in, double cycles) {
  const Draft* const writer = draft.own_writer(pool.input, in);
  if (!writer || !writer->pooling) return std::nullopt;
  auto step = writer->pooling->step_for(plan, draft.output);
  const double saved = draft.worth_of(writer->pooling->saved_cycles);
  return step && step->cycles < saved + cycles ? step : std::nullopt;
}

// All that is left of forward if the writer has found the winners.
void finish_winners(Draft& draft, BufferId y, const NormOperands& norm) {
  const BufferId output = draft.output;
  const double cycles =
      memory_cycles(2.0 * draft.layout(output).bytes(), draft.device()) + kPassStartCycles;
  draft.add(kForward, {"apply",
                       cycles,
                       norm.buffers() + Buffers{y},
                       {output},
                       [=, sweep = sweep_of_output(draft)](const Frame& frame) {
                         Apply apply{sweep, norm.at(frame), frame.at(y)};
                         apply.sweep.is_backwards = frame.is_backwards,
                         apply.output = frame.at(output);
                         launch_apply(frame.stream, apply);
                       },
                       {},
                       {},
                       Direction::kEither});
}

Winners find_winners(Draft& draft, const Windows& plan, BufferId input, const Pending* pending,
                     bool takes_sums, double cycles) {
  const Layout out = draft.layout(draft.output);
  const auto norm = pending ? std::optional(pending->norm) : std::nullopt;
  const BufferId output = draft.output;
  const Winners winners{draft.needs_grad() ? draft.bytes("winners", out.elements()) : kAbsent,
                        takes_sums ? draft.tensor("winning_y", out) : kAbsent};
  draft.add(kForward, {"max_pool",
                       cycles,
                       Buffers{input} + (norm ? norm->buffers() : Buffers{}),
                       {output, winners.taps, winners.y},
                       [=](const Frame& frame) {
                         const Normalization placed = norm ? norm->at(frame) : Normalization{};
                         launch_max_pool(
                             frame.stream, plan, frame.at(input), norm ? &placed : nullptr,
                             {frame.at(output), frame.at(winners.taps), frame.at(winners.y)});
                       },
                       {{"pending", norm.has_value()}, {"sums", takes_sums}}});
  return winners;
}

void add_max_pool(Draft& draft, const Windows& plan, const Pool& pool, const Layout& in,
                  double cycles) {
  draft.decision.route = "max_pool";
  if (auto step = pooling_by_writer(draft, plan, pool, in, cycles)) {
    return draft.add(kForward, std::move(*step));
  }
  const Pending* pending = takes_pending(pool) ? draft.pending_of(pool.input, in) : nullptr;
  if (pending && !clamps(pending->norm.activation)) pending = nullptr;
  const Reduction* const offered = pending ? draft.edge_to(pool.input, in).reduction : nullptr;
  const bool takes_sums = offered && offered->sums;

  auto found = pending ? draft.own_writer(pool.input, in)->winners : std::nullopt;
  if (found) {
    finish_winners(draft, found->y, pending->norm);
  } else {
    const BufferId input =
        pending ? pending->y : draft.align(kForward, draft.buffer_of(pool.input), in);
    found = find_winners(draft, plan, input, pending, takes_sums, cycles);
  }
  if (!draft.needs_grad()) return;

  const BufferId winners = found->taps, grad_output = draft.grad_output;
  draft.keep("winners", winners);
  if (takes_sums) {
    draft.input_work.value = pool.input, draft.input_work.reduces = true;
    add_writers_sums(draft, *offered->sums, found->y);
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

std::variant<Windows, const char*> plan_windows(const Outline& outline, const Pool& pool) {
  const Layout in = padded(outline, pool.input), out = padded(outline, pool.output);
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
  plan.turns = std::clamp<int64_t>(blocks / (kBlocksPerSm * outline.target.device.multiprocessors),
                                   1, kMostTurns);
  return plan;
}

double pool_cycles(const Outline& outline, const Pool& pool) {
  const double bytes = padded(outline, pool.input).bytes() + padded(outline, pool.output).bytes();
  return kSmallKernelCycles + memory_cycles(bytes, outline.target.device);
}

// Without a stride, the winners' y would be as large as y.
bool takes_pending(const Pool& pool) {
  return !pool.averages && pool.axes[1].stride * pool.axes[2].stride > 1;
}

Drafted draft_node(const Outline& outline, const Pool& pool) {
  const Layout in = padded(outline, pool.input);
  const auto planned = plan_windows(outline, pool);
  if (const auto* const reason = std::get_if<const char*>(&planned)) return *reason;
  const Windows plan = std::get<Windows>(planned);

  Draft draft(outline, pool.output, padded(outline, pool.output));
  (pool.averages ? add_average_pool : add_max_pool)(draft, plan, pool, in,
                                                    pool_cycles(outline, pool));
  return draft;
}

}  // namespace fcb
