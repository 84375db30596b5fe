#include "python/graph.h"

#include <pybind11/stl.h>

#include <unordered_map>

namespace py = pybind11;

namespace fcb {
namespace {

using Pair = std::array<int64_t, 2>;

DType read_dtype(py::handle dtype) {
  const std::string name = py::str(dtype).cast<std::string>().substr(sizeof("torch.") - 1);
  // Of num_batches_tracked only the address matters.
  return name == "int64" ? DType::kFloat32 : named<DType>(kDTypeNames, name);
}

// The dimensions after the second are the last of the five.
Layout read_layout(py::handle layout) {
  const auto [shape, strides, dtype] = layout.cast<std::tuple<py::tuple, py::tuple, py::object>>();
  const size_t rank = shape.size();
  if (rank > kRank) throw py::value_error("a tensor has more than five dimensions");
  Layout result{read_dtype(dtype), {1, 1, 1, 1, 1}, {1, 1, 1, 1, 1}};
  for (size_t own = 0; own < rank; ++own) {
    const size_t dimension = own < 2 ? own : own + kRank - rank;
    result.shape[dimension] = shape[own].cast<int64_t>();
    result.strides[dimension] = strides[own].cast<int64_t>();
  }
  return result;
}

class Reader {
 public:
  explicit Reader(py::handle graph) : values_(graph.attr("values")) {
    for (const py::handle id : graph.attr("arguments")) define(id);
    graph_.arguments = graph_.values.size();
    for (const py::handle node : graph.attr("nodes")) {
      const auto kind = py::type::of(node).attr("__name__").cast<std::string>();
      graph_.nodes.push_back(read(kind, node));
    }
  }

  Graph graph() && { return std::move(graph_); }

 private:
  Node read(const std::string& kind, py::handle node) {
    if (kind == "Layer") return layer(node);
    if (kind == "Pool") return pool(node);
    if (kind == "Mean") return mean(node);
    if (kind == "Concat") return concat(node);
    if (kind == "Upsample") return upsample(node);
    return excite(node);
  }

  // Python's numbers for the values may have gaps. Ours have none.
  ValueId define(py::handle id) {
    const py::object value = values_[id], gradient = value.attr("gradient");
    graph_.values.push_back({read_layout(value.attr("layout"))});
    if (!gradient.is_none()) graph_.values.back().gradient = read_layout(gradient);
    return ids_[id.cast<int64_t>()] = graph_.values.size() - 1;
  }

  ValueId use(py::handle node, const char* name) const {
    const py::object id = node.attr(name);
    return id.is_none() ? kAbsent : ids_.at(id.cast<int64_t>());
  }

  static Activation activation(py::handle node) {
    return named<Activation>(kActivationNames, node.attr("activation").cast<std::string>());
  }

  Conv conv(py::handle node) const {
    const ValueId weight = use(node, "weight");
    using Sizes = std::vector<int64_t>;
    const auto [stride, padding, dilation, groups, extra, is_transposed] =
        node.attr("geometry").cast<std::tuple<Sizes, Sizes, Sizes, int64_t, Sizes, bool>>();
    Axes axes{};
    for (size_t i = 0; i < stride.size(); ++i) {
      const size_t axis = kAxes - stride.size() + i;
      axes.at(axis) = {graph_.values[weight].layout.shape.at(2 + axis), stride[i], dilation.at(i),
                       padding.at(i), padding.at(i) + extra.at(i)};
    }
    return {weight, axes, groups, is_transposed};
  }

  Layer layer(py::handle node) {
    const auto [rank, ranks] = node.attr("ranks").cast<std::pair<int32_t, int32_t>>();
    return {use(node, "input"),
            define(node.attr("output")),
            use(node, "residual"),
            node.attr("weight").is_none() ? std::nullopt : std::optional(conv(node)),
            use(node, "bias"),
            use(node, "bn_weight"),
            use(node, "bn_bias"),
            use(node, "running_mean"),
            use(node, "running_var"),
            use(node, "num_batches_tracked"),
            use(node, "sample_scale"),
            use(node, "slopes"),
            node.attr("normalizes").cast<bool>(),
            node.attr("channels_last").cast<bool>(),
            node.attr("training").cast<bool>(),
            rank,
            ranks,
            activation(node),
            node.attr("residual_after_activation").cast<bool>()};
  }

  Pool pool(py::handle node) {
    const auto pair = [&](const char* name) { return node.attr(name).cast<Pair>(); };
    const Pair kernel = pair("kernel"), stride = pair("stride"), padding = pair("padding");
    Axes axes{};
    for (const int i : {0, 1}) axes[1 + i] = {kernel[i], stride[i], 1, padding[i], padding[i]};
    const auto average = node.attr("average").cast<std::optional<std::pair<bool, int32_t>>>();
    const auto [counts_padding, divisor] = average.value_or(std::pair(false, 0));
    return {use(node, "input"),
            define(node.attr("output")),
            axes,
            average.has_value(),
            counts_padding,
            divisor};
  }

  Mean mean(py::handle node) { return {use(node, "input"), define(node.attr("output"))}; }

  Concat concat(py::handle node) {
    std::vector<Concat::Piece> pieces;
    for (const py::handle piece : node.attr("pieces")) {
      pieces.push_back({use(piece, "value"), piece.attr("first").cast<int64_t>(),
                        piece.attr("channels").cast<int64_t>()});
    }
    return {pieces, define(node.attr("output")), node.attr("groups").cast<int64_t>(),
            node.attr("channels_last").cast<bool>()};
  }

  Upsample upsample(py::handle node) {
    constexpr std::array kNames{"nearest", "linear", "linear_from_corners"};
    return {use(node, "input"), define(node.attr("output")),
            named<Interpolation>(kNames, node.attr("interpolation").cast<std::string>()),
            node.attr("factors").cast<std::array<double, 2>>()};
  }

  Excite excite(py::handle node) {
    return {use(node, "input"),         define(node.attr("output")),
            use(node, "reduce_weight"), use(node, "reduce_bias"),
            use(node, "expand_weight"), use(node, "expand_bias"),
            activation(node),           node.attr("hard_gate").cast<bool>()};
  }

  const py::object values_;
  std::unordered_map<int64_t, ValueId> ids_;
  Graph graph_{};
};

}  // namespace

Graph read_graph(py::handle graph) { return Reader(graph).graph(); }

}  // namespace fcb
