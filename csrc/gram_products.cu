// The Gram route's two products over all pixels, X^T X and g^T X, on Hopper.
//
// A step is one chunk of pixels. A warpgroup takes its left box into registers, where it masks it
// or takes a pivot off, and multiplies it by the right boxes and by a column of ones. The loader
// stores a masked box before it uses the stage again.
//
//   shared memory:  barriers | ones | stages: right boxes, left boxes, mask words
#include "conv/boxes.cuh"
#include "gram.h"

namespace fcb {
namespace {

// The widest tile needs the registers of the loader's warpgroup, which must then be whole.
constexpr __host__ __device__ int loader_threads(int right_groups) {
  return right_groups == 4 ? 128 : 32;
}

struct ProductParams {
  CUtensorMap left, right, masked;
  PixelProduct product;
  const void* left_data;
  const char* mask;
  bool stores_masked;
  float* partials;
};

struct Barriers {
  Barrier full[PixelProduct::kMaxStages], done[PixelProduct::kMaxStages];
};

// Where a block's things are, in the result and in shared memory.
struct ProductTile {
  const PixelProduct& product;
  int left_group, left_groups;  // The last tile may have fewer.
  int right_channel;

  __device__ explicit ProductTile(const PixelProduct& product)
      : product(product),
        left_group(blockIdx.y * product.left_groups),
        left_groups(min(product.left_groups, product.left.groups() - left_group)),
        right_channel(blockIdx.x * product.right_groups * kBoxSize) {}

  __device__ static char* shared() {
    extern __shared__ __align__(1024) char boxes[];
    return boxes;
  }
  __device__ static Barriers& barriers() { return *reinterpret_cast<Barriers*>(shared()); }
  __device__ static char* ones() { return shared() + kBarrierBytes; }
  __device__ char* right(int slot) const {
    return shared() + 2 * kBarrierBytes + slot * product.stage_bytes;
  }
  __device__ char* left(int slot, int group) const {
    const int first = product.shares_boxes ? left_group : product.right_groups;
    return right(slot) + (first + group) * kBoxBytes;
  }
  __device__ char* mask(int slot) const { return left(slot, product.left_groups); }

  __device__ int steps() const {
    return ceil_div<int>(product.left.chunks() - blockIdx.z, product.splits);
  }
  // Backwards: the tensor's end is what its writer left in the L2 cache, and the convolution that
  // follows starts at the front.
  __device__ int chunk(int step) const {
    return product.left.chunks() - 1 - (blockIdx.z + step * product.splits);
  }
};

// One thread.
__device__ __forceinline__ void load(const ProductParams& params, const ProductTile& tile) {
  const PixelProduct& product = params.product;
  const bool stores = params.stores_masked && blockIdx.x == 0;
  const int steps = tile.steps(), left_boxes = product.shares_boxes ? 0 : tile.left_groups;
  const int mask_bytes = params.mask ? tile.left_groups * kBoxMaskBytes : 0;
  RingCursor stage;
  for (int step = 0; step < steps + product.stages; ++step, stage.advance(product.stages)) {
    tile.barriers().done[stage.slot].wait(stage.lap ^ 1);
    if (stores && step >= product.stages) {
      for (int i = 0; i < tile.left_groups; ++i) {
        store_box(params.masked, tile.chunk(step - product.stages) * kBoxSize,
                  (tile.left_group + i) * kBoxSize, tile.left(stage.slot, i));
      }
    }
    if (step >= steps) continue;

    Barrier& full = tile.barriers().full[stage.slot];
    const int chunk = tile.chunk(step);
    full.arrive_and_expect_tx((product.right_groups + left_boxes) * kBoxBytes + mask_bytes);
    const Corner right(product.right, chunk * kBoxSize), left(product.left, chunk * kBoxSize);
    for (int i = 0; i < product.right_groups; ++i) {
      load_box(params.right, product.right, right, 0, 0, tile.right_channel + i * kBoxSize,
               tile.right(stage.slot) + i * kBoxBytes, full);
    }
    if (params.mask) {
      const int64_t box = int64_t{chunk} * product.left.groups() + tile.left_group;
      cute::SM90_BULK_COPY_G2S::copy(params.mask + box * kBoxMaskBytes, word_of(full),
                                     tile.mask(stage.slot), mask_bytes);
    }
    wait_for_stores();
    for (int i = 0; i < left_boxes; ++i) {
      load_box(params.left, product.left, left, 0, 0, (tile.left_group + i) * kBoxSize,
               tile.left(stage.slot, i), full);
    }
  }
  wait_for_stores();
}

// A channel whose mean is many deviations would lose its variance among the squares. If a sample of
// its values is that concentrated, their mean is the pivot: 16 bits then hold the differences
// exactly. Every block finds the same. Run by the four lanes that share the channel.
template <class T>
__device__ __forceinline__ float choose_pivot(const T* data, const Patches& patches, int channel) {
  constexpr int kSamples = 8;
  constexpr uint32_t kGoldenRatio = 0x9e3779b9;  // Its multiples fall on no image's lattice.
  float sum = 0, least = INFINITY, most = -INFINITY;
#pragma unroll
  for (int i = 0; i < kSamples; ++i) {
    const Corner at(patches, __umulhi((4 * i + threadIdx.x % 4) * kGoldenRatio, patches.pixels()));
    int64_t pixel = at.sample;
    if (!patches.is_matrix) {
      pixel = (pixel * patches.height.size + at.row) * patches.width.size + at.column;
    }
    const float value = data[pixel * patches.channels + min(channel, patches.channels - 1)];
    sum += value, least = fminf(least, value), most = fmaxf(most, value);
  }
#pragma unroll
  for (int distance = 1; distance < 4; distance *= 2) {
    sum += __shfl_xor_sync(~0u, sum, distance);
    least = fminf(least, __shfl_xor_sync(~0u, least, distance));
    most = fmaxf(most, __shfl_xor_sync(~0u, most, distance));
  }
  const float mean = static_cast<T>(sum / (4 * kSamples));
  return most - least < fabsf(mean) ? mean : 0;
}

// Takes pivots off a thread's two channels. Differences are halved, or float16 could overflow.
template <class T>
struct Centering {
  using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
  float pivots[2] = {};

