// Adds up the partial sums that a wgrad's blocks have left in the workspace, in a fixed order.
#pragma once

#include "common/stream.h"
#include "conv/params.h"

namespace fcb {

// Each is [rows][columns][filters][depth], and has a multiple of four values.
struct WgradPartials {
  int32_t count;
  int32_t rows, columns, filters, depth;
  bool is_transposed =
      false;        // The weight's filters are the depth here, and its channels the filters.
  int32_t gap = 0;  // Floats after each filter. Then the depth is a multiple of four.
  // Each so many partials lie along the diagonal of one matrix, whose rows that gap completes.
  int32_t stack = 1;
};

void launch_reduce_wgrad(const Stream& stream, const WgradPartials& partials,
                         ConvGradients gradients);

}  // namespace fcb
