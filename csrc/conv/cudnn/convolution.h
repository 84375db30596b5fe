// Convolutions by the cuDNN that torch has loaded. The module does not link it.
#pragma once

#include <functional>
#include <memory>

#include "common/layout.h"
#include "common/stream.h"

namespace fcb {

enum class ConvPass : int32_t { kFprop, kDgrad, kWgrad };

// The tensors have one dtype, are dense in one memory format, and are aligned to 16 bytes. An axis
// has its pad_before on both sides.
struct CudnnConv {
  ConvPass pass;
  bool channels_last;
  Layout input, weight, output;  // Or their gradients.
  Axes axes;
};

// PyTorch's switches.
struct CudnnSettings {
  bool enabled, benchmark, deterministic, allow_tf32;
};

// Lends device memory for use on the current stream. Null if there is not so much.
using Allocator = std::function<std::shared_ptr<void>(int64_t bytes)>;

// One engine for one convolution. Any thread may launch it.
class CudnnPlan {
 public:
  virtual ~CudnnPlan() = default;
  virtual int64_t workspace_bytes() const = 0;

  // Writes the tensor that the pass gives. False if cuDNN refuses.
  virtual bool launch(const Stream& stream, void* input, void* weight, void* output,
                      void* workspace) const = 0;
};

// Null where cuDNN is missing, switched off, or has no engine that is compiled already.
std::shared_ptr<const CudnnPlan> plan_cudnn(const Stream& stream, const CudnnConv& conv,
                                            const CudnnSettings& settings,
                                            const Allocator& allocate);

}  // namespace fcb
