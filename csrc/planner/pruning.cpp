#include "planner/pruning.h"

#include <algorithm>

namespace fcb {

void drop_unread_steps(Program& program) {
  std::vector<bool> is_read;
  for (const Buffer& buffer : program.buffers) is_read.push_back(buffer.home == Home::kGiven);
  for (const Decision& decision : program.decisions) {
    for (const auto& [name, id] : decision.kept) is_read[id] = true;
  }
  const auto is_wanted = [&](BufferId id) { return id != kAbsent && is_read[program.resolve(id)]; };
  for (const PassId pass : {kUnmask, kBackward, kForward}) {
    std::vector<Step>& steps = program.passes[pass].steps;
    for (size_t id = 0; pass == kForward && id < is_read.size(); ++id) {
      if (program.buffers[id].is_made_again) is_read[id] = false;
    }
    std::vector<Step> kept;
    for (auto step = steps.rbegin(); step != steps.rend(); ++step) {
      const bool is_collective = std::holds_alternative<AllReduce>(step->action);
      if (!is_collective && std::none_of(step->writes.begin(), step->writes.end(), is_wanted))
        continue;
      for (const BufferId id : step->reads) {
        if (id != kAbsent) is_read[program.resolve(id)] = true;
      }
      kept.push_back(std::move(*step));
    }
    steps.assign(std::make_move_iterator(kept.rbegin()), std::make_move_iterator(kept.rend()));
  }
}

}  // namespace fcb
