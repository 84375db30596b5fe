#pragma once

#include "program/program.h"

namespace fcb {

// Has forward's outputs take the place of residuals that nothing reads afterwards.
void overwrite_residuals(Program& program);

}  // namespace fcb
