// What the planner makes of a graph: numbered buffers, and the steps that read and write them.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "common/device.h"
#include "conv/cudnn/convolution.h"
#include "program/graph.h"

namespace fcb {

using BufferId = int32_t;
using Buffers = std::vector<BufferId>;

inline Buffers operator+(Buffers first, const Buffers& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

enum class Home : int32_t {
  kScratch,  // In an arena that lasts for one pass.
  kSaved,    // In the arena that forward leaves for backward.
  kGiven,    // A tensor of the caller's: an argument or a result.
};

struct Buffer {
  const char* name;
  Layout layout;  // Of a buffer that is no tensor, as many floats as fill it.
  Home home = Home::kScratch;
  int64_t offset = 0;          // In the saved arena.
  BufferId same_as = kAbsent;  // It turned out to be this one.
  // It lies inside this one, as the channels from `first_channel` on. Both are channels_last.
  BufferId part_of = kAbsent;
  int64_t first_channel = 0;
  bool needs_alignment = false;
  bool is_made_again = false;  // By each pass that reads it, so it is never saved.
  bool is_parameter = false;   // Or a parameter's gradient. Its address seldom changes.
};

// A buffer's memory, seen as a tensor.
struct View {
  BufferId buffer;
  Layout layout;
};

// So many channels, evenly spaced in a source and in a target.
struct Strand {
  int64_t source_first, source_step, first, step, count;

  Strand reversed() const { return {first, step, source_first, source_step, count}; }
  int64_t last() const { return first + (count - 1) * step; }
};

class Frame;

// The kinds of step.
using Launch = std::function<void(const Frame&)>;
struct Copy {
  View from, to;
};
using Copies = std::vector<Copy>;
// Each channel of the target is the sum of what the terms send to it. All are dense, in one format.
struct Gather {
  struct Term {
    View source;
    Strand strand;
    bool is_in_place = false;  // The source has become a part of the target.
  };

  View target;
  bool channels_last;
  std::vector<Term> terms;
};
struct LibraryConv {
  CudnnConv conv;
  BufferId input, weight, output, workspace;
};
struct AllReduce {
  View view;
};

using Tiles = std::vector<std::pair<const char*, int64_t>>;

// In which its kernel can go through the pixels.
enum class Direction : int32_t { kForwards, kBackwards, kEither };

struct Step {
  const char* name;
  double cycles;
  Buffers reads, writes;  // All that it touches. They may hold kAbsent.
  std::variant<Launch, Copies, Gather, LibraryConv, AllReduce> action;
  Tiles tiles = {};     // For people and tests.
  Buffers gapped = {};  // Those that may be parts of others. It asks the frame for their gaps.
  Direction direction = Direction::kForwards;
  // A buffer that it reads and one that it writes, which may be the same memory.
  std::pair<BufferId, BufferId> in_place{kAbsent, kAbsent};

  // The planner fills these in.
  int32_t node = 0;
  bool is_backwards = false;  // The step asks the frame for it.
};

// kUnmask multiplies tensors by the activations' masks, whose order only the kernels know.
enum PassId : int32_t { kForward, kBackward, kUnmask, kPasses };

// A call brings the addresses of the scratch arena, the saved arena and `given`, in that order.
struct Pass {
  static constexpr int32_t kScratchBase = 0, kSavedBase = 1, kFirstGivenBase = 2;

  std::vector<Step> steps;
  Buffers given;
};

// What the planner decided for a node.
struct Decision {
  const char* route = "";
  const char* family = "none";  // Which of our main loops convolves.
  const char* reason = "";
  std::map<std::string, BufferId> kept;  // What differentiating it in PyTorch would need.
};

// forward:  the arguments, then the output
// backward: the saved arguments, the output's gradient, then the gradients
// unmask:   the saved arguments, then a tensor for each masked node
struct Program {
  DeviceFacts device;
  bool has_red_zones = false;  // No buffer shares memory or touches another.
  std::vector<Buffer> buffers;
  Pass passes[kPasses];
  std::vector<Decision> decisions;

  int64_t saved_bytes = 0;
  std::vector<ValueId> saved_arguments;
  std::vector<ValueId> gradients;         // The arguments that backward writes a gradient for,
  std::vector<ValueId> passed_gradients;  // and those whose gradient is the output's.
  std::vector<int32_t> masked_nodes;

  BufferId resolve(BufferId id) const {
    while (buffers[id].same_as != kAbsent) id = buffers[id].same_as;
    return id;
  }

  struct Location {
    BufferId holder;  // It is no part of another.
    int64_t offset;   // In bytes.
    int64_t gap;      // The holder's elements between two of the buffer's pixels.
  };

  Location locate(BufferId id) const {
    const Layout& own = buffers[id = resolve(id)].layout;
    int64_t first = 0;
    for (; buffers[id].part_of != kAbsent; id = buffers[id].part_of) {
      first += buffers[id].first_channel;
    }
    return {id, first * element_bytes(own.dtype), buffers[id].layout.shape[1] - own.shape[1]};
  }

  // Calls `visit` with the holder of each buffer that the step touches.
  template <class Visit>
  void for_each_buffer(const Step& step, Visit visit) const {
    for (const Buffers* ids : {&step.reads, &step.writes}) {
      for (const BufferId id : *ids) {
        if (id != kAbsent) visit(locate(id).holder);
      }
    }
  }

  // Of all that the step touches.
  int64_t bytes_of(const Step& step) const {
    int64_t bytes = 0;
    for (const BufferId id : step.reads + step.writes) {
      if (id != kAbsent) bytes += buffers[id].layout.bytes();
    }
    return bytes;
  }

  double cycles() const {
    double total = 0;
    for (const PassId pass : {kForward, kBackward}) {
      for (const Step& step : passes[pass].steps) total += step.cycles;
    }
    return total;
  }
};

}  // namespace fcb
