// Drops the steps whose results nobody reads, such as the pass that a pending value spares.
#pragma once

#include "program/program.h"

namespace fcb {

void drop_unread_steps(Program& program);

}  // namespace fcb
