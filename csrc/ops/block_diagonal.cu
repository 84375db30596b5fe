// A thread writes one vector.
#include <algorithm>

#include "common/launch.cuh"
#include "common/ptx.cuh"
#include "ops/block_diagonal.h"

namespace fcb {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads)
    block_diagonals_kernel(const __grid_constant__ BlockDiagonals diagonals) {
  const auto [source, target, rows, vectors] = diagonals.matrices[blockIdx.y];
  const int index = blockIdx.x * kThreads + threadIdx.x, pitch = diagonals.repeats * vectors;
  const int row = index / pitch, vector = index % pitch;
  wait_for_previous_kernel();
  if (row >= diagonals.repeats * rows) return;
  const uint4* const own =
      static_cast<const uint4*>(source) + row % rows * vectors + vector % vectors;
  static_cast<uint4*>(target)[index] = row / rows == vector / vectors ? *own : uint4{};
}

}  // namespace

void launch_block_diagonals(const Stream& stream, const BlockDiagonals& diagonals) {
  int vectors = 0;
  for (const auto& matrix : diagonals.matrices)
    vectors = std::max(vectors, matrix.rows * matrix.vectors);
  const dim3 grid(ceil_div(diagonals.repeats * diagonals.repeats * vectors, kThreads),
                  diagonals.count);
  launch<block_diagonals_kernel>(stream, grid, kThreads, 0, diagonals);
}

}  // namespace fcb