  __device__ float factor(int r) const { return pivots[r] == 0 ? 1 : 0.5f; }

  __device__ __forceinline__ void apply(BoxWords& words) const {
    const auto both = [](float value) { return bit_cast<Pair>(pack_pair<T>(value, value)); };
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int r = i % 2;
      words[i] = bit_cast<uint32_t>(
          __hfma2(bit_cast<Pair>(words[i]), both(factor(r)), both(-factor(r) * pivots[r])));
    }
  }
};

__device__ __forceinline__ void apply_mask(uint32_t bits, BoxWords& words) {
#pragma unroll
  for (int i = 0; i < 16; ++i) words[i] &= (bits >> i & 0x10001u) * 0xffffu;
}

template <class T, int kRightGroups>
__device__ __forceinline__ void multiply(const ProductParams& params, const ProductTile& tile,
                                         int warpgroup) {
  const PixelProduct& product = params.product;
  const int channel = (tile.left_group + warpgroup) * kBoxSize + own_box_channel();
  Centering<T> centering;
  if (product.is_covariance) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      centering.pivots[r] =
          choose_pivot(static_cast<const T*>(params.left_data), product.left, channel + 8 * r);
    }
  }

  float sums[32 * kRightGroups] = {}, totals[4] = {};
  RingCursor stage;
#pragma unroll 1
  for (int step = tile.steps(); step > 0; --step, stage.advance(product.stages)) {
    char* const box = tile.left(stage.slot, warpgroup);
    BoxWords words;
    tile.barriers().full[stage.slot].wait(stage.lap);
    read_box(box, words);
    if (product.is_covariance) {
      centering.apply(words);
    } else if (params.mask) {
      apply_mask(reinterpret_cast<const uint32_t*>(tile.mask(stage.slot))[threadIdx.x], words);
      if (params.stores_masked && blockIdx.x == 0) write_box(box, words);
    }
    const uint64_t right = describe_boxes(shared_address(tile.right(stage.slot)));
    pin(words), pin(sums), pin(totals);
    cute::warpgroup_arrive();
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      constexpr int kSixteenPixels = kBoxBytes / 4 / 16;
      multiply_over_pixels<T>(words + 4 * k, right + k * kSixteenPixels, sums);
    }
