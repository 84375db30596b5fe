#include "planner/directions.h"

#include <algorithm>

namespace fcb {
namespace {

// Of what the L2 cache holds after a step, the share that the next one reads.
double reused_share(const Program& program, const Step& before, const Step& step) {
  const Buffers touched = before.reads + before.writes;
  double bytes = 0;
  for (const BufferId id : step.reads) {
    const auto is_same = [&](BufferId other) {
      return other != kAbsent && program.resolve(other) == program.resolve(id);
    };
    if (id != kAbsent && std::any_of(touched.begin(), touched.end(), is_same))
      bytes += program.buffers[id].layout.bytes();
  }
  return bytes / program.bytes_of(before);
}

}  // namespace

// A step that has no choice may go the same way as the one before. Then one link since the last
// such step has to do without the cache, and that is the one which shares the least.
void choose_directions(Program& program) {
  constexpr double kShareOfCaller = 0.25;  // A guess, as is that its kernel went forwards.
  const Step* before = nullptr;
  for (const PassId pass : {kForward, kBackward}) {
    std::vector<Step*> turnable;  // The steps behind the weakest link.
    double least = 0;
    for (Step& step : program.passes[pass].steps) {
      // Without the copies, so that no sum's order depends on the arguments' strides.
      if (std::holds_alternative<Copies>(step.action)) continue;
      if (program.bytes_of(step) < program.device.l2_bytes / 2) continue;
      const double share = before ? reused_share(program, *before, step) : kShareOfCaller;
      if (turnable.empty() || share <= least) turnable.clear(), least = share;
      const bool came_backwards = before && before->is_backwards;
      before = &step;
      if (step.direction == Direction::kEither) {
        step.is_backwards = !came_backwards, turnable.push_back(&step);
        continue;
      }
      step.is_backwards = step.direction == Direction::kBackwards;
      for (Step* const other : turnable) other->is_backwards ^= step.is_backwards == came_backwards;
      turnable.clear();
    }
  }
}

}  // namespace fcb
