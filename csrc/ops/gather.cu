// A thread writes one vector of a few rows. Where a term fills that with a vector of its source, it
// is one load. Otherwise the lanes are loaded one by one, and neighbours share them in the L1
// cache.
#include "common/elements.cuh"
#include "common/launch.cuh"
#include "ops/gather.h"

namespace fcb {
namespace {

constexpr int kThreads = 256, kRows = 4;

// The target's vectors, as `band` rows that the threads take kRows times over.
struct Grid {
  Divisor vectors;
  int32_t band;
};

template <class T>
class Column {
 public:
  __device__ Column(int first, int row, int band, int rows) : first_(first) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      rows_[r] = min(row + r * band, rows - 1);
#pragma unroll
      for (float& sum : sums_[r]) sum = -0.f;  // Adding to it changes no bit.
    }
  }

  __device__ bool meets(const Gathering::Term& term) const {
    return first_ + kLanes<T> > term.first &&
           first_ <= term.first + (term.count - 1) * term.step.value;
  }

  __device__ __forceinline__ void add(const Gathering::Term& term) {
    const int distance = first_ - term.first;
    const bool is_run = term.step.value * term.source_step == 1 && distance >= 0 &&
                        distance + kLanes<T> <= term.count;
    const int column = term.source_first + distance;
    is_run && (column | term.pitch) % kLanes<T> == 0 ? add_vectors(term, column) : add_lanes(term);
  }

  __device__ __forceinline__ void write(const Gathering& params, int row, int band) const {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (row + r * band >= params.rows) break;
      T* const target = static_cast<T*>(params.target) + int64_t{rows_[r]} * params.pitch + first_;
      if (params.pitch % kLanes<T> == 0) {
        *reinterpret_cast<uint4*>(target) = pack<T>(sums_[r]);
        continue;
      }
#pragma unroll
      for (int i = 0; i < kLanes<T>; ++i) {
        if (first_ + i < params.end) target[i] = static_cast<T>(sums_[r][i]);
      }
    }
  }

 private:
  __device__ const T* source_row(const Gathering::Term& term, int r) const {
    return static_cast<const T*>(term.source) + int64_t{rows_[r]} * term.pitch;
  }

  __device__ __forceinline__ void add_vectors(const Gathering::Term& term, int column) {
    uint4 vectors[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      vectors[r] = *reinterpret_cast<const uint4*>(source_row(term, r) + column);
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      float values[kLanes<T>];
      unpack<T>(vectors[r], values);
#pragma unroll
      for (int i = 0; i < kLanes<T>; ++i) sums_[r][i] += values[i];
    }
  }

  __device__ __forceinline__ void add_lanes(const Gathering::Term& term) {
    T values[kRows][kLanes<T>];
#pragma unroll
    for (int i = 0; i < kLanes<T>; ++i) {
      const int distance = first_ + i - term.first, index = term.step.divide(max(distance, 0));
      const bool is_sent = index * term.step.value == distance && index < term.count;
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        values[r][i] = static_cast<T>(-0.f);
        if (is_sent)
          values[r][i] = source_row(term, r)[term.source_first + index * term.source_step];
      }
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
#pragma unroll
      for (int i = 0; i < kLanes<T>; ++i) sums_[r][i] += static_cast<float>(values[r][i]);
    }
  }

  const int first_;
  int rows_[kRows];
  float sums_[kRows][kLanes<T>];
};

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    gather_kernel(const __grid_constant__ Gathering params, const Grid grid) {
  const int index = blockIdx.x * kThreads + threadIdx.x, row = grid.vectors.divide(index);
  const int first = params.begin + (index - row * grid.vectors.value) * kLanes<T>;
  Column<T> column(first, row, grid.band, params.rows);
  wait_for_previous_kernel();
  if (row >= grid.band) return;
#pragma unroll 1
  for (int i = 0; i < params.term_count; ++i) {
    const Gathering::Term& term = params.terms[i];
    if (!column.meets(term)) continue;
    if (!term.source) return;
    column.add(term);
  }
  column.write(params, row, grid.band);
}

}  // namespace

void launch_gather(const Stream& stream, const Gathering& gathering) {
  with_type(gathering.dtype, [&](auto element) {
    using T = decltype(element);
    const Grid grid{Divisor(ceil_div(gathering.end - gathering.begin, kLanes<T>)),
                    ceil_div(gathering.rows, kRows)};
    launch<gather_kernel<T>>(stream, ceil_div(grid.band * grid.vectors.value, kThreads), kThreads,
                             0, gathering, grid);
  });
}

}  // namespace fcb
