// Panels on sm_80 and later: cp.async brings them, and a block of four warps stores them.
//
// A panel is 64 lines of 128 bytes. A wide panel is a box, or half of one, as conv/dense/boxes.cuh
// has it. A deep one is an operand of fprop: 64 rows with a line of channels each. In float32 its
// rows p and p + 32 share the row of a wide panel, so that the same swizzle serves both.
//
// Each warp copies its own 16 lines of any panel, in four passes. So it may fill a panel again as
// soon as it has stored it.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "conv/dense/boxes.cuh"

namespace fcb::mma {

constexpr int kLineBytes = 128;

template <class T>
struct Lines {
  static constexpr int kOfRow = sizeof(T) / 2, kChannels = kLineBytes / sizeof(T);
  static constexpr int kPassRows = 4 / kOfRow;  // From a thread's row to that of its next pass.

  // The thread's line in the first pass. The lanes of each half warp also look after one each.
  __device__ static uint32_t own() { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 8; }
  __device__ static uint32_t kept() { return threadIdx.x / 32 * 16 + threadIdx.x % 16; }
  __device__ static int from_keeper(int value, int half, int pass) {
    return __shfl_sync(~0u, value, half * 16 + pass * 4 + threadIdx.x % 32 / 8);
  }

  __device__ static int wide_row(uint32_t line) { return line / kOfRow; }
  __device__ static int deep_row(uint32_t line) { return line / kOfRow + line % kOfRow * 32; }
  __device__ static int deep_channel() { return threadIdx.x % 8 * kLanes<T>; }
  // With a fresh index, an address that is needed once a tile takes no registers meanwhile.
  __device__ static int wide_channel(uint32_t thread = threadIdx.x) {
    return thread % (8 * kOfRow) * kLanes<T>;
  }

  // In one of the panels of the stage that starts at that address.
  __device__ static uint4& own_vector(uint32_t stage, int panel, int pass) {
    const uint32_t first = (own() * 8 + (threadIdx.x % 8 ^ own() / kOfRow % 8)) * kVectorBytes;
    const uint32_t offset = (stage + first) ^ (pass * kPassRows % 8 * kVectorBytes);
    return *reinterpret_cast<uint4*>(shared_at(offset) + panel * kPanelBytes +
                                     pass * 4 * kLineBytes);
  }

  // A vector of a deep panel, or of any 16-bit one, in the row `first + row`. `first` is a multiple
  // of 16 and `row` less. The vector is the lane's `own`, 0 or 1, of a `pair`. Swizzling last
  // leaves the compiler one address to keep, and not one for each pair.
  __device__ static const cute::uint128_t* vector_at(uint32_t stage, int panel, uint32_t first,
                                                     uint32_t row, uint32_t pair, uint32_t own) {
    const uint32_t line = kOfRow == 1 ? first : first % 32 * 2 + first / 32;
    const uint32_t offset = stage + (row * kOfRow * 8 + (own ^ row % 8)) * kVectorBytes;
    return reinterpret_cast<const cute::uint128_t*>(shared_at(offset ^ 2 * pair * kVectorBytes) +
                                                    panel * kPanelBytes + line * kLineBytes);
  }
};

// A thread's vector in each row of a tensor.
template <class T>
class Column {
 public:
  Column() = default;
  __device__ Column(const void* tensor, uint32_t pitch, int channel, uint32_t first_row = 0)
      : first_(reinterpret_cast<uintptr_t>(static_cast<const T*>(tensor) + channel)),
        pitch_(pitch * sizeof(T)) {
    move_down(first_row);
  }

  __device__ void move_right(int channels) { first_ += channels * sizeof(T); }
  __device__ void move_down(uint32_t rows) { first_ += uint64_t{rows} * pitch_; }

  // In that row, and so many boxes further right. What does not exist comes as zeros.
  __device__ __forceinline__ void load(uint4& vector, uint32_t row, int box, bool exists) const {
    cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>::copy(*at(row, box), vector, exists);
  }

  // A wide panel, to the rows from `first` on and before `end`.
  __device__ __forceinline__ void store(uint32_t stage, int panel, int first, int end,
                                        int box) const {
    uint4 vectors[4];
#pragma unroll
    for (int pass = 0; pass < 4; ++pass) vectors[pass] = Lines<T>::own_vector(stage, panel, pass);
#pragma unroll
    for (int pass = 0; pass < 4; ++pass) {
      const int row = first + pass * Lines<T>::kPassRows;
      store_vector_if(row < end, at(row, box), vectors[pass]);
    }
  }

 private:
  __device__ uint4* at(uint32_t row, int box) const {
    return reinterpret_cast<uint4*>(first_ + uint64_t{row} * pitch_) + box * (kBoxSize / kLanes<T>);
  }

  uintptr_t first_;
  uint32_t pitch_;
};

// A box, or a wide panel. Only Hopper has stmatrix.
template <class T, int kWords>
__device__ __forceinline__ void write_box(char* box, const uint32_t (&words)[kWords]) {
  if (!kIsFloat32<T>) __syncwarp();  // Other lanes may just have read these places.
#pragma unroll
  for (int i = 0; i < kWords; ++i) {
    if constexpr (kIsFloat32<T>) {
      *own_float(box, i) = words[i];
    } else {
      const uint32_t g = threadIdx.x % 32 / 4, vector = (own_slab() * 2 + i % 2) ^ g;
      uint32_t* const rows = reinterpret_cast<uint32_t*>(box) + i / 2 * 8 * 32;
      cute::SM75_U32x1_MOVM_T::copy(words[i], rows[g * 32 + vector * 4 + threadIdx.x % 4]);
    }
  }
}

// Until the next of so many stages has arrived, and all warps are done with the last one.
__device__ __forceinline__ void wait_for_stage(int stages) {
  static_assert(kMmaStages == 4);
  if (stages == 2) {
    wait_async_copies<0>();
  } else if (stages == 3) {
    wait_async_copies<1>();
  } else {
    wait_async_copies<2>();
  }
  __syncthreads();
}

// The stages of a block's shared memory. All but one are being filled while that one is used.
class Ring {
 public:
  __device__ Ring(int stages, int stage_bytes)
      : stages_(stages), stage_bytes_(stage_bytes), first_(dynamic_shared_address()) {}

  // The one that was used last, and will be filled next.
  __device__ uint32_t stage() const { return address_; }

  // Once its copies have been started.
  __device__ void advance() {
    commit_async_copies();
    address_ += stage_bytes_;
    if (address_ == first_ + stages_ * stage_bytes_) address_ = first_;
  }

  __device__ __forceinline__ void wait() const { wait_for_stage(stages_); }

 private:
  const int stages_, stage_bytes_;
  const uint32_t first_;
  uint32_t address_ = first_;
};

}  // namespace fcb::mma
