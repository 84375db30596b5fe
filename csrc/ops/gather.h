// Builds a matrix from columns of others: concatenation, slices, shuffles, and their gradients.
#pragma once

#include "common/stream.h"
#include "common/types.h"

namespace fcb {

// Each element of the target is the sum of what the terms send to it, or zero. Pitches are the
// elements from one row to the next. A matrix whose pitch is whole vectors is aligned to them.
struct Gathering {
  static constexpr int kMaxTerms = 48;

  // `count` columns, evenly spaced on either side. With no source they are whole vectors, no other
  // term has them, and they stay as they are.
  struct Term {
    const void* source;
    int32_t pitch;
    int32_t source_first, source_step;
    int32_t first;
    Divisor step;
    int32_t count;
  };

  DType dtype;
  void* target;
  int32_t rows, pitch;
  int32_t begin, end;  // The columns that may need writing. They begin with a vector.
  int32_t term_count;
  Term terms[kMaxTerms];
};

void launch_gather(const Stream& stream, const Gathering& gathering);

}  // namespace fcb
