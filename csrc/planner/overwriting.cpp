#include "planner/overwriting.h"

namespace fcb {

void overwrite_residuals(Program& program) {
  std::vector<Buffer>& buffers = program.buffers;
  std::vector<int32_t> uses_left(buffers.size());
  for (const Pass& pass : program.passes) {
    for (const Step& step : pass.steps)
      program.for_each_buffer(step, [&](BufferId id) { ++uses_left[id]; });
  }
  for (const Decision& decision : program.decisions) {
    for (const auto& [name, id] : decision.kept) ++uses_left[program.locate(id).holder];
  }
  for (const Buffer& buffer : buffers) {
    if (buffer.part_of != kAbsent) ++uses_left[buffer.part_of];
  }
  const auto is_movable = [&](BufferId id) {
    return id != kAbsent && buffers[id].home == Home::kScratch && program.locate(id).holder == id;
  };
  std::vector<bool> is_begun(buffers.size());  // An output may have held y before.
  for (const Step& step : program.passes[kForward].steps) {
    const auto [residual, output] = step.in_place;
    const bool overwrites =
        is_movable(residual) && is_movable(output) && uses_left[residual] == 1 && !is_begun[output];
    program.for_each_buffer(step, [&](BufferId id) { --uses_left[id], is_begun[id] = true; });
    if (overwrites) buffers[residual].same_as = output;
  }
}

}  // namespace fcb