#pragma unroll
    for (int k = 0; k < 4; ++k) add_up_pixels<T>(words + 4 * k, tile.ones(), totals);
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    pin(words), pin(sums), pin(totals);
    arrive_as_warp(tile.barriers().done[stage.slot]);
  }

  const int lane = threadIdx.x % 4;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    if (channel + 8 * r >= product.left.channels) break;
    const int64_t row = int64_t{blockIdx.z} * product.left.channels + channel + 8 * r;
    float* const columns = params.partials + row * product.pitch() + 2 * lane;
    const float unscale = 1 / centering.factor(r);
#pragma unroll
    for (int j = 0; j < 8 * kRightGroups; ++j) {
      if (tile.right_channel + 8 * j >= product.right.channels) break;
      *reinterpret_cast<float2*>(columns + tile.right_channel + 8 * j) = {
          unscale * sums[4 * j + 2 * r], unscale * sums[4 * j + 2 * r + 1]};
    }
    if (blockIdx.x > 0) continue;
    // The first split has the last chunk, whose rows of zeros lost the pivot too.
    const float pivot = blockIdx.z == 0 ? centering.pivots[r] : 0;
    const int padding = product.left.chunks() * kBoxSize - product.left.pixels();
    *reinterpret_cast<float2*>(columns + product.right.channels) =
        lane == 0 ? float2{fmaf(padding, pivot, unscale * totals[2 * r]), pivot} : float2{};
  }
}

template <class T, int kRightGroups>
__global__ void __launch_bounds__(2 * 128 + loader_threads(kRightGroups),
                                  PixelProduct::blocks_per_sm(kRightGroups))
    pixel_product_kernel(const __grid_constant__ ProductParams params) {
#ifdef CUTE_ARCH_MMA_SM90A_ENABLED
  const ProductTile tile(params.product);
  if (threadIdx.x < PixelProduct::kMaxStages) {
    tile.barriers().full[threadIdx.x].init(1);
    tile.barriers().done[threadIdx.x].init(4 * tile.left_groups);
    cutlass::arch::fence_barrier_init();
  }
  if (threadIdx.x < 128) reinterpret_cast<uint32_t*>(tile.ones())[threadIdx.x] = pack_pair<T>(1, 1);
  fence_async_proxy();
  __syncthreads();
  wait_for_previous_kernel();

  const int warpgroup = uniform(threadIdx.x / 128);
  if (warpgroup < params.product.left_groups) {
    if constexpr (kRightGroups == 4) cutlass::arch::warpgroup_reg_alloc<224>();
    if (warpgroup < tile.left_groups) multiply<T, kRightGroups>(params, tile, warpgroup);
  } else {
    if constexpr (kRightGroups == 4) cutlass::arch::warpgroup_reg_dealloc<56>();
    if (uniform(threadIdx.x % 128 / 32) == 0 && cute::elect_one_sync()) load(params, tile);
  }
#endif
}

template <class T, int kRightGroups = PixelProduct::kMaxRightGroups>
void launch_width(const Queue& queue, const ProductParams& params) {
  const PixelProduct& product = params.product;
  if constexpr (kRightGroups > 1) {
    if (product.right_groups < kRightGroups)
      return launch_width<T, kRightGroups - 1>(queue, params);
  }
  launch<pixel_product_kernel<T, kRightGroups>>(
      queue, dim3(product.right_tiles, product.left_tiles, product.splits),
      product.left_groups * 128 + loader_threads(kRightGroups), product.shared_bytes(), params);
}

}  // namespace

void launch_pixel_product(const Queue& queue, const PixelProduct& product, const void* left,
                          const void* right, const void* mask, void* masked, float* partials) {
  ProductParams params{};
  params.right = patches_map(right, product.right);
  params.left = product.is_covariance ? params.right : patches_map(left, product.left);
  if (masked) params.masked = patches_map(masked, product.left);
  params.product = product;
  params.left_data = left;
  params.mask = static_cast<const char*>(mask);
  params.stores_masked = masked;
  params.partials = partials;
  with_16_bit_type(product.dtype,
                   [&](auto element) { launch_width<decltype(element)>(queue, params); });
}

}  // namespace fcb
