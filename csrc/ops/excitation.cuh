// The gate of a squeeze-and-excitation block: hardsigmoid, or else sigmoid.
#pragma once

#include "ops/excitation.h"

namespace fcb {

__device__ __forceinline__ float gate(bool hard, float logit) {
  if (hard) return logit <= -3 ? 0 : logit >= 3 ? 1 : (logit + 3) * (1.0f / 6);
  return 1 / (1 + expf(-logit));
}

__device__ __forceinline__ float gate_gradient(bool hard, float logit, float gradient) {
  if (hard) return fabsf(logit) < 3 ? gradient * (1.0f / 6) : 0;
  return gradient * gate(false, logit) * gate(false, -logit);
}

}  // namespace fcb
