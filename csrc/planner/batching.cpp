#include "planner/batching.h"

#include <algorithm>

namespace fcb {
namespace {

// A batch's buffers are all alive at once, and should still be in the L2 cache when they are read.
constexpr int64_t kBatchBytes = 8 << 20;

// With no backward to save them for, they add to the peak. So a small network's go in a few parts,
// unless they are little beside its largest image.
int64_t batch_bytes(const Program& program) {
  constexpr int64_t kLeastBytes = 1 << 20, kParts = 4, kSharesOfImage = 8;
  if (!program.passes[kBackward].steps.empty()) return kBatchBytes;
  int64_t casts = 0, image = 0;
  for (const Buffer& buffer : program.buffers) {
    if (buffer.is_parameter)
      casts += buffer.layout.bytes() / 2;
    else
      image = std::max(image, buffer.layout.bytes());
  }
  return std::clamp(std::max(casts / kParts, image / kSharesOfImage), kLeastBytes, kBatchBytes);
}

// Moves each copy for which `is_free` holds into the last such copy before it that has room.
template <class IsFree>
void move_forward(std::vector<Step>& steps, int64_t most_bytes, IsFree is_free) {
  std::vector<Step> batched;
  size_t open = 0;
  int64_t room = 0;
  for (Step& step : steps) {
    const auto* const copies = std::get_if<Copies>(&step.action);
    if (copies && is_free(copies->front())) {
      const Copy& copy = copies->front();
      const int64_t bytes = std::min(copy.from.layout.bytes(), copy.to.layout.bytes());
      if ((room -= bytes) >= 0) {
        Step& batch = batched[open];
        batch.cycles += step.cycles;
        batch.reads.push_back(copy.from.buffer), batch.writes.push_back(copy.to.buffer);
        std::get<Copies>(batch.action).push_back(copy);
        continue;
      }
      open = batched.size(), room = most_bytes - bytes;
    }
    batched.push_back(std::move(step));
  }
  steps = std::move(batched);
}

}  // namespace

void batch_parameter_copies(Program& program) {
  const auto is_parameter = [&](const View& view) {
    return program.buffers[view.buffer].is_parameter;
  };
  const int64_t most_bytes = batch_bytes(program);
  for (Pass& pass : program.passes) {
    move_forward(pass.steps, most_bytes, [&](const Copy& copy) { return is_parameter(copy.from); });
  }
  std::vector<Step>& backward = program.passes[kBackward].steps;
  std::reverse(backward.begin(), backward.end());
  move_forward(backward, most_bytes, [&](const Copy& copy) { return is_parameter(copy.to); });
  std::reverse(backward.begin(), backward.end());
}

}  // namespace fcb
