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
      graph_.nodes.push_back(kind == "Layer"  ? Node(layer(node))
                             : kind == "Pool" ? Node(pool(node))
                             : kind == "Mean" ? Node(mean(node))
                                              : Node(excite(node)));
    }
  }

  Graph graph() && { return std::move(graph_); }

 private:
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
    const auto [stride, padding, dilation, groups, extra] =
        node.attr("geometry").cast<std::tuple<Pair, Pair, Pair, int64_t, Pair>>();
    Axes axes{};
    for (const int i : {0, 1}) {
      axes[1 + i] = {graph_.values[weight].layout.shape[3 + i], stride[i], dilation[i], padding[i],
                     padding[i] + extra[i]};
    }
    return {weight, axes, groups};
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
