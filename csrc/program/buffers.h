// Packs buffers into arenas.
#pragma once

#include "program/frame.h"

namespace fcb {

constexpr int64_t kBufferAlignment = 512;  // That of PyTorch's allocator.

// Moves what forward leaves for backward into the saved arena, and lists the saved arguments.
void lay_out_saved(Program& program, int32_t arguments);

struct Placement {
  std::vector<Place> places;  // By BufferId.
  int64_t scratch_bytes = 0;
  std::vector<Place> red_zones;  // Where each of the arenas' buffers ends, if the program has them.
};

// Of each buffer, by its layout.
std::vector<int64_t> own_bytes(const Program& program);

// Buffers share scratch memory where their lifetimes allow. `bytes` has each one's size.
Placement place_buffers(const Program& program, const Pass& pass,
                        const std::vector<int64_t>& bytes);

}  // namespace fcb
