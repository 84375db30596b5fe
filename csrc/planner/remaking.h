// Trades a little time for memory: backward makes some values again, and forward need not save
// them.
#pragma once

#include "planner/draft.h"

namespace fcb {

// Takes the drafts' Remake offers, the cheapest for their bytes first, within a share of the time.
// Those that no step of forward reads are always taken.
void remake_values(Program& program, const std::vector<Draft>& drafts, bool takes_all);

}  // namespace fcb
