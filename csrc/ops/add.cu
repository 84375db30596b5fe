// A thread adds a few vectors, and the first threads also add what is left after the last vector.
// Each element is read and written by the same thread, which is why the sum may be in place.
#include "common/elements.cuh"
#include "common/launch.cuh"
#include "ops/add.h"

namespace fcb {
namespace {

constexpr int kThreads = 256, kInFlight = 2;

template <class T>
__global__ void __launch_bounds__(kThreads)
    add_kernel(int64_t elements, const T* first, const T* second, T* sum) {
  const int64_t vectors = elements / kLanes<T>;
  const int64_t start = int64_t{blockIdx.x} * kThreads * kInFlight + threadIdx.x;
  uint4 firsts[kInFlight] = {}, seconds[kInFlight] = {};
  wait_for_previous_kernel();
#pragma unroll
  for (int k = 0; k < kInFlight; ++k) {
    const int64_t index = start + k * kThreads;
    if (index < vectors) firsts[k] = reinterpret_cast<const uint4*>(first)[index];
    if (index < vectors) seconds[k] = reinterpret_cast<const uint4*>(second)[index];
  }
#pragma unroll
  for (int k = 0; k < kInFlight; ++k) {
    const int64_t index = start + k * kThreads;
    float sums[kLanes<T>], terms[kLanes<T>];
    unpack<T>(firsts[k], sums);
    unpack<T>(seconds[k], terms);
#pragma unroll
    for (int i = 0; i < kLanes<T>; ++i) sums[i] += terms[i];
    if (index < vectors) reinterpret_cast<uint4*>(sum)[index] = pack<T>(sums);
  }
  const int64_t tail = vectors * kLanes<T> + start;
  if (tail < elements) {
    sum[tail] = static_cast<T>(static_cast<float>(first[tail]) + static_cast<float>(second[tail]));
  }
}

}  // namespace

void launch_add(const Stream& stream, DType dtype, int64_t elements, const void* first,
                const void* second, void* sum) {
  with_type(dtype, [&](auto element) {
    using T = decltype(element);
    launch<add_kernel<T>>(stream, ceil_div<int64_t>(elements, kThreads * kInFlight * kLanes<T>),
                          kThreads, 0, elements, static_cast<const T*>(first),
                          static_cast<const T*>(second), static_cast<T*>(sum));
  });
}

}  // namespace fcb
