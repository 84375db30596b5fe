// The launches of the Gram route, around the convolution that it shares with `folded`.
#pragma once

#include "addresses.h"
#include "kernels.h"
#include "plan.h"

namespace fcb {

// Leaves the partial moments of y at the start of `workspace`.
void gram_forward(const Gram& gram, const Queue& queue, Address input, Address weight,
                  Address statistics, Address workspace);

void gram_backward(const Plan& plan, const Queue& queue, const Backward& backward,
                   const Operands& operands, Address statistics, Address workspace);

}  // namespace fcb
