// The cuDNN that is in the process, and each thread's handles to it.
#pragma once

#include <cuda_runtime.h>
#include <cudnn.h>

#include "common/stream.h"

namespace fcb {

// Whether cuDNN 9 is in the process by now. It is never loaded from here: another copy than
// torch's would take the place of torch's.
bool load_cudnn();

// This thread's handle for the stream's context, which must be current, set to the stream. Throws
// if cuDNN refuses.
cudnnHandle_t cudnn_handle(const Stream& stream);

}  // namespace fcb
