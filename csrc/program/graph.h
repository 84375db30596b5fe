// What Python asks the planner for. It has checked every size and dtype.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "common/layout.h"
#include "functors/params.h"
#include "ops/upsample.h"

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
  bool is_transposed;  // Then the window moves over the output.
};

// activation(scale * batch_norm(conv(input) + bias) + residual), of which any part may be missing.
struct Layer {
  ValueId input, output, residual;
  std::optional<Conv> conv;
  ValueId bias, bn_weight, bn_bias, running_mean, running_var, num_batches_tracked, sample_scale;
  ValueId slopes;  // PReLU's. The activation is LeakyReLU then.
  bool normalizes;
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

// Runs of channels, one after the other, and then shuffled as that many groups are. A slice has
// one.
struct Concat {
  struct Piece {
    ValueId value;
    int64_t first, channels;
  };

  std::vector<Piece> pieces;
  ValueId output;
  int64_t groups;
  bool channels_last;
};

struct Upsample {
  ValueId input, output;
  Interpolation interpolation;
  std::array<double, 2> factors;  // For height and width. Zero where the sizes give it.
};

using Node = std::variant<Layer, Pool, Mean, Excite, Concat, Upsample>;

// A value that the node reads twice is listed twice.
inline std::vector<ValueId> images_of(const Node& node) {
  const auto list = [](const auto& each) {
    using Kind = std::decay_t<decltype(each)>;
    std::vector<ValueId> images;
    if constexpr (std::is_same_v<Kind, Concat>) {
      for (const Concat::Piece& piece : each.pieces) images.push_back(piece.value);
    } else {
      images.push_back(each.input);
    }
    if constexpr (std::is_same_v<Kind, Layer>) {
      if (each.residual != kAbsent) images.push_back(each.residual);
    }
    return images;
  };
  return std::visit(list, node);
}

// Every node feeds the last, whose output is the graph's. A node alone reads its parameters.
struct Graph {
  std::vector<Value> values;  // The caller's tensors come first.
  int32_t arguments;
  std::vector<Node> nodes;

  ValueId output() const {
    return std::visit([](const auto& node) { return node.output; }, nodes.back());
  }
};

// A node's numbers. They come with each call.
struct Scalars {
  float eps, scale, slope, momentum;
  int32_t cumulative;  // There is no momentum: the running statistics average all batches.
};

}  // namespace fcb
