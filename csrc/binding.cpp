// The binary module. It sees sizes and addresses, never torch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <tuple>

#include "arguments.h"
#include "device.h"
#include "excitation.h"
#include "max_pool.h"
#include "run.h"

namespace py = pybind11;
using namespace pybind11::literals;

namespace fcb {
namespace {

using Two = std::array<int64_t, 2>;
using Four = std::array<int64_t, 4>;

Strides strides(const Four& four) { return {four[0], four[1], four[2], four[3]}; }

void set_output(Problem& problem, const Four& size) {
  ConvShape& shape = problem.shape;
  shape.batch = size[0], shape.out_channels = size[1];
  shape.out_height = size[2], shape.out_width = size[3];
}

void set_convolution(Problem& problem, const Four& input_size, const Four& input_strides,
                     const Two& kernel, const Four& weight_strides, const Two& stride,
                     const Two& padding, const Two& dilation) {
  ConvShape& shape = problem.shape;
  problem.has_convolution = true;
  shape.in_channels = input_size[1], shape.in_height = input_size[2],
  shape.in_width = input_size[3];
  shape.kernel_height = kernel[0], shape.kernel_width = kernel[1];
  shape.stride_height = stride[0], shape.stride_width = stride[1];
  shape.padding_height = padding[0], shape.padding_width = padding[1];
  problem.dilation_height = dilation[0], problem.dilation_width = dilation[1];
  shape.input = strides(input_strides);
  shape.weight = strides(weight_strides);
}

void bind_enums(py::module_& module) {
  py::enum_<DType>(module, "DType")
      .value("float32", DType::kFloat32)
      .value("float16", DType::kFloat16)
      .value("bfloat16", DType::kBFloat16);
  py::enum_<Activation>(module, "Activation")
      .value("none", Activation::kNone)
      .value("relu", Activation::kRelu)
      .value("relu6", Activation::kRelu6)
      .value("leaky_relu", Activation::kLeakyRelu)
      .value("silu", Activation::kSilu)
      .value("hardswish", Activation::kHardswish)
      .value("gelu", Activation::kGelu)
      .value("gelu_tanh", Activation::kGeluTanh);
  py::enum_<Route>(module, "Route")
      .value("folded", Route::kFolded)
      .value("recomputed", Route::kRecomputed)
      .value("gram", Route::kGram)
      .value("stored", Route::kStored)
      .value("library", Route::kLibrary)
      .value("reference", Route::kReference);
  py::enum_<Family>(module, "Family")
      .value("none", Family::kNone)
      .value("thin", Family::kThin)
      .value("dense", Family::kDense)
      .value("depthwise", Family::kDepthwise);
  py::enum_<Trace>(module, "Trace")
      .value("none", Trace::kNone)
      .value("mask", Trace::kMask)
      .value("pre_activation", Trace::kPreActivation);
}

void bind_problem(py::module_& module) {
  py::class_<DeviceFacts>(module, "DeviceFacts")
      .def(py::init<int32_t, int32_t, int32_t, bool, bool>(), "index"_a, "multiprocessors"_a,
           "shared_bytes"_a, "wgmma"_a, "dependent_launch"_a)
      .def_readwrite("wgmma", &DeviceFacts::wgmma);
  py::class_<Vector>(module, "Vector").def(py::init([](DType dtype, int64_t stride) {
    return Vector{nullptr, stride, dtype};
  }));
  py::class_<Problem>(module, "Problem")
      .def(py::init<>())
      .def("set_output", set_output)
      .def("set_convolution", set_convolution)
      .def_readwrite("dtype", &Problem::dtype)
      .def_readwrite("groups", &Problem::groups)
      .def_readwrite("uneven_padding", &Problem::uneven_padding)
      .def_readwrite("channels_last", &Problem::channels_last)
      .def_readwrite("batch_statistics", &Problem::batch_statistics)
      .def_readwrite("synchronized", &Problem::synchronized)
      .def_readwrite("needs_grad", &Problem::needs_grad)
      .def_readwrite("input_needs_grad", &Problem::input_needs_grad)
      .def_readwrite("has_sample_scale", &Problem::has_sample_scale)
      .def_readwrite("activation", &Problem::activation)
      .def_readwrite("has_residual", &Problem::has_residual)
      .def_readwrite("residual_after_activation", &Problem::residual_after_activation)
      .def_readwrite("bias", &Problem::bias)
      .def_readwrite("bn_weight", &Problem::bn_weight)
      .def_readwrite("bn_bias", &Problem::bn_bias)
      .def_readwrite("running_mean", &Problem::running_mean)
      .def_readwrite("running_var", &Problem::running_var)
      .def_readwrite("sample_scale", &Problem::sample_scale);
}

py::dict describe(const ThinTiling& tiling) {
  return py::dict("blocks"_a = tiling.blocks, "warpgroups"_a = tiling.warpgroups,
                  "channel_tiles"_a = tiling.channel_tiles,
                  "tile_channels"_a = tiling.tile_channels, "strips"_a = tiling.strips.value,
                  "strip_width"_a = tiling.strip_width, "tile_rows"_a = tiling.tile_rows,
                  "steps"_a = tiling.step_count, "shared_bytes"_a = tiling.shared_bytes());
}

py::dict describe(const DenseTiling& tiling) {
  return py::dict("tile_groups"_a = tiling.tile_groups, "bands"_a = tiling.bands,
                  "slices"_a = tiling.slices, "tiles"_a = tiling.tiles,
                  "tile_chunks"_a = tiling.tile_chunks, "longer_tiles"_a = tiling.longer_tiles,
                  "stages"_a = tiling.stages, "buffers"_a = tiling.buffers,
                  "shared_bytes"_a = tiling.shared_bytes());
}

py::dict describe(const Sweep& sweep) {
  return py::dict("by_plane"_a = sweep.by_plane, "ragged"_a = sweep.ragged,
                  "tiles"_a = sweep.tiles.value, "slices"_a = sweep.slices, "steps"_a = sweep.steps,
                  "tile_channels"_a = sweep.tile_channels, "width"_a = sweep.width.value,
                  "busy_threads"_a = sweep.busy_threads);
}

// The tuple has ForwardCall's members, and unless the phase is kWhole, those of MomentsTable.
void forward(const Plan& plan, int32_t phase, const py::tuple& tuple) {
  Arguments next(tuple);
  ForwardCall call{};
  call.stream = next.integer();
  next.addresses({&call.input, &call.weight, &call.master_weight, &call.bias, &call.bn_weight,
                  &call.bn_bias, &call.running_mean, &call.running_var, &call.num_batches_tracked,
                  &call.sample_scale, &call.residual, &call.y, &call.output, &call.trace,
                  &call.statistics, &call.workspace});
  call.eps = next.number(), call.scale = next.number(), call.slope = next.number();
  call.momentum = next.optional_number();
  MomentsTable table{};
  if (Phase{phase} != Phase::kWhole) {
    table.rows = pointer<Moments>(next.address());
    table.rank = next.integer(), table.ranks = next.integer();
  }
  const py::gil_scoped_release without_gil;  // A launch blocks while the stream's queue is full.
  run_forward(plan, call, Phase{phase}, table);
}

// The tuple has BackwardCall's members, and those of its operands if backward convolves.
void backward(const Plan& plan, int32_t phase, const py::tuple& tuple) {
  Arguments next(tuple);
  BackwardCall call{};
  call.stream = next.integer();
  next.addresses({&call.grad_output, &call.y, &call.trace, &call.statistics, &call.bn_weight,
                  &call.bn_bias, &call.sample_scale, &call.workspace, &call.grad_y, &call.grad_bias,
                  &call.grad_bn_weight, &call.grad_bn_bias, &call.grad_residual});
  call.scale = next.number(), call.slope = next.number();
  Operands& of = call.operands;
  if (!next.done()) {
    next.addresses({&of.input, &of.weight, &of.grad_input, &of.grad_weight});
    for (Strides* strides : {&of.input_strides, &of.weight_strides, &of.grad_weight_strides}) {
      *strides = {next.integer(), next.integer(), next.integer(), next.integer()};
    }
    of.has_master_weight = next.integer();
  }
  const py::gil_scoped_release without_gil;
  run_backward(plan, call, Phase{phase});
}

void bind_plan(py::module_& module) {
  py::class_<Plan>(module, "Plan")
      .def(py::init(&make_plan))
      .def_readonly("route", &Plan::route)
      .def_readonly("family", &Plan::family)
      .def_readonly("padded_group_channels", &Plan::padded_group_channels)
      .def_readonly("fuses_gradients", &Plan::fuses_gradients)
      .def_readonly("needs_grad_y", &Plan::needs_grad_y)
      .def_readonly("statistics_bytes", &Plan::statistics_bytes)
      .def_readonly("reason", &Plan::reason)
      .def_readonly("trace", &Plan::trace)
      .def_readonly("mask_bytes", &Plan::mask_bytes)
      .def_readonly("forward_workspace_bytes", &Plan::forward_workspace_bytes)
      .def_readonly("backward_workspace_bytes", &Plan::backward_workspace_bytes)
      .def_property_readonly("sweep", [](const Plan& plan) { return describe(plan.sweep); })
      .def_property_readonly("writing",
                             [](const Plan& plan) { return describe(plan.writing.tiling); })
      .def_property_readonly("measuring",
                             [](const Plan& plan) { return describe(plan.measuring.tiling); })
      .def_property_readonly("dense", [](const Plan& plan) { return describe(plan.dense.tiling); })
      .def("forward", forward)
      .def("backward", backward);
}

// A plan for a kernel between the layers. Its launches take a stream and then the launcher's
// tensors.
template <class Planned>
struct OnDevice {
  DeviceFacts device;
  Planned planned;

