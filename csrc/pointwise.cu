#include "common/elements.cuh"
#include "common/launch.cuh"
#include "pointwise.h"

namespace fcb {
namespace {

constexpr int kThreads = 256, kTile = 32;

// What stands between the two products. It is one launch, whose first blocks add up the partials of
// dW and whose others transpose W.
struct Interlude {
  int32_t rows, columns;  // Of W.
  int32_t pitch, splits;  // Of the partials.
  int32_t teams;          // A power of two. They share the splits, and a thread takes four entries.
  int32_t merging_blocks;
  const float* partials;
  Vector grad_weight;
  const uint16_t* weight;
  uint16_t* transposed;
};

__device__ __forceinline__ void merge(const Interlude& of, int block) {
  __shared__ float4 sums[kThreads];
  const int lanes = kThreads / of.teams, team = threadIdx.x / lanes;
  const int entry = 4 * (block * lanes + threadIdx.x % lanes), row = entry / of.columns;
  const int offset = row * of.pitch + entry % of.columns;
  const auto add = [](float4 a, float4 b) {
    return float4{a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
  };
  float4 sum{};
#pragma unroll 4
  for (int split = team; split < (row < of.rows ? of.splits : 0); split += of.teams) {
    const float* partial = of.partials + int64_t{split} * of.rows * of.pitch + offset;
    sum = add(sum, *reinterpret_cast<const float4*>(partial));
  }
  sums[threadIdx.x] = sum;
  __syncthreads();
  if (team > 0 || row >= of.rows) return;
  for (int other = 1; other < of.teams; ++other) sum = add(sum, sums[other * lanes + threadIdx.x]);
  const float values[] = {sum.x, sum.y, sum.z, sum.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) store(of.grad_weight, entry + i, values[i]);
}

__device__ __forceinline__ void transpose(const Interlude& of, int block) {
  __shared__ uint16_t tile[kTile][kTile + 2];
  const int across = ceil_div(of.columns, kTile);
  const int top = block / across * kTile, left = block % across * kTile;
  const int warp = threadIdx.x / kTile, lane = threadIdx.x % kTile;
#pragma unroll
  for (int k = 0; k < kTile; k += kThreads / kTile) {
    const int row = min(top + warp + k, of.rows - 1), column = min(left + lane, of.columns - 1);
    tile[warp + k][lane] = of.weight[row * of.columns + column];
  }
  __syncthreads();
#pragma unroll
  for (int k = 0; k < kTile; k += kThreads / kTile) {
    if (left + warp + k < of.columns && top + lane < of.rows) {
      of.transposed[(left + warp + k) * of.rows + top + lane] = tile[lane][warp + k];
    }
  }
}

__global__ void __launch_bounds__(kThreads) interlude_kernel(const __grid_constant__ Interlude of) {
  wait_for_previous_kernel();
  const int block = blockIdx.x;
  block < of.merging_blocks ? merge(of, block) : transpose(of, block - of.merging_blocks);
}

}  // namespace

void launch_pointwise_gradients(const Queue& queue, const PointwiseGradients& plan,
                                const void* grad_y, const void* input, const void* weight,
                                const ConvGradients& gradients) {
  const PixelProduct& product = plan.of_weight;
  const int rows = product.left.channels, columns = product.right.channels;
  auto* const partials = static_cast<float*>(gradients.workspace);
  void* const transposed = static_cast<char*>(gradients.workspace) + plan.transposed_offset();
  int teams = 1, merging_blocks = 0;
  if (gradients.weight.data) {
    launch_pixel_product(queue, product, grad_y, input, nullptr, nullptr, partials);
    while (teams < 32 && 4 * teams < product.splits) teams *= 2;
    merging_blocks = ceil_div(rows * columns / 4, kThreads / teams);
  }
  const int tiles = gradients.input ? ceil_div(rows, kTile) * ceil_div(columns, kTile) : 0;
  launch<interlude_kernel>(
      queue, merging_blocks + tiles, kThreads, 0,
      Interlude{rows, columns, product.pitch(), product.splits, teams, merging_blocks, partials,
                gradients.weight, static_cast<const uint16_t*>(weight),
                static_cast<uint16_t*>(transposed)});
  if (!gradients.input) return;
  DenseConv conv = plan.of_input;
  conv.terms[0].input = grad_y, conv.terms[0].weight = transposed, conv.output = gradients.input;
  launch_dense_store(queue, conv, nullptr);
}

}  // namespace fcb
