// Living beside CUDA's stream capture, be it ours or the user's.
#pragma once

#include <cuda_runtime.h>

#include "common/stream.h"

namespace fcb {

inline bool succeeded(cudaError_t status) {
  if (status != cudaSuccess) cudaGetLastError();  // Or the next call would report it again.
  return status == cudaSuccess;
}

// The question fails for the legacy stream while a stream that it waits for is being captured.
inline bool is_capturing(const Stream& stream) {
  cudaStreamCaptureStatus status;
  return !succeeded(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream.handle), &status)) ||
         status != cudaStreamCaptureStatusNone;
}

// In the default mode, a call that allocates, frees or loads code spoils any capture in progress,
// another thread's too. cuDNN makes such calls for a new handle, a new plan and a first launch.
class ScopedCaptureMode {
 public:
  explicit ScopedCaptureMode(cudaStreamCaptureMode mode)
      : mode_(mode), changed_(succeeded(cudaThreadExchangeStreamCaptureMode(&mode_))) {}
  ScopedCaptureMode(const ScopedCaptureMode&) = delete;
  ~ScopedCaptureMode() {
    if (changed_) succeeded(cudaThreadExchangeStreamCaptureMode(&mode_));
  }

 private:
  cudaStreamCaptureMode mode_;
  const bool changed_;
};

}  // namespace fcb