  template <class... Elements>
  void launch_with(void (*launcher)(const Queue&, const Planned&, Elements*...),
                   const py::tuple& tuple) const {
    Arguments next(tuple);
    const Address stream = next.integer();
    const std::tuple<Elements*...> tensors{pointer<Elements>(next.address())...};
    const py::gil_scoped_release without_gil;
    const Queue queue = enter_queue(device, stream);
    std::apply([&](auto... pointers) { launcher(queue, planned, pointers...); }, tensors);
  }

  template <auto kLauncher>
  void launch(const py::tuple& tuple) const {
    launch_with(kLauncher, tuple);
  }
};

void bind_max_pool(py::module_& module) {
  using Bound = OnDevice<MaxPool>;
  using Axis = std::array<int32_t, 5>;  // Size, output size, stride, kernel and padding.
  py::class_<Bound>(module, "MaxPool")
      .def(py::init([](const DeviceFacts& device, DType dtype, int32_t batch, int32_t vectors,
                       const Axis& height, const Axis& width) {
        const auto axis = [](const Axis& of) {
          return MaxPool::Axis{Divisor(of[0]), Divisor(of[1]), Divisor(of[2]), of[3], of[4]};
        };
        return Bound{device, {dtype, batch, Divisor(vectors), axis(height), axis(width)}};
      }))
      .def("forward", &Bound::launch<launch_max_pool>)
      .def("backward", &Bound::launch<launch_max_pool_backward>);
}

void bind_excitation(py::module_& module) {
  using Bound = OnDevice<Excitation>;
  py::class_<Bound>(module, "Excitation")
      .def_static("plan",
                  [](const DeviceFacts& device, DType dtype, DType parameter_dtype,
                     Activation activation, float slope, bool hard_gate,
                     const std::array<int32_t, 4>& sizes) -> std::optional<Bound> {
                    const auto [batch, pixels, channels, hidden] = sizes;
                    const auto planned =
                        plan_excitation({dtype, parameter_dtype, activation, slope, hard_gate,
                                         batch, pixels, channels, hidden},
                                        device);
                    if (!planned) return std::nullopt;
                    return Bound{device, *planned};
                  })
      .def_property_readonly("state_floats",
                             [](const Bound& bound) { return bound.planned.state_floats(); })
      .def("forward", &Bound::launch<run_excitation>)
      .def("backward", &Bound::launch<run_excitation_backward>);
}

}  // namespace
}  // namespace fcb

PYBIND11_MODULE(_C, module) {
  fcb::bind_enums(module);
  fcb::bind_problem(module);
  fcb::bind_plan(module);
  fcb::bind_max_pool(module);
  fcb::bind_excitation(module);
  module.def("inspect_device", fcb::inspect_device);
  module.def("describe_build", fcb::describe_build);
}
