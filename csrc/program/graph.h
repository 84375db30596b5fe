// What Python asks the planner for. It has checked every size and dtype.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "common/layout.h"
#include "functors/params.h"

namespace fcb {

using ValueId = int32_t;
constexpr int32_t kAbsent = -1;  // For a value or a buffer that there is not.

struct Value {
  Layout layout;
  std::optional<Layout> gradient;  // Empty unless it needs one.
};

struct Conv {
  ValueId weight;
  Axes axes;
  int64_t groups;
};

// activation(scale * batch_norm(conv(input) + bias) + residual)
struct Layer {
  ValueId input, output, residual;
  std::optional<Conv> conv;
  ValueId bias, bn_weight, bn_bias, running_mean, running_var, num_batches_tracked, sample_scale;
  bool channels_last;  // The memory format that it computes in, unless it is depthwise.
  bool batch_statistics;
  int32_t rank, ranks;  // Of the processes that merge their statistics. With none, `ranks` is 0.
  Activation activation;
  bool residual_after_activation;
};

// A max pool, or an average pool as ops/pool.h has it. The output's size says where the windows
// end.
struct Pool {
  ValueId input, output;
  Axes axes;
  bool averages, counts_padding;
  int32_t divisor;
};

// Of each channel, over the image.
struct Mean {
  ValueId input, output;
};

// ops/excitation.h has the formulas.
struct Excite {
  ValueId input, output;
  ValueId reduce_weight, reduce_bias, expand_weight, expand_bias;
  Activation activation;
  bool hard_gate;
};

using Node = std::variant<Layer, Pool, Mean, Excite>;

// Every node feeds the last, whose output is the graph's. A node alone reads its parameters.
struct Graph {
  std::vector<Value> values;  // The caller's tensors come first.
  int32_t arguments;
  std::vector<Node> nodes;
};

// A node's numbers. They come with each call.
struct Scalars {
  float eps, scale, slope, momentum;
  int32_t cumulative;  // There is no momentum: the running statistics average all batches.
};

}  // namespace fcb
