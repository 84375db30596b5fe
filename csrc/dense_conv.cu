// The dense main loop with each of its epilogues. The planner chooses them for sm_90a alone.
#include "common/activation.cuh"
#include "common/moments.cuh"
#include "common/normalization.cuh"
#include "conv/dense_loop.cuh"

namespace fcb {
namespace {

// BatchNorm and scale for a thread's two channels. The mean goes into the shift: what that costs in
// float32 is far below the rounding of a 16-bit output.
class BoxNormalizer {
 public:
  __device__ BoxNormalizer(const Normalization& norm, int channels, int first) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int channel = min(first + own_box_channel() + 8 * r, channels - 1);
      const Affine affine = channel_affine(norm, channel);
      gain_[r] = affine.gain, shift_[r] = fmaf(-affine.mean, affine.gain, affine.shift);
    }
  }

  __device__ __forceinline__ void apply(BoxValues& y) const {
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      y[i] = fmaf(y[i], gain_[channel_of_value(i)], shift_[channel_of_value(i)]);
    }
  }

 private:
  float gain_[2], shift_[2];
};

template <class T>
__device__ __forceinline__ void read_values(char* box, BoxValues& values) {
  BoxWords words;
  read_box(box, words);
  unpack_box<T>(words, values);
}

template <class T>
__device__ __forceinline__ void write_values(char* box, const BoxValues& values) {
  BoxWords words;
  pack_box<T>(values, words);
  write_box(box, words);
}

template <class Masking>
__device__ __forceinline__ uint32_t passing_bits(Masking activation, const BoxValues& z) {
  uint32_t bits = 0;
#pragma unroll
  for (int i = 0; i < 32; ++i) bits |= activation.passes(z[i]) ? mask_bit(i) : 0;
  return bits;
}

template <class T>
__global__ void __launch_bounds__(kDenseThreads, 1)
    dense_eval_kernel(const __grid_constant__ DenseParams params,
                      const __grid_constant__ Normalization norm, bool residual_after_activation,
                      uint32_t* mask) {
#ifdef CUTE_ARCH_MMA_SM90A_ENABLED
  const DenseLoop<T> loop(params);
  loop.take_roles([&] {
    const int channels = params.conv.out_channels;
    const BoxNormalizer normalizer(norm, channels, loop.channel());
    loop.run([&](int chunk, BoxValues& z, char* box) {
      const auto add_residual = [&] {
        BoxValues residual;
        read_values<T>(box, residual);
#pragma unroll
        for (int i = 0; i < 32; ++i) z[i] += residual[i];
      };
      normalizer.apply(z);
      if (params.has_addend && !residual_after_activation) add_residual();
      if (mask) {
        const int64_t index =
            int64_t{chunk} * ceil_div(channels, kBoxSize) + loop.channel() / kBoxSize;
        mask[index * 128 + threadIdx.x % 128] = norm.activation == Activation::kRelu
                                                    ? passing_bits(Relu{}, z)
                                                    : passing_bits(Relu6{}, z);
      }
      activate(norm, z);
      if (residual_after_activation) add_residual();
      write_values<T>(box, z);
    });
  });
#endif
}

template <class T>
__global__ void __launch_bounds__(kDenseThreads, 1)
    dense_derivative_kernel(const __grid_constant__ DenseParams params,
                            const __grid_constant__ Normalization norm) {
#ifdef CUTE_ARCH_MMA_SM90A_ENABLED
  const DenseLoop<T> loop(params);
  loop.take_roles([&] {
    const BoxNormalizer normalizer(norm, params.conv.out_channels, loop.channel());
    loop.run([&](int, BoxValues& z, char* box) {
      BoxValues g;
      read_values<T>(box, g);
      normalizer.apply(z);
      with_activation(norm, [&](auto activation) {
#pragma unroll
        for (int i = 0; i < 32; ++i) g[i] = activation.gradient(z[i], g[i]);
      });
      write_values<T>(box, g);
    });
  });
#endif
}

// `pixels` counts from the chunk's first to the tensor's end.
__device__ __forceinline__ void measure_box(const BoxValues& y, int pixels, Moments (&moments)[2]) {
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    float values[16];
#pragma unroll
    for (int i = 0; i < 16; ++i) values[i] = y[i / 2 * 4 + 2 * r + i % 2];
    if (pixels >= kBoxSize) {
      moments[r] = add_values(moments[r], values, 1, 0xffff);
    } else {
      const int held = pixels / 8 * 2 + min(max(pixels % 8 - 2 * int(threadIdx.x % 4), 0), 2);
      moments[r] = add_values(moments[r], values, 1, (1u << held) - 1);
    }
  }
}

// The moments are those of y as it is stored. `partials` is [tiling.partials()][out_channels].
template <class T>
__global__ void __launch_bounds__(kDenseThreads, 1)
    dense_store_kernel(const __grid_constant__ DenseParams params, Moments* partials) {
#ifdef CUTE_ARCH_MMA_SM90A_ENABLED
  const DenseLoop<T> loop(params);
  loop.take_roles([&] {
    const DenseConv& conv = params.conv;
    Moments moments[2] = {};
    loop.run([&](int chunk, BoxValues& y, char* box) {
      BoxWords words;
      pack_box<T>(y, words);
      write_box(box, words);
      if (!partials) return;
      unpack_box<T>(words, y);
      measure_box(y, conv.terms[0].patches.pixels() - chunk * kBoxSize, moments);
    });
    if (!partials) return;

    const int row = conv.tiling.tile_groups == 2 ? blockIdx.y : 2 * blockIdx.y + loop.warpgroup();
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int channel = loop.channel() + own_box_channel() + 8 * r;
      const Moments total = merge_quad(moments[r]);
      if (channel < conv.out_channels && threadIdx.x % 4 == 0) {
        partials[int64_t{row} * conv.out_channels + channel] = total;
      }
    }
  });
#endif
}

}  // namespace

void launch_dense_eval(const Queue& queue, const DenseConv& conv, const Normalization& norm,
                       const DenseResidual& residual, void* mask) {
  with_16_bit_type(conv.dtype, [&](auto element) {
    launch_dense<dense_eval_kernel<decltype(element)>>(queue, conv, residual.data, norm,
                                                       residual.data && residual.after_activation,
                                                       static_cast<uint32_t*>(mask));
  });
}

void launch_dense_store(const Queue& queue, const DenseConv& conv, Moments* partials) {
  with_16_bit_type(conv.dtype, [&](auto element) {
    launch_dense<dense_store_kernel<decltype(element)>>(queue, conv, nullptr, partials);
  });
}

void launch_dense_derivative(const Queue& queue, const DenseConv& conv, const Normalization& norm,
                             const void* grad_output) {
  with_16_bit_type(conv.dtype, [&](auto element) {
    launch_dense<dense_derivative_kernel<decltype(element)>>(queue, conv, grad_output, norm);
  });
}

}  // namespace fcb
