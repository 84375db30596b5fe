// Repeats small matrices along the diagonals of larger ones, which are otherwise zeros.
#pragma once

#include "common/stream.h"
#include "common/types.h"

namespace fcb {

struct BlockDiagonals {
  static constexpr int kMaxMatrices = 3;

  // Both are dense and aligned, and a row of the source is whole vectors.
  struct Matrix {
    const void* source;
    void* target;
    int32_t rows, vectors;  // Of the source.
  };

  int32_t repeats, count;
  Matrix matrices[kMaxMatrices];
};

void launch_block_diagonals(const Stream& stream, const BlockDiagonals& diagonals);

}  // namespace fcb
