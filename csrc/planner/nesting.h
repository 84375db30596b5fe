// Makes gathers needless. A slice becomes a part of its source, and a piece of a concatenation a
// part of that, if every step that touches it can skip the other channels.
#pragma once

#include "program/program.h"

namespace fcb {

void nest_buffers(Program& program);

}  // namespace fcb
