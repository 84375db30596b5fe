// Autocast's cast of a weight. PyTorch's costs the host a dispatch and an autograd node, which a
// light network's step waits for.
#include "common/elements.cuh"
#include "common/launch.cuh"

namespace fcb {
namespace {

constexpr int kThreads = 256, kInFlight = 8;

// A parameter may be a view with any alignment, so the accesses are scalar.
template <class T>
__global__ void __launch_bounds__(kThreads) cast_kernel(const float* from, T* to, int64_t count) {
  const int64_t first = int64_t{blockIdx.x} * kThreads * kInFlight + threadIdx.x;
  float values[kInFlight];
  wait_for_previous_kernel();
#pragma unroll
  for (int k = 0; k < kInFlight; ++k) values[k] = from[min(first + k * kThreads, count - 1)];
#pragma unroll
  for (int k = 0; k < kInFlight; ++k) {
    if (first + k * kThreads < count) to[first + k * kThreads] = static_cast<T>(values[k]);
  }
}

}  // namespace

void launch_cast(const Queue& queue, const float* from, void* to, DType dtype, int64_t count) {
  with_16_bit_type(dtype, [&](auto element) {
    using T = decltype(element);
    launch<cast_kernel<T>>(queue, ceil_div<int64_t>(count, kThreads * kInFlight), kThreads, 0, from,
                           static_cast<T*>(to), count);
  });
}

}  // namespace fcb
